//! Translates the hyperparameters that Ollama's converter writes, and restores those that it leaves out.

use serde_json::{Value, json};

use crate::checkpoint::tensors::Tensors;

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

/// The converter writes these even if the model's config lacks them, as 0 or an empty string.
const ZERO_IF_UNSET: [&str; 7] = [
    "attention.key_length",
    "attention.value_length",
    "rope.scaling.beta_fast",
    "rope.scaling.beta_slow",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
];

/// The context of the Gemma 3 releases that scale RoPE, which are the 4B and larger.
const GEMMA3_SCALED_CONTEXT: u64 = 131_072;

/// Their numbers of layers.
const GEMMA3_SCALED_LAYERS: [u64; 3] = [34, 48, 62];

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

pub(super) fn translate(architecture: &str, tensors: &Tensors, values: &mut Value) {
    let mut metadata = Metadata { architecture, values };
    if matches!(architecture, "mistral3" | "deepseek2") {
        for key in ZERO_IF_UNSET {
            if metadata.get(key) == "" || metadata.get(key).as_f64() == Some(0.0) {
                metadata.set(key, Value::Null);
            }
        }
    }
    for (ollama, llama_cpp) in RENAMED {
        let value = metadata.get(ollama).clone();
        metadata.set_default(llama_cpp, value);
    }
    let columns_of = |part: &str| {
        let (_, tensor) = tensors.iter().find(|(name, _)| name.starts_with("blk.") && name.ends_with(part))?;
        tensor.shape.last().copied()
    };
    match architecture {
        "gemma3" => repair_gemma3(&mut metadata),
        "qwen35" | "qwen35moe" | "qwen3next" => mark_recurrent_layers(&mut metadata),
        "gpt-oss" | "qwen3moe" | "gemma4" => {
            metadata.set_default("expert_feed_forward_length", columns_of(".ffn_down_exps.weight").into());
        }
        "nemotron_h_moe" => metadata.set_default("moe_latent_size", columns_of(".ffn_latent_up.weight").into()),
        // Some files give the size from before LFM2's adjustment.
        "lfm2" => metadata.set("feed_forward_length", columns_of(".ffn_down.weight").into()),
        _ => {}
    }
}

/// The converter marks the Gated DeltaNet layers by giving them no KV heads.
fn mark_recurrent_layers(metadata: &mut Metadata) {
    if let Some(kv_heads) = metadata.get("attention.head_count_kv").as_array().filter(|list| list.contains(&json!(0))) {
        let flags = kv_heads.iter().map(|count| count == 0).collect();
        metadata.set_default("attention.recurrent_layers", flags);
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
    let is_scaled = metadata.get("context_length").as_u64().is_some_and(|context| context >= GEMMA3_SCALED_CONTEXT)
        || metadata.get("block_count").as_u64().is_some_and(|layers| GEMMA3_SCALED_LAYERS.contains(&layers));
    if is_from_ollama && is_scaled && !metadata.has("rope.scaling.type") {
        metadata.set_default("rope.scaling.factor", json!(8.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::tensors::Tensor;

    fn translated(mut values: Value) -> Value {
        translate("gemma3", &Tensors::new(), &mut values);
        values.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        values
    }

    #[test]
    fn gemma_3_gets_the_settings_of_its_config() {
        for (context, layers, factor) in [(32_768, 26, Value::Null), (131_072, 6, json!(8.0)), (8192, 34, json!(8.0))] {
            let values = translated(json!({
                "gemma3.context_length": context,
            "gemma3.block_count": layers,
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
    fn sizes_that_are_missing_or_wrong_come_from_the_tensors() {
        for (architecture, tensor, key, written) in [
            ("lfm2", "blk.0.ffn_down.weight", "lfm2.feed_forward_length", json!(144)),
            ("nemotron_h_moe", "blk.1.ffn_latent_out.weight", "nemotron_h_moe.moe_latent_size", Value::Null),
        ] {
            let mut tensors = Tensors::from([(tensor.to_owned(), Tensor::unusable(vec![64, 96], String::new()))]);
            let mut values = json!({key: written});
            super::super::translate_checkpoint(architecture, &mut tensors, &mut values);
            assert_eq!(values[key], 96, "{key}");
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
