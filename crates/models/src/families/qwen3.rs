//! Qwen3: Llama's layers with QK norm.

use tokenmill_core::Result;

use super::{
    Definition, Family,
    qwen2::{self, QWEN2},
};
use crate::{checkpoint::Checkpoint, layers::decoder_config::DecoderConfig};

pub(super) const QWEN3: Family = Family { names: &["qwen3"], definition: Definition::Decoder(read_config), ..QWEN2 };

pub(super) fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    Ok(DecoderConfig { qk_norm: true, ..qwen2::read_common_config(checkpoint)? })
}
