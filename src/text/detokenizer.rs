//! Turns a reply's tokens into text that is safe to stream: whole characters, no part of a stop string, and thinking
//! and calls apart from the answer.

use super::{ThoughtTags, Tokenizer};
use crate::{
    Token,
    tools::{Calling, Parser},
};

/// What kind of text the first token continues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    /// Any text. Nothing is taken out of it.
    Plain,
    /// The assistant's turn, which may begin with a thought.
    Reply,
    /// A thought that the prompt began.
    Thought,
}

pub(crate) struct Detokenizer {
    tokenizer: Tokenizer,
    /// Whether the first space is the tokenizer's own, and not part of the reply.
    drops_space: bool,
    /// Whether the reply follows a grammar, which sees the control tokens of the call syntax as text.
    is_guided: bool,
    filter: Filter,
    calls: Option<Parser>,
    thinking_tokens: usize,
}

impl Detokenizer {
    pub fn new(tokenizer: Tokenizer, stops: Vec<String>, opening: Opening) -> Self {
        let drops_space = opening != Opening::Plain && tokenizer.vocabulary().prefixes_space;
        let filter = Filter::new(stops, opening, tokenizer.thought_tags());
        Self { tokenizer, drops_space, is_guided: false, filter, calls: None, thinking_tokens: 0 }
    }

    /// For a reply that follows a grammar.
    pub fn guided(self, calling: Option<Calling>) -> Self {
        Self { is_guided: true, calls: calling.map(Parser::new), ..self }
    }

    /// Adds a token, whose text counts only if it is `shown`.
    pub fn push(&mut self, id: u32, shown: bool, is_last: bool) -> Token {
        let bytes = if shown { self.tokenizer.reply_bytes(id, self.is_guided) } else { Vec::new() };
        let skip = usize::from(!bytes.is_empty() && std::mem::take(&mut self.drops_space) && bytes[0] == b' ');
        self.thinking_tokens += usize::from(self.is_thinking());
        let (mut token, stopped) = self.filter.push(&bytes[skip..], is_last);
        if let Some(calls) = &mut self.calls {
            calls.push(&mut token, is_last || stopped);
            token.ends_inside_call = calls.is_inside_call();
        }
        Token { id, ..token }
    }

    /// What a token spells, even if it is a control token.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        self.tokenizer.vocabulary().bytes(id).unwrap_or_default()
    }

    /// The stop string that has appeared, if one has.
    pub fn stop_string(&self) -> Option<&str> {
        self.filter.found_stop.map(|index| &*self.filter.stops[index])
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.filter.phase, Phase::Label | Phase::ThoughtStart | Phase::Thought)
    }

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
    ThoughtStart,
    Thought,
    AnswerStart,
    Answer,
}

/// Three stages, each of which holds back what the next bytes may still change.
struct Filter {
    partial_character: Vec<u8>,
    stops: Vec<String>,
    partial_stop: String,
    found_stop: Option<usize>,
    tags: &'static ThoughtTags,
    phase: Phase,
    partial_tag: String,
}

impl Filter {
    fn new(stops: Vec<String>, opening: Opening, tags: &'static ThoughtTags) -> Self {
        let phase = match opening {
            Opening::Plain => Phase::Answer,
            Opening::Reply => Phase::Undecided,
            Opening::Thought => Phase::ThoughtStart,
        };
        Self {
            partial_character: Vec::new(),
            stops,
            partial_stop: String::new(),
            found_stop: None,
            tags,
            phase,
            partial_tag: String::new(),
        }
    }

    fn push(&mut self, bytes: &[u8], is_last: bool) -> (Token, bool) {
        let text = self.whole_characters(bytes, is_last);
        let (text, stopped) = self.before_stop(&text, is_last);
        (self.split_thought(&text, is_last || stopped), stopped)
    }

    fn whole_characters(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.partial_character.extend_from_slice(bytes);
        let tail = self.partial_character.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = !is_last && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.partial_character.len() - if may_complete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.partial_character.drain(..end).as_slice()).into_owned()
    }

    fn before_stop(&mut self, text: &str, is_last: bool) -> (String, bool) {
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
        (self.partial_stop.drain(..end).collect(), found.is_some())
    }

    fn split_thought(&mut self, text: &str, is_last: bool) -> Token {
        self.partial_tag += text;
        let (mut token, mut rest) = (Token::default(), self.partial_tag.as_str());
        let &ThoughtTags { start, label, end, .. } = self.tags;
        loop {
            let trimmed = rest.trim_start();
            (self.phase, rest) = match self.phase {
                Phase::Undecided => match trimmed.strip_prefix(start) {
                    Some(thought) => (Phase::Label, thought),
                    None if start.starts_with(trimmed) && !is_last => break,
                    None => (Phase::Answer, rest),
                },
                Phase::Label => match rest.strip_prefix(label) {
                    None if label.starts_with(rest) && !is_last => break,
                    thought => (Phase::ThoughtStart, thought.unwrap_or(rest)),
                },
                Phase::ThoughtStart | Phase::AnswerStart if trimmed.is_empty() => {
                    rest = "";
                    break;
                }
                Phase::ThoughtStart => (Phase::Thought, trimmed),
                Phase::AnswerStart => (Phase::Answer, trimmed),
                Phase::Thought => {
                    let closed = rest.split_once(end);
                    let open = &rest[..if is_last { rest.len() } else { start_of_partial(rest, end) }];
                    token.reasoning += closed.map_or(open, |(thought, _)| thought).trim_end();
                    let Some((_, answer)) = closed else {
                        rest = &rest[token.reasoning.len()..];
                        break;
                    };
                    (Phase::AnswerStart, answer)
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

/// Where the longest end of `text` that could begin `pattern` starts.
pub(crate) fn start_of_partial(text: &str, pattern: &str) -> usize {
    let mut starts = text.len().saturating_sub(pattern.len())..text.len();
    starts.find(|&start| text.get(start..).is_some_and(|end| pattern.starts_with(end))).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the bytes in pieces of every size, which must all give the same answer, thought and stop.
    fn filter(bytes: impl AsRef<[u8]>, stops: &[&str], opening: Opening) -> (String, String, bool) {
        filter_with(bytes, stops, opening, ThoughtTags::USUAL)
    }

    fn filter_with(
        bytes: impl AsRef<[u8]>,
        stops: &[&str],
        opening: Opening,
        tags: &'static ThoughtTags,
    ) -> (String, String, bool) {
        let bytes = bytes.as_ref();
        let mut results = (1..=bytes.len()).map(|size| {
            let mut filter = Filter::new(stops.iter().map(|&stop| stop.to_owned()).collect(), opening, tags);
            let (mut text, mut reasoning) = (String::new(), String::new());
            for (index, piece) in bytes.chunks(size).enumerate() {
                let (token, stopped) = filter.push(piece, (index + 1) * size >= bytes.len());
                (text, reasoning) = (text + &token.text, reasoning + &token.reasoning);
                if stopped {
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
        let (text, _, stopped) = filter(bytes, stops, Opening::Plain);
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
        let split = |text: &str, opening| {
            let (text, reasoning, _) = filter(text, &[], opening);
            [reasoning, text]
        };
        assert_eq!(
            split("\n<think>\nA < b\n\nc\n</think>\n\nYes </think>", Opening::Reply),
            ["A < b\n\nc", "Yes </think>"]
        );
        assert_eq!(split("Hmm.\n</think>\nNo.", Opening::Thought), ["Hmm.", "No."]);
        assert_eq!(split("<think>\n\n</think>\n\nHi", Opening::Reply), ["", "Hi"]);
        assert_eq!(split("<think>cut </thi", Opening::Reply), ["cut </thi", ""]);
        assert_eq!(split(" <thin", Opening::Reply), ["", " <thin"]);
        assert_eq!(split("Use <think>.", Opening::Reply), ["", "Use <think>."]);
        assert_eq!(split("<think>a</think>", Opening::Plain), ["", "<think>a</think>"]);
    }

    #[test]
    fn each_family_has_its_own_tags() {
        for (end, reply) in [
            ("<channel|>", "<|channel>thought\nthoughts <think><channel|>Yes"),
            ("[/THINK]", "[THINK]thoughts <think>[/THINK]Yes"),
        ] {
            let tags = ThoughtTags::choose(|tag| tag == end, |_| false);
            assert_eq!(filter_with(reply, &[], Opening::Reply, tags), ("Yes".into(), "thoughts <think>".into(), false));
        }
    }
}
