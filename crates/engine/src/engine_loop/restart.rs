//! Panic recovery: the requests that the loop was working on fail, and the others go on.

use std::any::Any;

use tokenmill_core::error;

use super::{EngineLoop, Health, lock};

/// After this many panics with no successful step between them, the engine reports itself unhealthy.
const MAX_PANICS: usize = 3;

impl EngineLoop {
    /// Nothing that the panic may have left half done is trusted. So the prefix cache in memory is emptied, and the
    /// remaining requests are recomputed from their tokens, as after a preemption.
    pub(super) fn restart(&mut self, panic: &(dyn Any + Send)) {
        let error = error!(Runtime, "the engine met a fault and was restarted; try again").public();
        for (index, sequence) in self.scheduler.sequences_mut().iter_mut().enumerate() {
            let is_suspect = self.in_flight.is_empty() || self.in_flight.contains(&index);
            if is_suspect && !sequence.is_finished() {
                sequence.fail(error.clone());
            }
        }
        self.scheduler.reset();
        if let Some(speculator) = &mut self.speculator {
            speculator.reset();
        }
        self.panics += 1;
        if self.panics >= MAX_PANICS {
            let cause = first_line(panic).unwrap_or("no message");
            let failure = error!(Runtime, "the engine fails in every step ({cause}); load the model again").public();
            *lock(&self.status.health) = Health::Failed(failure);
        }
    }
}

fn first_line(panic: &(dyn Any + Send)) -> Option<&str> {
    let message = match panic.downcast_ref::<String>() {
        Some(message) => message.as_str(),
        None => panic.downcast_ref::<&str>()?,
    };
    message.lines().next()
}
