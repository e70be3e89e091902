//! Drops input that does not fit in the context, if the request or the server's options ask for that.

use serde_json::Value;
use tokenmill::{Prompt, Settings};

use crate::{
    error::Result,
    inference::{Caller, ServedModel},
    json::JsonField,
};

/// Reads `truncate`, and OpenAI's `truncation`.
pub fn is_wanted(body: &JsonField, caller: &Caller) -> Result<bool> {
    let truncation = body.get("truncation").word(&["auto", "disabled"])?.map(|mode| mode == "auto");
    Ok(body.get("truncate").flag()?.or(truncation).unwrap_or(caller.truncates))
}

pub fn truncate_prompts(
    body: &JsonField,
    prompts: &mut [Prompt],
    settings: &Settings,
    served: &ServedModel,
    caller: &Caller,
) -> Result<()> {
    let context = served.model.info().context;
    prompts.iter_mut().try_for_each(|prompt| truncate_to(context, body, prompt, settings, served, caller))
}

/// As [`truncate_prompts`], for one prompt and a context that may be shorter than the model's.
pub fn truncate_to(
    context: usize,
    body: &JsonField,
    prompt: &mut Prompt,
    settings: &Settings,
    served: &ServedModel,
    caller: &Caller,
) -> Result<()> {
    // Any error comes again when the prompt is submitted, and is then blamed on its field.
    if is_wanted(body, caller)?
        && let Ok(Some(dropped)) = served.model.truncate(prompt, context, settings)
    {
        let what = match dropped.messages.len() {
            0 => format!("{} tokens", dropped.tokens),
            count => format!("its {count} oldest messages"),
        };
        body.log.note_truncation(format!("the prompt was truncated to fit the context, and lost {what}"));
    }
    Ok(())
}

/// Adds `"truncated": true` to the fields of a response, if input was dropped.
pub fn mark_truncated(body: &JsonField, mut response: Value) -> Value {
    if body.log.was_truncated() {
        response["truncated"] = true.into();
    }
    response
}
