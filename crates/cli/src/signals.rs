//! The signals that the program acts on. Ctrl-C cancels the reply that is being written, or has unfinished
//! work reported, and otherwise ends the program.

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use futures_util::{Stream, stream};
use tokenmill::Canceller;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

/// Wrappers such as `timeout` signal both the program and its group. A repeat this soon is not a second Ctrl-C.
const ECHO: Duration = Duration::from_millis(100);

/// What the first Ctrl-C does, in place of ending the program.
type Action = Box<dyn FnOnce() + Send>;

static CURRENT: Mutex<Option<Action>> = Mutex::new(None);

fn current() -> MutexGuard<'static, Option<Action>> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install() {
    #[cfg(unix)]
    survive_file_size_limit();
    let mut cancelled_at: Option<Instant> = None;
    // Without a handler the signal still ends the program, so a failure here needs no report.
    let _ = ctrlc::set_handler(move || match current().take() {
        Some(action) => {
            action();
            cancelled_at = Some(Instant::now());
        }
        None if cancelled_at.is_some_and(|time| time.elapsed() < ECHO) => {}
        None => exit_interrupted(),
    });
}

fn exit_interrupted() -> ! {
    std::process::exit(crate::INTERRUPTED.into())
}

/// A write past `ulimit -f` then fails as it does on a full disk, and does not kill the process.
#[cfg(unix)]
fn survive_file_size_limit() {
    const SIGXFSZ: i32 = 25;
    // The handler outlives the runtime that installs it.
    if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_io().build() {
        let _entered = runtime.enter();
        drop(signal(SignalKind::from_raw(SIGXFSZ)));
    }
}

/// What a signal asks of the server.
#[cfg_attr(not(unix), expect(dead_code))]
pub enum Order {
    /// SIGTERM.
    Stop,
    /// SIGHUP.
    Reload,
}

/// The signals for the server, which no longer end the program. It must be called within a runtime.
#[cfg(unix)]
pub fn orders() -> io::Result<impl Stream<Item = Order> + Send + Unpin> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(stream::poll_fn(move |context| match terminate.poll_recv(context).is_ready() {
        true => Some(Order::Stop).into(),
        false => hangup.poll_recv(context).map(|_| Some(Order::Reload)),
    }))
}

#[cfg(not(unix))]
pub fn orders() -> io::Result<impl Stream<Item = Order> + Send + Unpin> {
    Ok(stream::pending())
}

/// Does `work`, during which the first Ctrl-C cancels. Also returns whether that happened.
pub fn cancelling<T>(canceller: Canceller, work: impl FnOnce() -> T) -> (T, bool) {
    *current() = Some(Box::new(move || canceller.cancel()));
    (work(), current().take().is_none())
}

/// Does `work`, during which the first Ctrl-C runs `report` and then ends the program.
///
/// `work` need not notice, so it may be blocked on a read. If it ends after that Ctrl-C, this does not return.
pub fn reporting<T>(report: impl FnOnce() + Send + 'static, work: impl FnOnce() -> T) -> T {
    let action = move || {
        // It has a thread of its own, so that a second Ctrl-C still ends a program whose output is blocked.
        let spawned = thread::Builder::new().spawn(move || {
            report();
            exit_interrupted()
        });
        if spawned.is_err() {
            exit_interrupted();
        }
    };
    *current() = Some(Box::new(action));
    let result = work();
    if current().take().is_none() {
        loop {
            thread::park();
        }
    }
    result
}
