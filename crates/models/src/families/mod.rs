//! The model families. Each describes its computation once, for every format and device, and never runs it.

mod audio;
mod bert;
mod builder;
mod decoder;
mod experts;
mod gemma3;
mod gemma4;
mod heads;
mod layer;
mod limits;
mod llama;
mod mistral;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen3_asr;
pub(crate) mod releases;
mod rope;
mod smollm3;
mod unsupported;
mod whisper;

use tokenmill_core::{AudioPlans, DType, Plan, Result, ensure, error};

use crate::{Pooling, checkpoint::Checkpoint, config::Format};
use decoder::Decoder;
pub(crate) use heads::Head;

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

/// How to quantize float weights while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quant {
    /// Q8_0: about half the size of 16-bit weights, with little loss.
    Q8,
    /// Q4_0, with the output matrix in Q8_0: about a third of the size, with a loss that small models feel.
    Q4,
}

impl Quant {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Quant::Q8 => DType::Q8_0,
            Quant::Q4 => DType::Q4_0,
        }
    }
}

/// The sizes of a model. Where layers differ, the heads are those of the first that attends.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The rows of the embedding table, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The number of positions that the model was trained for.
    pub context: usize,
}

/// A model's plan, and what else its weights and settings say.
#[allow(missing_docs)]
pub struct Architecture {
    pub plan: Plan,
    pub family: &'static str,
    pub parameters: u64,
    pub sizes: Sizes,
    /// How an encoder's hidden states become an embedding. A decoder has none, and gives logits.
    pub pooling: Option<Pooling>,
    /// A speech model's encoder.
    pub audio: Option<AudioPlans>,
    /// What was left out or assumed, a sentence each.
    pub warnings: Vec<String>,
}

impl Architecture {
    /// Whether it is a language model, and neither an encoder nor a speech model.
    pub fn writes_text(&self) -> bool {
        self.pooling.is_none() && self.audio.is_none()
    }

    fn new(plan: Plan, family: &'static str, sizes: Sizes) -> Self {
        Self { plan, family, parameters: 0, sizes, pooling: None, audio: None, warnings: Vec::new() }
    }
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
        (Some(Head::Apart(drafter)), "gemma4") => drafter.config.add_defaults(gemma4::GEMMA4_UNIFIED.defaults),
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
