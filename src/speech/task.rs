//! The engine's task for speech recognition (ASR): one attempt at decoding one chunk of audio.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokenmill_core::Result;
use tokenmill_cpu::logits::{self, log_probability};
use tokenmill_engine::{LogitsRow, Outbox, Sampler, StopReason, Task, TaskUpdate, Timings};

use super::{generation_config::AsrGenerationConfig, qwen::Qwen, whisper::DecodingRules};

/// What an attempt decoded.
#[derive(Default)]
pub(super) struct AsrResult {
    /// Whisper's tokens for the language and the task.
    pub preamble: Vec<u32>,
    /// The tokens after those, a final stop token included.
    pub ids: Vec<u32>,
    /// The logprob of each, among the tokens that were allowed.
    pub log_probabilities: Vec<f32>,
    /// The probability of each of Whisper's languages.
    pub languages: Vec<f32>,
    /// It is 0 for a model that does not give one.
    pub no_speech_probability: f32,
    /// The queries of Whisper's alignment heads, for each of `ids` but the last, if they were asked for.
    pub queries: Vec<f32>,
}

pub(super) struct AsrTask {
    pub sampler: Sampler,
    pub config: Arc<AsrGenerationConfig>,
    /// Only Whisper has these.
    pub rules: Option<DecodingRules>,
    /// It is set for Qwen3-ASR in Core ML.
    pub guards_against_early_end: Option<Arc<Qwen>>,
    /// The number of logits in a row. The queries of any alignment heads follow them.
    pub vocabulary: usize,
    pub keeps_queries: bool,
    /// How many tokens of the result are in the prompt already. Their rows are read, but nothing is sampled from them.
    pub prefilled: usize,
    /// The prompt and all that has been generated.
    pub tokens: Vec<u32>,
    pub stop_ids: Vec<u32>,
    pub max_tokens: usize,
    pub result: AsrResult,
    /// A copy of the logits, for the logits processors to change.
    pub masked: Vec<f32>,
    /// It cancels all the attempts of one transcript.
    pub is_cancelled: Arc<AtomicBool>,
}

impl AsrTask {
    /// Whisper's first steps: the check for no speech, and then the tokens for the language and the task.
    /// Returns `None` once the text itself is due.
    fn decode_preamble(&mut self, row: &LogitsRow) -> Option<TaskUpdate> {
        let rules = self.rules.as_ref()?;
        let result = &mut self.result;
        if row.index == 0 {
            result.no_speech_probability = rules.no_speech_probability(row.logits, logits::largest(row.logits));
            result.languages = rules.languages(row.logits);
            if result.no_speech_probability > rules.no_speech_limit && self.prefilled == 0 {
                let stop_id = self.stop_ids[0];
                result.ids.push(stop_id);
                return Some(TaskUpdate { next_token: Some(stop_id), stop_reason: Some(StopReason::Stop) });
            }
        }
        if row.index < self.prefilled {
            return Some(TaskUpdate::default());
        }
        let id = rules.preamble(row.logits, result.preamble.len())?;
        result.preamble.push(id);
        self.tokens.push(id);
        Some(TaskUpdate { next_token: Some(id), stop_reason: row.fills_context().then_some(StopReason::Context) })
    }

    fn decode_text(&mut self, row: &LogitsRow) -> TaskUpdate {
        let result = &mut self.result;
        row.logits.clone_into(&mut self.masked);
        self.config.process(&self.tokens, result.ids.is_empty(), &mut self.masked);
        if let Some(rules) = &self.rules {
            rules.mask(&result.ids, &mut self.masked);
        }
        if let Some(qwen) = &self.guards_against_early_end {
            qwen.suppress_premature_end(&result.ids, &mut self.masked);
        }
        let largest = logits::largest(&self.masked);
        // A config may suppress every token that the timestamp rules leave.
        let is_any_allowed = largest > f32::MIN;
        let sampled =
            if is_any_allowed { self.sampler.sample(&self.masked, largest, row.position, None) } else { None };
        let id = sampled.unwrap_or(self.stop_ids[0]);

        result.log_probabilities.push(log_probability(&self.masked, largest, id));
        result.ids.push(id);
        self.tokens.push(id);
        let stop_reason = row.stop_reason(self.stop_ids.contains(&id), result.ids.len(), self.max_tokens);
        TaskUpdate { next_token: Some(id), stop_reason }
    }
}

impl Task for AsrTask {
    /// The whole attempt, and why it ended.
    type Event = (AsrResult, StopReason);

    fn output_rows(&self, _: usize) -> usize {
        self.prefilled + 1
    }

    fn on_logits(&mut self, row: &LogitsRow, _: &Outbox<Self::Event>) -> Result<TaskUpdate> {
        let (logits, queries) = row.logits.split_at(self.vocabulary.min(row.logits.len()));
        if self.keeps_queries && self.rules.as_ref().is_some_and(|rules| row.index > rules.preamble_len()) {
            self.result.queries.extend_from_slice(queries);
        }
        let row = &LogitsRow { logits, ..*row };
        Ok(self.decode_preamble(row).unwrap_or_else(|| self.decode_text(row)))
    }

    fn finish(&mut self, reason: StopReason, _: Timings) -> Self::Event {
        (mem::take(&mut self.result), reason)
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}
