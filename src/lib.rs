//! Runs language and speech models on your own hardware, from the files in which they were published.
//!
//! ```no_run
//! use tokenmill::{Model, Settings};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-360M-Instruct")?;
//! for token in model.generate("Why is the sky blue?", &Settings::default())? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), tokenmill::Error>(())
//! ```
//!
//! A [`Model`] can be cloned and used from many threads. Their requests are run with continuous batching and prefix
//! caching, and neither changes any result. A request is honoured in full or refused with an [`Error`].
//!
//! To pick each token yourself, see [`Session`].
//!
//! To build a server on it, see [`Model::prepare`], [`Stream::poll_next`], [`Model::prepare_embedding`],
//! [`Model::check_health`] and [`Model::stats`].
//!
//! The library never prints, and reads no environment variables but those that locate the stores of models, the hub, and
//! the home and cache folders.
//!
//! A program that follows a release's user docs, these pages included, keeps working. It is broken only where users gain,
//! with the upgrade step in `CHANGELOG.md`. Everything else may change, such as hidden items and the `tokenmill-*` crates.
//! What you stored with a release, such as a disk cache, opens whole in every later one.

#[cfg(feature = "futures")]
mod async_stream;
mod canceller;
mod conversation;
mod hub;
mod info;
mod load;
mod lora;
mod model;
mod options;
mod reply;
mod sampler_chain;
mod session;
mod settings;
mod speech;
mod task;
mod tokenizer;
mod truncate;
mod vision;

#[cfg(feature = "futures")]
pub use async_stream::AsyncStream;
pub use canceller::Canceller;
pub use conversation::{Conversation, Turn};
pub use hub::{CachedModel, cached_models, pull};
pub use info::{CoreMlInfo, Gpu, ModelInfo, ModelStats};
pub use load::{ModelPaths, gpus};
pub use lora::Lora;
pub use model::Model;
pub use options::{DEFAULT_MODEL, Device, DownloadProgress, Draft, Kv, LoadOptions};
pub use reply::{Reply, Stream};
pub use session::Session;
pub use settings::Settings;
pub use speech::{
    Audio, DEFAULT_SPEECH_MODEL, LiveTranscription, Segment, SpeechSettings, Transcript, Transcription, Word,
};
pub use task::{EmbedSettings, Embedding, PreparedInput, PreparedRequest, RankedDocument, RerankSettings};
pub use tokenizer::Tokenizer;
pub use tokenmill_core::{Error, ErrorKind, OpTime, RegionTime, Result};
pub use tokenmill_coreml::{CoreMlPrefill, CoreMlUnits};
pub use tokenmill_engine::{StopReason, Timings};
pub use tokenmill_image::Image;
pub use tokenmill_models::Quant;
pub use tokenmill_text::{
    Chat, Grammar, Infill, Logprobs, Message, Prompt, Token, TokenLogprob, Tool, ToolCall, ToolChoice,
};
pub use truncate::Dropped;

/// Has `cargo test` compile the programs that the README and the manual show.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
struct Manual;
