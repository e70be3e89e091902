//! The sampling settings that each family is published with, for GGUF files that have none of their own.
//!
//! Repetition penalties are left out, since they would also change the results of a request for greedy decoding.

use crate::metadata::generation::SamplingDefaults;

struct Published {
    architectures: &'static [&'static str],
    /// For a release that differs from its family, what its name has in lower case.
    name_parts: &'static [&'static str],
    temperature: f32,
    top_p: Option<f32>,
    top_k: Option<usize>,
    min_p: Option<f32>,
}

const fn family(architectures: &'static [&'static str], temperature: f32, top_p: Option<f32>) -> Published {
    Published { architectures, name_parts: &[], temperature, top_p, top_k: None, min_p: None }
}

const QWEN3: &[&str] = &["qwen3", "qwen3vl", "qwen3moe", "qwen3next"];

/// The first entry that matches is used. Phi, Granite and Gemma 2 are published with greedy decoding.
const PUBLISHED: &[Published] = &[
    Published { name_parts: &["r1", "distill"], ..family(&["llama", "qwen2"], 0.6, Some(0.95)) },
    Published { name_parts: &["magistral"], ..family(&["llama", "mistral3"], 0.7, Some(0.95)) },
    Published { name_parts: &["mistral", "small"], ..family(&["llama"], 0.15, None) },
    Published { name_parts: &["devstral"], ..family(&["llama"], 0.15, None) },
    family(&["llama"], 0.6, Some(0.9)),
    Published { name_parts: &["reasoning"], ..family(&["mistral3"], 0.7, Some(0.95)) },
    family(&["mistral3"], 0.15, None),
    Published { name_parts: &["qwq"], top_k: Some(40), ..family(&["qwen2"], 0.6, Some(0.95)) },
    Published { top_k: Some(20), ..family(&["qwen2"], 0.7, Some(0.8)) },
    Published { name_parts: &["instruct"], top_k: Some(20), ..family(QWEN3, 0.7, Some(0.8)) },
    Published { top_k: Some(20), ..family(QWEN3, 0.6, Some(0.95)) },
    Published { top_k: Some(20), ..family(&["qwen35", "qwen35moe"], 1.0, Some(0.95)) },
    Published { top_k: Some(64), ..family(&["gemma3", "gemma4"], 1.0, Some(0.95)) },
    Published { name_parts: &["phi", "reasoning"], ..family(&["phi3"], 0.8, Some(0.95)) },
    Published { name_parts: &["glm"], ..family(&["deepseek2"], 1.0, Some(0.95)) },
    family(&["deepseek2", "smollm3", "nemotron_h"], 0.6, Some(0.95)),
    family(&["gpt-oss", "nemotron_h_moe"], 1.0, None),
    Published { min_p: Some(0.15), ..family(&["lfm2", "lfm2moe"], 0.3, None) },
];

/// The defaults for a `general.architecture` and a `general.name`, if its publisher gives any.
pub(super) fn published_defaults(architecture: &str, name: &str) -> Option<SamplingDefaults> {
    let name = name.to_lowercase();
    let matches = |entry: &&Published| {
        entry.architectures.contains(&architecture) && entry.name_parts.iter().all(|part| name.contains(part))
    };
    let &Published { temperature, top_p, top_k, min_p, .. } = PUBLISHED.iter().find(matches)?;
    Some(SamplingDefaults { temperature: Some(temperature), top_p, top_k, min_p, ..SamplingDefaults::default() })
}
