//! Waits for the library without the GIL, in a way that Ctrl-C can stop, and wakes asyncio's tasks.

use std::{
    pin::pin,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::error::{EngineError, Result};

/// How often Python gets to run its signal handlers during a wait.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Nothing here is left half changed by a panic. The GIL must not be held, since the holder of the lock may want it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls until there is a result, or until a signal's handler raises an exception.
pub fn poll_until<T: Send>(py: Python, mut poll: impl FnMut(&mut Context) -> Poll<T> + Send) -> Result<T> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        let deadline = Instant::now() + SIGNAL_INTERVAL;
        let result = py.detach(|| {
            loop {
                if let Poll::Ready(result) = poll(&mut Context::from_waker(&waker)) {
                    return Some(result);
                }
                thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
            }
        });
        match result {
            Some(result) => return Ok(result),
            None => py.check_signals()?,
        }
    }
}

/// Starts some work, and waits for it. An exception drops the future, which cancels the work.
pub fn block_on<T: Send, F: Future<Output = tokenmill::Result<T>> + Send>(
    py: Python,
    start: impl FnOnce() -> tokenmill::Result<F> + Send,
) -> Result<T> {
    let mut future = pin!(py.detach(start)?);
    Ok(poll_until(py, |context| future.as_mut().poll(context))??)
}

/// Runs work that blocks on a thread of its own, and calls `on_tick` while it waits. After an exception the work goes on,
/// so the caller must cancel it.
pub fn on_thread<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> tokenmill::Result<T> + Send + 'static,
    mut on_tick: impl FnMut() -> PyResult<()>,
) -> Result<T> {
    let (sender, mut receiver) = mpsc::channel();
    let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(work())));
    thread.map_err(|cause| EngineError::new_err(format!("cannot start a thread: {cause}")))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_INTERVAL)) {
            Ok(result) => return Ok(result?),
            Err(RecvTimeoutError::Timeout) => py.check_signals().and_then(|()| on_tick())?,
            Err(RecvTimeoutError::Disconnected) => return Err(EngineError::new_err("the work met a fault").into()),
        }
    }
}

type Callback = Arc<Py<PyAny>>;

/// Has a Python function called when there is more to read. The engine's thread only passes that on to another thread,
/// so that it never waits for the GIL.
struct Notify {
    callback: Callback,
    calls: Sender<Callback>,
}

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        let _ = self.calls.send(self.callback.clone());
    }
}

pub fn waker_for(callback: Py<PyAny>) -> Waker {
    static CALLS: OnceLock<Sender<Callback>> = OnceLock::new();
    let calls = CALLS.get_or_init(|| {
        let (calls, received) = mpsc::channel::<Callback>();
        thread::spawn(move || {
            for callback in received {
                // It fails only if the event loop or the interpreter has closed, and then nothing waits.
                Python::try_attach(move |py| drop(callback.call0(py)));
            }
        });
        calls
    });
    Arc::new(Notify { callback: Arc::new(callback), calls: calls.clone() }).into()
}
