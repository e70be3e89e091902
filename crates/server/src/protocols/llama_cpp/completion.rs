//! Reads requests to `/completion` and `/infill`.

use tokenmill::{Infill, Prompt};

use super::{tokens::mixed_tokens, writer::LlamaWriter};
use crate::{
    error::Result,
    inference::{Caller, GenerateRequest, InferenceRequest, ServedModel},
    json::JsonField,
    protocols::{common, openai},
};

/// The most other files in a request to `/infill`.
const MAX_FILES: usize = 1024;

/// `/completion`. A list with a token id in it is one prompt, and any other list is several.
pub fn completion(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let field = body.get("prompt");
    let has_ids = field.value.as_array().is_some_and(|parts| parts.iter().any(|part| part.is_number()));
    let texts = if has_ids { vec![field] } else { common::texts(&field, openai::MAX_CHOICES)? };
    let prompt = |text: &JsonField| match text.value.as_str() {
        Some(text) => Ok(Prompt::Raw(text.into())),
        None => mixed_tokens(text, true, true, served).map(Prompt::Ids),
    };
    generate(body, texts.iter().map(prompt).collect::<Result<_>>()?, "prompt", served, caller)
}

/// `/infill`. Its `prompt` is the part of the line before the cursor, and so ends the prefix.
pub fn infill(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let prefix = body.get("input_prefix");
    common::check_can_infill(&prefix, served)?;
    let line = body.get("prompt").text()?.unwrap_or_default();
    let mut infill = Infill::new([prefix.required_text()?, line].concat(), body.get("input_suffix").required_text()?);
    let extra = body.get("input_extra");
    for file in extra.objects()? {
        let name = file.get("filename").text()?.unwrap_or("untitled");
        infill.files.push((name.into(), file.get("text").required_text()?.into()));
    }
    if infill.files.len() > MAX_FILES {
        return Err(extra.must_be(&format!("a list of at most {MAX_FILES} files")));
    }
    generate(body, vec![Prompt::Infill(infill)], "input_prefix", served, caller)
}

fn generate(
    body: &JsonField,
    mut prompts: Vec<Prompt>,
    prompt_field: &'static str,
    served: &ServedModel,
    caller: &Caller,
) -> Result<InferenceRequest> {
    let mut settings = openai::settings(body, "n_predict", served)?;
    let schema_field = common::read_structure(body, None, "json_schema", &mut settings)?;
    settings.log_probabilities = body.any(&["n_probs", "logprobs"]).count(0..=20)?.filter(|&count| count > 0);
    let choices = openai::choices(body, prompts.len(), &settings)?;
    common::truncate_prompts(body, &mut prompts, &settings, served, caller)?;
    let is_streaming = body.get("stream").is_on()?;
    let writer = Box::new(LlamaWriter::new(body, &settings, prompts.len() * choices, served)?);
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts,
        settings,
        choices,
        is_streaming,
        writer,
        prompt_field,
        schema_field,
    })))
}
