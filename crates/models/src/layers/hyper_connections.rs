//! Qwen4's hyper-connections, which replace the residual stream and its norms by several streams side by side.
//!
//! A module reads a gated mean of the normalized streams, and adds its output to each with a weight of its own.

use tokenmill_core::{Activation, Result, Value, ensure};

use super::loader::DecoderLoader;
use crate::checkpoint::config::{Config, Name, name};

const MAX_STREAMS: usize = 64;

fn stream_count(config: &Config) -> Result<usize> {
    let count = config.count(&name("hc_count", ""), None)?;
    ensure!(count <= MAX_STREAMS, Model, "`hc_count` is {count}, over the limit of {MAX_STREAMS}");
    Ok(count)
}

/// What a hyper-connection has read from the streams.
pub(crate) struct StreamReading {
    /// The module's input.
    pub mixed: Value,
    /// The streams after their norm.
    pub normed: Value,
}

impl DecoderLoader<'_> {
    /// Starts every stream as a copy of the embeddings.
    pub fn expand_streams(&mut self, embeds: Value) -> Result<Value> {
        let copies = 1..stream_count(&self.checkpoint.config)?;
        Ok(copies.fold(embeds, |streams, _| self.builder.concat_heads(streams, embeds, 1)))
    }

    /// `connection` is the name of the hyper-connection.
    pub fn read_streams(&mut self, connection: &Name, streams: Value) -> Result<StreamReading> {
        let config = &self.checkpoint.config;
        let count = stream_count(config)?;
        let rank = config.count(&name("hc_lowrank", ""), None)?;
        let width = count * self.decoder.hidden_size;
        let norm_weight = self.norm_weight(&connection.join("hc_norm", ""), width)?;
        let down = self.linear_weights(&connection.join("input_mix_weight_down", ""), rank, width, false)?;
        let up = self.linear_weights(&connection.join("input_mix_weight_up", ""), width, rank, false)?;

        let normed = self.builder.grouped_rms_norm(streams, norm_weight, count, self.decoder.rms_norm_eps);
        let x = self.builder.linear("hyper-connections", normed, down, None);
        let x = self.builder.scale(x, (count as f32).recip());
        // This is SiLU.
        let x = self.builder.gate(x, x, Activation::Sigmoid);
        let gates = self.builder.linear("hyper-connections", x, up, None);
        Ok(StreamReading { mixed: self.builder.mix_streams(normed, gates, count), normed })
    }

    /// Adds a module's output to the streams. `normed` is from their [reading](Self::read_streams) for that module.
    pub fn write_streams(&mut self, connection: &Name, streams: Value, normed: Value, output: Value) -> Result<Value> {
        let count = stream_count(&self.checkpoint.config)?;
        let inject = connection.join("block_inject_weight", "");
        let inject = self.checkpoint.linear_weights(&inject, count, count * self.decoder.hidden_size, false, None)?;
        let gates = self.builder.linear("hyper-connections", normed, inject, None);
        let gates = self.builder.scale(gates, (count as f32).recip());
        Ok(self.builder.add_to_streams(streams, output, gates))
    }
}
