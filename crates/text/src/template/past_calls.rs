//! Adapts earlier tool calls and their results to a template, so that the model sees them all in its own syntax.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Value, json};

use super::{
    history::{Render, content, new_message, probe_call},
    splices::Splices,
};
use crate::{
    harmony,
    tools::{CALL_ID, CallPiece, NativeTools},
};

/// The messages must have been through [`normalize_calls`](super::history::normalize_calls).
pub(super) fn adapt_calls(messages: &mut Vec<Value>, native: &NativeTools, splices: &mut Splices, render: Render) {
    if native.syntax.numbers_calls() {
        number_ids(messages);
    }
    if !native.template_writes_calls {
        return write_into_content(messages, native, splices);
    }
    if render_round_trip("call_of_another_length", "", &[], render).is_none() {
        shorten_ids(messages);
    }
    if native.syntax.separator.is_none() && drops_second_call(render) {
        split_into_rounds(messages);
    }
    if wants_answer_after_result(render) {
        add_empty_answers(messages, splices);
    }
    // Harmony's template shows the text that comes with a call as reasoning, and only for a while.
    if native.is_harmony || !keeps_preamble(render) {
        move_preambles(messages, native, splices);
    }
}

fn render_round_trip(id: &str, text: &str, more: &[Value], render: Render) -> Option<String> {
    let result = json!({"role": "tool", "tool_call_id": id, "name": "f", "content": "Done"});
    render([&[new_message("user", "Go"), probe_call(id, text), result], more].concat())
}

fn take_calls(message: &mut Value) -> Option<Vec<Value>> {
    match message.as_object_mut()?.shift_remove("tool_calls")? {
        Value::Array(calls) => Some(calls),
        _ => None,
    }
}

/// Writes the calls after their message's text, for a template that does not write them.
fn write_into_content(messages: &mut [Value], native: &NativeTools, splices: &mut Splices) {
    let mut earlier_calls = 0;
    for message in messages {
        let Some(calls) = take_calls(message) else { continue };
        let functions = calls.iter().map(|call| &call["function"]);
        let calls = Vec::from_iter(functions.map(|it| (it["name"].as_str().unwrap_or_default(), &it["arguments"])));
        let written = splices.in_place(native.syntax.write_calls(&calls, earlier_calls));
        message["content"] = format!("{}{written}", content(message)).into();
        earlier_calls += calls.len();
    }
}

/// Some templates drop the preamble, which is the text that comes with calls. Gemma 4's puts it after their results, and ends the turn there.
fn keeps_preamble(render: Render) -> bool {
    let text = render_round_trip(CALL_ID, "probe_preamble", &[], render).unwrap_or_default();
    text.split_once("probe_value").is_some_and(|(before, _)| before.contains("probe_preamble"))
}

/// Takes the text that comes with calls away from the template, and puts it just before them.
fn move_preambles(messages: &mut Vec<Value>, native: &NativeTools, splices: &mut Splices) {
    for mut message in std::mem::take(messages) {
        let preamble =
            if message["tool_calls"].is_array() { content(&message).trim().to_owned() } else { String::new() };
        if message["tool_calls"].is_array() {
            message["content"] = "".into();
        }
        let placeholder = match native.syntax.tag() {
            _ if preamble.is_empty() => None,
            _ if native.is_harmony => {
                let [header, end] = [harmony::PREAMBLE_HEADER, harmony::END].map(|it| CallPiece::Marker(it.into()));
                Some(splices.before(harmony::START, vec![header, CallPiece::Text(preamble), end]))
            }
            Some(tag) => Some(splices.before(tag, vec![CallPiece::Text(preamble)])),
            // A call without a tag is recognised only at the start of a reply, so the text gets its own message.
            None => {
                messages.push(new_message("assistant", &preamble));
                None
            }
        };
        if let Some(placeholder) = placeholder {
            let name = &mut message["tool_calls"][0]["function"]["name"];
            *name = format!("{placeholder}{}", name.as_str().unwrap_or_default()).into();
        }
        messages.push(message);
    }
}

/// Mistral's templates want an answer between a result and the user's next words. Without one, Gemma 4's leaves its turn
/// open.
fn wants_answer_after_result(render: Render) -> bool {
    let answer = new_message("assistant", "probe_answer");
    let next = new_message("user", "probe_next");
    let plain = render(vec![new_message("user", "Go"), answer.clone()]).unwrap_or_default();
    let ending = plain.split_once("probe_answer").map_or("", |(_, ending)| ending.trim());
    let ends_turn = |more: &[Value]| {
        let text = render_round_trip(CALL_ID, "", more, render).unwrap_or_default();
        let between = text.split_once("probe_value").and_then(|(_, rest)| rest.split_once("probe_next"));
        between.is_some_and(|(between, _)| between.contains(ending))
    };
    !ends_turn(std::slice::from_ref(&next)) && ends_turn(&[answer, next])
}

fn add_empty_answers(messages: &mut Vec<Value>, splices: &mut Splices) {
    let mut follows_result = false;
    for message in std::mem::take(messages) {
        if follows_result && message["role"] != "tool" && message["role"] != "assistant" {
            // This message ends up empty, but templates refuse one that is empty when it is rendered.
            messages.push(new_message("assistant", &splices.in_place(Vec::new())));
        }
        follows_result = message["role"] == "tool";
        messages.push(message);
    }
}

/// Whether the template shows only the first call of a message, as Harmony's does.
fn drops_second_call(render: Render) -> bool {
    let mut message = probe_call(CALL_ID, "");
    message["tool_calls"] = json!([message["tool_calls"][0], message["tool_calls"][0]]);
    render(vec![new_message("user", "Go"), message]).is_some_and(|text| text.matches("probe_value").count() == 1)
}

/// Gives each call a message of its own, with its result straight after it. The results must be in order.
fn split_into_rounds(messages: &mut Vec<Value>) {
    let mut unanswered = VecDeque::new();
    for mut message in std::mem::take(messages) {
        if let Some(calls) = take_calls(&mut message) {
            for call in calls {
                // The text and the reasoning stay with the first call.
                let mut single = std::mem::replace(&mut message, new_message("assistant", ""));
                single["tool_calls"] = json!([call]);
                unanswered.push_back(single);
            }
            continue;
        }
        let due = if message["role"] == "tool" { unanswered.len().min(1) } else { unanswered.len() };
        messages.extend(unanswered.drain(..due));
        messages.push(message);
    }
    messages.extend(unanswered);
}

/// Gives every call the id that Kimi K2 would have written, such as `functions.tide:0`. Its template shows no other
/// name.
fn number_ids(messages: &mut [Value]) {
    let mut count = 0;
    // The new ids of the calls that wait for a result, in order.
    let mut unanswered = VecDeque::new();
    let mut answered = None;
    for message in messages {
        if message["role"] == "assistant" && answered.take().is_some() {
            unanswered.clear();
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let id = format!("functions.{}:{count}", call["function"]["name"].as_str().unwrap_or_default());
            unanswered.push_back((call["id"].take(), id.clone()));
            call["id"] = id.into();
            count += 1;
        }
        if message["role"] == "tool" {
            // Calls of an earlier turn may have had no result.
            let skipped = unanswered.iter().position(|(old_id, _)| *old_id == message["tool_call_id"]).unwrap_or(0);
            unanswered.drain(..skipped);
            answered = unanswered.pop_front().map(|(_, id)| id).or(answered);
            if let Some(id) = &answered {
                message["tool_call_id"] = id.as_str().into();
            }
        }
    }
}

/// Gives every call an id of the form of [`CALL_ID`]. They are numbered, so that a longer chat keeps the same ones.
fn shorten_ids(messages: &mut [Value]) {
    let mut ids = Vec::new();
    for (key, value) in messages.iter_mut().filter_map(Value::as_object_mut).flatten() {
        match (&**key, value) {
            ("tool_calls", Value::Array(calls)) => ids.extend(calls.iter_mut().filter_map(|call| call.get_mut("id"))),
            ("tool_call_id", id) => ids.push(id),
            _ => {}
        }
    }
    let fits = |id: &&str| id.len() == CALL_ID.len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let kept: HashSet<String> = ids.iter().filter_map(|id| id.as_str().filter(fits).map(str::to_owned)).collect();
    let mut unused = (1..).map(|number| format!("call{number:05}")).filter(|id| !kept.contains(id));
    let mut renamed = HashMap::new();
    for id in ids.into_iter().filter(|id| id.as_str().is_some_and(|id| !kept.contains(id))) {
        *id = renamed.entry(id.to_string()).or_insert_with(|| unused.next()).clone().into();
    }
}
