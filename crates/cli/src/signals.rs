//! Handles Ctrl-C, and the server's SIGTERM and SIGHUP.
//!
//! Ctrl-C cancels the reply that is being written, or reports unfinished work. At any other time it ends the program.

use std::{
    io,
    process::Child,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use futures_util::{Stream, stream};
use tokenmill::Canceller;
use tokenmill_server::Signal;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::INTERRUPTED;

/// Wrappers such as `timeout` signal both the program and its process group, so a repeat this soon is ignored.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// What the first Ctrl-C does, in place of ending the program.
type Action = Box<dyn FnOnce() + Send>;

static CURRENT: Mutex<Option<Action>> = Mutex::new(None);

/// Whether Ctrl-C is meant for a program that was launched.
static IS_IGNORED: AtomicBool = AtomicBool::new(false);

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
        None if IS_IGNORED.load(Ordering::Relaxed) => {}
        None if cancelled_at.is_some_and(|time| time.elapsed() < DEBOUNCE) => {}
        None => exit_interrupted(),
    });
}

fn exit_interrupted() -> ! {
    std::process::exit(INTERRUPTED.into())
}

/// Handles SIGXFSZ, so that a write past `ulimit -f` fails as it would on a full disk, and does not kill the process.
#[cfg(unix)]
fn survive_file_size_limit() {
    const SIGXFSZ: i32 = 25;
    // The handler outlives the runtime that installs it.
    if let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_io().build() {
        let _entered = runtime.enter();
        drop(signal(SignalKind::from_raw(SIGXFSZ)));
    }
}

/// Turns SIGTERM and SIGHUP into signals for the server, so they no longer end the program. It needs a Tokio runtime.
#[cfg(unix)]
pub fn server_signals() -> io::Result<impl Stream<Item = Signal> + Send + Unpin> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(stream::poll_fn(move |context| {
        if terminate.poll_recv(context).is_ready() {
            return Some(Signal::Shutdown).into();
        }
        hangup.poll_recv(context).map(|_| Some(Signal::Reload))
    }))
}

#[cfg(not(unix))]
pub fn server_signals() -> io::Result<impl Stream<Item = Signal> + Send + Unpin> {
    Ok(stream::pending())
}

/// Passes SIGTERM and SIGHUP on to a child process, so that it does not outlive this one.
#[cfg(unix)]
pub fn forward_to(child: &Child) {
    use futures_util::StreamExt;
    use rustix::process::{self, Pid, kill_process};

    let pid = Pid::from_child(child);
    // If this fails, the signals end only this program.
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_io().build() else { return };
    let Ok(mut signals) = runtime.block_on(async { server_signals() }) else { return };
    let _ = thread::Builder::new().spawn(move || {
        while let Some(signal) = runtime.block_on(signals.next()) {
            let _ = kill_process(
                pid,
                if matches!(signal, Signal::Shutdown) { process::Signal::TERM } else { process::Signal::HUP },
            );
        }
    });
}

#[cfg(not(unix))]
pub fn forward_to(_child: &Child) {}

/// Runs `work`, during which the first Ctrl-C triggers `canceller`. Also returns whether that happened.
pub fn cancelling<T>(canceller: Canceller, work: impl FnOnce() -> T) -> (T, bool) {
    *current() = Some(Box::new(move || canceller.cancel()));
    let result = work();
    let was_cancelled = current().take().is_none();
    (result, was_cancelled)
}

/// Runs `work`, during which Ctrl-C does nothing here. A child process gets it from the terminal.
pub fn ignoring<T>(work: impl FnOnce() -> T) -> T {
    IS_IGNORED.store(true, Ordering::Relaxed);
    let result = work();
    IS_IGNORED.store(false, Ordering::Relaxed);
    result
}

/// Runs `work`, during which the first Ctrl-C calls `report` and then ends the program.
///
/// `work` does not have to cooperate, so it may be blocked on a read. If it ends after that Ctrl-C, this never returns.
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
