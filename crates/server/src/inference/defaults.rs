//! What a model's requests get if they do not say, as a Modelfile sets it in Ollama.

use serde_json::{Value, json};
use tokenmill::Settings;

/// The defaults of one model's requests. They come before those in the model's own files.
#[derive(Clone, Default)]
pub struct RequestDefaults {
    /// The system prompt of a chat that has none.
    pub system: Option<String>,
    /// Its sampling, penalties, seed, stop strings and token limit.
    pub settings: Settings,
}

impl RequestDefaults {
    pub(crate) fn fill_sampling(&self, settings: &mut Settings) {
        let own = &self.settings;
        settings.temperature = settings.temperature.or(own.temperature);
        settings.top_k = settings.top_k.or(own.top_k);
        settings.top_p = settings.top_p.or(own.top_p);
        settings.min_p = settings.min_p.or(own.min_p);
        settings.repeat_penalty = settings.repeat_penalty.or(own.repeat_penalty);
        settings.presence_penalty = settings.presence_penalty.or(own.presence_penalty);
        settings.frequency_penalty = settings.frequency_penalty.or(own.frequency_penalty);
        if settings.stop.is_empty() {
            settings.stop.clone_from(&own.stop);
        }
    }

    pub(crate) fn add_system(&self, messages: &mut Vec<Value>) {
        if let Some(system) = &self.system
            && !messages.iter().any(|message| message["role"] == "system")
        {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
    }
}
