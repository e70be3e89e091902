//! Qwen3-ASR: an audio encoder whose output replaces the embeddings of placeholder tokens in a Qwen3's prompt.

use tokenmill_core::{AudioPlans, AudioShape, Conv2dShape, Result, Rows, ensure};

use super::{Definition, Family, qwen2::QWEN2, qwen3};
use crate::{
    architecture::Architecture,
    checkpoint::{Checkpoint, Quant, config::name},
    layers::{
        decoder,
        limits::layer_count,
        speech::{ENCODER, SpeechConfig, SpeechLoader},
    },
};

pub(super) const QWEN3_ASR: Family = Family {
    names: &["qwen3_asr"],
    defaults: r#"{"tie_word_embeddings": true}"#,
    renames: &[],
    definition: Definition::Custom(build),
    ..QWEN2
};

/// The mel frames in a clip. The model takes far longer clips, but text should appear as the audio goes by.
const CLIP_FRAMES: usize = 3000;

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let text_config = qwen3::read_config(checkpoint)?;
    let text_model = decoder::build(&text_config, "qwen3_asr", checkpoint, quant, None)?;
    let output_dim = text_model.sizes.width;

    let config = &checkpoint.config;
    let setting = |key: &str| name(format!("audio_config.{key}"), "");
    let count = |key: &str, default| config.count(&setting(key), default);
    config.allow_only(&setting("activation_function"), &["gelu".into()])?;
    config.allow_only(&setting("scale_embedding"), &[false.into()])?;
    let d_model = count("d_model", None)?;
    let num_mel_bins = count("num_mel_bins", Some(128))?;
    let channels = count("downsample_hidden_size", Some(480))?;
    // The convolutions see one chunk at a time, and attention one block of chunks.
    let chunk_frames = 2 * count("n_window", Some(50))?;
    let block_frames = count("n_window_infer", Some(800))?;
    let fits = chunk_frames <= block_frames.min(CLIP_FRAMES)
        && block_frames <= 1 << 16
        && num_mel_bins <= 1024
        && d_model >= 4
        && d_model.is_multiple_of(2);
    ensure!(fits, Model, "the sizes in `audio_config` do not suit each other; check config.json");
    let encoder_config = SpeechConfig {
        d_model,
        attention_heads: count("encoder_attention_heads", None)?,
        ffn_dim: count("encoder_ffn_dim", None)?,
    };
    let (tower, projector) = if checkpoint.has(&name("thinker.audio_tower.proj1.weight", "")) {
        ("thinker.audio_tower", "thinker.audio_tower.proj")
    } else {
        ("model.audio_tower", "model.multi_modal_projector.linear_")
    };

    // The stem: three convolutions that each halve time and frequency, then a projection of each time step.
    let mut stem = SpeechLoader::new(checkpoint, quant, encoder_config, ENCODER)?;
    let mut conv_shape = Conv2dShape {
        size: [chunk_frames, num_mel_bins],
        channels: 1,
        kernel: [3, 3],
        stride: [2, 2],
        padding: [1, 1],
    };
    let mut x = stem.builder.input_embeds(Rows::All, chunk_frames * num_mel_bins);
    for number in 1..=3 {
        x = stem.conv_gelu(&format!("{tower}.conv2d{number}"), x, conv_shape, channels, number == 1)?;
        conv_shape = Conv2dShape { size: conv_shape.output_size(), channels, ..conv_shape };
    }
    let [chunk_rows, frequencies] = conv_shape.size;
    let time_step = Conv2dShape { kernel: [1, frequencies], stride: [1, 1], padding: [0, 0], ..conv_shape };
    let x = stem.builder.im2col(x, time_step);
    let conv_out = stem.linear_weights(&format!("{tower}.conv_out"), d_model, channels * frequencies, false)?;
    let x = stem.builder.linear("encoder convolutions", x, conv_out, None);
    stem.builder.end_stage(x);

    // The position table is computed and not read, so first check that the file really has weights of this width.
    // Otherwise a false `d_model` could allocate any amount of memory.
    checkpoint.matrix(&name(format!("{projector}1.weight"), ""), d_model, d_model, None)?;
    let block_rows = block_frames / chunk_frames * chunk_rows;

    // The encoder's layers, and the projector into the text model's embeddings.
    let mut encoder = SpeechLoader::new(checkpoint, quant, encoder_config, ENCODER)?;
    let layers = layer_count(config, &setting("encoder_layers"))?;
    let x = encoder.encoder_layers(tower, layers, sinusoidal_positions(block_rows, chunk_rows, d_model))?;
    let x = encoder.layer_norm(&format!("{tower}.ln_post"), x)?;
    let x = encoder.linear(&format!("{projector}1"), x, d_model, d_model, None)?;
    let x = encoder.builder.gelu(x);
    let x = encoder.linear(&format!("{projector}2"), x, output_dim, d_model, None)?;
    encoder.builder.end_stage(x);

    let shape = AudioShape { bins: num_mel_bins, chunk_frames, stride: 8, max_frames: CLIP_FRAMES, width: output_dim };
    let audio = AudioPlans { shape, stem: stem.builder.finish(), layers: encoder.builder.finish(), block_rows };
    Ok(Architecture { audio: Some(audio), ..text_model })
}

/// Each row has all its sines, then all its cosines. The positions start again in every chunk.
fn sinusoidal_positions(rows: usize, chunk_rows: usize, d_model: usize) -> Vec<f32> {
    let half = d_model / 2;
    let mut table = Vec::new();
    for row in 0..rows {
        let position = (row % chunk_rows) as f64;
        let angle = |index: usize| position * libm::pow(1e4, -(index as f64) / (half - 1) as f64);
        table.extend((0..half).map(|index| libm::sin(angle(index)) as f32));
        table.extend((0..half).map(|index| libm::cos(angle(index)) as f32));
    }
    table
}
