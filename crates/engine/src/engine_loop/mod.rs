//! The engine's one loop. A thread owns the runner and repeats: admit, schedule, draft, run the model, sample.

mod restart;
mod sampling;

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{Receiver, Sender},
    },
    time::{Duration, Instant},
};

use tokenmill_core::{Error, OpTime, PAGE_SIZE, Result, Runner, StateEdit, error};
use tokenmill_cpu::CpuDevice;

use self::sampling::StepSampler;
use crate::{
    job::{DynTask, Job},
    kv::DiskCache,
    report::Activity,
    request::{EncoderInput, Request},
    scheduler::Scheduler,
    sequence::{Sequence, Status},
    speculative::Speculator,
    step::{ScheduledSeq, Step},
};

/// The most requests that may be running or waiting.
const MAX_REQUESTS: usize = 4096;

pub(crate) enum Command {
    Submit(Request, Box<dyn DynTask>),
    /// A request was cancelled, or its reader has caught up.
    Wake,
    Profile(Sender<Vec<OpTime>>),
    Stop,
}

/// What the loop publishes for other threads.
pub(crate) struct SharedStatus {
    pub activity: Mutex<Activity>,
    /// It is set while every step panics.
    pub failure: Mutex<Option<Error>>,
}

pub(crate) struct EngineLoop {
    runner: Box<dyn Runner>,
    scheduler: Scheduler<Job>,
    disk_cache: Option<DiskCache>,
    speculator: Option<Speculator>,
    /// Lends its threads for sampling.
    cpu: Option<CpuDevice>,
    next_request_id: u64,
    /// The indices of the sequences being worked on, which a panic would fail. If it is empty, a panic fails all.
    in_flight: Vec<usize>,
    /// The number of panics since the runner last finished a step.
    panics: usize,
    status: Arc<SharedStatus>,
}

impl EngineLoop {
    pub fn new(
        runner: Box<dyn Runner>,
        scheduler: Scheduler<Job>,
        disk_cache: Option<DiskCache>,
        speculator: Option<Speculator>,
        cpu: Option<CpuDevice>,
    ) -> Self {
        let status = Arc::new(SharedStatus { activity: Mutex::new(scheduler.activity()), failure: Mutex::new(None) });
        Self {
            runner,
            scheduler,
            disk_cache,
            speculator,
            cpu,
            next_request_id: 0,
            in_flight: Vec::new(),
            panics: 0,
            status,
        }
    }

    pub fn status(&self) -> Arc<SharedStatus> {
        self.status.clone()
    }

    /// Runs until it is told to stop.
    pub fn run(mut self, inbox: &Receiver<Command>) {
        let mut step = Step::default();
        let mut is_busy = false;
        loop {
            // With nothing to run, sleep until a command arrives.
            let awaited = if is_busy { None } else { Some(inbox.recv().unwrap_or(Command::Stop)) };
            for command in awaited.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(request, task) => self.add_request(request, task),
                    Command::Wake => {}
                    Command::Profile(reply) => drop(reply.send(self.profile())),
                    Command::Stop => return,
                }
            }
            is_busy = match catch_unwind(AssertUnwindSafe(|| self.step(&mut step))) {
                Ok(is_busy) => is_busy,
                Err(panic) => {
                    self.restart(&*panic);
                    true
                }
            };
        }
    }

    fn add_request(&mut self, request: Request, task: Box<dyn DynTask>) {
        if self.scheduler.sequences().len() >= MAX_REQUESTS {
            task.fail(error!(Runtime, "{MAX_REQUESTS} requests are already waiting; try again later").public());
            return;
        }
        let output_rows = task.output_rows(request.tokens.len());
        let job = Job::new(self.next_request_id, task);
        self.next_request_id += 1;
        self.scheduler.add(Sequence::new(request, output_rows, job));
    }

    fn profile(&self) -> Vec<OpTime> {
        let mut profile = self.runner.profile();
        profile.extend(self.speculator.as_ref().and_then(Speculator::profile));
        profile
    }

    /// Schedules one step and runs it. Returns whether there may be more to do.
    fn step(&mut self, step: &mut Step) -> bool {
        self.in_flight.clear();
        for sequence in self.scheduler.sequences_mut() {
            sequence.poll_reader();
        }
        let has_encoded = self.run_encoder();
        self.remove_finished();
        if !self.admit() {
            // A failed edit left some pages wrong. Their sequence must be removed before anything is scheduled.
            return true;
        }
        let is_restoring = self.restore_from_disk();

        self.scheduler.schedule(step);
        *self.status.activity.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.activity();
        if step.is_empty() {
            return has_encoded || is_restoring;
        }
        if let Err(error) = self.execute(step) {
            for scheduled in &step.scheduled {
                self.scheduler.sequences_mut()[scheduled.index].fail(error.clone());
            }
        }
        true
    }

    /// Encodes the oldest pending input, if its sequence is about to be admitted. Returns whether there was one.
    fn run_encoder(&mut self) -> bool {
        let limits = *self.runner.limits();
        let sequences = self.scheduler.sequences().iter().enumerate();
        let mut next_in_line = sequences.filter(|(_, sequence)| !sequence.is_finished()).take(limits.sequences);
        let pending = next_in_line.find_map(|(index, sequence)| Some((index, sequence.pending_input()?)));
        let Some((index, input)) = pending else { return false };

        self.in_flight.push(index);
        let encoded = self.encode(&input);
        let sequence = &mut self.scheduler.sequences_mut()[index];
        if let Err(error) = encoded.and_then(|()| sequence.finish_encoding(&limits)) {
            sequence.fail(error);
        }
        self.in_flight.clear();
        true
    }

    /// Does nothing for an input that an earlier request has had encoded.
    fn encode(&mut self, input: &EncoderInput) -> Result<()> {
        if input.output.get().is_none() {
            let _ = input.output.set(self.runner.encode(&input.features)?);
        }
        Ok(())
    }

    fn remove_finished(&mut self) {
        if let Some(speculator) = &mut self.speculator {
            for sequence in self.scheduler.sequences().iter().filter(|sequence| sequence.is_finished()) {
                speculator.remove(sequence.job.id);
            }
        }
        self.scheduler.remove(Sequence::is_finished);
    }

    /// Admits waiting sequences. Returns false if the runner failed to copy cached state for any of them.
    fn admit(&mut self) -> bool {
        let mut has_failed = false;
        self.scheduler.admit(|sequence, edit| {
            if let Err(error) = self.runner.edit(edit) {
                sequence.fail(error);
                has_failed = true;
            }
        });
        !has_failed
    }

    /// Reads prompts' pages from the disk cache, up to a budget for each step. Returns whether any sequence sits out
    /// this step to read more.
    fn restore_from_disk(&mut self) -> bool {
        let Some(disk_cache) = &mut self.disk_cache else { return false };
        let mut page_budget = disk_cache.pages_per_step();
        let mut is_restoring = false;
        for index in 0..self.scheduler.sequences().len() {
            if !self.scheduler.sequences()[index].is_admitted() {
                continue;
            }
            loop {
                let sequence = &mut self.scheduler.sequences_mut()[index];
                let pages = sequence.restorable_pages();
                if pages.is_empty() || sequence.kv.disk_cursor.has_missed() {
                    sequence.status = Status::Running;
                    break;
                }
                sequence.status = Status::Restoring;
                if page_budget == 0 {
                    is_restoring = true;
                    break;
                }
                sequence.job.start_clock();
                if let Some(rows) = disk_cache.restore(&sequence.tokens, &mut sequence.kv, pages, &mut *self.runner) {
                    self.scheduler.commit(&ScheduledSeq::new(index, rows, 0));
                    self.scheduler.finish_step(index, |edit| self.runner.edit(edit).is_ok());
                    page_budget = page_budget.saturating_sub(rows.div_ceil(PAGE_SIZE));
                }
            }
        }
        is_restoring
    }

    /// Runs a scheduled step, from drafting to the updates of the caches.
    fn execute(&mut self, step: &mut Step) -> Result<()> {
        self.mark_in_flight(step);
        for scheduled in &step.scheduled {
            self.scheduler.sequences_mut()[scheduled.index].job.start_clock();
        }
        if let Some(speculator) = &mut self.speculator {
            speculator.propose(step, &mut self.scheduler, &mut *self.runner)?;
        }

        let forward_time = self.forward_and_sample(step)?;
        self.mark_in_flight(step);
        let commit_time = self.commit_accepted_state(step)?;
        if let Some(speculator) = &mut self.speculator {
            speculator.observe(step, forward_time + commit_time, self.scheduler.sequences(), &*self.runner);
        }

        for scheduled in &step.scheduled {
            let sequence = &mut self.scheduler.sequences_mut()[scheduled.index];
            if let Some(disk_cache) = &self.disk_cache
                && sequence.cacheable
            {
                disk_cache.save(&sequence.tokens, &mut sequence.kv, &*self.runner);
            }
            self.scheduler.finish_step(scheduled.index, |edit| self.runner.edit(edit).is_ok());
        }
        Ok(())
    }

    fn mark_in_flight(&mut self, step: &Step) {
        self.in_flight.clear();
        self.in_flight.extend(step.scheduled.iter().map(|scheduled| scheduled.index));
    }

    /// Runs the forward pass, and hands each task its rows of logits. Returns how long the forward pass took.
    fn forward_and_sample(&mut self, step: &mut Step) -> Result<Duration> {
        let context = self.runner.limits().context;
        let started = Instant::now();
        let outputs = self.runner.step(&step.batch)?;
        let time = started.elapsed();
        if mem::take(&mut self.panics) > 0 {
            *self.status.failure.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
        if !step.is_decode_only() {
            self.scheduler.prefill_budget.observe(&step.batch, time);
        }

        let sampler = StepSampler {
            scheduler: &mut self.scheduler,
            cpu: self.cpu.as_ref(),
            in_flight: &mut self.in_flight,
            context,
        };
        sampler.run(step, outputs);
        Ok(time)
    }

    /// Advances each recurrent state over its accepted draft tokens, which the forward pass left out. Returns how long
    /// that took.
    fn commit_accepted_state(&mut self, step: &Step) -> Result<Duration> {
        let started = Instant::now();
        if self.runner.limits().is_recurrent {
            for (scheduled, span) in step.scheduled.iter().zip(step.batch.spans()) {
                if scheduled.accepted > 0 {
                    self.runner.edit(StateEdit::Accept { slot: span.slot, rows: scheduled.accepted })?;
                }
            }
        }
        Ok(started.elapsed())
    }
}
