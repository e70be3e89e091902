//! The reader's end of a request: its events, and the means to cancel it.

use std::{
    sync::{
        Arc, PoisonError,
        atomic::Ordering,
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    task::{Poll, Waker},
};

use tokenmill_core::Result;

use crate::{
    engine::Engine,
    engine_loop::Command,
    outbox::{BACKLOG, Flags, Outbox, engine_stopped},
};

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

/// The events of one request. Dropping it cancels the request.
pub struct Handle<E> {
    events: Receiver<Result<E>>,
    canceller: Canceller,
    /// Keeps the engine running for as long as the request can be read.
    _engine: Arc<Engine>,
}

impl<E> Handle<E> {
    pub(crate) fn new(engine: Arc<Engine>, commands: Sender<Command>) -> (Self, Outbox<E>) {
        let (sender, events) = mpsc::channel();
        let flags = Arc::<Flags>::default();
        let canceller = Canceller { flags: flags.clone(), commands };
        (Self { events, canceller, _engine: engine }, Outbox::new(sender, flags))
    }

    /// Something that cancels this request from any thread.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Has the engine [ask the task for input](crate::Task::take_input).
    pub fn wake(&self) {
        let _ = self.canceller.commands.send(Command::Wake);
    }

    /// Waits for the next event.
    pub fn recv(&self) -> Result<E> {
        self.mark_read(self.events.recv().ok())
    }

    /// Takes the next event, or has `waker` woken when there is one.
    pub fn poll(&self, waker: &Waker) -> Poll<Result<E>> {
        *self.canceller.flags.waker.lock().unwrap_or_else(PoisonError::into_inner) = Some(waker.clone());
        match self.events.try_recv() {
            Err(TryRecvError::Empty) => Poll::Pending,
            event => Poll::Ready(self.mark_read(event.ok())),
        }
    }

    /// The next event as a future, for a task that sends only one. Dropping the future cancels the request.
    pub fn into_future(self) -> impl Future<Output = Result<E>> {
        std::future::poll_fn(move |context| self.poll(context.waker()))
    }

    fn mark_read(&self, event: Option<Result<E>>) -> Result<E> {
        let was_paused = self.canceller.flags.unread.fetch_sub(1, Ordering::AcqRel) == BACKLOG;
        if was_paused {
            let _ = self.canceller.commands.send(Command::Wake);
        }
        event.unwrap_or_else(|| Err(engine_stopped()))
    }
}

impl<E> Drop for Handle<E> {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
