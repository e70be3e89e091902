//! Detects a model's tool call syntax from its chat template, by rendering made-up calls and removing the made-up
//! values.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{Arguments, CallSyntax, Delimiters, Keyed, Tool, gemma4_args, is_name_character};
use crate::schema::visit;

/// The id of every made-up call. Where a syntax has it, the model writes one of its own.
pub(crate) const CALL_ID: &str = "call00001";

/// Gemma 4 ends a turn of tool calls with this, in place of its usual end of turn.
const GEMMA4_CALLS_END: &str = "<|tool_response>";

const NAMES: [&str; 2] = ["probe_one", "probe_two"];
const KEYS: [&str; 2] = ["probe_key_a", "probe_key_b"];
const TEXTS: [&str; 2] = ["probe_text_a", "probe_text_b"];
const NUMBERS: [&str; 2] = ["73911", "84622"];

/// Two made-up tools.
pub(crate) fn samples() -> [Value; 2] {
    let property = json!({"type": "string", "description": "probe_meaning"});
    let parameters = json!({"type": "object", "properties": {KEYS[0]: property, KEYS[1]: property}, "required": []});
    let declare = |name| json!({"name": name, "description": "probe_purpose", "parameters": parameters});
    NAMES.map(|name| json!({"type": "function", "function": declare(name)}))
}

fn question() -> Value {
    json!({"role": "user", "content": "Go"})
}

/// The number of each `probe_NUMBER_` in a text.
pub(crate) fn probes_in(text: &str) -> HashSet<usize> {
    text.split("probe_").filter_map(|rest| rest.split_once('_')?.0.parse().ok()).collect()
}

/// Whether a template declares tools and asks for calls in the built-in syntax. SmolLM3's does, and cannot write them.
pub(crate) fn asks_for_built_in(render: impl Fn(Vec<Value>, &[Value]) -> Option<String>) -> bool {
    let words = ["probe_purpose", "<tool_call>", "\"name\"", "\"arguments\""];
    render(vec![question()], &samples()).is_some_and(|text| words.iter().all(|word| text.contains(word)))
}

/// Whether a template tells the model of every parameter of these tools, at any depth. Gemma 4's skips one that is
/// named like a keyword. Each is given a description to look for.
pub(crate) fn shows_parameters(tools: &[Tool], render: impl Fn(Vec<Value>, &[Value]) -> Option<String>) -> bool {
    let mut tools = Vec::from_iter(tools.iter().map(|tool| tool.0.clone()));
    let mut names = Vec::new();
    for parameters in tools.iter_mut().filter_map(|tool| tool.pointer_mut("/function/parameters")) {
        _ = visit(parameters, 0, &mut |fields| {
            let properties = fields.get_mut("properties").and_then(Value::as_object_mut);
            for (name, schema) in properties.into_iter().flatten().filter(|(_, schema)| schema.is_object()) {
                schema["description"] = format!("probe_{}_", names.len()).into();
                names.push(name.clone());
            }
            Ok(())
        });
    }
    let Some(text) = (!names.is_empty()).then(|| render(vec![question()], &tools)).flatten() else { return true };
    let shown = probes_in(&text);
    let has_descriptions = || render(vec![question()], &samples()).is_some_and(|text| text.contains("probe_meaning"));
    let words = || HashSet::<&str>::from_iter(text.split(|next| !is_name_character(next)));
    (0..names.len()).all(|index| shown.contains(&index))
        || (!has_descriptions() && words().is_superset(&names.iter().map(String::as_str).collect()))
}

/// An assistant message that calls the made-up tools in turn, with these arguments.
fn message_with_calls(calls: &[Value]) -> Value {
    let calls = calls.iter().zip(NAMES).map(|(arguments, name)| {
        json!({"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}})
    });
    json!({"role": "assistant", "content": "", "tool_calls": calls.collect::<Value>()})
}

fn sample_arguments() -> Value {
    json!({KEYS[0]: TEXTS[0], KEYS[1]: TEXTS[1]})
}

fn result() -> Value {
    json!({"role": "tool", "tool_call_id": CALL_ID, "name": NAMES[0], "content": "probe_result"})
}

fn answer() -> Value {
    json!({"role": "assistant", "content": "probe_answer"})
}

/// Applies the template to some messages and tools.
pub(super) type Render<'a> = &'a dyn Fn(Vec<Value>, &[Value]) -> Option<String>;

pub(super) fn declares_tools(render: Render) -> bool {
    render(vec![question()], &samples()).is_some_and(|text| text.contains("probe_purpose"))
}

/// Whether a template shows a result that follows an ordinary answer, with its call's id if the syntax numbers calls.
pub(super) fn shows_results(syntax: &CallSyntax, render: Render) -> bool {
    let text = render(vec![question(), answer(), result()], &samples()).unwrap_or_default();
    text.contains("probe_result") && (!syntax.numbers_calls() || text.contains(CALL_ID))
}

/// Whether a template writes calls in this syntax. It gets two rounds, since some of DeepSeek's write the tag only once
/// in a chat.
pub(super) fn writes_calls(syntax: &CallSyntax, render: Render) -> bool {
    let round = [message_with_calls(&[sample_arguments()]), result()];
    let without = render(vec![question()], &samples()).unwrap_or_default();
    let with = render([&[question()][..], &round, &round].concat(), &samples()).unwrap_or_default();
    let is_added = |text: &str, count: usize| with.matches(text).count() == without.matches(text).count() + count;
    // A numbered call and its result must both show the id that they are given.
    let shows_ids = !syntax.numbers_calls() || is_added(CALL_ID, 4);
    is_added(TEXTS[0], 2) && syntax.tag().is_some_and(|tag| is_added(tag, 2)) && shows_ids
}

/// Detects the native syntax. A template has one only if it renders all of the tools, the calls and their results.
pub(super) fn find_syntax(render: Render) -> Option<CallSyntax> {
    let round = render(vec![question(), message_with_calls(&[sample_arguments()]), result()], &samples())?;
    if !round.contains("probe_purpose") || !round.contains("probe_result") {
        return None;
    }
    // Nemotron Nano v2's template takes a last message of the assistant for one that is to be continued.
    syntax_of_turn(render, &[]).or_else(|| syntax_of_turn(render, &[question()]))
}

/// Detects the syntax from a turn that comes before the messages in `following`.
pub(super) fn syntax_of_turn(render: Render, following: &[Value]) -> Option<CallSyntax> {
    let tools = samples();
    let texts = sample_arguments();
    let render_turn = |turn: Value| render([&[question(), turn], following].concat(), &tools);

    // The text around a plain answer delimits the turn, and is not part of a call.
    let plain = render_turn(answer())?;
    let (before, after) = plain.split_once("probe_answer")?;
    let render_call = |calls: &[Value]| {
        let text = render_turn(message_with_calls(calls))?;
        let turn = text.strip_prefix(before.trim_end())?.trim_end();
        Some(turn.strip_suffix(GEMMA4_CALLS_END).or(turn.strip_suffix(after.trim()))?.trim().to_owned())
    };
    let one = render_call(std::slice::from_ref(&texts))?;
    let (open, rest) = one.split_once(NAMES[0])?;
    let after_name = |arguments: Value| Some(render_call(&[arguments])?.split_once(NAMES[0])?.1.to_owned());
    let (arguments, close) = json_arguments(rest, &texts)
        .map(|(lead, close)| (Arguments::Json(lead.to_owned()), close.to_owned()))
        .or_else(|| gemma4_arguments(rest, after_name))
        .or_else(|| keyed_arguments(rest, after_name).map(|(keyed, close)| (Arguments::Keyed(keyed), close)))?;
    let first_call = one.strip_suffix(&close)?;
    let separator = render_call(&[texts.clone(), texts.clone()])
        .and_then(|two| Some(two.strip_prefix(first_call)?.split_once(NAMES[1])?.0.to_owned()))
        .filter(|separator| separator.rsplit(CALL_ID).next().is_some_and(|end| !end.trim().is_empty()));
    let syntax = CallSyntax { open: open.to_owned(), arguments, separator, close };
    // A name is read up to the first character that cannot be part of one.
    let ends_name = rest.starts_with(|next| !is_name_character(next));
    // GigaChat3 calls in a second message, which a reply that stops with its first never reaches.
    let turn_end = after.split_whitespace().next();
    let is_reached = turn_end.is_none_or(|turn_end| !open.starts_with(turn_end));
    (!open.is_empty() && ends_name && is_reached && !syntax.markers().contains("probe_")).then_some(syntax)
}

/// The text before and after the arguments, if they are written as JSON.
fn json_arguments<'a>(text: &'a str, arguments: &Value) -> Option<(&'a str, &'a str)> {
    let start = text[..text.find(KEYS[0])?].rfind('{')?;
    let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
    (values.next()?.ok()? == *arguments).then(|| (&text[..start], &text[start + values.byte_offset()..]))
}

/// As [`keyed_arguments`], for Gemma 4's notation.
fn gemma4_arguments(texts: &str, render_call: impl Fn(Value) -> Option<String>) -> Option<(Arguments, String)> {
    let (quote, _) = texts
        .strip_prefix(&format!("{{{}:", KEYS[0]))?
        .split_once(TEXTS[0])
        .filter(|(quote, _)| quote.starts_with('<'))?;
    let nested = json!({KEYS[0]: [1, true, {KEYS[1]: TEXTS[0]}], KEYS[1]: TEXTS[1]});
    let close = render_call(nested.clone())?.strip_prefix(&gemma4_args::write(&nested, quote))?.to_owned();
    Some((Arguments::Gemma4(quote.to_owned()), close))
}

/// Detects a keyed syntax, and also returns its `close`. `texts` is what follows the name in a call with two string
/// arguments, and `render_call` gives that text for other arguments.
fn keyed_arguments(texts: &str, render_call: impl Fn(Value) -> Option<String>) -> Option<(Keyed, String)> {
    // What comes before the first key, between it and its value, before the second key, and after the second value.
    let cut = |text: &str, values: [&str; 2]| {
        let (first, text) = text.split_once(KEYS[0])?;
        let (start, text) = text.split_once(values[0])?;
        let (between, text) = text.split_once(KEYS[1])?;
        Some([first, start, between, text.split_once(values[1])?.1].map(str::to_owned))
    };
    let [first, text_start, between, ending] = cut(texts, TEXTS)?;
    let text_end = &between[..=between.find('>')?];
    let next = &between[text_end.len()..];
    let ending = ending.strip_prefix(text_end)?;
    let numbers: [Value; 2] = NUMBERS.map(|number| number.parse().unwrap_or_default());
    let [_, json_start, json_between, _] =
        cut(&render_call(json!({KEYS[0]: numbers[0], KEYS[1]: numbers[1]}))?, NUMBERS)?;
    let bare = render_call(json!({}))?;
    let close = ending.char_indices().map(|(at, _)| &ending[at..]).find(|end| bare.ends_with(end))?;
    let mut keyed = Keyed {
        first,
        next: next.to_owned(),
        text: Delimiters { start: text_start, end: text_end.to_owned() },
        json: Delimiters { start: json_start, end: json_between.strip_suffix(next)?.to_owned() },
        last: ending.strip_suffix(close)?.to_owned(),
        empty: bare.strip_suffix(close)?.to_owned(),
        nests: false,
        nulls: Vec::new(),
        has_python_booleans: false,
    };
    let agrees = |keyed: &Keyed, value: Value| {
        let arguments = [(KEYS[0], value), (KEYS[1], TEXTS[1].into())];
        render_call(arguments.iter().cloned().collect()) == Some(keyed.write(&arguments) + close)
    };
    keyed.nests = agrees(&keyed, json!([[TEXTS[0]]]));
    let nulls = ["null", "None"].map(|word| format!("{}{word}{}", keyed.json.start, keyed.json.end));
    let written = render_call(json!({KEYS[0]: null})).unwrap_or_default();
    keyed.nulls = nulls[..1 + usize::from(written.contains(&nulls[1]))].to_vec();
    let python_true = format!("{}True{}", keyed.json.start, keyed.json.end);
    keyed.has_python_booleans =
        render_call(json!({KEYS[0]: true})).is_some_and(|written| written.contains(&python_true));
    agrees(&keyed, numbers[0].clone()).then(|| (keyed, close.to_owned()))
}
