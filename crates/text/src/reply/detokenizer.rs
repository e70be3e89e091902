//! Turns a reply's tokens into text that is safe to stream: whole characters, thinking and calls apart from the answer,
//! and no part of a stop string.

use std::{collections::VecDeque, ops::Range};

use super::{Token, ToolCallParser, start_of_partial};
use crate::{
    processor::TextProcessor,
    reasoning::{ReasoningTags, ReplyStart},
    tools::{Marker, ToolCallFormat},
};

/// The incremental detokenizer of one reply.
pub struct Detokenizer {
    tokenizer: TextProcessor,
    /// Whether the first space is the tokenizer's own, and not part of the reply.
    drops_space: bool,
    /// Whether the reply follows a grammar, which sees the control tokens of the call syntax as text.
    is_constrained: bool,
    keeps_special_tokens: bool,
    filter: StreamFilter,
    /// The control tokens that stop strings spell, each with the index of its stop string.
    special_stops: Vec<(u32, usize)>,
    thinking_tokens: usize,
    /// Tokens that are not yet released, each with its place in the reply's whole text.
    queue: VecDeque<(Token, Range<usize>)>,
}

impl Detokenizer {
    /// Starts a reply that ends at any of the stop strings `stops`.
    pub fn new(tokenizer: &TextProcessor, stops: Vec<String>, reply_start: ReplyStart) -> Self {
        let drops_space = reply_start != ReplyStart::Plain && tokenizer.vocabulary().prefixes_space;
        let spelled = stops.iter().enumerate().filter_map(|(index, stop)| Some((tokenizer.control_id(stop)?, index)));
        let special_stops = spelled.collect();
        let filter = StreamFilter::new(stops, reply_start, tokenizer.reasoning_tags());
        Self {
            tokenizer: tokenizer.clone(),
            drops_space,
            is_constrained: false,
            keeps_special_tokens: false,
            filter,
            special_stops,
            thinking_tokens: 0,
            queue: VecDeque::new(),
        }
    }

    /// Sets whether special tokens appear in the text, like Transformers' `skip_special_tokens=False`.
    pub fn keeping_special_tokens(self, keeps_special_tokens: bool) -> Self {
        Self { keeps_special_tokens, ..self }
    }

    /// For a reply that follows a grammar.
    pub fn constrained(mut self, call_format: Option<ToolCallFormat>) -> Self {
        self.is_constrained = true;
        if let Some(call_format) = call_format.filter(|call_format| !call_format.tools.is_empty()) {
            self.filter.reasoning_triggers =
                call_format.reasoning_triggers().into_iter().map(|trigger| trigger.mark).collect();
            self.filter.calls = Some(ToolCallParser::new(call_format));
        }
        self
    }

    /// The tokens that have no text and that a stop string spells, which can only mean the token.
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        let ids = self.special_stops.iter().map(|&(id, _)| id);
        ids.filter(|&id| self.tokenizer.reply_bytes(id, self.is_constrained).is_empty())
    }

    /// Whether this token, if it comes next, is a stop string.
    pub fn stops_at(&self, id: u32) -> bool {
        !self.is_thinking() && self.stop_tokens().any(|stop| stop == id)
    }

    /// Adds a token, whose text counts only if it is `shown`.
    pub fn push(&mut self, id: u32, shown: bool, is_last: bool) -> Token {
        let bytes = if shown { self.text_of(id) } else { Vec::new() };
        let skip = usize::from(!bytes.is_empty() && std::mem::take(&mut self.drops_space) && bytes[0] == b' ');
        self.thinking_tokens += usize::from(self.is_thinking());
        let is_stop_string = !shown && self.stops_at(id) && !self.filter.has_calls();
        let mut token = self.filter.push(&bytes[skip..], is_last);
        token.ends_inside_call = self.filter.calls.as_ref().is_some_and(ToolCallParser::is_inside_call);
        token.is_unknown = shown && self.tokenizer.token_bytes(id).is_none();
        if is_stop_string && self.filter.found_stop.is_none() {
            self.filter.found_stop = self.special_stops.iter().find(|(stop, _)| *stop == id).map(|&(_, index)| index);
        }
        Token { id, ..token }
    }

    fn text_of(&self, id: u32) -> Vec<u8> {
        let text = self.tokenizer.reply_bytes(id, self.is_constrained);
        if text.is_empty() && self.keeps_special_tokens { self.bytes(id) } else { text }
    }

    /// Queues the token that was just pushed, for [`Detokenizer::release`].
    pub fn hold(&mut self, token: Token) {
        self.queue.push_back((token, self.filter.latest.clone()));
    }

    /// The next token of the queue. Only the answer's tokens keep their log-probabilities, so a token that has them waits
    /// while its text may still turn out to start a thought, a call or a stop string.
    pub fn release(&mut self) -> Option<Token> {
        let (token, span) = self.queue.front_mut()?;
        if token.logprobs.is_some() && !self.filter.is_answer(span)? {
            token.logprobs = None;
        }
        self.queue.pop_front().map(|(token, _)| token)
    }

    /// What a token spells, even if it is a control token.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        self.tokenizer.vocabulary().bytes(id).unwrap_or_default()
    }

    /// The stop string that has appeared, if one has.
    pub fn stop_string(&self) -> Option<&str> {
        self.filter.found_stop.map(|index| &*self.filter.stops[index])
    }

    /// Whether the reply is now inside its reasoning block.
    pub fn is_thinking(&self) -> bool {
        self.filter.is_thinking()
    }

    /// How many tokens the reasoning has taken so far.
    pub fn thinking_tokens(&self) -> usize {
        self.thinking_tokens
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Nothing but white space and perhaps part of the opening tag has come.
    Undecided,
    /// The opening tag has come, and perhaps part of its label.
    Label,
    ReasoningStart,
    Reasoning,
    AnswerStart,
    Answer,
}

/// Four stages, each of which holds back what the next bytes may still change: characters, the thought, calls, and then
/// stop strings, which thus see only the answer.
struct StreamFilter {
    partial_character: Vec<u8>,
    tags: &'static ReasoningTags,
    /// The starts of calls, which end a thought as its tag does.
    reasoning_triggers: Vec<Marker>,
    phase: Phase,
    partial_tag: String,
    calls: Option<ToolCallParser>,
    stops: Vec<String>,
    partial_stop: String,
    found_stop: Option<usize>,
    /// The length of the reply's whole text, tags and all. The ranges below are in that text.
    len: usize,
    /// The bytes that were pushed last.
    latest: Range<usize>,
    /// The answer, as far as it has been given out.
    answer: Range<usize>,
    is_answer_complete: bool,
}

impl StreamFilter {
    fn new(stops: Vec<String>, reply_start: ReplyStart, tags: &'static ReasoningTags) -> Self {
        let phase = match reply_start {
            ReplyStart::Plain => Phase::Answer,
            ReplyStart::AssistantTurn => Phase::Undecided,
            ReplyStart::Reasoning => Phase::ReasoningStart,
        };
        Self {
            partial_character: Vec::new(),
            tags,
            reasoning_triggers: Vec::new(),
            phase,
            partial_tag: String::new(),
            calls: None,
            stops,
            partial_stop: String::new(),
            found_stop: None,
            len: 0,
            latest: 0..0,
            answer: 0..0,
            is_answer_complete: false,
        }
    }

    fn push(&mut self, bytes: &[u8], is_last: bool) -> Token {
        let text = self.whole_characters(bytes, is_last);
        // Part of a character counts as the first byte of it.
        self.latest = self.len..self.len + text.len() + usize::from(!self.partial_character.is_empty());
        self.len += text.len();
        let was_answering = self.phase == Phase::Answer;
        let mut token = self.split_reasoning(&text, is_last);
        if !was_answering {
            let start = self.len - token.text.len();
            self.answer = start..start;
        }
        if let Some(calls) = &mut self.calls {
            calls.push(&mut token, is_last);
        }
        let has_ended = is_last || self.has_calls();
        token.text = self.before_stop(&token.text, has_ended);
        if self.found_stop.is_some() {
            token.tool_calls.clear();
        }
        self.answer.end += token.text.len();
        self.is_answer_complete = has_ended || self.found_stop.is_some();
        token
    }

    fn is_thinking(&self) -> bool {
        matches!(self.phase, Phase::Label | Phase::ReasoningStart | Phase::Reasoning)
    }

    fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(ToolCallParser::has_begun)
    }

    /// Whether a part of the reply's whole text is in the answer, or none if that is not yet known.
    fn is_answer(&self, part: &Range<usize>) -> Option<bool> {
        if self.phase != Phase::Answer {
            return (self.is_thinking() || self.is_answer_complete).then_some(false);
        }
        // A token without text belongs to the answer that it adjoins.
        let is_inside = match part.is_empty() {
            true => (self.answer.start..=self.answer.end).contains(&part.start),
            false => part.start.max(self.answer.start) < part.end.min(self.answer.end),
        };
        let is_before = part.end <= self.answer.start;
        (is_inside || is_before || self.is_answer_complete).then_some(is_inside)
    }

    fn whole_characters(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.partial_character.extend_from_slice(bytes);
        let tail = self.partial_character.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.partial_character.len() - if may_complete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.partial_character.drain(..end).as_slice()).into_owned()
    }

    fn before_stop(&mut self, text: &str, is_last: bool) -> String {
        self.partial_stop += text;
        let pending = &self.partial_stop;
        // The stop that is completed first wins, so the result does not depend on where tokens end.
        let found = (0..)
            .zip(&self.stops)
            .filter_map(|(index, stop)| pending.find(stop).map(|start| (start + stop.len(), start, index)))
            .min();
        self.found_stop = found.map(|(.., index)| index);
        let held = self.stops.iter().filter(|_| !is_last).map(|stop| start_of_partial(pending, stop)).min();
        let end = found.map(|(_, start, _)| start).or(held).unwrap_or(pending.len());
        self.partial_stop.drain(..end).collect()
    }

    fn split_reasoning(&mut self, text: &str, is_last: bool) -> Token {
        self.partial_tag += text;
        let (mut token, mut rest) = (Token::default(), self.partial_tag.as_str());
        let &ReasoningTags { start, label, end, .. } = self.tags;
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
                Phase::AnswerStart => (Phase::Answer, trimmed),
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
                    token.text += std::mem::take(&mut rest);
                    break;
                }
            };
        }
        self.partial_tag = rest.to_owned();
        token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the bytes in pieces of every size, which must all give the same answer, thought and stop.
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
            let mut filter = StreamFilter::new(stops.iter().map(|&stop| stop.to_owned()).collect(), reply_start, tags);
            let (mut text, mut reasoning) = (String::new(), String::new());
            for (index, piece) in bytes.chunks(size).enumerate() {
                let token = filter.push(piece, (index + 1) * size >= bytes.len());
                (text, reasoning) = (text + &token.text, reasoning + &token.reasoning);
                if filter.found_stop.is_some() {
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
