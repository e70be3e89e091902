//! Stops the preparation of a request, such as the tokenizing of a long text, once nobody waits for it.

use std::{
    cell::RefCell,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use tokenmill_core::{Result, ensure};

thread_local! {
    /// The cancellation flag of the work on this thread. The reference is weak, so it expires with that work even after
    /// a panic.
    static CURRENT: RefCell<Weak<Arc<AtomicBool>>> = const { RefCell::new(Weak::new()) };
}

/// Does `work` on this thread. Once `is_cancelled` is set, the library's calls in it fail before their next costly
/// step.
pub fn cancellable<T>(is_cancelled: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    let flag = Arc::new(is_cancelled);
    CURRENT.set(Arc::downgrade(&flag));
    work()
}

/// The flag of the work on this thread, to hand on to another thread.
pub(crate) fn current_flag() -> Arc<AtomicBool> {
    CURRENT.with_borrow(Weak::upgrade).map(Arc::unwrap_or_clone).unwrap_or_default()
}

/// Fails if the [`cancellable`] work on this thread has been cancelled.
pub fn check_cancelled() -> Result<()> {
    let is_cancelled = CURRENT.with_borrow(Weak::upgrade).is_some_and(|flag| flag.load(Ordering::Relaxed));
    ensure!(!is_cancelled, Runtime, "the request was cancelled");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TextProcessor;

    #[test]
    fn tokenizing_stops_only_within_the_cancelled_work() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny/llama");
        let tokenizer = TextProcessor::open(folder, None).unwrap();
        let flag = Arc::new(AtomicBool::new(false));
        assert!(cancellable(flag.clone(), || tokenizer.encode("mill")).is_ok());
        flag.store(true, Ordering::Relaxed);
        assert!(cancellable(flag.clone(), || tokenizer.encode("mill")).unwrap_err().to_string().contains("cancelled"));
        assert!(tokenizer.encode("mill").is_ok());
    }
}
