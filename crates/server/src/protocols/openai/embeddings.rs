//! `/v1/embeddings`.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    error::Result,
    inference::{InferenceRequest, ServedModel},
    json::{JsonField, merged, short_float, with_list},
    protocols::common,
};

pub fn embeddings(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    let is_base64 = body.get("encoding_format").word(&["float", "base64"])? == Some("base64");
    body.unsupported(&["truncate_prompt_tokens"], "set `truncate` to true")?;
    let texts = common::embedding_inputs(body, &body.get("input"), served)?;
    let model = served.name.clone();
    let write = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let data = vectors.into_iter().enumerate().map(|(index, vector)| {
            let embedding: Value = if is_base64 {
                BASE64_STANDARD.encode(vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>()).into()
            } else {
                vector.into_iter().map(short_float).collect()
            };
            merged(json!({"object": "embedding", "index": index}), Value::from_iter([("embedding", embedding)]))
        });
        let response =
            json!({"object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        with_list(response, "data", &data.collect())
    };
    Ok(InferenceRequest::Embed(texts, Box::new(write)))
}
