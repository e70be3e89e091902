//! Tokenmill's server for the OpenAI, Anthropic, Ollama and llama.cpp APIs.
//!
//! A request flows one way, and each folder depends only on those that are listed after it:
//!
//! - `http` accepts connections, checks access, routes requests and streams responses. [`offline`] answers the same
//!   requests without HTTP.
//! - `protocols` parses each API's request into one `InferenceRequest`, and writes tokens back as that API's JSON.
//! - `registry` lists the models, and loads and unloads them on request.
//! - `inference` admits requests to a loaded model, and submits them to its engine.
//! - `json` reads and writes JSON within limits on memory.
//!
//! The caller supplies the [`Logger`] and the shutdown and reload [`Signal`]s. This crate never prints or exits.

pub mod cutoff;
mod disclosure;
mod error;
pub mod flags;
mod http;
mod ids;
mod inference;
mod json;
mod logger;
pub mod offline;
mod protocol;
mod protocols;
mod registry;
pub mod subtitles;
mod warning_header;

pub use axum::http::StatusCode;
pub use error::ApiError;
pub use http::{AccessControl, ApiKeys, Server, Signal, listen};
pub use inference::{JsonRoute, ModelKind, RequestDefaults, ServedModel, aliases, choose_model_by_name, name_matches};
pub use json::{JsonField, MAX_BODY_BYTES, parse_json_line};
pub use logger::{LogLevel, Logger};
pub use protocol::Protocol;
pub use protocols::openai::tool_call_json;
pub use registry::{Catalog, KeepAlive, ModelSpec, Registry};
