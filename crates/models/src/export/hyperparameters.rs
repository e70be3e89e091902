//! Writes a decoder's config under GGUF's keys, and checks that nothing of it was lost.

use tokenmill_core::{Error, Result, RopeConfig, error};

use super::{
    metadata::{Encode, Metadata},
    rope,
    tensor::OutputTensor,
};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, name},
        tensors::Tensor,
    },
    families,
    layers::{
        decoder_config::{DecoderConfig, LayerConfig, Mixer},
        delta_net::DeltaNetConfig,
    },
};

pub(super) struct Hyperparameters {
    /// `general.architecture`.
    pub architecture: &'static str,
    pub metadata: Metadata,
    /// The settings that GGUF keeps as tensors.
    pub tensors: Vec<OutputTensor>,
    pub warnings: Vec<String>,
}

impl Hyperparameters {
    /// Sets a key under the architecture's prefix.
    pub fn set(&mut self, key: &str, value: impl Encode) {
        self.metadata.set(&format!("{}.{key}", self.architecture), value);
    }

    /// Sets a count that may differ from layer to layer. It is one number unless it does.
    fn set_per_layer(&mut self, key: &str, counts: Vec<usize>) {
        if counts.iter().all(|&count| count == counts[0]) { self.set(key, counts[0]) } else { self.set(key, counts) }
    }

    fn warn_of_llama_cpp(&mut self, setting: &str) {
        self.warnings.push(format!("llama.cpp ignores this model's {setting}, so its results will differ from ours"));
    }
}

pub(super) fn inexpressible(setting: &str) -> Error {
    error!(InvalidInput, "GGUF cannot express this model's {setting}; quantize it while loading instead")
}

pub(super) fn describe(
    family: &str,
    checkpoint: &Checkpoint,
    decoder: &DecoderConfig,
    has_mtp: bool,
) -> Result<Hyperparameters> {
    let architecture = match family {
        "llama" | "mistral" => "llama",
        "qwen2" => "qwen2",
        "qwen3" => "qwen3",
        "qwen3_moe" => "qwen3moe",
        "qwen3_5" => "qwen35",
        "qwen3_5_moe" => "qwen35moe",
        "gemma3" => "gemma3",
        "gemma4" => "gemma4",
        "phi3" => "phi3",
        "smollm3" => "smollm3",
        _ => {
            return Err(error!(
                InvalidInput,
                "a {family} model is saved only from a float GGUF file, such as llama.cpp's converter writes; give one, \
                 or quantize the model while loading"
            ));
        }
    };
    let mut output =
        Hyperparameters { architecture, metadata: Metadata::default(), tensors: Vec::new(), warnings: Vec::new() };
    output.metadata.set("general.architecture", architecture);

    let config = &checkpoint.config;
    // GGUF counts an MTP head as one more attention layer.
    let mut layers = decoder.layers.clone();
    if has_mtp {
        layers.push(LayerConfig { mixer: Mixer::Attention, ..layers[layers.len() - 1].clone() });
        output.set("nextn_predict_layers", 1usize);
    }
    output.set("block_count", layers.len());
    output.set("context_length", config.count(&name("max_position_embeddings", ""), None)?);
    output.set("embedding_length", decoder.hidden_size);
    output.set("attention.head_count", decoder.num_attention_heads);
    output.set("attention.layer_norm_rms_epsilon", decoder.rms_norm_eps);
    output.set_per_layer("attention.head_count_kv", layers.iter().map(|layer| layer.num_key_value_heads).collect());
    if let Some(size) = config.optional_count(&name("intermediate_size", ""))? {
        output.set_per_layer("feed_forward_length", layers.iter().map(|layer| size * layer.ffn_multiplier).collect());
    }
    let global = layers.iter().find(|layer| layer.sliding_window.is_none()).unwrap_or(&layers[0]);
    output.set("attention.key_length", global.head_dim);
    output.set("attention.value_length", global.head_dim);
    if let Some(cap) = decoder.final_logit_softcapping {
        output.set("final_logit_softcapping", cap);
    }
    rope::describe(&mut output, checkpoint, decoder)?;
    describe_windows(&mut output, &layers, decoder.context);
    describe_experts(&mut output, config, decoder)?;

    match architecture {
        "gemma4" => describe_gemma4(&mut output, config, &layers)?,
        "qwen35" | "qwen35moe" => describe_delta_net(&mut output, config, &layers)?,
        "smollm3" if layers.iter().zip(1..).any(|(layer, number)| layer.rope.is_none() != (number % 4 == 0)) => {
            output.set("attention.rope_pattern", Vec::from_iter(layers.iter().map(|layer| layer.rope.is_some())));
            output.warn_of_llama_cpp("`no_rope_layers`");
        }
        _ => {}
    }
    Ok(output)
}

fn describe_windows(output: &mut Hyperparameters, layers: &[LayerConfig], context: usize) {
    let is_gemma = output.architecture.starts_with("gemma");
    let Some(window) = layers.iter().find_map(|layer| layer.sliding_window) else {
        // Without this key, some releases of Mistral would be assumed to have a window.
        return output.set("attention.sliding_window", 0usize);
    };
    output.set("attention.sliding_window", window);
    let pattern = Vec::from_iter(layers.iter().map(|layer| layer.sliding_window.is_some()));
    if is_gemma || pattern.contains(&false) {
        output.set("attention.sliding_window_pattern", pattern);
    }
    if !is_gemma && window < context {
        output.warn_of_llama_cpp(&format!("sliding window past {window} tokens"));
    }
}

fn describe_experts(output: &mut Hyperparameters, config: &Config, decoder: &DecoderConfig) -> Result<()> {
    let Some(moe) = decoder.moe else { return Ok(()) };
    if output.architecture == "qwen3moe" && decoder.layers.iter().any(|layer| !layer.is_moe) {
        return Err(inexpressible("dense layers among its MoE layers"));
    }
    output.set("expert_count", moe.num_experts);
    output.set("expert_used_count", moe.top_k);
    output.set("expert_feed_forward_length", moe.intermediate_size);
    if let Some(size) = config.optional_count(&name("shared_expert_intermediate_size", ""))? {
        output.set("expert_shared_feed_forward_length", size);
    }
    if !moe.norm_topk_prob {
        output.set("expert_weights_norm", false);
        output.warn_of_llama_cpp("`norm_topk_prob`");
    }
    Ok(())
}

fn describe_gemma4(output: &mut Hyperparameters, config: &Config, layers: &[LayerConfig]) -> Result<()> {
    let local = layers.iter().find(|layer| layer.sliding_window.is_some()).unwrap_or(&layers[0]);
    output.set("attention.key_length_swa", local.head_dim);
    output.set("attention.value_length_swa", local.head_dim);
    output.set("rope.dimension_count_swa", local.head_dim);
    output.set("attention.shared_kv_layers", layers.iter().filter(|layer| layer.kv_shared_from.is_some()).count());
    let per_layer_size = config.optional_count(&name("hidden_size_per_layer_input", ""))?;
    output.set("embedding_length_per_layer_input", per_layer_size.unwrap_or(0));
    Ok(())
}

fn describe_delta_net(output: &mut Hyperparameters, config: &Config, layers: &[LayerConfig]) -> Result<()> {
    let delta_net = DeltaNetConfig::read(config)?;
    output.set("ssm.conv_kernel", delta_net.conv_kernel_size);
    output.set("ssm.state_size", delta_net.head_k_dim);
    output.set("ssm.group_count", delta_net.num_k_heads);
    output.set("ssm.time_step_rank", delta_net.num_v_heads);
    output.set("ssm.inner_size", delta_net.num_v_heads * delta_net.head_v_dim);
    output
        .set("attention.recurrent_layers", Vec::from_iter(layers.iter().map(|layer| layer.mixer != Mixer::Attention)));
    if let Some(index) = layers.iter().position(|layer| layer.mixer == Mixer::Attention) {
        output.set("full_attention_interval", index + 1);
    }
    Ok(())
}

/// Reads the settings back as they will be read from the file, and refuses the model if any has changed.
pub(super) fn check(metadata: &Metadata, tensors: &[OutputTensor], original: &DecoderConfig) -> Result<()> {
    let values = metadata.read_back()?;
    let architecture = values["general.architecture"].as_str().unwrap_or_default().to_owned();
    // The config reads only vectors. Of the other tensors, it asks whether they exist.
    let stored = |tensor: &OutputTensor| {
        let part = &tensor.parts[0];
        (tensor.name.clone(), Tensor::new(tensor.shape.clone(), part.dtype(), part.stored(0..part.rows())))
    };
    let config = Config::new(Format::Gguf, &architecture, values);
    let checkpoint = Checkpoint::new(config, Format::Gguf, tensors.iter().map(stored).collect());
    let saved = families::decoder_config(&checkpoint)?.ok_or_else(|| inexpressible("architecture"))?;

    let in_layers = |is_same: fn(&LayerConfig, &LayerConfig) -> bool| {
        saved.layers.iter().zip(&original.layers).all(|(saved, original)| is_same(saved, original))
    };
    let comparisons = [
        ("`query_pre_attn_scalar`", saved.attention_scale == original.attention_scale),
        ("experts", saved.moe == original.moe),
        ("context length", saved.context == original.context),
        ("RoPE scaling", saved.longrope_threshold == original.longrope_threshold),
        ("RoPE scaling", in_layers(|a, b| is_same_rope(a.rope.as_deref(), b.rope.as_deref()))),
        ("sliding window", in_layers(|a, b| a.sliding_window == b.sliding_window)),
        (
            "attention heads",
            in_layers(|a, b| (a.head_dim, a.num_key_value_heads) == (b.head_dim, b.num_key_value_heads)),
        ),
        ("shared KV", in_layers(|a, b| a.kv_shared_from == b.kv_shared_from)),
        (
            "`attention_k_eq_v`",
            in_layers(|a, b| a.kv_shared_from.is_some() || a.attention_k_eq_v == b.attention_k_eq_v),
        ),
        ("layer types", in_layers(|a, b| (a.mixer, a.is_moe) == (b.mixer, b.is_moe))),
    ];
    match comparisons.into_iter().find(|&(_, is_same)| !is_same) {
        Some((setting, _)) => Err(inexpressible(setting)),
        None => Ok(()),
    }
}

/// GGUF keeps RoPE's settings as f32, so the frequencies may differ in their last bits.
fn is_same_rope(saved: Option<&RopeConfig>, original: Option<&RopeConfig>) -> bool {
    let (Some(saved), Some(original)) = (saved, original) else { return saved.is_none() == original.is_none() };
    let numbers = |rope: &RopeConfig| [&*rope.frequencies, &rope.long_frequencies, &[rope.attention_scaling]].concat();
    let (saved, original) = (numbers(saved), numbers(original));
    saved.len() == original.len() && saved.iter().zip(original).all(|(a, b)| (a - b).abs() <= 1e-5 * b + 1e-25)
}
