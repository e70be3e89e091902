//! Embeds a request's texts in small batches, so that a large request cannot starve the others.

use super::{
    metrics::{Latency, TokenCounts},
    request_metrics::RequestMetrics,
};
use crate::{
    error::Result,
    inference::submit::{self, TEXTS_PER_BATCH},
};

/// A batch is closed once it has this many tokens. The request then queues again for the engine.
const TOKENS_PER_BATCH: usize = 512;

/// The memory for one number of a vector: the `f32`, and its text in the response.
pub const BYTES_PER_NUMBER: usize = 4 + 12;

/// Returns the vectors, and the number of tokens.
pub async fn embed_in_batches(metrics: &RequestMetrics, texts: Vec<Vec<u32>>) -> Result<(Vec<Vec<f32>>, usize)> {
    let mut texts = texts.into_iter().peekable();
    let mut vectors = Vec::new();
    let mut total = 0;
    while texts.peek().is_some() {
        let mut batch = Vec::new();
        let mut tokens = 0;
        while let Some(ids) = texts.next_if(|_| tokens < TOKENS_PER_BATCH && batch.len() < TEXTS_PER_BATCH) {
            tokens += ids.len();
            batch.push(ids);
        }
        let _slot = metrics.served.acquire_engine_slot().await;
        vectors.extend(submit::embed(&metrics.served.model, batch).await.map_err(|error| metrics.api_error(&error))?);
        metrics.count_tokens(TokenCounts { prompt: tokens, ..TokenCounts::default() });
        total += tokens;
    }
    metrics.observe(Latency::EndToEnd, metrics.log.arrived);
    Ok((vectors, total))
}
