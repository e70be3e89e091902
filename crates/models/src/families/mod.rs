//! The model families, one file each, and their registry.
//!
//! A family describes its forward pass once, for every file format and device, and never runs it.

mod bert;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod modernbert;
mod nemotron_h;
mod nomic_bert;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_asr;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen4;
pub(crate) mod releases;
mod smollm3;
mod whisper;

use tokenmill_core::{Result, ensure, error};

use crate::{
    architecture::Architecture,
    checkpoint::adapter::ANOTHER_BASE,
    checkpoint::{
        Checkpoint, Quant, Renames,
        config::{Config, Format},
    },
    layers::{
        decoder,
        decoder_config::DecoderConfig,
        heads::{DraftHeadKind, DraftVocabulary},
        unsupported,
    },
};

struct Family {
    /// Its own name, then the other values that `model_type` or GGUF's `general.architecture` may have for it.
    names: &'static [&'static str],
    /// A JSON object of defaults for the settings that a file leaves out: Transformers' own, and any under GGUF's keys.
    defaults: &'static str,
    renames: Renames,
    definition: Definition,
    /// Tokens that end its replies. GGUF has no room for the list in `generation_config.json`.
    stop_tokens: &'static [&'static str],
}

enum Definition {
    /// The family configures the shared decoder.
    Decoder(fn(&Checkpoint) -> Result<DecoderConfig>),
    /// The family builds its plans itself.
    Custom(fn(&Checkpoint, Option<Quant>) -> Result<Architecture>),
}

const FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    ministral3::MINISTRAL3,
    mixtral::MIXTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3_moe::QWEN3_MOE,
    qwen3_vl::QWEN3_VL,
    qwen3_next::QWEN3_NEXT,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    qwen4::QWEN4,
    gemma2::GEMMA2,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gemma4::GEMMA4_UNIFIED,
    phi3::PHI3,
    smollm3::SMOLLM3,
    gpt_oss::GPT_OSS,
    deepseek_v3::DEEPSEEK_V3,
    deepseek_v3::GLM4_MOE_LITE,
    nemotron_h::NEMOTRON_H,
    granite::GRANITE,
    granite::GRANITE_MOE_HYBRID,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
    bert::MPNET,
    nomic_bert::NOMIC_BERT,
    modernbert::MODERNBERT,
    whisper::WHISPER,
    qwen3_asr::QWEN3_ASR,
];

impl Family {
    fn name(&self) -> &'static str {
        self.names[0]
    }
}

fn find(architecture: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.names.contains(&architecture))
}

/// The name of the family that a `model_type` or `general.architecture` belongs to.
pub(crate) fn name_of(architecture: &str) -> Option<&'static str> {
    find(architecture).map(Family::name)
}

pub(crate) fn stop_tokens(architecture: &str) -> &'static [&'static str] {
    find(architecture).map_or(&[], |family| family.stop_tokens)
}

/// The config of a checkpoint whose family uses the shared decoder.
pub(crate) fn decoder_config(checkpoint: &Checkpoint) -> Result<Option<DecoderConfig>> {
    match find(&checkpoint.config.architecture).map(|family| &family.definition) {
        Some(Definition::Decoder(read_config)) => read_config(checkpoint).map(Some),
        _ => Ok(None),
    }
}

/// A draft head in a checkpoint of its own. Only Gemma 4 has one.
pub(crate) fn assistant_head(checkpoint: Checkpoint, vocabulary: DraftVocabulary) -> DraftHeadKind {
    DraftHeadKind::Assistant { checkpoint: checkpoint.into(), read_config: gemma4::read_assistant_config, vocabulary }
}

/// Refuses what the settings alone show to be unsupported.
pub(crate) fn check_supported(config: &Config) -> Result<()> {
    supported_family(config).map(drop)
}

fn supported_family(config: &Config) -> Result<&'static Family> {
    let name = &config.architecture;
    ensure!(
        name != "clip" || config.format != Format::Gguf,
        Model,
        "it is the mmproj file of a model; give the model's own file"
    );
    let family = find(name).ok_or_else(|| {
        let mut known: Vec<_> = FAMILIES.iter().map(Family::name).collect();
        known.dedup();
        error!(Model, "architecture `{name}` is not supported; use a model of one of these: {}", known.join(", "))
    })?;
    ensure!(
        config.format == Format::HuggingFace || !matches!(family.name(), "whisper" | "qwen3_asr" | "qwen4"),
        Model,
        "`{name}` models do not load from GGUF; use the model's Hugging Face folder"
    );
    unsupported::check_gguf(config)?;
    Ok(family)
}

/// Finds the checkpoint's family and builds its plan.
pub(crate) fn build(
    checkpoint: &mut Checkpoint,
    quant: Option<Quant>,
    mut draft_head: Option<DraftHeadKind>,
) -> Result<Architecture> {
    ensure!(
        !checkpoint.config.is_assistant(),
        Model,
        "it only drafts for a Gemma 4 model; give it as that one's draft"
    );
    let family = supported_family(&checkpoint.config)?;
    if family.name() == nemotron_h::NEMOTRON_H.name() {
        nemotron_h::adapt_config(&mut checkpoint.config);
    }
    checkpoint.config.add_defaults(family.defaults);
    checkpoint.set_renames(family.renames);
    check_adapter_families(checkpoint, family)?;
    decoder::find_tied_embeddings(checkpoint)?;
    if let Some(draft_head) = &mut draft_head {
        prepare_draft_head(family, draft_head)?;
    }

    let mut architecture = match family.definition {
        Definition::Decoder(read_config) => {
            decoder::build(&read_config(checkpoint)?, family.name(), checkpoint, quant, draft_head.as_ref())?
        }
        Definition::Custom(build) => build(checkpoint, quant)?,
    };
    checkpoint.check_adapters_used()?;
    architecture.parameters = checkpoint.parameters();
    architecture.warnings = checkpoint.warnings.clone();

    architecture.warnings.extend(checkpoint.check_unused()?);
    if quant.is_some() {
        ensure!(
            architecture.plan.weights().iter().any(|weight| !weight.dtype().is_float()),
            InvalidInput,
            "no row of its weights is a multiple of 32 values, so it cannot be quantized; load it as it is"
        );
    }
    Ok(architecture)
}

/// Refuses a LoRA adapter that was trained on a model of another family, and any for a speech model.
fn check_adapter_families(checkpoint: &Checkpoint, family: &Family) -> Result<()> {
    // In GGUF, these go by one name.
    let in_gguf = |name| match name {
        "mistral" | "mixtral" => "llama",
        "roberta" | "xlm-roberta" => "bert",
        "glm4_moe_lite" => "deepseek_v3",
        name => name,
    };
    // A Granite 4 without Mamba-2 is converted as a plain Granite.
    let may_be_granite_4 = |name, format| name == "granitemoehybrid" || (name == "granite" && format == Format::Gguf);
    let own = family.name();
    for adapter in &checkpoint.adapters {
        if matches!(own, "whisper" | "qwen3_asr") {
            return Err(adapter.error("a speech model takes no adapters; merge it into its base model"));
        }
        if let Some(base) = adapter.base_architecture.as_deref().map(|base| name_of(base).unwrap_or(base))
            && in_gguf(base) != in_gguf(own)
            && !(may_be_granite_4(base, adapter.format) && may_be_granite_4(own, checkpoint.config.format))
        {
            return Err(
                adapter.error(format!("it was trained on a {base} model, and this is a {own} model, {ANOTHER_BASE}"))
            );
        }
    }
    Ok(())
}

/// Refuses a draft head that the family cannot use, and fills in an assistant's default settings.
fn prepare_draft_head(family: &Family, draft_head: &mut DraftHeadKind) -> Result<()> {
    let name = family.name();
    let lacking = match (draft_head, name) {
        (DraftHeadKind::Mtp(_), "qwen3_5" | "qwen3_5_moe") => return Ok(()),
        (DraftHeadKind::Assistant { checkpoint, .. }, "gemma4") => {
            checkpoint.config.add_defaults(gemma4::GEMMA4_UNIFIED.defaults);
            return Ok(());
        }
        (DraftHeadKind::Mtp(_), _) => "multi-token head",
        (DraftHeadKind::Assistant { .. }, _) => "use for Gemma 4's drafter",
    };
    Err(error!(InvalidInput, "a {name} model has no {lacking}; draft with ngram or a smaller model"))
}
