//! The OpenAI API, with one file for each route.

pub mod audio;
mod chat_completions;
mod completions;
mod embeddings;
mod env_block;
mod models;
mod output;
mod params;
mod render;
mod rerank;
mod responses;
mod responses_input;
mod responses_output;
mod stored_responses;

pub use chat_completions::read_chat;
pub use models::{model, models};
pub use output::{logprobs, tool_call_json};
pub use params::{MAX_CHOICES, choices, offer_tools, settings};
pub use render::render;
pub use rerank::rerank;
pub use stored_responses::{delete_response, stored_response};

use crate::inference::{JsonRoute, ModelKind};

/// The routes that are served both over HTTP and offline.
pub static ROUTES: [JsonRoute; 5] = [
    JsonRoute { path: "/v1/chat/completions", model_kind: ModelKind::Text, parse: chat_completions::chat_completions },
    JsonRoute { path: "/v1/completions", model_kind: ModelKind::Text, parse: completions::completions },
    JsonRoute { path: "/v1/responses", model_kind: ModelKind::Text, parse: responses::responses },
    JsonRoute { path: "/v1/embeddings", model_kind: ModelKind::Embeddings, parse: embeddings::embeddings },
    JsonRoute { path: "/v1/rerank", model_kind: ModelKind::Rerank, parse: rerank },
];
