//! One attempt at writing down one clip of audio.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use tokenmill_cpu::logits::{self, log_probability};

use super::Sampler;
use crate::{
    StopReason,
    speech::{GenerationConfig, Rules},
};

/// Audio for one sequence. It is encoded once, however many attempts follow.
pub(crate) struct Clip {
    pub mel: Vec<f32>,
    /// The tokens for which its rows stand in. Without any, the sequence attends to them.
    pub replaces: Option<Range<usize>>,
    pub rows: OnceLock<Vec<f32>>,
}

/// What an attempt gave.
#[derive(Default)]
pub(crate) struct Heard {
    /// Whisper's tokens for the language and the task.
    pub preamble: Vec<u32>,
    /// The tokens after those, a final stop token included.
    pub ids: Vec<u32>,
    /// The log-probability of each, among the tokens that were allowed.
    pub log_probabilities: Vec<f32>,
    /// The probability of each of Whisper's languages.
    pub languages: Vec<f32>,
    /// The probability that there is no speech, if the model tells.
    pub silence: f32,
}

pub(crate) struct Listening {
    pub clip: Arc<Clip>,
    pub sampler: Sampler,
    pub config: Arc<GenerationConfig>,
    pub rules: Option<Rules>,
    /// The prompt and all that has been generated.
    pub tokens: Vec<u32>,
    pub stop_ids: Vec<u32>,
    pub max_tokens: usize,
    pub heard: Heard,
    pub masked: Vec<f32>,
    /// It cancels all the attempts of one transcript.
    pub is_cancelled: Arc<AtomicBool>,
}

impl Listening {
    /// Picks the token for `position`. The logits are finite, up to `largest`.
    pub(super) fn next(
        &mut self,
        logits: &[f32],
        largest: f32,
        position: usize,
        context: usize,
    ) -> (u32, Option<StopReason>) {
        let heard = &mut self.heard;
        let is_full = (position + 1 >= context).then_some(StopReason::Context);
        if let Some(rules) = &self.rules {
            if heard.preamble.is_empty() && heard.ids.is_empty() {
                heard.silence = rules.silence(logits, largest);
                heard.languages = rules.languages(logits);
                if heard.silence > rules.no_speech_limit {
                    heard.ids.push(self.stop_ids[0]);
                    return (self.stop_ids[0], Some(StopReason::Stop));
                }
            }
            if let Some(id) = rules.preamble(logits, heard.preamble.len()) {
                heard.preamble.push(id);
                self.tokens.push(id);
                return (id, is_full);
            }
        }
        logits.clone_into(&mut self.masked);
        self.config.process(&self.tokens, heard.ids.is_empty(), &mut self.masked);
        if let Some(rules) = &self.rules {
            rules.mask(&heard.ids, &mut self.masked);
        }
        let largest = logits::largest(&self.masked);
        // A config may bar every token that the timestamp rules leave.
        let sampled = (largest > f32::MIN).then(|| self.sampler.sample(&self.masked, largest, position, None));
        let id = sampled.flatten().unwrap_or(self.stop_ids[0]);
        heard.log_probabilities.push(log_probability(&self.masked, largest, id));
        heard.ids.push(id);
        self.tokens.push(id);
        let reasons =
            [(self.stop_ids.contains(&id), StopReason::Stop), (heard.ids.len() >= self.max_tokens, StopReason::Length)];
        (id, reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason)).or(is_full))
    }
}
