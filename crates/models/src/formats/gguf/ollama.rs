//! Translates the metadata that Ollama's converter writes into llama.cpp's, which is what the families read.

use serde_json::{Value, json};

/// Ollama's name for a setting, and llama.cpp's.
const RENAMED: [(&str, &str); 8] = [
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

/// The context of the Gemma 3 releases that scale RoPE, which are the 4B and larger.
const GEMMA3_SCALED_CONTEXT: u64 = 131_072;

/// The metadata under one architecture's prefix.
struct Metadata<'a> {
    architecture: &'a str,
    values: &'a mut Value,
}

impl Metadata<'_> {
    fn get(&self, key: &str) -> &Value {
        &self.values[format!("{}.{key}", self.architecture)]
    }

    fn has(&self, key: &str) -> bool {
        !self.get(key).is_null()
    }

    fn set(&mut self, key: &str, value: Value) {
        self.values[format!("{}.{key}", self.architecture)] = value;
    }

    fn set_default(&mut self, key: &str, value: Value) {
        if !self.has(key) {
            self.set(key, value);
        }
    }
}

pub(super) fn translate(architecture: &str, values: &mut Value) {
    let mut metadata = Metadata { architecture, values };
    for (ollama, llama_cpp) in RENAMED {
        let value = metadata.get(ollama).clone();
        metadata.set_default(llama_cpp, value);
    }
    if architecture == "gemma3" {
        repair_gemma3(&mut metadata);
    }
}

/// Restores what the converter left out of Gemma 3, and removes what it made up.
fn repair_gemma3(metadata: &mut Metadata) {
    metadata.set_default("rope.freq_base", json!(1e6));

    // The releases of the converter that wrote this key also wrote a cap of 30 for a model that has none.
    if metadata.has("rope.global.freq_base") && metadata.get("final_logit_softcapping").as_f64() == Some(30.0) {
        metadata.set("final_logit_softcapping", Value::Null);
    }

    // The converter drops every kind of RoPE scaling but YaRN.
    let own_keys = ["rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image"];
    let is_from_ollama =
        own_keys.iter().any(|key| metadata.has(key)) || !metadata.has("attention.layer_norm_rms_epsilon");
    let is_scaled = metadata.get("context_length").as_u64().is_some_and(|context| context >= GEMMA3_SCALED_CONTEXT);
    if is_from_ollama && is_scaled && !metadata.has("rope.scaling.type") {
        metadata.set_default("rope.scaling.factor", json!(8.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(mut values: Value) -> Value {
        translate("gemma3", &mut values);
        values.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        values
    }

    #[test]
    fn gemma_3_gets_the_settings_of_its_config() {
        for (context, factor) in [(32_768, Value::Null), (131_072, json!(8.0))] {
            let values = translated(json!({
                "gemma3.context_length": context,
                "gemma3.rope.global.freq_base": 2e6,
                "gemma3.rope.local.freq_base": 3e4,
                "gemma3.final_logit_softcapping": 30.0,
            }));
            assert_eq!(values["gemma3.rope.freq_base"], 2e6);
            assert_eq!(values["gemma3.rope.freq_base_swa"], 3e4);
            assert_eq!(values["gemma3.rope.scaling.factor"], factor);
            assert_eq!(values["gemma3.final_logit_softcapping"], Value::Null);
        }
    }

    #[test]
    fn a_file_from_llama_cpp_is_left_as_it_is() {
        let values = json!({
            "gemma3.context_length": 131_072,
            "gemma3.rope.freq_base": 2e6,
            "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
            "gemma3.final_logit_softcapping": 30.0,
        });
        assert_eq!(translated(values.clone()), values);
    }
}
