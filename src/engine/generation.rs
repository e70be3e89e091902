//! One reply in the making: picks each token, turns it into text, and knows when the reply has ended.

use tokenmill_core::{Result, error};
use tokenmill_text::{Detokenizer, GrammarMatcher};

use super::{Sampler, logprobs};
use crate::{StopReason, Token};

pub(crate) struct Generation {
    pub sampler: Sampler,
    pub detokenizer: Detokenizer,
    pub guide: Option<GrammarMatcher>,
    pub stop_ids: Vec<u32>,
    pub max_tokens: usize,
    /// The most tokens in a thought, and the token that ends one.
    pub thought_limit: Option<(usize, u32)>,
    /// How many of the likeliest tokens to report with each, if log-probabilities are wanted.
    pub alternatives: Option<usize>,
}

impl Generation {
    /// Picks the token for `position`, which makes the reply `count` long. The logits are finite, up to `largest`.
    /// Returns its id, and why the reply ends there if it does. The token itself comes from [`Generation::release`].
    pub(super) fn next(
        &mut self,
        logits: &[f32],
        largest: f32,
        [position, count, context]: [usize; 3],
    ) -> Result<(u32, Option<StopReason>)> {
        let closing = self.thought_limit.filter(|&(limit, id)| {
            self.detokenizer.is_thinking()
                && self.detokenizer.thinking_tokens() >= limit
                && self.guide.as_ref().is_none_or(|guide| guide.allows(id))
        });
        let id =
            closing.map(|(_, id)| id).or_else(|| self.sampler.sample(logits, largest, position, self.guide.as_ref()));
        let id = id.ok_or_else(|| {
            error!(InvalidInput, "this model has no token for what the schema needs next; change the schema")
        })?;
        let is_stop = self.stop_ids.contains(&id) || self.detokenizer.stops_at(id);
        let is_complete = is_stop || self.guide.as_mut().map_or(Ok(false), |guide| guide.accept(id))?;
        let reason = [
            (is_complete, StopReason::Stop),
            (count >= self.max_tokens, StopReason::Length),
            (position + 1 >= context, StopReason::Context),
        ];
        let reason = reason.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
        let mut token = self.detokenizer.push(id, !is_stop, reason.is_some());
        let spell = |id| self.detokenizer.bytes(id);
        let alternatives = self.alternatives.filter(|_| !is_stop && !self.detokenizer.is_thinking());
        token.logprobs = alternatives.map(|count| logprobs::of(logits, largest, id, count, spell));
        self.detokenizer.hold(token);
        Ok((id, self.detokenizer.stop_string().map(|_| StopReason::Stop).or(reason)))
    }

    /// The next token for the caller. All are released once the reply has ended.
    pub(super) fn release(&mut self) -> Option<Token> {
        self.detokenizer.release()
    }
}
