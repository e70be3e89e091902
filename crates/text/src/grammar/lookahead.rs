//! Follows draft tokens through a grammar, for speculative decoding.
//!
//! It has a parser of its own, which it rolls back between drafts. So nothing that happens here can change a reply's
//! masks, and after any failure it simply gives no more advice.

use std::{
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use llguidance::{
    panic_utils::catch_unwind,
    toktrie::{SimpleVob, TokTrie},
};

use super::matcher::ParserState;

/// A mask with more tokens than this leaves the choice to the model.
const MAX_ALLOWED: usize = 256;

/// The most continuations that are worth suggesting.
const MAX_CONTINUATIONS: usize = 8;

/// Looking ahead may take this long at first, and so much more for each token of the reply. A grammar that is slow to
/// parse would otherwise cost more than its drafts save.
const INITIAL_ALLOWANCE: Duration = Duration::from_millis(20);
const ALLOWANCE_PER_TOKEN: Duration = Duration::from_millis(1);

#[derive(Clone, Default)]
pub(super) struct Lookahead {
    state: Option<ParserState>,
    /// How many tokens of the reply the parser has taken.
    reply_len: usize,
    /// The draft tokens that it has taken after those.
    draft: Vec<u32>,
    time_spent: Duration,
    has_failed: bool,
}

/// Where a reply is in its grammar.
pub(super) struct Position<'a> {
    /// The reply's own parser.
    pub state: &'a ParserState,
    pub tokens: &'a [u32],
    pub lexer_slack: usize,
}

impl Lookahead {
    /// See [`GrammarMatcher::constrain_draft`](super::GrammarMatcher::constrain_draft).
    pub fn constrain(&mut self, reply: &Position, draft: &[u32], candidates: &mut Vec<u32>) -> Vec<u32> {
        let allowance = INITIAL_ALLOWANCE + ALLOWANCE_PER_TOKEN.saturating_mul(reply.tokens.len() as u32);
        if self.has_failed || self.time_spent > allowance {
            return Vec::new();
        }
        let started = Instant::now();
        let continuations = catch_unwind(AssertUnwindSafe(|| Ok(self.try_to_constrain(reply, draft, candidates))));
        self.time_spent += started.elapsed();
        continuations.ok().flatten().unwrap_or_else(|| {
            *self = Self { has_failed: true, ..Self::default() };
            Vec::new()
        })
    }

    fn try_to_constrain(&mut self, reply: &Position, draft: &[u32], candidates: &mut Vec<u32>) -> Option<Vec<u32>> {
        let parser = &mut self.move_to(reply, draft)?.parser;
        let offered = candidates.len();
        candidates.retain(|&token| parser.validate_token(token).unwrap_or(false));
        // A mask takes long where most tokens are allowed, as in a string, and it has nothing to suggest there.
        if 2 * candidates.len() > offered || parser.check_stop().ok()? {
            return Some(Vec::new());
        }
        let allowed = parser.compute_mask().ok()?;
        Some(continuations(&allowed, parser.token_env.tok_trie()))
    }

    /// Brings the parser to the end of the reply and then of the draft.
    fn move_to(&mut self, reply: &Position, draft: &[u32]) -> Option<&mut ParserState> {
        if self.state.as_ref().is_none_or(|state| state.has_outgrown(reply.lexer_slack)) {
            (self.state, self.reply_len) = (Some(reply.state.clone()), reply.tokens.len());
            self.draft.clear();
        }
        let state = self.state.as_mut()?;
        let wanted = [&reply.tokens[self.reply_len..], draft].concat();
        let kept = self.draft.iter().zip(&wanted).take_while(|(taken, wanted)| taken == wanted).count();
        state.parser.rollback(self.draft.len() - kept).ok()?;
        for &token in &wanted[kept..] {
            state.parser.consume_token(token).ok()?;
        }
        self.reply_len = reply.tokens.len();
        draft.clone_into(&mut self.draft);
        Some(state)
    }
}

/// If a mask allows only a few texts, the longest token that begins each of them.
pub(super) fn continuations(allowed: &SimpleVob, vocabulary: &TokTrie) -> Vec<u32> {
    if allowed.num_set() > MAX_ALLOWED {
        return Vec::new();
    }
    let mut tokens = allowed.to_list();
    tokens.retain(|&token| token != vocabulary.eos_token());
    // In this order, a token that begins another comes just before one that it begins.
    tokens.sort_unstable_by_key(|&token| vocabulary.token(token));
    let begins_next = |index: usize| {
        tokens.get(index + 1).is_some_and(|&next| vocabulary.token(next).starts_with(vocabulary.token(tokens[index])))
    };
    let longest = Vec::from_iter((0..tokens.len()).filter(|&index| !begins_next(index)).map(|index| tokens[index]));
    if longest.len() <= MAX_CONTINUATIONS { longest } else { Vec::new() }
}
