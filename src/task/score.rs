//! The tasks that score a text and generate nothing: raw logits, and the logprobs of a prompt.

use std::mem;

use tokenmill_core::{Result, ensure};
use tokenmill_cpu::logits::log_probability;
use tokenmill_engine::{LogitsRow, Outbox, Request, StopReason, Task, TaskUpdate, Timings};

use crate::{Model, Prompt, Settings};

impl Model {
    /// The logit of every token that could follow the prompt.
    pub fn logits(&self, prompt: impl Into<Prompt>) -> Result<Vec<f32>> {
        pollster::block_on(self.start_logits(&prompt.into())?)
    }

    /// As [`Model::logits`], for async code under any runtime. Dropping the future cancels the work.
    pub fn start_logits(&self, prompt: &Prompt) -> Result<impl Future<Output = Result<Vec<f32>>> + Send + use<>> {
        let settings = Settings::default();
        let prepared = self.prepare_prompt(prompt, &settings, 0)?;
        self.require_logits("a request for logits")?;
        Ok(self.submit(self.uncached_request(&prepared, &settings)?, LogitsTask::default()).into_future())
    }

    /// The natural logarithm of the probability of each of `ids[first..]`, given all that precedes it. These are the
    /// prompt logprobs from which perplexity is computed.
    pub fn log_probabilities(&self, ids: &[u32], first: usize) -> Result<Vec<f32>> {
        pollster::block_on(self.start_log_probabilities(ids, first)?)
    }

    /// As [`Model::log_probabilities`], for async code under any runtime. Dropping the future cancels the work.
    pub fn start_log_probabilities(
        &self,
        ids: &[u32],
        first: usize,
    ) -> Result<impl Future<Output = Result<Vec<f32>>> + Send + use<>> {
        let mut tokens = self.encode_prompt(&Prompt::Ids(ids.to_vec()), &Settings::default())?;
        ensure!(
            (1..ids.len()).contains(&first),
            InvalidInput,
            "the first scored token must be from 1 to the last, not {first}"
        );
        self.require_logits("scoring a text")?;
        // The last token is only scored, so the model need not see it.
        tokens.pop();
        let task = ScoreTask { targets: ids[first..].to_vec(), logprobs: Vec::new() };
        Ok(self.submit(Request::uncached(tokens), task).into_future())
    }
}

/// Gives the logits of the prompt's last position.
#[derive(Default)]
struct LogitsTask {
    logits: Vec<f32>,
}

impl Task for LogitsTask {
    type Event = Vec<f32>;

    fn on_logits(&mut self, row: &LogitsRow, _: &Outbox<Vec<f32>>) -> Result<TaskUpdate> {
        self.logits = row.logits.to_vec();
        Ok(TaskUpdate { next_token: None, stop_reason: Some(StopReason::Length) })
    }

    fn finish(&mut self, _: StopReason, _: Timings) -> Vec<f32> {
        mem::take(&mut self.logits)
    }
}

/// Gives the logprob of each target.
struct ScoreTask {
    /// The token that follows each of the prompt's last positions.
    targets: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Task for ScoreTask {
    type Event = Vec<f32>;

    fn output_rows(&self, _prompt_len: usize) -> usize {
        self.targets.len()
    }

    fn on_logits(&mut self, row: &LogitsRow, _: &Outbox<Vec<f32>>) -> Result<TaskUpdate> {
        self.logprobs.push(log_probability(row.logits, row.largest, self.targets[row.index]));
        let is_done = self.logprobs.len() == self.targets.len();
        Ok(TaskUpdate { next_token: None, stop_reason: is_done.then_some(StopReason::Length) })
    }

    fn finish(&mut self, _: StopReason, _: Timings) -> Vec<f32> {
        mem::take(&mut self.logprobs)
    }
}
