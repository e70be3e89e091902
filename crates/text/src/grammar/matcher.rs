//! Tracks one reply through its grammar, and gives the token mask for each step.

use std::{panic::AssertUnwindSafe, sync::Arc};

use llguidance::{TokenParser, panic_utils::catch_unwind, toktrie::SimpleVob};
use tokenmill_core::Result;

use super::{
    describe,
    lookahead::{Lookahead, Position, continuations},
};
use crate::schema::{SchemaFault, refusal};

/// A lexer is rebuilt when it exceeds twice its initial size by this much.
const LEXER_SLACK_BYTES: usize = 16 << 20;

/// One reply's state in a grammar. A clone shares the compiled grammar, but no mutable state.
#[derive(Clone)]
pub struct GrammarMatcher {
    /// The parser before its first token. It is only ever copied.
    initial: Arc<TokenParser>,
    /// The reply's own parser. It is created at the first token, so a queued request takes no memory for it.
    state: Option<ParserState>,
    /// The tokens so far, which are replayed when the lexer is rebuilt.
    tokens: Vec<u32>,
    /// The bitmask of the tokens that may come next.
    allowed: SimpleVob,
    /// The end-of-sequence id that llguidance sees. It is past the vocabulary, and stands for every stop token.
    eos_id: u32,
    stop_ids: Vec<u32>,
    warning: Option<String>,
    lookahead: Lookahead,
    /// [`LEXER_SLACK_BYTES`], unless a test changes it.
    pub(super) lexer_slack: usize,
}

/// A parser with a lexer of its own.
pub(super) struct ParserState {
    pub parser: TokenParser,
    /// The size of the lexer after its first mask, in bytes.
    first_lexer_size: Option<usize>,
}

/// The parser's own `clone` would share its lexer.
impl Clone for ParserState {
    fn clone(&self) -> Self {
        Self { parser: self.parser.deep_clone(), first_lexer_size: self.first_lexer_size }
    }
}

impl ParserState {
    fn new(initial: &TokenParser) -> Self {
        Self { parser: initial.deep_clone(), first_lexer_size: None }
    }

    /// Consumes these tokens, and returns the mask of those that may come next.
    fn advance(&mut self, tokens: &[u32]) -> Result<SimpleVob, SchemaFault> {
        let parser = &mut self.parser;
        let advance = || {
            for &token in tokens {
                parser.consume_token(token)?;
            }
            if parser.check_stop()? { Ok(parser.token_env.tok_trie().eos_token_set()) } else { parser.compute_mask() }
        };
        let allowed = catch_unwind(AssertUnwindSafe(advance)).map_err(|cause| describe(&cause))?;
        self.first_lexer_size = self.first_lexer_size.or(Some(self.lexer_size()));
        Ok(allowed)
    }

    /// Whether the lexer is more than `slack` bytes over twice its first size.
    pub fn has_outgrown(&self, slack: usize) -> bool {
        self.first_lexer_size.is_some_and(|size| self.lexer_size() > 2 * size + slack)
    }

    fn lexer_size(&self) -> usize {
        self.parser.parser.lexer_stats().num_bytes
    }
}

impl GrammarMatcher {
    pub(super) fn new(mut initial: TokenParser, eos_id: u32, stop_ids: &[u32]) -> Result<Self, SchemaFault> {
        initial.start_without_prompt();
        let allowed = ParserState::new(&initial).advance(&[])?;
        Ok(Self {
            initial: Arc::new(initial),
            state: None,
            tokens: Vec::new(),
            allowed,
            eos_id,
            stop_ids: stop_ids.to_vec(),
            warning: None,
            lookahead: Lookahead::default(),
            lexer_slack: LEXER_SLACK_BYTES,
        })
    }

    pub(super) fn with_warning(self, warning: Option<String>) -> Self {
        Self { warning, ..self }
    }

    /// Names the keywords of the schemas that are not enforced, if there are any.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// Whether this token may come next.
    pub fn allows(&self, id: u32) -> bool {
        self.allowed.is_allowed(if self.stop_ids.contains(&id) { self.eos_id } else { id })
    }

    /// Sets the logits of the tokens that may not come next to minus infinity.
    pub fn mask(&self, logits: &mut [f32]) {
        // The bitmask has no meaningful bits for stop tokens, so their logits are saved here and masked separately.
        let stop_logits: Vec<_> =
            self.stop_ids.iter().filter_map(|&id| Some((id, *logits.get(id as usize)?))).collect();
        for (logits, &word) in logits.chunks_mut(32).zip(self.allowed.as_slice()) {
            if word == u32::MAX {
                continue;
            }
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        for (id, logit) in stop_logits {
            logits[id as usize] = if self.allows(id) { logit } else { f32::NEG_INFINITY };
        }
    }

    /// Advances past a token that was allowed. Returns whether the reply is now complete.
    pub fn accept(&mut self, id: u32) -> Result<bool> {
        // A stop token has no text for the grammar. It gets here if a special token was given as a stop string, since
        // that does not end the reply inside reasoning.
        if self.stop_ids.contains(&id) {
            return Ok(false);
        }
        self.tokens.push(id);
        // The lexer caches every state that computing a mask has visited, and a string with a length limit adds states
        // at each character. A new lexer that replays the reply has only the states that the reply passed through.
        if self.state.as_ref().is_some_and(|state| state.has_outgrown(self.lexer_slack)) {
            self.state = None;
        }
        let allowed = match &mut self.state {
            Some(state) => state.advance(&[id]),
            None => self.state.insert(ParserState::new(&self.initial)).advance(&self.tokens),
        };
        self.allowed = allowed.map_err(|cause| refusal("the schema or grammar", &cause))?;
        Ok(self.allowed.first_bit_set() == Some(self.eos_id as usize))
    }

    /// For speculative decoding, looks at what may follow the reply so far and then `draft`. It removes the
    /// `candidates` that may not. If only a few texts may, as in a key of a JSON object, it returns a token for each.
    pub fn constrain_draft(&mut self, draft: &[u32], candidates: &mut Vec<u32>) -> Vec<u32> {
        // A stop token ends the reply, so no row has to follow it.
        candidates.retain(|id| *id < self.eos_id && !self.stop_ids.contains(id));
        if draft.is_empty() {
            candidates.retain(|&id| self.allowed.is_allowed(id));
            return continuations(&self.allowed, self.initial.token_env.tok_trie());
        }
        let Some(state) = &self.state else { return Vec::new() };
        self.lookahead.constrain(
            &Position { state, tokens: &self.tokens, lexer_slack: self.lexer_slack },
            draft,
            candidates,
        )
    }

    /// The parser that has taken the tokens so far.
    #[cfg(test)]
    pub(super) fn parser(&self) -> &TokenParser {
        self.state.as_ref().map_or(&self.initial, |state| &state.parser)
    }
}
