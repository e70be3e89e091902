//! Works out the RoPE frequencies, with whatever scaling the model asks for.

use std::{f64::consts::TAU, sync::Arc};

use tokenmill_core::{Result, ensure};

use crate::{
    checkpoint::Checkpoint,
    config::{Config, Name, name},
};

/// The angle per position of each of a head's pairs.
pub(super) fn frequencies(checkpoint: &Checkpoint, head_size: usize) -> Result<Arc<[f32]>> {
    let config = &checkpoint.config;
    ensure!(head_size.is_multiple_of(2), Model, "the head size is {head_size}, but RoPE needs an even one");
    config.allow_only(&name("", "rope.dimension_count"), &[head_size.into()])?;
    config.allow_only(&name("partial_rotary_factor", ""), &[1.into()])?;
    config.allow_only(&setting("partial_rotary_factor", ""), &[1.into()])?;
    config.allow_only(&name("rope_interleaved", ""), &[false.into()])?;

    let theta = config.number(&name("rope_theta", "rope.freq_base"), Some(10_000.0))?;
    let theta = config.number(&setting("rope_theta", ""), Some(theta))?;
    let pairs = head_size / 2;
    let mut frequencies: Vec<f64> = (0..pairs).map(|i| theta.powf(-(i as f64) / pairs as f64)).collect();

    let kind = &setting("rope_type", "rope.scaling.type");
    config.allow_only(kind, &["default", "none", "linear", "llama3"].map(Into::into))?;
    match config.get(kind).and_then(|kind| kind.as_str()) {
        Some("llama3") => scale_as_llama3(config, &mut frequencies)?,
        Some("default" | "none") => {}
        // GGUF files may give a factor with no type, which means linear scaling; the oldest use another key.
        _ => {
            let factor = config.number(&name("", "rope.scale_linear"), Some(1.0))?;
            let factor = config.number(&setting("factor", "rope.scaling.factor"), Some(factor))?;
            frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
        }
    }
    // GGUF drops the Llama 3 settings and stores their effect.
    let divisors = name("", "rope_freqs.weight");
    if checkpoint.has(&divisors) {
        for (frequency, divisor) in frequencies.iter_mut().zip(checkpoint.vector(&divisors, pairs)?) {
            *frequency /= f64::from(divisor);
        }
    }
    Ok(frequencies.into_iter().map(|frequency| frequency as f32).collect())
}

fn setting(folder: &str, gguf: &str) -> Name {
    name(format!("rope_parameters.{folder}"), gguf)
}

/// Slows the pairs that turn few times over the original context, keeps the fast ones, and blends those between.
fn scale_as_llama3(config: &Config, frequencies: &mut [f64]) -> Result<()> {
    let number = |key: &str| config.number(&setting(key, ""), None);
    let (factor, context) = (number("factor")?, number("original_max_position_embeddings")?);
    let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
    for frequency in frequencies {
        let turns = context * *frequency / TAU;
        let kept = if turns >= high {
            1.0
        } else if turns <= low {
            0.0
        } else {
            (turns - low) / (high - low)
        };
        *frequency *= kept + (1.0 - kept) / factor;
    }
    Ok(())
}
