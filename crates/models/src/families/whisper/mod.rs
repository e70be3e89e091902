//! Whisper: an encoder for 30 seconds of audio, and a decoder with cross-attention to its output.

mod alignment_heads;

use tokenmill_core::{AttentionMask, AudioPlans, AudioShape, Conv2dShape, LinearWeights, Plan, Result, Rows, ensure};

use super::{Definition, Family};
use crate::{
    architecture::{AlignmentHeads, Architecture, Sizes},
    checkpoint::{Checkpoint, Quant, config::name},
    layers::{
        limits::layer_count,
        loader::slice_outputs,
        speech::{DECODER, ENCODER, SpeechConfig, SpeechLoader},
    },
};

pub(super) const WHISPER: Family = Family {
    names: &["whisper"],
    defaults: r#"{"num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448}"#,
    renames: &[],
    definition: Definition::Custom(build),
    stop_tokens: &[],
};

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let whisper = Whisper::read(checkpoint, quant)?;
    let shape = AudioShape {
        bins: whisper.num_mel_bins,
        chunk_frames: whisper.frames(),
        stride: 2,
        max_frames: whisper.frames(),
        width: whisper.d_model,
    };
    let audio = AudioPlans {
        shape,
        stem: whisper.conv_stem()?,
        layers: whisper.encoder()?,
        block_rows: whisper.max_source_positions,
    };
    Ok(Architecture { audio: Some(audio), ..whisper.decoder()? })
}

struct Whisper<'a> {
    checkpoint: &'a Checkpoint,
    quant: Option<Quant>,
    d_model: usize,
    num_mel_bins: usize,
    max_source_positions: usize,
    max_target_positions: usize,
}

impl<'a> Whisper<'a> {
    fn read(checkpoint: &'a Checkpoint, quant: Option<Quant>) -> Result<Self> {
        let config = &checkpoint.config;
        config.allow_only(&name("activation_function", ""), &["gelu".into()])?;
        config.allow_only(&name("scale_embedding", ""), &[false.into()])?;
        let count = |key: &str| config.count(&name(key, ""), None);
        let d_model = count("d_model")?;
        let num_mel_bins = count("num_mel_bins")?;
        let max_source_positions = count("max_source_positions")?;
        let max_target_positions = count("max_target_positions")?;
        ensure!(
            (8..=max_source_positions).contains(&max_target_positions) && max_source_positions <= 1 << 16,
            Model,
            "{max_target_positions} positions of text do not suit {max_source_positions} of audio; check config.json"
        );
        Ok(Self { checkpoint, quant, d_model, num_mel_bins, max_source_positions, max_target_positions })
    }

    /// The mel frames in a clip. The second convolution halves them.
    fn frames(&self) -> usize {
        2 * self.max_source_positions
    }

    /// `side` is "encoder" or "decoder".
    fn config_of(&self, side: &str) -> Result<SpeechConfig> {
        let count = |key: &str| self.checkpoint.config.count(&name(format!("{side}_{key}"), ""), None);
        Ok(SpeechConfig {
            d_model: self.d_model,
            attention_heads: count("attention_heads")?,
            ffn_dim: count("ffn_dim")?,
        })
    }

    fn embed_positions(&self, side: &str, count: usize) -> Result<Vec<f32>> {
        let table = name(format!("model.{side}.embed_positions.weight"), "");
        Ok(self.checkpoint.matrix(&table, count, self.d_model, None)?.to_f32())
    }

    /// The encoder's two convolutions over time.
    fn conv_stem(&self) -> Result<Plan> {
        let mut stem = SpeechLoader::new(self.checkpoint, self.quant, self.config_of("encoder")?, ENCODER)?;
        let conv1 = Conv2dShape {
            size: [self.frames(), 1],
            channels: self.num_mel_bins,
            kernel: [3, 1],
            stride: [1, 1],
            padding: [1, 0],
        };
        let conv2 = Conv2dShape { channels: self.d_model, stride: [2, 1], ..conv1 };

        let x = stem.builder.input_embeds(Rows::All, self.frames() * self.num_mel_bins);
        let x = stem.conv_gelu("model.encoder.conv1", x, conv1, self.d_model, true)?;
        let x = stem.conv_gelu("model.encoder.conv2", x, conv2, self.d_model, false)?;
        stem.builder.end_stage(x);
        Ok(stem.builder.finish())
    }

    fn encoder(&self) -> Result<Plan> {
        let mut encoder = SpeechLoader::new(self.checkpoint, self.quant, self.config_of("encoder")?, ENCODER)?;
        let layers = layer_count(&self.checkpoint.config, &name("encoder_layers", ""))?;
        let positions = self.embed_positions("encoder", self.max_source_positions)?;

        let x = encoder.encoder_layers("model.encoder", layers, positions)?;
        let x = encoder.layer_norm("model.encoder.layer_norm", x)?;
        encoder.builder.end_stage(x);
        Ok(encoder.builder.finish())
    }

    fn decoder(&self) -> Result<Architecture> {
        let &Self { checkpoint, quant, d_model, .. } = self;
        let layers = layer_count(&checkpoint.config, &name("decoder_layers", ""))?;
        let embed_tokens_name = name("model.decoder.embed_tokens.weight", "");
        let proj_out_name = name("proj_out.weight", "");
        let vocab_size = checkpoint.rows(&embed_tokens_name)?;
        let vocab_matrix = |name| {
            checkpoint
                .matrix(name, vocab_size, d_model, quant.map(Quant::for_vocabulary))
                .map(|table| table.into_f16_if_lossless())
        };
        let embed_tokens = vocab_matrix(&embed_tokens_name)?;
        let is_tied =
            !checkpoint.has(&proj_out_name) && checkpoint.config.flag(&name("tie_word_embeddings", ""), true)?;
        let proj_out = if is_tied { embed_tokens.clone() } else { vocab_matrix(&proj_out_name)? };

        let config = self.config_of("decoder")?;
        let mut decoder = SpeechLoader::new(checkpoint, quant, config, DECODER)?;
        let head_size = d_model / config.attention_heads;
        let sizes = Sizes {
            layers,
            width: d_model,
            heads: config.attention_heads,
            kv_heads: config.attention_heads,
            head_size,
            vocabulary: vocab_size,
            context: self.max_target_positions,
        };
        let alignment_heads = alignment_heads::find(&checkpoint.config, &sizes);

        let mut x = decoder.builder.embed(embed_tokens);
        let encoder_output = decoder.builder.input_embeds(Rows::InputEmbeds, d_model);
        x = decoder.builder.add_positions(x, self.embed_positions("decoder", self.max_target_positions)?);
        decoder.builder.end_stage(x);

        // A stage hands on one tensor, so the queries of the alignment heads travel beside the hidden state.
        for index in 0..layers {
            let layer = format!("model.decoder.layers.{index}");
            let self_attention_cache = decoder.kv_cache(None);
            let cross_attention_cache = decoder.kv_cache(Some(self.max_source_positions));
            let (hidden, earlier_queries) = decoder.split_columns(x, d_model);
            let hidden = decoder.self_attention(&layer, hidden, self_attention_cache, AttentionMask::Causal)?;
            let (hidden, query) = decoder.cross_attention(&layer, hidden, encoder_output, cross_attention_cache)?;
            let hidden = decoder.mlp(&layer, hidden)?;
            let own_heads = alignment_heads.iter().filter(|&&(own, _)| own == index);
            let own_queries = Vec::from_iter(
                own_heads
                    .map(|(_, head)| decoder.builder.select_columns(query, head * head_size..(head + 1) * head_size)),
            );
            x = decoder.join_columns(hidden, earlier_queries.into_iter().chain(own_queries));
            decoder.builder.end_stage(x);
        }

        let x = decoder.builder.select_rows(x);
        let (hidden, queries) = decoder.split_columns(x, d_model);
        let hidden = decoder.layer_norm("model.decoder.layer_norm", hidden)?;
        let logits = decoder.builder.linear("logits", hidden, LinearWeights::new(proj_out, None), None);
        let output = decoder.join_columns(logits, queries);
        decoder.builder.end_stage(output);

        let alignment_heads = self.key_projection(&alignment_heads, head_size)?;
        Ok(Architecture { alignment_heads, ..Architecture::new(decoder.builder.finish(), "whisper", sizes) })
    }

    /// The plan for the keys of these cross-attention heads, if there are any. Fused attention keeps no scores, so word
    /// timestamps need them computed again.
    fn key_projection(&self, heads: &[(usize, usize)], head_size: usize) -> Result<Option<AlignmentHeads>> {
        let mut loader = SpeechLoader::new(self.checkpoint, None, self.config_of("decoder")?, DECODER)?;
        let encoder_output = loader.builder.input_embeds(Rows::All, self.d_model);
        let mut keys = Vec::new();
        for (layer, head) in heads {
            let module = format!("model.decoder.layers.{layer}.encoder_attn.k_proj");
            let k_proj = loader.linear_weights(&module, self.d_model, self.d_model, false)?;
            let own_rows = slice_outputs(&k_proj, head * head_size..(head + 1) * head_size);
            keys.push(loader.builder.linear("alignment heads", encoder_output, own_rows, None));
        }
        let Some((&first, others)) = keys.split_first() else { return Ok(None) };
        let output = loader.join_columns(first, others.iter().copied());
        loader.builder.end_stage(output);
        Ok(Some(AlignmentHeads {
            count: heads.len(),
            head_size,
            key_projection: loader.builder.finish(),
            median_filter_width: self.checkpoint.config.count(&name("median_filter_width", ""), Some(7)).unwrap_or(1),
        }))
    }
}
