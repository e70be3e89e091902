//! Runs a text to embed, or a pair of texts to score, through the engine. Each is one prefill that gives one result.

use std::{collections::VecDeque, panic::resume_unwind, sync::Arc, thread};

use tokenmill_core::{Field, Result, ensure, error};
use tokenmill_engine::{LogitsRow, Outbox, Request, StopReason, Task, TaskUpdate, Timings};
use tokenmill_models::{HeadLayer, Pool, Pooling};

use super::pooling::{apply, pool, sigmoid};
use crate::Model;

/// The most inputs of one call that are in the engine at once. That fills its steps, and leaves room for other callers.
const MAX_IN_FLIGHT: usize = 64;

/// Fewer texts than this are not worth a thread to tokenize them.
const TEXTS_PER_THREAD: usize = 32;

/// A text to embed, or a query with a document, that has been tokenized and checked.
#[derive(Clone)]
pub struct PreparedInput {
    model: Model,
    ids: Vec<u32>,
    /// The position at which token type 1 starts.
    pub(super) second_text: Option<usize>,
    output: Output,
    was_truncated: bool,
}

/// What is made of the model's last rows.
#[derive(Clone)]
pub(super) enum Output {
    /// An embedding, which may be cut to fewer dimensions.
    Embedding(Arc<Pooling>, Option<usize>),
    /// The sigmoid of a classifier's logit.
    Classified(Arc<Pooling>),
    /// The probability that a language model answers with the first of these tokens, and not the second.
    YesOrNo([usize; 2]),
}

impl PreparedInput {
    pub(super) fn new(model: &Model, ids: Vec<u32>, output: Output, was_truncated: bool) -> Result<Self> {
        let (len, context) = (ids.len(), model.info().context);
        ensure!(len > 0, InvalidInput, "the text has no tokens");
        if len > context {
            let what = if matches!(output, Output::Embedding(..)) {
                "the text has"
            } else {
                "the query and the document have"
            };
            let problem = format!("{what} {len} tokens, and this model takes {context}");
            let error = error!(ContextOverflow, "{problem}; split it");
            return Err(error.about(Field::PromptLength { tokens: len, context }));
        }
        model.info().check_ids(&ids, false)?;
        Ok(Self { model: model.clone(), ids, second_text: None, output, was_truncated })
    }

    /// The ids that the model is given, with its special tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Whether some of the text was left out, as its settings allowed.
    pub fn was_truncated(&self) -> bool {
        self.was_truncated
    }

    /// Starts the work, for async code under any runtime. The result is the embedding, or a pair's score alone.
    ///
    /// The work begins at once, and is batched with other inputs. Dropping the future cancels it.
    pub fn start(&self) -> impl Future<Output = Result<Vec<f32>>> + Send + use<> {
        let request = Request { second_text: self.second_text, ..Request::uncached(self.ids.clone()) };
        let result = self.model.submit(request, EncodeTask { output: self.output.clone(), result: None }).into_future();
        async { result.await? }
    }
}

impl std::fmt::Debug for PreparedInput {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("PreparedInput").field("tokens", &self.ids.len()).finish_non_exhaustive()
    }
}

/// Prepares all the texts on up to `threads` threads. An error names the `noun` and its index.
pub(super) fn prepare_all(
    texts: &[&str],
    noun: &str,
    threads: usize,
    prepare: impl Fn(&str) -> Result<PreparedInput> + Sync,
) -> Result<Vec<PreparedInput>> {
    let part_len = texts.len().div_ceil(threads).max(TEXTS_PER_THREAD);
    let prepare_from = |first: usize| {
        let part = (first..).zip(texts.iter().skip(first).take(part_len));
        let prepared =
            part.map(|(index, text)| prepare(text).map_err(|cause| cause.prepend(&format!("{noun} {index}: "))));
        prepared.collect::<Result<Vec<_>>>()
    };
    thread::scope(|scope| {
        let spawn = |first: usize| (first, thread::Builder::new().spawn_scoped(scope, move || prepare_from(first)));
        let others = Vec::from_iter((part_len..texts.len()).step_by(part_len).map(spawn));
        let mut inputs = prepare_from(0)?;
        for (first, thread) in others {
            inputs.extend(match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic))?,
                Err(_) => prepare_from(first)?,
            });
        }
        Ok(inputs)
    })
}

/// Runs all the inputs, and gives each with its result.
pub(super) async fn run_all(inputs: Vec<PreparedInput>) -> Result<Vec<(PreparedInput, Vec<f32>)>> {
    let mut in_flight = VecDeque::from_iter(inputs.iter().take(MAX_IN_FLIGHT).map(PreparedInput::start));
    let mut waiting = inputs.iter().skip(MAX_IN_FLIGHT);
    let mut results = Vec::with_capacity(inputs.len());
    while let Some(result) = in_flight.pop_front() {
        results.push(result.await?);
        in_flight.extend(waiting.next().map(PreparedInput::start));
    }
    Ok(inputs.into_iter().zip(results).collect())
}

/// Its rows all come from one step, since an encoder is bidirectional and a decoder gives only its last.
struct EncodeTask {
    output: Output,
    result: Option<Vec<f32>>,
}

impl Output {
    fn compute(&self, rows: &[&[f32]]) -> Vec<f32> {
        let pooled =
            |pooling: &Pooling| pooling.head.iter().fold(pool(rows, pooling.pool), |x, layer| apply(layer, &x));
        match self {
            Self::Embedding(pooling, None) => pooled(pooling),
            Self::Embedding(pooling, Some(dimensions)) => apply(&HeadLayer::Normalize, &pooled(pooling)[..*dimensions]),
            Self::Classified(pooling) => pooled(pooling).into_iter().map(sigmoid).collect(),
            Self::YesOrNo([yes, no]) => vec![sigmoid(rows[0][*yes] - rows[0][*no])],
        }
    }
}

impl Task for EncodeTask {
    type Event = Result<Vec<f32>>;

    fn output_rows(&self, prompt_len: usize) -> usize {
        match &self.output {
            Output::Embedding(pooling, _) | Output::Classified(pooling) if pooling.pool != Pool::Last => prompt_len,
            _ => 1,
        }
    }

    fn on_logits(&mut self, row: &LogitsRow, _: &Outbox<Self::Event>) -> Result<TaskUpdate> {
        // At the last row, the engine has checked that all are finite.
        if row.index + 1 < row.step_rows.len() {
            return Ok(TaskUpdate::default());
        }
        let result = self.output.compute(row.step_rows);
        if !result.iter().all(|value| value.is_finite()) {
            return Err(
                error!(Model, "the model's head gave NaN; it is probably damaged, so download it again").public()
            );
        }
        self.result = Some(result);
        Ok(TaskUpdate { next_token: None, stop_reason: Some(StopReason::Length) })
    }

    fn finish(&mut self, _: StopReason, _: Timings) -> Self::Event {
        self.result.take().ok_or_else(|| error!(Runtime, "the engine gave no result; load the model again").public())
    }
}
