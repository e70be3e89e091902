//! The one generation loop. A thread owns the runner and repeats: admit, schedule, step, sample, emit.

mod handle;
mod job;
mod pages;
mod sampler;
mod scheduler;

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use tokenmill_core::{OpTime, Result, Runner, error};

pub use handle::Canceller;
pub(crate) use handle::{Event, Handle};
pub(crate) use job::{Generation, Request, Task};
pub(crate) use sampler::{Sampler, Sampling};

use handle::Outbox;
use job::Job;
use scheduler::{Scheduler, Sequence, Step};

/// The most requests that may be running or waiting.
const MAX_REQUESTS: usize = 4096;

enum Command {
    Submit(Request, Outbox),
    /// A request was cancelled, or its reader has caught up.
    Wake,
    Profile(Sender<Vec<OpTime>>),
    Stop,
}

/// The callers' side of the loop. The loop ends when this is dropped, which every handle delays.
pub(crate) struct Engine {
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
}

impl Engine {
    /// `idle_pages` is how many pages finished requests may always leave in the cache.
    pub fn start(runner: Box<dyn Runner>, idle_pages: usize) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let scheduler = Scheduler::new(*runner.limits(), idle_pages);
        let thread =
            thread::Builder::new().name("tokenmill".into()).spawn(move || Loop { runner, scheduler }.run(&inbox));
        let thread = thread.map_err(|cause| error!(Runtime, "cannot start the engine's thread: {cause}"))?;
        Ok(Self { commands, thread: Some(thread) })
    }

    /// If the loop has stopped, the handle says so when it is read.
    pub fn submit(self: &Arc<Self>, request: Request) -> Handle {
        let (handle, outbox) = Handle::new(self.clone());
        let _ = self.commands.send(Command::Submit(request, outbox));
        handle
    }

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

struct Loop {
    runner: Box<dyn Runner>,
    scheduler: Scheduler<Job>,
}

impl Loop {
    fn run(mut self, inbox: &Receiver<Command>) {
        let mut step = Step::default();
        loop {
            // With nothing to run, sleep until something changes.
            let first = step.members.is_empty().then(|| inbox.recv().unwrap_or(Command::Stop));
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(request, outbox) => self.admit(request, outbox),
                    Command::Wake => {}
                    Command::Profile(reply) => drop(reply.send(self.runner.profile())),
                    Command::Stop => return,
                }
            }
            for sequence in self.scheduler.sequences_mut() {
                Job::poll(sequence);
            }
            self.scheduler.remove(|sequence| sequence.job.is_over());
            self.scheduler.schedule(&mut step);
            if let Err(error) = self.execute(&step) {
                for member in &step.members {
                    Job::fail(&mut self.scheduler.sequences_mut()[member.index], error.clone());
                }
            }
        }
    }

    fn admit(&mut self, request: Request, outbox: Outbox) {
        if self.scheduler.sequences_mut().len() >= MAX_REQUESTS {
            return outbox.send(Err(error!(Runtime, "{MAX_REQUESTS} requests are already waiting; try again later")));
        }
        let first_wanted = request.tokens.len() - request.task.wanted_rows();
        let job = Job::new(request.task, outbox);
        self.scheduler.add(Sequence::new(request.tokens, first_wanted, request.keep, job));
    }

    fn execute(&mut self, step: &Step) -> Result<()> {
        if step.members.is_empty() {
            return Ok(());
        }
        let (started, limits) = (Instant::now(), *self.runner.limits());
        step.edits.iter().try_for_each(|&edit| self.runner.edit(edit))?;
        let mut rows = self.runner.step(&step.batch)?.chunks_exact(limits.vocabulary);
        for member in &step.members {
            let sequence = self.scheduler.commit(member);
            Job::advance(sequence, member.rows, started, rows.by_ref().take(member.wanted), limits.context);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
