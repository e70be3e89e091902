//! The config of the shared transformer decoder. Fields have Transformers' names where it has one.
//!
//! Most families are only a function that fills this in.

use std::sync::Arc;

use tokenmill_core::{Activation, Result, RopeConfig, Value, ensure, error};

use super::{
    convolution::ShortConvConfig,
    decoder_pooling,
    delta_net::DeltaNetConfig,
    indexer::IndexerConfig,
    latent_attention::MlaConfig,
    limits::{layer_count, read_head_dim},
    loader::DecoderLoader,
    mamba2::Mamba2Config,
    moe_config::MoeConfig,
    rope::{self, Rope, Rotary},
    unsupported,
};
use crate::checkpoint::{
    Checkpoint,
    config::{Config, Name, name},
};

// The values of `layer_types`.
const SLIDING_ATTENTION: &str = "sliding_attention";
pub(crate) const LINEAR_ATTENTION: &str = "linear_attention";

/// The period of a layer pattern that has no full-attention layer.
pub(crate) const EVERY_LAYER: usize = usize::MAX;

#[derive(Clone)]
pub(crate) struct DecoderConfig {
    pub layers: Vec<LayerConfig>,
    /// Appends the forward pass of one layer, given its index and its input.
    pub decoder_layer: fn(&mut DecoderLoader, usize, Value) -> Result<Value>,
    /// Appends the computation of Gemma 4's per-layer inputs, given the token embeddings.
    pub per_layer_inputs: fn(&mut DecoderLoader, Value) -> Result<Option<Value>>,
    /// Appends what comes between the last layer and the LM head.
    pub final_norm: fn(&mut DecoderLoader, Value) -> Result<Value>,
    pub hidden_size: usize,
    pub num_attention_heads: usize,
    /// `max_position_embeddings`, or more if YaRN extends it.
    pub context: usize,
    /// With LongRoPE, the length past which a sequence uses the long factors.
    pub longrope_threshold: Option<usize>,
    pub rms_norm_eps: f32,
    pub hidden_act: Activation,
    /// Whether the MLPs and experts have a `gate_proj`. If not, the output of `up_proj` is its own gate.
    pub has_gated_mlp: bool,
    pub moe: Option<MoeConfig>,
    pub embedding_scale: f32,
    /// Whether Transformers multiplies `inputs_embeds` by that too, and does not expect it to have been done.
    pub scales_input_embeds: bool,
    /// The factor on what each module adds to the residual stream.
    pub residual_multiplier: f32,
    /// The logits are divided by this.
    pub logits_scaling: f32,
    /// The factor on attention scores, if it is not `1 / √head_dim`.
    pub attention_scale: Option<f32>,
    pub attn_logit_softcapping: Option<f32>,
    pub final_logit_softcapping: Option<f32>,
    /// The RoPE of queries, if it is not that of keys.
    pub query_rope: Option<Arc<RopeConfig>>,
    pub has_attention_sinks: bool,
    /// It makes the attention layers sparse.
    pub indexer: Option<IndexerConfig>,
    /// RMSNorm multiplies by `1 + weight`. GGUF converters have added the 1 already.
    pub zero_centered_norms: bool,
    /// Which projections must have a bias. The others have one only if the file does, since GGUF has no such settings.
    pub qkv_bias: bool,
    pub o_proj_bias: bool,
    pub mlp_bias: bool,
    /// Each query and key head is normalized before RoPE.
    pub qk_norm: bool,
    /// Each value head is normalized, with no weight.
    pub v_norm: bool,
    /// In `q_proj`, each query head is followed by a gate for that head's output.
    pub attn_output_gate: bool,
    /// GGUF converters interleave the two halves of each query and key head in this family.
    pub gguf_permutes_qk: bool,
    /// They do so too, but there is no RoPE to tell one order from the other, so it is not undone.
    pub keeps_qk_permuted: bool,
    /// The checkpoint has `qkv_proj` and `gate_up_proj` in place of separate matrices.
    pub fused_projections: bool,
    /// Whether the family has read `sliding_window`. If not, a file that sets it may be refused.
    pub reads_sliding_window: bool,
    /// Whether attention has no causal mask, as in EmbeddingGemma. A sliding window then reaches half as far each way.
    pub is_bidirectional: bool,
    /// See [`ImageInput::deepstack_layers`](crate::ImageInput::deepstack_layers).
    pub deepstack_layers: usize,
}

/// The module of a layer that mixes its tokens.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mixer {
    Attention,
    LatentAttention(MlaConfig),
    GatedDeltaNet(DeltaNetConfig),
    Mamba2(Mamba2Config),
    ShortConv(ShortConvConfig),
    /// The layer is only an MLP or an MoE block.
    None,
}

/// What may differ from layer to layer.
#[derive(Clone)]
pub(crate) struct LayerConfig {
    pub mixer: Mixer,
    /// With grouped-query attention (GQA), this is fewer than the query heads. It may be 0 without attention.
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    /// A NoPE layer has none.
    pub rope: Option<Arc<RopeConfig>>,
    pub sliding_window: Option<usize>,
    /// The tokens of an image attend to each other in both directions.
    pub has_bidirectional_images: bool,
    /// With shared KV, the earlier layer whose KV cache this one reads. It then has no `k_proj` or `v_proj`.
    pub kv_shared_from: Option<usize>,
    /// The layer has no `v_proj`, and uses the output of `k_proj` for its values.
    pub attention_k_eq_v: bool,
    /// The layer has an MoE block in place of the MLP.
    pub is_moe: bool,
    /// The layer's MLP is this many times as wide as `intermediate_size`.
    pub ffn_multiplier: usize,
}

impl DecoderConfig {
    /// Reads the config of a model with Llama's layers: SwiGLU, and RoPE over the whole head.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        require_silu(&checkpoint.config, "hidden_act")?;
        Self::read_common(checkpoint, Rotary::Full)
    }

    /// Reads the settings that every family spells alike. The caller must check the activation.
    pub fn read_common(checkpoint: &Checkpoint, rotary: Rotary) -> Result<Self> {
        let decoder = Self::read_without_rope(checkpoint)?;
        let rope = rope::global(checkpoint, decoder.layers[0].head_dim, decoder.context, rotary)?;
        Ok(decoder.with_rope(&rope))
    }

    /// Makes the RoPE that all layers share Qwen's interleaved M-RoPE.
    pub fn with_mrope(mut self, config: &Config, default_sections: [usize; 3]) -> Result<Self> {
        let Some(plain) = self.layers.iter().find_map(|layer| layer.rope.as_ref()) else { return Ok(self) };
        let axes = rope::mrope_axes(config, plain.frequencies.len(), default_sections)?;
        let mrope = Arc::new(RopeConfig { axes, ..RopeConfig::clone(plain) });
        for layer in &mut self.layers {
            layer.rope = Some(mrope.clone());
        }
        Ok(self)
    }

    /// Gives every layer this RoPE.
    pub fn with_rope(mut self, rope: &Rope) -> Self {
        for layer in &mut self.layers {
            layer.rope = Some(rope.config.clone());
        }
        Self { context: rope.context, longrope_threshold: rope.longrope_threshold, ..self }
    }

    /// As [`Self::read_common`], with no position embeddings (NoPE).
    pub fn read_without_rope(checkpoint: &Checkpoint) -> Result<Self> {
        let config = &checkpoint.config;
        if !decoder_pooling::is_bidirectional(config) {
            config.allow_only(&name("is_causal", "attention.causal"), &[true.into()])?;
        }

        let hidden_size = config.count(&name("hidden_size", "embedding_length"), None)?;
        let num_attention_heads = config.count(&name("num_attention_heads", "attention.head_count"), None)?;
        let default_head_dim = Some(hidden_size / num_attention_heads).filter(|&size| size > 0);
        let head_dim = read_head_dim(config, &name("head_dim", "attention.key_length"), default_head_dim)?;
        let context = config.count(&name("max_position_embeddings", "context_length"), None)?;
        let num_hidden_layers = count_layers_without_mtp(checkpoint)?;
        let attention_bias = config.flag(&name("attention_bias", ""), false)?;

        let mut layers = Vec::new();
        for index in 0..num_hidden_layers {
            let kv_heads = name("num_key_value_heads", "attention.head_count_kv");
            let num_key_value_heads = if config.is_zero_at(&kv_heads, index) {
                0
            } else {
                config.count_at(&kv_heads, index, Some(num_attention_heads))?
            };
            layers.push(LayerConfig {
                mixer: Mixer::Attention,
                num_key_value_heads,
                head_dim,
                rope: None,
                sliding_window: None,
                has_bidirectional_images: false,
                kv_shared_from: None,
                attention_k_eq_v: false,
                is_moe: false,
                ffn_multiplier: 1,
            });
        }
        Ok(Self {
            layers,
            decoder_layer: |loader, index, x| loader.pre_norm_layer(index, x),
            per_layer_inputs: |_, _| Ok(None),
            final_norm: |loader, x| loader.output_norm(x),
            hidden_size,
            num_attention_heads,
            context,
            longrope_threshold: None,
            rms_norm_eps: config.number(&name("rms_norm_eps", "attention.layer_norm_rms_epsilon"), Some(1e-6))? as f32,
            hidden_act: Activation::Silu,
            has_gated_mlp: true,
            moe: None,
            embedding_scale: 1.0,
            scales_input_embeds: false,
            residual_multiplier: 1.0,
            logits_scaling: 1.0,
            attention_scale: None,
            attn_logit_softcapping: None,
            final_logit_softcapping: None,
            query_rope: None,
            has_attention_sinks: false,
            indexer: None,
            zero_centered_norms: false,
            qkv_bias: attention_bias,
            o_proj_bias: attention_bias,
            mlp_bias: config.flag(&name("mlp_bias", ""), false)?,
            qk_norm: false,
            v_norm: false,
            attn_output_gate: false,
            gguf_permutes_qk: false,
            keeps_qk_permuted: false,
            fused_projections: false,
            reads_sliding_window: false,
            is_bidirectional: false,
            deepstack_layers: 0,
        })
    }

    /// For each layer, whether it is of `layer_type` and not full attention.
    ///
    /// This is read from `layer_types`, or else from the list `flags`. Without either, every `period`-th layer is full
    /// attention.
    pub fn layer_pattern(&self, config: &Config, layer_type: &str, flags: &Name, period: usize) -> Vec<bool> {
        let listed = [&name("layer_types", ""), flags].into_iter().find_map(|name| config.get(name)?.as_array());
        let is_of_type = |index: usize| match listed.and_then(|list| list.get(index)) {
            Some(entry) => entry == layer_type || entry == true || entry == 1,
            None => !(index + 1).is_multiple_of(period),
        };
        (0..self.layers.len()).map(is_of_type).collect()
    }

    /// Gives the config's `sliding_window`, if it has one, to the layers that the [pattern](Self::layer_pattern) picks.
    pub fn with_sliding_window(mut self, config: &Config, period: usize) -> Result<Self> {
        let window = config.optional_count(&name("sliding_window", "attention.sliding_window"))?;
        let flags = name("", "attention.sliding_window_pattern");
        let pattern = self.layer_pattern(config, SLIDING_ATTENTION, &flags, period);
        for (layer, is_sliding) in self.layers.iter_mut().zip(pattern) {
            layer.sliding_window = if is_sliding { window } else { None };
        }
        self.reads_sliding_window = true;
        Ok(self)
    }

    /// Makes the layers of these indices MoE layers.
    pub fn with_moe(mut self, moe: MoeConfig, is_moe: impl Fn(usize) -> bool) -> Self {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.is_moe = is_moe(index);
        }
        Self { moe: Some(moe), ..self }
    }

    /// Refuses settings that the file has and that the family did not implement.
    pub(super) fn check(&self, config: &Config) -> Result<()> {
        unsupported::check_gguf_decoder(config, self)?;
        if !self.is_bidirectional {
            config.allow_only(&name("use_bidirectional_attention", ""), &[false.into(), "vision".into()])?;
        }
        if self.moe.is_none() {
            config.allow_only(&name("", "expert_count"), &[0.into()])?;
        }
        if self.final_logit_softcapping.is_none() {
            config.allow_only(&name("final_logit_softcapping", "final_logit_softcapping"), &[0.into()])?;
        }
        if self.attn_logit_softcapping.is_none() {
            config.allow_only(&name("attn_logit_softcapping", "attn_logit_softcapping"), &[0.into()])?;
        }
        if self.query_rope.is_none() {
            config.allow_only(&rope::llama4_scaling_beta(), &[0.into()])?;
        }
        self.check_layer_types(config)
    }

    /// What `layer_types` may have for a layer, in old and new releases of Transformers.
    fn layer_types_of(&self, layer: &LayerConfig) -> &[&str] {
        match layer.mixer {
            Mixer::Attention if layer.sliding_window.is_some() => &[SLIDING_ATTENTION],
            Mixer::Attention if self.indexer.is_some() => &["indexed_attention", "full_attention"],
            Mixer::Attention | Mixer::LatentAttention(_) => &["full_attention", "attention"],
            Mixer::GatedDeltaNet(_) => &[LINEAR_ATTENTION],
            Mixer::Mamba2(_) => &[LINEAR_ATTENTION, "mamba"],
            Mixer::ShortConv(_) => &["conv"],
            Mixer::None if layer.is_moe => &["moe"],
            Mixer::None => &["mlp"],
        }
    }

    fn check_layer_types(&self, config: &Config) -> Result<()> {
        let setting = name("layer_types", "");
        let Some(listed) = config.get(&setting) else { return Ok(()) };
        let setting = config.describe(&setting);
        let count = self.layers.len();
        let Some(listed) = listed.as_array().filter(|listed| listed.len() == count) else {
            return Err(error!(Model, "{setting} must list {count} layers; repair that file"));
        };
        let remedy = "use a release of the model without that setting";
        for (layer, entry) in self.layers.iter().zip(listed) {
            ensure!(
                self.layer_types_of(layer).iter().any(|layer_type| entry == layer_type),
                Model,
                "{setting} has {entry}, which is not supported in this model; {remedy}"
            );
        }
        Ok(())
    }
}

/// Refuses another activation function under this key of `config.json`.
pub(crate) fn require_silu(config: &Config, key: &str) -> Result<()> {
    config.allow_only(&name(key, ""), &["silu".into(), "swish".into()])
}

/// GGUF counts the layers of a multi-token prediction (MTP) head among the model's. This skips their tensors.
fn count_layers_without_mtp(checkpoint: &Checkpoint) -> Result<usize> {
    let config = &checkpoint.config;
    let stored = layer_count(config, &name("num_hidden_layers", "block_count"))?;
    let mtp_layers = config.optional_count(&name("", "nextn_predict_layers"))?.filter(|_| !config.is_assistant());
    let count = stored - mtp_layers.unwrap_or(0).min(stored - 1);
    for index in count..stored {
        checkpoint.skip(&name("", format!("blk.{index}.")));
    }
    Ok(count)
}
