//! A smaller model that guesses for a larger one. It has pages, seats and a prefix cache of its own, and reads a sequence
//! only when that is to be drafted for, so it costs nothing while drafts do not pay.

use std::time::Instant;

use tokenmill_core::{Limits, OpTime, Result, Runner};
use tokenmill_cpu::logits::likeliest;

use super::Costs;
use crate::engine::{
    Pace,
    job::Job,
    scheduler::{Member, Scheduler, Sequence, Spare, Step},
};

pub(crate) struct Follower {
    runner: Box<dyn Runner>,
    /// Each job is the id of the reply that it follows.
    scheduler: Scheduler<u64>,
    step: Step,
    /// The ids that both models have.
    shared_ids: usize,
}

impl Follower {
    /// `vocabulary` is the larger model's.
    pub fn new(runner: Box<dyn Runner>, spare: Spare, vocabulary: usize) -> Self {
        let limits = *runner.limits();
        let (scheduler, shared_ids) =
            (Scheduler::new(limits, spare, Pace::CAUTIOUS), vocabulary.min(limits.vocabulary));
        Self { runner, scheduler, step: Step::default(), shared_ids }
    }

    pub(in crate::engine) fn forget(&mut self, id: u64) {
        self.scheduler.remove(|sequence| sequence.job == id);
    }

    pub(in crate::engine) fn reset(&mut self) {
        self.scheduler.reset();
        self.scheduler.remove(|_| true);
    }

    pub(in crate::engine) fn profile(&self) -> OpTime {
        let (ops, mut all) = (self.runner.profile(), OpTime::new("drafts"));
        ops.iter().for_each(|op| (all.calls, all.time) = (all.calls + op.calls, all.time + op.time));
        all
    }

    /// Gives each member a draft of up to its length. One that is over a step behind gets none until it has caught up.
    pub(super) fn guess(
        &mut self,
        members: &mut [Member],
        lengths: &[usize],
        leader: &mut Scheduler<Job>,
        costs: &mut Costs,
    ) -> Result<()> {
        self.scheduler.sequences_mut().iter_mut().for_each(|sequence| sequence.paused = true);
        let mut asked = Vec::new();
        for (member, &len) in members.iter_mut().zip(lengths).filter(|&(_, &len)| len > 0) {
            asked.extend(self.follow(&leader.sequences_mut()[member.index]).map(|index| (index, len, member)));
        }
        let outcome = if asked.is_empty() { Ok(()) } else { self.run(&mut asked, costs) };
        if outcome.is_err() {
            // Their pages may not hold what their tokens say.
            self.scheduler.sequences_mut().iter_mut().for_each(|sequence| sequence.keep = false);
            self.scheduler.remove(|_| true);
        }
        outcome
    }

    /// Brings the tokens of a sequence's double up to date, and returns its index, unless it has outgrown the context.
    fn follow(&mut self, leader: &Sequence<Job>) -> Option<usize> {
        let (id, Limits { context, vocabulary, .. }) = (leader.job.guessing.id, *self.runner.limits());
        if leader.tokens.len() >= context {
            return None;
        }
        // Only padding can be past the vocabulary.
        let tokens = |from: usize| leader.tokens[from..].iter().map(|&id| id.min(vocabulary as u32 - 1));
        let doubles = self.scheduler.sequences_mut();
        let Some(index) = doubles.iter().position(|double| double.job == id) else {
            let index = doubles.len();
            let mut double = Sequence::new(tokens(0).collect(), leader.tokens.len() - 1, leader.keep, id);
            double.scope = leader.scope.clone();
            // The draft model switches to its long RoPE factors at a length of its own.
            double.scope.longrope = false;
            self.scheduler.add(double);
            return Some(index);
        };
        let known = doubles[index].tokens.len();
        doubles[index].paused = false;
        self.scheduler.append(index, tokens(known));
        Some(index)
    }

    /// Each of `asked` has the index of its double, and the length of its draft.
    fn run(&mut self, asked: &mut [(usize, usize, &mut Member)], costs: &mut Costs) -> Result<()> {
        let Self { runner, scheduler, step, shared_ids } = self;
        let (Limits { vocabulary, is_recurrent, .. }, mut edited) = (*runner.limits(), Ok(()));
        scheduler.start(|_, edit| edited = edited.clone().and(runner.edit(edit)));
        edited?;
        scheduler.schedule(step);
        if step.members.is_empty() {
            return Ok(());
        }
        let started = Instant::now();
        let mut logits = runner.step(&step.batch)?.chunks(vocabulary);
        for own in &step.members {
            scheduler.commit(own);
            let member = asked.iter_mut().find(|(index, ..)| *index == own.index);
            for ((_, _, member), logits) in member.into_iter().zip(logits.by_ref().take(own.wanted)) {
                member.drafts.push(likeliest(&logits[..*shared_ids]));
            }
        }
        scheduler.pace.observe(&step.batch, started.elapsed());
        // Catching up is paid once, and says little of the next guess.
        if step.members.iter().all(|own| own.rows <= super::MAX_DRAFT + 1) {
            costs.observe_guess(started.elapsed());
        }
        step.members.iter().for_each(|own| scheduler.settle(own.index, |edit| runner.edit(edit).is_ok()));
        for (index, len, member) in &mut *asked {
            *len = if member.drafts.is_empty() { 0 } else { 1 + scheduler.reserve(*index, *len - 1) };
        }

        loop {
            let started = Instant::now();
            let mut going: Vec<_> = asked.iter_mut().filter(|(_, len, member)| member.drafts.len() < *len).collect();
            if going.is_empty() {
                return Ok(());
            }
            step.batch.clear();
            for (index, _, Member { drafts, .. }) in &going {
                // A slot stays before the draft, so it needs all of that again.
                let (double, stored) =
                    (&scheduler.sequences_mut()[*index], if is_recurrent { 0 } else { drafts.len() - 1 });
                double.push(&mut step.batch, double.computed() + stored, &drafts[stored..], 1);
                step.batch.mark_speculative(drafts.len() - stored);
            }
            for ((_, _, member), logits) in going.iter_mut().zip(runner.step(&step.batch)?.chunks(vocabulary)) {
                member.drafts.push(likeliest(&logits[..*shared_ids]));
            }
            costs.observe_guess(started.elapsed());
        }
    }
}
