//! Granite: Llama's layers with four multipliers, and perhaps experts. In Granite 4's hybrid models, most layers have
//! Mamba-2 in place of attention.

use tokenmill_core::{Result, Value};

use super::{Definition, Family};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, Name, name},
    },
    layers::{
        decoder_config::{DecoderConfig, Mixer, require_silu},
        loader::{DecoderLoader, in_layer},
        mamba2::{Mamba2Config, Mamba2Keys},
        mlp::Mlp,
        moe_config::MoeConfig,
        rope::Rotary,
    },
};

pub(super) const GRANITE: Family = Family {
    names: &["granite", "granitemoe"],
    defaults: r#"{"attention_multiplier": 1}"#,
    renames: &[
        (".mlp.", ".block_sparse_moe."),
        (".gate.", ".router."),
        (".router.", ".router.layer."),
        (".experts.gate_up_proj", ".input_linear.weight"),
        (".experts.down_proj", ".output_linear.weight"),
        (".shared_mlp.gate_up_proj.", ".shared_mlp.input_linear."),
        (".shared_mlp.down_proj.", ".shared_mlp.output_linear."),
        // Without routed experts, Granite 4's shared expert is the layer's MLP. Only the converters give it the usual name.
        (".block_sparse_moe.gate_up_proj.", ".shared_mlp.input_linear."),
        (".block_sparse_moe.down_proj.", ".shared_mlp.output_linear."),
    ],
    definition: Definition::Decoder(|checkpoint| read_config(checkpoint, true)),
    stop_tokens: &["<|end_of_text|>"],
};

pub(super) const GRANITE_MOE_HYBRID: Family = Family {
    names: &["granitemoehybrid", "granitehybrid"],
    defaults: r#"{"attention_multiplier": 1, "num_local_experts": 8, "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4, "mamba_conv_bias": true}"#,
    definition: Definition::Decoder(read_hybrid_config),
    ..GRANITE
};

const MAMBA_KEYS: Mamba2Keys = Mamba2Keys {
    num_heads: "mamba_n_heads",
    state_size: "mamba_d_state",
    n_groups: &["mamba_n_groups"],
    conv_kernel: &["mamba_d_conv"],
    conv_bias: &["mamba_conv_bias"],
    proj_bias: "mamba_proj_bias",
};

fn shared_size() -> Name {
    name("shared_intermediate_size", "expert_shared_feed_forward_length")
}

/// `folder_has_rope` is what a `config.json` says. llama.cpp's converter stores that switch in `rope.scaling.finetuned`.
fn read_config(checkpoint: &Checkpoint, folder_has_rope: bool) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    require_silu(config, "hidden_act")?;
    let has_rope = config.flag(&name("", "rope.scaling.finetuned"), folder_has_rope)?;
    let mut decoder = if has_rope {
        DecoderConfig { gguf_permutes_qk: true, ..DecoderConfig::read_common(checkpoint, Rotary::Full)? }
    } else {
        DecoderConfig { keeps_qk_permuted: true, ..DecoderConfig::read_without_rope(checkpoint)? }
    };

    if config.optional_count(&name("num_local_experts", "expert_count"))?.is_some() {
        let moe = MoeConfig::read_sized(config, &name("intermediate_size", "feed_forward_length"), true)?;
        decoder =
            decoder.with_moe(moe.with_shared_expert("shared_mlp", config.optional_count(&shared_size())?), |_| true);
    } else if config.optional_count(&shared_size())?.is_some() {
        decoder.decoder_layer = shared_mlp_layer;
    }

    let factor = |hf: &str, gguf: &str| -> Result<Option<f32>> {
        Ok(config.optional_number(&name(hf, gguf))?.map(|factor| factor as f32))
    };
    Ok(DecoderConfig {
        embedding_scale: factor("embedding_multiplier", "embedding_scale")?.unwrap_or(1.0),
        scales_input_embeds: true,
        residual_multiplier: factor("residual_multiplier", "residual_scale")?.unwrap_or(1.0),
        logits_scaling: factor("logits_scaling", "logit_scale")?.unwrap_or(1.0),
        attention_scale: factor("attention_multiplier", "attention.scale")?,
        ..decoder
    })
}

fn read_hybrid_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let has_rope = config.get(&name("position_embedding_type", "")).is_some_and(|kind| kind == "rope");
    let mut decoder = read_config(checkpoint, has_rope || config.format == Format::Gguf)?;
    let inner_size = config.count(&name("mamba_expand", ""), Some(2))? * decoder.hidden_size;
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        if layer.num_key_value_heads == 0 || is_listed_as_mamba(config, index) {
            layer.mixer = Mixer::Mamba2(Mamba2Config::read(config, &MAMBA_KEYS, inner_size)?);
        }
    }
    Ok(decoder)
}

/// In a `config.json` that does not list its layers, all are Mamba-2.
fn is_listed_as_mamba(config: &Config, index: usize) -> bool {
    let lists = ["layer_types", "layers_block_type"].map(|key| name(key, ""));
    match config.get(config.first_present(&lists)) {
        Some(list) => list[index] == "mamba" || list[index] == "linear_attention",
        None => config.format == Format::HuggingFace,
    }
}

/// A layer without routed experts, in which the shared expert is the whole MLP.
fn shared_mlp_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let x = loader.mixer_block(index, x)?;
    let normed = loader.norm(&in_layer(index, "post_attention_layernorm", "ffn_norm"), x, None)?;
    let intermediate_size = loader.checkpoint.config.count(&shared_size(), None)?;
    loader.named_mlp(index, Mlp { module: "mlp", gguf_suffix: "", intermediate_size }, normed, Some(x))
}
