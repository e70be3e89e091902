//! The one form into which every protocol parses a request.

use serde_json::Value;
use tokenmill::{PreparedInput, Prompt, Settings};

use super::{
    models::{ModelKind, ServedModel},
    response_store::OwnResponses,
    writer::ProtocolWriter,
};
use crate::{
    error::Result,
    json::{JsonField, JsonText},
};

/// A route that takes a JSON body and needs a model.
pub struct JsonRoute {
    /// Its URL path, such as `/v1/chat/completions`.
    pub path: &'static str,
    /// The kind of model that it needs.
    pub model_kind: ModelKind,
    pub(crate) parse: fn(&JsonField, &ServedModel, &Caller) -> Result<InferenceRequest>,
}

/// What applies to a request beside its body. The default is for the offline path.
#[derive(Default)]
pub struct Caller {
    /// Whether input is truncated for a request that does not say.
    pub truncates: bool,
    /// The responses that are stored for its API key.
    pub responses: Option<OwnResponses>,
}

pub enum InferenceRequest {
    Generate(Box<GenerateRequest>),
    Encode(EncodeRequest),
    /// A response that is already complete, since it needs no engine.
    Ready(JsonText),
}

impl InferenceRequest {
    pub fn ready(response: &Value) -> Self {
        Self::Ready(JsonText::of(response))
    }

    /// As [`Self::ready`], for an answer that a client may read as a stream of lines.
    pub fn ready_line(response: &Value) -> Self {
        Self::Ready(format!("{response}\n").as_str().into())
    }
}

/// Texts to embed, or pairs of texts to score.
pub struct EncodeRequest {
    pub inputs: Vec<PreparedInput>,
    /// The most memory that the results and the response take.
    pub response_bytes: usize,
    pub write: WriteResults,
}

/// Makes a response from the result of each input and their total number of tokens.
pub type WriteResults = Box<dyn FnOnce(Vec<Vec<f32>>, usize) -> JsonText + Send>;

impl InferenceRequest {
    pub fn embed(inputs: Vec<PreparedInput>, served: &ServedModel, write: WriteResults) -> Self {
        /// The `f32` of a vector, and its text in the response.
        const BYTES_PER_NUMBER: usize = 4 + 12;
        let response_bytes = inputs.len() * served.model.info().dimensions * BYTES_PER_NUMBER;
        Self::Encode(EncodeRequest { inputs, response_bytes, write })
    }
}

pub struct GenerateRequest {
    pub prompts: Vec<Prompt>,
    pub settings: Settings,
    /// The number of replies to each prompt (OpenAI's `n`). Replies are numbered prompt by prompt.
    pub choices: usize,
    pub is_streaming: bool,
    pub writer: Box<dyn ProtocolWriter>,
    /// The request's fields that hold the prompt, and the schema or grammar, which errors name as `param`.
    pub prompt_field: &'static str,
    pub schema_field: &'static str,
}
