//! Qwen4: Qwen3.5's hybrid layers, with hyper-connections in place of the residual stream, and sparse attention.

use tokenmill_core::{Activation, Result, Value};

use super::{
    Definition, Family,
    qwen3_5::{self, QWEN3_5},
};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, name},
    },
    layers::{
        decoder_config::DecoderConfig,
        delta_net::DeltaNetConfig,
        indexer::IndexerConfig,
        loader::{DecoderLoader, in_layer},
    },
};

pub(super) const QWEN4: Family = Family {
    names: &["qwen4", "qwen4_text"],
    defaults: r#"{"head_dim": 256, "num_key_value_heads": 2, "hc_count": 4, "hc_lowrank": 320, "indexer_n_heads": 16,
        "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}"#,
    definition: Definition::Decoder(read_config),
    ..QWEN3_5
};

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    Ok(DecoderConfig {
        decoder_layer,
        final_norm: |loader, streams| {
            Ok(loader.read_streams(&name("model.hyper_connection_mixer", ""), streams)?.mixed)
        },
        indexer: Some(IndexerConfig::read(&checkpoint.config)?),
        ..qwen3_5::read_hybrid_config(checkpoint, read_delta_net)?
    })
}

fn read_delta_net(config: &Config) -> Result<DeltaNetConfig> {
    let setting = name("output_gate_type", "");
    config.allow_only(&setting, &["silu".into(), "sigmoid".into()])?;
    let is_sigmoid = config.get(&setting).is_some_and(|activation| activation == "sigmoid");
    let output_gate = if is_sigmoid { Activation::Sigmoid } else { Activation::Silu };
    Ok(DeltaNetConfig { output_gate, ..DeltaNetConfig::read(config)? })
}

fn decoder_layer(loader: &mut DecoderLoader, index: usize, x: Value) -> Result<Value> {
    let streams = if index == 0 { loader.expand_streams(x)? } else { x };

    let connection = in_layer(index, "attn_hyper_connection", "");
    let reading = loader.read_streams(&connection, streams)?;
    let output = loader.mixer(index, reading.mixed, None)?;
    let [streams, normed] = [streams, reading.normed].map(|value| loader.output_rows(index, value));
    let streams = loader.write_streams(&connection, streams, normed, output)?;

    let connection = in_layer(index, "mlp_hyper_connection", "");
    let reading = loader.read_streams(&connection, streams)?;
    let output = loader.mlp(index, reading.mixed, None)?;
    loader.write_streams(&connection, streams, reading.normed, output)
}
