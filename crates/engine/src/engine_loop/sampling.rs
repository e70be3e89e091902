//! Hands each task its rows of a step's logits, and verifies draft tokens. Sequences are sampled in parallel.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Mutex, PoisonError},
};

use tokenmill_cpu::CpuDevice;

use crate::{
    job::Job,
    scheduler::Scheduler,
    sequence::Sequence,
    step::{Draft, ScheduledSeq, Step},
};

pub(super) struct StepSampler<'a> {
    pub scheduler: &'a mut Scheduler<Job>,
    pub cpu: Option<&'a CpuDevice>,
    /// If tasks panic, this is narrowed to their sequences, since the others need not fail.
    pub in_flight: &'a mut Vec<usize>,
    pub context: usize,
}

/// Logits for the task of one sequence.
struct SamplerInput<'a> {
    /// The sequence's index in the scheduler.
    index: usize,
    /// How many positions were computed for them.
    rows: usize,
    logits: &'a [&'a [f32]],
}

/// An input as a thread takes it.
struct Work<'a> {
    input: &'a SamplerInput<'a>,
    sequence: &'a mut Sequence<Job>,
    panic: Option<Box<dyn Any + Send>>,
}

impl StepSampler<'_> {
    pub fn run(mut self, step: &mut Step, outputs: &[f32]) {
        let all_rows = Vec::from_iter(step.with_outputs(outputs).map(|(_, rows)| rows));
        let mut inputs = Vec::new();
        for (scheduled, rows) in step.scheduled.iter().zip(&all_rows) {
            self.scheduler.commit(scheduled).job.timings.drafted_tokens += scheduled.draft.tokens.len();
            let logits = &rows[..scheduled.output_rows];
            inputs.push(SamplerInput { index: scheduled.index, rows: scheduled.rows, logits });
        }

        // A draft token is accepted if it equals the token that the task has just sampled. The logits after it are then
        // those of the decode step that it saves.
        let mut depth = 0;
        while !inputs.is_empty() {
            self.sample_all(&mut inputs);
            inputs.clear();
            for (scheduled, rows) in step.scheduled.iter_mut().zip(&all_rows) {
                if scheduled.accepted() == depth
                    && let Some(accepted) = self.accept_draft(scheduled)
                {
                    let row = scheduled.output_rows + accepted;
                    inputs.push(SamplerInput { index: scheduled.index, rows: 1, logits: &rows[row..=row] });
                }
            }
            depth += 1;
        }
    }

    /// Accepts the token that was sampled, if the draft has it next. Returns its index in the draft.
    fn accept_draft(&mut self, scheduled: &mut ScheduledSeq) -> Option<usize> {
        let sequence = &self.scheduler.sequences()[scheduled.index];
        let sampled = *sequence.tokens.last().filter(|_| !sequence.is_finished())?;
        let Draft { tokens, shape } = &scheduled.draft;
        let accepted = shape.children(scheduled.last_accepted).find(|&child| tokens[child] == sampled)?;
        self.scheduler.commit(&ScheduledSeq::new(scheduled.index, 1, 1)).job.timings.accepted_tokens += 1;
        scheduled.last_accepted = Some(accepted);
        Some(accepted)
    }

    /// Each input is for a different sequence.
    fn sample_all(&mut self, inputs: &mut [SamplerInput]) {
        inputs.sort_unstable_by_key(|input| input.index);
        let mut sequences = self.scheduler.sequences_mut().iter_mut().enumerate();
        let all_work = Vec::from_iter(inputs.iter().filter_map(|input| {
            let (_, sequence) = sequences.find(|(index, _)| *index == input.index)?;
            Some(Mutex::new(Work { input, sequence, panic: None }))
        }));
        let context = self.context;
        let process = |index: usize| {
            let Work { input, sequence, panic } = &mut *all_work[index].lock().unwrap_or_else(PoisonError::into_inner);
            let process = AssertUnwindSafe(|| sequence.process_logits(input.rows, input.logits, context));
            *panic = catch_unwind(process).err();
        };
        match self.cpu {
            Some(cpu) => cpu.parallel_for(all_work.len(), process),
            None => (0..all_work.len()).for_each(process),
        }

        let finished = all_work.into_iter().map(|work| work.into_inner().unwrap_or_else(PoisonError::into_inner));
        let (indices, mut panics): (Vec<_>, Vec<_>) =
            finished.filter_map(|work| Some((work.input.index, work.panic?))).unzip();
        if let Some(panic) = panics.pop() {
            *self.in_flight = indices;
            resume_unwind(panic);
        }
    }
}
