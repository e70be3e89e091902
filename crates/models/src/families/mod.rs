//! The model families. Each describes its computation once, for every format and device, and never runs it.

mod bert;
mod gemma3;
mod gemma4;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen3_asr;
pub(crate) mod releases;
mod smollm3;
mod whisper;

use tokenmill_core::{Result, ensure, error};

use crate::{
    architecture::Architecture,
    checkpoint::{Checkpoint, Quant, config::Format},
    layers::{decoder::Decoder, heads::Head, unsupported},
};

struct Family {
    /// Its own name, then whatever else `model_type` in a folder and `general.architecture` in GGUF call it.
    names: &'static [&'static str],
    /// A JSON object of what Transformers takes for the settings that a `config.json` leaves out.
    defaults: &'static str,
    kind: Kind,
    /// Tokens that end its replies. GGUF has no room for the list in `generation_config.json`.
    stop_tokens: &'static [&'static str],
}

enum Kind {
    /// Sets the switches of the shared decoder.
    Decoder(fn(&Checkpoint) -> Result<Decoder>),
    /// Builds all of its plans itself.
    Whole(fn(&Checkpoint, Option<Quant>) -> Result<Architecture>),
}

const FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    phi3::PHI3,
    smollm3::SMOLLM3,
    bert::BERT,
    whisper::WHISPER,
    qwen3_asr::QWEN3_ASR,
];

/// A draft head in a checkpoint of its own. Only Gemma 4 has one.
pub(crate) fn assistant_head(checkpoint: Checkpoint) -> Head {
    Head::Apart(checkpoint.into(), gemma4::describe_assistant)
}

fn find(architecture: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.names.contains(&architecture))
}

/// The name of the family that goes by this one.
pub(crate) fn name_of(architecture: &str) -> Option<&'static str> {
    find(architecture).map(|family| family.names[0])
}

pub(crate) fn build(mut checkpoint: Checkpoint, quant: Option<Quant>, mut head: Option<Head>) -> Result<Architecture> {
    let name = &checkpoint.config.architecture;
    ensure!(
        !checkpoint.config.is_assistant(),
        Model,
        "it only drafts for a Gemma 4 model; give it as that one's draft"
    );
    let family = find(name).ok_or_else(|| {
        let mut known: Vec<_> = FAMILIES.iter().map(|family| family.names[0]).collect();
        known.dedup();
        error!(Model, "architecture `{name}` is not supported; use a model of one of these: {}", known.join(", "))
    })?;
    ensure!(
        checkpoint.config.format == Format::Folder || !matches!(family.names[0], "whisper" | "qwen3_asr"),
        Model,
        "`{name}` models load only from safetensors; use the model's Hugging Face folder"
    );
    unsupported::check_gguf(&checkpoint.config)?;
    checkpoint.config.add_defaults(family.defaults);
    match (&mut head, family.names[0]) {
        (None, _) | (Some(Head::Own), "qwen3_5" | "qwen3_5_moe") => {}
        (Some(Head::Apart(drafter, _)), "gemma4") => drafter.config.add_defaults(gemma4::GEMMA4_UNIFIED.defaults),
        (Some(head), name) => {
            let kind = if matches!(head, Head::Own) { "multi-token head" } else { "use for Gemma 4's drafter" };
            return Err(error!(InvalidInput, "a {name} model has no {kind}; draft with ngram or a smaller model"));
        }
    }
    let mut architecture = match family.kind {
        Kind::Decoder(describe) => describe(&checkpoint)?.build(family.names[0], &checkpoint, quant, head.as_ref())?,
        Kind::Whole(build) => build(&checkpoint, quant)?,
    };
    (architecture.parameters, architecture.warnings) = (checkpoint.parameters(), checkpoint.warnings.clone());
    checkpoint.check_all_taken()?;
    if let Some(quant) = quant {
        ensure!(
            architecture.plan.weights().iter().any(|weight| weight.dtype() == quant.dtype()),
            InvalidInput,
            "no row of its weights is a multiple of 32 values, so it cannot be quantized; load it as it is"
        );
    }
    Ok(architecture)
}

pub(crate) fn stop_tokens(architecture: &str) -> &'static [&'static str] {
    find(architecture).map_or(&[], |family| family.stop_tokens)
}
