//! Submits requests to a model's engine. The HTTP routes and the offline path share this.

use futures_util::future::try_join_all;
use tokenmill::{PreparedInput, Stream};
use tokenmill_core::Field;

use super::{models::ServedModel, request::GenerateRequest, request_budget, reservation::Reservation, response_budget};
use crate::error::{ApiError, Result};

/// The most texts that one request gives an embedding model or a reranker at a time.
pub const TEXTS_PER_BATCH: usize = 64;

/// Takes the prompts out of a request, and starts generating their replies. `memory` grows before each costly step.
pub fn generate(request: &mut GenerateRequest, served: &ServedModel, memory: &mut Reservation) -> Result<Vec<Stream>> {
    let grammar_bytes = request_budget::grammar_bytes(request);
    memory.grow_to(grammar_bytes)?;
    let prompts = std::mem::take(&mut request.prompts);
    let count = prompts.len();
    let prepared = served
        .model
        .prepare(prompts, &request.settings)
        .map_err(|error| ApiError::with_param(&error, param_of(&error, request)))?;
    if request_budget::prompt_logprobs_bytes(request, prepared.prompt_tokens()) > response_budget::MAX_BYTES {
        return Err(response_budget::too_large());
    }
    memory.grow_to(grammar_bytes + request_budget::choices_bytes(request, count, prepared.prompt_tokens()))?;
    // The writer takes the logprobs from the tokens.
    Ok(prepared.generate(request.choices).into_iter().map(Stream::without_logprobs).collect())
}

/// What the request's protocol calls the field that an error is about. The default is the prompt.
fn param_of(error: &tokenmill::Error, request: &GenerateRequest) -> &'static str {
    match error.field() {
        Some(Field::ToolChoice) => "tool_choice",
        Some(Field::Tools) => "tools",
        Some(Field::Schema | Field::Grammar) => request.schema_field,
        Some(Field::MinTokens) => "min_tokens",
        Some(Field::TemplateVariables) => "chat_template_kwargs",
        _ => request.prompt_field,
    }
}

/// Submits all the inputs at once, so that the engine batches them, and returns their embeddings or scores.
pub async fn encode(inputs: &[PreparedInput]) -> tokenmill::Result<Vec<Vec<f32>>> {
    try_join_all(Vec::from_iter(inputs.iter().map(PreparedInput::start))).await
}
