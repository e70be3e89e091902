//! Gemma 3: Gemma 2's layers with QK norm, and with a RoPE of their own in the sliding-window layers.
//!
//! EmbeddingGemma is the same without the causal mask.

use tokenmill_core::Result;

use super::{Definition, Family, gemma2};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{
        decoder_config::DecoderConfig,
        decoder_pooling::is_bidirectional,
        rope::{self, Rotary},
    },
};

pub(super) const GEMMA3: Family = Family {
    names: &["gemma3", "gemma3_text", "gemma-embedding"],
    defaults: r#"{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": true}"#,
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<eos>", "<end_of_turn>"],
};

/// By default, every sixth layer is full attention.
const SLIDING_WINDOW_PATTERN: usize = 6;

const LAYERS_OF_27B: usize = 62;

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let mut decoder = read_common_config(checkpoint, Rotary::Full)?;
    decoder.is_bidirectional = is_bidirectional(&checkpoint.config);
    let local_rope = rope::local(checkpoint, decoder.layers[0].head_dim, decoder.context)?;
    for layer in &mut decoder.layers {
        layer.has_bidirectional_images = true;
        if layer.sliding_window.is_some() {
            layer.rope = Some(local_rope.clone());
        }
    }
    gemma2::with_gemma2_layers(decoder, checkpoint, LAYERS_OF_27B)
}

/// The part of the config that Gemma 4 shares.
pub(super) fn read_common_config(checkpoint: &Checkpoint, rotary: Rotary) -> Result<DecoderConfig> {
    let config = &checkpoint.config;

    // The pattern is either a period or a list with a flag for each layer.
    let patterns =
        [name("sliding_window_pattern", "attention.sliding_window_pattern"), name("_sliding_window_pattern", "")];
    let period = if config.get(&patterns[0]).is_some_and(|pattern| pattern.is_array()) {
        SLIDING_WINDOW_PATTERN
    } else {
        config.count(config.first_present(&patterns), Some(SLIDING_WINDOW_PATTERN))?
    };
    Ok(DecoderConfig { qk_norm: true, ..gemma2::read_common_config(checkpoint, rotary, period)? })
}
