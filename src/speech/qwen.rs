//! Qwen3-ASR's tokens: a chat whose user's turn is audio, and a reply of the form `language NAME<asr_text>TEXT`.

use std::path::Path;

use tokenmill_core::{OptionName, Result, error};
use tokenmill_models::Language;
use tokenmill_text::TextProcessor;

use super::generation_config::{KEY_REMEDY, Keys, SUPPRESSED};

const LANGUAGES: &str = "ar cs da de el en es fa fi fil fr hi hu id it ja ko mk ms nl pl pt ro ru sv th tr vi yue zh";

/// A pattern of up to this many characters that comes this many times in a row is the model stuck in a loop.
const REPEATS: usize = 20;

pub(super) struct Qwen {
    pub ends: Vec<u32>,
    pub pad: u32,
    text_mark: u32,
    /// The whole reply for audio without speech.
    no_speech: Vec<u32>,
}

impl Qwen {
    /// Tokens are found by their spelling, since the ids in the released configs are stale.
    pub fn new(folder: &Path, keys: &Keys, tokenizer: &TextProcessor) -> Result<Self> {
        // A transcript has its own temperature, 0 by default, so a config's request for sampling could not be honoured.
        let is_nearly_greedy = keys.number("temperature")?.is_some_and(|temperature| temperature <= 0.01);
        if keys.flag("do_sample")? == Some(true) && !is_nearly_greedy && keys.number("top_k")? != Some(1.0) {
            let error = keys.fault("do_sample", "is not supported for speech models");
            return Err(error.append_options(", where {} does that", &[OptionName::Temperature]).append(KEY_REMEDY));
        }
        let token = |name: &str| match tokenizer.encode_raw(name)?[..] {
            [id] => Ok(id),
            _ => Err(error!(Model, "its tokenizer has no {name}; use that of Qwen3-ASR").in_file(folder)),
        };
        for name in ["<|im_start|>", "<|audio_start|>", "<|audio_end|>"] {
            token(name)?;
        }
        Ok(Self {
            ends: vec![token("<|im_end|>")?, token("<|endoftext|>")?],
            pad: token("<|audio_pad|>")?,
            text_mark: token("<asr_text>")?,
            no_speech: tokenizer.encode_raw("language None<asr_text>")?,
        })
    }

    pub fn languages() -> Vec<Language> {
        LANGUAGES.split(' ').filter_map(Language::find).collect()
    }

    pub fn before_audio(tokenizer: &TextProcessor, prompt: &str, context: usize) -> Result<Vec<u32>> {
        let parts = [
            tokenizer.encode_raw("<|im_start|>")?,
            tokenizer.encode_for_context(&format!("system\n{prompt}"), context)?,
            tokenizer.encode_raw("<|im_end|>\n<|im_start|>user\n<|audio_start|>")?,
        ];
        Ok(parts.concat())
    }

    /// With a language, the start of the reply is prefilled to name it.
    pub fn after_audio(tokenizer: &TextProcessor, language: Option<Language>) -> Result<Vec<u32>> {
        let forced = language.map_or(String::new(), |language| format!("language {}<asr_text>", language.name));
        tokenizer.encode_raw(&format!("<|audio_end|><|im_end|>\n<|im_start|>assistant\n{forced}"))
    }

    /// Splits a reply into the tokens before `<asr_text>` and those of the transcript. Without that tag, all are
    /// transcript.
    pub fn split<'a>(&self, ids: &'a [u32]) -> (&'a [u32], &'a [u32]) {
        ids.iter().position(|&id| id == self.text_mark).map_or((&[], ids), |mark| (&ids[..mark], &ids[mark + 1..]))
    }

    /// Keeps a reply from ending before its first token of text, unless it has said that there is no speech. In a Core ML
    /// bundle, the rounding of fp16 can make an end the likeliest token there.
    pub fn suppress_premature_end(&self, ids: &[u32], logits: &mut [f32]) {
        if ids.last().is_none_or(|&last| last == self.text_mark) && ids != self.no_speech {
            for &end in &self.ends {
                logits[end as usize] = SUPPRESSED;
            }
        }
    }

    /// The language's name in the text before `<asr_text>`. It is `None` if the model heard no speech.
    pub fn language_name(head: &str) -> &str {
        head.trim().strip_prefix("language").unwrap_or_default().trim()
    }
}

/// Keeps one of each pattern that is repeated too often.
pub(super) fn without_loops(text: &str) -> String {
    let characters = Vec::from_iter(text.chars());
    let mut kept = String::new();
    let mut rest = &characters[..];
    while !rest.is_empty() {
        let repeats = |len: usize| rest.chunks(len).take_while(|chunk| Some(*chunk) == rest.get(..len)).count();
        let (len, count) =
            (1..=REPEATS).map(|len| (len, repeats(len))).find(|&(_, count)| count > REPEATS).unwrap_or((1, 1));
        kept.extend(&rest[..len]);
        rest = &rest[len * count..];
    }
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_long_loops_are_collapsed() {
        let text = format!("So {}and {} {}", "on, ".repeat(40), "é".repeat(21), "ha".repeat(20));
        assert_eq!(super::without_loops(&text), format!("So on, and é {}", "ha".repeat(20)));
    }
}
