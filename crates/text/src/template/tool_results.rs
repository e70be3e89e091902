//! Pairs the results of tool calls with their calls.
//!
//! Most templates show no ids, so a model takes the first result for that of the first call. Clients send results in
//! the order in which they finish.

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use crate::quoting::quoted;

/// The most calls in one turn, and the most results after it. Each result is compared with each call.
const MAX_CALLS: usize = 1024;

/// One of the calls that wait for their results.
struct Call<'a> {
    id: Option<&'a str>,
    name: &'a str,
    /// The indices of the messages with its result. There is usually one.
    results: Vec<usize>,
}

/// Clients written in Go send an empty string for a field that they lack.
fn text<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object[key].as_str().filter(|text| !text.is_empty())
}

/// Puts the results that follow each of the assistant's turns in the order of its calls.
pub(super) fn order_results(messages: &mut Vec<Value>) -> Result<()> {
    let mut start = 0;
    while start < messages.len() {
        let rest = &messages[start..];
        let assistant_count = rest.iter().take_while(|message| message["role"] == "assistant").count();
        let following = rest[assistant_count..].iter().take_while(|message| message["role"] != "assistant").count();
        order_turn(&mut messages[start..start + assistant_count + following], assistant_count)?;
        start += assistant_count + following;
    }
    messages.retain(|message| !message.is_null());
    Ok(())
}

/// Orders the results of one turn. The first `assistant_count` messages are the assistant's. A result that is merged
/// into another is replaced by null.
fn order_turn(messages: &mut [Value], assistant_count: usize) -> Result<()> {
    let result_indices =
        Vec::from_iter((assistant_count..messages.len()).filter(|&index| messages[index]["role"] == "tool"));
    let Some(groups) = match_results(messages, assistant_count, &result_indices)? else { return Ok(()) };
    let mut ordered = Vec::new();
    for group in groups {
        let contents =
            Vec::from_iter(group.iter().map(|&index| messages[index]["content"].as_str().unwrap_or_default()));
        let content = contents.join("\n");
        let mut result = messages[group[0]].take();
        result["content"] = content.into();
        ordered.push(result);
    }
    ordered.resize(result_indices.len(), Value::Null);
    for (index, result) in result_indices.into_iter().zip(ordered) {
        messages[index] = result;
    }
    Ok(())
}

/// The message indices of the results of each call, in the order of the calls. With fewer than two calls it returns
/// `None`, since no result can be mismatched.
fn match_results(
    messages: &[Value],
    assistant_count: usize,
    result_indices: &[usize],
) -> Result<Option<Vec<Vec<usize>>>> {
    let calls = messages[..assistant_count].iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
    let mut calls = Vec::from_iter(calls.map(|call| Call {
        id: text(call, "id"),
        name: call["function"]["name"].as_str().unwrap_or_default(),
        results: Vec::new(),
    }));
    if calls.len() < 2 {
        return Ok(None);
    }
    ensure!(
        calls.len().max(result_indices.len()) <= MAX_CALLS,
        InvalidInput,
        "one turn of the `messages` has over {MAX_CALLS} calls or results; split it"
    );
    let have_ids = calls.iter().all(|call| call.id.is_some());
    let is_known = |id: &str| calls.iter().any(|call| call.id == Some(id));
    let mut results = Vec::new();
    for &index in result_indices {
        let id = text(&messages[index], "tool_call_id");
        if let Some(unknown) = id.filter(|id| have_ids && !is_known(id)) {
            let unknown = quoted(unknown);
            return Err(error!(
                InvalidInput,
                "a result has the `tool_call_id` {unknown:?}, which none of the calls before it has; give it the id of its call"
            ));
        }
        results.push((index, id.filter(|id| is_known(id)), text(&messages[index], "name")));
    }
    // Results with an id choose first, then those with only a name. The others take the calls that are left.
    results.sort_by_key(|&(_, id, name)| (id.is_none(), name.is_none()));
    for (index, id, name) in results {
        let candidates = calls.iter_mut().filter(|call| id.is_none() || call.id == id);
        let best = candidates.min_by_key(|call| (!call.results.is_empty(), name.is_some_and(|name| call.name != name)));
        if let Some(call) = best {
            call.results.push(index);
        }
    }
    let answered = calls.iter().rposition(|call| !call.results.is_empty()).map_or(0, |last| last + 1);
    if let Some(skipped) = calls[..answered].iter().find(|call| call.results.is_empty()) {
        let call = quoted(skipped.id.unwrap_or(skipped.name));
        return Err(error!(
            InvalidInput,
            "the call {call:?} has no result, so the model would take a later call's for it; add one, or drop the call"
        ));
    }
    calls.truncate(answered);
    Ok(Some(calls.into_iter().map(|call| call.results).collect()))
}
