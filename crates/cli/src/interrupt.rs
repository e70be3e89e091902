//! Ctrl-C: it cancels the reply that is being written, and otherwise ends the program.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokenmill::Canceller;

/// Wrappers such as `timeout` signal both the program and its group. A repeat this soon is not a second Ctrl-C.
const ECHO: Duration = Duration::from_millis(100);

static CURRENT: Mutex<Option<Canceller>> = Mutex::new(None);

fn current() -> MutexGuard<'static, Option<Canceller>> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install() {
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

/// Does `work`, during which the first Ctrl-C cancels. Also returns whether that happened.
pub fn cancelling<T>(canceller: Canceller, work: impl FnOnce() -> T) -> (T, bool) {
    *current() = Some(canceller);
    (work(), current().take().is_none())
}
