//! A prompt together with the settings that affect its tokens.
//!
//! Counting, printing and running a request all go through this type, so they cannot disagree on its prompt.

use tokenmill_core::Result;
use tokenmill_text::{AnswerFormat, PreparedPrompt};

use crate::{Model, Prompt, Settings, Tokenizer};

/// A prompt as generating with some settings would use it.
pub struct ConfiguredPrompt {
    prompt: Prompt,
    answer: AnswerFormat,
}

/// Pairs a prompt with the settings of its request.
pub fn for_settings(prompt: Prompt, settings: &Settings) -> ConfiguredPrompt {
    let answer = if settings.json_schema.is_some() { AnswerFormat::Json } else { AnswerFormat::Text };
    ConfiguredPrompt { prompt, answer }
}

/// A prompt under the default settings.
impl From<Prompt> for ConfiguredPrompt {
    fn from(prompt: Prompt) -> Self {
        for_settings(prompt, &Settings::default())
    }
}

impl ConfiguredPrompt {
    /// The prompt itself.
    pub fn prompt(&self) -> &Prompt {
        &self.prompt
    }

    /// Gives the prompt back.
    pub fn into_prompt(self) -> Prompt {
        self.prompt
    }

    /// As [`Prompt::validate`].
    pub fn validate(&self) -> Result<()> {
        self.answer.validate(&self.prompt)
    }

    /// As [`Tokenizer::render`].
    pub fn render(&self, tokenizer: &Tokenizer) -> Result<String> {
        tokenizer.render_for(&self.prompt, self.answer)
    }

    /// As [`Tokenizer::encode_prompt`].
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        Ok(self.prepare(tokenizer, None)?.tokens)
    }

    /// As [`Model::logits`].
    pub fn logits(&self, model: &Model) -> Result<Vec<f32>> {
        model.logits_of(self)
    }

    /// Applies the chat template and tokenizes. Given the model's `context`, a very long prompt is refused early.
    pub(crate) fn prepare(&self, tokenizer: &Tokenizer, context: Option<usize>) -> Result<PreparedPrompt> {
        tokenizer.prepare(&self.prompt, self.answer, context)
    }
}
