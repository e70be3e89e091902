//! A loaded model: turns prompts into requests for its engine.

use std::{fmt, panic::resume_unwind, path::Path, sync::Arc, thread};

use tokenmill_core::{Chain, Limits, OpTime, PAGE_SIZE, Result, ensure, error};

use crate::{
    Chat, Conversation, LoadOptions, ModelInfo, Prompt, Settings, Stream, Tokenizer,
    engine::{Engine, Event, Generation, Request, Sampler, Task},
    info::Found,
    text::{Detokenizer, Opening},
};

/// The most tokens in a step. More would speed up long prompts very little, and make other requests wait longer.
const STEP_ROWS: usize = 256;

/// Scoring wants logits for many rows of a step, and each is the size of the vocabulary.
const SCORED_ROWS: usize = 32;

/// Finished requests may always leave this much in the prefix cache.
const IDLE_CACHE_BYTES: usize = 64 << 20;

/// A model that is ready to run. Clones are cheap, and share the weights, the cache and one batch.
#[derive(Clone)]
pub struct Model {
    engine: Arc<Engine>,
    tokenizer: Tokenizer,
    info: Arc<ModelInfo>,
}

impl Model {
    /// Loads a GGUF file, a Hugging Face folder, or a hub name of the form `owner/name[:QUANT]`.
    ///
    /// A hub name is downloaded if it is not in the cache. The files must not be changed while the model is in use.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, &LoadOptions::default())
    }

    /// As [`Model::load`], with options.
    pub fn load_with(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let found = Found::open(model.as_ref(), options)?;
        let (plan, parallel) = (&found.architecture.plan, options.parallel());
        // The extra page takes the copy of a cached page that a prompt shares only in part.
        let pages = (found.context.div_ceil(PAGE_SIZE) + 1) * if options.context.is_some() { parallel } else { 1 };
        let limits = Limits {
            rows: STEP_ROWS,
            wanted_rows: SCORED_ROWS.max(parallel),
            sequences: parallel,
            context: found.context,
            pages,
            vocabulary: found.architecture.vocabulary,
        };
        let (tokenizer, runner) = thread::scope(|scope| {
            let read = || Tokenizer::from_source(&found.source, options);
            let reading = thread::Builder::new().spawn_scoped(scope, read);
            let runner = Chain::on(&found.device, plan, limits);
            (
                reading.map_or_else(|_| read(), |thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))),
                runner,
            )
        });
        let tokenizer = tokenizer?;
        let info = Arc::new(found.describe(&tokenizer)?);
        // A context that the user chose sizes the cache. The model's own can be far more than they would want filled.
        let idle_pages =
            options.context.map_or(IDLE_CACHE_BYTES / (PAGE_SIZE * plan.cache_bytes_per_token()), |_| pages);
        Ok(Self { engine: Arc::new(Engine::start(Box::new(runner?), idle_pages)?), tokenizer, info })
    }

    /// Describes the model.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Starts a reply. Read the stream token by token, or call [`Stream::finish`] for all of it.
    pub fn generate(&self, prompt: impl Into<Prompt>, settings: &Settings) -> Result<Stream> {
        let sampling = settings.sampling(self.tokenizer.sampling_defaults())?;
        let (tokens, opening) = self.prepare(&prompt.into(), 1)?;
        let model_stops = self.info.stop_tokens.iter().map(|&(id, _)| id).filter(|_| !settings.ignore_eos);
        // Control tokens have no text, so a stop string that spells one can only mean the token.
        let spelled_stops = settings.stop.iter().filter_map(|stop| self.tokenizer.control_id(stop));
        let generation = Generation {
            sampler: Sampler::new(sampling, &tokens),
            detokenizer: Detokenizer::new(self.tokenizer.clone(), settings.stop.clone(), opening),
            stop_ids: model_stops.chain(spelled_stops).collect(),
            max_tokens: settings.max_tokens.unwrap_or(usize::MAX),
        };
        let request =
            Request { tokens: tokens.clone(), task: Task::Generate(Box::new(generation)), keep: !settings.forget };
        Ok(Stream::new(self.engine.submit(request), tokens))
    }

    /// Starts a conversation that opens with these messages, such as a system prompt, or with none.
    pub fn conversation(&self, opening: Chat) -> Conversation {
        Conversation::new(self.clone(), opening)
    }

    /// The logit of every token that could follow the prompt.
    pub fn logits(&self, prompt: impl Into<Prompt>) -> Result<Vec<f32>> {
        self.numbers(self.prepare(&prompt.into(), 0)?.0, Task::Logits)
    }

    /// The natural logarithm of the probability of each of `ids[first..]`, given all that precedes it.
    pub fn log_probabilities(&self, ids: &[u32], first: usize) -> Result<Vec<f32>> {
        let (mut tokens, _) = self.prepare(&Prompt::Ids(ids.to_vec()), 0)?;
        ensure!(
            (1..ids.len()).contains(&first),
            InvalidInput,
            "the first scored token must be from 1 to the last, not {first}"
        );
        tokens.pop();
        self.numbers(tokens, Task::Score(ids[first..].to_vec()))
    }

    /// The time spent in each kind of op since the model was loaded.
    pub fn profile(&self) -> Vec<OpTime> {
        self.engine.profile()
    }

    fn numbers(&self, tokens: Vec<u32>, task: Task) -> Result<Vec<f32>> {
        let (handle, mut numbers) = (self.engine.submit(Request { tokens, task, keep: false }), Vec::new());
        while let Event::Numbers(more) = handle.next()? {
            numbers.extend(more);
        }
        Ok(numbers)
    }

    /// Tokenizes a prompt, and checks that the context holds it and `room` more tokens.
    fn prepare(&self, prompt: &Prompt, room: usize) -> Result<(Vec<u32>, Opening)> {
        let (tokens, opening) = self.tokenizer.prepare(prompt)?;
        let (len, ModelInfo { context, trained_context, vocabulary, .. }) = (tokens.len(), &*self.info);
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= *vocabulary) {
            return Err(match prompt {
                Prompt::Ids(_) => {
                    error!(InvalidInput, "token id {id} is out of range; this model's ids are below {vocabulary}")
                }
                _ => error!(
                    Model,
                    "the tokenizer gave id {id}, but the weights have {vocabulary} tokens; use the model's own"
                ),
            });
        }
        ensure!(
            len + room <= *context,
            ContextOverflow,
            "the prompt has {len} tokens, and the context holds {context}{}; shorten the prompt{}",
            if len == *context { ", which leaves no room for a reply" } else { "" },
            if len + room <= *trained_context { " or raise the context" } else { "" }
        );
        Ok((tokens, opening))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Model").field("path", &self.info.path).finish_non_exhaustive()
    }
}
