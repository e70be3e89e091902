//! Tells from a request's path which API it belongs to. That decides the shape of its errors and streams.

use axum::extract::Request;

/// An API that the server speaks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// OpenAI's chat completions, completions, embeddings and audio.
    OpenAi,
    /// OpenAI's Responses API, which streams in its own way.
    Responses,
    /// Anthropic's Messages API.
    Anthropic,
    /// Ollama's routes under `/api`.
    Ollama,
    /// llama.cpp's own routes, such as `/completion`.
    LlamaCpp,
}

impl Protocol {
    pub(crate) fn of(request: &Request) -> Self {
        match request.uri().path() {
            path if path.starts_with("/api/") => Self::Ollama,
            path if path.starts_with("/v1/messages") => Self::Anthropic,
            path if path.starts_with("/v1/responses") => Self::Responses,
            path if path.starts_with("/v1/models") && request.headers().contains_key("anthropic-version") => {
                Self::Anthropic
            }
            "/completion" | "/completions" | "/infill" | "/tokenize" | "/detokenize" | "/apply-template" | "/props" => {
                Self::LlamaCpp
            }
            _ => Self::OpenAi,
        }
    }
}
