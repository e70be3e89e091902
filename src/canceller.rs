//! Cancels a reply or a transcription from another thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

/// Cancels one reply or one transcription. It can be cloned and sent to another thread.
#[derive(Clone, Debug)]
pub struct Canceller(Target);

#[derive(Clone, Debug)]
enum Target {
    Request(tokenmill_engine::Canceller),
    /// A transcription is many requests. They and the audio decoder all watch this flag.
    Transcription(Arc<AtomicBool>),
}

impl Canceller {
    pub(crate) fn of_request(canceller: tokenmill_engine::Canceller) -> Self {
        Self(Target::Request(canceller))
    }

    pub(crate) fn of_transcription(is_cancelled: Arc<AtomicBool>) -> Self {
        Self(Target::Transcription(is_cancelled))
    }

    /// Stops the work within one step. It does nothing to work that has ended.
    pub fn cancel(&self) {
        match &self.0 {
            Target::Request(canceller) => canceller.cancel(),
            Target::Transcription(is_cancelled) => is_cancelled.store(true, Ordering::Relaxed),
        }
    }
}
