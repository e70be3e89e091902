//! What the engine reports: why a request ended, where its time went, and how busy the engine is.

use std::{fmt, time::Duration};

use tokenmill_core::Error;

/// Why a reply ended: its finish reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The model gave a stop token, a stop string appeared in the answer, or a schema or a call was completed.
    Stop,
    /// It reached `max_tokens`.
    Length,
    /// The context is full.
    Context,
    /// It was cancelled.
    Cancelled,
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            StopReason::Stop => "stop",
            StopReason::Length => "length",
            StopReason::Context => "context",
            StopReason::Cancelled => "cancelled",
        })
    }
}

/// Where the time of a reply went.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timings {
    /// The prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// The prompt tokens that were computed.
    pub prefill_tokens: usize,
    /// The time from the start of work on the prompt to the first token (TTFT, without the time in the queue).
    pub prefill: Duration,
    /// The tokens after the first.
    pub decode_tokens: usize,
    /// The time from the first token to the last.
    pub decode: Duration,
    /// The tokens that went into reasoning.
    pub thinking_tokens: usize,
    /// The draft tokens of speculative decoding. Their number adapts to measured times, so it differs from run to run.
    pub drafted_tokens: usize,
    /// The draft tokens that were accepted, each of which saved a step.
    pub accepted_tokens: usize,
}

impl Timings {
    /// The prefill (prompt processing) speed, or 0 if no prompt token was computed.
    pub fn prefill_tokens_per_second(&self) -> f64 {
        rate(self.prefill_tokens, self.prefill)
    }

    /// The decode (text generation) speed, or 0 if no token followed the first.
    pub fn decode_tokens_per_second(&self) -> f64 {
        rate(self.decode_tokens, self.decode)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

/// What an engine is doing.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// The requests that have their KV pages.
    pub running: usize,
    /// The requests that wait for them.
    pub waiting: usize,
    /// The capacity of the KV cache, in pages.
    pub pages: usize,
    /// The pages that running requests hold.
    pub used_pages: usize,
    /// Why the latest write to the cache folder failed, if it did.
    pub disk_failure: Option<Error>,
}
