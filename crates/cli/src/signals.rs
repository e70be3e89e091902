//! The signals that the program acts on. Ctrl-C cancels the reply that is being written, and otherwise ends the program.

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokenmill::Canceller;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};

/// Wrappers such as `timeout` signal both the program and its group. A repeat this soon is not a second Ctrl-C.
const ECHO: Duration = Duration::from_millis(100);

static CURRENT: Mutex<Option<Canceller>> = Mutex::new(None);

fn current() -> MutexGuard<'static, Option<Canceller>> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install() {
    #[cfg(unix)]
    survive_file_size_limit();
    let mut cancelled_at: Option<Instant> = None;
    // Without a handler the signal still ends the program, so a failure here needs no report.
    let _ = ctrlc::set_handler(move || match current().take() {
        Some(canceller) => {
            canceller.cancel();
            cancelled_at = Some(Instant::now());
        }
        None if cancelled_at.is_some_and(|time| time.elapsed() < ECHO) => {}
        None => std::process::exit(crate::INTERRUPTED.into()),
    });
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

/// Waits for SIGTERM, which no longer ends the program. It must be called within a runtime.
#[cfg(unix)]
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    let mut signals = signal(SignalKind::terminate())?;
    Ok(async move { signals.recv().await.unwrap_or_default() })
}

#[cfg(not(unix))]
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    Ok(std::future::pending())
}

/// Does `work`, during which the first Ctrl-C cancels. Also returns whether that happened.
pub fn cancelling<T>(canceller: Canceller, work: impl FnOnce() -> T) -> (T, bool) {
    *current() = Some(canceller);
    (work(), current().take().is_none())
}
