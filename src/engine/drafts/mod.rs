//! Guesses the next few tokens of replies, so that one step can check them all.
//!
//! The model samples each position as it would have anyway, and a draft only survives while it matches. So drafts change
//! no token, and how many there are is free to follow the clock.

mod costs;
mod follower;
mod ngrams;
mod tally;

use std::time::{Duration, Instant};

use tokenmill_core::{Batch, Limits, Result, Runner};
use tokenmill_cpu::logits::likeliest;

use super::{
    job::Job,
    scheduler::{Member, Scheduler, Step},
};
use costs::Costs;
pub(crate) use follower::Follower;
use ngrams::Ngrams;
use tally::Tally;

/// The longest draft.
pub(crate) const MAX_DRAFT: usize = 15;

/// What a drafter with weights is taken to get right, until it has shown otherwise.
const HOPE: f64 = 0.85;

/// Where guesses come from.
pub(crate) enum Drafter {
    /// What followed the same tokens earlier in the sequence.
    Ngrams,
    /// The runner's own [head](tokenmill_core::DraftHead).
    Head {
        moves: bool,
    },
    Model(Box<Follower>),
}

/// What is kept for one reply.
#[derive(Default)]
pub(super) struct Guessing {
    /// It tells the reply from others.
    pub id: u64,
    ngrams: Ngrams,
    tally: Tally,
    /// The hidden state that gave its latest token, if there is a head to use it.
    hidden: Vec<f32>,
}

pub(crate) struct Drafting {
    drafter: Drafter,
    /// It overrides the costs.
    length: Option<usize>,
    costs: Costs,
    batch: Batch,
}

impl Drafting {
    pub fn new(drafter: Drafter, length: Option<usize>) -> Self {
        Self { drafter, length, costs: Costs::default(), batch: Batch::default() }
    }

    pub(super) fn follower(&mut self) -> Option<&mut Follower> {
        if let Drafter::Model(follower) = &mut self.drafter { Some(follower) } else { None }
    }

    /// Adds drafts to a step, as far as they are likely to pay. Beside a prompt they never do: its rows are sure.
    pub(super) fn extend(
        &mut self,
        step: &mut Step,
        scheduler: &mut Scheduler<Job>,
        runner: &mut dyn Runner,
    ) -> Result<()> {
        if !step.is_decoding() {
            return Ok(());
        }
        let (Limits { rows, output_rows, speculative_rows, .. }, count) = (*runner.limits(), step.members.len());
        let room = (rows.min(output_rows) - count).min(speculative_rows);
        let chances: Vec<_> = step.members.iter_mut().map(|member| self.chances(member, scheduler)).collect();
        let lengths = match self.length {
            Some(len) => chances.iter().map(|own| own.len().min(len).min(room / count)).collect(),
            None => self.costs.best_lengths(&chances, room, !matches!(self.drafter, Drafter::Ngrams)),
        };
        let lengths: Vec<_> =
            step.members.iter().zip(lengths).map(|(it, len)| scheduler.reserve(it.index, len)).collect();
        match &mut self.drafter {
            Drafter::Ngrams => {
                step.members.iter_mut().zip(lengths).for_each(|(member, len)| member.drafts.truncate(len))
            }
            &mut Drafter::Head { moves } => self.run_head(&mut step.members, &lengths, moves, scheduler, runner)?,
            Drafter::Model(follower) => follower.guess(&mut step.members, &lengths, scheduler, &mut self.costs)?,
        }
        if step.members.iter().any(|member| !member.drafts.is_empty()) {
            scheduler.add_drafts(step);
        }
        Ok(())
    }

    /// The chance that a member's draft holds up to each of its tokens. N-grams cost nothing, so they are guessed here.
    fn chances(&self, member: &mut Member, scheduler: &mut Scheduler<Job>) -> Vec<f64> {
        let sequence = &mut scheduler.sequences_mut()[member.index];
        let (most, guessing) =
            (sequence.job.tokens_left().saturating_sub(1).min(MAX_DRAFT), &mut sequence.job.guessing);
        let each: Vec<f64> = match self.drafter {
            _ if most == 0 => Vec::new(),
            Drafter::Ngrams => {
                let each;
                (member.drafts, each) = guessing.ngrams.guess(&sequence.tokens, most).into_iter().unzip();
                each
            }
            Drafter::Head { .. } if guessing.hidden.is_empty() => Vec::new(),
            _ => vec![guessing.tally.chance(HOPE); most],
        };
        let product = |so_far: &mut f64, chance: f64| {
            *so_far *= chance;
            Some(*so_far)
        };
        each.into_iter().scan(1.0, product).collect()
    }

    fn run_head(
        &mut self,
        members: &mut [Member],
        lengths: &[usize],
        moves: bool,
        scheduler: &mut Scheduler<Job>,
        runner: &mut dyn Runner,
    ) -> Result<()> {
        let (Limits { vocabulary, input_embed_width: width, .. }, sequences) =
            (*runner.limits(), scheduler.sequences_mut());
        for depth in 0..lengths.iter().copied().max().unwrap_or(0) {
            let started = Instant::now();
            let mut going: Vec<_> = members.iter_mut().zip(lengths).filter(|&(_, &len)| len > depth).collect();
            self.batch.clear();
            for (Member { index, drafts, .. }, _) in &going {
                let sequence = &sequences[*index];
                let start = sequence.computed() + if moves { depth } else { 0 };
                let token = drafts.last().unwrap_or(&sequence.tokens[sequence.computed()]);
                sequence.push(&mut self.batch, start, &[*token], 1);
                self.batch.add_input_embeds(&sequence.job.guessing.hidden, width, None);
            }
            let [logits, hidden] = runner.draft(&self.batch)?;
            for ((member, _), (logits, hidden)) in
                going.iter_mut().zip(logits.chunks(vocabulary).zip(hidden.chunks(width)))
            {
                member.drafts.push(likeliest(logits));
                hidden.clone_into(&mut sequences[member.index].job.guessing.hidden);
            }
            self.costs.observe_guess(started.elapsed());
        }
        Ok(())
    }

    /// Learns from a step that took so long, and whose drafts have been checked.
    pub(super) fn observe(&mut self, step: &Step, time: Duration, scheduler: &mut Scheduler<Job>, runner: &dyn Runner) {
        self.costs.observe(step.is_decoding().then(|| (step.batch.tokens().len(), time)));
        let mut row = 0;
        for member in &step.members {
            let guessing = &mut scheduler.sequences_mut()[member.index].job.guessing;
            match member.drafts.len() {
                0 => guessing.tally.rest(),
                len => (0..len.min(member.accepted + 1)).for_each(|index| guessing.tally.add(index < member.accepted)),
            }
            if let Some(hidden) =
                member.wanted.checked_sub(1).and_then(|last| runner.hidden(row + last + member.accepted))
            {
                hidden.clone_into(&mut guessing.hidden);
            }
            row += member.wanted + member.drafts.len();
        }
    }
}
