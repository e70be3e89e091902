//! Rebuilds a model's config from APR's header and the `config.json` beside it. Nothing that changes logits is guessed.

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use super::Apr;
use crate::{
    checkpoint::{
        config::{Config, Format, Name, name},
        tensors::Tensors,
    },
    families::{self, releases},
};

const REMEDY: &str = "put the model's config.json beside it";

/// What APR calls each setting that it keeps, and what `config.json` does.
const KEPT: [(&str, &str); 13] = [
    ("hidden_size", "hidden_size"),
    ("intermediate_size", "intermediate_size"),
    ("num_layers", "num_hidden_layers"),
    ("vocab_size", "vocab_size"),
    ("num_heads", "num_attention_heads"),
    ("num_kv_heads", "num_key_value_heads"),
    ("head_dim", "head_dim"),
    ("max_position_embeddings", "max_position_embeddings"),
    ("rope_theta", "rope_theta"),
    ("rms_norm_eps", "rms_norm_eps"),
    ("num_experts", "num_experts"),
    ("num_experts_per_tok", "num_experts_per_tok"),
    ("moe_intermediate_size", "moe_intermediate_size"),
];

/// The settings that even a guessed header has right, since they are the shapes of tensors.
const SHAPES: [&str; 4] = ["hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"];

/// What the importer writes when it finds no such key at the top level of a `config.json`.
const IMPORTER_DEFAULTS: [(&str, f32); 2] = [("rope_theta", 1e4), ("rms_norm_eps", 1e-6)];

/// The longest context of a Qwen3 with a RoPE base of a million. A longer one is reached with YaRN.
const QWEN3_UNSCALED_CONTEXT: u64 = 40_960;

/// The header holds its numbers as f32.
fn as_f32(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32)
}

fn is_importer_default(key: &str, value: &Value) -> bool {
    as_f32(value).is_some_and(|number| IMPORTER_DEFAULTS.contains(&(key, number)))
}

/// The places where a `config.json` may have a setting, in order of precedence.
fn config_paths(key: &str) -> Vec<Name> {
    let paths = match key {
        "rope_theta" => vec!["rope_parameters.rope_theta", "rope_parameters.full_attention.rope_theta", key],
        "num_experts" => vec![key, "num_local_experts"],
        "num_experts_per_tok" => vec![key, "top_k_experts"],
        _ => vec![key],
    };
    paths.into_iter().map(|path| name(path, "")).collect()
}

impl Apr {
    /// The header's settings, under the names that `config.json` has for them.
    fn header(&self) -> impl Iterator<Item = (&str, &Value)> {
        let recurrent = self.value("linear_attn_hparams").as_object().into_iter().flatten();
        let kept = KEPT.into_iter().map(|(own, key)| (key, self.value(own)));
        kept.chain(recurrent.map(|(key, value)| (key.as_str(), value))).filter(|(_, value)| !value.is_null())
    }

    /// Refuses a neighbouring `config.json` that contradicts the header, and gives it what only the header has.
    pub(super) fn reconcile(&self, mut config: Config) -> Result<Config> {
        let remedy = "put this model's own config.json there, or move the file to a folder of its own";
        ensure!(
            self.has_guessed_header() || self.allows_model_type(&config.architecture),
            Model,
            "its header says `{}`, but `model_type` in the config.json beside it is `{}`; {remedy}",
            self.architecture(),
            config.architecture
        );
        for (key, own) in self.header().filter(|(key, _)| !self.has_guessed_header() || SHAPES.contains(key)) {
            let paths = config_paths(key);
            match config.get(config.first_present(&paths)) {
                Some(given) => ensure!(
                    given == own || (given.is_number() && as_f32(given) == as_f32(own)),
                    Model,
                    "its header has `{key}` = {own}, but the config.json beside it has {given}; {remedy}"
                ),
                None if is_importer_default(key, own) => {}
                None => config.set(key, own.clone()),
            }
        }
        Ok(config)
    }

    /// Whether the header allows for this `model_type`.
    fn allows_model_type(&self, model_type: &str) -> bool {
        let own = families::name_of(self.architecture());
        let given = families::name_of(model_type);
        // GGUF calls Mistral `llama`. Only a header that names the original `model_type` tells the two apart.
        let is_vague = self.came_from_gguf() || self.value("hf_model_type").is_null();
        own.is_none() || own == given || (is_vague && own == Some("llama") && given == Some("mistral"))
    }

    /// The settings of a file that has no `config.json` beside it.
    pub(super) fn settings(&self, tensors: &Tensors, is_converted: bool) -> Result<Config> {
        let mut values: Value = self.header().map(|(key, value)| (key, value.clone())).collect();
        // As in GGUF, the embeddings are tied if there is no output matrix.
        values["tie_word_embeddings"] = true.into();
        let Some(family) = families::name_of(self.architecture()) else {
            // Building the plan refuses it, and lists the families that there are.
            return Ok(Config::new(Format::HuggingFace, self.architecture(), values));
        };
        self.resolve_heads(tensors, &mut values)?;
        for key in ["rope_theta", "rms_norm_eps", "max_position_embeddings"] {
            ensure!(!values[key].is_null(), Model, "its header lacks `{key}`; {REMEDY}");
        }
        let lost = lost_settings(family, is_converted, &values);
        let may_lack_theta = !is_converted && is_importer_default("rope_theta", &values["rope_theta"]);

        let mut config = Config::new(Format::HuggingFace, self.architecture(), values);
        config.origin = "the settings that APR keeps";
        match (releases::find(&config, is_converted), lost) {
            (Some(release), _) if !may_lack_theta => release.complete(&mut config),
            (_, Some(lost)) => return Err(error!(Model, "APR does not keep {lost} of a `{family}` model; {REMEDY}")),
            _ => ensure!(!may_lack_theta, Model, "its `rope_theta` of 10000 may be the importer's default; {REMEDY}"),
        }
        Ok(config)
    }

    /// Checks the heads against the tensors, and takes their size from those if it is not given.
    fn resolve_heads(&self, tensors: &Tensors, values: &mut Value) -> Result<()> {
        let rows = |ends: [&str; 2]| {
            let found = tensors.iter().find(|(name, _)| ends.iter().any(|end| name.ends_with(end)));
            found.and_then(|(_, tensor)| Some(*tensor.shape.first()? as u64))
        };
        let q_rows = rows(["q_proj.weight", "attn_q.weight"]);
        let k_rows = rows(["k_proj.weight", "attn_k.weight"]);
        let heads = values["num_attention_heads"].as_u64().unwrap_or(0);
        let kv_heads = values["num_key_value_heads"].as_u64().unwrap_or(heads);
        let size = values["head_dim"]
            .as_u64()
            .or(rows(["q_norm.weight"; 2]))
            .or(q_rows.and_then(|rows| rows.checked_div(heads)));
        let claim = format!("its header says `{}` with {heads} heads and {kv_heads} KV heads", self.architecture());
        ensure!(!self.has_guessed_header(), Model, "{claim}, but `convert` to Q4_K only guesses those; {REMEDY}");
        let fits = k_rows.is_none_or(|rows| size.and_then(|size| size.checked_mul(kv_heads)) == Some(rows));
        ensure!(fits && heads > 0, Model, "{claim}, which does not fit its tensors; {REMEDY}");
        values["head_dim"] = size.into();
        Ok(())
    }
}

/// What a model of this family may have had that changes logits, and that the header has no room for.
fn lost_settings(family: &str, is_converted: bool, header: &Value) -> Option<&'static str> {
    let context = header["max_position_embeddings"].as_u64().unwrap_or(0);
    match family {
        "qwen3" if context > QWEN3_UNSCALED_CONTEXT && as_f32(&header["rope_theta"]) == Some(1e6) => {
            Some("the YaRN scaling")
        }
        "qwen2" | "qwen3" | "qwen3_5" => None,
        // GGUF has turned Llama 3's scaling into a tensor.
        "llama" if is_converted => None,
        "llama" => Some("the RoPE scaling"),
        "mistral" | "phi3" | "gemma3" => Some("the sliding window or the RoPE scaling"),
        _ => Some("all the settings"),
    }
}
