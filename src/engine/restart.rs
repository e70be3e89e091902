//! What the loop does after a panic: the requests that it was working on fail, and the others go on.

use std::{any::Any, sync::PoisonError};

use tokenmill_core::error;

use super::{Drafting, Job, Loop};

/// After this many panics with no step between them, the engine reports that it is failing.
const MAX_PANICS: usize = 3;

impl Loop {
    /// Nothing that the panic may have left half done is trusted. So the prefix cache in memory is emptied, and the
    /// remaining requests are computed again from their tokens, as after a preemption.
    pub(super) fn restart(&mut self, panic: &(dyn Any + Send)) {
        let error = error!(Runtime, "the engine met a fault and was restarted; try again");
        for (index, sequence) in self.scheduler.sequences_mut().iter_mut().enumerate() {
            let is_suspect = self.at_work.is_empty() || self.at_work.contains(&index);
            if is_suspect && !sequence.job.is_over() {
                Job::fail(sequence, error.clone());
            }
        }
        self.scheduler.reset();
        if let Some(follower) = self.drafting.as_mut().and_then(Drafting::follower) {
            follower.reset();
        }
        self.panics += 1;
        if self.panics >= MAX_PANICS {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let cause = cause.and_then(|cause| cause.lines().next()).unwrap_or("no message");
            let failure = error!(Runtime, "the engine fails in every step ({cause}); load the model again");
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(failure);
        }
    }
}
