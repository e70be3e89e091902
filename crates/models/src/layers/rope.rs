//! Computes RoPE's inverse frequencies, with the scaling that the model asks for: linear, Llama 3, YaRN or LongRoPE.

use std::{f64::consts::TAU, sync::Arc};

use serde_json::Value;
use tokenmill_core::{Llama4Scaling, Result, RopeConfig, ensure, error};

use crate::checkpoint::{
    Checkpoint,
    config::{Config, Name, name},
};

const ROPE_TYPES: [&str; 8] = ["default", "none", "linear", "llama3", "yarn", "longrope", "su", "proportional"];

/// Whether a family allows a `rotary_dim` below the head size (`partial_rotary_factor`).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rotary {
    Full,
    Partial,
}

pub(crate) struct Rope {
    pub config: Arc<RopeConfig>,
    /// The model's context, or more if YaRN extends it.
    pub context: usize,
    /// With LongRoPE, the length past which a sequence uses the long factors.
    pub longrope_threshold: Option<usize>,
    /// The factor that DeepSeek's YaRN puts on whole attention scores.
    pub score_scale: f64,
}

/// For full-attention layers, and for all layers in most families.
pub(crate) fn global(checkpoint: &Checkpoint, head_dim: usize, context: usize, rotary: Rotary) -> Result<Rope> {
    RopeParameters { checkpoint, config: &checkpoint.config, is_local: false, context }.read(head_dim, rotary)
}

/// For Gemma's sliding-window layers, which have settings of their own.
pub(crate) fn local(checkpoint: &Checkpoint, head_dim: usize, context: usize) -> Result<Arc<RopeConfig>> {
    let parameters = RopeParameters { checkpoint, config: &checkpoint.config, is_local: true, context };
    let rope = parameters.read(head_dim, Rotary::Full)?;
    ensure!(
        rope.longrope_threshold.is_none(),
        Model,
        "`longrope` is not supported in window layers; use another model"
    );
    Ok(rope.config)
}

/// The axis of each of `pairs` frequencies in Qwen's interleaved M-RoPE. Time, height and width take turns, until the
/// last two have as many pairs as their sections say.
pub(super) fn mrope_axes(config: &Config, pairs: usize, default_sections: [usize; 3]) -> Result<Vec<u8>> {
    // The last two keys are Ollama's.
    let keys = ["rope.dimension_sections", "rope.mrope_section", "mrope_sections"];
    let names = keys.map(|key| name("rope_parameters.mrope_section", key));
    let setting = config.first_present(&names);
    let section = |axis: usize| match config.get(setting) {
        None => Some(default_sections[axis] as u64),
        Some(sections) => sections[axis].as_u64(),
    };
    let (Some(height), Some(width)) = (section(1), section(2)) else {
        return Err(error!(Model, "{} must list three counts; repair the model", config.describe(setting)));
    };
    let axis = |pair: u64| match pair % 3 {
        1 if pair / 3 < height => 1,
        2 if pair / 3 < width => 2,
        _ => 0,
    };
    Ok((0..pairs as u64).map(axis).collect())
}

/// Ministral 3's scaling of queries by their position, if the model has it.
pub(crate) fn llama4_scaling(checkpoint: &Checkpoint, context: usize) -> Result<Option<Llama4Scaling>> {
    let config = &checkpoint.config;
    let Some(beta) = config.optional_number(&llama4_scaling_beta())? else { return Ok(None) };
    let original_context = RopeParameters { checkpoint, config, is_local: false, context }.original_context()?;
    Ok(Some(Llama4Scaling { beta: beta as f32, original_context }))
}

pub(super) fn llama4_scaling_beta() -> Name {
    name("rope_parameters.llama_4_scaling_beta", "attention.temperature_scale")
}

/// A setting in the `rope_parameters` of a `config.json`, for the global or the local layers.
pub(crate) fn setting<'a>(checkpoint: &'a Checkpoint, is_local: bool, key: &str) -> Option<&'a Value> {
    let config = &checkpoint.config;
    config.get(&RopeParameters { checkpoint, config, is_local, context: 0 }.name(key, ""))
}

/// The `rope_parameters` of either the global or the local layers.
struct RopeParameters<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Config,
    is_local: bool,
    context: usize,
}

impl RopeParameters<'_> {
    /// Where this model has a setting. Releases of Transformers have kept it in several places.
    fn name(&self, key: &str, gguf: &str) -> Name {
        let shared = format!("rope_parameters.{key}");
        let full = format!("rope_parameters.full_attention.{key}");
        let sliding = format!("rope_parameters.sliding_attention.{key}");
        let paths = match (self.is_local, key) {
            (true, "rope_theta") => vec![sliding, "rope_local_base_freq".into()],
            (true, _) => vec![sliding],
            (false, "original_max_position_embeddings") => vec![key.into(), shared, full],
            (false, "rope_theta" | "partial_rotary_factor") => vec![shared, full, key.into()],
            (false, _) => vec![shared, full],
        };
        let gguf = if self.is_local { format!("rope.{gguf}_swa") } else { format!("rope.{gguf}") };
        let paths: Vec<_> = paths.into_iter().map(|path| name(path, &gguf)).collect();
        self.config.first_present(&paths).clone()
    }

    fn has(&self, key: &str, gguf: &str) -> bool {
        self.config.get(&self.name(key, gguf)).is_some()
    }

    fn number(&self, key: &str, gguf: &str, default: Option<f64>) -> Result<f64> {
        self.config.number(&self.name(key, gguf), default)
    }

    fn original_context(&self) -> Result<usize> {
        let setting = self.name("original_max_position_embeddings", "scaling.original_context_length");
        self.config.count(&setting, Some(self.context))
    }

    /// The `rope_type`, or "" if there is none. Refuses the variants that are not implemented.
    fn rope_type(&self) -> Result<&str> {
        let setting = self.name("rope_type", "scaling.type");
        self.config.allow_only(&setting, &ROPE_TYPES.map(Into::into))?;
        self.config.allow_only(&name("rope_interleaved", ""), &[false.into()])?;
        for key in ["short_mscale", "long_mscale", "alpha"] {
            self.config.allow_only(&self.name(key, ""), &[])?;
        }
        Ok(self.config.get(&setting).and_then(Value::as_str).unwrap_or_default())
    }

    /// How many elements of a head are rotated.
    fn rotary_dim(&self, head_dim: usize, rotary: Rotary) -> Result<usize> {
        let factor = self.name("partial_rotary_factor", "");
        let dimension_count = self.name("", "dimension_count");
        if rotary == Rotary::Full {
            self.config.allow_only(&factor, &[1.into()])?;
            self.config.allow_only(&dimension_count, &[head_dim.into()])?;
        }
        let from_factor = (head_dim as f64 * self.config.number(&factor, Some(1.0))?) as usize;
        self.config.count(&dimension_count, Some(from_factor))
    }

    fn read(&self, head_dim: usize, rotary: Rotary) -> Result<Rope> {
        let rope_type = self.rope_type()?;
        let rotary_dim = self.rotary_dim(head_dim, rotary)?;
        // Proportional RoPE pairs the elements as if the whole head were rotated, and gives the rest a frequency of 0.
        let paired_dim = if rope_type == "proportional" { head_dim } else { rotary_dim };
        ensure!(
            paired_dim.is_multiple_of(2) && (2..=head_dim).contains(&rotary_dim),
            Model,
            "RoPE cannot turn {rotary_dim} elements of a head of {head_dim}, since it turns pairs"
        );

        let theta = self.number("rope_theta", "freq_base", Some(10_000.0))?;
        let pairs = paired_dim / 2;
        let frequency = |i: usize| if i < rotary_dim / 2 { libm::pow(theta, -(i as f64) / pairs as f64) } else { 0.0 };
        let mut inv_freq: Vec<f64> = (0..pairs).map(frequency).collect();
        let mut long_inv_freq = None;
        let mut attention_factor = 1.0;
        let mut context = self.context;

        // GGUF drops the scaling settings of Llama 3 and of Gemma 4, and stores their effect as a tensor of divisors.
        let rope_freqs = name("rope_freqs.weight", "rope_freqs.weight");
        let has_rope_freqs = !self.is_local && self.checkpoint.has(&rope_freqs);
        let is_longrope = matches!(rope_type, "longrope" | "su")
            || (rope_type == "yarn" && self.has("long_factor", ""))
            || self.checkpoint.has(&longrope_tensor("long"));
        match rope_type {
            _ if is_longrope => {
                let mut long = inv_freq.clone();
                self.apply_longrope("short", &mut inv_freq)?;
                self.apply_longrope("long", &mut long)?;
                long_inv_freq = Some(long);
                attention_factor = self.longrope_attention_factor()?;
            }
            "llama3" if !has_rope_freqs => self.apply_llama3(&mut inv_freq)?,
            "yarn" => (attention_factor, context) = self.apply_yarn(&mut inv_freq, theta)?,
            "default" | "none" | "llama3" => {}
            // GGUF files may give a factor with no type, which means linear scaling.
            _ => self.apply_linear(&mut inv_freq)?,
        }
        if has_rope_freqs {
            for (frequency, divisor) in inv_freq.iter_mut().zip(self.checkpoint.vector(&rope_freqs, pairs)?) {
                *frequency /= f64::from(divisor);
            }
        }

        let to_f32 = |frequencies: &[f64]| frequencies.iter().map(|&frequency| frequency as f32).collect();
        let config = RopeConfig {
            frequencies: to_f32(&inv_freq),
            long_frequencies: to_f32(long_inv_freq.as_ref().unwrap_or(&inv_freq)),
            attention_scaling: (attention_factor * self.number("", "scaling.attn_factor", Some(1.0))?) as f32,
            llama4_scaling: None,
            position_lag: 0,
            axes: Vec::new(),
        };
        let longrope_threshold = if is_longrope { Some(self.original_context()?) } else { None };
        let mut score_scale = 1.0;
        if rope_type == "yarn"
            && let [_, Some(mscale_all_dim)] = self.mscales()?
        {
            score_scale = yarn_mscale(self.yarn_factor()?, mscale_all_dim).powi(2);
        }
        Ok(Rope { config: config.into(), context, longrope_threshold, score_scale })
    }

    fn apply_linear(&self, inv_freq: &mut [f64]) -> Result<()> {
        // The oldest GGUF files use this key.
        let old_factor = self.number("", "scale_linear", Some(1.0))?;
        let factor = self.number("factor", "scaling.factor", Some(old_factor))?;
        for frequency in inv_freq {
            *frequency /= factor;
        }
        Ok(())
    }

    /// Divides the low frequencies by `factor`, keeps the high ones, and interpolates those between.
    fn apply_llama3(&self, inv_freq: &mut [f64]) -> Result<()> {
        let factor = self.number("factor", "", None)?;
        let original_context = self.number("original_max_position_embeddings", "", None)?;
        let low = self.number("low_freq_factor", "", None)?;
        let high = self.number("high_freq_factor", "", None)?;
        for frequency in inv_freq {
            let rotations = original_context * *frequency / TAU;
            let smooth = if rotations >= high { 1.0 } else { ((rotations - low) / (high - low)).clamp(0.0, 1.0) };
            *frequency *= smooth + (1.0 - smooth) / factor;
        }
        Ok(())
    }

    /// As for Llama 3, but the ramp is linear in the index of the pair. Returns the attention factor and the context.
    fn apply_yarn(&self, inv_freq: &mut [f64], theta: f64) -> Result<(f64, usize)> {
        self.config.allow_only(&self.name("extrapolation_factor", "scaling.yarn_ext_factor"), &[1.into()])?;
        let original_context = self.original_context()? as f64;
        let factor = self.yarn_factor()?;

        // The index of the pair that makes this many rotations over the original context.
        let pairs = inv_freq.len() as f64;
        let correction_dim =
            |rotations: f64| pairs * libm::log(original_context / (rotations * TAU)) / libm::log(theta);
        let mut low = correction_dim(self.number("beta_fast", "scaling.yarn_beta_fast", Some(32.0))?);
        let mut high = correction_dim(self.number("beta_slow", "scaling.yarn_beta_slow", Some(1.0))?);
        if self.config.flag(&self.name("truncate", "scaling.yarn_truncate"), true)? {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(2.0 * pairs - 1.0);
        let ramp_len = if high == low { 0.001 } else { high - low };
        for (pair, frequency) in (0..).zip(inv_freq) {
            let ramp = ((f64::from(pair) - low) / ramp_len).clamp(0.0, 1.0);
            *frequency *= 1.0 - ramp + ramp / factor;
        }

        let context = self.context.max(((original_context * factor) as usize).min(1 << 24));
        Ok((self.yarn_attention_factor(factor)?, context))
    }

    fn yarn_factor(&self) -> Result<f64> {
        let default = Some(self.context as f64 / self.original_context()? as f64).filter(|&ratio| ratio > 1.0);
        self.number("factor", "scaling.factor", default)
    }

    /// YaRN's `mscale` and `mscale_all_dim`. GGUF keeps only the second, in a way that depends on the architecture, so
    /// the first is that of the published releases.
    fn mscales(&self) -> Result<[Option<f64>; 2]> {
        let log_multiplier = self.name("", "scaling.yarn_log_multiplier");
        match (&*self.config.architecture, self.config.optional_number(&log_multiplier)?) {
            ("deepseek2", Some(tenth)) => Ok([Some(10.0 * tenth); 2]),
            ("mistral3", Some(mscale_all_dim)) => Ok([Some(1.0), Some(mscale_all_dim)]),
            _ => {
                self.config.allow_only(&log_multiplier, &[0.into()])?;
                let read = |key: &str| self.config.optional_number(&self.name(key, ""));
                Ok([read("mscale")?, read("mscale_all_dim")?])
            }
        }
    }

    /// A `config.json` may replace YaRN's default attention factor with Transformers' `attention_factor`, or multiply
    /// it by vLLM's `attn_factor`.
    ///
    /// llama.cpp's converter stores either under one key. The default is above 1, and the multiplier is there to keep
    /// it or to cancel it, so a value of at most 1 is the multiplier. So is any value beside vLLM's other setting,
    /// `extrapolation_factor`.
    fn yarn_attention_factor(&self, factor: f64) -> Result<f64> {
        let default = match self.mscales()? {
            [Some(mscale), Some(mscale_all_dim)] => yarn_mscale(factor, mscale) / yarn_mscale(factor, mscale_all_dim),
            _ => yarn_mscale(factor, 1.0),
        };
        if self.has("", "scaling.yarn_attn_factor") {
            let value = self.number("", "scaling.yarn_attn_factor", None)?;
            let is_multiplier = value <= 1.0 || self.has("", "scaling.yarn_ext_factor");
            return Ok(if is_multiplier { default * value } else { value });
        }
        let multiplied = default * self.number("attn_factor", "", Some(1.0))?;
        self.number("attention_factor", "", Some(multiplied))
    }

    /// Divides each frequency by a factor of its own. `length` is "short" or "long".
    fn apply_longrope(&self, length: &str, inv_freq: &mut [f64]) -> Result<()> {
        let len = inv_freq.len();
        let tensor = longrope_tensor(length);
        let factors: Vec<f64> = if self.checkpoint.has(&tensor) || self.checkpoint.has_gguf_names() {
            self.checkpoint.vector(&tensor, len)?.into_iter().map(f64::from).collect()
        } else {
            let setting = self.name(&format!("{length}_factor"), "");
            let list = self.config.get(&setting).and_then(Value::as_array).filter(|list| list.len() == len);
            let list = list.and_then(|list| list.iter().map(|x| x.as_f64().filter(|&x| x > 0.0)).collect());
            let setting = self.config.describe(&setting);
            list.ok_or_else(|| error!(Model, "{setting} must list {len} positive numbers; repair that file"))?
        };
        for (frequency, factor) in inv_freq.iter_mut().zip(factors) {
            *frequency /= factor;
        }
        Ok(())
    }

    fn longrope_attention_factor(&self) -> Result<f64> {
        let original_context = self.original_context()? as f64;
        let factor = self.number("factor", "", Some(self.context as f64 / original_context))?;
        // GGUF may store the result under a key that `read` applies for every kind of scaling.
        let is_stored = self.has("", "scaling.attn_factor");
        let default = if is_stored || factor <= 1.0 {
            1.0
        } else {
            (1.0 + libm::log(factor) / libm::log(original_context)).sqrt()
        };
        self.number("attention_factor", "", Some(default))
    }
}

fn yarn_mscale(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * libm::log(factor.max(1.0))
}

/// The tensor in which GGUF keeps `short_factor` or `long_factor`.
fn longrope_tensor(length: &str) -> Name {
    let tensor = format!("rope_factors_{length}.weight");
    name(&tensor, &tensor)
}
