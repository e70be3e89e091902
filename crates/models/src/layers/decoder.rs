//! The forward pass of a causal language model: embedding, layers, final norm and LM head, and perhaps a draft head.

use tokenmill_core::{Error, LinearWeights, Plan, Result};

use super::{
    decoder_config::{DecoderConfig, Mixer},
    decoder_pooling,
    heads::{Assistant, DraftHeadKind, MtpHead, TargetModel},
    loader::{DecoderLoader, embed_tokens_name, lm_head_name},
};
use crate::{
    architecture::{Architecture, ImageInput, Sizes},
    checkpoint::{Checkpoint, Quant, config::name},
};

/// `safetensors.torch.save_model` keeps one name of a tied matrix, and that is the LM head's.
pub(crate) fn find_tied_embeddings(checkpoint: &mut Checkpoint) -> Result<()> {
    if checkpoint.config.flag(&name("tie_word_embeddings", ""), false)? {
        checkpoint.rename(&lm_head_name(), &embed_tokens_name());
    }
    Ok(())
}

pub(crate) fn build(
    decoder: &DecoderConfig,
    family: &'static str,
    checkpoint: &Checkpoint,
    quant: Option<Quant>,
    draft_kind: Option<&DraftHeadKind>,
) -> Result<Architecture> {
    decoder.check(&checkpoint.config)?;
    let mut loader = DecoderLoader::new(decoder, checkpoint, quant);
    let vocab_size = checkpoint.rows(&embed_tokens_name())?;
    let embed_tokens = loader.vocab_matrix(&embed_tokens_name(), decoder.hidden_size)?;

    let mtp = match draft_kind {
        Some(DraftHeadKind::Mtp(_)) => Some(MtpHead::read(decoder, checkpoint)?),
        _ => None,
    };
    let images = checkpoint.takes_images.then(|| image_input(decoder, checkpoint, vocab_size));
    let deepstack_layers = images.map_or(0, |images| images.deepstack_layers);
    loader.keeps_all_rows = mtp.is_some();

    let mut x = loader.builder.embed(embed_tokens.clone());
    let stream_scale = decoder.embedding_scale / decoder.residual_multiplier;
    x = loader.builder.scale(x, stream_scale);
    if !decoder.is_bidirectional {
        x = loader.builder.replace_by_embeds(x);
    }
    loader.per_layer_inputs = (decoder.per_layer_inputs)(&mut loader, x)?;
    loader.builder.end_stage(x);

    for index in 0..decoder.layers.len() {
        x = (decoder.decoder_layer)(&mut loader, index, x)?;
        // After the last layer, the rows of an image reach no result.
        if index < deepstack_layers && index + 1 < decoder.layers.len() {
            x = loader.builder.add_embeds(x, (index + 1) * decoder.hidden_size);
        }
        loader.builder.end_stage(x);
    }

    x = (decoder.final_norm)(&mut loader, x)?;
    let rerank_instruction = decoder_pooling::rerank_instruction(family, &checkpoint.config);
    if let Some(pooling) = decoder_pooling::read(decoder, family, checkpoint)? {
        // An embedding model ends with its hidden states.
        checkpoint.skip(&lm_head_name());
        loader.builder.end_stage(x);
        let plan = Plan { longrope_threshold: decoder.longrope_threshold, ..loader.builder.finish() };
        return Ok(Architecture {
            rerank_instruction: rerank_instruction.filter(|_| pooling.reranks),
            pooling: Some(pooling),
            ..Architecture::new(plan, family, sizes(decoder, vocab_size))
        });
    }

    // GGUF has no such setting. A tied model only lacks the tensor.
    let is_tied = !checkpoint.has(&lm_head_name())
        && checkpoint.config.flag(&name("tie_word_embeddings", ""), checkpoint.is_converted)?;
    let lm_head =
        if is_tied { embed_tokens.clone() } else { loader.vocab_matrix(&lm_head_name(), decoder.hidden_size)? };
    let draft_ids = draft_kind.map(|kind| kind.ids(lm_head.rows())).unwrap_or_default();
    let target = TargetModel { embed_tokens, lm_head: lm_head.clone(), hidden_states: x, draft_ids };
    if let Some(mtp) = &mtp {
        loader = mtp.fill_kv_cache(loader, &target)?;
        x = loader.builder.select_rows(x);
    }
    checkpoint.check_copies(&embed_tokens_name(), &target.embed_tokens)?;
    checkpoint.check_copies(&lm_head_name(), &lm_head)?;
    let loras = checkpoint.loras(&name("lm_head", "output"), vocab_size, decoder.hidden_size)?;
    let mut logits = loader.builder.linear("logits", x, LinearWeights { weight: lm_head, bias: None, loras }, None);
    if let Some(cap) = decoder.final_logit_softcapping {
        logits = loader.builder.soft_cap(logits, cap);
    }
    loader.builder.end_stage(logits);

    let (builder, draft_head) = if let Some(DraftHeadKind::Assistant { checkpoint, read_config, .. }) = draft_kind {
        let unusable = |cause: Error| cause.prepend("its drafter cannot be used: ");
        let assistant = Assistant::read(decoder, checkpoint, *read_config).map_err(unusable)?;
        let (builder, head) = assistant.build(loader, &target).map_err(unusable)?;
        (builder, Some(head))
    } else if let Some(mtp) = &mtp {
        let head = mtp.build(&mut loader, &target, x)?;
        (loader.builder, Some(head))
    } else {
        (loader.builder, None)
    };
    let mut plan = builder.finish();
    plan.longrope_threshold = decoder.longrope_threshold;
    plan.draft_head = draft_head;
    Ok(Architecture {
        draft_ids: target.draft_ids,
        images,
        input_embed_scale: if decoder.scales_input_embeds { stream_scale } else { 1.0 },
        rerank_instruction,
        ..Architecture::new(plan, family, sizes(decoder, vocab_size))
    })
}

fn image_input(decoder: &DecoderConfig, checkpoint: &Checkpoint, vocab_size: usize) -> ImageInput {
    let pad_token = checkpoint.config.get(&name("pad_token_id", "")).and_then(|id| id.as_u64());
    ImageInput {
        hidden_size: decoder.hidden_size,
        deepstack_layers: decoder.deepstack_layers,
        has_mrope: decoder.layers.iter().filter_map(|layer| layer.rope.as_ref()).any(|rope| !rope.axes.is_empty()),
        is_bidirectional: decoder.layers.iter().any(|layer| layer.has_bidirectional_images),
        max_bidirectional_tokens: 0,
        pad_token: pad_token.filter(|&id| id < vocab_size as u64).unwrap_or(0) as u32,
    }
}

fn sizes(decoder: &DecoderConfig, vocab_size: usize) -> Sizes {
    let attention_layer = decoder
        .layers
        .iter()
        .find(|layer| matches!(layer.mixer, Mixer::Attention | Mixer::LatentAttention(_)))
        .unwrap_or(&decoder.layers[0]);
    Sizes {
        layers: decoder.layers.len(),
        width: decoder.hidden_size,
        heads: decoder.num_attention_heads,
        kv_heads: attention_layer.num_key_value_heads,
        head_size: attention_layer.head_dim,
        vocabulary: vocab_size,
        context: decoder.context,
    }
}
