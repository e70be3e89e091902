//! A sequence that its caller drives step by step: it feeds tokens or embeddings, reads logits, and picks the next token.
//!
//! A session is a request that pauses between steps. Whatever changes its past ends that request. The next one then takes
//! what it can from the prefix cache, so every back end rewinds and forks as it does for any two prompts.

use std::{
    fmt,
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    task::{Context, Poll, Waker, ready},
    time::Instant,
};

use sha2::{Digest, Sha256};
use tokenmill_core::{Field, Result, Runner, ensure, error};
use tokenmill_engine::{
    CacheScope, Encoding, Handle, LogitsRow, MediaHash, MediaItem, MediaRole, MediaSource, Outbox, Request, StopReason,
    Task, TaskUpdate, Timings,
};

use crate::{Model, load::Description};

/// How a model takes embeddings in place of tokens.
#[derive(Clone, Copy)]
pub(crate) struct EmbedInput {
    /// The values in a row as the runner takes it. Any past the hidden size are zero.
    width: usize,
    /// The factor on the caller's values.
    scale: f32,
    /// The id that the model is given at such a position.
    placeholder: u32,
}

impl EmbedInput {
    pub fn of(model: &Description) -> Option<Self> {
        match model {
            Description::Plan(model) => Some(Self {
                width: model.images.map_or(model.sizes.width, |images| images.embed_width()),
                scale: model.input_embed_scale,
                placeholder: model.images.map_or(0, |images| images.pad_token),
            }),
            Description::Bundle(summary) => {
                summary.takes_embeds.then_some(Self { width: summary.sizes.width, scale: 1.0, placeholder: 0 })
            }
        }
    }
}

/// One sequence whose tokens the caller picks, like a `llama_context` in llama.cpp.
///
/// Sessions share the model's batch and its KV cache with all other requests. A feed starts the work and returns at once,
/// so several sessions that are fed before any is read go through the model together. A session that is idle while others
/// need its memory is computed again, which changes no logit.
///
/// ```no_run
/// # let model = tokenmill::Model::load(tokenmill::DEFAULT_MODEL)?;
/// let mut session = model.session()?;
/// session.feed(&model.tokenizer().encode("The capital of France is")?)?;
/// let logits = session.logits()?;
/// let likeliest = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
/// # Ok::<(), tokenmill::Error>(())
/// ```
pub struct Session {
    model: Model,
    tokens: Vec<u32>,
    /// The embeddings that stand for some of the tokens, in order.
    embeds: Vec<FedEmbeds>,
    /// The request that has been given all the tokens, if there is one.
    request: Option<OpenRequest>,
    /// The logits after the last token, once they have arrived.
    logits: Option<Vec<f32>>,
}

struct OpenRequest {
    handle: Handle<Option<StepLogits>>,
    input: Sender<Vec<u32>>,
}

/// The logits after the first `len` tokens.
struct StepLogits {
    len: usize,
    logits: Vec<f32>,
}

/// The rows of one call of [`Session::feed_embeddings`].
#[derive(Clone)]
struct FedEmbeds {
    start: usize,
    len: usize,
    rows: Rows,
    hash: MediaHash,
}

impl FedEmbeds {
    fn new(start: usize, len: usize, rows: Arc<[f32]>) -> Self {
        let hash = Sha256::new_with_prefix("embeddings").chain_update(bytemuck::cast_slice(&rows)).finalize().into();
        Self { start, len, rows: Rows(rows), hash }
    }

    fn item(&self) -> MediaItem {
        MediaItem {
            hash: self.hash,
            placeholders: self.start..self.start + self.len,
            mrope_columns: None,
            role: MediaRole::Causal,
            source: Arc::new(self.rows.clone()),
        }
    }
}

/// Input embeddings that need no encoder.
#[derive(Clone)]
struct Rows(Arc<[f32]>);

impl MediaSource for Rows {
    fn start_encoding(self: Arc<Self>) -> Result<Box<dyn Encoding>> {
        Ok(Box::new(Self::clone(&self)))
    }
}

impl Encoding for Rows {
    fn advance(&mut self, _: &mut dyn Runner, _: Instant) -> Result<Option<Arc<[f32]>>> {
        Ok(Some(self.0.clone()))
    }
}

impl Model {
    /// Starts an empty [`Session`]. The model must be one that gives logits for tokens alone, which rules out embedding
    /// models, Whisper, and a Core ML bundle that picks each token itself.
    pub fn session(&self) -> Result<Session> {
        let is_decoder = self.pooling.is_none() && self.info().family != "whisper";
        ensure!(
            is_decoder,
            InvalidInput,
            "this model has no logits for tokens alone; use a language model for a session"
        );
        self.require_logits("a session")?;
        Ok(Session { model: self.clone(), tokens: Vec::new(), embeds: Vec::new(), request: None, logits: None })
    }
}

impl Session {
    /// Appends token ids, exactly as given. If it fails, the session is unchanged.
    pub fn feed(&mut self, ids: &[u32]) -> Result<()> {
        self.model.info().check_ids(ids, true)?;
        self.check_room(ids.len())?;
        if ids.is_empty() {
            return Ok(());
        }
        // Logits that were never read would pile up, and pause the request. A failure is met again by a new one.
        if self.request.is_some() {
            let _ = self.poll_logits(&mut Context::from_waker(Waker::noop()));
        }
        self.tokens.extend_from_slice(ids);
        self.logits = None;
        match &self.request {
            Some(OpenRequest { handle, input }) => {
                let _ = input.send(ids.to_vec());
                handle.wake();
            }
            None => self.request = Some(self.submit()),
        }
        Ok(())
    }

    /// Appends embeddings in place of tokens, as Transformers' `inputs_embeds`. `rows` has [`width`](crate::ModelInfo::width)
    /// values for each position. If it fails, the session is unchanged.
    pub fn feed_embeddings(&mut self, rows: &[f32]) -> Result<()> {
        let Some(EmbedInput { width, scale, placeholder }) = self.model.embed_input else {
            return Err(error!(
                InvalidInput,
                "this bundle looks up its embeddings inside its model; feed it token ids"
            ));
        };
        let hidden_size = self.model.info().width;
        ensure!(
            rows.len().is_multiple_of(hidden_size),
            InvalidInput,
            "{} values are not whole embeddings; give {hidden_size} for each position",
            rows.len()
        );
        ensure!(
            rows.iter().all(|value| value.is_finite()),
            InvalidInput,
            "an embedding has a NaN or an infinite value"
        );
        let len = rows.len() / hidden_size;
        self.check_room(len)?;
        if len == 0 {
            return Ok(());
        }
        let mut padded = vec![0.0; len * width];
        for (row, padded) in rows.chunks(hidden_size).zip(padded.chunks_mut(width)) {
            for (value, padded) in row.iter().zip(padded) {
                *padded = value * scale;
            }
        }
        self.embeds.push(FedEmbeds::new(self.tokens.len(), len, padded.into()));
        self.tokens.resize(self.tokens.len() + len, placeholder);
        self.logits = None;
        // The old request must end first, to leave what it has computed in the cache.
        self.request = None;
        self.request = Some(self.submit());
        Ok(())
    }

    /// Waits for the logit of every token that could come next.
    pub fn logits(&mut self) -> Result<&[f32]> {
        while self.logits.is_none() {
            let event = self.open_request()?.handle.recv();
            self.on_event(event)?;
        }
        Ok(self.logits.as_deref().unwrap_or_default())
    }

    /// As [`Session::logits`], for async code under any runtime: it never blocks, and wakes the task when they are ready.
    pub fn poll_logits(&mut self, context: &mut Context<'_>) -> Poll<Result<&[f32]>> {
        while self.logits.is_none() {
            let event = ready!(self.open_request()?.handle.poll(context.waker()));
            self.on_event(event)?;
        }
        Poll::Ready(Ok(self.logits.as_deref().unwrap_or_default()))
    }

    /// The number of positions that have been fed, which is the position of the next.
    pub fn position(&self) -> usize {
        self.tokens.len()
    }

    /// Forgets all but the first `position` positions.
    ///
    /// That is free with a paged KV cache. A recurrent model, or one with sliding windows, goes back to the nearest
    /// checkpoint of its state, and computes the rest again.
    pub fn rewind(&mut self, position: usize) -> Result<()> {
        let len = self.tokens.len();
        ensure!(position <= len, InvalidInput, "the session has {len} positions, so it cannot rewind to {position}");
        if position < len {
            self.truncate(position);
        }
        Ok(())
    }

    /// Forgets everything that was fed.
    pub fn reset(&mut self) {
        self.truncate(0);
    }

    /// A second session that goes on from the same point. The two share the KV cache of what has been fed so far.
    pub fn fork(&mut self) -> Self {
        // Only a request that has ended leaves its last page and its recurrent state in the cache.
        self.request = None;
        let Self { model, tokens, embeds, logits, .. } = self;
        Self {
            model: model.clone(),
            tokens: tokens.clone(),
            embeds: embeds.clone(),
            request: None,
            logits: logits.clone(),
        }
    }

    fn truncate(&mut self, len: usize) {
        self.request = None;
        self.logits = None;
        self.tokens.truncate(len);
        self.embeds.retain(|embeds| embeds.start < len);
        if let Some(last) = self.embeds.last_mut().filter(|last| last.start + last.len > len) {
            let kept = len - last.start;
            *last = FedEmbeds::new(last.start, kept, last.rows.0[..last.rows.0.len() / last.len * kept].into());
        }
    }

    fn check_room(&self, more: usize) -> Result<()> {
        let (tokens, context) = (self.tokens.len() + more, self.model.info().context);
        if tokens > context {
            let error =
                error!(ContextOverflow, "that makes {tokens} tokens, and the context holds {context}; rewind first");
            return Err(error.about(Field::PromptLength { tokens, context }));
        }
        Ok(())
    }

    fn open_request(&mut self) -> Result<&OpenRequest> {
        ensure!(!self.tokens.is_empty(), InvalidInput, "the session is empty, so it has no logits; feed it first");
        let request = self.request.take().unwrap_or_else(|| self.submit());
        Ok(self.request.insert(request))
    }

    fn submit(&self) -> OpenRequest {
        let request = Request {
            media: self.embeds.iter().map(FedEmbeds::item).collect(),
            cacheable: true,
            scope: CacheScope::new(None, if self.model.private_prompts { &self.tokens } else { &[] }),
            // A rewind to this point must compute the last token again, for its logits.
            checkpoints: vec![self.tokens.len() - 1],
            ..Request::uncached(self.tokens.clone())
        };
        let (input, inputs) = mpsc::channel();
        OpenRequest { handle: self.model.submit(request, SessionTask { inputs }), input }
    }

    fn on_event(&mut self, event: Result<Option<StepLogits>>) -> Result<()> {
        match event {
            Ok(Some(StepLogits { len, logits })) => self.logits = Some(logits).filter(|_| len == self.tokens.len()),
            Ok(None) => self.request = None,
            Err(error) => {
                self.request = None;
                return Err(error);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Session").field("position", &self.position()).finish_non_exhaustive()
    }
}

/// Passes the logits of each step to the session, and the session's tokens to the engine.
struct SessionTask {
    inputs: Receiver<Vec<u32>>,
}

impl Task for SessionTask {
    type Event = Option<StepLogits>;

    fn on_logits(&mut self, row: &LogitsRow, outbox: &Outbox<Self::Event>) -> Result<TaskUpdate> {
        outbox.send(Some(StepLogits { len: row.position, logits: row.logits.to_vec() }));
        Ok(TaskUpdate::default())
    }

    fn take_input(&mut self) -> Vec<u32> {
        self.inputs.try_iter().flatten().collect()
    }

    fn finish(&mut self, _: StopReason, _: Timings) -> Self::Event {
        None
    }
}
