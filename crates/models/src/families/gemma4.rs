//! Gemma 4: Gemma 3's layers with two head sizes, shared KV, per-layer embeddings, and perhaps an MoE block.

use std::{collections::HashMap, f32::consts::FRAC_1_SQRT_2};

use tokenmill_core::{Activation, Result, Value, ensure, error};

use super::{Definition, Family, gemma2, gemma3};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, name},
    },
    layers::{
        attention::fused_qkv,
        decoder_config::{DecoderConfig, LayerConfig},
        limits::read_head_dim,
        loader::{DecoderLoader, in_layer},
        moe_config::MoeConfig,
        rope::{self, Rotary},
    },
};

pub(super) const GEMMA4: Family = Family {
    names: &["gemma4", "gemma4_text"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
        "sliding_window": 512, "hidden_size_per_layer_input": 256, "tie_word_embeddings": true, "rope_parameters":
        {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    renames: &[],
    definition: Definition::Decoder(|checkpoint| read_config(checkpoint, None)),
    stop_tokens: &["<eos>", "<turn|>", "<|tool_response>"],
};

/// The releases with no vision or audio tower. Their text model has no per-layer embeddings, and other defaults.
pub(super) const GEMMA4_UNIFIED: Family = Family {
    names: &["gemma4", "gemma4_unified", "gemma4_unified_text"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 262144,
        "sliding_window": 1024, "tie_word_embeddings": true, "rope_parameters":
        {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    ..GEMMA4
};

pub(super) fn read_assistant_config(checkpoint: &Checkpoint, target: &DecoderConfig) -> Result<DecoderConfig> {
    read_config(checkpoint, Some(target))
}

/// An assistant has a `target`, and all its layers read that model's KV caches.
fn read_config(checkpoint: &Checkpoint, target: Option<&DecoderConfig>) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let mut decoder = gemma3::read_common_config(checkpoint, Rotary::Partial)?;
    // Without `layer_types`, the last layer is always full attention.
    if config.format == Format::HuggingFace
        && config.get(&name("layer_types", "")).is_none()
        && let Some(last) = decoder.layers.last_mut()
    {
        last.sliding_window = None;
    }
    let num_kv_shared_layers = config.optional_count(&name("num_kv_shared_layers", "attention.shared_kv_layers"))?;
    let first_kv_shared_layer = decoder.layers.len().saturating_sub(num_kv_shared_layers.unwrap_or(0));

    // GGUF lacks this setting. The releases that have it are those without per-layer inputs.
    let has_bidirectional_images = match config.format {
        Format::HuggingFace => config.get(&name("use_bidirectional_attention", "")).is_some_and(|it| it == "vision"),
        Format::Gguf => hidden_size_per_layer_input(config)?.is_none(),
    };

    // Layers of the same type and head size share one table of frequencies.
    let mut ropes = HashMap::new();
    for index in 0..decoder.layers.len() {
        let (earlier_layers, rest) = decoder.layers.split_at_mut(index);
        let layer = &mut rest[0];
        read_heads(checkpoint, index, layer)?;

        let is_global = layer.sliding_window.is_none();
        layer.has_bidirectional_images = has_bidirectional_images && !is_global;
        let rope = if is_global {
            rope::global(checkpoint, layer.head_dim, decoder.context, Rotary::Partial)?.config
        } else {
            rope::local(checkpoint, layer.head_dim, decoder.context)?
        };
        layer.rope = Some(ropes.entry((is_global, layer.head_dim)).or_insert(rope).clone());

        if let Some(target) = target {
            layer.kv_shared_from = shared_kv_source(&target.layers, layer);
            ensure!(
                layer.kv_shared_from.is_some(),
                InvalidInput,
                "the model has no keys that layer {index} can read; use the drafter of this very model"
            );
        } else if index >= first_kv_shared_layer {
            layer.kv_shared_from = shared_kv_source(earlier_layers, layer);
            ensure!(
                layer.kv_shared_from.is_some(),
                Model,
                "no earlier layer has keys that layer {index} can share; check `num_kv_shared_layers`"
            );
            if config.flag(&name("use_double_wide_mlp", ""), false)? {
                layer.ffn_multiplier = 2;
            }
        }
    }

    let gguf_has_experts = config.optional_count(&name("", "expert_count"))?.is_some();
    if config.flag(&name("enable_moe_block", ""), gguf_has_experts)? {
        decoder.moe = Some(MoeConfig::read(config, true)?);
    }
    Ok(DecoderConfig { decoder_layer, per_layer_inputs, attention_scale: Some(1.0), v_norm: true, ..decoder })
}

/// The last of the `candidates` that owns a KV cache and has the layer's type, provided that their heads agree.
fn shared_kv_source(candidates: &[LayerConfig], layer: &LayerConfig) -> Option<usize> {
    let index = candidates.iter().rposition(|candidate| {
        candidate.kv_shared_from.is_none() && candidate.sliding_window.is_some() == layer.sliding_window.is_some()
    })?;
    let source = &candidates[index];
    (source.num_key_value_heads == layer.num_key_value_heads && source.head_dim == layer.head_dim).then_some(index)
}

/// Newer configs give the heads of global layers in `per_layer_config`, and older ones in settings of their own.
fn read_heads(checkpoint: &Checkpoint, index: usize, layer: &mut LayerConfig) -> Result<()> {
    let config = &checkpoint.config;
    let is_global = layer.sliding_window.is_none();
    // GGUF has no `attention_k_eq_v`. Such a layer only lacks the tensor.
    let holders = [in_layer(index, "self_attn.v_proj", "attn_v"), fused_qkv(index)];
    let lacks_v_proj =
        checkpoint.is_converted && !holders.iter().any(|module| checkpoint.has(&module.join("weight", "weight")));
    layer.attention_k_eq_v = is_global && config.flag(&name("attention_k_eq_v", ""), lacks_v_proj)?;

    let mut head_dim = if is_global {
        name("global_head_dim", "attention.key_length")
    } else {
        name("head_dim", "attention.key_length_swa")
    };
    let mut kv_heads = name(if layer.attention_k_eq_v { "num_global_key_value_heads" } else { "" }, "");
    if let Some(layers) = config.get(&name("per_layer_config", "")) {
        let layers =
            layers.as_object().ok_or_else(|| error!(Model, "`per_layer_config` must be an object; repair it"))?;
        let (key, overrides) = layers.iter().find(|(key, _)| key.parse() == Ok(index)).unzip();
        let key = key.map_or("", String::as_str);
        let setting = |field: &str| name(format!("per_layer_config.{key}.{field}"), "");
        if let Some(overrides) = overrides.and_then(|overrides| overrides.as_object()) {
            for field in overrides.keys() {
                if !matches!(field.as_str(), "head_dim" | "num_key_value_heads") {
                    config.allow_only(&setting(field), &[])?;
                }
            }
        }
        head_dim = setting("head_dim");
        kv_heads = setting("num_key_value_heads");
    }
    layer.head_dim = read_head_dim(config, &head_dim, Some(layer.head_dim))?;
    layer.num_key_value_heads = config.count(&kv_heads, Some(layer.num_key_value_heads))?;
    Ok(())
}

fn hidden_size_per_layer_input(config: &Config) -> Result<Option<usize>> {
    config.optional_count(&name("hidden_size_per_layer_input", "embedding_length_per_layer_input"))
}

/// The inputs of all the layers, concatenated: `(norm(projection(embeds)) + embed_tokens_per_layer(ids)) / √2`.
fn per_layer_inputs(loader: &mut DecoderLoader, embeds: Value) -> Result<Option<Value>> {
    let Some(size) = hidden_size_per_layer_input(&loader.checkpoint.config)? else { return Ok(None) };
    let &DecoderConfig { hidden_size, rms_norm_eps, .. } = loader.decoder;
    let total_size = size * loader.decoder.layers.len();

    let table = name("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight");
    let table = loader.vocab_matrix(&table, total_size)?;
    let projection = name("model.per_layer_model_projection", "per_layer_model_proj");
    let projection = loader.linear_weights(&projection, total_size, hidden_size, false)?;
    let norm_weight = loader.norm_weight(&name("model.per_layer_projection_norm", "per_layer_proj_norm"), size)?;
    let norm_weight = norm_weight.iter().map(|weight| weight * FRAC_1_SQRT_2).collect();

    let looked_up = loader.builder.embed(table);
    let looked_up = loader.builder.scale(looked_up, (size as f32).sqrt() * FRAC_1_SQRT_2);
    let projected = loader.builder.linear("layer inputs", embeds, projection, None);
    // Transformers divides the projection by `√hidden_size`. Before an RMSNorm, that is the same as scaling epsilon.
    let epsilon = rms_norm_eps * hidden_size as f32;
    Ok(Some(loader.builder.rms_norm(projected, norm_weight, epsilon, Some(looked_up))))
}

fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let name = |hf: &str, gguf: &str| in_layer(index, hf, gguf);
    let x = gemma2::attention_block(loader, index, x)?;

    let normed = loader.norm(&name("pre_feedforward_layernorm", "ffn_norm"), x, None)?;
    let mut hidden = loader.mlp(index, normed, None)?;
    if loader.decoder.moe.is_some() {
        let dense = loader.norm(&name("post_feedforward_layernorm_1", "post_ffw_norm_1"), hidden, None)?;
        let sparse = moe_block(loader, index, x)?;
        hidden = loader.norm(&name("post_feedforward_layernorm_2", "post_ffw_norm_2"), sparse, Some(dense))?;
    }
    let x = loader.norm(&name("post_feedforward_layernorm", "post_ffw_norm"), hidden, Some(x))?;

    let x = add_per_layer_input(loader, index, x)?;
    let layer_scalar = loader.checkpoint.vector(&name("layer_scalar", "layer_output_scale.weight"), 1)?[0];
    Ok(loader.builder.scale(x, layer_scalar))
}

/// The experts run in parallel with the dense MLP, and their router has a norm of its own.
fn moe_block(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let name = |hf: &str, gguf: &str| in_layer(index, hf, gguf);
    let &DecoderConfig { hidden_size, rms_norm_eps, .. } = loader.decoder;

    let router_scale = loader.checkpoint.vector(&name("router.scale", "ffn_gate_inp.scale"), hidden_size)?;
    let router_scale = router_scale.iter().map(|weight| weight / (hidden_size as f32).sqrt()).collect();
    let router_input = loader.builder.rms_norm(x, router_scale, rms_norm_eps, None);
    let router_logits = loader.router(&name("router.proj", "ffn_gate_inp"), router_input)?;

    let normed = loader.norm(&name("pre_feedforward_layernorm_2", "pre_ffw_norm_2"), x, None)?;
    let per_expert_scale = name("router.per_expert_scale", "ffn_down_exps.scale");
    loader.experts(index, "experts", normed, router_logits, Some(&per_expert_scale), None)
}

/// `x + norm(projection(gelu(gate(x)) × per_layer_input))`, if the model has per-layer inputs.
fn add_per_layer_input(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let size = hidden_size_per_layer_input(&loader.checkpoint.config)?;
    let (Some(all_inputs), Some(size)) = (loader.per_layer_inputs, size) else { return Ok(x) };
    let name = |hf: &str, gguf: &str| in_layer(index, hf, gguf);
    let hidden_size = loader.decoder.hidden_size;
    let input_gate = loader.linear_weights(&name("per_layer_input_gate", "inp_gate"), size, hidden_size, false)?;
    let projection = loader.linear_weights(&name("per_layer_projection", "proj"), hidden_size, size, false)?;

    let input = loader.builder.select_columns(all_inputs, index * size..(index + 1) * size);
    let input = loader.output_rows(index, input);
    let gate = loader.builder.linear("layer inputs", x, input_gate, None);
    let hidden = loader.builder.gate(input, gate, Activation::GeluTanh);
    let hidden = loader.builder.linear("layer inputs", hidden, projection, None);
    loader.norm(&name("post_per_layer_input_norm", "post_norm"), hidden, Some(x))
}
