//! vLLM's `/render` routes, such as `/v1/chat/completions/render`, which tokenize a request without running it.

use serde_json::{Value, json};
use tokenmill::Prompt;

use crate::{
    error::Result,
    inference::{Caller, GenerateRequest, InferenceRequest, JsonRoute, ServedModel},
    json::{JsonField, JsonText, RawJson},
};

/// The most ids in a response, unless one context holds more.
const MAX_RENDERED_IDS: usize = 1 << 20;

/// The token ids that a request's prompts would have, in vLLM's shape. vllm-router asks for them to find the replica that
/// holds a prefix, and without them goes by load alone.
pub fn render(route: &JsonRoute, body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let InferenceRequest::Generate(request) = (route.parse)(body, served, caller)? else {
        return Err(body.invalid("has no prompt"));
    };
    let GenerateRequest { prompts, settings, prompt_field, .. } = *request;
    let field = body.get(prompt_field);
    let most = MAX_RENDERED_IDS.max(served.model.info().context);
    let mut total = 0;
    let mut raw = RawJson::default();
    let render = |prompt: Prompt| {
        let ids = served.model.encode_prompt(&prompt, &settings);
        let ids = ids.map_err(|error| field.wrap_error(error))?;
        total += ids.len();
        if total > most {
            return Err(field.invalid(&format!("has over {most} tokens in all; send fewer prompts at once")));
        }
        Ok(json!({"model": served.name, "token_ids": raw.hold(JsonText::of(&ids))}))
    };
    let list = prompts.into_iter().map(render).collect::<Result<Value>>()?;
    // Only `prompt` can hold several.
    Ok(InferenceRequest::Ready(raw.serialize(if prompt_field == "prompt" { &list } else { &list[0] })))
}
