//! A speech model's `generation_config.json`. A key that changes what Transformers generates is honoured or refused.
//!
//! The keys that only Whisper has are read in `whisper.rs`. Transformers ignores keys that it does not know, and so does this.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tokenmill_core::{Error, Result, error};
use tokenmill_models::{SamplingDefaults, read_optional_json};

/// Ends the error for a key whose value cannot be used.
pub const KEY_REMEDY: &str = "; correct or remove that key";

/// The logit of a token that may not be picked.
pub(super) const SUPPRESSED: f32 = f32::MIN;

/// The keys that are not implemented, each with the number at which it does nothing. `false` counts as 0.
const UNSUPPORTED: [(&str, Option<f64>); 27] = [
    ("condition_on_prev_tokens", Some(0.0)),
    ("constraints", None),
    ("diversity_penalty", Some(0.0)),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("max_time", None),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("num_beam_groups", Some(1.0)),
    ("num_beams", Some(1.0)),
    ("num_return_sequences", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("token_healing", Some(0.0)),
    ("top_h", None),
    ("typical_p", Some(1.0)),
    ("watermarking_config", None),
    ("_detect_timestamp_from_logprob", Some(1.0)),
];

/// The keys of one file, and the size of the vocabulary that their token ids refer to.
pub(super) struct Keys {
    values: Value,
    path: PathBuf,
    vocabulary: usize,
}

impl Keys {
    /// A file that is missing has no keys.
    pub fn read(path: PathBuf, vocabulary: usize) -> Result<Self> {
        Ok(Self { values: read_optional_json(&path)?, path, vocabulary })
    }

    /// The keys that stand in for those of a model that is a single file.
    pub fn of_file(values: Value, path: &Path, vocabulary: usize) -> Self {
        Self { values, path: path.to_owned(), vocabulary }
    }

    /// As in Transformers, `config.json` is used only if there is no `generation_config.json`.
    pub fn for_generation(folder: &Path, vocabulary: usize) -> Result<Self> {
        let keys = Self::read(folder.join("generation_config.json"), vocabulary)?;
        if keys.values.is_null() { Self::read(folder.join("config.json"), vocabulary) } else { Ok(keys) }
    }

    pub fn has(&self, key: &str) -> bool {
        !self.values[key].is_null()
    }

    /// An error that says that the key's value `problem`.
    pub fn refuse(&self, key: &str, problem: &str) -> Error {
        self.fault(key, problem).append(KEY_REMEDY)
    }

    /// As [`Self::refuse`], but without the remedy.
    pub fn fault(&self, key: &str, problem: &str) -> Error {
        let value = String::from_iter(self.values[key].to_string().chars().take(60));
        error!(Model, "`{key}` is {value}, which {problem}").in_file(&self.path)
    }

    /// The value of a key that is set. If `convert` fails, the error says that it is not what is `expected`.
    pub fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        match &self.values[key] {
            Value::Null => Ok(None),
            value => convert(value).map(Some).ok_or_else(|| self.refuse(key, &format!("is not {expected}"))),
        }
    }

    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        self.get(key, "a number", |value| Some(value.as_f64()? as f32))
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number", |value| value.as_u64()?.try_into().ok())
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", Value::as_bool)
    }

    pub fn as_id(&self, value: &Value) -> Option<u32> {
        value.as_u64().filter(|&id| id < self.vocabulary as u64).map(|id| id as u32)
    }

    pub fn id(&self, key: &str) -> Result<Option<u32>> {
        self.get(key, "one of the model's token ids", |value| self.as_id(value))
    }

    /// A map from names to token ids.
    pub fn id_map(&self, key: &str) -> Result<Option<Vec<(&str, u32)>>> {
        let entries = self.get(key, "a map to the model's token ids", |value| {
            let map: &Map<_, _> = value.as_object()?;
            map.iter().map(|(name, id)| Some((name.as_str(), self.as_id(id)?))).collect()
        })?;
        Ok(entries)
    }

    /// One id or a list. Ids outside the vocabulary match no token, as in Transformers.
    fn ids(&self, key: &str) -> Result<Vec<u32>> {
        let ids = self.get(key, "a list of token ids", |value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            list.iter().all(Value::is_i64).then(|| list.iter().filter_map(|id| self.as_id(id)).collect())
        })?;
        Ok(ids.unwrap_or_default())
    }

    fn refuse_unsupported(&self) -> Result<()> {
        for (key, neutral) in UNSUPPORTED {
            let is_neutral = match &self.values[key] {
                Value::Null => true,
                Value::Array(items) => items.is_empty(),
                Value::Object(entries) => entries.is_empty(),
                Value::Bool(flag) => neutral == Some(f64::from(u8::from(*flag))),
                Value::Number(number) => number.as_f64() == neutral,
                Value::String(_) => false,
            };
            if !is_neutral {
                return Err(self.refuse(key, "is not supported for speech models"));
            }
        }
        Ok(())
    }
}

/// The settings that both speech families honour.
pub(super) struct AsrGenerationConfig {
    pub(super) stop_ids: Vec<u32>,
    pub(super) max_new_tokens: Option<usize>,
    pub(super) max_length: Option<usize>,
    /// The truncation of attempts whose temperature is above 0.
    pub(super) sampling: SamplingDefaults,
    repetition_penalty: f32,
    no_repeat_ngram_size: usize,
    bad_words: Vec<Vec<u32>>,
    suppress: Vec<u32>,
    begin_suppress: Vec<u32>,
}

impl AsrGenerationConfig {
    pub(super) fn new(keys: &Keys) -> Result<Self> {
        keys.refuse_unsupported()?;
        let share = |key| keys.get(key, "from 0 to 1", |value| value.as_f64().filter(|it| (0.0..=1.0).contains(it)));
        let limit = |key| keys.get(key, "a whole number above 0", |value| value.as_u64().filter(|&limit| limit > 0));
        let penalty = keys.get("repetition_penalty", "from 0.01 to 100", |value| {
            value.as_f64().filter(|penalty| (0.01..=100.0).contains(penalty))
        })?;
        let bad_words = keys.get("bad_words_ids", "a list of lists of the model's token ids", |value| {
            let word = |word: &Value| word.as_array()?.iter().map(|id| keys.as_id(id)).collect::<Option<Vec<_>>>();
            value.as_array()?.iter().map(word).collect::<Option<Vec<_>>>()
        })?;
        let stop_ids = keys.ids("eos_token_id")?;
        let mut bad_words = bad_words.unwrap_or_default();
        // Transformers never suppresses a stop token this way.
        bad_words.retain(|word| !matches!(word[..], [id] if stop_ids.contains(&id)));
        Ok(Self {
            stop_ids,
            max_new_tokens: limit("max_new_tokens")?.map(|limit| limit as usize),
            max_length: limit("max_length")?.map(|limit| limit as usize),
            sampling: SamplingDefaults {
                // Some publishers write -1 for no limit, which becomes 0.
                top_k: keys.number("top_k")?.map(|count| count as usize),
                top_p: share("top_p")?.map(|share| share as f32),
                min_p: share("min_p")?.map(|share| share as f32),
                ..SamplingDefaults::default()
            },
            repetition_penalty: penalty.unwrap_or(1.0) as f32,
            no_repeat_ngram_size: keys.count("no_repeat_ngram_size")?.unwrap_or(0),
            bad_words,
            suppress: keys.ids("suppress_tokens")?,
            begin_suppress: keys.ids("begin_suppress_tokens")?,
        })
    }

    /// Applies Transformers' logits processors for the token after `tokens`, which include the prompt.
    pub fn process(&self, tokens: &[u32], is_first: bool, logits: &mut [f32]) {
        if self.repetition_penalty != 1.0 {
            let mut seen = tokens.to_vec();
            seen.sort_unstable();
            seen.dedup();
            for id in seen {
                let logit = &mut logits[id as usize];
                let factor = if *logit > 0.0 { self.repetition_penalty.recip() } else { self.repetition_penalty };
                *logit = (*logit * factor).clamp(-1e30, 1e30);
            }
        }
        // A sequence is suppressed by suppressing its last token wherever the others have just been generated.
        let ngrams = (self.no_repeat_ngram_size > 0).then(|| tokens.windows(self.no_repeat_ngram_size));
        for sequence in ngrams.into_iter().flatten().chain(self.bad_words.iter().map(Vec::as_slice)) {
            if let Some((&last, prefix)) = sequence.split_last()
                && tokens.ends_with(prefix)
            {
                logits[last as usize] = SUPPRESSED;
            }
        }
        for &id in self.suppress.iter().chain(self.begin_suppress.iter().filter(|_| is_first)) {
            logits[id as usize] = SUPPRESSED;
        }
    }
}
