//! Splits the bytes of a streaming reply into whole characters of answer, reasoning and tool calls, up to a stop
//! string.

use std::ops::Range;

use super::{StopRules, Token, ToolCallParser, start_of_partial, stops::StopMatcher, utf8::Utf8Decoder};
use crate::{
    reasoning::{ReasoningTags, ReplyStart},
    tools::{Marker, ToolCallFormat},
};

/// Where the reply is, relative to its reasoning block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Nothing but white space and perhaps part of the opening tag has come.
    Undecided,
    /// The opening tag has come, and perhaps part of its label.
    Label,
    /// Skipping the white space before the reasoning.
    ReasoningStart,
    Reasoning,
    /// Skipping the white space after the end tag.
    AnswerStart,
    Answer,
}

/// A pipeline of four stages: UTF-8 decoding, reasoning, tool calls and stop strings. Stop strings therefore apply only
/// to the answer. Each stage holds back the text whose meaning the next bytes may still change.
pub(super) struct StreamFilter {
    decoder: Utf8Decoder,
    tags: &'static ReasoningTags,
    /// The starts of tool calls, which end the reasoning as its end tag does.
    reasoning_triggers: Vec<Marker>,
    phase: Phase,
    partial_tag: String,
    /// The tag that is to end the answer, if one has opened it.
    answer_end: Option<&'static str>,
    calls: Option<ToolCallParser>,
    pub stops: StopMatcher,
    /// The length of the reply's raw text, including tags. The ranges below index that text.
    len: usize,
    /// The bytes that were pushed last.
    latest: Range<usize>,
    /// The part of the answer that has been streamed.
    answer: Range<usize>,
    is_answer_complete: bool,
}

impl StreamFilter {
    pub fn new(stops: StopRules, reply_start: ReplyStart, tags: &'static ReasoningTags) -> Self {
        let phase = match reply_start {
            // Of a Harmony reply, only the answer comes here.
            ReplyStart::Plain | ReplyStart::HarmonyHeader | ReplyStart::HarmonyAnswer => Phase::Answer,
            ReplyStart::AssistantTurn => Phase::Undecided,
            ReplyStart::Reasoning => Phase::ReasoningStart,
        };
        Self {
            decoder: Utf8Decoder::default(),
            tags,
            reasoning_triggers: Vec::new(),
            phase,
            partial_tag: String::new(),
            answer_end: None,
            calls: None,
            stops: StopMatcher::new(stops),
            len: 0,
            latest: 0..0,
            answer: 0..0,
            is_answer_complete: false,
        }
    }

    /// Turns on the stage that parses tool calls.
    pub fn parse_calls(&mut self, call_format: ToolCallFormat) {
        self.reasoning_triggers = call_format.reasoning_triggers().into_iter().map(|trigger| trigger.marker).collect();
        self.calls = Some(ToolCallParser::new(call_format));
    }

    /// Takes the bytes of one token, and returns the text that they made final.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> Token {
        let text = self.decoder.push(bytes, is_last);
        // An incomplete character counts as one byte, so that its token has a place in the text.
        self.latest = self.len..self.len + text.len() + usize::from(self.decoder.is_inside_character());
        self.len += text.len();
        let was_answering = self.phase == Phase::Answer;
        let mut token = self.split_reasoning(&text, is_last);
        if !was_answering {
            let start = self.len.saturating_sub(token.text.len() + self.partial_tag.len());
            self.answer = start..start;
        }
        if let Some(calls) = &mut self.calls {
            calls.push(&mut token, is_last);
        }
        let has_ended = is_last || self.has_calls();
        token.text = self.stops.push(&token.text, has_ended);
        if self.stops.has_stopped() {
            token.tool_calls.clear();
        }
        self.answer.end += token.text.len();
        self.is_answer_complete = has_ended || self.stops.has_stopped();
        token
    }

    /// The range of the raw text that was pushed last.
    pub fn latest(&self) -> Range<usize> {
        self.latest.clone()
    }

    pub fn is_inside_call(&self) -> bool {
        self.calls.as_ref().is_some_and(ToolCallParser::is_inside_call)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.phase, Phase::Label | Phase::ReasoningStart | Phase::Reasoning)
    }

    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(ToolCallParser::has_begun)
    }

    /// Whether a range of the raw text is part of the answer, or `None` if that is not yet known.
    pub fn is_answer(&self, part: &Range<usize>) -> Option<bool> {
        if self.phase != Phase::Answer {
            return (self.is_thinking() || self.is_answer_complete).then_some(false);
        }
        // A token without text belongs to the answer that it adjoins.
        let is_inside = if part.is_empty() {
            (self.answer.start..=self.answer.end).contains(&part.start)
        } else {
            part.start.max(self.answer.start) < part.end.min(self.answer.end)
        };
        let is_before = part.end <= self.answer.start;
        (is_inside || is_before || self.is_answer_complete).then_some(is_inside)
    }

    /// Separates reasoning from the answer, and holds back what may be the start of a tag.
    fn split_reasoning(&mut self, text: &str, is_last: bool) -> Token {
        self.partial_tag += text;
        let mut token = Token::default();
        let mut rest = self.partial_tag.as_str();
        let &ReasoningTags { start, label, end, answer, .. } = self.tags;
        loop {
            let trimmed = rest.trim_start();
            (self.phase, rest) = match self.phase {
                Phase::Undecided => match trimmed.strip_prefix(start) {
                    Some(reasoning) => (Phase::Label, reasoning),
                    None if start.starts_with(trimmed) && !is_last => break,
                    None => (Phase::Answer, rest),
                },
                Phase::Label => match rest.strip_prefix(label) {
                    None if label.starts_with(rest) && !is_last => break,
                    reasoning => (Phase::ReasoningStart, reasoning.unwrap_or(rest)),
                },
                Phase::ReasoningStart | Phase::AnswerStart if trimmed.is_empty() => {
                    rest = "";
                    break;
                }
                Phase::ReasoningStart => (Phase::Reasoning, trimmed),
                Phase::AnswerStart => match answer {
                    Some([open, close]) if self.answer_end.is_none() && trimmed.starts_with(open) => {
                        self.answer_end = Some(close);
                        (Phase::AnswerStart, &trimmed[open.len()..])
                    }
                    Some([open, _]) if open.starts_with(trimmed) && !is_last => break,
                    _ => (Phase::Answer, trimmed),
                },
                Phase::Reasoning => {
                    let tag = rest.find(end);
                    let open = &rest[..tag.unwrap_or(rest.len())];
                    let call = Marker::find(&self.reasoning_triggers, open);
                    if let Some(call) = call.filter(|call| call.end.is_some()) {
                        token.reasoning += open[..call.start].trim_end();
                        (Phase::Answer, &rest[call.start..])
                    } else if let Some(tag) = tag {
                        token.reasoning += open.trim_end();
                        (Phase::AnswerStart, &rest[tag + end.len()..])
                    } else {
                        let held = start_of_partial(rest, end).min(call.map_or(rest.len(), |call| call.start));
                        token.reasoning += rest[..if is_last { rest.len() } else { held }].trim_end();
                        rest = &rest[token.reasoning.len()..];
                        break;
                    }
                }
                Phase::Answer => {
                    let len = self.answer_end.map_or(rest.len(), |close| len_before_last_tag(rest, close, is_last));
                    token.text += &rest[..len];
                    rest = &rest[len..];
                    break;
                }
            };
        }
        self.partial_tag = rest.to_owned();
        token
    }
}

/// The length of a text without what is, or may become, a tag at its very end and the white space around that.
fn len_before_last_tag(text: &str, tag: &str, is_last: bool) -> usize {
    match text.trim_end().strip_suffix(tag) {
        Some(before) => before.trim_end().len(),
        None if is_last => text.len(),
        None => text[..start_of_partial(text, tag)].trim_end().len(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the bytes in pieces of every size, which must all give the same answer, reasoning and stop.
    fn filter(bytes: impl AsRef<[u8]>, stops: &[&str], reply_start: ReplyStart) -> (String, String, bool) {
        filter_with(bytes, stops, reply_start, ReasoningTags::DEFAULT)
    }

    fn filter_with(
        bytes: impl AsRef<[u8]>,
        stops: &[&str],
        reply_start: ReplyStart,
        tags: &'static ReasoningTags,
    ) -> (String, String, bool) {
        let bytes = bytes.as_ref();
        let mut results = (1..=bytes.len()).map(|size| {
            let mut filter =
                StreamFilter::new(Vec::from_iter(stops.iter().map(|&stop| stop.to_owned())).into(), reply_start, tags);
            let mut text = String::new();
            let mut reasoning = String::new();
            for (index, piece) in bytes.chunks(size).enumerate() {
                let token = filter.push(piece, (index + 1) * size >= bytes.len());
                text += &token.text;
                reasoning += &token.reasoning;
                if filter.stops.has_stopped() {
                    return (text, reasoning, true);
                }
            }
            (text, reasoning, false)
        });
        let first = results.next().unwrap();
        results.for_each(|result| assert_eq!(result, first));
        first
    }

    fn plain(bytes: impl AsRef<[u8]>, stops: &[&str]) -> (String, bool) {
        let (text, _, stopped) = filter(bytes, stops, ReplyStart::Plain);
        (text, stopped)
    }

    #[test]
    fn no_piece_holds_part_of_a_character() {
        assert_eq!(plain("日本語 🙂🙂", &[]).0, "日本語 🙂🙂");
    }

    #[test]
    fn broken_characters_become_replacements() {
        assert_eq!(plain(&"a🙂".as_bytes()[..4], &[]).0, "a\u{fffd}");
        assert_eq!(plain(b"a\x80b\xe6\x97c\xff", &[]).0, "a\u{fffd}b\u{fffd}c\u{fffd}");
    }

    #[test]
    fn nothing_of_a_stop_string_is_streamed() {
        assert_eq!(plain("The quick brown fox", &["ick bro"]), ("The qu".into(), true));
        assert_eq!(plain("aaab", &["aab"]), ("a".into(), true));
        assert_eq!(plain("abcd", &["abcd", "bc"]), ("a".into(), true));
        assert_eq!(plain("né日本", &["本", "éa"]), ("né日".into(), true));
    }

    #[test]
    fn held_text_is_released_at_the_end() {
        assert_eq!(plain("The quick brown", &["brown bear"]), ("The quick brown".into(), false));
    }

    #[test]
    fn thinking_is_kept_apart() {
        let split = |text: &str, reply_start| {
            let (text, reasoning, _) = filter(text, &[], reply_start);
            [reasoning, text]
        };
        assert_eq!(
            split("\n<think>\nA < b\n\nc\n</think>\n\nYes </think>", ReplyStart::AssistantTurn),
            ["A < b\n\nc", "Yes </think>"]
        );
        assert_eq!(split("Hmm.\n</think>\nNo.", ReplyStart::Reasoning), ["Hmm.", "No."]);
        assert_eq!(split("<think>\n\n</think>\n\nHi", ReplyStart::AssistantTurn), ["", "Hi"]);
        assert_eq!(split("<think>cut </thi", ReplyStart::AssistantTurn), ["cut </thi", ""]);
        assert_eq!(split(" <thin", ReplyStart::AssistantTurn), ["", " <thin"]);
        assert_eq!(split("Use <think>.", ReplyStart::AssistantTurn), ["", "Use <think>."]);
        assert_eq!(split("<think>a</think>", ReplyStart::Plain), ["", "<think>a</think>"]);
    }

    #[test]
    fn the_tags_around_granites_answer_are_dropped() {
        let tags = ReasoningTags::choose(|tag| tag == "<response></response>", |_| false);
        let answer = |reply: &str| filter_with(reply, &[], ReplyStart::AssistantTurn, tags).0;
        assert_eq!(answer("<think>Hmm.</think>\n<response>\nA </response> b\n</response>\n"), "A </response> b");
        assert_eq!(answer("<think>Hmm.</think><response>Cut </resp"), "Cut </resp");
        assert_eq!(answer("<think>Hmm.</think><b>A</response>"), "<b>A</response>");
        assert_eq!(answer("<response>A</response>"), "<response>A</response>");
    }

    #[test]
    fn each_family_has_its_own_tags() {
        for (end, reply) in [
            ("<channel|>", "<|channel>thought\nthoughts <think><channel|>Yes"),
            ("[/THINK]", "[THINK]thoughts <think>[/THINK]Yes"),
        ] {
            let tags = ReasoningTags::choose(|tag| tag == end, |_| false);
            assert_eq!(
                filter_with(reply, &[], ReplyStart::AssistantTurn, tags),
                ("Yes".into(), "thoughts <think>".into(), false)
            );
        }
    }
}
