//! Reads a model's default generation settings from GGUF's `general.sampling` keys.

use serde_json::{Value, json};
use tokenmill_core::{Result, error};

use super::{header::Header, sampling::published_defaults};
use crate::metadata::generation::{GenerationConfig, Keys, SamplingDefaults, TokenRules};

impl GenerationConfig {
    pub(crate) fn from_gguf(header: &Header) -> Result<Self> {
        let keys = Keys { values: &header.values, prefix: "general.sampling." };
        // -1 means the whole context.
        let window = |value: &Value| value.as_i64().map(|count| usize::try_from(count).unwrap_or(usize::MAX));
        let mut sampling = SamplingDefaults {
            temperature: keys.float("temp")?,
            top_k: keys.count("top_k")?,
            top_p: keys.float("top_p")?,
            min_p: keys.float("min_p")?,
            repeat_penalty: keys.float("penalty_repeat")?,
            repeat_window: keys.read("penalty_last_n", "a whole number", window)?,
            ..SamplingDefaults::default()
        };
        let text = |key: &str| header.values[key].as_str().unwrap_or_default();
        if !sampling.has_sampler_settings()
            && let Some(published) = published_defaults(text("general.architecture"), text("general.name"))
        {
            let SamplingDefaults { repeat_penalty, repeat_window, .. } = sampling;
            sampling = SamplingDefaults { repeat_penalty, repeat_window, ..published };
        }
        let mut rules = TokenRules::default();
        if let Some(array) = header.arrays.get("tokenizer.ggml.suppress_tokens") {
            let malformed = || error!(Model, "`tokenizer.ggml.suppress_tokens` is malformed; download the model again");
            let ids = array.numbers().ok_or_else(malformed)?;
            rules.suppress_tokens = ids.into_iter().filter(|&id| id >= 0.0).map(|id| id as u32).collect();
        }
        let names = |value: &Value| Some(value.as_str()?.split(';').map(sampler_name).collect());
        let unsupported_samplers = [("mirostat", json!(0)), ("xtc_probability", json!(0))];
        Ok(Self {
            sampling,
            rules,
            sampler_order: keys.read("sequence", "a string", names)?,
            unsupported_sampler: keys.first_active(&unsupported_samplers, "the GGUF file"),
            ..Self::default()
        })
    }
}

/// llama.cpp takes several spellings for some samplers.
fn sampler_name(spelling: &str) -> String {
    match spelling.trim().replace('-', "_").as_str() {
        "temp" => "temperature".to_owned(),
        "nucleus" => "top_p".to_owned(),
        name => name.to_owned(),
    }
}
