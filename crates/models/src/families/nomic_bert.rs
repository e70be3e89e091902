//! Nomic BERT: BERT with RoPE in place of learned positions, and with SwiGLU.

use serde_json::Value as Json;
use tokenmill_core::{Activation, Result, VarlenAttention, ensure};

use super::{Definition, Family, bert::BERT};
use crate::{
    architecture::Architecture,
    checkpoint::{
        Checkpoint, Quant,
        config::{Config, name},
    },
    layers::encoder::EncoderLoader,
    metadata::pooling::Pooling,
};

pub(super) const NOMIC_BERT: Family =
    Family { names: &["nomic_bert", "nomic-bert"], definition: Definition::Custom(build), ..BERT };

/// Four times the longest of any release. The plan has a row of floats for each position.
const MAX_CONTEXT: usize = 32_768;

fn build(checkpoint: &Checkpoint, quant: Option<Quant>) -> Result<Architecture> {
    let config = &checkpoint.config;
    check_settings(config)?;
    let mut loader = EncoderLoader::new(checkpoint, quant)?;
    // Up to this length, the dynamic scaling of RoPE that some releases have changes nothing.
    let trained = config.count(&name("max_trained_positions", ""), Some(loader.sizes.context))?;
    loader.sizes.context = loader.sizes.context.min(trained);
    let thetas = ["rope_parameters.rope_theta", "rotary_emb_base", "rope_theta"].map(|hf| name(hf, "rope.freq_base"));
    let rope = loader.rope(config.number(config.first_present(&thetas), Some(1000.0))?)?;

    let prefix = loader.find_prefix(&["nomic_bert.", "bert."], "emb_ln.weight");
    let in_model = |hf: &str, gguf: &str| name(format!("{prefix}{hf}"), gguf);
    checkpoint.skip(&in_model("pooler.", ""));
    checkpoint.skip(&name("cls.predictions", ""));
    let mut x = loader.embed(&in_model("embeddings.word_embeddings.weight", "token_embd.weight"))?;
    // Every token has type 0, so that embedding is added at every position.
    let token_types = loader.token_types(&in_model("embeddings.token_type_embeddings.weight", "token_types.weight"))?;
    ensure!(
        loader.sizes.context <= MAX_CONTEXT,
        Model,
        "its context is over the limit of {MAX_CONTEXT} for this family"
    );
    x = loader.builder.add_positions(x, token_types[0].repeat(loader.sizes.context));
    x = loader.layer_norm(&in_model("emb_ln", "token_embd_norm"), x)?;
    loader.builder.end_stage(x);

    for index in 0..loader.sizes.layers {
        let layer = in_model(&format!("encoder.layers.{index}"), &format!("blk.{index}"));
        let qkv = loader.fused_qkv(&layer.join("attn.Wqkv", "attn_qkv"))?;
        let hidden = loader.attention(x, qkv, Some(&rope), VarlenAttention::default());
        let hidden = loader.attention_output(&layer.join("attn.out_proj", "attn_output"), hidden, x)?;
        x = loader.layer_norm(&layer.join("norm1", "attn_output_norm"), hidden)?;

        let load =
            |hf, gguf| loader.linear_weights(&layer.join(hf, gguf), loader.intermediate_size, loader.sizes.width);
        let (gate, up) = (load("mlp.fc12", "ffn_gate")?, load("mlp.fc11", "ffn_up")?);
        let hidden = loader.builder.gated_linear(x, gate, up, Activation::Silu);
        let hidden = loader.down(&layer.join("mlp.fc2", "ffn_down"), hidden, x)?;
        x = loader.layer_norm(&layer.join("norm2", "layer_output_norm"), hidden)?;
        loader.builder.end_stage(x);
    }
    Ok(loader.finish(x, NOMIC_BERT.name(), Pooling::of_embedder(config, Vec::new())?))
}

/// Refuses the other models that Nomic's code can describe.
fn check_settings(config: &Config) -> Result<()> {
    let allow = |key: &str, allowed: &[Json]| config.allow_only(&name(key, ""), allowed);
    for switch in ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"] {
        allow(switch, &[false.into()])?;
    }
    allow("activation_function", &["swiglu".into()])?;
    allow("hidden_act", &["silu".into()])?;
    allow("moe_every_n_layers", &[0.into()])?;
    allow("rotary_emb_fraction", &[1.into()])?;
    allow("rotary_emb_scale_base", &[])?;
    allow("rope_parameters.rope_type", &["default".into(), "dynamic".into()])?;
    config.allow_only(&name("", "rope.scaling.type"), &["none".into()])
}
