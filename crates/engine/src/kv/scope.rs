//! Decides which requests may reuse each other's entries in the prefix cache.
//!
//! A client sees how much of its prompt was cached, in `cached_tokens` and in the time taken. If that grew by one for each
//! token that it guessed, it could read another client's prompt token by token. So a scope can make its prompt private:
//! other requests then reuse it only in whole pages, unless they already hold all of it.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokenmill_core::{AdapterSet, PAGE_SIZE};

use crate::media::{MediaHash, MediaItem};

/// What a cache entry is keyed by, beside its tokens.
#[derive(Clone, Default)]
pub struct CacheScope {
    /// The SHA-256 of the request's cache salt and of its adapters. Requests that differ in it share nothing.
    pub(crate) salt: Option<[u8; 32]>,
    /// The LoRA adapters with which the keys are computed.
    pub(crate) adapters: AdapterSet,
    /// Whether the keys were computed with LongRoPE's long factors.
    pub(crate) longrope: bool,
    /// What a request must start with to reuse part of a page. It is empty if any request may.
    private_prompt: Arc<[u32]>,
    /// The first position and the hash of each media item. Their placeholder tokens do not tell them apart.
    media: Arc<[(usize, MediaHash)]>,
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
        Self { salt, private_prompt: private_prompt.into(), ..Self::default() }
    }

    /// Applies LoRA adapters to the request. `digest` must stand for their weights, their scales and their order.
    pub fn with_adapters(self, adapters: AdapterSet, digest: &[u8; 32]) -> Self {
        if adapters.is_empty() {
            return self;
        }
        // No text starts with this byte, so no client's salt can stand for an adapter.
        let mut hash = Sha256::new_with_prefix([0xff]).chain_update(digest);
        if let Some(salt) = self.salt {
            hash.update(salt);
        }
        Self { salt: Some(hash.finalize().into()), adapters, ..self }
    }

    pub(crate) fn with_media(self, items: &[MediaItem]) -> Self {
        Self { media: items.iter().map(|item| (item.placeholders.start, item.hash)).collect(), ..self }
    }

    pub(crate) fn is_private(&self) -> bool {
        !self.private_prompt.is_empty()
    }

    /// Up to which position the same tokens have the same keys and values in both scopes.
    pub(crate) fn shared_len(&self, other: &Self) -> usize {
        if self.salt != other.salt || self.longrope != other.longrope {
            return 0;
        }
        let same = self.media.iter().zip(other.media.iter()).take_while(|(own, others)| own == others).count();
        let first_different = [self, other].into_iter().filter_map(|scope| scope.media.get(same));
        first_different.map(|&(position, _)| position).min().unwrap_or(usize::MAX)
    }

    /// How many tokens a request may reuse from an entry of this scope. The entry starts at `position`, and its first
    /// `matching` tokens are the same as the request's.
    pub(crate) fn reusable(&self, request: Lookup, position: usize, matching: usize) -> usize {
        let shared_len = self.shared_len(request.scope);
        let matching = matching.min(shared_len.saturating_sub(position));
        let whole_pages = matching / PAGE_SIZE * PAGE_SIZE;
        let has_prompt = || shared_len >= self.private_prompt.len() && request.tokens.starts_with(&self.private_prompt);
        if whole_pages == matching || has_prompt() { matching } else { whole_pages }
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
