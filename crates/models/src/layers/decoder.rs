//! The transformer decoder that the families share: its settings, and all that surrounds its layers.

use std::sync::Arc;

use tokenmill_core::{Activation, Error, LinearWeights, Result, RopeConfig, Value, ensure, error};

use super::{
    decoder_layer::Loader,
    experts::Experts,
    heads::{Assistant, Head, OwnHead, Trunk},
    limits::{head_size, layer_count},
    rope, unsupported,
};
use crate::{
    architecture::{Architecture, Sizes},
    checkpoint::{
        Checkpoint, Quant,
        config::{Config, Name, name},
    },
};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
pub(crate) const LINEAR: &str = "linear_attention";

#[derive(Clone)]
pub(crate) struct Decoder {
    pub layers: Vec<Layer>,
    /// Appends the layer of this index to the plan, given its input.
    pub layer: fn(&mut Loader, usize, Value) -> Result<Value>,
    /// Appends what the layers need beside the embedding, which it is given.
    pub prelude: fn(&mut Loader, Value) -> Result<Option<Value>>,
    pub width: usize,
    pub heads: usize,
    pub context: usize,
    pub short_context: Option<usize>,
    pub epsilon: f32,
    pub activation: Activation,
    pub experts: Option<Experts>,
    pub embedding_scale: f32,
    /// What scores are multiplied by, if not one over the root of the head size.
    pub attention_scale: Option<f32>,
    pub logit_cap: Option<f32>,
    /// Norms multiply by one more than their weight. GGUF converters have added that already.
    pub offset_norms: bool,
    /// Which maps must have biases. The others have one only if the file does, since GGUF has no such settings.
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub feed_forward_bias: bool,
    /// Each query and key head is normalized before RoPE.
    pub head_norms: bool,
    /// Each value head is normalized, with no weight.
    pub value_norms: bool,
    /// Each query head is followed by a gate for its result.
    pub gated_heads: bool,
    /// GGUF converters interleave the two halves of each query and key head.
    pub interleaved_heads: bool,
    /// One matrix holds the query, key and value, and another the gate and up.
    pub fused: bool,
    /// Whether the family has sliding windows, and has taken them from the settings.
    pub reads_window: bool,
}

/// What may differ from layer to layer.
#[derive(Clone)]
pub(crate) struct Layer {
    pub kv_heads: usize,
    pub head_size: usize,
    pub rope_config: Option<Arc<RopeConfig>>,
    pub window: Option<usize>,
    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub lender: Option<usize>,
    /// Its values come from the map for its keys.
    pub key_is_value: bool,
    pub is_recurrent: bool,
    pub has_experts: bool,
    /// How many times wider than the settings say its feed-forward part is.
    pub widening: usize,
}

pub(crate) fn embedding() -> Name {
    name("model.embed_tokens.weight", "token_embd.weight")
}

impl Decoder {
    /// Reads the settings that every family spells alike, for one whose layers are Llama's.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        checkpoint.config.allow_only(&name("hidden_act", ""), &["silu".into(), "swish".into()])?;
        Self::read_any(checkpoint, rope::Turns::Whole)
    }

    /// As [`Self::read`], for a family that checks its own activation, and may turn only part of a head.
    pub fn read_any(checkpoint: &Checkpoint, turns: rope::Turns) -> Result<Self> {
        let config = &checkpoint.config;
        config.allow_only(&name("quantization_config.quant_method", ""), &[])?;
        config.allow_only(&name("quantization.bits", ""), &[])?;
        config.allow_only(&name("attn_logit_softcapping", "attn_logit_softcapping"), &[0.into()])?;
        config.allow_only(&name("is_causal", "attention.causal"), &[true.into()])?;

        let width = config.count(&name("hidden_size", "embedding_length"), None)?;
        let heads = config.count(&name("num_attention_heads", "attention.head_count"), None)?;
        let head_size =
            head_size(config, &name("head_dim", "attention.key_length"), Some(width / heads).filter(|&n| n > 0))?;
        let context = config.count(&name("max_position_embeddings", "context_length"), None)?;
        let rope = rope::global(checkpoint, head_size, context, turns)?;
        // GGUF counts a head that drafts tokens among the layers.
        let stored = layer_count(config, &name("num_hidden_layers", "block_count"))?;
        let drafting = config.optional_count(&name("", "nextn_predict_layers"))?.filter(|_| !config.is_assistant());
        let count = stored - drafting.unwrap_or(0).min(stored - 1);
        (count..stored).for_each(|index| checkpoint.skip(&name("", format!("blk.{index}."))));
        let layer = |index| {
            Ok(Layer {
                kv_heads: config.count_at(
                    &name("num_key_value_heads", "attention.head_count_kv"),
                    index,
                    Some(heads),
                )?,
                head_size,
                rope_config: Some(rope.rope_config.clone()),
                window: None,
                lender: None,
                key_is_value: false,
                is_recurrent: false,
                has_experts: false,
                widening: 1,
            })
        };
        let attention_bias = config.flag(&name("attention_bias", ""), false)?;
        Ok(Self {
            layers: (0..count).map(layer).collect::<Result<_>>()?,
            layer: |loader, index, x| loader.plain_layer(index, x),
            prelude: |_, _| Ok(None),
            width,
            heads,
            context: rope.context,
            short_context: rope.short_context,
            epsilon: config.number(&name("rms_norm_eps", "attention.layer_norm_rms_epsilon"), Some(1e-6))? as f32,
            activation: Activation::Silu,
            experts: None,
            embedding_scale: 1.0,
            attention_scale: None,
            logit_cap: None,
            offset_norms: false,
            qkv_bias: attention_bias,
            output_bias: attention_bias,
            feed_forward_bias: config.flag(&name("mlp_bias", ""), false)?,
            head_norms: false,
            value_norms: false,
            gated_heads: false,
            interleaved_heads: false,
            fused: false,
            reads_window: false,
        })
    }

    /// Whether each layer is of a `kind` other than full attention. A folder's `layer_types` may say so, or a `list` of
    /// flags. Otherwise all are but one in every `period`.
    pub fn pattern(&self, config: &Config, kind: &str, list: &Name, period: usize) -> Vec<bool> {
        let listed = [&name("layer_types", ""), list].into_iter().find_map(|name| config.get(name)?.as_array());
        let is_on = |index: usize| {
            listed.and_then(|list| list.get(index)).map(|entry| entry == kind || entry == true || entry == 1)
        };
        (0..self.layers.len()).map(|index| is_on(index).unwrap_or(!(index + 1).is_multiple_of(period))).collect()
    }

    /// Gives the layers the window that the settings name, if they name one.
    pub fn with_window(mut self, config: &Config, period: usize) -> Result<Self> {
        let window = config.optional_count(&name("sliding_window", "attention.sliding_window"))?;
        let slides = self.pattern(config, SLIDING, &name("", "attention.sliding_window_pattern"), period);
        self.layers.iter_mut().zip(slides).for_each(|(layer, slides)| layer.window = window.filter(|_| slides));
        self.reads_window = true;
        Ok(self)
    }

    /// Refuses what the settings ask for and the family did not take up.
    fn check(&self, config: &Config) -> Result<()> {
        unsupported::check_gguf_decoder(config, self)?;
        if self.experts.is_none() {
            config.allow_only(&name("", "expert_count"), &[0.into()])?;
        }
        if self.logit_cap.is_none() {
            config.allow_only(&name("final_logit_softcapping", "final_logit_softcapping"), &[0.into()])?;
        }
        let (setting, remedy) = (name("layer_types", ""), "use a release of the model without that setting");
        let Some(listed) = config.get(&setting) else { return Ok(()) };
        let (setting, count) = (config.describe(&setting), self.layers.len());
        let listed = listed.as_array().filter(|listed| listed.len() == count);
        let listed = listed.ok_or_else(|| error!(Model, "{setting} must list {count} layers; repair that file"))?;
        for (layer, given) in self.layers.iter().zip(listed) {
            let kind = if layer.is_recurrent { LINEAR } else { layer.window.map_or(FULL, |_| SLIDING) };
            ensure!(given == kind, Model, "{setting} has {given}, which is not supported in this model; {remedy}");
        }
        Ok(())
    }

    pub fn build(
        &self,
        family: &'static str,
        checkpoint: &Checkpoint,
        quant: Option<Quant>,
        drafts: Option<&Head>,
    ) -> Result<Architecture> {
        self.check(&checkpoint.config)?;
        let (mut loader, vocabulary) = (Loader::new(self, checkpoint, quant), checkpoint.rows(&embedding())?);
        let (embedding, head) = (loader.table(&embedding(), self.width)?, name("lm_head.weight", "output.weight"));
        // GGUF has no such setting, and only lacks the tensor.
        let is_tied = !checkpoint.has(&head)
            && checkpoint.config.flag(&name("tie_word_embeddings", ""), checkpoint.is_converted)?;
        let head = if is_tied { embedding.clone() } else { loader.table(&head, self.width)? };

        let own_head = matches!(drafts, Some(Head::Own)).then(|| OwnHead::read(self, checkpoint)).transpose()?;
        loader.keeps_rows = own_head.is_some();

        let x = loader.builder.embed(embedding.clone());
        let mut x = loader.builder.scale(x, self.embedding_scale);
        loader.prelude = (self.prelude)(&mut loader, x)?;
        loader.builder.end_stage(x);
        for index in 0..self.layers.len() {
            x = (self.layer)(&mut loader, index, x)?;
            loader.builder.end_stage(x);
        }
        let mut x = loader.norm(&name("model.norm", "output_norm"), x, None)?;
        let trunk = Trunk { embedding, output: head.clone(), hidden: x };
        if let Some(own_head) = &own_head {
            loader = own_head.follow(loader, &trunk)?;
            x = loader.builder.select_rows(x);
        }
        let [logits] = loader.builder.linear("logits", x, [LinearWeights { weight: head, bias: None }], None);
        let logits = self.logit_cap.map_or(logits, |cap| loader.builder.soft_cap(logits, cap));
        loader.builder.end_stage(logits);

        let (draft_head, mut plan) = match drafts {
            Some(Head::Apart(drafter, describe)) => {
                let build = |assistant: Assistant| {
                    assistant.build(loader, &trunk).map(|(loader, head)| (Some(head), loader.builder.finish()))
                };
                let built = Assistant::read(self, drafter, *describe).and_then(build);
                built.map_err(|cause| Error::new(cause.kind(), format!("its drafter cannot be used: {cause}")))?
            }
            _ => {
                (own_head.as_ref().map(|head| head.build(&mut loader, &trunk, x)).transpose()?, loader.builder.finish())
            }
        };
        (plan.short_context, plan.draft_head) = (self.short_context, draft_head);
        let first = self.layers.iter().find(|layer| !layer.is_recurrent).unwrap_or(&self.layers[0]);
        let (&Self { width, heads, context, .. }, &Layer { kv_heads, head_size, .. }) = (self, first);
        let sizes = Sizes { layers: self.layers.len(), width, heads, kv_heads, head_size, vocabulary, context };
        Ok(Architecture::new(plan, family, sizes))
    }
}
