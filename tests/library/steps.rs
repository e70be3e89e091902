//! Compares every step of a reply with Transformers, by feeding the model the reference's tokens.
//!
//! A comparison of greedy tokens alone would have to stop at the first near tie.

use std::sync::LazyLock;

use safetensors::{Dtype, SafeTensors};
use tokenmill::Prompt;

use crate::*;

static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| fs::read(fixture("steps.safetensors")).unwrap());

/// A tensor of `steps.safetensors`, with a row for each step.
pub fn reference(name: &str) -> Vec<Vec<f32>> {
    let tensor = SafeTensors::deserialize(&FILE).unwrap().tensor(name).unwrap();
    let values: Vec<f32> = match tensor.dtype() {
        Dtype::F16 => tensor.data().as_chunks().0.iter().map(|&bytes| half::f16::from_le_bytes(bytes).into()).collect(),
        Dtype::I32 => tensor.data().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes) as f32).collect(),
        _ => tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    };
    values.chunks(tensor.shape()[1]).map(<[f32]>::to_vec).collect()
}

/// The logits before each token of `reply`. All but the first come from a decode step over the KV cache.
pub fn logits(model: &Model, prompt: &[u32], reply: &[u32]) -> Vec<Vec<f32>> {
    let mut tokens = prompt.to_vec();
    let mut steps = Vec::new();
    let mut prefills = 0;
    for &next in reply {
        steps.push(model.logits(Prompt::Ids(tokens.clone())).unwrap());
        // A request for logits reads the prefix cache, but only a reply adds to it.
        let timings = model.generate(Prompt::Ids(tokens.clone()), &greedy(1)).unwrap().finish().unwrap().timings;
        prefills += usize::from(timings.prefill_tokens > 1);
        tokens.push(next);
    }
    // LongRoPE computes the sequence again when it has grown long.
    assert!(prefills <= 2, "{prefills} steps of {:?} were not decode steps", model.info().path);
    steps
}

/// The largest error in any logit of the 24 steps of a tiny model's reply.
pub fn largest_error(model: &Model, path: &Path) -> f32 {
    let folder = if path.is_dir() { path } else { path.parent().unwrap() };
    let name = folder.file_name().unwrap().to_str().unwrap();
    let golden = read_json(tiny(name).join("golden.json"));
    let expected = reference(if path.ends_with("mistral/model.gguf") { "mistral_no_window" } else { name });
    let found = logits(model, &ids(&golden["prompt_ids"]), &ids(&golden["greedy_ids"]));
    assert_eq!(found.len(), 24);
    largest_gap(&found.concat(), &expected.concat())
}
