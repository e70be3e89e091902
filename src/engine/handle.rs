//! The line between a request's reader and the loop.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    task::{Poll, Waker},
};

use tokenmill_core::{Error, Result, error};

use super::{Command, Engine};
use crate::{StopReason, Timings, Token};

/// The unread events at which a request pauses.
pub(super) const BACKLOG: usize = 256;

pub(crate) enum Event {
    Token(Token),
    /// Logits, log-probabilities or an embedding.
    Numbers(Vec<f32>),
    /// A whole attempt at a clip, and why it ended.
    Heard(super::Heard, StopReason),
    /// The last event, unless an error is. It has the stop string that appeared, if one did.
    Done(StopReason, Option<String>, Timings),
}

#[derive(Debug, Default)]
struct Flags {
    cancelled: AtomicBool,
    unread: AtomicUsize,
    waker: Mutex<Option<Waker>>,
}

/// Cancels one request. It can be cloned and sent to another thread.
#[derive(Clone, Debug)]
pub struct Canceller {
    flags: Arc<Flags>,
    commands: Sender<Command>,
}

impl Canceller {
    /// Stops the request's work within one step. It does nothing to a request that has ended.
    pub fn cancel(&self) {
        self.flags.cancelled.store(true, Ordering::Release);
        let _ = self.commands.send(Command::Wake);
    }
}

/// The reader's end. Dropping it cancels the request.
pub(crate) struct Handle {
    events: Receiver<Result<Event>>,
    canceller: Canceller,
    _engine: Arc<Engine>,
}

impl Handle {
    pub(super) fn new(engine: Arc<Engine>) -> (Self, Outbox) {
        let ((sender, events), flags) = (mpsc::channel(), Arc::<Flags>::default());
        let canceller = Canceller { flags: flags.clone(), commands: engine.commands.clone() };
        (Self { events, canceller, _engine: engine }, Outbox { events: sender, flags })
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Waits for the next event.
    pub fn next(&self) -> Result<Event> {
        self.received(self.events.recv().ok())
    }

    /// Takes the next event, or has `waker` woken when there is one.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<Event>> {
        *self.canceller.flags.waker.lock().unwrap_or_else(PoisonError::into_inner) = Some(waker.clone());
        match self.events.try_recv() {
            Err(TryRecvError::Empty) => Poll::Pending,
            event => Poll::Ready(self.received(event.ok())),
        }
    }

    /// Waits for all the numbers of a task that gives them.
    pub fn numbers(&self) -> Result<Vec<f32>> {
        let mut numbers = Vec::new();
        while let Event::Numbers(more) = self.next()? {
            numbers.extend(more);
        }
        Ok(numbers)
    }

    fn received(&self, event: Option<Result<Event>>) -> Result<Event> {
        if self.canceller.flags.unread.fetch_sub(1, Ordering::AcqRel) == BACKLOG {
            let _ = self.canceller.commands.send(Command::Wake);
        }
        event.unwrap_or_else(|| Err(stopped()))
    }
}

pub(super) fn stopped() -> Error {
    error!(Runtime, "the engine has stopped; load the model again")
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}

/// The loop's end. Sending never blocks.
pub(super) struct Outbox {
    events: Sender<Result<Event>>,
    flags: Arc<Flags>,
}

impl Outbox {
    pub fn send(&self, event: Result<Event>) {
        self.flags.unread.fetch_add(1, Ordering::AcqRel);
        let _ = self.events.send(event);
        let waker = self.flags.waker.lock().unwrap_or_else(PoisonError::into_inner).take();
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn is_cancelled(&self) -> bool {
        self.flags.cancelled.load(Ordering::Acquire)
    }

    pub fn is_full(&self) -> bool {
        self.flags.unread.load(Ordering::Acquire) >= BACKLOG
    }
}

/// A reader that polls would otherwise wait for ever on a loop that has gone. After a last event, nobody reads this.
impl Drop for Outbox {
    fn drop(&mut self) {
        self.send(Err(stopped()));
    }
}
