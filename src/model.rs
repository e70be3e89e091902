//! A loaded model, and what can be asked of it.

use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_models::Pooling;
use tokenmill_text::{GrammarCompiler, PreparedPrompt};

use crate::{
    Chat, Conversation, Device, ErrorKind, LoadOptions, ModelInfo, Prompt, Settings, Stream, Tokenizer,
    choices::CheckedPrompt,
    configured_prompt::ConfiguredPrompt,
    engine::{Engine, Request, Task},
    found::{Found, Network},
    loading::load,
    speech::Speech,
};

/// A model that is ready to run. Clones are cheap, and share the weights, the cache and one batch.
#[derive(Clone)]
pub struct Model {
    pub(crate) engine: Arc<Engine>,
    tokenizer: Tokenizer,
    info: Arc<ModelInfo>,
    /// Only the ids below this are sampled. A bundle's head may be padded past its tokenizer.
    pub(crate) sampled_ids: usize,
    pub(crate) has_private_prompts: bool,
    pub(crate) pooling: Option<Arc<Pooling>>,
    pub(crate) speech: Option<Arc<Speech>>,
    grammars: Arc<OnceLock<Result<GrammarCompiler>>>,
}

impl Model {
    /// Loads a GGUF or APR file, a Hugging Face folder, an ANEMLL bundle, or a hub name of the form `owner/name[:QUANT]`.
    ///
    /// A hub name is downloaded if it is not in the cache. If a file of weights is overwritten while the model is in
    /// use, every request from then on fails. Renaming a new file over it is safe.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, &LoadOptions::default())
    }

    /// As [`Model::load`], with options.
    pub fn load_with(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let found = Found::open(model.as_ref(), options)?;
        let is_gpu_optional = found.offload.is_some() && !options.needs_gpu();
        match Self::start(found, options) {
            Err(cause) if is_gpu_optional && cause.kind() == ErrorKind::Runtime => {
                let mut found = Found::open(model.as_ref(), &LoadOptions { device: Device::Cpu, ..options.clone() })?;
                found.notices.push(format!("this runs on the CPU, since {cause}"));
                Self::start(found, options)
            }
            result => result,
        }
    }

    fn start(found: Found, options: &LoadOptions) -> Result<Self> {
        let (is_bundle, audio) = (matches!(found.network, Network::Bundle(_)), found.network.audio());
        let pooling =
            if let Network::Plan(model) = &found.network { model.pooling.clone().map(Arc::new) } else { None };
        let (info, tokenizer, engine) = load(found, options)?;
        if let Some(setting) = &tokenizer.generation_config().unsupported
            && pooling.is_none()
            && audio.is_none()
        {
            return Err(error!(Model, "{setting}, which is not supported; remove that key").in_file(&info.path));
        }
        let speech = audio.map(|shape| Speech::new(&info, shape, &tokenizer).map(Arc::new)).transpose()?;
        let (info, engine) = (Arc::new(info), Arc::new(engine));
        let sampled_ids =
            if is_bundle && info.gives_logits { tokenizer.used_ids(info.vocabulary) } else { info.vocabulary };
        let has_private_prompts = options.has_private_prompts;
        Ok(Self {
            engine,
            tokenizer,
            info,
            sampled_ids,
            has_private_prompts,
            pooling,
            speech,
            grammars: Arc::default(),
        })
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
        let mut prompt = CheckedPrompt::new(self, prompt.into(), settings)?;
        prompt.compile_grammar()?;
        Ok(prompt.start(0))
    }

    /// For the server: the window of the repeat penalty, if the model gives one.
    #[doc(hidden)]
    pub fn repeat_window(&self) -> Option<usize> {
        self.tokenizer.generation_config().sampling.repeat_window
    }

    /// Starts a conversation that opens with these messages, such as a system prompt, or with none.
    pub fn conversation(&self, opening: Chat) -> Conversation {
        Conversation::new(self.clone(), opening)
    }

    /// The logit of every token that could follow the prompt.
    pub fn logits(&self, prompt: impl Into<Prompt>) -> Result<Vec<f32>> {
        self.logits_of(&ConfiguredPrompt::from(prompt.into()))
    }

    pub(crate) fn logits_of(&self, prompt: &ConfiguredPrompt) -> Result<Vec<f32>> {
        let tokens = self.prepare(prompt, 0)?.tokens;
        self.require_logits("a request for logits")?;
        self.numbers(tokens, Task::Logits)
    }

    /// The natural logarithm of the probability of each of `ids[first..]`, given all that precedes it.
    pub fn log_probabilities(&self, ids: &[u32], first: usize) -> Result<Vec<f32>> {
        let mut tokens = self.prepare(&Prompt::Ids(ids.to_vec()).into(), 0)?.tokens;
        ensure!(
            (1..ids.len()).contains(&first),
            InvalidInput,
            "the first scored token must be from 1 to the last, not {first}"
        );
        self.require_logits("scoring a text")?;
        tokens.pop();
        self.numbers(tokens, Task::Score(ids[first..].to_vec()))
    }

    pub(crate) fn require_logits(&self, what: &str) -> Result<()> {
        let reason = "this bundle picks the likeliest token itself (`argmax_in_model`) and gives no logits";
        ensure!(
            self.info.gives_logits,
            InvalidInput,
            "{reason}, which rules out {what}; drop that, or convert the model without argmax"
        );
        Ok(())
    }

    fn numbers(&self, tokens: Vec<u32>, task: Task) -> Result<Vec<f32>> {
        self.engine.submit(Request { tokens, task, keep: false, bookmarks: Vec::new() }).numbers()
    }

    /// They are built at first use, since that takes longer than loading a small model.
    pub(crate) fn grammars(&self) -> Result<&GrammarCompiler> {
        let is_stop = |id: u32| self.info.stop_tokens.iter().any(|&(stop, _)| stop == id);
        let is_unknown = |id: u32| self.tokenizer.token_bytes(id).is_none();
        let bytes =
            |id: u32| if is_stop(id) || is_unknown(id) { Vec::new() } else { self.tokenizer.reply_bytes(id, true) };
        let build = || GrammarCompiler::new((0..self.info.vocabulary as u32).map(bytes).collect());
        self.grammars.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// Checks that the weights have a row for each id. They are `given` by the caller, or else by the tokenizer.
    pub(crate) fn check_ids(&self, ids: &[u32], given: bool) -> Result<()> {
        let vocabulary = self.info.vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            None => Ok(()),
            Some(id) if given => {
                Err(error!(InvalidInput, "token id {id} is out of range; this model's ids are below {vocabulary}"))
            }
            Some(id) => Err(error!(
                Model,
                "the tokenizer gave id {id}, but the weights have {vocabulary} tokens; use the model's own"
            )),
        }
    }

    /// Tokenizes a prompt, and checks that the context holds it and `room` more tokens.
    pub(crate) fn prepare(&self, prompt: &ConfiguredPrompt, room: usize) -> Result<PreparedPrompt> {
        ensure!(
            self.pooling.is_none(),
            InvalidInput,
            "this is an embedding model, which writes no text; ask it for embeddings"
        );
        ensure!(
            self.speech.is_none(),
            InvalidInput,
            "this is a speech model, which takes audio and no prompts; use `transcribe`"
        );
        let prepared = prompt.prepare(&self.tokenizer, Some(self.info.context))?;
        let (len, ModelInfo { context, trained_context, .. }) = (prepared.tokens.len(), &*self.info);
        self.check_ids(&prepared.tokens, matches!(prompt.prompt(), Prompt::Ids(_)))?;
        ensure!(
            len + room <= *context,
            ContextOverflow,
            "the prompt has {len} tokens, and the context holds {context}{}; shorten the prompt{}",
            if len == *context { ", which leaves no room for a reply" } else { "" },
            if len + room <= *trained_context { " or raise the context" } else { "" }
        );
        Ok(prepared)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Model").field("path", &self.info.path).finish_non_exhaustive()
    }
}
