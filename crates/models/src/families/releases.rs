//! Published releases, with the settings of theirs that APR and GGUF files lose. A file is matched by its header.

use crate::checkpoint::config::{Config, name};

#[derive(PartialEq)]
struct ReleaseShape {
    layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    heads: usize,
    kv_heads: usize,
}

pub(crate) struct Release {
    family: &'static str,
    shape: ReleaseShape,
    context: usize,
    rope_theta: f64,
    pub(super) sliding_window: Option<usize>,
    /// A JSON object of its other settings that differ from the family's defaults, as `config.json` has them.
    settings: &'static str,
}

const SMOLLM2_135M: Release = Release {
    family: "llama",
    shape: ReleaseShape { layers: 30, hidden_size: 576, intermediate_size: 1536, heads: 9, kv_heads: 3 },
    context: 8192,
    rope_theta: 1e5,
    sliding_window: None,
    settings: "{}",
};

const SMOLLM2_360M: Release = Release {
    shape: ReleaseShape { layers: 32, hidden_size: 960, intermediate_size: 2560, heads: 15, kv_heads: 5 },
    ..SMOLLM2_135M
};

const SMOLLM2_1_7B: Release = Release {
    shape: ReleaseShape { layers: 24, hidden_size: 2048, intermediate_size: 8192, heads: 32, kv_heads: 32 },
    rope_theta: 1.3e5,
    ..SMOLLM2_135M
};

const SMOLLM3_3B: Release = Release {
    family: "smollm3",
    shape: ReleaseShape { layers: 36, hidden_size: 2048, intermediate_size: 11_008, heads: 16, kv_heads: 4 },
    context: 65_536,
    rope_theta: 5e6,
    sliding_window: None,
    settings: "{}",
};

const LLAMA_3_1_8B: Release = Release {
    family: "llama",
    shape: ReleaseShape { layers: 32, hidden_size: 4096, intermediate_size: 14_336, heads: 32, kv_heads: 8 },
    context: 131_072,
    rope_theta: 5e5,
    sliding_window: None,
    settings: r#"{"rope_parameters": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192}}"#,
};

const LLAMA_3_8B: Release = Release { context: 8192, settings: "{}", ..LLAMA_3_1_8B };

const LLAMA_3_2_1B: Release = Release {
    shape: ReleaseShape { layers: 16, hidden_size: 2048, intermediate_size: 8192, heads: 32, kv_heads: 8 },
    settings: r#"{"rope_parameters": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192}}"#,
    ..LLAMA_3_1_8B
};

const LLAMA_3_2_3B: Release = Release {
    shape: ReleaseShape { layers: 28, hidden_size: 3072, intermediate_size: 8192, heads: 24, kv_heads: 8 },
    ..LLAMA_3_2_1B
};

const MISTRAL_7B_V0_1: Release = Release {
    family: "mistral",
    shape: ReleaseShape { layers: 32, hidden_size: 4096, intermediate_size: 14_336, heads: 32, kv_heads: 8 },
    context: 32_768,
    rope_theta: 1e4,
    sliding_window: Some(4096),
    settings: "{}",
};

const MISTRAL_7B_V0_2: Release = Release { rope_theta: 1e6, sliding_window: None, ..MISTRAL_7B_V0_1 };

const GEMMA_3_270M: Release = Release {
    family: "gemma3",
    shape: ReleaseShape { layers: 18, hidden_size: 640, intermediate_size: 2048, heads: 4, kv_heads: 1 },
    context: 32_768,
    rope_theta: 1e6,
    sliding_window: Some(512),
    settings: "{}",
};

const GEMMA_3_1B: Release = Release {
    shape: ReleaseShape { layers: 26, hidden_size: 1152, intermediate_size: 6912, heads: 4, kv_heads: 1 },
    ..GEMMA_3_270M
};

const GEMMA_3_4B: Release = Release {
    shape: ReleaseShape { layers: 34, hidden_size: 2560, intermediate_size: 10_240, heads: 8, kv_heads: 4 },
    context: 131_072,
    sliding_window: Some(1024),
    settings: r#"{"rope_parameters": {"rope_type": "linear", "factor": 8}}"#,
    ..GEMMA_3_270M
};

const GEMMA_3_12B: Release = Release {
    shape: ReleaseShape { layers: 48, hidden_size: 3840, intermediate_size: 15_360, heads: 16, kv_heads: 8 },
    ..GEMMA_3_4B
};

const GEMMA_3_27B: Release = Release {
    shape: ReleaseShape { layers: 62, hidden_size: 5376, intermediate_size: 21_504, heads: 32, kv_heads: 16 },
    settings: r#"{"rope_parameters": {"rope_type": "linear", "factor": 8}, "query_pre_attn_scalar": 168}"#,
    ..GEMMA_3_4B
};

const RELEASES: &[Release] = &[
    SMOLLM2_135M,
    SMOLLM2_360M,
    SMOLLM2_1_7B,
    SMOLLM3_3B,
    LLAMA_3_8B,
    LLAMA_3_1_8B,
    LLAMA_3_2_1B,
    LLAMA_3_2_3B,
    MISTRAL_7B_V0_1,
    MISTRAL_7B_V0_2,
    GEMMA_3_270M,
    GEMMA_3_1B,
    GEMMA_3_4B,
    GEMMA_3_12B,
    GEMMA_3_27B,
];

/// The release with this family, shape, context and RoPE base. A GGUF converter renames Mistral to `llama`.
pub(crate) fn find(config: &Config, is_converted: bool) -> Option<&'static Release> {
    let count = |hf: &str, gguf: &str| config.count(&name(hf, gguf), None).ok();
    let family = super::name_of(&config.architecture)?;
    let shape = ReleaseShape {
        layers: count("num_hidden_layers", "block_count")?,
        hidden_size: count("hidden_size", "embedding_length")?,
        intermediate_size: count("intermediate_size", "feed_forward_length")?,
        heads: count("num_attention_heads", "attention.head_count")?,
        kv_heads: count("num_key_value_heads", "attention.head_count_kv")?,
    };
    let context = count("max_position_embeddings", "context_length")?;
    let rope_theta = config.number(&name("rope_theta", "rope.freq_base"), None).ok()?;
    RELEASES.iter().find(|release| {
        let is_of_family =
            release.family == family || (is_converted && family == "llama" && release.family == "mistral");
        is_of_family && release.shape == shape && release.context == context && release.rope_theta == rope_theta
    })
}

impl Release {
    /// Adds what a header lacks to the settings that were rebuilt from it.
    pub fn complete(&self, config: &mut Config) {
        self.family.clone_into(&mut config.architecture);
        config.set("sliding_window", self.sliding_window.into());
        config.add_defaults(self.settings);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::checkpoint::config::Format;

    #[test]
    fn a_release_is_recognized_only_if_every_field_matches() {
        let llama_3_2 = json!({
            "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
            "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rope_theta": 500_000,
        });
        let mut config = Config::new(Format::HuggingFace, "llama", llama_3_2.clone());
        find(&config, false).unwrap().complete(&mut config);
        assert_eq!(config.get(&name("rope_parameters.factor", "")), Some(&json!(32)));

        assert!(find(&Config::new(Format::HuggingFace, "qwen2", llama_3_2.clone()), false).is_none());
        for key in llama_3_2.as_object().unwrap().keys() {
            let mut other = llama_3_2.clone();
            other[key] = json!(4);
            assert!(find(&Config::new(Format::HuggingFace, "llama", other), false).is_none(), "{key}");
        }
        assert!(RELEASES.iter().all(|release| serde_json::from_str::<Value>(release.settings).is_ok()));
    }

    #[test]
    fn only_the_first_mistral_has_a_window_in_gguf() {
        for (rope_theta, sliding_window) in [(1e4, Some(4096)), (1e6, None)] {
            let values = json!({
                "llama.block_count": 32, "llama.embedding_length": 4096, "llama.feed_forward_length": 14_336,
                "llama.attention.head_count": 32, "llama.attention.head_count_kv": 8, "llama.context_length": 32_768,
                "llama.rope.freq_base": rope_theta,
            });
            assert_eq!(find(&Config::new(Format::Gguf, "llama", values), true).unwrap().sliding_window, sliding_window);
        }
    }
}
