//! Deals with the fields that a route's parser has not read. One that would define the answer is refused. Any other is a
//! hint, and the response's warning names it.

use serde_json::{Value, json};

use crate::{error::Result, json::JsonField};

/// The objects whose own fields are settings too.
const NESTED: [&str; 7] =
    ["options", "output_config", "reasoning", "stream_options", "structured_outputs", "text", "thinking"];

/// Fields of OpenAI, Anthropic, Ollama, llama.cpp and vLLM that define the answer. Each is off when it is false, zero or
/// empty. Some are honoured on other routes.
const REFUSED: [(&[&str], &str); 14] = [
    (&["mirostat", "dynatemp_range"], "use `temperature` with `top_p` or `min_p`"),
    (&["lora"], "give the adapter's name as `model`"),
    (&["use_beam_search", "watermarking", "repetition_detection", "vllm_xargs", "logits_processors"], "leave it out"),
    (&["bad_words"], "ban tokens with `logit_bias`"),
    (&["grammar_lazy", "grammar_triggers"], "offer `tools`, or give a grammar for the whole answer"),
    (&["structural_tag", "whitespace_pattern", "guided_whitespace_pattern"], "write a `grammar`"),
    (&["disable_any_whitespace", "disable_additional_properties"], "say that in the schema or a `grammar`"),
    (&["prompt_logprobs", "echo"], "use `echo` with `logprobs` on /v1/completions"),
    (&["truncate_prompt_tokens", "truncation_side"], "leave it out, and set `truncate` to true"),
    (
        &["chat_template", "template", "system_prompt", "documents", "add_special_tokens"],
        "write the whole prompt yourself, and send it raw",
    ),
    (&["functions", "function_call", "container", "mcp_servers"], "offer functions in `tools`"),
    (&["images", "image_data", "audio", "prompt_embeds"], "send text, or images as parts of a message's `content`"),
    (&["background", "conversation", "previous_input_messages", "moderation", "kv_transfer_params"], "leave it out"),
    (
        &[
            "suffix",
            "tools",
            "response_format",
            "format",
            "grammar",
            "json_schema",
            "guided_json",
            "guided_grammar",
            "guided_regex",
            "guided_choice",
            "previous_response_id",
            "continue_final_message",
            "logprobs",
            "n_probs",
            "post_sampling_probs",
            "logprob_token_ids",
            "return_token_ids",
            "return_tokens_as_token_ids",
            "return_token_offsets",
            "return_prompt_text",
            "reasoning_budget_message",
        ],
        "leave it out on this route",
    ),
];

/// The same for fields that are off at another value, which is the only one that is accepted.
fn neutral_value(key: &str) -> Option<Value> {
    Some(match key {
        "n" | "n_cmpl" | "best_of" | "tfs_z" | "length_penalty" => json!(1),
        "add_generation_prompt" | "include_reasoning" | "use_activation" | "normalize" => json!(true),
        "modalities" => json!(["text"]),
        "embed_dtype" => json!("float32"),
        "embd_normalize" => json!(2),
        _ => return None,
    })
}

pub fn check_unread_fields(object: &JsonField) -> Result<()> {
    for key in object.value.as_object().into_iter().flat_map(|fields| fields.keys()) {
        let field = object.peek(key);
        if object.path.is_empty() && NESTED.contains(&key.as_str()) && field.value.is_object() {
            check_unread_fields(&field)?;
        } else if !object.log.was_read(&field.path) {
            check_unread(object, key, &field)?;
        }
    }
    Ok(())
}

fn check_unread(object: &JsonField, key: &str, field: &JsonField) -> Result<()> {
    if let Some(neutral) = neutral_value(key) {
        return field.only(neutral);
    }
    if let Some((_, remedy)) = REFUSED.iter().find(|(keys, _)| keys.contains(&key)) {
        return object.unsupported(&[key], remedy);
    }
    match key {
        "min_keep" => drop(field.integer(0..=1)?),
        "adaptive_target" if field.value.as_f64() >= Some(0.0) => field.only(json!(-1))?,
        "reasoning_format" => drop(field.word(&["auto", "deepseek"])?),
        "truncation_direction" => drop(field.word(&["right", "Right"])?),
        "endianness" => drop(field.word(&["native", "little"])?),
        // Zero is a value for most settings, as in a `keep_alive` of 0.
        _ if field.is_used() || field.value.is_number() => field.ignore(),
        _ => {}
    }
    Ok(())
}
