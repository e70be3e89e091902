//! Ctrl-C: it cancels the reply that is being written, and otherwise ends the program.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokenmill::Canceller;

static CURRENT: Mutex<Option<Canceller>> = Mutex::new(None);

fn current() -> MutexGuard<'static, Option<Canceller>> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install() {
    // Without a handler the signal still ends the program, so a failure here needs no report.
    let _ = ctrlc::set_handler(|| match current().take() {
        Some(canceller) => canceller.cancel(),
        None => std::process::exit(crate::INTERRUPTED.into()),
    });
}

/// Does `work`, during which the first Ctrl-C cancels. Also returns whether that happened.
pub fn cancelling<T>(canceller: Canceller, work: impl FnOnce() -> T) -> (T, bool) {
    *current() = Some(canceller);
    (work(), current().take().is_none())
}
