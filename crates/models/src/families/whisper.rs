//! Whisper: an encoder of 30 seconds of audio, and a decoder that attends to its rows.

use tokenmill_core::{AttentionMask, AudioPlans, AudioShape, Conv2dShape, LinearWeights, Result, Rows, ensure};

use super::{Family, Kind};
use crate::{
    architecture::{Architecture, Sizes},
    checkpoint::{Checkpoint, Quant, config::name},
    layers::{
        limits::layer_count,
        speech::{ENCODER, Stack},
    },
};

pub(super) const WHISPER: Family = Family {
    names: &["whisper"],
    defaults: r#"{"num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448}"#,
    kind: Kind::Whole(build),
    stop_tokens: &[],
};

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let config = &checkpoint.config;
    config.allow_only(&name("activation_function", ""), &["gelu".into()])?;
    config.allow_only(&name("scale_embedding", ""), &[false.into()])?;
    let count = |key: &str| config.count(&name(key, ""), None);
    let (width, bins, rows, context) =
        (count("d_model")?, count("num_mel_bins")?, count("max_source_positions")?, count("max_target_positions")?);
    ensure!(
        (8..=rows).contains(&context) && rows <= 1 << 16,
        Model,
        "{context} positions of text do not suit {rows} of audio; check config.json"
    );
    let sizes = |side: &str| {
        Ok::<_, tokenmill_core::Error>([
            width,
            count(&format!("{side}_attention_heads"))?,
            count(&format!("{side}_ffn_dim"))?,
        ])
    };
    let positions = |side: &str, rows| {
        checkpoint
            .matrix(&name(format!("model.{side}.embed_positions.weight"), ""), rows, width, None)
            .map(|table| table.to_f32())
    };

    let mut stem = Stack::new(checkpoint, quant, sizes("encoder")?, ENCODER)?;
    let conv_shape =
        Conv2dShape { size: [2 * rows, 1], channels: bins, kernel: [3, 1], stride: [1, 1], padding: [1, 0] };
    let x = stem.builder.given(Rows::All, 2 * rows * bins);
    let x = stem.convolve("model.encoder.conv1", x, conv_shape, width, true)?;
    let x = stem.convolve(
        "model.encoder.conv2",
        x,
        Conv2dShape { channels: width, stride: [2, 1], ..conv_shape },
        width,
        false,
    )?;
    stem.builder.end_stage(x);

    let mut encoder = Stack::new(checkpoint, quant, sizes("encoder")?, ENCODER)?;
    let layers = layer_count(config, &name("encoder_layers", ""))?;
    let x = encoder.encode("model.encoder", layers, positions("encoder", rows)?)?;
    let x = encoder.norm("model.encoder.layer_norm", x)?;
    encoder.builder.end_stage(x);

    let layers = layer_count(config, &name("decoder_layers", ""))?;
    let (embedding, head) = (name("model.decoder.embed_tokens.weight", ""), name("proj_out.weight", ""));
    let vocabulary = checkpoint.rows(&embedding)?;
    let table =
        |name| checkpoint.matrix(name, vocabulary, width, quant.and(Some(Quant::Q8))).map(|table| table.narrowed());
    let embedding = table(&embedding)?;
    let is_tied = !checkpoint.has(&head) && config.flag(&name("tie_word_embeddings", ""), true)?;
    let head = if is_tied { embedding.clone() } else { table(&head)? };
    let mut decoder = Stack::new(checkpoint, quant, sizes("decoder")?, ["decoder products", "attention"])?;
    let (x, audio) = (decoder.builder.embed(embedding), decoder.builder.given(Rows::InputEmbeds, width));
    let mut x = decoder.builder.add_positions(x, positions("decoder", context)?);
    for layer in (0..layers).map(|index| format!("model.decoder.layers.{index}")) {
        decoder.builder.end_stage(x);
        let caches = [None, Some(rows)].map(|given| decoder.cache(given));
        x = decoder.attend(&format!("{layer}.self_attn"), x, None, caches[0], AttentionMask::Causal)?;
        x = decoder.attend(
            &format!("{layer}.encoder_attn"),
            x,
            Some(audio),
            caches[1],
            AttentionMask::Bidirectional,
        )?;
        x = decoder.feed_forward(&layer, x)?;
    }
    decoder.builder.end_stage(x);
    let x = decoder.builder.select_rows(x);
    let x = decoder.norm("model.decoder.layer_norm", x)?;
    let [logits] = decoder.builder.linear("logits", x, [LinearWeights { weight: head, bias: None }], None);
    decoder.builder.end_stage(logits);

    let heads = sizes("decoder")?[1];
    let sizes = Sizes { layers, width, heads, kv_heads: heads, head_size: width / heads, vocabulary, context };
    let shape = AudioShape { bins, chunk_frames: 2 * rows, stride: 2, most_frames: 2 * rows, width };
    let audio = AudioPlans { shape, stem: stem.builder.finish(), layers: encoder.builder.finish(), block_rows: rows };
    Ok(Architecture { audio: Some(audio), ..Architecture::new(decoder.builder.finish(), "whisper", sizes) })
}
