//! Mistral: Llama's layers with a sliding window. GGUF calls it `llama`.

use super::{Family, Kind};
use crate::layers::decoder::Decoder;

pub(super) const MISTRAL: Family = Family {
    names: &["mistral", "ministral"],
    defaults: r#"{"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}"#,
    kind: Kind::Decoder(|checkpoint| {
        Decoder { interleaved_heads: true, ..Decoder::read(checkpoint)? }.with_window(&checkpoint.config, usize::MAX)
    }),
    stop_tokens: &["</s>"],
};
