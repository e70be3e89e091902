//! Recovery from a lost device, as when a GPU's driver resets it: the requests in flight fail, and the model is loaded
//! again. Requests that were still queued, or that arrive meanwhile, wait for it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use tokenmill_core::{Error, Result, Runner, error};

use super::{Command, EngineLoop, Health, SharedStatus, lock};
use crate::{EngineConfig, job::Job, sequence::Sequence};

/// The wait before each attempt to load the model again. A driver needs a moment after a reset, and a program that ends at
/// the error should not have to wait for a load.
const PAUSES: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(5)];

/// Loads a model again, given why its device was lost.
pub type Reload = dyn Fn(&Error) -> Result<(Box<dyn Runner>, EngineConfig)> + Send;

/// What an engine needs to survive the loss of its device.
pub struct Recovery {
    /// It fails once the device is lost.
    pub check_device: Box<dyn Fn() -> Result<()> + Send>,
    /// It is called after all that was compiled for the lost device has been dropped.
    pub reload: Box<Reload>,
}

/// What is left of a loop whose device is lost.
pub(super) struct LostDevice {
    cause: Error,
    reload: Box<Reload>,
    status: Arc<SharedStatus>,
    /// The requests that had not been in a step.
    queued: Vec<Sequence<Job>>,
    next_request_id: u64,
}

/// Returns the cause if the device is lost, and reports that to the callers from now on.
///
/// Call it before a request is failed with a runner's error, since its reader may ask about the engine's health at once.
pub(super) fn check_device(recovery: &Option<Recovery>, status: &SharedStatus) -> Option<Error> {
    let cause = (recovery.as_ref()?.check_device)().err()?;
    *lock(&status.health) = Health::Reloading(cause.clone());
    Some(cause)
}

impl EngineLoop {
    /// Fails every request that has been in a step, and frees the device.
    pub(super) fn into_lost(mut self, cause: Error) -> Option<LostDevice> {
        for sequence in self.scheduler.sequences_mut() {
            if sequence.job.has_started() && !sequence.is_finished() {
                sequence.fail(cause.clone());
            }
        }
        self.remove_finished();
        self.scheduler.reset();
        *lock(&self.status.activity) = self.scheduler.activity();
        Some(LostDevice {
            cause,
            reload: self.recovery?.reload,
            status: self.status,
            queued: self.scheduler.into_sequences(),
            next_request_id: self.next_request_id,
        })
    }
}

impl LostDevice {
    /// A new loop, with the requests that have arrived for it. It is `None` if the engine was stopped, or if the model
    /// cannot be loaded.
    pub(super) fn reload(mut self, inbox: &Receiver<Command>) -> Option<EngineLoop> {
        let mut waiting = Vec::new();
        let mut failure = self.cause.clone();
        for pause in PAUSES {
            let until = Instant::now() + pause;
            while let Ok(command) = inbox.recv_timeout(until.saturating_duration_since(Instant::now())) {
                match command {
                    Command::Submit(request, task) => waiting.push((request, task)),
                    Command::Wake | Command::Profile(_) => {}
                    Command::Stop => return None,
                }
            }
            let loaded = catch_unwind(AssertUnwindSafe(|| (self.reload)(&self.cause)));
            match loaded.unwrap_or_else(|_| Err(error!(Runtime, "it met a fault"))) {
                Ok((runner, config)) => {
                    let mut engine_loop = EngineLoop::new(runner, config, self.status);
                    engine_loop.next_request_id = self.next_request_id;
                    for sequence in self.queued {
                        engine_loop.add_sequence(sequence);
                    }
                    for (request, task) in waiting {
                        engine_loop.add_request(request, task);
                    }
                    return Some(engine_loop);
                }
                Err(cause) => failure = cause.prepend("the GPU was lost, and the model cannot be loaded again: "),
            }
        }

        *lock(&self.status.health) = Health::Failed(failure.clone());
        for sequence in &mut self.queued {
            sequence.fail(failure.clone());
        }
        for (_, task) in waiting {
            task.fail(failure.clone());
        }
        for command in inbox {
            match command {
                Command::Submit(_, task) => task.fail(failure.clone()),
                Command::Wake | Command::Profile(_) => {}
                Command::Stop => break,
            }
        }
        None
    }
}
