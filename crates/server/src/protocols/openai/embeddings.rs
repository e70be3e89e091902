//! `/v1/embeddings`.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    error::Result,
    inference::{Caller, InferenceRequest, ServedModel},
    json::{JsonField, merged, short_float, with_list},
    protocols::common,
};

pub fn embeddings(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let is_base64 = body.get("encoding_format").word(&["float", "base64"])? == Some("base64");
    let texts = common::embedding_inputs(body, &body.get("input"), served, caller)?;
    let head = common::mark_truncated(body, json!({"object": "list", "model": served.name}));
    let write = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let data = vectors.into_iter().enumerate().map(|(index, vector)| {
            let embedding: Value = if is_base64 {
                BASE64_STANDARD.encode(vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>()).into()
            } else {
                vector.into_iter().map(short_float).collect()
            };
            merged(json!({"object": "embedding", "index": index}), Value::from_iter([("embedding", embedding)]))
        });
        let response = merged(head, json!({"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}));
        with_list(response, "data", &data.collect())
    };
    Ok(InferenceRequest::embed(texts, served, Box::new(write)))
}
