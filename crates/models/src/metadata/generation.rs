//! A model's default generation settings, and how they are read from `generation_config.json`.
//!
//! Every key that changes which token is picked is either read here or gives a refusal. The other keys are harmless:
//! they tune Transformers' caches, drafts and return values, or matter only together with a key that is refused.

use serde_json::{Value, json};
use tokenmill_core::{Result, error};

/// The sampling settings that the model's publisher gives.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct SamplingDefaults {
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    /// How many of the latest tokens the repeat penalty looks at.
    pub repeat_window: Option<usize>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

impl SamplingDefaults {
    /// Whether it has any of the settings that greedy decoding has no use for.
    pub fn has_sampler_settings(&self) -> bool {
        self.temperature.is_some() || self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some()
    }

    /// The temperature of a request that sets nothing. It is 0 for greedy decoding.
    pub fn default_temperature(&self) -> f32 {
        if self.do_sample.unwrap_or(self.has_sampler_settings()) { self.temperature.unwrap_or(1.0) } else { 0.0 }
    }
}

/// Tokens that the model's publisher bans or biases, under Transformers' names. An id may be past the vocabulary.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenRules {
    /// These are never picked.
    pub suppress_tokens: Vec<u32>,
    /// These are never the first token of a reply.
    pub begin_suppress_tokens: Vec<u32>,
    /// The last token of each sequence is banned right after the rest of that sequence.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// The last token of each sequence gets the bias right after the rest of that sequence.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// No n-gram of this many tokens appears twice. 0 is no limit.
    pub no_repeat_ngram_size: usize,
    /// No stop token is picked until the reply has this many tokens.
    pub min_new_tokens: usize,
    /// No stop token is picked until the prompt and the reply together have this many tokens.
    pub min_length: usize,
}

/// All that a model says about decoding, apart from its stop tokens.
#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    /// The defaults for a request's sampling fields.
    pub sampling: SamplingDefaults,
    /// The rules for every reply.
    pub rules: TokenRules,
    /// The default limit on a reply.
    pub max_new_tokens: Option<usize>,
    /// The default stop strings.
    pub stop_strings: Vec<String>,
    /// The default seed.
    pub seed: Option<u64>,
    /// The samplers that a GGUF file asks for, in order and by llama.cpp's names.
    pub sampler_order: Option<Vec<String>>,
    /// A setting that is not implemented and that bears on every reply, with its value and place.
    pub unsupported: Option<String>,
    /// A sampler setting that is not implemented, with its value and place. Greedy decoding does not need it.
    pub unsupported_sampler: Option<String>,
}

/// Some settings, and what their keys start with.
pub(crate) struct Keys<'a> {
    pub values: &'a Value,
    pub prefix: &'a str,
}

impl Keys<'_> {
    pub fn read<T>(&self, key: &str, expected: &str, parse: impl FnOnce(&Value) -> Option<T>) -> Result<Option<T>> {
        let key = format!("{}{key}", self.prefix);
        let value = &self.values[&key];
        let wrong = || error!(Model, "`{key}` is {}, not {expected}", abridged(value));
        (!value.is_null()).then(|| parse(value).ok_or_else(wrong)).transpose()
    }

    pub fn float(&self, key: &str) -> Result<Option<f32>> {
        self.read(key, "a number", |value| value.as_f64().map(|number| number as f32))
    }

    /// A negative number, which some publishers write for no limit, becomes 0.
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, "a number", |value| value.as_f64().map(|number| number as usize))
    }

    pub fn list<T>(&self, key: &str, expected: &str, parse: impl Fn(&Value) -> Option<T>) -> Result<Vec<T>> {
        Ok(self.read(key, expected, |value| value.as_array()?.iter().map(parse).collect())?.unwrap_or_default())
    }

    /// Describes the first key that is set to anything but its neutral value, which is the one that changes nothing.
    pub fn first_active(&self, neutral_values: &[(&str, Value)], place: &str) -> Option<String> {
        neutral_values.iter().find_map(|(key, neutral)| {
            let key = format!("{}{key}", self.prefix);
            let value = &self.values[&key];
            let is_neutral = value.is_null()
                || *value == json!([])
                || value == neutral
                || (neutral.is_number() && value.as_f64() == neutral.as_f64());
            (!is_neutral).then(|| format!("`{key}` is {} in {place}", abridged(value)))
        })
    }
}

fn abridged(value: &Value) -> String {
    value.to_string().chars().take(60).collect()
}

/// Negative ids are read as one that no vocabulary has, since Transformers and llama.cpp pass over them.
fn token_id(value: &Value) -> Option<u32> {
    value.as_i64().map(|id| u32::try_from(id).unwrap_or(u32::MAX))
}

fn token_ids(value: &Value) -> Option<Vec<u32>> {
    value.as_array().filter(|ids| !ids.is_empty())?.iter().map(token_id).collect()
}

impl GenerationConfig {
    /// Reads the keys of Transformers' `GenerationConfig`, and vLLM's two penalties. `file` is the name of their file.
    pub(crate) fn from_json(values: &Value, file: &str) -> Result<Self> {
        let keys = Keys { values, prefix: "" };
        let sampling = SamplingDefaults {
            do_sample: keys.read("do_sample", "true or false", Value::as_bool)?,
            temperature: keys.float("temperature")?,
            top_k: keys.count("top_k")?,
            top_p: keys.float("top_p")?,
            min_p: keys.float("min_p")?,
            repeat_penalty: keys.float("repetition_penalty")?,
            repeat_window: None,
            presence_penalty: keys.float("presence_penalty")?,
            frequency_penalty: keys.float("frequency_penalty")?,
        };
        let biased_sequence = |pair: &Value| Some((token_ids(&pair[0])?, pair[1].as_f64()? as f32));
        let rules = TokenRules {
            suppress_tokens: keys.list("suppress_tokens", "a list of token ids", token_id)?,
            begin_suppress_tokens: keys.list("begin_suppress_tokens", "a list of token ids", token_id)?,
            bad_words_ids: keys.list("bad_words_ids", "a list of lists of token ids", token_ids)?,
            sequence_bias: keys.list("sequence_bias", "a list of token ids with a bias each", biased_sequence)?,
            no_repeat_ngram_size: keys.count("no_repeat_ngram_size")?.unwrap_or(0),
            min_new_tokens: keys.count("min_new_tokens")?.unwrap_or(0),
            // As in Transformers, `min_new_tokens` takes its place.
            min_length: keys.count("min_length")?.filter(|_| values["min_new_tokens"].is_null()).unwrap_or(0),
        };
        let stop_strings = match values["stop_strings"].as_str() {
            Some(stop) => vec![stop.to_owned()],
            None => keys.list("stop_strings", "a list of strings", |stop| stop.as_str().map(str::to_owned))?,
        };
        let unsupported = [
            ("num_beams", json!(1)),
            ("penalty_alpha", json!(0)),
            ("dola_layers", Value::Null),
            ("guidance_scale", json!(1)),
            ("encoder_repetition_penalty", json!(1)),
            ("encoder_no_repeat_ngram_size", json!(0)),
            ("exponential_decay_length_penalty", Value::Null),
            ("forced_bos_token_id", Value::Null),
            ("forced_decoder_ids", Value::Null),
            ("force_words_ids", Value::Null),
            ("constraints", Value::Null),
            ("token_healing", json!(false)),
            ("watermarking_config", Value::Null),
        ];
        let unsupported_samplers =
            [("typical_p", json!(1)), ("epsilon_cutoff", json!(0)), ("eta_cutoff", json!(0)), ("top_h", Value::Null)];
        Ok(Self {
            sampling,
            rules,
            max_new_tokens: keys.count("max_new_tokens")?.filter(|&count| count > 0),
            stop_strings,
            seed: None,
            sampler_order: None,
            unsupported: keys.first_active(&unsupported, file),
            unsupported_sampler: keys.first_active(&unsupported_samplers, file),
        })
    }
}
