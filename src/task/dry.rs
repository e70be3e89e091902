//! The DRY (don't repeat yourself) penalty. It lowers the logit of a token that would continue a sequence which the
//! text has had before, and by more the longer that repeat is.

use std::collections::{BTreeMap, VecDeque};

use tokenmill_engine::LogitsProcessor;
use tokenmill_text::TextProcessor;

use crate::{Settings, sampler_chain};

// These defaults are llama.cpp's.
const BASE: f32 = 1.75;
const ALLOWED_LENGTH: usize = 2;
const WINDOW: usize = 64;
const BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];

/// It leaves a logit finite, so the token can still be sampled if no other may.
const MAX_PENALTY: f32 = 1e30;

pub(super) struct DryPenalty {
    multiplier: f32,
    base: f32,
    allowed_length: usize,
    window: usize,
    breakers: Vec<String>,
    tokenizer: TextProcessor,
    /// The tokens in the window, from the latest back.
    recent: VecDeque<u32>,
    /// The end of the text, as far back as a breaker that ends in the next token can start.
    tail: Vec<u8>,
    /// The number of tokens after the last breaker. No repeat counts as longer.
    since_breaker: usize,
}

impl DryPenalty {
    /// It is `None` if the settings leave DRY off.
    pub fn new(settings: &Settings, tokenizer: &TextProcessor, prompt: &[u32]) -> Option<Self> {
        let is_on = |&multiplier: &f32| multiplier > 0.0 && sampler_chain::is_listed("dry", settings);
        let mut penalty = Self {
            multiplier: settings.dry_multiplier.filter(is_on)?,
            base: settings.dry_base.unwrap_or(BASE),
            allowed_length: settings.dry_allowed_length.unwrap_or(ALLOWED_LENGTH),
            window: settings.dry_window.unwrap_or(WINDOW),
            breakers: settings.dry_sequence_breakers.clone().unwrap_or_else(|| BREAKERS.map(String::from).into()),
            tokenizer: tokenizer.clone(),
            recent: VecDeque::new(),
            tail: Vec::new(),
            since_breaker: 0,
        };
        for &id in &prompt[prompt.len().saturating_sub(penalty.window)..] {
            penalty.accept(id);
        }
        Some(penalty)
    }

    /// Whether a breaker ends in the last `new_len` bytes of the text.
    fn has_breaker(&self, text: &[u8], new_len: usize) -> bool {
        let ends_with_breaker =
            |end: usize| self.breakers.iter().any(|breaker| text[..end].ends_with(breaker.as_bytes()));
        (text.len() - new_len + 1..=text.len()).any(ends_with_breaker)
    }
}

/// For each offset, the length of the longest common prefix of the tokens and the tokens from that offset on. This is the
/// Z algorithm.
fn common_prefix_lengths(tokens: &VecDeque<u32>) -> Vec<usize> {
    let mut lengths = vec![0; tokens.len()];
    // Of the matches so far, the one that reaches furthest.
    let mut known = 0..0;
    for offset in 1..tokens.len() {
        let mut len = if offset < known.end { lengths[offset - known.start].min(known.end - offset) } else { 0 };
        while tokens.get(offset + len) == Some(&tokens[len]) {
            len += 1;
        }
        lengths[offset] = len;
        if offset + len > known.end {
            known = offset..offset + len;
        }
    }
    lengths
}

impl LogitsProcessor for DryPenalty {
    fn penalize(&self, logits: &mut [f32]) {
        // The longest repeat that each token would continue.
        let mut repeats = BTreeMap::new();
        for (offset, len) in common_prefix_lengths(&self.recent).into_iter().enumerate().skip(1) {
            if let Some(excess) = len.min(self.since_breaker).checked_sub(self.allowed_length) {
                let longest = repeats.entry(self.recent[offset - 1]).or_insert(excess);
                *longest = excess.max(*longest);
            }
        }
        for (id, excess) in repeats {
            let bytes = self.tokenizer.token_bytes(id).unwrap_or_default();
            if !self.has_breaker(&bytes, bytes.len()) {
                logits[id as usize] -= (self.multiplier * libm::powf(self.base, excess as f32)).min(MAX_PENALTY);
            }
        }
    }

    fn accept(&mut self, id: u32) {
        self.recent.push_front(id);
        self.recent.truncate(self.window);
        let bytes = self.tokenizer.token_bytes(id).unwrap_or_default();
        self.tail.extend(&bytes);
        self.since_breaker = if self.has_breaker(&self.tail, bytes.len()) { 0 } else { self.since_breaker + 1 };
        let longest = self.breakers.iter().map(String::len).max().unwrap_or(0);
        self.tail.drain(..self.tail.len().saturating_sub(longest));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LoadOptions, Tokenizer};

    /// The penalties that follow a text with one token for each character, by character.
    fn penalties(text: &str, change: impl Fn(&mut Settings)) -> Vec<(String, f32)> {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny/qwen3");
        let tokenizer = Tokenizer::load(path, &LoadOptions::default()).unwrap();
        let ids = Vec::from_iter(text.chars().map(|character| tokenizer.encode(&character.to_string()).unwrap()[0]));
        let mut settings = Settings { dry_multiplier: Some(0.5), dry_base: Some(2.0), ..Settings::default() };
        change(&mut settings);
        let mut logits = [0.0; 512];
        DryPenalty::new(&settings, tokenizer.text(), &ids).unwrap().penalize(&mut logits);
        let penalized = (0..).zip(logits).filter(|&(_, logit)| logit != 0.0);
        penalized.map(|(id, logit)| (tokenizer.spelling(id).unwrap(), -logit)).collect()
    }

    #[test]
    fn the_penalty_grows_with_the_repeat_and_stops_at_breakers() {
        let expect =
            |pairs: &[(&str, f32)]| Vec::from_iter(pairs.iter().map(|&(text, penalty)| (text.to_owned(), penalty)));
        assert_eq!(penalties("abcdxcdyabcd", |_| {}), expect(&[("x", 2.0), ("y", 0.5)]));
        assert_eq!(penalties("abcdxcdyabcd", |settings| settings.dry_allowed_length = Some(3)), expect(&[("x", 1.0)]));
        assert_eq!(penalties("abcdxcdyabcd", |settings| settings.dry_window = Some(7)), expect(&[("y", 0.5)]));
        assert_eq!(penalties("a:cdxa:cd", |_| {}), expect(&[("x", 0.5)]));
        assert_eq!(penalties("abc:abc", |_| {}), expect(&[]));
        let two_tokens = |settings: &mut Settings| settings.dry_sequence_breakers = Some(vec!["bc".into()]);
        assert_eq!(penalties("abcdxabcd", two_tokens), expect(&[]));
    }
}
