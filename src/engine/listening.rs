//! One attempt at writing down one clip of audio.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use tokenmill_cpu::logits::{self, log_probability};

use super::Sampler;
use crate::{StopReason, speech::Rules};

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
    /// The sum of their log-probabilities, among the tokens that were allowed.
    pub log_probability: f32,
    /// The probability that there is no speech, if the model tells.
    pub silence: f32,
}

pub(crate) struct Listening {
    pub clip: Arc<Clip>,
    pub sampler: Sampler,
    pub rules: Option<Rules>,
    pub stop_ids: Vec<u32>,
    pub max_tokens: usize,
    pub heard: Heard,
    pub masked: Vec<f32>,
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
        let (heard, is_full) = (&mut self.heard, (position + 1 >= context).then_some(StopReason::Context));
        let (mut logits, mut largest) = (logits, largest);
        if let Some(rules) = &self.rules {
            if heard.preamble.is_empty() && heard.ids.is_empty() {
                heard.silence = rules.silence(logits, largest);
            }
            if let Some(id) = rules.preamble(logits, heard.preamble.len()) {
                heard.preamble.push(id);
                return (id, is_full);
            }
            logits.clone_into(&mut self.masked);
            rules.mask(&heard.ids, &mut self.masked);
            (logits, largest) = (&self.masked, logits::largest(&self.masked));
        }
        let id = self.sampler.sample(logits, largest, position, None).unwrap_or(self.stop_ids[0]);
        heard.log_probability += log_probability(logits, largest, id);
        heard.ids.push(id);
        let reasons =
            [(self.stop_ids.contains(&id), StopReason::Stop), (heard.ids.len() >= self.max_tokens, StopReason::Length)];
        (id, reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason)).or(is_full))
    }
}
