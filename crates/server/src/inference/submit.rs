//! Submits requests to a model's engine. The HTTP routes and the offline path share this.

use futures_util::future::try_join_all;
use tokenmill::{ErrorKind, Model, Stream, internal};

use super::{models::ServedModel, request::GenerateRequest, request_budget, reservation::Reservation};
use crate::error::{ApiError, Result};

/// The most texts that one request gives an embedding model at a time.
pub const TEXTS_PER_BATCH: usize = 64;

/// Takes the prompts out of a request, and starts generating their replies. `memory` grows before each costly step.
pub fn generate(request: &mut GenerateRequest, served: &ServedModel, memory: &mut Reservation) -> Result<Vec<Stream>> {
    let grammar_bytes = request_budget::grammar_bytes(request);
    memory.grow_to(grammar_bytes)?;
    let prompts = std::mem::take(&mut request.prompts);
    let count = prompts.len();
    let prepared = internal::prepare_choices(&served.model, prompts, &request.settings)
        .map_err(|error| ApiError::with_param(&error, param_of(&error, request)))?;
    memory.grow_to(grammar_bytes + request_budget::choices_bytes(request, count, prepared.prompt_tokens()))?;
    Ok(prepared.start(request.choices))
}

/// The request's field that an error is about, judged by its wording. The default is the prompt.
fn param_of(error: &tokenmill::Error, request: &GenerateRequest) -> &'static str {
    let message = error.to_string();
    if error.kind() != ErrorKind::InvalidInput || message.contains("refuses these") {
        return request.prompt_field;
    }
    let params = [
        ("`tool_choice`", "tool_choice"),
        ("`tools", "tools"),
        ("schema", request.schema_field),
        ("variable", "chat_template_kwargs"),
    ];
    params.into_iter().find(|(word, _)| message.contains(word)).map_or(request.prompt_field, |(_, param)| param)
}

/// Submits all the texts at once, so that the engine batches them, and returns their embeddings.
pub async fn embed(model: &Model, texts: Vec<Vec<u32>>) -> tokenmill::Result<Vec<Vec<f32>>> {
    let started = texts.into_iter().map(|ids| internal::start_embedding(model, ids));
    try_join_all(started.collect::<tokenmill::Result<Vec<_>>>()?).await
}
