//! The indexer of Qwen4's sparse attention, which picks the blocks of positions that each token attends to.

use tokenmill_core::{CausalConv, Result, RopeConfig, SPARSE_BLOCK_LENS, SelectedBlocks, Value, ensure, error};

use super::{
    decoder_config::DecoderConfig,
    limits::read_head_dim,
    loader::{DecoderLoader, in_layer, slice_outputs},
};
use crate::checkpoint::config::{Config, name};

#[derive(Clone, Copy)]
pub(crate) struct IndexerConfig {
    heads: usize,
    head_dim: usize,
    /// The most positions in the selected blocks together.
    budget: usize,
    /// `indexer_compress_ratio`.
    block_len: usize,
}

impl IndexerConfig {
    pub fn read(config: &Config) -> Result<Self> {
        config.allow_only(&name("indexer_kv_heads", ""), &[1.into()])?;
        let ratio = name("indexer_compress_ratio", "");
        config.allow_only(&ratio, &SPARSE_BLOCK_LENS.map(Into::into))?;
        let block_len = config.count(&ratio, None)?;
        let budget = config.count(&name("indexer_budget", ""), None)?;
        ensure!(
            budget.is_multiple_of(block_len),
            Model,
            "`indexer_budget` is {budget}, which is not whole blocks of {block_len}; download the model again"
        );
        let heads = config.count(&name("indexer_n_heads", ""), None)?;
        Ok(Self { heads, head_dim: read_head_dim(config, &name("indexer_head_dim", ""), None)?, budget, block_len })
    }
}

impl DecoderLoader<'_> {
    /// A block's key is the mean of its tokens' keys, normalized and then rotated by its first position.
    pub(super) fn indexer(&mut self, index: usize, config: IndexerConfig, input: Value) -> Result<SelectedBlocks> {
        let name = |module: &str| in_layer(index, &format!("self_attn.indexer.{module}"), "");
        let &DecoderConfig { hidden_size, rms_norm_eps, context, .. } = self.decoder;
        let IndexerConfig { heads, head_dim, budget, block_len } = config;
        let rope = self.decoder.layers[index].rope.as_ref().filter(|rope| 2 * rope.frequencies.len() <= head_dim);
        let rope =
            rope.ok_or_else(|| error!(Model, "`indexer_head_dim` is too small for RoPE; download the model again"))?;

        // It is small and only decides which blocks are seen, so it is not quantized, like a router.
        let query_size = heads * head_dim;
        let qk_proj =
            self.checkpoint.linear_weights(&name("index_qk_proj"), query_size + head_dim, hidden_size, false, None)?;
        let qk_proj = [0..query_size, query_size..query_size + head_dim].map(|rows| slice_outputs(&qk_proj, rows));
        let [query, key] = self.builder.linears("indexer inputs", input, qk_proj);

        let query = self.builder.rms_norm(query, self.norm_weight(&name("q_layernorm"), head_dim)?, rms_norm_eps, None);
        let query = self.builder.rope(query, head_dim, rope);

        // Each token gets the key of the block that would end with it.
        let mean =
            CausalConv { taps: vec![(block_len as f32).recip(); block_len * head_dim], bias: None, has_silu: false };
        let key = self.builder.causal_conv1d(key, mean);
        let key = self.builder.rms_norm(key, self.norm_weight(&name("k_layernorm"), head_dim)?, rms_norm_eps, None);
        let key =
            self.builder.rope(key, head_dim, &RopeConfig { position_lag: block_len - 1, ..(**rope).clone() }.into());

        let indices = self.builder.indexer(query, key, block_len, budget.min(context).div_ceil(block_len));
        Ok(SelectedBlocks { indices, block_len })
    }
}
