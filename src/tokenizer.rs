//! The public tokenizer. It finds a model's files, and leaves all else to `tokenmill-text`.

use std::{fmt, ops::Deref, path::Path};

use tokenmill_core::Result;
use tokenmill_text::{AnswerFormat, TextProcessor};

use crate::{LoadOptions, Prompt, hub, load::Files};

/// A model's vocabulary and chat template. Clones are cheap.
#[derive(Clone)]
pub struct Tokenizer(TextProcessor);

impl Tokenizer {
    /// Loads the text side of a model without its weights. For a hub name, weights are not downloaded unless they are
    /// in the same file.
    pub fn load(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        options.choose_device()?;
        Self::from_files(&Files::open(&hub::locate(model.as_ref(), hub::Need::Text, options)?)?, options)
    }

    pub(crate) fn from_files(source: &Files, options: &LoadOptions) -> Result<Self> {
        TextProcessor::new(source.text(options)?, source.path(), options.chat_template.as_deref()).map(Self)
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

    /// The ids that the model is given for a prompt.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(self.0.prepare(prompt, AnswerFormat::Text, None)?.tokens)
    }

    /// The id that the model expects at the start of every text, if it expects one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos()
    }

    /// A token's text (its piece), even if it is a control token. Bytes that are not whole characters become U+FFFD.
    pub fn spelling(&self, id: u32) -> Option<String> {
        self.0.spelling(id)
    }

    /// The text that the model is given for a prompt, as from Transformers' `apply_chat_template`. Unlike its tokens,
    /// it does not show which markers are real.
    pub fn render(&self, prompt: &Prompt) -> Result<String> {
        self.0.render_for(prompt, AnswerFormat::Text)
    }
}

/// Gives the rest of this crate the methods that are no part of the public API.
#[doc(hidden)]
impl Deref for Tokenizer {
    type Target = TextProcessor;

    fn deref(&self) -> &TextProcessor {
        &self.0
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
