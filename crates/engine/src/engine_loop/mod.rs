//! The engine's one loop. A thread owns the runner and repeats: admit, schedule, draft, run the model, sample.

mod recovery;
mod restart;
mod sampling;

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{Receiver, Sender},
    },
    time::{Duration, Instant},
};

use tokenmill_core::{
    CacheKind, Error, Limits, MappedFile, OpTime, PAGE_SIZE, PageOffset, Result, Runner, StateEdit, error,
};
use tokenmill_cpu::CpuDevice;

pub use self::recovery::Recovery;
use self::{recovery::check_device, sampling::StepSampler};
use crate::{
    EngineConfig,
    job::{DynTask, Job},
    kv::{DiskCache, STATE_SAVE_INTERVAL},
    media::{MediaEncoder, MediaRole},
    report::Activity,
    request::Request,
    scheduler::Scheduler,
    sequence::{Sequence, Status},
    speculative::Speculator,
    step::{ScheduledSeq, Step},
    watched,
};

/// The most requests that may be running or waiting.
const MAX_REQUESTS: usize = 4096;

pub(crate) enum Command {
    Submit(Request, Box<dyn DynTask>),
    /// A request was cancelled, or its reader has caught up or has input for it.
    Wake,
    Profile(Sender<Vec<OpTime>>),
    Stop,
}

/// What the loop publishes for other threads.
#[derive(Default)]
pub(crate) struct SharedStatus {
    pub activity: Mutex<Activity>,
    pub health: Mutex<Health>,
    /// The files that the runners read.
    pub files: Mutex<Vec<MappedFile>>,
    /// Where the disk cache notes that a write has failed, if there is a disk cache.
    pub disk_failure: Mutex<Option<Arc<Mutex<Option<Error>>>>>,
}

#[derive(Default)]
pub(crate) enum Health {
    #[default]
    Healthy,
    /// The device was lost for this reason, and the model is being loaded again.
    Reloading(Error),
    /// Every step panics, or the model could not be loaded again.
    Failed(Error),
}

/// Nothing in the shared status is left half changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn shortened_context(context: usize) -> Error {
    error!(ContextOverflow, "the context now holds only {context} tokens; shorten the prompt")
}

pub(crate) struct EngineLoop {
    runner: Box<dyn Runner>,
    scheduler: Scheduler<Job>,
    disk_cache: Option<DiskCache>,
    speculator: Option<Speculator>,
    media_encoder: MediaEncoder,
    /// Lends its threads for sampling.
    cpu: Option<CpuDevice>,
    recovery: Option<Recovery>,
    next_request_id: u64,
    /// The indices of the sequences being worked on, which a panic would fail. If it is empty, a panic fails all.
    in_flight: Vec<usize>,
    /// The number of panics since the runner last finished a step.
    panics: usize,
    status: Arc<SharedStatus>,
}

impl EngineLoop {
    pub fn new(runner: Box<dyn Runner>, config: EngineConfig, status: Arc<SharedStatus>) -> Self {
        let EngineConfig { idle_cache, prefill_budget, disk_cache, speculator, files, cpu, recovery } = config;
        let mut scheduler = Scheduler::new(*runner.limits(), idle_cache, prefill_budget);
        scheduler.state_save_interval = disk_cache.as_ref().map(|_| STATE_SAVE_INTERVAL);
        *lock(&status.activity) = scheduler.activity();
        *lock(&status.files) = watched::distinct(files);
        *lock(&status.disk_failure) = disk_cache.as_ref().map(DiskCache::failure);
        *lock(&status.health) = Health::Healthy;
        Self {
            runner,
            scheduler,
            disk_cache,
            speculator,
            media_encoder: MediaEncoder::default(),
            cpu,
            recovery,
            next_request_id: 0,
            in_flight: Vec::new(),
            panics: 0,
            status,
        }
    }

    /// Runs until it is told to stop.
    pub fn run(mut self, inbox: &Receiver<Command>) {
        while let Some(cause) = self.run_on_device(inbox) {
            let Some(reloaded) = self.into_lost(cause).and_then(|lost| lost.reload(inbox)) else { return };
            self = reloaded;
        }
    }

    /// Runs until it is told to stop, or until the device is lost, in which case it returns the cause.
    fn run_on_device(&mut self, inbox: &Receiver<Command>) -> Option<Error> {
        let mut step = Step::default();
        let mut is_busy = !self.scheduler.sequences().is_empty();
        loop {
            // With nothing to run, sleep until a command arrives.
            let awaited = if is_busy { None } else { Some(inbox.recv().unwrap_or(Command::Stop)) };
            for command in awaited.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(request, task) => self.add_request(request, task),
                    Command::Wake => {}
                    Command::Profile(reply) => drop(reply.send(self.profile())),
                    Command::Stop => return None,
                }
            }
            is_busy = match catch_unwind(AssertUnwindSafe(|| self.step(&mut step))) {
                Ok(is_busy) => is_busy,
                Err(panic) => {
                    self.restart(&*panic);
                    true
                }
            };
            if let Some(cause) = check_device(&self.recovery, &self.status) {
                return Some(cause);
            }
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
        self.add_sequence(Sequence::new(request, output_rows, job));
    }

    fn add_sequence(&mut self, mut sequence: Sequence<Job>) {
        // The callers check this too, but a model that was loaded again may have a shorter context.
        let Limits { context, rows, .. } = *self.runner.limits();
        let uncut_items = sequence.media.items().iter().filter(|item| item.role == MediaRole::Bidirectional);
        if sequence.tokens.len() > context {
            sequence.fail(shortened_context(context));
        } else if let Some(len) = uncut_items.map(|item| item.placeholders.len()).max().filter(|&len| len > rows) {
            let problem = format!("an image's {len} tokens need one step, but the memory allows for steps of {rows}");
            sequence.fail(error!(InvalidInput, "{problem}; free some memory, and load the model again"));
        } else {
            self.scheduler.add(sequence);
        }
    }

    fn profile(&self) -> Vec<OpTime> {
        let mut profile = self.runner.profile();
        profile.extend(self.speculator.as_ref().and_then(Speculator::profile));
        profile
    }

    /// Schedules one step and runs it. Returns whether there may be more to do.
    fn step(&mut self, step: &mut Step) -> bool {
        self.in_flight.clear();
        for index in 0..self.scheduler.sequences().len() {
            let input = self.scheduler.sequences_mut()[index].poll_reader();
            if !input.is_empty() {
                self.append_input(index, input);
            }
        }
        self.remove_finished();
        if !self.admit() {
            // A failed edit left some pages wrong. Their sequence must be removed before anything is scheduled.
            return true;
        }
        let is_restoring = self.restore_from_disk();
        let is_encoding = self.encode_media();

        self.scheduler.schedule(step);
        *lock(&self.status.activity) = self.scheduler.activity();
        if step.is_empty() {
            return is_restoring || is_encoding;
        }
        if let Err(error) = self.execute(step) {
            let error = check_device(&self.recovery, &self.status).unwrap_or(error);
            for scheduled in &step.scheduled {
                self.scheduler.sequences_mut()[scheduled.index].fail(error.clone());
            }
        }
        true
    }

    /// Appends the tokens that a sequence's caller has picked.
    fn append_input(&mut self, index: usize, input: Vec<u32>) {
        let sequence = &mut self.scheduler.sequences_mut()[index];
        let context = self.runner.limits().context;
        if sequence.tokens.len() + input.len() > context {
            sequence.fail(shortened_context(context));
        } else {
            self.scheduler.append_tokens(index, input.into_iter());
        }
    }

    /// Spends a while on a media item that a running sequence waits for. Returns whether there was one.
    fn encode_media(&mut self) -> bool {
        let sequences = self.scheduler.sequences_mut();
        let Some(index) = self.media_encoder.next_sequence(sequences, self.runner.limits()) else { return false };
        self.in_flight.push(index);
        sequences[index].job.start_clock();
        if let Err(error) = self.media_encoder.advance(sequences, index, &mut *self.runner) {
            sequences[index].fail(check_device(&self.recovery, &self.status).unwrap_or(error));
        }
        self.in_flight.clear();
        true
    }

    fn remove_finished(&mut self) {
        if let Some(speculator) = &mut self.speculator {
            for sequence in self.scheduler.sequences().iter().filter(|sequence| sequence.is_finished()) {
                speculator.remove(sequence);
            }
        }
        self.scheduler.remove(Sequence::is_finished);
    }

    /// Admits waiting sequences. Returns false if the runner failed to copy cached state for any of them.
    fn admit(&mut self) -> bool {
        let mut has_failed = false;
        self.scheduler.admit(|sequence, edit| {
            if let Err(error) = self.runner.edit(edit) {
                sequence.fail(check_device(&self.recovery, &self.status).unwrap_or(error));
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
        let commit_time = self.commit_accepted_drafts(step)?;
        if let Some(speculator) = &mut self.speculator {
            speculator.observe(step, forward_time + commit_time, self.scheduler.sequences(), &*self.runner);
        }

        for scheduled in &step.scheduled {
            let sequence = &mut self.scheduler.sequences_mut()[scheduled.index];
            if let Some(disk_cache) = &self.disk_cache
                && sequence.cacheable
            {
                // The keys on disk do not tell one vision tower from another, so only the text before an image is saved.
                let text_len = sequence.tokens.len().min(sequence.media.text_prefix_len());
                disk_cache.save(&sequence.tokens[..text_len], &mut sequence.kv, &*self.runner);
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
            *lock(&self.status.health) = Health::Healthy;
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
        if let Some(speculator) = &mut self.speculator {
            speculator.recycle(step, outputs, self.scheduler.sequences());
        }
        Ok(time)
    }

    /// Leaves the caches as plain decoding of the accepted draft tokens would have. Returns how long that took.
    fn commit_accepted_drafts(&mut self, step: &Step) -> Result<Duration> {
        let started = Instant::now();
        let limits = *self.runner.limits();
        let paged_kinds = [Some(CacheKind::Pages), (limits.window > 0).then_some(CacheKind::Windows)];
        for (scheduled, span) in step.scheduled.iter().zip(step.batch.spans()) {
            let Some(last_accepted) = scheduled.last_accepted else { continue };
            // The forward pass left draft tokens out of the recurrent state.
            if limits.is_recurrent {
                self.runner.edit(StateEdit::Accept { slot: span.slot, rows: scheduled.accepted() })?;
            }
            // A token may be stored at the position of its descendant, so it has to move first.
            let displaced = Vec::from_iter(span.displaced(span.rows.start + scheduled.rows + last_accepted));
            for &(position, stored_at) in displaced.iter().rev() {
                for kind in paged_kinds.into_iter().flatten() {
                    let [from, to] =
                        [stored_at, position].map(|at| PageOffset::of(step.batch.block_table(span, kind), at));
                    self.runner.edit(StateEdit::Move { kind, from, to })?;
                }
            }
        }
        Ok(started.elapsed())
    }
}
