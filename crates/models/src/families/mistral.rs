//! Mistral: Llama's layers with sliding-window attention. GGUF calls it `llama`.

use tokenmill_core::Result;

use super::{Definition, Family};
use crate::{
    checkpoint::Checkpoint,
    layers::decoder_config::{DecoderConfig, EVERY_LAYER},
};

pub(super) const MISTRAL: Family = Family {
    names: &["mistral", "ministral"],
    defaults: r#"{"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}"#,
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["</s>"],
};

pub(super) fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let decoder = DecoderConfig { gguf_permutes_qk: true, ..DecoderConfig::read(checkpoint)? };
    decoder.with_sliding_window(&checkpoint.config, EVERY_LAYER)
}
