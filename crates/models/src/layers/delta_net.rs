//! The Gated DeltaNet mixer (linear attention) of Qwen3-Next and its successors.

use std::ops::Range;

use tokenmill_core::{Activation, GatedDeltaNet, LinearWeights, Lora, Result, Value, ensure};

use super::{
    convolution::{ConvWeights, read_kernel_size},
    decoder_config::DecoderConfig,
    limits::read_head_dim,
    loader::{DecoderLoader, in_layer, slice_outputs, strided_outputs},
};
use crate::checkpoint::config::{Config, Name, name};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DeltaNetConfig {
    pub num_k_heads: usize,
    pub num_v_heads: usize,
    pub head_k_dim: usize,
    pub head_v_dim: usize,
    pub conv_kernel_size: usize,
    /// The activation of the gate on the output.
    pub output_gate: Activation,
    /// Qwen3-Next's layout, in which the input projections are fused key head by key head.
    pub is_grouped_by_key_head: bool,
    /// Whether a GGUF converter has reordered the value heads. Only Ollama's files say so.
    pub are_v_heads_reordered: Option<bool>,
}

impl DeltaNetConfig {
    pub fn read(config: &Config) -> Result<Self> {
        let num_k_heads = config.count(&name("linear_num_key_heads", "ssm.group_count"), None)?;
        let num_v_heads = config.count(&name("linear_num_value_heads", "ssm.time_step_rank"), None)?;
        let head_k_dim = read_head_dim(config, &name("linear_key_head_dim", "ssm.state_size"), None)?;
        let gguf_v_dim = config.optional_count(&name("", "ssm.inner_size"))?.map(|size| size.div_ceil(num_v_heads));
        let head_v_dim = read_head_dim(config, &name("linear_value_head_dim", ""), gguf_v_dim)?;
        ensure!(
            num_v_heads.is_multiple_of(num_k_heads),
            Model,
            "{num_v_heads} value heads cannot share {num_k_heads} key heads evenly"
        );
        Ok(Self {
            num_k_heads,
            num_v_heads,
            head_k_dim,
            head_v_dim,
            conv_kernel_size: read_kernel_size(config, &name("linear_conv_kernel_dim", "ssm.conv_kernel"))?,
            output_gate: Activation::Silu,
            is_grouped_by_key_head: false,
            are_v_heads_reordered: config.get(&name("", "ssm.v_head_reordered")).and_then(|flag| flag.as_bool()),
        })
    }

    fn key_dim(&self) -> usize {
        self.num_k_heads * self.head_k_dim
    }

    fn value_dim(&self) -> usize {
        self.num_v_heads * self.head_v_dim
    }

    /// For each of `len` values of the value heads, its place in the other order of those heads.
    fn other_head_order(&self, is_tiled: bool, len: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        let per_key_head = self.num_v_heads / self.num_k_heads;
        let (inner, outer) = if is_tiled { (self.num_k_heads, per_key_head) } else { (per_key_head, self.num_k_heads) };
        let head_len = len / self.num_v_heads;
        (0..len).map(move |index| {
            let head = index / head_len;
            (head % inner * outer + head / inner) * head_len + index % head_len
        })
    }

    /// The channels of the convolution: the queries, the keys and the values.
    fn channels(&self) -> [Range<usize>; 3] {
        let key_dim = self.key_dim();
        [0..key_dim, key_dim..2 * key_dim, 2 * key_dim..2 * key_dim + self.value_dim()]
    }
}

fn module(index: usize, hf: &str, gguf: &str) -> Name {
    in_layer(index, &format!("linear_attn.{hf}"), gguf)
}

/// Splits a fused projection in which parts of these lengths repeat in turns.
fn split_repeating<const N: usize>(fused: &LinearWeights, lens: [usize; N]) -> [LinearWeights; N] {
    let mut start = 0;
    lens.map(|len| {
        start += len;
        strided_outputs(fused, start - len..start, lens.iter().sum())
    })
}

impl DecoderLoader<'_> {
    pub(super) fn gated_delta_net(
        &mut self,
        index: usize,
        config: DeltaNetConfig,
        input: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let name = |hf: &str, gguf: &str| module(index, hf, gguf);
        let checkpoint = self.checkpoint;
        let &DecoderConfig { hidden_size, rms_norm_eps, .. } = self.decoder;
        let DeltaNetConfig { num_k_heads, num_v_heads, head_k_dim, head_v_dim, .. } = config;

        // From Qwen3.5 on, GGUF converters reorder the value heads, so that the key heads are tiled (0 1 0 1) and not
        // interleaved (0 0 1 1).
        let is_tiled =
            config.are_v_heads_reordered.unwrap_or(checkpoint.is_converted && !config.is_grouped_by_key_head);
        let is_reordered = |lora: &Lora| is_tiled != (checkpoint.is_from_gguf(lora) && !config.is_grouped_by_key_head);

        let [q, k, v, z] = self.qkvz_weights(index, config)?;
        let [b, a] = self.beta_alpha_weights(index, config)?;
        let mut projections = [q, k, v, z, a, b];
        for (part, (linear, loras)) in projections.iter_mut().zip(self.input_loras(index, config)?).enumerate() {
            let has_value_heads = part >= 2;
            linear.loras = loras;
            for lora in linear.loras.iter_mut().filter(|lora| has_value_heads && is_reordered(lora)) {
                *lora = lora.select_rows(config.other_head_order(is_tiled, lora.rows()));
            }
        }
        let [query, key, value, gate, decay, beta] = self.builder.linears("delta inputs", input, projections);

        let [q_channels, k_channels, v_channels] = config.channels();
        let conv1d = name("conv1d", "ssm_conv1d");
        let conv1d = ConvWeights::read(checkpoint, &conv1d, v_channels.end, config.conv_kernel_size, false)?;
        let query = self.builder.causal_conv1d(query, conv1d.with_silu(q_channels));
        let key = self.builder.causal_conv1d(key, conv1d.with_silu(k_channels));
        let value = self.builder.causal_conv1d(value, conv1d.with_silu(v_channels));

        // An L2 norm is an RMSNorm divided by `√dim`. Queries are then scaled by `1 / √dim` once more.
        let dim = head_k_dim as f32;
        let query = self.builder.rms_norm(query, vec![dim.recip(); head_k_dim], 1e-6 / dim, None);
        let key = self.builder.rms_norm(key, vec![dim.sqrt().recip(); head_k_dim], 1e-6 / dim, None);

        let key_head_of = |head: usize| if is_tiled { head % num_k_heads } else { head / (num_v_heads / num_k_heads) };
        let delta_net = GatedDeltaNet {
            key_size: head_k_dim,
            value_size: head_v_dim,
            key_heads: (0..num_v_heads).map(key_head_of).collect(),
            rates: self.decay_rates(&name("A_log", "ssm_a"), num_v_heads)?,
            biases: checkpoint.vector(&name("dt_bias", "ssm_dt.bias"), num_v_heads)?,
        };
        let x = self.builder.gated_delta_rule([query, key, value, decay, beta], delta_net);

        // This is the model's only norm whose weights are not zero-centered.
        let norm_weight = checkpoint.vector(&name("norm.weight", "ssm_norm.weight"), head_v_dim)?;
        let x = self.builder.rms_norm(x, norm_weight, rms_norm_eps, None);
        let x = self.builder.gate(x, gate, config.output_gate);
        let x = self.output_rows(index, x);
        let mut out_proj = self.linear_weights(&name("out_proj", "ssm_out"), hidden_size, config.value_dim(), false)?;
        for lora in out_proj.loras.iter_mut().filter(|lora| is_reordered(lora)) {
            *lora = lora.select_columns(config.other_head_order(is_tiled, lora.columns()));
        }
        Ok(self.builder.linear("delta output", x, out_proj, residual))
    }

    /// The updates of the query, the key, the value, the output gate, the decay and beta. An adapter may have them in any
    /// of the layouts that models have.
    fn input_loras(&self, index: usize, config: DeltaNetConfig) -> Result<[Vec<Lora>; 6]> {
        let name = |hf: &str, gguf: &str| module(index, hf, gguf);
        let (key_dim, value_dim) = (config.key_dim(), config.value_dim());
        let DeltaNetConfig { num_k_heads: groups, num_v_heads: heads, .. } = config;
        let qkvz = [key_dim, key_dim, value_dim, value_dim];

        let [q, k, v] = self.split_loras(&name("in_proj_qkv", "attn_qkv"), [key_dim, key_dim, value_dim], 1)?;
        let [z] = self.split_loras(&name("in_proj_z", "attn_gate"), [value_dim], 1)?;
        let [a] = self.split_loras(&name("in_proj_a", "ssm_alpha"), [heads], 1)?;
        let [b] = self.split_loras(&name("in_proj_b", "ssm_beta"), [heads], 1)?;
        let mut loras = [q, k, v, z, a, b];
        for (module, repeats) in [(name("in_proj_qkvz", "ssm_in"), groups), (name("in_proj_qkv_z", "attn_qkv_gate"), 1)]
        {
            for (all, more) in
                loras.iter_mut().zip(self.split_loras(&module, qkvz.map(|len| len / repeats), repeats)?)
            {
                all.extend(more);
            }
        }
        for (module, repeats) in [(name("in_proj_ba", "ssm_ba"), groups), (name("in_proj_b_a", "ssm_beta_alpha"), 1)] {
            let [beta, decay] = self.split_loras(&module, [heads / repeats; 2], repeats)?;
            loras[4].extend(decay);
            loras[5].extend(beta);
        }
        Ok(loras)
    }

    /// The projections of the query, the key, the value and the output gate.
    fn qkvz_weights(&self, index: usize, config: DeltaNetConfig) -> Result<[LinearWeights; 4]> {
        let load = |name: &Name, rows: usize| self.base_weights(name, rows, false);
        let (key_dim, value_dim) = (config.key_dim(), config.value_dim());
        let conv_dim = 2 * key_dim + value_dim;

        // All but the first GGUF converters take this one apart.
        let grouped = module(index, "in_proj_qkvz", "ssm_in");
        if config.is_grouped_by_key_head && (self.has_module(&grouped) || !self.checkpoint.has_gguf_names()) {
            let lens = [key_dim, key_dim, value_dim, value_dim].map(|len| len / config.num_k_heads);
            return Ok(split_repeating(&load(&grouped, conv_dim + value_dim)?, lens));
        }
        // Newer ones join the two projections that it became.
        let joined = module(index, "in_proj_qkv_z", "attn_qkv_gate");
        if self.checkpoint.has_gguf_names() && self.has_module(&joined) {
            return Ok(split_repeating(
                &load(&joined, conv_dim + value_dim)?,
                [key_dim, key_dim, value_dim, value_dim],
            ));
        }
        let qkv = load(&module(index, "in_proj_qkv", "attn_qkv"), conv_dim)?;
        let [q, k, v] = config.channels().map(|channels| slice_outputs(&qkv, channels));
        Ok([q, k, v, load(&module(index, "in_proj_z", "attn_gate"), value_dim)?])
    }

    /// These two projections are tiny, and their errors build up in the recurrent state, so they are not quantized.
    fn beta_alpha_weights(&self, index: usize, config: DeltaNetConfig) -> Result<[LinearWeights; 2]> {
        let load = |name: &Name, rows| self.checkpoint.base_weights(name, rows, self.decoder.hidden_size, false, None);
        let heads = config.num_v_heads;
        if config.is_grouped_by_key_head {
            let grouped = load(&module(index, "in_proj_ba", "ssm_ba"), 2 * heads)?;
            return Ok(split_repeating(&grouped, [heads / config.num_k_heads; 2]));
        }
        let joined = module(index, "in_proj_b_a", "ssm_beta_alpha");
        if self.checkpoint.has_gguf_names() && self.has_module(&joined) {
            return Ok(split_repeating(&load(&joined, 2 * heads)?, [heads; 2]));
        }
        let alpha = load(&module(index, "in_proj_a", "ssm_alpha"), heads)?;
        Ok([load(&module(index, "in_proj_b", "ssm_beta"), heads)?, alpha])
    }
}
