//! Parses raw inputs, each a string or a list of token ids: prompts to complete, and texts to embed.

use super::truncation;
use crate::{
    error::{ApiError, Result},
    inference::{Caller, ServedModel},
    json::JsonField,
};

const MAX_INPUTS: usize = 2048;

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
) -> Result<Vec<Vec<u32>>> {
    body.get("dimensions").only(served.model.info().width.into())?;
    body.get("add_special_tokens").only(true.into())?;
    let truncates = truncation::is_wanted(body, caller)?;
    let context = served.model.info().context;
    let mut truncated = 0;
    let mut read_text = |field: &JsonField, text: &str| {
        let ids = served.model.embedding_ids(text, truncates).map_err(|error| field.wrap_error(error))?;
        truncated += usize::from(truncates && ids.len() == context && served.model.embedding_ids(text, false).is_err());
        Ok(ids)
    };
    let read_ids = |field: &JsonField| {
        let ids = token_ids(field, served)?;
        served.model.check_embedding_ids(&ids).map_err(|error| field.wrap_error(error))?;
        Ok(ids)
    };
    let read = |field: JsonField| match field.value.as_str() {
        Some(text) => read_text(&field, text),
        None => read_ids(&field)
            .map_err(|api_error: ApiError| ApiError { message: api_error.message + LANGCHAIN_REMEDY, ..api_error }),
    };
    let inputs = texts(input, MAX_INPUTS)?.into_iter().map(read).collect();
    if truncated > 0 {
        body.log.note_truncation(format!("{truncated} of the texts were truncated to the model's {context} tokens"));
    }
    inputs
}
