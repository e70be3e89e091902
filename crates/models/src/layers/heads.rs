//! Draft heads for speculative decoding, which predict tokens from the target model's hidden state: Qwen3.5's
//! multi-token prediction (MTP) head, and Gemma 4's assistant.

use std::ops::Range;

use tokenmill_core::{AttentionMask, DraftHead, LinearWeights, Result, Rows, Value, Weight, ensure};

use super::{
    builder::PlanBuilder,
    decoder_config::{DecoderConfig, LayerConfig, Mixer},
    loader::{DecoderLoader, embed_tokens_name, in_layer, lm_head_name},
};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Name, name},
    },
    families,
};

/// Reads an assistant's config, given the target model's.
pub(crate) type ReadAssistantConfig = fn(&Checkpoint, &DecoderConfig) -> Result<DecoderConfig>;

/// A vocabulary is roughly in the order of frequency, so these first ids make up nearly all of English text and code.
const COMMON_IDS: Range<usize> = 0..65_536;

/// Gemma's vocabulary has its single characters near the end, with the space, digits and punctuation first among them.
const GEMMA_COMMON_CHARACTERS: Range<usize> = 236_743..238_791;

/// The tokens that a draft head chooses from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DraftVocabulary {
    /// All of the model's.
    Whole,
    /// Only the common ones, as in FR-Spec (Zhao et al., 2025). Most of a head's time goes on its logits.
    Short,
}

impl DraftVocabulary {
    /// Its ids among `vocab_size`. A short vocabulary has the first ids, and any `other_common_ids`.
    fn ids(self, vocab_size: usize, other_common_ids: Option<Range<usize>>) -> Vec<Range<usize>> {
        if self == Self::Whole || vocab_size <= COMMON_IDS.end {
            return Vec::from_iter(Some(0..vocab_size));
        }
        [COMMON_IDS].into_iter().chain(other_common_ids.filter(|ids| ids.end <= vocab_size)).collect()
    }
}

/// Which draft head to add to a plan.
pub(crate) enum DraftHeadKind {
    /// The MTP head in the model's own checkpoint.
    Mtp(DraftVocabulary),
    /// An assistant, which has a checkpoint of its own.
    Assistant { checkpoint: Box<Checkpoint>, read_config: ReadAssistantConfig, vocabulary: DraftVocabulary },
}

impl DraftHeadKind {
    /// The ids that the head has logits for, in their order.
    pub(super) fn ids(&self, vocab_size: usize) -> Vec<Range<usize>> {
        match self {
            Self::Mtp(vocabulary) => vocabulary.ids(vocab_size, None),
            Self::Assistant { vocabulary, .. } => vocabulary.ids(vocab_size, Some(GEMMA_COMMON_CHARACTERS)),
        }
    }
}

/// Whether a checkpoint has an MTP head that [`MtpHead`] can run.
pub(crate) fn has_mtp_head(checkpoint: &Checkpoint) -> bool {
    let is_qwen3_5 = families::name_of(&checkpoint.config.architecture).is_some_and(|name| name.starts_with("qwen3_5"));
    is_qwen3_5
        && checkpoint.tensors().keys().any(|name| name == "mtp.fc.weight" || name.ends_with("nextn.eh_proj.weight"))
}

/// The logits of the ranges of `ids`, one range after another.
fn draft_logits(builder: &mut PlanBuilder, hidden: Value, lm_head: &Weight, ids: &[Range<usize>]) -> Value {
    let logits_of = |builder: &mut PlanBuilder, ids: &Range<usize>| {
        let weight = if ids.len() == lm_head.rows() { lm_head.clone() } else { lm_head.slice(ids.clone()) };
        builder.linear("logits", hidden, LinearWeights::new(weight, None), None)
    };
    let mut logits = logits_of(builder, &ids[0]);
    for more_ids in &ids[1..] {
        let more = logits_of(builder, more_ids);
        logits = builder.concat(logits, more);
    }
    logits
}

/// What a draft head uses of the model that it drafts for.
pub(super) struct TargetModel {
    pub embed_tokens: Weight,
    pub lm_head: Weight,
    /// The output of the final norm. For an MTP head it has every row, and not only those that need logits.
    pub hidden_states: Value,
    /// The ids that the head is to have logits for.
    pub draft_ids: Vec<Range<usize>>,
}

/// Qwen3.5's MTP head: one more attention layer, whose KV cache the target model fills in its own forward pass.
///
/// The entry for a token and the hidden state before it is stored at that token's position, one later than in training.
/// RoPE is relative, so the shift changes nothing, and a KV block then depends on no later token. Position 0 has no
/// entry.
pub(super) struct MtpHead {
    /// The target's config, with the head as one more layer.
    decoder: DecoderConfig,
    /// The index of that layer.
    index: usize,
}

impl MtpHead {
    pub fn read(target: &DecoderConfig, checkpoint: &Checkpoint) -> Result<Self> {
        let index = target.layers.len();
        let mut decoder = target.clone();
        decoder.layers.push(LayerConfig { mixer: Mixer::Attention, ..target.layers[index - 1].clone() });
        let head = Self { decoder, index };
        ensure!(
            checkpoint.has(&head.name("fc.weight", "eh_proj.weight")),
            InvalidInput,
            "it has no multi-token head; use a release that keeps that, or draft with ngram or a smaller model"
        );
        checkpoint.alias(format!("model.layers.{index}."), "mtp.layers.0.");
        Ok(head)
    }

    fn name(&self, hf: &str, gguf: &str) -> Name {
        name(format!("mtp.{hf}"), format!("blk.{}.nextn.{gguf}", self.index))
    }

    /// The layer's input: `fc(concat(norm(embedding), norm(hidden)))`.
    fn input(&self, loader: &mut DecoderLoader, target: &TargetModel, hidden: Value) -> Result<Value> {
        let hidden_size = self.decoder.hidden_size;
        let embeds = loader.builder.embed(target.embed_tokens.clone());
        let embeds = loader.norm(&self.name("pre_fc_norm_embedding", "enorm"), embeds, None)?;
        let hidden = loader.norm(&self.name("pre_fc_norm_hidden", "hnorm"), hidden, None)?;
        let x = loader.builder.concat(embeds, hidden);
        let fc = loader.linear_weights(&self.name("fc", "eh_proj"), hidden_size, 2 * hidden_size, false)?;
        Ok(loader.builder.linear("draft input", x, fc, None))
    }

    /// Appends the ops that fill the head's KV cache to the target's last stage. Returns the loader for
    /// [`Self::build`].
    pub fn fill_kv_cache<'a>(&'a self, loader: DecoderLoader<'a>, target: &TargetModel) -> Result<DecoderLoader<'a>> {
        let checkpoint = loader.checkpoint;
        let mut loader = loader.for_draft_head(&self.decoder, checkpoint, AttentionMask::SkipsFirst);
        let previous_hidden = loader.builder.token_shift(target.hidden_states);
        let x = self.input(&mut loader, target, previous_hidden)?;
        let normed = loader.norm(&in_layer(self.index, "input_layernorm", "attn_norm"), x, None)?;
        loader.write_kv(self.index, normed)?;
        Ok(loader)
    }

    /// The forward pass for one draft token. `hidden` is the target's hidden states in the rows that have logits.
    pub fn build(&self, loader: &mut DecoderLoader, target: &TargetModel, hidden: Value) -> Result<DraftHead> {
        let previous_hidden = loader.builder.input_embeds(Rows::All, self.decoder.hidden_size);
        let x = self.input(loader, target, previous_hidden)?;
        let x = (self.decoder.decoder_layer)(loader, self.index, x)?;
        let next_hidden = loader.norm(&self.name("norm", "shared_head_norm"), x, None)?;
        let logits = draft_logits(&mut loader.builder, next_hidden, &target.lm_head, &target.draft_ids);
        Ok(DraftHead { stage: loader.builder.end_draft_stage(logits), hidden, next_hidden, advances_position: true })
    }
}

/// Gemma 4's assistant: a few narrow layers that read the target's KV cache, and have none of their own.
pub(super) struct Assistant<'a> {
    decoder: DecoderConfig,
    checkpoint: &'a Checkpoint,
}

impl<'a> Assistant<'a> {
    pub fn read(target: &DecoderConfig, checkpoint: &'a Checkpoint, read_config: ReadAssistantConfig) -> Result<Self> {
        // This picks a shortlist of tokens for each draft, which only saves time. A short vocabulary does that here.
        checkpoint.skip(&name("masked_embedding.", "masked_embd"));
        Ok(Self { decoder: read_config(checkpoint, target)?, checkpoint })
    }

    /// The forward pass for one draft token. It takes over the target's loader, and hands back its builder.
    pub fn build(&self, loader: DecoderLoader, target: &TargetModel) -> Result<(PlanBuilder, DraftHead)> {
        let &DecoderConfig { hidden_size: target_size, embedding_scale, .. } = loader.decoder;
        let checkpoint = self.checkpoint;
        let hidden_size = self.decoder.hidden_size;
        let post_projection = name("post_projection", "nextn.post_projection");
        let vocab_size = checkpoint.rows(&embed_tokens_name())?;
        let output_size = checkpoint.rows(&post_projection.join("weight", "weight"))?;
        ensure!(
            vocab_size == target.lm_head.rows() && output_size == target_size,
            InvalidInput,
            "it has another vocabulary or width; use the drafter of this very model"
        );
        let mut loader = loader.for_draft_head(&self.decoder, checkpoint, AttentionMask::Earlier);
        // An assistant that is quantized already stays as it is.
        if loader.quant.is_some() && loader.vocab_matrix(&embed_tokens_name(), hidden_size).is_err() {
            loader.quant = None;
        }

        let embeds = loader.builder.embed(target.embed_tokens.clone());
        let previous_hidden = loader.builder.input_embeds(Rows::All, target_size);
        let embeds = loader.builder.scale(embeds, embedding_scale);
        let mut x = loader.builder.concat(embeds, previous_hidden);
        let pre_projection = name("pre_projection", "nextn.pre_projection");
        let pre_projection = loader.linear_weights(&pre_projection, hidden_size, 2 * target_size, false)?;
        x = loader.builder.linear("draft input", x, pre_projection, None);

        for index in 0..self.decoder.layers.len() {
            x = (self.decoder.decoder_layer)(&mut loader, index, x)?;
        }

        x = loader.norm(&name("model.norm", "output_norm"), x, None)?;
        let lm_head = if checkpoint.has(&lm_head_name()) { lm_head_name() } else { embed_tokens_name() };
        let lm_head = loader.vocab_matrix(&lm_head, hidden_size)?;
        checkpoint.skip(&embed_tokens_name());
        let post_projection = loader.linear_weights(&post_projection, target_size, hidden_size, false)?;
        let logits = draft_logits(&mut loader.builder, x, &lm_head, &target.draft_ids);
        let next_hidden = loader.builder.linear("logits", x, post_projection, None);
        checkpoint.check_unused()?;

        let stage = loader.builder.end_draft_stage(logits);
        Ok((loader.builder, DraftHead { stage, hidden: target.hidden_states, next_hidden, advances_position: false }))
    }
}
