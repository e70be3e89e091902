//! The file formats. Each reader gives a `Checkpoint` for the weights and a `TextConfig` for the tokenizer.

pub(crate) mod apr;
pub(crate) mod companions;
pub(crate) mod gguf;
pub(crate) mod lora;
pub(crate) mod ollama;
pub(crate) mod safetensors;
pub(crate) mod sentence_transformers;
pub(crate) mod whisper_cpp;
