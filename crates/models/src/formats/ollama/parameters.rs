//! Reads a manifest's `params` layer, which holds the `PARAMETER` lines of its Modelfile.
//!
//! Every key is read, refused, named in a warning, or listed here as one that cannot change a result.

use serde_json::{Value, json};
use tokenmill_core::Result;

use crate::metadata::{
    generation::{GenerationConfig, Keys, SamplingDefaults},
    text::TextConfig,
};

const PLACE: &str = "the manifest's `params` layer";

// Ollama's defaults.
const TEMPERATURE: f32 = 0.8;
const REPEAT_LAST_N: usize = 64;

/// Ollama raises a smaller `num_ctx` to this.
const MIN_CONTEXT: usize = 4;

const READ: [&str; 13] = [
    "frequency_penalty",
    "min_p",
    "num_ctx",
    "num_predict",
    "presence_penalty",
    "repeat_last_n",
    "repeat_penalty",
    "seed",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
];

/// These tune Ollama's use of the machine. `num_keep` is for context shifting, which we never do.
const HARMLESS: [&str; 15] = [
    "draft_num_predict",
    "embedding_only",
    "f16_kv",
    "logits_all",
    "low_vram",
    "main_gpu",
    "num_batch",
    "num_gpu",
    "num_gqa",
    "num_keep",
    "num_thread",
    "numa",
    "use_mlock",
    "use_mmap",
    "vocab_only",
];

/// Older manifests have these, but Ollama no longer applies them.
const WITHDRAWN: [&str; 7] = [
    "mirostat",
    "mirostat_eta",
    "mirostat_tau",
    "penalize_newline",
    "rope_frequency_base",
    "rope_frequency_scale",
    "tfs_z",
];

pub(super) fn context(values: &Value) -> Option<usize> {
    Keys { values, prefix: "" }
        .count("num_ctx")
        .ok()?
        .filter(|&tokens| tokens > 0)
        .map(|tokens| tokens.max(MIN_CONTEXT))
}

pub(super) fn apply(values: &Value, text: &mut TextConfig) -> Result<()> {
    let keys = Keys { values, prefix: "" };
    read(&keys, &mut text.generation)
        .map_err(|error| error.prepend(&format!("in {PLACE}, ")).append("; create the model again"))?;

    let names = || values.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    let withdrawn = Vec::from_iter(names().filter(|name| WITHDRAWN.contains(name))).join(", ");
    if !withdrawn.is_empty() {
        text.warnings.push(format!("these parameters of the manifest have no effect, as in Ollama: {withdrawn}"));
    }
    let is_known = |name: &&str| READ.contains(name) || HARMLESS.contains(name) || WITHDRAWN.contains(name);
    let unknown = Vec::from_iter(names().filter(|name| !is_known(name)).map(|name| (name, Value::Null)));
    let generation = &mut text.generation;
    generation.unsupported = keys.first_active(&unknown, PLACE).or(generation.unsupported.take());
    generation.unsupported_sampler =
        keys.first_active(&[("typical_p", json!(1))], PLACE).or(generation.unsupported_sampler.take());
    Ok(())
}

fn read(keys: &Keys, generation: &mut GenerationConfig) -> Result<()> {
    keys.count("num_ctx")?;
    generation.sampling = sampling(keys, generation.sampling)?;
    // A negative limit is none, and a negative seed is a random one.
    generation.max_new_tokens = keys.count("num_predict")?.filter(|&count| count > 0);
    generation.seed = keys.read("seed", "a number", Value::as_f64)?.filter(|&seed| seed >= 0.0).map(|seed| seed as u64);
    generation.stop_strings = keys.list("stop", "a list of strings", |stop| stop.as_str().map(str::to_owned))?;
    generation.stop_strings.retain(|stop| !stop.is_empty());
    Ok(())
}

/// The manifest's sampling settings, with those of the GGUF file for the rest.
fn sampling(keys: &Keys, of_file: SamplingDefaults) -> Result<SamplingDefaults> {
    // -1 means the whole context.
    let window = |value: &Value| value.as_f64().map(|count| if count < 0.0 { usize::MAX } else { count as usize });
    let repeat_penalty = keys.float("repeat_penalty")?;
    let repeat_window = keys.read("repeat_last_n", "a number", window)?;
    let mut sampling = SamplingDefaults {
        do_sample: None,
        temperature: keys.float("temperature")?.or(of_file.temperature),
        top_k: keys.count("top_k")?.or(of_file.top_k),
        top_p: keys.float("top_p")?.or(of_file.top_p),
        min_p: keys.float("min_p")?.or(of_file.min_p),
        repeat_penalty: repeat_penalty.or(of_file.repeat_penalty),
        repeat_window: repeat_window.or(of_file.repeat_window).or(repeat_penalty.map(|_| REPEAT_LAST_N)),
        presence_penalty: keys.float("presence_penalty")?,
        frequency_penalty: keys.float("frequency_penalty")?,
    };
    if sampling.has_sampler_settings() {
        sampling.temperature.get_or_insert(TEMPERATURE);
    }
    Ok(sampling)
}
