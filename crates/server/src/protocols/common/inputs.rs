//! Parses raw inputs, each a string or a list of token ids: prompts to complete, and texts to embed.

use crate::{
    error::{ApiError, Result},
    inference::ServedModel,
    json::JsonField,
};

const MAX_INPUTS: usize = 2048;

/// Appended to every error about token ids to embed, since by default LangChain sends the ids of OpenAI's tokenizer.
const LANGCHAIN_REMEDY: &str =
    ". LangChain's OpenAIEmbeddings sends text if it is given check_embedding_ctx_length=False";

pub fn token_ids(list: &JsonField, served: &ServedModel) -> Result<Vec<u32>> {
    let last = served.model.info().vocabulary as i64 - 1;
    list.items()?.map(|id| id.integer(0..=last)?.map(|id| id as u32).ok_or_else(|| id.must_be("a token id"))).collect()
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
pub fn embedding_inputs(body: &JsonField, input: &JsonField, served: &ServedModel) -> Result<Vec<Vec<u32>>> {
    body.get("dimensions").only(served.model.info().width.into())?;
    let truncates = body.get("truncate").is_on()?;
    let read_text = |field: &JsonField, text: &str| {
        served.model.embedding_ids(text, truncates).map_err(|error| {
            let mut api_error = field.wrap_error(error);
            if api_error.code.is_some() && !truncates {
                api_error.message += ", or set `truncate` to true";
            }
            api_error
        })
    };
    let read_ids = |field: &JsonField| {
        let ids = token_ids(field, served)?;
        served.model.check_embedding_ids(&ids).map_err(|error| field.wrap_error(error))?;
        Ok(ids)
    };
    let read = |field: JsonField| match field.value.as_str() {
        Some("") => Err(field.invalid("is empty; give some text")),
        Some(text) => read_text(&field, text),
        None => read_ids(&field)
            .map_err(|api_error: ApiError| ApiError { message: api_error.message + LANGCHAIN_REMEDY, ..api_error }),
    };
    texts(input, MAX_INPUTS)?.into_iter().map(read).collect()
}
