//! Reads published models and turns them into plans. It knows nothing of any device.
//!
//! Each part uses only those listed before it:
//!
//! | Part | Owns |
//! | --- | --- |
//! | `files` | Reading text and JSON within limits, and which paths a model may lead to |
//! | `checkpoint` | A model's config and named tensors, in one form for every file format |
//! | `metadata` | Tokenizer, chat template, generation and pooling settings |
//! | `architecture` | What a family builds: the plan and the model's sizes |
//! | `layers` | Shared building blocks: the decoder, the encoder, attention, RoPE, MoE and draft heads |
//! | `families` | One file for each architecture, like Transformers' modeling files |
//! | `vision` | Image processors and vision towers |
//! | `formats` | The readers of GGUF, safetensors, APR, whisper.cpp's files, LoRA adapters, Ollama's manifests and sentence-transformers' modules |
//! | `preflight` | Refusing a model from its config or header, before its weights are downloaded |
//! | `source` | The entry point, which detects the format of a path |
//! | `export` | Saving a quantized model as GGUF |
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod architecture;
mod checkpoint;
mod export;
mod families;
mod files;
mod formats;
mod layers;
mod metadata;
mod preflight;
mod source;
mod vision;

pub use architecture::{AlignmentHeads, Architecture, ImageInput, Sizes};
pub use checkpoint::{adapter::Adapter, quant::Quant};
pub use export::{GgufExport, GgufText};
pub use files::{
    exact_json::{Placeholders, has_long_numbers, keep_digits_of_calls},
    read::{
        check_json_size, decode_text, is_truthy, json_fits, parse_object, read_json, read_member, read_optional_json,
        read_text, recognize, strip_utf8_bom,
    },
    safe_paths::{is_plain_name, safe_join, stays_inside},
    surrogates::replace_lone_surrogates,
};
pub use formats::{
    companions::{DRAFTER_WORDS, GgufRole},
    gguf::split_name,
    lora::ADAPTER_WEIGHTS,
    safetensors::{
        PROCESSOR_FILES, PYTORCH_FILES, QUANTIZATION_CONFIGS, check_quantization, conversion_command, shard_names,
    },
};
pub use layers::heads::DraftVocabulary;
pub use metadata::{
    added_tokens::AddedToken,
    generation::{GenerationConfig, SamplingDefaults, TokenRules},
    languages::{Language, gap_before},
    modules::dense_files,
    pooling::{HeadLayer, Pool, Pooling},
    sidecars::{ADAPTER_CONFIG, Sidecar, refuse_adapter, sidecars},
    text::{OllamaTemplate, TextConfig, Vocabulary},
    tokenizer_options::TokenizerOptions,
    vocabulary::{GgufVocabulary, TokenKind},
};
pub use preflight::{check_config, check_gguf_start};
pub use source::Source;
pub use vision::{AveragePool, ImageLayout, ImageMarkup, ImageProcessor, PositionEmbeddings, VisionModel, VisionTower};
