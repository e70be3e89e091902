//! Gemma 4: Gemma 3's layers with two head sizes, shared keys and values, an input for each layer, and perhaps experts.

use std::{collections::HashMap, f32::consts::FRAC_1_SQRT_2};

use tokenmill_core::{Activation, Result, Value, ensure, error};

use super::{Family, Kind, gemma3};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, Name, name},
    },
    layers::{
        decoder::{Decoder, Layer},
        decoder_layer::{Loader, part},
        experts::Experts,
        limits::head_size,
        rope::{self, Turns},
    },
};

pub(super) const GEMMA4: Family = Family {
    names: &["gemma4", "gemma4_text"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
        "sliding_window": 512, "hidden_size_per_layer_input": 256, "tie_word_embeddings": true, "rope_parameters":
        {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    kind: Kind::Decoder(describe),
    stop_tokens: &["<eos>", "<turn|>", "<|tool_response>"],
};

/// The releases with no towers for other media. Their text model has no input for each layer, and other defaults.
pub(super) const GEMMA4_UNIFIED: Family = Family {
    names: &["gemma4", "gemma4_unified", "gemma4_unified_text"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 262144,
        "sliding_window": 1024, "tie_word_embeddings": true, "rope_parameters":
        {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    ..GEMMA4
};

/// A layer whose keys and values others may read, with their heads and head size.
type Lender = Option<(usize, (usize, usize))>;

fn describe(checkpoint: &Checkpoint) -> Result<Decoder> {
    describe_layers(checkpoint, None)
}

/// All the layers of a drafter read the model's last keys and values of their kind.
pub(super) fn describe_assistant(checkpoint: &Checkpoint, model: &Decoder) -> Result<Decoder> {
    let last = |is_global: bool| {
        let index =
            model.layers.iter().rposition(|layer| layer.lender.is_none() && layer.window.is_none() == is_global)?;
        Some((index, (model.layers[index].kv_heads, model.layers[index].head_size)))
    };
    describe_layers(checkpoint, Some([false, true].map(last)))
}

fn describe_layers(checkpoint: &Checkpoint, lent: Option<[Lender; 2]>) -> Result<Decoder> {
    let (config, mut decoder) = (&checkpoint.config, gemma3::shared(checkpoint, Turns::Part)?);
    let (context, count) = (decoder.context, decoder.layers.len());
    if let (None, Format::Folder, Some(last)) =
        (config.get(&name("layer_types", "")), config.format, decoder.layers.last_mut())
    {
        last.window = None;
    }
    let owners = count.saturating_sub(
        config.optional_count(&name("num_kv_shared_layers", "attention.shared_kv_layers"))?.unwrap_or(0),
    );
    let (mut rotations, mut lenders) = (HashMap::new(), lent.unwrap_or_default());
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        let is_global = layer.window.is_none();
        read_heads(checkpoint, index, layer)?;
        let rope_config = match is_global {
            true => rope::global(checkpoint, layer.head_size, context, Turns::Part)?.rope_config,
            false => rope::local(checkpoint, layer.head_size, context)?,
        };
        layer.rope_config = Some(rotations.entry((is_global, layer.head_size)).or_insert(rope_config).clone());
        let (lender, shape) = (&mut lenders[usize::from(is_global)], (layer.kv_heads, layer.head_size));
        if lent.is_none() && index < owners {
            *lender = Some((index, shape));
            continue;
        }
        layer.lender = lender.filter(|lender| lender.1 == shape).map(|(index, _)| index);
        if lent.is_some() {
            let remedy = "use the drafter of this very model";
            ensure!(
                layer.lender.is_some(),
                InvalidInput,
                "the model has no keys that layer {index} can read; {remedy}"
            );
        } else {
            let remedy = "check `num_kv_shared_layers`";
            ensure!(layer.lender.is_some(), Model, "no earlier layer has keys that layer {index} can share; {remedy}");
            layer.widening += usize::from(config.flag(&name("use_double_wide_mlp", ""), false)?);
        }
    }
    let has_experts =
        config.flag(&name("enable_moe_block", ""), config.optional_count(&name("", "expert_count"))?.is_some())?;
    let experts = has_experts.then(|| Experts::read(config, true)).transpose()?;
    Ok(Decoder { layer, prelude: layer_inputs, experts, attention_scale: Some(1.0), value_norms: true, ..decoder })
}

/// Newer configs give the heads of global layers in `per_layer_config`, and older ones in settings of their own.
fn read_heads(checkpoint: &Checkpoint, index: usize, layer: &mut Layer) -> Result<()> {
    let (config, is_global) = (&checkpoint.config, layer.window.is_none());
    // GGUF has no such setting, and only lacks the tensor.
    let lacks_values =
        checkpoint.is_converted && !checkpoint.has(&part(index, "self_attn.v_proj.weight", "attn_v.weight"));
    layer.key_is_value = is_global && config.flag(&name("attention_k_eq_v", ""), lacks_values)?;
    let mut sizes = match is_global {
        true => name("global_head_dim", "attention.key_length"),
        false => name("head_dim", "attention.key_length_swa"),
    };
    let mut heads = name(if layer.key_is_value { "num_global_key_value_heads" } else { "" }, "");
    if let Some(layers) = config.get(&name("per_layer_config", "")) {
        let layers =
            layers.as_object().ok_or_else(|| error!(Model, "`per_layer_config` must be an object; repair it"))?;
        let (key, own) = layers.iter().find(|(key, _)| key.parse() == Ok(index)).unzip();
        let setting = |setting: &str| name(format!("per_layer_config.{}.{setting}", key.map_or("", |key| key)), "");
        for other in own.and_then(|own| own.as_object()).into_iter().flat_map(|own| own.keys()) {
            if !matches!(&**other, "head_dim" | "num_key_value_heads") {
                config.allow_only(&setting(other), &[])?;
            }
        }
        (sizes, heads) = (setting("head_dim"), setting("num_key_value_heads"));
    }
    layer.head_size = head_size(config, &sizes, Some(layer.head_size))?;
    layer.kv_heads = config.count(&heads, Some(layer.kv_heads))?;
    Ok(())
}

fn input_size(config: &Config) -> Result<Option<usize>> {
    config.optional_count(&name("hidden_size_per_layer_input", "embedding_length_per_layer_input"))
}

/// The inputs of all the layers, side by side: the sum, over √2, of a projection of the embedding and a second one.
fn layer_inputs(loader: &mut Loader, embedded: Value) -> Result<Option<Value>> {
    let Some(size) = input_size(&loader.checkpoint.config)? else { return Ok(None) };
    let (&Decoder { width, epsilon, .. }, all) = (loader.decoder, size * loader.decoder.layers.len());
    let table = loader.table(&name("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"), all)?;
    let map = loader.affine(&name("model.per_layer_model_projection", "per_layer_model_proj"), all, width, false)?;
    let scale = loader.scale(&name("model.per_layer_projection_norm", "per_layer_proj_norm"), size)?;
    let looked_up = loader.builder.embed(table);
    let looked_up = loader.builder.scale(looked_up, (size as f32).sqrt() * FRAC_1_SQRT_2);
    let [projected] = loader.builder.linear("layer inputs", embedded, [map], None);
    // The projection is divided by the root of the width, which a norm feels only through its epsilon.
    let scale = scale.iter().map(|weight| weight * FRAC_1_SQRT_2).collect();
    Ok(Some(loader.builder.norm(projected, scale, epsilon * width as f32, Some(looked_up))))
}

fn layer(loader: &mut Loader, index: usize, x: Value) -> Result<Value> {
    let part = |folder: &str, gguf: &str| part(index, folder, gguf);
    let (x, mut result) = gemma3::first_parts(loader, index, x)?;
    if loader.decoder.experts.is_some() {
        let dense = loader.norm(&part("post_feedforward_layernorm_1", "post_ffw_norm_1"), result, None)?;
        let mixed = experts(loader, index, x, part)?;
        result = loader.norm(&part("post_feedforward_layernorm_2", "post_ffw_norm_2"), mixed, Some(dense))?;
    }
    let mut x = loader.norm(&part("post_feedforward_layernorm", "post_ffw_norm"), result, Some(x))?;
    if let Some((inputs, size)) = loader.prelude.zip(input_size(&loader.checkpoint.config)?) {
        let width = loader.decoder.width;
        let gate = loader.affine(&part("per_layer_input_gate", "inp_gate"), size, width, false)?;
        let output = loader.affine(&part("per_layer_projection", "proj"), width, size, false)?;
        let own = loader.builder.select_columns(inputs, index * size..(index + 1) * size);
        let (own, [gate]) = (loader.wanted(index, own), loader.builder.linear("layer inputs", x, [gate], None));
        let own = loader.builder.gate(own, gate, Activation::GeluTanh);
        let [own] = loader.builder.linear("layer inputs", own, [output], None);
        x = loader.norm(&part("post_per_layer_input_norm", "post_norm"), own, Some(x))?;
    }
    let factor = loader.checkpoint.vector(&part("layer_scalar", "layer_output_scale.weight"), 1)?[0];
    Ok(loader.builder.scale(x, factor))
}

/// They run beside the dense part, and their router sees the stream through a norm of its own.
fn experts(loader: &mut Loader, index: usize, x: Value, part: impl Fn(&str, &str) -> Name) -> Result<Value> {
    let &Decoder { width, epsilon, .. } = loader.decoder;
    let scale = loader.checkpoint.vector(&part("router.scale", "ffn_gate_inp.scale"), width)?;
    let seen =
        loader.builder.norm(x, scale.iter().map(|weight| weight / (width as f32).sqrt()).collect(), epsilon, None);
    let scores = loader.route(&part("router.proj", "ffn_gate_inp"), seen)?;
    let input = loader.norm(&part("pre_feedforward_layernorm_2", "pre_ffw_norm_2"), x, None)?;
    loader.experts(
        index,
        "experts",
        [input, scores],
        Some(&part("router.per_expert_scale", "ffn_down_exps.scale")),
        None,
    )
}
