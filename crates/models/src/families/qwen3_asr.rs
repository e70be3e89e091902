//! Qwen3-ASR: an audio encoder whose rows stand in for tokens of a Qwen3.

use tokenmill_core::{AudioPlans, AudioShape, Conv2dShape, Result, Rows, ensure};

use super::{
    Family, Kind,
    qwen::{QWEN2, qwen3},
};
use crate::{
    architecture::Architecture,
    checkpoint::{Checkpoint, Quant, config::name},
    layers::{
        limits::layer_count,
        speech::{ENCODER, Stack},
    },
};

pub(super) const QWEN3_ASR: Family =
    Family { names: &["qwen3_asr"], defaults: r#"{"tie_word_embeddings": true}"#, kind: Kind::Whole(build), ..QWEN2 };

/// The model takes far longer clips, but text should appear as the audio goes by.
const CLIP_FRAMES: usize = 3000;

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let (config, text) = (&checkpoint.config, qwen3(checkpoint)?.build("qwen3_asr", checkpoint, quant, None)?);
    let setting = |key: &str| name(format!("audio_config.{key}"), "");
    config.allow_only(&setting("activation_function"), &["gelu".into()])?;
    config.allow_only(&setting("scale_embedding"), &[false.into()])?;
    let count = |key: &str, default| config.count(&setting(key), default);
    let (width, bins, channels) =
        (count("d_model", None)?, count("num_mel_bins", Some(128))?, count("downsample_hidden_size", Some(480))?);
    let (chunk_frames, block_frames) = (2 * count("n_window", Some(50))?, count("n_window_infer", Some(800))?);
    let fits = chunk_frames <= block_frames.min(CLIP_FRAMES)
        && block_frames <= 1 << 16
        && bins <= 1024
        && width >= 4
        && width.is_multiple_of(2);
    ensure!(fits, Model, "the sizes in `audio_config` do not suit each other; check config.json");
    let sizes = [width, count("encoder_attention_heads", None)?, count("encoder_ffn_dim", None)?];
    let (tower, projector) = match checkpoint.has(&name("thinker.audio_tower.proj1.weight", "")) {
        true => ("thinker.audio_tower", "thinker.audio_tower.proj"),
        false => ("model.audio_tower", "model.multi_modal_projector.linear_"),
    };

    let mut stem = Stack::new(checkpoint, quant, sizes, ENCODER)?;
    let mut conv_shape =
        Conv2dShape { size: [chunk_frames, bins], channels: 1, kernel: [3, 3], stride: [2, 2], padding: [1, 1] };
    let mut x = stem.builder.given(Rows::All, chunk_frames * bins);
    for number in 1..=3 {
        x = stem.convolve(&format!("{tower}.conv2d{number}"), x, conv_shape, channels, number == 1)?;
        conv_shape = Conv2dShape { size: conv_shape.places(), channels, ..conv_shape };
    }
    let [chunk_rows, heights] = conv_shape.size;
    let columns =
        stem.builder.patches(x, Conv2dShape { kernel: [1, heights], stride: [1, 1], padding: [0, 0], ..conv_shape });
    let map = stem.affine(&format!("{tower}.conv_out"), width, channels * heights, false)?;
    let [x] = stem.builder.linear("encoder convolutions", columns, [map], None);
    stem.builder.end_stage(x);

    // The table of positions is computed, so a square matrix must first show that the file can afford the width.
    checkpoint.matrix(&name(format!("{projector}1.weight"), ""), width, width, None)?;
    // The sinusoids start again in every chunk: all sines, then all cosines.
    let (block_rows, half) = (block_frames / chunk_frames * chunk_rows, width / 2);
    let angle = |row: usize, index: usize| (row % chunk_rows) as f64 * 1e4f64.powf(-(index as f64) / (half - 1) as f64);
    let waves = |row| {
        (0..width).map(
            move |index| if index < half { angle(row, index).sin() } else { angle(row, index - half).cos() } as f32,
        )
    };
    let mut encoder = Stack::new(checkpoint, quant, sizes, ENCODER)?;
    let layers = layer_count(config, &setting("encoder_layers"))?;
    let x = encoder.encode(tower, layers, (0..block_rows).flat_map(waves).collect())?;
    let x = encoder.norm(&format!("{tower}.ln_post"), x)?;
    let x = encoder.linear(&format!("{projector}1"), x, [width, width], None)?;
    let x = encoder.builder.gelu(x);
    let x = encoder.linear(&format!("{projector}2"), x, [text.sizes.width, width], None)?;
    encoder.builder.end_stage(x);

    let shape = AudioShape { bins, chunk_frames, stride: 8, most_frames: CLIP_FRAMES, width: text.sizes.width };
    let audio = AudioPlans { shape, stem: stem.builder.finish(), layers: encoder.builder.finish(), block_rows };
    Ok(Architecture { audio: Some(audio), ..text })
}
