//! `/tokenize`, `/detokenize` and `/apply-template`. The first two take vLLM's fields too.

use serde_json::{Value, json};
use tokenmill::{EmbedSettings, Prompt};

use crate::{
    error::Result,
    inference::{Caller, InferenceRequest, ModelKind, ServedModel},
    json::{JsonField, JsonList, with_list},
    protocols::{common, openai},
};

/// The most tokens in a response.
const MAX_TOKENS: usize = 1 << 20;

/// The ids of a string, or of a list of strings and token ids. BOS comes only before a string at the start.
pub(super) fn mixed_tokens(
    field: &JsonField,
    adds_bos: bool,
    parses_special: bool,
    served: &ServedModel,
) -> Result<Vec<u32>> {
    let tokenizer = served.model.tokenizer();
    let mut ids = Vec::new();
    for (index, part) in field.one_or_many()?.into_iter().enumerate() {
        let Some(text) = part.value.as_str() else {
            ids.push(common::token_id(&part, served)?);
            continue;
        };
        let encoded = if parses_special { tokenizer.encode_raw(text) } else { tokenizer.encode(text) };
        let encoded = encoded.map_err(|error| part.wrap_error(error))?;
        ids.extend(tokenizer.bos().filter(|bos| adds_bos && index == 0 && encoded.first() != Some(bos)));
        ids.extend(encoded);
    }
    Ok(ids)
}

/// `/tokenize`. vLLM calls the text `prompt` and adds BOS by default, and also takes `messages`.
pub fn tokenize(body: &JsonField, served: &ServedModel, _caller: &Caller) -> Result<InferenceRequest> {
    let tokenizer = served.model.tokenizer();
    let field = body.any(&["content", "prompt", "messages"]);
    let ids = if field.path == "messages" {
        let chat = Prompt::Chat(openai::read_chat(body, served)?.0);
        tokenizer.encode_prompt(&chat).map_err(|error| field.wrap_error(error))?
    } else {
        let adds_bos = body.any(&["add_special", "add_special_tokens"]).flag()?.unwrap_or(field.path == "prompt");
        let mut ids = mixed_tokens(&field, adds_bos, body.get("parse_special").flag()? != Some(false), served)?;
        if adds_bos && served.kind() == ModelKind::Embeddings {
            // This is the token that ends every text, such as BERT's `[SEP]`.
            let empty = served.model.prepare_embedding("", &EmbedSettings::default());
            ids.extend(empty.ok().and_then(|input| input.ids().last().copied()));
        }
        ids
    };
    if ids.len() > MAX_TOKENS {
        return Err(field.invalid(&format!("has over {MAX_TOKENS} tokens; send it in parts")));
    }
    let with_piece = |&id: &u32| {
        // A piece that is part of a character is given as its bytes.
        let piece = String::from_utf8(tokenizer.token_bytes(id).unwrap_or_default());
        json!({"id": id, "piece": piece.map_or_else(|error| Value::from(error.into_bytes()), Value::from)})
    };
    let tokens: JsonList =
        if body.get("with_pieces").is_on()? { ids.iter().map(with_piece).collect() } else { ids.iter().collect() };
    let mut head = json!({"count": ids.len(), "max_model_len": served.model.info().context});
    if body.get("return_token_strs").is_on()? {
        head["token_strs"] = ids.iter().map(|&id| tokenizer.spelling(id)).collect();
    }
    Ok(InferenceRequest::Ready(with_list(head, "tokens", &tokens)))
}

/// `/detokenize`. llama.cpp calls the text `content`, and vLLM `prompt`.
pub fn detokenize(body: &JsonField, served: &ServedModel, _caller: &Caller) -> Result<InferenceRequest> {
    let field = body.get("tokens");
    let ids = common::token_ids(&field, served)?;
    let render = || served.model.tokenizer().render(&Prompt::Ids(ids)).map_err(|error| field.wrap_error(error));
    let text = if field.is_used() { render()? } else { String::new() };
    Ok(InferenceRequest::ready(&json!({"content": text, "prompt": text})))
}

/// `/apply-template`.
pub fn apply_template(body: &JsonField, served: &ServedModel, _caller: &Caller) -> Result<InferenceRequest> {
    let chat = Prompt::Chat(openai::read_chat(body, served)?.0);
    let text = served.model.tokenizer().render(&chat).map_err(|error| body.get("messages").wrap_error(error))?;
    Ok(InferenceRequest::ready(&json!({"prompt": text})))
}
