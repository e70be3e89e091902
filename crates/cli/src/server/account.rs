//! A request's place in its model's queue, and its part in the log and the metrics.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use tokenmill::Error;
use tokio::sync::OwnedSemaphorePermit;

use super::{Record, Refusal, Result, Served, metrics::Time};

pub struct Account {
    pub served: Arc<Served>,
    pub record: Arc<Record>,
    _places: OwnedSemaphorePermit,
}

impl Account {
    /// Takes places for so many replies, unless the queue is full or the model cannot run.
    pub fn open(served: &Arc<Served>, record: Arc<Record>, replies: usize) -> Result<Self> {
        served.check_health()?;
        Ok(Self { _places: served.admit(replies)?, served: served.clone(), record })
    }

    /// Counts tokens of the prompt, those of them that were cached, and tokens of the reply.
    pub fn count_tokens(&self, counts: [usize; 3]) {
        let key = self.record.note(|facts| {
            facts.tokens.get_or_insert_default().iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            facts.key.clone()
        });
        self.record.server.metrics.count_tokens(&self.served, counts, key.as_deref());
    }

    pub fn time(&self, kind: Time, since: Instant) {
        self.record.server.metrics.time(&self.served, kind, since.elapsed());
    }

    pub fn note_first_token(&self) {
        self.record.note(|facts| facts.first_token = facts.first_token.or_else(|| Some(self.record.arrived.elapsed())));
    }

    /// What the client is told of an error in the middle of the work.
    pub fn refusal(&self, error: &Error) -> Refusal {
        self.served.check_health().err().unwrap_or_else(|| Refusal::of_work(error))
    }
}

/// Sets its flag when it is dropped, which tells work on another thread that the client has left.
#[derive(Default)]
pub struct CancelOnDrop(pub Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
