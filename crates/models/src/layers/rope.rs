//! Works out the RoPE frequencies, with whatever scaling the model asks for.

use std::{f64::consts::TAU, sync::Arc};

use serde_json::Value;
use tokenmill_core::{Result, RopeConfig, ensure, error};

use crate::checkpoint::{
    Checkpoint,
    config::{Config, Name, name},
};

/// How much of a head a family can turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turns {
    Whole,
    Part,
}

pub(crate) struct Rope {
    pub rope_config: Arc<RopeConfig>,
    /// The model's context, or more if YaRN stretches it further.
    pub context: usize,
    pub short_context: Option<usize>,
}

/// For layers that see every position, and for all layers in most families.
pub(crate) fn global(checkpoint: &Checkpoint, head_size: usize, context: usize, turns: Turns) -> Result<Rope> {
    Settings { checkpoint, config: &checkpoint.config, is_local: false, context }.read(head_size, turns)
}

/// For Gemma's window layers, which have settings of their own.
pub(crate) fn local(checkpoint: &Checkpoint, head_size: usize, context: usize) -> Result<Arc<RopeConfig>> {
    let rope =
        Settings { checkpoint, config: &checkpoint.config, is_local: true, context }.read(head_size, Turns::Whole)?;
    ensure!(rope.short_context.is_none(), Model, "`longrope` is not supported in window layers; use another model");
    Ok(rope.rope_config)
}

struct Settings<'a> {
    checkpoint: &'a Checkpoint,
    config: &'a Config,
    is_local: bool,
    context: usize,
}

impl Settings<'_> {
    /// The name under which the model gives a setting, of the several places that releases have had for it.
    fn name(&self, key: &str, gguf: &str) -> Name {
        let (own, gguf) = (|kind: &str| format!("rope_parameters.{kind}{key}"), format!("rope.{gguf}"));
        let places = match (self.is_local, key) {
            (true, "rope_theta") => vec![own("sliding_attention."), "rope_local_base_freq".into()],
            (true, _) => vec![own("sliding_attention.")],
            (false, "original_max_position_embeddings") => vec![key.into(), own(""), own("full_attention.")],
            (false, "rope_theta" | "partial_rotary_factor") => vec![own(""), own("full_attention."), key.into()],
            (false, _) => vec![own(""), own("full_attention.")],
        };
        let gguf = if self.is_local { gguf + "_swa" } else { gguf };
        let places: Vec<_> = places.into_iter().map(|place| name(place, &gguf)).collect();
        self.config.first(&places).clone()
    }

    fn number(&self, key: &str, gguf: &str, default: Option<f64>) -> Result<f64> {
        self.config.number(&self.name(key, gguf), default)
    }

    fn original_context(&self) -> Result<usize> {
        self.config.count(
            &self.name("original_max_position_embeddings", "scaling.original_context_length"),
            Some(self.context),
        )
    }

    fn read(&self, head_size: usize, turns: Turns) -> Result<Rope> {
        let (config, kind) = (self.config, self.name("rope_type", "scaling.type"));
        let kinds = ["default", "none", "linear", "llama3", "yarn", "longrope", "su", "proportional"];
        config.allow_only(&kind, &kinds.map(Into::into))?;
        config.allow_only(&name("rope_interleaved", ""), &[false.into()])?;
        for key in ["llama_4_scaling_beta", "short_mscale", "long_mscale", "alpha"] {
            config.allow_only(&self.name(key, ""), &[])?;
        }
        let (share, count) = (self.name("partial_rotary_factor", ""), self.name("", "dimension_count"));
        if turns == Turns::Whole {
            config.allow_only(&share, &[1.into()])?;
            config.allow_only(&count, &[head_size.into()])?;
        }
        let turned = config.count(&count, Some((head_size as f64 * config.number(&share, Some(1.0))?) as usize))?;
        let kind = config.get(&kind).and_then(Value::as_str).unwrap_or_default();
        // This kind pairs the elements as if the whole head were turned.
        let paired = if kind == "proportional" { head_size } else { turned };
        let fits = paired.is_multiple_of(2) && (2..=head_size).contains(&turned);
        ensure!(fits, Model, "RoPE cannot turn {turned} elements of a head of {head_size}, since it turns pairs");

        let (theta, pairs) = (self.number("rope_theta", "freq_base", Some(10_000.0))?, paired / 2);
        let frequency = |i: usize| if i < turned / 2 { theta.powf(-(i as f64) / pairs as f64) } else { 0.0 };
        let mut frequencies: Vec<f64> = (0..pairs).map(frequency).collect();
        let (mut gain, mut context, mut long) = (1.0, self.context, None);
        // GGUF drops the settings of Llama 3 and of Gemma 4, and stores their effect.
        let divisors = Some(name("rope_freqs.weight", "rope_freqs.weight"))
            .filter(|name| !self.is_local && self.checkpoint.has(name));
        let has_factors = config.get(&self.name("long_factor", "")).is_some();
        match kind {
            _ if matches!(kind, "longrope" | "su")
                || (kind == "yarn" && has_factors)
                || self.checkpoint.has(&factors("long")) =>
            {
                let mut stretched = frequencies.clone();
                gain = self.scale_as_longrope([&mut frequencies, &mut stretched])?;
                long = Some(stretched);
            }
            "llama3" if divisors.is_none() => self.scale_as_llama3(&mut frequencies)?,
            "yarn" => (gain, context) = self.scale_as_yarn(&mut frequencies, theta)?,
            "default" | "none" | "llama3" => {}
            // GGUF files may give a factor with no type, which means linear scaling; the oldest use another key.
            _ => {
                let old = config.number(&self.name("", "scale_linear"), Some(1.0))?;
                let factor = self.number("factor", "scaling.factor", Some(old))?;
                frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
        }
        if let Some(divisors) = divisors {
            frequencies
                .iter_mut()
                .zip(self.checkpoint.vector(&divisors, pairs)?)
                .for_each(|(x, divisor)| *x /= f64::from(divisor));
        }
        let narrow = |frequencies: &Vec<f64>| frequencies.iter().map(|&frequency| frequency as f32).collect();
        let gain = (gain * config.number(&self.name("", "scaling.attn_factor"), Some(1.0))?) as f32;
        let rope_config = RopeConfig {
            frequencies: narrow(&frequencies),
            long_frequencies: narrow(long.as_ref().unwrap_or(&frequencies)),
            gain,
        };
        Ok(Rope {
            rope_config: rope_config.into(),
            context,
            short_context: long.map(|_| self.original_context()).transpose()?,
        })
    }

    /// Slows the pairs that turn few times over the original context, keeps the fast ones, and blends those between.
    fn scale_as_llama3(&self, frequencies: &mut [f64]) -> Result<()> {
        let number = |key: &str| self.number(key, "", None);
        let (factor, context) = (number("factor")?, number("original_max_position_embeddings")?);
        let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
        for frequency in frequencies {
            let turns = context * *frequency / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).clamp(0.0, 1.0) };
            *frequency *= kept + (1.0 - kept) / factor;
        }
        Ok(())
    }

    /// As for Llama 3, but blending by the number of the pair. Returns the gain and the context.
    fn scale_as_yarn(&self, frequencies: &mut [f64], theta: f64) -> Result<(f64, usize)> {
        self.config.allow_only(&self.name("extrapolation_factor", "scaling.yarn_ext_factor"), &[1.into()])?;
        self.config.allow_only(&self.name("", "scaling.yarn_log_multiplier"), &[0.into()])?;
        let (original, pairs) = (self.original_context()? as f64, frequencies.len() as f64);
        let factor =
            self.number("factor", "scaling.factor", Some(self.context as f64 / original).filter(|&ratio| ratio > 1.0))?;
        let pair_with = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
        let mut low = pair_with(self.number("beta_fast", "scaling.yarn_beta_fast", Some(32.0))?);
        let mut high = pair_with(self.number("beta_slow", "scaling.yarn_beta_slow", Some(1.0))?);
        if self.config.flag(&self.name("truncate", "scaling.yarn_truncate"), true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        for (pair, frequency) in (0..).zip(frequencies) {
            let slowed = ((f64::from(pair) - low) / if high == low { 0.001 } else { high - low }).clamp(0.0, 1.0);
            *frequency *= 1.0 - slowed + slowed / factor;
        }
        let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let weight = |key| self.config.get(&self.name(key, "")).and_then(Value::as_f64).filter(|&weight| weight != 0.0);
        let gain =
            weight("mscale").zip(weight("mscale_all_dim")).map_or(growth(1.0), |(own, all)| growth(own) / growth(all));
        let context = self.context.max(((original * factor) as usize).min(1 << 24));
        Ok((self.yarn_attention_factor(gain)?, context))
    }

    /// A folder may replace YaRN's usual factor with Transformers' `attention_factor`, or multiply it by vLLM's
    /// `attn_factor`.
    ///
    /// llama.cpp's converter stores either under one key. YaRN's factor is above 1, and the multiplier is there to keep
    /// it or to cancel it, so a value of at most 1 is the multiplier. So is any value beside vLLM's other setting,
    /// `extrapolation_factor`.
    fn yarn_attention_factor(&self, usual: f64) -> Result<f64> {
        let stored = self.name("", "scaling.yarn_attn_factor");
        if self.config.get(&stored).is_some() {
            let value = self.config.number(&stored, None)?;
            let is_multiplier = value <= 1.0 || self.config.get(&self.name("", "scaling.yarn_ext_factor")).is_some();
            return Ok(if is_multiplier { usual * value } else { value });
        }
        let multiplied = usual * self.number("attn_factor", "", Some(1.0))?;
        self.number("attention_factor", "", Some(multiplied))
    }

    /// Divides each pair by a factor of its own, in short sequences and in long ones. Returns the gain.
    fn scale_as_longrope(&self, tables: [&mut [f64]; 2]) -> Result<f64> {
        for (table, kind) in tables.into_iter().zip(["short", "long"]) {
            let (setting, len) = (self.name(&format!("{kind}_factor"), ""), table.len());
            let divisors: Vec<f64> = if self.checkpoint.has(&factors(kind)) || self.checkpoint.has_gguf_names() {
                self.checkpoint.vector(&factors(kind), len)?.into_iter().map(f64::from).collect()
            } else {
                let list = self.config.get(&setting).and_then(Value::as_array).filter(|list| list.len() == len);
                let list = list.and_then(|list| list.iter().map(|x| x.as_f64().filter(|&x| x > 0.0)).collect());
                let setting = self.config.describe(&setting);
                list.ok_or_else(|| error!(Model, "{setting} must list {len} positive numbers; repair that file"))?
            };
            table.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
        }
        let original = self.original_context()? as f64;
        let factor = self.number("factor", "", Some(self.context as f64 / original))?;
        // Where GGUF has the gain, it is a setting that any kind of scaling may have.
        let is_stored = self.config.get(&self.name("", "scaling.attn_factor")).is_some();
        let gain = if is_stored || factor <= 1.0 { 1.0 } else { (1.0 + factor.ln() / original.ln()).sqrt() };
        self.number("attention_factor", "", Some(gain))
    }
}

fn factors(kind: &str) -> Name {
    name(format!("rope_factors_{kind}.weight"), format!("rope_factors_{kind}.weight"))
}
