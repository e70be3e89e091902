//! Records what an admitted request does, in both its log line and the Prometheus metrics.

use std::{sync::Arc, time::Instant};

use tokenmill::{Error, Timings};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    metrics::{Latency, TokenCounts},
    request_log::RequestLog,
};
use crate::{
    error::{ApiError, Result},
    registry::Lease,
};

/// It holds the request's model, and its permits in that model's queue, until it is dropped.
pub struct RequestMetrics {
    pub served: Lease,
    pub log: Arc<RequestLog>,
    _permits: OwnedSemaphorePermit,
}

impl RequestMetrics {
    /// Takes a permit for each reply, unless the queue is full or the model cannot run.
    pub fn admit(served: Lease, log: Arc<RequestLog>, replies: usize) -> Result<Self> {
        if served.check_available().is_err() {
            served.check_health()?;
        }
        Ok(Self { _permits: served.admit(replies)?, served, log })
    }

    pub fn count_tokens(&self, counts: TokenCounts) {
        let key = self.log.update(|fields| {
            let total = fields.tokens.get_or_insert_default();
            total.prompt += counts.prompt;
            total.cached += counts.cached;
            total.output += counts.output;
            fields.key.clone()
        });
        self.log.metrics().count_tokens(&self.served, counts, key.as_deref());
    }

    pub fn count_drafts(&self, timings: &Timings) {
        self.log.metrics().count_drafts(&self.served, timings);
    }

    pub fn observe(&self, latency: Latency, since: Instant) {
        self.log.metrics().observe(&self.served, latency, since.elapsed());
    }

    pub fn note_first_token(&self) {
        self.log.update(|fields| {
            fields.first_token.get_or_insert_with(|| self.log.arrived.elapsed());
        });
    }

    /// Records the end of a reply. The metrics use vLLM's reasons, and the log has its own.
    pub fn record_finish(&self, metrics_reason: &str, log_reason: String) {
        self.log.metrics().count_finished(&self.served, metrics_reason);
        self.log.update(|fields| fields.finish_reason = Some(log_reason));
    }

    /// What the client is told of an error during inference.
    pub fn api_error(&self, error: &Error) -> ApiError {
        self.served.check_health().err().unwrap_or_else(|| ApiError::during_inference(error))
    }
}
