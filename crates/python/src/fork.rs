//! Keeps a forked process from waiting for threads that only its parent has.

use std::{
    mem, process,
    sync::atomic::{AtomicU32, Ordering},
};

use crate::error::{ForkError, Result};

/// The process that first loaded a model, or 0. All the models of a process share its threads.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Fails if this process is a fork of one that had loaded a model.
pub fn check() -> Result<()> {
    let own = process::id();
    let (Ok(owner) | Err(owner)) = OWNER.compare_exchange(0, own, Ordering::Relaxed, Ordering::Relaxed);
    if owner == 0 || owner == own {
        return Ok(());
    }
    let message = "this process was forked after a model was loaded, and a model's threads do not survive a fork; use \
                   multiprocessing's \"spawn\" start method, or load the first model after the fork";
    Err(ForkError::new_err(message).into())
}

/// A value that depends on a model's threads. A forked process can neither use it nor drop it.
pub struct Owned<T>(Option<T>);

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn get(&self) -> Result<&T> {
        check().map(|()| self.0.as_ref().expect("it is taken only in the drop"))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if check().is_err() {
            mem::forget(self.0.take());
        }
    }
}
