//! Applies the bans and biases of a model and of a request to the logits of one reply, as Transformers' logits processors do.

use std::sync::Arc;

use tokenmill_engine::LogitsProcessor;
use tokenmill_models::TokenRules;

/// The logit of a token that cannot be picked.
const BANNED: f32 = f32::NEG_INFINITY;

pub(super) struct TokenRulesProcessor {
    rules: TokenRules,
    stop_ids: Vec<u32>,
    prompt_len: usize,
    /// The prompt and the reply so far.
    tokens: Vec<u32>,
}

impl TokenRulesProcessor {
    /// It is `None` for a model without rules, which keeps its sampling on the fast path.
    pub fn new(rules: &TokenRules, prompt: &[u32], stop_ids: &[u32]) -> Option<Self> {
        (*rules != TokenRules::default()).then(|| Self {
            rules: rules.clone(),
            stop_ids: stop_ids.to_vec(),
            prompt_len: prompt.len(),
            tokens: prompt.to_vec(),
        })
    }

    /// The last token of `sequence`, if the text so far ends with all its other tokens.
    fn completing(&self, sequence: &[u32]) -> Option<u32> {
        let (&last, before) = sequence.split_last()?;
        self.tokens.ends_with(before).then_some(last)
    }
}

impl LogitsProcessor for TokenRulesProcessor {
    fn add_bias(&self, logits: &mut [f32]) {
        for (sequence, bias) in &self.rules.sequence_bias {
            if let Some(logit) = self.completing(sequence).and_then(|id| logits.get_mut(id as usize)) {
                *logit = (*logit + bias).min(f32::MAX);
            }
        }
    }

    fn penalize(&self, logits: &mut [f32]) {
        let rules = &self.rules;
        let generated = self.tokens.len() - self.prompt_len;
        let mut banned = rules.suppress_tokens.clone();
        if generated == 0 {
            banned.extend(&rules.begin_suppress_tokens);
        }
        if generated < rules.min_new_tokens || self.tokens.len() < rules.min_length {
            banned.extend(&self.stop_ids);
        }
        // As in Transformers, a stop token on its own is no bad word.
        let is_stop = |word: &[u32]| matches!(word, [id] if self.stop_ids.contains(id));
        let bad_words = rules.bad_words_ids.iter().filter(|word| !is_stop(word));
        banned.extend(bad_words.filter_map(|word| self.completing(word)));
        if rules.no_repeat_ngram_size > 0 {
            banned.extend(self.tokens.windows(rules.no_repeat_ngram_size).filter_map(|ngram| self.completing(ngram)));
        }
        for id in banned {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit = BANNED;
            }
        }
    }

    fn accept(&mut self, id: u32) {
        self.tokens.push(id);
    }
}

/// Bans all but some tokens. It has a flag for each id, which the choices of a request share.
#[derive(Clone)]
pub(super) struct AllowedTokens(Arc<[bool]>);

impl AllowedTokens {
    /// The ids must be within the vocabulary.
    pub fn new(ids: &[u32], vocabulary: usize) -> Self {
        let mut is_allowed = vec![false; vocabulary];
        for &id in ids {
            is_allowed[id as usize] = true;
        }
        Self(is_allowed.into())
    }
}

impl LogitsProcessor for AllowedTokens {
    fn penalize(&self, logits: &mut [f32]) {
        for (logit, &is_allowed) in logits.iter_mut().zip(&*self.0) {
            *logit = if is_allowed { *logit } else { BANNED };
        }
    }

    fn accept(&mut self, _id: u32) {}
}
