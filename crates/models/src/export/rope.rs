//! Writes RoPE's settings as llama.cpp reads them. Some kinds of scaling are keys, and others are tensors of divisors.

use serde_json::Value;
use tokenmill_core::{Result, RopeConfig};

use super::{
    hyperparameters::{Hyperparameters, inexpressible},
    tensor::OutputTensor,
};
use crate::{
    checkpoint::Checkpoint,
    layers::{decoder_config::DecoderConfig, rope::setting},
};

/// The divisor of a pair that is not rotated.
const UNROTATED: f32 = 1e30;

pub(super) fn describe(output: &mut Hyperparameters, checkpoint: &Checkpoint, decoder: &DecoderConfig) -> Result<()> {
    let architecture = output.architecture;
    let is_gemma = architecture.starts_with("gemma");
    let number = |key: &str| setting(checkpoint, false, key).and_then(Value::as_f64);
    let theta = number("rope_theta").unwrap_or(10_000.0);
    output.set("rope.freq_base", theta as f32);
    if is_gemma {
        let local_theta = setting(checkpoint, true, "rope_theta").and_then(Value::as_f64).unwrap_or(10_000.0);
        output.set("rope.freq_base_swa", local_theta as f32);
    }
    let mut global_layers = decoder.layers.iter().filter(|layer| !is_gemma || layer.sliding_window.is_none());
    let Some(rope) = global_layers.find_map(|layer| layer.rope.as_deref()) else { return Ok(()) };
    let pairs = rope.frequencies.len();
    output.set("rope.dimension_count", 2 * pairs);
    if architecture.starts_with("qwen35") {
        output.set("rope.dimension_sections", mrope_sections(checkpoint, pairs));
    }

    let divisors = |name: &str, frequencies: &[f32]| {
        let divisor = |(pair, &frequency): (usize, &f32)| {
            let unscaled = libm::pow(theta, -(pair as f64) / pairs as f64);
            if frequency == 0.0 { UNROTATED } else { (unscaled / f64::from(frequency)) as f32 }
        };
        OutputTensor::of_values(name, &Vec::from_iter(frequencies.iter().enumerate().map(divisor)))
    };
    let rope_type = setting(checkpoint, false, "rope_type").and_then(Value::as_str).unwrap_or_default();
    if let Some(threshold) = decoder.longrope_threshold {
        if !matches!(architecture, "llama" | "phi3") {
            return Err(inexpressible("RoPE scaling"));
        }
        if architecture == "llama" {
            output.set("rope.scaling.type", "longrope");
        }
        output.set("rope.scaling.original_context_length", threshold);
        output.set("rope.scaling.attn_factor", rope.attention_scaling);
        output.tensors.push(divisors("rope_factors_long.weight", &rope.long_frequencies)?);
        output.tensors.push(divisors("rope_factors_short.weight", &rope.frequencies)?);
    } else if architecture == "gemma4" || (architecture == "llama" && rope_type == "llama3") {
        output.tensors.push(divisors("rope_freqs.weight", &rope.frequencies)?);
    } else if rope_type == "yarn" {
        describe_yarn(output, checkpoint, decoder, rope);
    } else if let ("linear", Some(factor)) = (rope_type, number("factor")) {
        output.set("rope.scaling.type", "linear");
        output.set("rope.scaling.factor", factor as f32);
    }
    Ok(())
}

fn describe_yarn(output: &mut Hyperparameters, checkpoint: &Checkpoint, decoder: &DecoderConfig, rope: &RopeConfig) {
    let number = |key: &str| setting(checkpoint, false, key).and_then(Value::as_f64);
    let original_context = number("original_max_position_embeddings");
    let factor = number("factor").or(original_context.map(|original| decoder.context as f64 / original)).unwrap_or(1.0);
    output.set("rope.scaling.type", "yarn");
    output.set("rope.scaling.factor", factor as f32);
    if let Some(original_context) = original_context {
        output.set("rope.scaling.original_context_length", original_context as usize);
    }
    for key in ["beta_fast", "beta_slow"] {
        if let Some(beta) = number(key) {
            output.set(&format!("rope.scaling.yarn_{key}"), beta as f32);
        }
    }
    if let Some(truncate) = setting(checkpoint, false, "truncate").and_then(Value::as_bool) {
        output.set("rope.scaling.yarn_truncate", truncate);
    }
    // This key multiplies YaRN's default attention factor.
    let multiplier = rope.attention_scaling / (1.0 + 0.1 * libm::log(factor.max(1.0))) as f32;
    if multiplier != 1.0 {
        output.set("rope.scaling.attn_factor", multiplier);
    }
}

/// The pairs that multimodal RoPE gives to time, height and width. In text all three positions are the same, so any
/// division gives the same result.
fn mrope_sections(checkpoint: &Checkpoint, pairs: usize) -> Vec<i32> {
    let listed = setting(checkpoint, false, "mrope_section").and_then(Value::as_array);
    let listed = listed.and_then(|list| list.iter().map(|len| len.as_i64()?.try_into().ok()).collect());
    let mut sections: Vec<i32> = listed.unwrap_or_else(|| (0..3).map(|axis| ((pairs + 2 - axis) / 3) as i32).collect());
    sections.resize(4, 0);
    sections
}
