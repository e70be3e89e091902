//! Decides which requests may reuse each other's entries in the prefix cache.
//!
//! A client sees how much of its prompt was cached, in `cached_tokens` and in the time taken. If that grew by one for each
//! token that it guessed, it could read another client's prompt token by token. So a scope can make its prompt private:
//! other requests then reuse it only in whole pages, unless they already hold all of it.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokenmill_core::PAGE_SIZE;

/// What a cache entry is keyed by, beside its tokens.
#[derive(Clone, Default)]
pub struct CacheScope {
    /// The SHA-256 of the request's cache salt. Requests with different salts share nothing.
    pub(crate) salt: Option<[u8; 32]>,
    /// Whether the keys were computed with LongRoPE's long factors.
    pub(crate) longrope: bool,
    /// What a request must start with to reuse part of a page. It is empty if any request may.
    private_prompt: Arc<[u32]>,
}

/// A request that looks for its prefix in the cache.
#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    pub scope: &'a CacheScope,
    /// All its tokens, including those that it must compute anyway.
    pub tokens: &'a [u32],
}

impl CacheScope {
    /// With an empty `private_prompt`, any request that has the same salt may reuse the entries to the token.
    pub fn new(salt: Option<&str>, private_prompt: &[u32]) -> Self {
        let salt = salt.map(|salt| Sha256::digest(salt).into());
        Self { salt, longrope: false, private_prompt: private_prompt.into() }
    }

    pub(crate) fn is_private(&self) -> bool {
        !self.private_prompt.is_empty()
    }

    pub(crate) fn shares_with(&self, other: &Self) -> bool {
        self.salt == other.salt && self.longrope == other.longrope
    }

    /// How many tokens a request may reuse from an entry of this scope, when the first `matching` are the same as its own.
    pub(crate) fn reusable(&self, request: Lookup, matching: usize) -> usize {
        let whole_pages = matching / PAGE_SIZE * PAGE_SIZE;
        if !self.shares_with(request.scope) {
            0
        } else if whole_pages == matching || request.tokens.starts_with(&self.private_prompt) {
            matching
        } else {
            whole_pages
        }
    }

    /// The shortest request that may reuse all of this scope's entries. An entry is a duplicate only if this request could
    /// reuse the existing one. Otherwise a client could tell from the loss of its own entry what the other one holds.
    pub(crate) fn shortest_lookup(&self) -> Lookup<'_> {
        Lookup { scope: self, tokens: &self.private_prompt }
    }
}

pub(crate) fn common_prefix_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
