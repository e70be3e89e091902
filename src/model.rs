//! A loaded model, and the checks that all its requests share. The requests themselves are in `task` and `speech`.

use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

use tokenmill_core::{Error, Field, OpTime, PAGE_SIZE, Result, ensure, error, merge_profiles};
use tokenmill_engine::{Engine, Handle, Request, Task};
use tokenmill_models::Pooling;
use tokenmill_text::{GrammarCompiler, PreparedPrompt, TextProcessor, cannot_see};

use crate::{
    LoadOptions, ModelInfo, ModelStats, Prompt, Settings, Tokenizer,
    info::CurrentInfo,
    load::{LoadedModel, load},
    lora::Adapters,
    session::EmbedInput,
    speech::{Audio, DEFAULT_SPEECH_MODEL, LiveTranscription, SpeechModel, SpeechSettings, Transcription},
    vision::ImageEncoder,
};

/// A model that is ready to run. Clones are cheap, and share the weights, the KV cache and one batch.
#[derive(Clone)]
pub struct Model {
    engine: Arc<Engine>,
    tokenizer: Tokenizer,
    info: Arc<CurrentInfo>,
    /// Only the ids below this are sampled. A bundle's head may be padded past its tokenizer.
    pub(crate) sampled_ids: usize,
    pub(crate) private_prompts: bool,
    pub(crate) pooling: Option<Arc<Pooling>>,
    pub(crate) adapters: Adapters,
    pub(crate) embed_input: Option<EmbedInput>,
    speech: Option<Arc<SpeechModel>>,
    image_encoder: Option<Arc<ImageEncoder>>,
    grammars: Arc<OnceLock<Result<GrammarCompiler>>>,
}

impl Model {
    /// Loads a GGUF or APR file, an Ollama manifest, a Hugging Face folder, an ANEMLL bundle, or a hub name of the form
    /// `owner/name[:QUANT]`.
    ///
    /// It also takes the name of a model that Ollama, LM Studio or llama.cpp has downloaded, such as `qwen3:4b`. A hub
    /// name is downloaded if it is not on this machine. If a file of weights is overwritten while the model is in
    /// use, every request from then on fails. Renaming a new file over it is safe.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, &LoadOptions::default())
    }

    /// As [`Model::load`], with options.
    pub fn load_with(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let LoadedModel { info, tokenizer, engine, sampled_ids, pooling, speech, image_encoder, adapters, embed_input } =
            load(model.as_ref(), options)?;
        if let Some(setting) = &tokenizer.text().generation_config().unsupported
            && pooling.is_none()
            && speech.is_none()
        {
            return Err(error!(Model, "{setting}, which is not supported; remove that key").in_file(&info.path));
        }
        let engine = Arc::new(engine);
        let speech = match speech {
            Some(parts) => {
                Some(Arc::new(SpeechModel::new(engine.clone(), tokenizer.text().clone(), info.clone(), parts)?))
            }
            None => None,
        };
        Ok(Self {
            engine,
            tokenizer,
            info,
            sampled_ids,
            private_prompts: options.private_prompts,
            pooling: pooling.map(Arc::new),
            adapters: Adapters::new(adapters.into(), |_| true),
            embed_input,
            speech,
            image_encoder: image_encoder.map(Arc::new),
            grammars: Arc::default(),
        })
    }

    /// Describes the model. Its device and its context may change, since it is loaded again if its GPU is lost.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The `mmproj` file that has its vision tower, if it has one. A file that is still on the hub is downloaded first.
    pub fn mmproj(&self) -> Option<&Path> {
        self.image_encoder.as_ref()?.mmproj()
    }

    /// Starts to write down what is said (speech recognition). Read the segments as they come, or call
    /// [`Transcription::finish`] for all.
    pub fn transcribe(&self, audio: Audio, settings: &SpeechSettings) -> Result<Transcription> {
        Transcription::new(self.speech_model(settings)?, audio.0, settings)
    }

    /// Starts to write down audio that is still being recorded, such as a pipe from a microphone. It needs a Whisper.
    pub fn transcribe_live(&self, audio: Audio, settings: &SpeechSettings) -> Result<LiveTranscription> {
        LiveTranscription::new(self.speech_model(settings)?, audio.0, settings)
    }

    fn speech_model(&self, settings: &SpeechSettings) -> Result<Arc<SpeechModel>> {
        settings.validate()?;
        let missing = || error!(InvalidInput, "this model takes no audio; use one such as {DEFAULT_SPEECH_MODEL}");
        self.speech.clone().ok_or_else(missing)
    }

    /// The ids that the model is given for a prompt with these settings.
    ///
    /// Unlike [`Tokenizer::encode_prompt_with`], it refuses a prompt that the model cannot take, and does not tokenize
    /// all of one that is far too long for the context.
    pub fn encode_prompt(&self, prompt: &Prompt, settings: &Settings) -> Result<Vec<u32>> {
        Ok(self.prepare_prompt(prompt, settings, 0)?.tokens)
    }

    /// Fails if the model can answer no request now, as after one of its files was overwritten, or while it is
    /// [loaded again](ModelStats::is_reloading).
    pub fn check_health(&self) -> Result<()> {
        self.engine.check_health()
    }

    /// How many requests are running and waiting, and how full the KV cache is.
    pub fn stats(&self) -> ModelStats {
        let activity = self.engine.activity();
        ModelStats {
            running: activity.running,
            waiting: activity.waiting,
            kv_cache_tokens: activity.pages * PAGE_SIZE,
            kv_cache_usage: activity.used_pages as f64 / activity.pages as f64,
            cache_dir_error: activity.disk_failure,
            is_reloading: self.engine.is_reloading(),
        }
    }

    /// The time spent in each kind of op since the model was loaded. A GPU gives that of whole steps, unless
    /// [`LoadOptions::profile`] is set. The names of ops may change between releases.
    pub fn profile(&self) -> Vec<OpTime> {
        let tower = self.image_encoder.iter().flat_map(|encoder| encoder.profile());
        merge_profiles(self.engine.profile().into_iter().chain(tower))
    }

    pub(crate) fn text(&self) -> &TextProcessor {
        self.tokenizer.text()
    }

    /// Queues a request, with the adapters that this value applies.
    pub(crate) fn submit<T: Task>(&self, request: Request, task: T) -> Handle<T::Event> {
        let scope = request.scope.with_adapters(self.adapters.applied, &self.adapters.digest);
        self.engine.submit(Request { scope, ..request }, task)
    }

    /// Refuses `what` for a model that gives no logits.
    pub(crate) fn require_logits(&self, what: &str) -> Result<()> {
        let reason = "this bundle picks the likeliest token itself (`argmax_in_model`) and gives no logits";
        ensure!(
            self.info.gives_logits,
            InvalidInput,
            "{reason}, which rules out {what}; drop that, or convert the model without argmax"
        );
        Ok(())
    }

    /// The grammar compiler is built at first use, since that takes longer than loading a small model.
    pub(crate) fn grammars(&self) -> Result<&GrammarCompiler> {
        let is_stop = |id: u32| self.info.stop_tokens.iter().any(|&(stop, _)| stop == id);
        let is_unknown = |id: u32| self.text().token_bytes(id).is_none();
        let bytes =
            |id: u32| if is_stop(id) || is_unknown(id) { Vec::new() } else { self.text().reply_bytes(id, true) };
        let build = || GrammarCompiler::new((0..self.info.vocabulary as u32).map(bytes).collect());
        self.grammars.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// The request for a prompt and its images, which leaves nothing in the prefix cache.
    pub(crate) fn uncached_request(&self, prompt: &PreparedPrompt, settings: &Settings) -> Result<Request> {
        if prompt.images.is_empty() {
            return Ok(Request::uncached(prompt.tokens.clone()));
        }
        self.image_encoder.as_ref().ok_or_else(cannot_see)?.request(prompt, settings)
    }

    /// Tokenizes a prompt, and checks that the context holds it and `room` more tokens.
    pub(crate) fn prepare_prompt(&self, prompt: &Prompt, settings: &Settings, room: usize) -> Result<PreparedPrompt> {
        ensure!(!self.info.reranks, InvalidInput, "this is a reranker, which writes no text; ask it to rerank");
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
        let prepared = self.text().prepare(prompt, settings.answer_format(), Some(self.info.context))?;
        let len = prepared.tokens.len();
        let ModelInfo { context, trained_context, .. } = self.info();
        self.info.check_ids(&prepared.tokens, matches!(prompt, Prompt::Ids(_)))?;
        if len + room > *context {
            let error = error!(
                ContextOverflow,
                "the prompt has {len} tokens, and the context holds {context}{}; shorten the prompt{}",
                if len == *context { ", which leaves no room for a reply" } else { "" },
                if len + room <= *trained_context { " or raise the context" } else { "" }
            );
            return Err(error.about(Field::PromptLength { tokens: len, context: *context }));
        }
        Ok(prepared)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Model").field("path", &self.info.path).finish_non_exhaustive()
    }
}
