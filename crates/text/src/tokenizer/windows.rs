//! Tokenizes a long text in overlapping windows, and gives the ids that it would have as a whole.
//!
//! The `tokenizers` crate takes up to 500 times the memory of its text. Both ends of a window may be tokenized wrongly:
//! its start may get a space put before it, and its end may break a word. So each window is used only up to a cut that
//! no later text can move, and the next window starts before that cut and must agree on it.

use std::ops::Range;

use tokenizers::{ModelWrapper, PreTokenizerWrapper, Tokenizer, pre_tokenizers::split::SplitPattern};
use tokenmill_core::{Result, error};

use crate::cancellation::check_cancelled;

/// A window with no cut in it grows up to this. It also keeps the regex engine under its limit on backtracking, past
/// which it stops splitting in silence.
const MAX_WINDOW_BYTES: usize = 512 << 10;

/// How far a window reaches past the one before it.
const STEP_BYTES: usize = 16 << 10;

/// The smallest step, for when only a few tokens are wanted.
const LEAST_STEP_BYTES: usize = 4 << 10;

/// How much of each end of a window is not trusted, apart from the room for an added token.
const MARGIN_BYTES: usize = 256;

/// How many starts are tried for a window inside a word.
const STARTS: usize = 64;

/// A token, and the bytes of the text that it came from.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TokenSpan {
    pub id: u32,
    pub bytes: Range<usize>,
    pub starts_word: bool,
}

/// Tokenizes these bytes of the text as if there were no others.
type Tokenize<'a> = &'a dyn Fn(Range<usize>) -> Result<Vec<TokenSpan>>;

/// How the texts of one tokenizer are cut.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    step: usize,
    /// The end of a window may hold the start of an added token.
    end_margin: usize,
    /// Whether a cut may be inside a word, as it must be where the whole text is one word.
    cuts_words: bool,
}

struct Window {
    bytes: Range<usize>,
    tokens: Vec<TokenSpan>,
    /// The index of the first token that has not been taken.
    first: usize,
}

impl Windows {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let added = tokenizer.get_added_vocabulary().get_vocab().keys();
        // Two BPE tokenizations that share a token can be joined there, since a tokenization is correct if each
        // adjacent pair in it is.
        let is_plain_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(model)
            if model.continuing_subword_prefix.is_none() && model.end_of_word_suffix.is_none());
        Self {
            step: STEP_BYTES,
            end_margin: MARGIN_BYTES + added.map(String::len).max().unwrap_or(0),
            cuts_words: is_plain_bpe && tokenizer.get_pre_tokenizer().is_none_or(splits_only_at_marks),
        }
    }

    /// The ids of the text. It may stop early, once it has more than `max_tokens`.
    pub fn encode(self, text: &str, max_tokens: usize, tokenize: Tokenize) -> Result<Vec<u32>> {
        let tokenize = &|bytes| check_cancelled().and_then(|()| tokenize(bytes));
        let step = self.step.min(max_tokens.saturating_mul(8).max(LEAST_STEP_BYTES));
        let walk = Walk { windows: Self { step, ..self }, text, tokenize };
        let bytes = 0..text.ceil_char_boundary(step);
        let mut window = Window { tokens: tokenize(bytes.clone())?, bytes, first: 0 };
        let mut ids = Vec::new();
        while window.bytes.end < text.len() {
            if let Some(cut) = walk.last_cut(&window)
                && let Some(next) = walk.next(&window, cut)?
            {
                ids.extend(window.tokens[window.first..cut].iter().map(|token| token.id));
                if ids.len() > max_tokens {
                    return Ok(ids);
                }
                window = next;
            } else {
                window = walk.grow(window)?;
            }
        }
        ids.extend(window.tokens[window.first..].iter().map(|token| token.id));
        Ok(ids)
    }
}

/// Whether a pre-tokenizer splits only at fixed characters. A regex does not: started inside a word, it may end that
/// word elsewhere.
fn splits_only_at_marks(step: &PreTokenizerWrapper) -> bool {
    match step {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().all(splits_only_at_marks),
        PreTokenizerWrapper::Split(split) => matches!(&split.pattern, SplitPattern::String(mark) if mark.len() == 1),
        PreTokenizerWrapper::Metaspace(_) => true,
        _ => false,
    }
}

/// The windows of one text.
struct Walk<'a> {
    windows: Windows,
    text: &'a str,
    tokenize: Tokenize<'a>,
}

impl Walk<'_> {
    /// Whether the text can be cut before this token. That is never between two tokens of one character.
    fn is_cut(&self, tokens: &[TokenSpan], index: usize) -> bool {
        let before = &tokens[index - 1];
        let after = &tokens[index];
        let are_apart = before.bytes.start < after.bytes.start && before.bytes.end <= after.bytes.start;
        are_apart && (after.starts_word || self.windows.cuts_words)
    }

    /// The index of the last token before which the window is final.
    fn last_cut(&self, Window { bytes, tokens, first }: &Window) -> Option<usize> {
        let end = self.text.floor_char_boundary(bytes.end.saturating_sub(self.windows.end_margin).max(bytes.start));
        // White space is split by what comes after all of it, and an added token there may take it all.
        let end = bytes.start + self.text[bytes.start..end].trim_end().len();
        let cuts =
            (first + 1..tokens.len()).filter(|&index| tokens[index].bytes.start < end && self.is_cut(tokens, index));
        // The last word may yet join the one before it.
        cuts.rev().nth(1)
    }

    /// The window that continues from a cut, if one can be found that agrees on it.
    fn next(&self, window: &Window, cut: usize) -> Result<Option<Window>> {
        let tokens = &window.tokens;
        let before = &window.tokens[cut - 1];
        let is_early = |index: usize| tokens[index].bytes.start + MARGIN_BYTES <= before.bytes.start;
        let Some(first) = (1..cut).rfind(|&index| is_early(index) && self.is_cut(tokens, index)) else {
            return Ok(None);
        };
        let start = self.text.floor_char_boundary(tokens[first].bytes.start);
        if let Some(next) = self.resume(start..self.further(start..window.bytes.end), before)? {
            return Ok(Some(next));
        }
        // A space that is put before a run of one letter shifts all of its tokens. Some other start undoes that.
        let others = self.text[start..].char_indices().skip(1).take(if self.windows.cuts_words { STARTS } else { 0 });
        let near_end = self.text.ceil_char_boundary(before.bytes.end + self.windows.end_margin);
        for start in others.map(|(offset, _)| start + offset).take_while(|&start| start < before.bytes.start) {
            if self.resume(start..near_end, before)?.is_some() {
                return self.resume(start..self.further(start..window.bytes.end), before);
            }
        }
        Ok(None)
    }

    /// The same window with a later end.
    fn grow(&self, Window { bytes, tokens, first }: Window) -> Result<Window> {
        let too_long = || {
            error!(
                ContextOverflow,
                "over 512 KiB of the text is only white space or a few long words; break it up, or shorten it"
            )
        };
        let before = tokens[..first].last().cloned();
        let larger = bytes.start..self.further(bytes.clone());
        drop(tokens);
        match before {
            _ if larger.end <= bytes.end => Err(too_long()),
            Some(before) => self.resume(larger, &before)?.ok_or_else(too_long),
            None => Ok(Window { tokens: (self.tokenize)(larger.clone())?, bytes: larger, first: 0 }),
        }
    }

    /// A later end for a window. A long one grows by half, which keeps the time linear.
    fn further(&self, bytes: Range<usize>) -> usize {
        let len = bytes.len() + self.windows.step.max(bytes.len() / 2);
        self.text.floor_char_boundary(bytes.start + len.min(MAX_WINDOW_BYTES))
    }

    /// A window over these bytes, if it has this token with a cut after it.
    fn resume(&self, bytes: Range<usize>, before: &TokenSpan) -> Result<Option<Window>> {
        let tokens = (self.tokenize)(bytes.clone())?;
        let first = (1..tokens.len()).find(|&index| tokens[index - 1] == *before && self.is_cut(&tokens, index));
        Ok(first.map(|first| Window { bytes, tokens, first }))
    }
}

#[cfg(test)]
mod tests;
