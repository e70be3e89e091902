//! The Mamba-2 mixer: a projection, a short convolution, a selective scan and a gated norm.

use tokenmill_core::{Activation, Mamba2, Result, Value, ensure, error};

use super::{
    convolution::{ConvWeights, read_kernel_size},
    limits::read_head_dim,
    loader::{DecoderLoader, in_layer, slice_outputs},
};
use crate::checkpoint::config::{Config, Name, name};

/// What a family calls Mamba-2's settings in `config.json`. Where it has had several names for one, the first wins.
pub(crate) struct Mamba2Keys {
    pub num_heads: &'static str,
    pub state_size: &'static str,
    pub n_groups: &'static [&'static str],
    pub conv_kernel: &'static [&'static str],
    pub conv_bias: &'static [&'static str],
    pub proj_bias: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mamba2Config {
    num_heads: usize,
    head_dim: usize,
    state_size: usize,
    n_groups: usize,
    conv_kernel: usize,
    conv_bias: bool,
    proj_bias: bool,
    time_step_limit: [f32; 2],
}

impl Mamba2Config {
    /// `inner_size` is the width of all heads together. A GGUF file gives its own.
    pub fn read(config: &Config, keys: &Mamba2Keys, inner_size: usize) -> Result<Self> {
        let setting = |keys: &[&str], gguf: &str| -> Name {
            config.first_present(&Vec::from_iter(keys.iter().map(|&key| name(key, gguf)))).clone()
        };
        let num_heads = config.count(&name(keys.num_heads, "ssm.time_step_rank"), None)?;
        let inner_size = config.count(&name("", "ssm.inner_size"), Some(inner_size))?;
        let n_groups = config.count(&setting(keys.n_groups, "ssm.group_count"), None)?;
        ensure!(
            inner_size.is_multiple_of(num_heads) && num_heads.is_multiple_of(n_groups),
            Model,
            "a Mamba-2 layer of width {inner_size} cannot have {num_heads} heads in {n_groups} groups; download the \
             model again"
        );
        Ok(Self {
            num_heads,
            head_dim: inner_size / num_heads,
            state_size: read_head_dim(config, &name(keys.state_size, "ssm.state_size"), None)?,
            n_groups,
            conv_kernel: read_kernel_size(config, &setting(keys.conv_kernel, "ssm.conv_kernel"))?,
            conv_bias: config.flag(&setting(keys.conv_bias, ""), false)?,
            proj_bias: config.flag(&name(keys.proj_bias, ""), false)?,
            time_step_limit: read_time_step_limit(config, &setting(&["mamba_dt_limit", "time_step_limit"], ""))?,
        })
    }
}

fn read_time_step_limit(config: &Config, setting: &Name) -> Result<[f32; 2]> {
    let Some(pair) = config.get(setting) else { return Ok([0.0, f32::INFINITY]) };
    // Transformers writes infinity as an object.
    let number = |index: usize| {
        let is_infinite = pair[index]["__float__"] == "Infinity";
        if is_infinite { Some(f32::INFINITY) } else { pair[index].as_f64().map(|number| number as f32) }
    };
    match [number(0), number(1)] {
        [Some(least), Some(most)] if least <= most => Ok([least, most]),
        _ => Err(error!(Model, "{} must be a lower and an upper limit; repair that file", config.describe(setting))),
    }
}

impl DecoderLoader<'_> {
    pub(super) fn mamba2(
        &mut self,
        index: usize,
        config: Mamba2Config,
        input: Value,
        residual: Option<Value>,
    ) -> Result<Value> {
        let name = |hf: &str, gguf: &str| in_layer(index, &format!("mamba.{hf}"), gguf);
        let checkpoint = self.checkpoint;
        let hidden_size = self.decoder.hidden_size;
        let Mamba2Config { num_heads, head_dim, state_size, n_groups, proj_bias, .. } = config;
        let inner_size = num_heads * head_dim;
        let group_states = n_groups * state_size;
        let conv_dim = inner_size + 2 * group_states;
        // The convolution's channels, which are `x`, `B` and `C`.
        let channels = [0..inner_size, inner_size..inner_size + group_states, inner_size + group_states..conv_dim];

        // `in_proj` gives the gate, then those channels, and then `dt`.
        let first_dt = inner_size + conv_dim;
        let in_proj = self.linear_weights(&name("in_proj", "ssm_in"), first_dt + num_heads, hidden_size, proj_bias)?;
        let [x, b, c] = channels.clone().map(|channels| inner_size + channels.start..inner_size + channels.end);
        let parts = [0..inner_size, x, b, c, first_dt..first_dt + num_heads].map(|rows| slice_outputs(&in_proj, rows));
        let [gate, x, b, c, dt] = self.builder.linears("mamba inputs", input, parts);

        let conv1d = name("conv1d", "ssm_conv1d");
        let conv1d = ConvWeights::read(checkpoint, &conv1d, conv_dim, config.conv_kernel, config.conv_bias)?;
        let [x_channels, b_channels, c_channels] = channels;
        let x = self.builder.causal_conv1d(x, conv1d.with_silu(x_channels));
        let b = self.builder.causal_conv1d(b, conv1d.with_silu(b_channels));
        let c = self.builder.causal_conv1d(c, conv1d.with_silu(c_channels));

        let mamba = Mamba2 {
            state_size,
            head_size: head_dim,
            rates: self.decay_rates(&name("A_log", "ssm_a"), num_heads)?,
            dt_biases: checkpoint.vector(&name("dt_bias", "ssm_dt.bias"), num_heads)?,
            skips: checkpoint.vector(&name("D", "ssm_d"), num_heads)?,
            time_step_limit: config.time_step_limit,
        };
        let y = self.builder.selective_scan([x, b, c, dt], mamba);

        // Unlike in a gated delta net, the gate comes before the norm.
        let norm_shape = if checkpoint.is_converted { [n_groups, inner_size / n_groups] } else { [1, inner_size] };
        let norm_weight = checkpoint.floats(&name("norm.weight", "ssm_norm.weight"), &norm_shape)?;
        let y = self.builder.gate(y, gate, Activation::Silu);
        let y = self.builder.grouped_rms_norm(y, norm_weight, n_groups, self.decoder.rms_norm_eps);
        let y = self.output_rows(index, y);
        let out_proj = self.linear_weights(&name("out_proj", "ssm_out"), hidden_size, inner_size, proj_bias)?;
        Ok(self.builder.linear("mamba output", y, out_proj, residual))
    }

    /// `-exp(A_log)`, which is what GGUF converters store.
    pub(super) fn decay_rates(&self, a_log: &Name, heads: usize) -> Result<Vec<f32>> {
        let stored = self.checkpoint.vector(a_log, heads)?;
        Ok(if self.checkpoint.is_converted { stored } else { stored.into_iter().map(|x| -libm::expf(x)).collect() })
    }
}
