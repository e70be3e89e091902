//! Collects the tokens of a request's replies from the engine, and records their metrics.

use std::{collections::VecDeque, future::poll_fn, task::Poll, time::Instant};

use tokenmill::{Reply, Stream, Token};

use super::{
    metrics::{Latency, TokenCounts},
    request_metrics::RequestMetrics,
};
use crate::{
    error::{ApiError, Result},
    inference::{Reservation, was_cut_short},
    logger::LogLevel,
};

/// The replies of one request, while they are generated. Dropping it cancels them.
pub struct Generation {
    /// They are dropped before the lease in `metrics`, so that this thread is never the one to stop an engine.
    streams: Vec<Stream>,
    metrics: RequestMetrics,
    /// The replies that have not ended, in round-robin order.
    unfinished: VecDeque<Unfinished>,
    has_failed: bool,
    /// The warnings that the replies had before their first token.
    pub first_warnings: Vec<String>,
    /// It covers the prompts and the grammar, which the engine holds.
    _memory: Reservation,
}

struct Unfinished {
    choice: usize,
    last_token_at: Option<Instant>,
}

impl Generation {
    pub fn new(metrics: RequestMetrics, streams: Vec<Stream>, memory: Reservation) -> Self {
        let unfinished = (0..streams.len()).map(|choice| Unfinished { choice, last_token_at: None }).collect();
        // They are about a chat or the settings, so all of a request's replies have the same.
        let first_warnings = streams.first().map(|stream| stream.so_far().warnings.clone()).unwrap_or_default();
        Self { metrics, streams, unfinished, has_failed: false, first_warnings, _memory: memory }
    }

    pub fn reply(&self, choice: usize) -> &Reply {
        self.streams[choice].so_far()
    }

    pub fn replies(&self) -> Vec<&Reply> {
        self.streams.iter().map(Stream::so_far).collect()
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.has_failed = true;
        self.metrics.log.update(|fields| fields.error = Some(error.summary()));
    }

    /// The next token of any reply, with the reply's number. A token of `None` means that this reply has ended.
    ///
    /// It is cancel-safe: no token is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<(usize, Option<Token>)>> {
        // The engine may be faster than this thread, which must still get to the other connections.
        tokio::task::consume_budget().await;
        let ready = poll_fn(|context| {
            for (index, reply) in self.unfinished.iter().enumerate() {
                if let Poll::Ready(item) = self.streams[reply.choice].poll_next(context) {
                    return Poll::Ready(Some((index, item)));
                }
            }
            if self.unfinished.is_empty() { Poll::Ready(None) } else { Poll::Pending }
        });
        let Some((index, item)) = ready.await else { return Ok(None) };
        let Some(Unfinished { choice, last_token_at }) = self.unfinished.remove(index) else { return Ok(None) };
        let token = item.transpose().map_err(|error| self.metrics.api_error(&error));
        let token = token.inspect_err(|error| self.fail(error))?;
        if token.is_some() {
            self.record_token(self.reply(choice), last_token_at);
            self.unfinished.push_back(Unfinished { choice, last_token_at: Some(Instant::now()) });
        } else {
            self.record_finish(self.reply(choice));
        }
        Ok(Some((choice, token)))
    }

    fn record_token(&self, reply: &Reply, last_token_at: Option<Instant>) {
        let metrics = &self.metrics;
        let mut counts = TokenCounts { output: 1, ..TokenCounts::default() };
        match last_token_at {
            Some(last) => metrics.observe(Latency::InterToken, last),
            None => {
                metrics.observe(Latency::FirstToken, metrics.log.arrived);
                counts.prompt = reply.prompt_ids.len();
            }
        }
        metrics.count_tokens(counts);
        metrics.note_first_token();
    }

    fn record_finish(&self, reply: &Reply) {
        let metrics = &self.metrics;
        metrics.observe(Latency::EndToEnd, metrics.log.arrived);
        for warning in reply.warnings.iter().filter(|warning| !self.first_warnings.contains(warning)) {
            metrics.served.logger.message(LogLevel::Warn, &format!("{}: {warning}", metrics.served.name));
        }
        metrics.count_tokens(TokenCounts { cached: reply.timings.cached_tokens, ..TokenCounts::default() });
        metrics.count_drafts(&reply.timings);
        let reason = if was_cut_short(reply) { "length" } else { "stop" };
        metrics.record_finish(reason, reply.stop_reason.to_string());
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if self.has_failed {
            self.metrics.record_finish("error", "error".into());
        } else if !self.unfinished.is_empty() {
            self.metrics.record_finish("abort", "cancelled".into());
        }
    }
}
