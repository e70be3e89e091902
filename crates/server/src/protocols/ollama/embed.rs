//! `/api/embed` and `/api/embeddings`.

use std::time::Instant;

use serde_json::{Value, json};

use crate::{
    error::Result,
    inference::{Caller, InferenceRequest, ServedModel},
    json::{JsonField, JsonText, merged, short_float, with_list},
    protocols::common,
};

fn numbers(vector: Vec<f32>) -> Value {
    vector.into_iter().map(short_float).collect()
}

fn normalized(vector: Vec<f32>) -> Vec<f32> {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.into_iter().map(|x| (f64::from(x) / length) as f32).collect()
}

/// `/api/embed`. As in Ollama, the vectors are L2-normalized whatever the model's config says.
pub fn embed(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let input = body.get("input");
    let started = Instant::now();
    let is_empty = !input.is_set() || *input.value == "" || *input.value == json!([]);
    let texts = if is_empty { Vec::new() } else { common::embedding_inputs(body, &input, served, caller)? };
    let head = common::mark_truncated(body, json!({"model": served.name}));
    let write = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let total = started.elapsed().as_nanos() as u64;
        let response = merged(head, json!({"total_duration": total, "load_duration": 0, "prompt_eval_count": tokens}));
        with_list(response, "embeddings", &vectors.into_iter().map(normalized).map(numbers).collect())
    };
    Ok(InferenceRequest::embed(texts, served, Box::new(write)))
}

/// `/api/embeddings`, the older route, for one text. It returns the model's vector without normalizing it.
pub fn embed_one(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    body.get("prompt").required_text()?;
    let texts = common::embedding_inputs(body, &body.get("prompt"), served, caller)?;
    let head = common::mark_truncated(body, json!({}));
    let write =
        |vectors: Vec<Vec<f32>>, _| JsonText::of(&merged(head, json!({"embedding": numbers(vectors.concat())})));
    Ok(InferenceRequest::embed(texts, served, Box::new(write)))
}
