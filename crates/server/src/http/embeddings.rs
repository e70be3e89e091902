//! Runs a request's texts to embed or to rerank in small batches, so that a large request cannot starve the others.

use tokenmill::PreparedInput;

use super::{
    metrics::{Latency, TokenCounts},
    request_metrics::RequestMetrics,
};
use crate::{
    error::Result,
    inference::submit::{self, TEXTS_PER_BATCH},
};

/// A batch is closed once it has this many tokens. The request then queues again for the engine.
const TOKENS_PER_BATCH: usize = 1024;

/// Returns the results, and the number of tokens.
pub async fn encode_in_batches(metrics: &RequestMetrics, inputs: Vec<PreparedInput>) -> Result<(Vec<Vec<f32>>, usize)> {
    let mut inputs = inputs.into_iter().peekable();
    let mut results = Vec::new();
    let mut total = 0;
    while inputs.peek().is_some() {
        let mut batch = Vec::new();
        let mut tokens = 0;
        while let Some(input) = inputs.next_if(|_| tokens < TOKENS_PER_BATCH && batch.len() < TEXTS_PER_BATCH) {
            tokens += input.ids().len();
            batch.push(input);
        }
        let _slot = metrics.served.acquire_engine_slot().await;
        results.extend(submit::encode(&batch).await.map_err(|error| metrics.api_error(&error))?);
        metrics.count_tokens(TokenCounts { prompt: tokens, ..TokenCounts::default() });
        total += tokens;
    }
    metrics.observe(Latency::EndToEnd, metrics.log.arrived);
    Ok((results, total))
}
