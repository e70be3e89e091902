//! The one generation loop. A thread owns the runner and repeats: admit, schedule, draft, step, sample, emit.

mod disk;
mod drafts;
mod generation;
mod handle;
mod job;
mod listening;
mod logprobs;
mod pace;
mod pages;
mod restart;
mod sampler;
mod scheduler;
mod scope;
mod seats;
mod token_rules;
mod watched;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use tokenmill_core::{Error, MappedFile, OpTime, PAGE_SIZE, Result, Runner, StateEdit, error};

pub(crate) use disk::DiskCache;
#[cfg(fuzzing)]
pub use disk::fuzzing::disk_cache;
pub(crate) use drafts::{Drafter, Drafting, Follower, MAX_DRAFT};
pub(crate) use generation::Generation;
pub use handle::Canceller;
pub(crate) use handle::{Event, Handle};
pub(crate) use job::{Request, Task};
pub(crate) use listening::{Clip, Heard, Listening};
pub(crate) use pace::Pace;
pub(crate) use sampler::{Sampler, Sampling};
pub(crate) use scheduler::Spare;
pub(crate) use scope::CacheScope;
pub(crate) use seats::seats_for;
pub(crate) use token_rules::ReplyRules;
pub(crate) use watched::WatchedRunner;

use handle::Outbox;
use job::Job;
use scheduler::{Member, Scheduler, Sequence, Step};

/// The most requests that may be running or waiting.
const MAX_REQUESTS: usize = 4096;

/// Grammars are followed on the loop's thread, by code that recurses.
const STACK_BYTES: usize = 16 << 20;

enum Command {
    Submit(Request, CacheScope, Outbox),
    /// A request was cancelled, or its reader has caught up.
    Wake,
    Profile(Sender<Vec<OpTime>>),
    Stop,
}

/// The callers' side of the loop. The loop ends when this is dropped, which every handle delays.
pub(crate) struct Engine {
    commands: Sender<Command>,
    thread: Option<JoinHandle<()>>,
    activity: Arc<Mutex<Activity>>,
    disk_failure: Option<Arc<Mutex<Option<Error>>>>,
    /// It is set while every step panics.
    failure: Arc<Mutex<Option<Error>>>,
    /// The files that its steps read.
    files: Vec<MappedFile>,
}

/// What an engine is doing.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Activity {
    pub running: usize,
    pub waiting: usize,
    pub pages: usize,
    /// The pages that running requests hold.
    pub used_pages: usize,
    /// Why the latest write to the cache folder failed, if it did.
    pub disk_failure: Option<Error>,
}

impl Engine {
    pub fn start(
        runner: Box<dyn Runner>,
        spare: Spare,
        pace: Pace,
        disk: Option<DiskCache>,
        drafting: Option<Drafting>,
    ) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let mut scheduler = Scheduler::new(*runner.limits(), spare, pace);
        scheduler.pause_every = disk.as_ref().map(|_| disk::SLOT_PAGES * PAGE_SIZE);
        let (activity, disk_failure) =
            (Arc::new(Mutex::new(scheduler.activity())), disk.as_ref().map(DiskCache::failure));
        let failure = Arc::new(Mutex::new(None));
        let state = Loop {
            runner,
            scheduler,
            disk,
            drafting,
            admitted: 0,
            at_work: Vec::new(),
            panics: 0,
            activity: activity.clone(),
            failure: failure.clone(),
        };
        let thread =
            thread::Builder::new().name("tokenmill".into()).stack_size(STACK_BYTES).spawn(move || state.run(&inbox));
        let thread = thread.map_err(|cause| error!(Runtime, "cannot start the engine's thread: {cause}"))?;
        Ok(Self { commands, thread: Some(thread), activity, disk_failure, failure, files: Vec::new() })
    }

    /// Names the files that its [runners](WatchedRunner) watch.
    pub fn reading(mut self, files: impl IntoIterator<Item = MappedFile>) -> Self {
        self.files = watched::distinct(files);
        self
    }

    /// Fails if no request could be answered now.
    pub fn check_health(&self) -> Result<()> {
        self.files.iter().try_for_each(MappedFile::check_unchanged)?;
        if self.thread.as_ref().is_none_or(JoinHandle::is_finished) {
            return Err(handle::stopped());
        }
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).clone().map_or(Ok(()), Err)
    }

    pub fn activity(&self) -> Activity {
        Activity {
            disk_failure: self.disk_failure.as_ref().and_then(|failure| failure.lock().ok()?.clone()),
            ..self.activity.lock().unwrap_or_else(PoisonError::into_inner).clone()
        }
    }

    /// If the loop has stopped, the handle says so when it is read.
    pub fn submit(self: &Arc<Self>, request: Request) -> Handle {
        self.submit_in(request, CacheScope::default())
    }

    /// The same for a request that shares the prefix cache only within a scope.
    pub fn submit_in(self: &Arc<Self>, request: Request, scope: CacheScope) -> Handle {
        let (handle, outbox) = Handle::new(self.clone());
        let _ = self.commands.send(Command::Submit(request, scope, outbox));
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
    disk: Option<DiskCache>,
    drafting: Option<Drafting>,
    /// The requests so far.
    admitted: u64,
    /// The indices of the sequences that a panic now would fail. If there are none, it would fail all.
    at_work: Vec<usize>,
    /// The panics since the runner last finished a step.
    panics: usize,
    activity: Arc<Mutex<Activity>>,
    failure: Arc<Mutex<Option<Error>>>,
}

impl Loop {
    fn run(mut self, inbox: &Receiver<Command>) {
        let (mut step, mut is_busy) = (Step::default(), false);
        loop {
            // With nothing to run, sleep until something changes.
            let first = (!is_busy).then(|| inbox.recv().unwrap_or(Command::Stop));
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(request, scope, outbox) => self.admit(request, scope, outbox),
                    Command::Wake => {}
                    Command::Profile(reply) => {
                        let drafts = self.drafting.as_mut().and_then(Drafting::follower).map(|it| it.profile());
                        drop(reply.send(self.runner.profile().into_iter().chain(drafts).collect()));
                    }
                    Command::Stop => return,
                }
            }
            is_busy = catch_unwind(AssertUnwindSafe(|| self.turn(&mut step))).unwrap_or_else(|panic| {
                self.restart(&*panic);
                true
            });
        }
    }

    /// Schedules one step and runs it. Returns whether there may be more to do.
    fn turn(&mut self, step: &mut Step) -> bool {
        self.at_work.clear();
        for sequence in self.scheduler.sequences_mut() {
            Job::poll(sequence);
        }
        let has_heard = self.hear();
        self.at_work.clear();
        if let Some(follower) = self.drafting.as_mut().and_then(Drafting::follower) {
            let ended = self.scheduler.sequences_mut().iter().filter(|sequence| sequence.job.is_over());
            ended.for_each(|sequence| follower.forget(sequence.job.guessing.id));
        }
        self.scheduler.remove(|sequence| sequence.job.is_over());
        let mut has_failed = false;
        self.scheduler.start(|sequence, edit| {
            if let Err(error) = self.runner.edit(edit) {
                Job::fail(sequence, error);
                has_failed = true;
            }
        });
        // Nothing may be scheduled on pages that an edit left wrong.
        if has_failed {
            return true;
        }
        let is_restoring = self.restore();
        self.scheduler.schedule(step);
        *self.activity.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.activity();
        if let Err(error) = self.execute(step) {
            for member in &step.members {
                Job::fail(&mut self.scheduler.sequences_mut()[member.index], error.clone());
            }
        }
        has_heard || is_restoring || !step.members.is_empty()
    }

    /// Encodes the oldest clip that waits for that, if its sequence is about to get a place. Returns whether it did.
    fn hear(&mut self) -> bool {
        let limits = *self.runner.limits();
        let sequences = self.scheduler.sequences_mut().iter_mut().enumerate();
        let mut first = sequences.filter(|(_, sequence)| !sequence.job.is_over()).take(limits.sequences);
        let Some((clip, index, sequence)) =
            first.find_map(|(index, sequence)| Some((sequence.unheard.take()?, index, sequence)))
        else {
            return false;
        };
        self.at_work.push(index);
        let encoded = clip
            .rows
            .get()
            .map_or_else(|| self.runner.encode(&clip.mel).map(|rows| drop(clip.rows.set(rows))), |_| Ok(()));
        if let Err(error) = encoded.and_then(|()| sequence.take_audio(clip, &limits)) {
            Job::fail(sequence, error);
        }
        true
    }

    /// Reads some pages of prompts from the disk. Returns whether a sequence sits out this step to read more.
    fn restore(&mut self) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        let (mut budget, mut wants_more) = (disk.pages_per_step(), false);
        for index in 0..self.scheduler.sequences_mut().len() {
            loop {
                let sequence = &mut self.scheduler.sequences_mut()[index];
                sequence.restoring = DiskCache::may_have(sequence);
                wants_more |= sequence.restoring && budget == 0;
                if !sequence.restoring || budget == 0 {
                    break;
                }
                Job::begin(sequence);
                if let Some(rows) = disk.restore(sequence, &mut *self.runner) {
                    self.scheduler.commit(&Member::new(index, rows, 0));
                    self.scheduler.settle(index, |edit| self.runner.edit(edit).is_ok());
                    budget = budget.saturating_sub(rows.div_ceil(PAGE_SIZE));
                }
            }
        }
        wants_more
    }

    fn admit(&mut self, request: Request, scope: CacheScope, outbox: Outbox) {
        if self.scheduler.sequences_mut().len() >= MAX_REQUESTS {
            return outbox.send(Err(error!(Runtime, "{MAX_REQUESTS} requests are already waiting; try again later")));
        }
        let first_wanted = request.first_wanted();
        let clip = if let Task::Listen(listening) = &request.task { Some(listening.clip.clone()) } else { None };
        let mut job = Job::new(request.task, outbox);
        (job.guessing.id, self.admitted) = (self.admitted, self.admitted + 1);
        let mut sequence = Sequence::new(request.tokens, first_wanted, request.keep, job);
        sequence.bookmarks.extend(request.bookmarks);
        sequence.scope = scope;
        sequence.unheard = clip;
        self.scheduler.add(sequence);
    }

    fn execute(&mut self, step: &mut Step) -> Result<()> {
        if step.members.is_empty() {
            return Ok(());
        }
        self.at_work.extend(step.members.iter().map(|member| member.index));
        step.members.iter().for_each(|member| Job::begin(&mut self.scheduler.sequences_mut()[member.index]));
        if let Some(drafting) = &mut self.drafting {
            drafting.extend(step, &mut self.scheduler, &mut *self.runner)?;
        }
        let (started, limits) = (Instant::now(), *self.runner.limits());
        let outputs = self.runner.step(&step.batch)?;
        let mut time = started.elapsed();
        if std::mem::take(&mut self.panics) > 0 {
            *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
        if !step.is_decoding() {
            self.scheduler.pace.observe(&step.batch, time);
        }
        let mut rows = outputs.chunks_exact((outputs.len() / step.batch.output_rows().len().max(1)).max(1));
        for member in &mut step.members {
            // A panic in one request's sampler or grammar is no reason to fail the others.
            self.at_work.splice(.., [member.index]);
            let sequence = self.scheduler.commit(member);
            sequence.job.timings.drafted_tokens += member.drafts.len();
            Job::advance(sequence, member.rows, rows.by_ref().take(member.wanted), limits.context);
            let after_drafts: Vec<_> = rows.by_ref().take(member.drafts.len()).collect();
            member.accepted = check_drafts(&mut self.scheduler, member, &after_drafts, limits.context);
        }
        self.at_work.splice(.., step.members.iter().map(|member| member.index));
        let started = Instant::now();
        for (member, span) in step.members.iter().zip(step.batch.spans()) {
            if limits.is_recurrent && member.accepted > 0 {
                self.runner.edit(StateEdit::Keep { slot: span.slot, rows: member.accepted })?;
            }
        }
        time += started.elapsed();
        if let Some(drafting) = &mut self.drafting {
            drafting.observe(step, time, &mut self.scheduler, &*self.runner);
        }
        for member in &step.members {
            if let Some(disk) = &self.disk {
                disk.save(&mut self.scheduler.sequences_mut()[member.index], &*self.runner);
            }
            self.scheduler.settle(member.index, |edit| self.runner.edit(edit).is_ok());
        }
        Ok(())
    }
}

/// Takes each draft that the reply has just picked as the step that would have followed. Returns how many that is.
fn check_drafts(scheduler: &mut Scheduler<Job>, member: &Member, logits: &[&[f32]], context: usize) -> usize {
    let take = |&(&draft, &logits): &(&u32, &&[f32])| {
        let sequence = &mut scheduler.sequences_mut()[member.index];
        let holds = !sequence.job.is_over() && sequence.tokens.last() == Some(&draft);
        if holds {
            sequence.job.timings.accepted_tokens += 1;
            Job::advance(scheduler.commit(&Member::new(member.index, 1, 1)), 1, [logits].into_iter(), context);
        }
        holds
    };
    member.drafts.iter().zip(logits).take_while(take).count()
}

#[cfg(test)]
mod tests;
