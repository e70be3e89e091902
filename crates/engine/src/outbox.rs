//! The engine's end of the channel to a request's reader, and the flags that both ends share.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc::Sender,
    },
    task::Waker,
};

use tokenmill_core::{Error, Result, error};

/// Backpressure: a request pauses while it has this many unread events.
pub(crate) const BACKLOG: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Flags {
    pub cancelled: AtomicBool,
    pub unread: AtomicUsize,
    pub waker: Mutex<Option<Waker>>,
}

/// Takes a task's events to its reader.
pub struct Outbox<E> {
    events: Sender<Result<E>>,
    flags: Arc<Flags>,
}

impl<E> Outbox<E> {
    pub(crate) fn new(events: Sender<Result<E>>, flags: Arc<Flags>) -> Self {
        Self { events, flags }
    }

    /// Sends an event. It never blocks.
    pub fn send(&self, event: E) {
        self.deliver(Ok(event));
    }

    pub(crate) fn fail(&self, error: Error) {
        self.deliver(Err(error));
    }

    fn deliver(&self, event: Result<E>) {
        self.flags.unread.fetch_add(1, Ordering::AcqRel);
        let _ = self.events.send(event);
        let waker = self.flags.waker.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.flags.cancelled.load(Ordering::Acquire)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.flags.unread.load(Ordering::Acquire) >= BACKLOG
    }
}

/// Wakes an async reader, which would otherwise wait for ever on an engine that has gone. A reader that has had its
/// last event never sees this error.
impl<E> Drop for Outbox<E> {
    fn drop(&mut self) {
        self.fail(engine_stopped());
    }
}

pub(crate) fn engine_stopped() -> Error {
    error!(Runtime, "the engine has stopped; load the model again").public()
}
