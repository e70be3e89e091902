//! The public tokenizer. It finds a model's files, and leaves all else to `tokenmill-text`.

use std::{fmt, path::Path, sync::Arc};

use tokenmill_core::Result;
use tokenmill_hub::Files;
use tokenmill_text::TextProcessor;

use crate::{LoadOptions, Prompt, Settings, hub, load::text_config, vision::Vision};

/// A model's vocabulary and chat template. Clones are cheap.
#[derive(Clone)]
pub struct Tokenizer(TextProcessor);

impl Tokenizer {
    /// Loads the text side of a model without its weights. For a hub name, weights are not downloaded unless they are
    /// in the same file.
    pub fn load(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        options.choose_device()?;
        let mut files = Files::open(&hub::locate(model.as_ref(), hub::Scope::Text, options)?)?;
        let vision = Vision::find(model.as_ref(), &mut files, options)?;
        Ok(Self::from_files(&files, options)?.with_vision(Arc::new(vision)))
    }

    pub(crate) fn with_vision(self, vision: Arc<Vision>) -> Self {
        Self(self.0.with_images(vision))
    }

    pub(crate) fn from_files(source: &Files, options: &LoadOptions) -> Result<Self> {
        TextProcessor::new(text_config(source, options)?, source.path(), options.chat_template.as_deref()).map(Self)
    }

    pub(crate) fn text(&self) -> &TextProcessor {
        &self.0
    }

    /// What had to be assumed about the vocabulary or the template, a sentence each.
    pub fn warnings(&self) -> &[String] {
        self.0.warnings()
    }

    /// The ids of plain text, with no BOS. Nothing in it becomes a control token.
    ///
    /// The text may be of any length, but is refused if over 512 KiB of it is only white space or a few long words.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode(text)
    }

    /// The ids of text in which control tokens (special tokens) are honoured, with no BOS added.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode_raw(text)
    }

    /// The ids that the model is given for a prompt. An image's are only placeholders, so they cannot stand for the prompt.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.encode_prompt_with(prompt, &Settings::default())
    }

    /// As [`Tokenizer::encode_prompt`], for a reply with these settings. A JSON schema can change how tools are offered.
    pub fn encode_prompt_with(&self, prompt: &Prompt, settings: &Settings) -> Result<Vec<u32>> {
        Ok(self.0.prepare(prompt, settings.answer_format(), None)?.tokens)
    }

    /// The text of some ids, which undoes [`Tokenizer::encode_raw`]. Bytes that are not whole characters become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.decode_text(ids, true)
    }

    /// The same without control tokens, like Transformers' `skip_special_tokens=True`.
    pub fn decode_without_special_tokens(&self, ids: &[u32]) -> Result<String> {
        self.0.decode_text(ids, false)
    }

    /// The id that the model expects at the start of every text, if it expects one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos()
    }

    /// A token's text (its piece), even if it is a control token. Bytes that are not whole characters become U+FFFD.
    pub fn spelling(&self, id: u32) -> Option<String> {
        self.0.spelling(id)
    }

    /// The bytes of a token, which may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Option<Vec<u8>> {
        self.0.token_bytes(id)
    }

    /// The text that the model is given for a prompt, as from Transformers' `apply_chat_template`. Unlike its tokens,
    /// it does not show which markers are real.
    pub fn render(&self, prompt: &Prompt) -> Result<String> {
        self.render_with(prompt, &Settings::default())
    }

    /// As [`Tokenizer::render`], for a reply with these settings.
    pub fn render_with(&self, prompt: &Prompt, settings: &Settings) -> Result<String> {
        self.0.render_for(prompt, settings.answer_format())
    }

    /// The Jinja source of the default chat template, if there is one.
    pub fn chat_template(&self) -> Option<&str> {
        self.0.chat_template()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
