//! LFM2 and LFM2.5, dense or MoE: a hybrid of gated short convolutions and a few layers of attention with QK norm.

use tokenmill_core::{Result, Value};

use super::{Definition, Family};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, name},
    },
    layers::{
        convolution::{ShortConvConfig, read_kernel_size},
        decoder_config::{DecoderConfig, Mixer},
        loader::{DecoderLoader, in_layer},
        mlp::Mlp,
        moe_config::MoeConfig,
    },
};

pub(super) const LFM2: Family = Family {
    names: &["lfm2"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6, "conv_L_cache": 3,
        "tie_word_embeddings": true, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1}"#,
    renames: &[
        ("output_norm.", "token_embd_norm."),
        ("model.norm.", "model.embedding_norm."),
        (".input_layernorm.", ".operator_norm."),
        (".post_attention_layernorm.", ".ffn_norm."),
        (".q_norm.", ".q_layernorm."),
        (".k_norm.", ".k_layernorm."),
        (".o_proj.", ".out_proj."),
        (".mlp.", ".feed_forward."),
        (".gate.e_score_correction_bias", ".expert_bias"),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    ],
    definition: Definition::Decoder(|checkpoint| Ok(DecoderConfig { decoder_layer, ..read_config(checkpoint)? })),
    stop_tokens: &["<|im_end|>", "<|endoftext|>"],
};

pub(super) const LFM2_MOE: Family = Family {
    names: &["lfm2_moe", "lfm2moe"],
    defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6, "conv_L_cache": 3,
        "tie_word_embeddings": true, "num_dense_layers": 2, "num_experts_per_tok": 4}"#,
    definition: Definition::Decoder(read_moe_config),
    ..LFM2
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let mut decoder = DecoderConfig::read(checkpoint)?;
    let conv = ShortConvConfig {
        kernel_size: read_kernel_size(config, &name("conv_L_cache", "shortconv.l_cache"))?,
        has_bias: config.flag(&name("conv_bias", ""), false)?,
    };
    let attention_layers = config.get(&name("full_attn_idxs", "")).and_then(|list| list.as_array());
    for (index, layer) in decoder.layers.iter_mut().enumerate() {
        let is_listed_as_conv = match config.get(&name("layer_types", "")) {
            Some(list) => list[index] == "conv",
            None => attention_layers.is_some_and(|list| !list.contains(&index.into())),
        };
        if is_listed_as_conv || layer.num_key_value_heads == 0 {
            layer.mixer = Mixer::ShortConv(conv);
        }
    }
    let rms_norm_eps = config.number(&name("norm_eps", "attention.layer_norm_rms_epsilon"), Some(1e-5))? as f32;
    Ok(DecoderConfig { rms_norm_eps, qk_norm: true, ..decoder })
}

fn read_moe_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    let mut moe = MoeConfig::read_sigmoid(config, config.flag(&name("norm_topk_prob", "expert_weights_norm"), true)?)?;
    if let Some(routing) = &mut moe.sigmoid_routing {
        routing.has_bias = config.flag(&name("use_expert_bias", ""), true)?;
        routing.epsilon = 1e-6;
    }
    let dense_layers = config.optional_count(&name("num_dense_layers", "leading_dense_block_count"))?.unwrap_or(0);
    Ok(read_config(checkpoint)?.with_moe(moe, |index| index >= dense_layers))
}

/// It is Llama's, but for the size of the MLP.
fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let x = loader.mixer_block(index, x)?;
    let normed = loader.norm(&in_layer(index, "post_attention_layernorm", "ffn_norm"), x, None)?;
    let intermediate_size = intermediate_size(&loader.checkpoint.config)?;
    loader.named_mlp(index, Mlp { module: "mlp", gguf_suffix: "", intermediate_size }, normed, Some(x))
}

/// A `config.json` may give the size that an MLP without a gate would have. GGUF has the real one.
fn intermediate_size(config: &Config) -> Result<usize> {
    let sizes = ["block_ff_dim", "intermediate_size"].map(|key| name(key, "feed_forward_length"));
    let size = config.count(config.first_present(&sizes), None)?;
    if config.format == Format::Gguf || !config.flag(&name("block_auto_adjust_ff_dim", ""), false)? {
        return Ok(size);
    }
    let size = (2 * size / 3).max(1);
    let Some(multiplier) = config.optional_number(&name("block_ffn_dim_multiplier", ""))? else { return Ok(size) };
    let multiplied = (multiplier * size as f64).clamp(1.0, u32::MAX.into()) as usize;
    Ok(multiplied.next_multiple_of(config.count(&name("block_multiple_of", ""), Some(256))?))
}
