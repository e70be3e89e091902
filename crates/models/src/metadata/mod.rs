//! What a model specifies beside its network: tokenizer, chat template, generation settings and pooling.

pub(crate) mod added_tokens;
pub(crate) mod generation;
pub(crate) mod languages;
pub(crate) mod merges;
pub(crate) mod modules;
pub(crate) mod pooling;
pub(crate) mod sidecars;
pub(crate) mod text;
pub(crate) mod tokenizer_options;
pub(crate) mod vocabulary;
pub(crate) mod whisper_tokens;
