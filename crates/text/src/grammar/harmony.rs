//! Writes the grammar of a whole reply in the [Harmony format](crate::harmony).
//!
//! Its markers are special tokens to llguidance, so no text matches one, and no message can have one inside it.

use super::{
    calls::ToolCallRules,
    lark::{LarkWriter, fixed_text},
};
use crate::{
    harmony::{CHANNEL, CONSTRAIN, END, MESSAGE, START, TOOL_NAMESPACE},
    reasoning::ReplyStart,
};

/// The text of a message.
const TEXT: &str = "/(?s:.+)/?";

/// What the assistant may say to the user.
pub(super) enum Answer<'a> {
    /// Any text, in any number of messages.
    Free,
    /// One message that matches this rule.
    Constrained(&'a str),
    /// Nothing, since a call is required.
    None,
}

/// The rule for a reply.
pub(super) fn write(
    writer: &mut LarkWriter,
    reply_start: ReplyStart,
    may_think: bool,
    answer: Answer,
    calls: Option<&ToolCallRules>,
) -> String {
    let next = writer.rule(&format!("{END} {START} {}", fixed_text("assistant")));
    let content_type = writer.rule(&content_type());
    let final_header = format!("{CHANNEL} {}{content_type} {MESSAGE}", fixed_text("final"));
    // The rule for the messages from a header on. Two messages of reasoning never come in a row, so that a reply goes on
    // once a budget has ended its reasoning.
    let messages = writer.name();
    let mut others = Vec::from_iter(calls.map(|calls| call(writer, calls, may_think, &content_type)));
    // A free reply may end in any message but a call.
    let free_text = writer.rule(&format!("{TEXT} ({next} {messages})?"));
    let answer_text = match answer {
        Answer::Free => {
            others.push(format!("{CHANNEL} {}{MESSAGE} {free_text}", fixed_text("commentary")));
            Some(free_text.as_str())
        }
        Answer::Constrained(rule) => Some(rule),
        Answer::None => None,
    };
    others.extend(answer_text.map(|text| format!("{final_header} {text}")));
    let others = writer.rule(&others.join(" | "));
    let mut bodies = vec![others.clone()];
    if may_think {
        let optional = if matches!(answer, Answer::Free) { "?" } else { "" };
        bodies.push(format!("{CHANNEL} {}{MESSAGE} {TEXT} ({next} {others}){optional}", fixed_text("analysis")));
    }
    writer.define(&messages, &bodies.join(" | "));
    match answer_text {
        Some(text) if reply_start == ReplyStart::HarmonyAnswer => text.to_owned(),
        _ => messages,
    }
}

/// A rule body for the optional end of a header, such as ` <|constrain|>json`.
fn content_type() -> String {
    let space = fixed_text(" ");
    format!("(({space}| ({space})? {CONSTRAIN}) {})?", fixed_text("json"))
}

/// A rule body for one call. Its recipient may come before or after its channel.
fn call(writer: &mut LarkWriter, calls: &ToolCallRules, may_think: bool, content_type: &str) -> String {
    // A model that may not reason would turn the start of its reasoning into a call.
    let channels: &[&str] = if may_think { &["commentary", "analysis"] } else { &["commentary"] };
    let names = Vec::from_iter(channels.iter().map(|name| fixed_text(name)));
    let channel = writer.rule(&format!("{CHANNEL} ({})", names.join(" | ")));
    let recipient = writer.marker(&format!(" to={TOOL_NAMESPACE}"));
    let header_end = writer.rule(&format!("{content_type} {MESSAGE} space"));
    let mut any_tool = |after_name: &str| {
        let body = calls.any_tool(|name, arguments| Some(format!("{}{after_name} {arguments}", fixed_text(name))));
        writer.rule(&body)
    };
    let before_channel = any_tool(&format!("{channel} {header_end}"));
    let after_channel = any_tool(&header_end);
    format!("{recipient} {before_channel} | {channel} {recipient} {after_channel}")
}
