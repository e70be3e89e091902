//! Ministral 3 and Devstral 2: Mistral's layers, with queries that are scaled by their position.
//!
//! GGUF calls it `mistral3`, and has the text model of Mistral Small 3 under that name too.

use tokenmill_core::{Result, RopeConfig};

use super::{
    Definition, Family,
    mistral::{self, MISTRAL},
};
use crate::{
    checkpoint::Checkpoint,
    layers::{decoder_config::DecoderConfig, rope},
};

pub(super) const MINISTRAL3: Family = Family {
    names: &["ministral3", "mistral3"],
    defaults: r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
        "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}}"#,
    definition: Definition::Decoder(read_config),
    ..MISTRAL
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let mut decoder = mistral::read_config(checkpoint)?;
    let llama4_scaling = rope::llama4_scaling(checkpoint, decoder.context)?;
    // RoPE covers the whole head, so it can apply that factor.
    if let Some(key_rope) = decoder.layers[0].rope.as_deref().filter(|_| llama4_scaling.is_some()) {
        decoder.query_rope = Some(RopeConfig { llama4_scaling, ..key_rope.clone() }.into());
    }
    Ok(decoder)
}
