//! The callers' side of the engine: starts the loop's thread, submits requests to it, and reports on its health.

use std::{
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
};

use tokenmill_core::{MappedFile, OpTime, Result, Runner, error};
use tokenmill_cpu::CpuDevice;

use crate::{
    engine_loop::{Command, EngineLoop, Health, Recovery, SharedStatus, lock},
    handle::Handle,
    job::ConnectedTask,
    kv::{DiskCache, IdleCacheBudget},
    outbox::engine_stopped,
    prefill_budget::PrefillBudget,
    report::Activity,
    request::Request,
    speculative::Speculator,
    task::Task,
};

/// What an engine needs beside its runner.
#[derive(Default)]
pub struct EngineConfig {
    /// What finished requests may leave in the prefix cache.
    pub idle_cache: IdleCacheBudget,
    /// How much prefill may share a step with decoding.
    pub prefill_budget: PrefillBudget,
    /// The prefix cache on disk, if there is one.
    pub disk_cache: Option<DiskCache>,
    /// Speculative decoding, if it is on.
    pub speculator: Option<Speculator>,
    /// The files that its [runners](crate::WatchedRunner) read. It is unhealthy once any of them has changed.
    pub files: Vec<MappedFile>,
    /// The device whose threads sample the sequences of a step in parallel. Without one, the loop's thread does it all.
    pub cpu: Option<CpuDevice>,
    /// It is set if the runner's device can be lost.
    pub recovery: Option<Recovery>,
}

/// A running engine. Its loop ends when this is dropped, which is after the last [`Handle`].
pub struct Engine {
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
    status: Arc<SharedStatus>,
}

impl Engine {
    /// Starts the loop on a thread of its own.
    pub fn start(runner: Box<dyn Runner>, config: EngineConfig) -> Result<Self> {
        let status = Arc::<SharedStatus>::default();
        let engine_loop = EngineLoop::new(runner, config, status.clone());

        let (commands, inbox) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("tokenmill".into())
            .stack_size(tokenmill_cpu::STACK_BYTES)
            .spawn(move || engine_loop.run(&inbox))
            .map_err(|cause| error!(Runtime, "cannot start the engine's thread: {cause}").public())?;
        Ok(Self { commands, thread: Some(thread), status })
    }

    /// Queues a request. If the loop has stopped, the handle says so when it is read.
    pub fn submit<T: Task>(self: &Arc<Self>, request: Request, task: T) -> Handle<T::Event> {
        let (handle, outbox) = Handle::new(self.clone(), self.commands.clone());
        let task = Box::new(ConnectedTask { task, outbox });
        let _ = self.commands.send(Command::Submit(request, task));
        handle
    }

    /// Fails if no request could be answered now.
    pub fn check_health(&self) -> Result<()> {
        lock(&self.status.files).iter().try_for_each(MappedFile::check_unchanged)?;
        if self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            return Err(engine_stopped());
        }
        match &*lock(&self.status.health) {
            Health::Healthy => Ok(()),
            Health::Reloading(cause) | Health::Failed(cause) => Err(cause.clone()),
        }
    }

    /// Whether the model is being loaded again, after its device was lost.
    pub fn is_reloading(&self) -> bool {
        matches!(*lock(&self.status.health), Health::Reloading(_))
    }

    /// What the engine was doing when it scheduled its latest step.
    pub fn activity(&self) -> Activity {
        let mut activity = lock(&self.status.activity).clone();
        activity.disk_failure = lock(&self.status.disk_failure).as_ref().and_then(|failure| lock(failure).clone());
        activity
    }

    /// The time spent in each kind of op so far.
    pub fn profile(&self) -> Vec<OpTime> {
        let (sender, receiver) = mpsc::channel();
        let _ = self.commands.send(Command::Profile(sender));
        receiver.recv().unwrap_or_default()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
