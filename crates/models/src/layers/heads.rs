//! The heads that draft tokens from a model's hidden state: the one inside Qwen3.5, and Gemma 4's separate drafter.

use tokenmill_core::{AttentionMask, DraftHead, LinearWeights, Result, Rows, Value, Weight, ensure, error};

use super::{
    decoder::{Decoder, Layer, embedding},
    decoder_layer::{Loader, part},
};
use crate::checkpoint::{
    Checkpoint,
    config::{Name, name},
};

/// Reads an assistant's config, given the target model's.
pub(crate) type DescribeAssistant = fn(&Checkpoint, &Decoder) -> Result<Decoder>;

/// Which head a plan is to have.
pub(crate) enum Head {
    /// That in the model's own files.
    Own,
    Apart(Box<Checkpoint>, DescribeAssistant),
}

/// What a head takes from the model.
pub(crate) struct Trunk {
    pub embedding: Weight,
    pub output: Weight,
    /// The hidden state after the last norm. For a head of the model's own, it has every row.
    pub hidden: Value,
}

/// Qwen3.5's head: one more attention layer, whose keys and values the model stores as it goes.
///
/// Its row for a token and the hidden state before it is put at that token's position, one later than in training. RoPE
/// does not feel that, and a page then depends on no token after its own. Position 0 has no such row.
pub(crate) struct OwnHead {
    decoder: Decoder,
    index: usize,
}

impl OwnHead {
    pub fn read(model: &Decoder, checkpoint: &Checkpoint) -> Result<Self> {
        let (mut decoder, index) = (model.clone(), model.layers.len());
        decoder.layers.push(Layer { is_recurrent: false, ..model.layers[index - 1].clone() });
        let head = Self { decoder, index };
        ensure!(
            checkpoint.has(&head.part("fc.weight", "eh_proj.weight")),
            InvalidInput,
            "it has no multi-token head; use a release that keeps that, or draft with ngram or a smaller model"
        );
        checkpoint.alias(format!("model.layers.{index}."), "mtp.layers.0.");
        Ok(head)
    }

    fn part(&self, folder: &str, gguf: &str) -> Name {
        name(format!("mtp.{folder}"), format!("blk.{}.nextn.{gguf}", self.index))
    }

    fn input(&self, loader: &mut Loader, trunk: &Trunk, hidden: Value) -> Result<Value> {
        let (embedded, width) = (loader.builder.embed(trunk.embedding.clone()), self.decoder.width);
        let embedded = loader.norm(&self.part("pre_fc_norm_embedding", "enorm"), embedded, None)?;
        let hidden = loader.norm(&self.part("pre_fc_norm_hidden", "hnorm"), hidden, None)?;
        let (both, map) = (loader.builder.join([embedded, hidden]), self.part("fc", "eh_proj"));
        let map = loader.affine(&map, width, 2 * width, false)?;
        Ok(loader.builder.linear("draft input", both, [map], None)[0])
    }

    /// Appends to the model's last stage what fills the head's cache. Returns the loader that can go on to the head.
    pub fn follow<'a>(&'a self, model: Loader<'a>, trunk: &Trunk) -> Result<Loader<'a>> {
        let mut loader = model.hand_over(&self.decoder, None, AttentionMask::SkipsFirst);
        let before = loader.builder.delay(trunk.hidden);
        let x = self.input(&mut loader, trunk, before)?;
        let normed = loader.norm(&part(self.index, "input_layernorm", "attn_norm"), x, None)?;
        loader.store(self.index, normed)?;
        Ok(loader)
    }

    /// `hidden` is the wanted rows of the trunk's.
    pub fn build(&self, loader: &mut Loader, trunk: &Trunk, hidden: Value) -> Result<DraftHead> {
        let given = loader.builder.given(Rows::All, self.decoder.width);
        let x = self.input(loader, trunk, given)?;
        let x = (self.decoder.layer)(loader, self.index, x)?;
        let next_hidden = loader.norm(&self.part("norm", "shared_head_norm"), x, None)?;
        let output = LinearWeights { weight: trunk.output.clone(), bias: None };
        let [logits] = loader.builder.linear("logits", next_hidden, [output], None);
        Ok(DraftHead { stage: loader.builder.take_draft(logits), hidden, next_hidden, advances_position: true })
    }
}

/// Gemma 4's drafter: narrow layers with no keys or values of their own, which read the model's.
pub(crate) struct Assistant<'a> {
    decoder: Decoder,
    checkpoint: &'a Checkpoint,
}

impl<'a> Assistant<'a> {
    pub fn read(model: &Decoder, checkpoint: &'a Checkpoint, describe: DescribeAssistant) -> Result<Self> {
        // This shortlist only saves time. Without it, the draft is the likeliest of all tokens.
        checkpoint.skip(&name("masked_embedding.", "masked_embd"));
        Ok(Self { decoder: describe(checkpoint, model)?, checkpoint })
    }

    pub fn build<'b>(&'b self, model: Loader<'b>, trunk: &Trunk) -> Result<(Loader<'b>, DraftHead)> {
        let (&Decoder { width: outer, embedding_scale, .. }, checkpoint) = (model.decoder, self.checkpoint);
        let (width, tokens) = (self.decoder.width, checkpoint.rows(&embedding())?);
        let back = name("post_projection", "nextn.post_projection");
        if (tokens, checkpoint.rows(&back.join("weight", "weight"))?) != (trunk.output.rows(), outer) {
            return Err(error!(InvalidInput, "it has another vocabulary or width; use the drafter of this very model"));
        }
        let mut loader = model.hand_over(&self.decoder, Some(checkpoint), AttentionMask::Earlier);
        // One that is quantized already stays as it is.
        loader.quant = loader.quant.filter(|_| loader.table(&embedding(), width).is_ok());
        let (embedded, given) = (loader.builder.embed(trunk.embedding.clone()), loader.builder.given(Rows::All, outer));
        let embedded = loader.builder.scale(embedded, embedding_scale);
        let both = loader.builder.join([embedded, given]);
        let into = loader.affine(&name("pre_projection", "nextn.pre_projection"), width, 2 * outer, false)?;
        let [mut x] = loader.builder.linear("draft input", both, [into], None);
        for index in 0..self.decoder.layers.len() {
            x = (self.decoder.layer)(&mut loader, index, x)?;
        }
        let x = loader.norm(&name("model.norm", "output_norm"), x, None)?;
        let names = [name("lm_head.weight", "output.weight"), embedding()];
        let output =
            LinearWeights { weight: loader.table(&names[usize::from(!checkpoint.has(&names[0]))], width)?, bias: None };
        checkpoint.skip(&embedding());
        let linear_weights = [output, loader.affine(&back, outer, width, false)?];
        let [logits, next_hidden] = loader.builder.linear("logits", x, linear_weights, None);
        checkpoint.check_all_taken()?;
        let stage = loader.builder.take_draft(logits);
        Ok((loader, DraftHead { stage, hidden: trunk.hidden, next_hidden, advances_position: false }))
    }
}
