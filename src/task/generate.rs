//! The task that generates a reply: it samples each token, detokenizes it, and decides when to stop.

use std::{
    mem,
    time::{Duration, Instant},
};

use tokenmill_core::{Result, error};
use tokenmill_cpu::logits::{keep_largest, log_total};
use tokenmill_engine::{LogitMask, LogitsRow, Outbox, Sampler, StopReason, Task, TaskUpdate, Timings};
use tokenmill_text::{Detokenizer, GrammarMatcher, Logprobs};

use super::logits_hook::HookState;
use crate::reply::ReplyEvent;

/// A limit on the tokens of reasoning.
#[derive(Clone, Copy)]
pub(super) struct ReasoningBudget {
    pub max_tokens: usize,
    /// The token that is forced at the limit, to end the reasoning.
    pub end_id: u32,
}

pub(super) struct GenerateTask {
    pub sampler: Sampler,
    pub hook: Option<HookState>,
    pub detokenizer: Detokenizer,
    /// For constrained decoding, if there is a JSON schema or there are tools.
    pub grammar: Option<GrammarMatcher>,
    pub stop_ids: Vec<u32>,
    /// Those of the stop tokens whose text stays in the reply.
    pub shown_stop_ids: Vec<u32>,
    pub max_tokens: usize,
    pub time_limit: Option<Duration>,
    /// When the first token was sampled, if there is a time limit.
    pub started: Option<Instant>,
    pub reasoning_budget: Option<ReasoningBudget>,
    /// How many of the likeliest tokens to report at each position, if logprobs are wanted.
    pub top_logprobs: Option<usize>,
    /// Whether tokens outside the answer, such as a stop token, have logprobs too.
    pub scores_every_token: bool,
    pub prompt_scoring: PromptScoring,
}

/// The logprobs of the prompt, while they are gathered. The default scores no token.
#[derive(Default)]
pub(super) struct PromptScoring {
    /// The prompt's tokens after its first.
    pub targets: Vec<u32>,
    /// How many of the likeliest tokens to report at each position.
    pub top_logprobs: usize,
    pub found: Vec<Logprobs>,
}

struct GrammarMask<'a>(&'a GrammarMatcher);

impl LogitMask for GrammarMask<'_> {
    fn apply(&self, logits: &mut [f32]) {
        self.0.mask(logits);
    }
}

impl GenerateTask {
    fn next_token(&mut self, row: &LogitsRow) -> Result<u32> {
        if let Some(id) = self.forced_end_of_reasoning() {
            return Ok(id);
        }
        let mask = self.grammar.as_ref().map(GrammarMask);
        let mask = mask.as_ref().map(|mask| mask as &dyn LogitMask);
        let (logits, largest) =
            self.hook.as_mut().map_or(Ok((row.logits, row.largest)), |hook| hook.apply(row.logits))?;
        self.sampler.sample(logits, largest, row.position, mask).ok_or_else(|| {
            error!(
                InvalidInput,
                "this model has no token for what the schema needs next; change the schema, grammar or allowed tokens"
            )
        })
    }

    /// The token that ends the reasoning, if that has used up its budget and the grammar allows it to end.
    fn forced_end_of_reasoning(&self) -> Option<u32> {
        let ReasoningBudget { max_tokens, end_id } = self.reasoning_budget?;
        let is_spent = self.detokenizer.is_thinking() && self.detokenizer.thinking_tokens() >= max_tokens;
        (is_spent && self.grammar.as_ref().is_none_or(|grammar| grammar.allows(end_id))).then_some(end_id)
    }

    fn is_out_of_time(&mut self) -> bool {
        self.time_limit.is_some_and(|limit| self.started.get_or_insert_with(Instant::now).elapsed() >= limit)
    }

    /// The logprobs of token `id` and of the `count` likeliest. They are the model's own, from before any bias,
    /// penalty, mask or temperature.
    fn logprobs(&self, row: &LogitsRow, id: u32, count: usize) -> Logprobs {
        let total = log_total(row.logits, row.largest);
        let logprob = |id: u32| row.logits[id as usize] - row.largest - total;
        let mut top = Vec::new();
        if count > 0 {
            keep_largest(row.logits, count, &mut top);
        }
        self.detokenizer.logprobs(id, top.into_iter().map(|(_, id)| id), logprob)
    }
}

impl Task for GenerateTask {
    type Event = ReplyEvent;

    fn output_rows(&self, _prompt_len: usize) -> usize {
        self.prompt_scoring.targets.len() + 1
    }

    fn on_logits(&mut self, row: &LogitsRow, outbox: &Outbox<ReplyEvent>) -> Result<TaskUpdate> {
        if let Some(&target) = self.prompt_scoring.targets.get(row.index) {
            let logprobs = self.logprobs(row, target, self.prompt_scoring.top_logprobs);
            self.prompt_scoring.found.push(logprobs);
            return Ok(TaskUpdate::default());
        }
        if !self.prompt_scoring.found.is_empty() {
            outbox.send(ReplyEvent::PromptLogprobs(mem::take(&mut self.prompt_scoring.found)));
        }
        if self.max_tokens == 0 {
            return Ok(TaskUpdate { next_token: None, stop_reason: Some(StopReason::Length) });
        }

        let id = self.next_token(row)?;
        if let Some(hook) = &mut self.hook {
            hook.tokens.push(id);
        }
        let is_stop_token = self.stop_ids.contains(&id) || self.detokenizer.stops_at(id);
        let is_complete = match &mut self.grammar {
            Some(grammar) if !is_stop_token => grammar.accept(id)?,
            _ => is_stop_token,
        };
        let generated = row.index + 1 - self.prompt_scoring.targets.len();
        let mut stop_reason = row.stop_reason(is_complete, generated, self.max_tokens);
        if self.is_out_of_time() && self.detokenizer.has_line_break(id) {
            stop_reason.get_or_insert(StopReason::Length);
        }

        let is_shown = !is_stop_token || self.shown_stop_ids.contains(&id);
        let mut token = self.detokenizer.push(id, is_shown, stop_reason.is_some());
        let is_in_answer = is_shown && !self.detokenizer.is_thinking();
        if let Some(count) = self.top_logprobs.filter(|_| is_in_answer || self.scores_every_token) {
            token.logprobs = Some(self.logprobs(row, id, count));
        }
        if self.detokenizer.has_stopped() {
            stop_reason = Some(StopReason::Stop);
        }

        if self.scores_every_token {
            outbox.send(ReplyEvent::Token(token));
        } else {
            // The detokenizer may hold tokens back, but it releases all of them once the reply has ended.
            self.detokenizer.hold(token);
            while let Some(token) = self.detokenizer.release() {
                outbox.send(ReplyEvent::Token(token));
            }
        }
        Ok(TaskUpdate { next_token: Some(id), stop_reason })
    }

    fn finish(&mut self, stop_reason: StopReason, mut timings: Timings) -> ReplyEvent {
        timings.thinking_tokens = self.detokenizer.thinking_tokens();
        ReplyEvent::Done { stop_reason, stop_string: self.detokenizer.stop_string().map(str::to_owned), timings }
    }

    fn speculation_limit(&self) -> usize {
        self.max_tokens
    }

    fn sampler(&self) -> Option<&Sampler> {
        Some(&self.sampler)
    }

    fn constrain_draft(&mut self, draft: &[u32], candidates: &mut Vec<u32>) -> Vec<u32> {
        self.grammar.as_mut().map(|grammar| grammar.constrain_draft(draft, candidates)).unwrap_or_default()
    }
}
