//! Incremental detokenization: turns each generated id into a [`Token`] that is safe to stream.

use std::{collections::VecDeque, ops::Range};

use super::{Logprobs, StopRules, Token, TokenLogprob, filter::StreamFilter, harmony::HarmonyParser};
use crate::{processor::TextProcessor, reasoning::ReplyStart, tools::ToolCallFormat};

/// The incremental detokenizer of one reply.
pub struct Detokenizer {
    tokenizer: TextProcessor,
    /// Whether the next leading space is SentencePiece's dummy prefix, which is not part of the reply.
    drops_space: bool,
    /// Whether the reply follows a grammar, which sees the control tokens of the call syntax as text.
    is_constrained: bool,
    keeps_special_tokens: bool,
    keeps_stop_string: bool,
    /// For a reply in the Harmony format. It passes only the answer on to the filter.
    harmony: Option<HarmonyParser>,
    filter: StreamFilter,
    /// The control tokens whose text is a stop string, each with the index of that stop string.
    special_stops: Vec<(u32, usize)>,
    thinking_tokens: usize,
    /// Tokens that are not yet released, each with its byte range in the raw text of the reply.
    queue: VecDeque<(Token, Range<usize>)>,
}

impl Detokenizer {
    /// Starts a reply that ends at any of the `stops`.
    pub fn new(tokenizer: &TextProcessor, stops: impl Into<StopRules>, reply_start: ReplyStart) -> Self {
        let stops: StopRules = stops.into();
        let drops_space = reply_start != ReplyStart::Plain && tokenizer.vocabulary().prefixes_space;
        let spelled =
            stops.strings.iter().enumerate().filter_map(|(index, stop)| Some((tokenizer.control_id(stop)?, index)));
        let special_stops = spelled.collect();
        let keeps_stop_string = stops.keeps_string;
        let filter = StreamFilter::new(stops, reply_start, tokenizer.reasoning_tags());
        let harmony = match reply_start {
            ReplyStart::HarmonyHeader => Some(HarmonyParser::in_header()),
            ReplyStart::HarmonyAnswer => Some(HarmonyParser::in_answer()),
            _ => None,
        };
        Self {
            tokenizer: tokenizer.clone(),
            drops_space,
            is_constrained: false,
            keeps_special_tokens: false,
            keeps_stop_string,
            harmony,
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

    /// Keeps a leading space even if it may be SentencePiece's dummy prefix, for a grammar that has matched it.
    pub fn keeping_leading_space(self) -> Self {
        Self { drops_space: false, ..self }
    }

    /// Marks the reply as constrained by a grammar, and parses tool calls in this format, if there is one.
    pub fn constrained(mut self, call_format: Option<ToolCallFormat>) -> Self {
        self.is_constrained = true;
        if let Some(call_format) = call_format.filter(|call_format| !call_format.tools.is_empty()) {
            match &mut self.harmony {
                Some(harmony) => harmony.parse_calls(call_format),
                None => self.filter.parse_calls(call_format),
            }
        }
        self
    }

    /// The special tokens that are given as stop strings. They add no text to a reply, so they are matched by id.
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        let ids = self.special_stops.iter().map(|&(id, _)| id);
        ids.filter(|&id| self.tokenizer.reply_bytes(id, self.is_constrained).is_empty())
    }

    /// Whether this token, if it comes next, is a stop string.
    pub fn stops_at(&self, id: u32) -> bool {
        match &self.harmony {
            Some(harmony) if !harmony.is_answering() => false,
            Some(_) if self.tokenizer.harmony_marker(id).is_some() => {
                self.special_stops.iter().any(|&(stop, _)| stop == id)
            }
            _ => !self.is_thinking() && self.stop_tokens().any(|stop| stop == id),
        }
    }

    /// Adds a generated token. It contributes text only if it is `shown`, which a stop token is not.
    pub fn push(&mut self, id: u32, shown: bool, is_last: bool) -> Token {
        let is_stop_string = !shown && self.stops_at(id) && !self.filter.has_calls();
        let bytes = match shown {
            true => self.text_of(id),
            false if is_stop_string && self.keeps_stop_string => self.bytes(id),
            false => Vec::new(),
        };
        let mut text = &bytes[..];
        if self.drops_space && !text.is_empty() {
            self.drops_space = false;
            text = text.strip_prefix(b" ").unwrap_or(text);
        }
        if self.is_thinking() {
            self.thinking_tokens += 1;
        }
        let marker = self.tokenizer.harmony_marker(id).filter(|_| shown);
        let mut token = self.split(text, marker, is_last);
        token.is_unknown = shown && self.tokenizer.token_bytes(id).is_none();
        if is_stop_string && let Some(&(_, index)) = self.special_stops.iter().find(|(stop, _)| *stop == id) {
            self.filter.stops.stop_at(index);
        }
        Token { id, ..token }
    }

    /// Passes a token through the parsers. `marker` is the Harmony marker that it is, if any.
    fn split(&mut self, text: &[u8], marker: Option<&str>, is_last: bool) -> Token {
        let Some(harmony) = &mut self.harmony else {
            let token = self.filter.push(text, is_last);
            return Token { ends_inside_call: self.filter.is_inside_call(), ..token };
        };
        let token = match marker {
            Some(marker) => harmony.push_marker(marker),
            None => harmony.push_text(text, is_last),
        };
        let answer = self.filter.push(token.text.as_bytes(), is_last || harmony.has_call());
        Token { text: answer.text, ends_inside_call: harmony.is_inside_call(), ..token }
    }

    fn text_of(&self, id: u32) -> Vec<u8> {
        let text = self.tokenizer.reply_bytes(id, self.is_constrained);
        if text.is_empty() && self.keeps_special_tokens { self.bytes(id) } else { text }
    }

    /// Queues the token that was just pushed, for [`Detokenizer::release`].
    pub fn hold(&mut self, mut token: Token) {
        if let Some(harmony) = &self.harmony
            && (!harmony.is_answering() || self.tokenizer.harmony_marker(token.id).is_some())
        {
            token.logprobs = None;
        }
        self.queue.push_back((token, self.filter.latest()));
    }

    /// Takes the next queued token, if it is ready. Only the answer's tokens keep their logprobs, so a token with
    /// logprobs waits while its text may still turn out to start reasoning, a tool call or a stop string.
    pub fn release(&mut self) -> Option<Token> {
        let (token, span) = self.queue.front_mut()?;
        if token.logprobs.is_some() && !self.filter.is_answer(span)? {
            token.logprobs = None;
        }
        self.queue.pop_front().map(|(token, _)| token)
    }

    /// The logprobs of the `chosen` token and of the `top` ones, each with its text.
    pub fn logprobs(&self, chosen: u32, top: impl Iterator<Item = u32>, logprob: impl Fn(u32) -> f32) -> Logprobs {
        let describe = |id| TokenLogprob { id, bytes: self.bytes(id), log_probability: logprob(id) };
        Logprobs { chosen: describe(chosen), top_logprobs: top.map(describe).collect() }
    }

    /// Whether the text of a token has a line feed.
    pub fn has_line_break(&self, id: u32) -> bool {
        self.bytes(id).contains(&b'\n')
    }

    /// The bytes of a token, even a control token.
    fn bytes(&self, id: u32) -> Vec<u8> {
        self.tokenizer.vocabulary().bytes(id).unwrap_or_default()
    }

    /// The stop string that has appeared, if one has.
    pub fn stop_string(&self) -> Option<&str> {
        self.filter.stops.stop_string()
    }

    /// Whether the text has met one of the [`StopRules`].
    pub fn has_stopped(&self) -> bool {
        self.filter.stops.has_stopped()
    }

    /// Whether the reply is now inside its reasoning block.
    pub fn is_thinking(&self) -> bool {
        self.harmony.as_ref().map_or(self.filter.is_thinking(), HarmonyParser::is_thinking)
    }

    /// How many tokens the reasoning has taken so far.
    pub fn thinking_tokens(&self) -> usize {
        self.thinking_tokens
    }
}
