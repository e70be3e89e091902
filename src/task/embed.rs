//! Embeddings: adds an encoder's special tokens to a text, and pools its hidden states.

use std::future::poll_fn;

use tokenmill_core::{Field, Result, ensure, error};
use tokenmill_engine::{Handle, LogitsRow, Outbox, Request, StopReason, Task, TaskUpdate, Timings};
use tokenmill_models::{Pool, Pooling};

use crate::Model;

/// The most texts of one call that are submitted at once. That fills its steps, and leaves room for other callers.
const MAX_IN_FLIGHT: usize = 64;

impl Model {
    /// One vector for each text, pooled and normalized as the model says. It must be an embedding model, and a text
    /// that does not fit its context is refused.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let ids = texts.iter().enumerate().map(|(index, text)| {
            let ids = self.embedding_ids(text.as_ref(), false);
            ids.map_err(|cause| cause.prepend(&format!("text {index}: ")))
        });
        let mut vectors = Vec::new();
        for texts in ids.collect::<Result<Vec<_>>>()?.chunks(MAX_IN_FLIGHT) {
            let handles = texts.iter().map(|ids| submit(self, ids.clone())).collect::<Result<Vec<_>>>()?;
            for handle in handles {
                vectors.push(handle.recv()??);
            }
        }
        Ok(vectors)
    }

    /// The ids that an embedding model is given for a text: its tokens between the model's special tokens, such as
    /// `[CLS]` and `[SEP]`. What does not fit the context is refused, or with `truncate` is cut from the end.
    pub fn embedding_ids(&self, text: &str, truncate: bool) -> Result<Vec<u32>> {
        let Pooling { prefix, lowercase, .. } = pooling(self)?;
        let context = self.info().context;
        let text = format!("{prefix}{text}");
        let text = if *lowercase { text.to_lowercase() } else { text };
        let mut ids = self.text().encode_to_embed(&text, if truncate { context } else { usize::MAX })?;
        let [start, end] = self.text().embedding_affixes();
        if truncate {
            ids.truncate(context.saturating_sub(start.len() + end.len()));
        }
        let ids = [start, ids, end].concat();
        self.check_embedding_ids(&ids).map(|()| ids)
    }

    /// Checks that ids from elsewhere can be embedded: they fit, and have the model's special tokens around them.
    pub fn check_embedding_ids(&self, ids: &[u32]) -> Result<()> {
        let len = ids.len();
        let context = self.info().context;
        ensure!(len > 0, InvalidInput, "the text has no tokens");
        if len > context {
            let error = error!(ContextOverflow, "the text has {len} tokens, and this model takes {context}; split it");
            return Err(error.about(Field::PromptLength { tokens: len, context }));
        }
        self.info().check_ids(ids, true)?;
        // Nothing else tells the model's own ids from those of another tokenizer.
        let [start, end] = self.text().embedding_affixes();
        ensure!(
            ids.starts_with(&start) && ids.ends_with(&end),
            InvalidInput,
            "these are not this model's token ids, which start with {start:?} and end with {end:?}; send the text"
        );
        Ok(())
    }

    /// Starts to embed one text, given as its [ids](Model::embedding_ids), for async code under any runtime.
    ///
    /// The work begins at once, and is batched with other texts. Dropping the future cancels it.
    pub fn start_embedding(&self, ids: Vec<u32>) -> Result<impl Future<Output = Result<Vec<f32>>> + Send + use<>> {
        self.check_embedding_ids(&ids)?;
        let handle = submit(self, ids)?;
        Ok(poll_fn(move |context| handle.poll(context.waker()).map(|event| event?)))
    }
}

fn submit(model: &Model, tokens: Vec<u32>) -> Result<Handle<Result<Vec<f32>>>> {
    let &Pooling { pool, normalize, .. } = pooling(model)?;
    Ok(model.engine.submit(Request::uncached(tokens), EmbedTask { pool, normalize, embedding: None }))
}

/// Pools the hidden states of a text. They all come from one step, since an encoder is bidirectional and a decoder is
/// pooled by its last token.
struct EmbedTask {
    pool: Pool,
    normalize: bool,
    embedding: Option<Vec<f32>>,
}

impl Task for EmbedTask {
    type Event = Result<Vec<f32>>;

    fn output_rows(&self, prompt_len: usize) -> usize {
        if self.pool == Pool::Last { 1 } else { prompt_len }
    }

    fn on_logits(&mut self, row: &LogitsRow, _: &Outbox<Self::Event>) -> Result<TaskUpdate> {
        // At the last row, the engine has checked that all are finite.
        if row.index + 1 < row.step_rows.len() {
            return Ok(TaskUpdate::default());
        }
        self.embedding = Some(pool(row.step_rows, self.pool, self.normalize));
        Ok(TaskUpdate { next_token: None, stop_reason: Some(StopReason::Length) })
    }

    fn finish(&mut self, _: StopReason, _: Timings) -> Self::Event {
        self.embedding
            .take()
            .ok_or_else(|| error!(Runtime, "the engine gave no embedding; load the model again").public())
    }
}

fn pooling(model: &Model) -> Result<&Pooling> {
    model.pooling.as_deref().ok_or_else(|| {
        error!(
            InvalidInput,
            "this model writes text and gives no embeddings; use one such as sentence-transformers/all-MiniLM-L6-v2"
        )
    })
}

/// Combines the hidden states of a text's tokens, of which there is at least one.
fn pool(states: &[&[f32]], pool: Pool, normalize: bool) -> Vec<f32> {
    let count = states.len() as f64;
    let combine = |dimension: usize| {
        let values = states.iter().map(|state| f64::from(state[dimension]));
        match pool {
            Pool::First => states[0][dimension].into(),
            Pool::Last => states[states.len() - 1][dimension].into(),
            Pool::Mean => values.sum::<f64>() / count,
            Pool::RootMean => values.sum::<f64>() / count.sqrt(),
            Pool::Max => values.fold(f64::MIN, f64::max),
        }
    };
    let pooled: Vec<f64> = (0..states[0].len()).map(combine).collect();
    let length = if normalize { pooled.iter().map(|x| x * x).sum::<f64>().sqrt().max(1e-12) } else { 1.0 };
    pooled.iter().map(|x| (x / length) as f32).collect()
}
