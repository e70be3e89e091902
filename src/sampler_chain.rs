//! Turns settings into a chain of samplers, for the samplers and orders that come from llama.cpp.

use tokenmill_core::{Result, ensure};
use tokenmill_engine::{SamplerStage, SamplingParams};
use tokenmill_text::shorten;

use crate::Settings;

/// llama.cpp's samplers, in its default order.
const ORDER: [&str; 9] = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"];

const DEFAULT_XTC_THRESHOLD: f32 = 0.1;

/// llama.cpp takes several spellings for some samplers.
fn canonical(name: &str) -> String {
    match name.replace('-', "_").as_str() {
        "temp" => "temperature".into(),
        "nucleus" => "top_p".into(),
        "typ" | "typical" | "typical_p" => "typ_p".into(),
        name => name.into(),
    }
}

pub(crate) fn check_names(names: &[String]) -> Result<()> {
    ensure!(names.len() <= ORDER.len(), InvalidInput, "there may be at most {} samplers", ORDER.len());
    for name in names {
        let is_known = ORDER.contains(&&*canonical(name));
        ensure!(
            is_known,
            InvalidInput,
            "there is no sampler {:?}; choose from: {}",
            shorten(name, 40),
            ORDER.join(", ")
        );
    }
    Ok(())
}

/// The stage for a sampler that only a chain has, if the settings turn it on.
fn own_stage(name: &str, settings: &Settings) -> Option<SamplerStage> {
    match name {
        "top_n_sigma" => settings.top_n_sigma.filter(|&sigmas| sigmas > 0.0).map(SamplerStage::TopNSigma),
        "typ_p" => settings.typical_p.filter(|&typical_p| typical_p < 1.0).map(SamplerStage::TypicalP),
        "xtc" => {
            let probability = settings.xtc_probability.filter(|&probability| probability > 0.0)?;
            Some(SamplerStage::Xtc { probability, threshold: settings.xtc_threshold.unwrap_or(DEFAULT_XTC_THRESHOLD) })
        }
        _ => None,
    }
}

/// Whether the settings turn on a sampler that only a chain has.
pub(crate) fn has_own_stages(settings: &Settings) -> bool {
    ORDER.iter().any(|name| own_stage(name, settings).is_some())
}

/// Whether a sampler applies, as far as [`Settings::samplers`] is concerned.
pub(crate) fn is_listed(name: &str, settings: &Settings) -> bool {
    settings.samplers.as_ref().is_none_or(|names| names.iter().any(|listed| canonical(listed) == name))
}

/// Names the samplers that the settings turn on, but that [`Settings::samplers`] leaves out.
pub(crate) fn warning(settings: &Settings) -> Option<String> {
    let differs = |value: Option<f32>, off: f32| value.is_some_and(|value| value != off);
    let is_on = |name: &str| match name {
        "penalties" => {
            differs(settings.repeat_penalty, 1.0)
                || differs(settings.presence_penalty, 0.0)
                || differs(settings.frequency_penalty, 0.0)
        }
        "dry" => differs(settings.dry_multiplier, 0.0),
        "top_k" => settings.top_k > Some(0),
        "top_p" => differs(settings.top_p, 1.0),
        "min_p" => differs(settings.min_p, 0.0),
        "temperature" => differs(settings.temperature, 1.0),
        name => own_stage(name, settings).is_some(),
    };
    let left_out = Vec::from_iter(ORDER.into_iter().filter(|name| !is_listed(name, settings) && is_on(name)));
    (!left_out.is_empty()).then(|| format!("these had no effect, since `samplers` lacks them: {}", left_out.join(", ")))
}

/// The chain, if the settings need one. The penalties of `params` are turned off if the samplers leave them out.
pub(crate) fn build(settings: &Settings, params: &mut SamplingParams) -> Result<Option<Vec<SamplerStage>>> {
    let names = match &settings.samplers {
        Some(names) => Vec::from_iter(names.iter().map(|name| canonical(name))),
        None if has_own_stages(settings) => ORDER.map(String::from).into(),
        None => return Ok(None),
    };
    if !is_listed("penalties", settings) {
        *params = SamplingParams { repeat_penalty: 1.0, presence_penalty: 0.0, frequency_penalty: 0.0, ..*params };
    }
    let mut stages = Vec::new();
    for name in &names {
        let is_penalty =
            (name == "penalties" && params.has_penalties()) || (name == "dry" && settings.dry_multiplier > Some(0.0));
        ensure!(
            !is_penalty || stages.is_empty(),
            InvalidInput,
            "the sampler `{name}` can only come before the others; move it"
        );
        stages.extend(match name.as_str() {
            "top_k" => (params.top_k > 0).then_some(SamplerStage::TopK(params.top_k)),
            "top_p" => (params.top_p < 1.0).then_some(SamplerStage::TopP(params.top_p)),
            "min_p" => (params.min_p > 0.0).then_some(SamplerStage::MinP(params.min_p)),
            "temperature" => (params.temperature != 1.0).then_some(SamplerStage::Temperature(params.temperature)),
            name => own_stage(name, settings),
        });
    }
    Ok(Some(stages))
}
