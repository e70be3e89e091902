//! Parses raw inputs, each a string or a list of token ids: prompts to complete, and texts to embed.

use tokenmill::{EmbedSettings, PreparedInput};

use super::truncation;
use crate::{
    error::{ApiError, Result},
    inference::{Caller, ServedModel},
    json::JsonField,
};

/// The most texts to embed, or documents to rerank, in one request.
pub const MAX_INPUTS: usize = 2048;

/// Appended to every error about token ids to embed, since by default LangChain sends the ids of OpenAI's tokenizer.
const LANGCHAIN_REMEDY: &str =
    ". LangChain's OpenAIEmbeddings sends text if it is given check_embedding_ctx_length=False";

pub fn token_id(field: &JsonField, served: &ServedModel) -> Result<u32> {
    let last = served.model.info().vocabulary as i64 - 1;
    field.integer(0..=last)?.map(|id| id as u32).ok_or_else(|| field.must_be("a token id"))
}

pub fn token_ids(list: &JsonField, served: &ServedModel) -> Result<Vec<u32>> {
    list.items()?.map(|id| token_id(&id, served)).collect()
}

/// Refuses `field`, which asks to fill in a gap, if the model cannot do that.
pub fn check_can_infill(field: &JsonField, served: &ServedModel) -> Result<()> {
    if served.model.info().can_infill {
        return Ok(());
    }
    Err(field.invalid(
        "needs fill-in-the-middle (FIM) tokens, and this model has none; use a code model, such as Qwen2.5-Coder",
    ))
}

/// The texts in a field that holds one or a list, where each is a string or a list of token ids.
pub fn texts<'a>(field: &JsonField<'a>, most: usize) -> Result<Vec<JsonField<'a>>> {
    let texts = if field.value[0].is_number() { vec![field.clone()] } else { field.one_or_many()? };
    match texts.iter().find(|text| !text.value.is_string() && !text.value.is_array()) {
        Some(text) => Err(text.must_be("a string or a list of token ids")),
        None if (1..=most).contains(&texts.len()) => Ok(texts),
        None => Err(field.must_be(&format!("a string, or a list of 1 to {most} of them"))),
    }
}

/// Reads the input of an embedding route.
pub fn embedding_inputs(
    body: &JsonField,
    input: &JsonField,
    served: &ServedModel,
    caller: &Caller,
) -> Result<Vec<PreparedInput>> {
    let settings = embed_settings(body, served, caller)?;
    let read_ids = |field: &JsonField| {
        served
            .model
            .prepare_embedding_ids(token_ids(field, served)?, &settings)
            .map_err(|error| field.wrap_error(error))
    };
    let read = |field: JsonField| match field.value.as_str() {
        Some(text) => served.model.prepare_embedding(text, &settings).map_err(|error| field.wrap_error(error)),
        None => read_ids(&field)
            .map_err(|api_error: ApiError| ApiError { message: api_error.message + LANGCHAIN_REMEDY, ..api_error }),
    };
    let inputs = texts(input, MAX_INPUTS)?.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let truncated = inputs.iter().filter(|input| input.was_truncated()).count();
    if truncated > 0 {
        let context = served.model.info().context;
        body.log.note_truncation(format!("{truncated} of the texts were truncated to the model's {context} tokens"));
    }
    Ok(inputs)
}

fn embed_settings(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<EmbedSettings> {
    body.get("add_special_tokens").only(true.into())?;
    let (prompt_name, input_type) = (body.get("prompt_name"), body.get("input_type"));
    let mut settings = EmbedSettings::default();
    settings.dimensions = body.get("dimensions").count(1..=served.model.info().dimensions as i64)?;
    settings.truncate = truncation::is_wanted(body, caller)?;
    settings.prompt_name = prompt_name.text()?.map(str::to_owned);
    settings.input_type = input_type.text()?.map(str::to_owned);
    let chooser = if input_type.is_set() { &input_type } else { &prompt_name };
    if served.model.embedding_prompt(&settings).map_err(|error| chooser.wrap_error(error))?.is_none()
        && input_type.is_set()
    {
        input_type.ignore();
    }
    Ok(settings)
}
