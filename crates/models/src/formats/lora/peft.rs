//! LoRA adapters as PEFT saves them: `adapter_config.json` beside `adapter_model.safetensors`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use regex_lite::Regex;
use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use super::Halves;
use crate::{
    checkpoint::{
        adapter::{Adapter, LoraPair, plain_name},
        config::Format,
    },
    files::read::{is_truthy, read_json},
    formats::safetensors::plain_tensors,
};

/// The file of a PEFT adapter's weights.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// What PEFT puts before the name of each module.
const PEFT_PREFIX: &str = "base_model.model.";

/// PEFT's default for both `r` and `lora_alpha`.
const DEFAULT_RANK: f64 = 8.0;

/// The most keys in `rank_pattern` or `alpha_pattern`.
const MAX_PATTERNS: usize = 4096;

/// The settings that change what an adapter computes, and that are not supported.
const UNSUPPORTED: [(&str, &str); 11] = [
    ("use_dora", "DoRA"),
    ("modules_to_save", "modules that were trained whole"),
    ("trainable_token_indices", "trained token embeddings"),
    ("lora_bias", "a bias on LoRA's B"),
    ("alora_invocation_tokens", "activated LoRA (aLoRA)"),
    ("use_qalora", "QA-LoRA"),
    ("layer_replication", "replicated layers"),
    ("target_parameters", "LoRA on the experts of an MoE layer"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("arrow_config", "Arrow routing"),
    ("kasa_config", "KaSA"),
];

/// The settings that are honoured, or that matter only in training.
const KNOWN: [&str; 31] = [
    "alpha_pattern",
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_alpha",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
    "velora_config",
];

/// The values of `init_lora_weights` that leave the base model's weights as they are.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

pub(super) fn weights_in(folder: &Path) -> Result<PathBuf> {
    let weights = folder.join(ADAPTER_WEIGHTS);
    let remedy = if folder.join("adapter_model.bin").exists() {
        "PyTorch's adapter_model.bin can hold code, so it is not read; save the adapter again with safe_serialization=True"
    } else {
        "download it too"
    };
    ensure!(weights.exists(), Model, "{} has no {ADAPTER_WEIGHTS}; {remedy}", folder.display());
    Ok(weights)
}

pub(super) fn read(config_path: &Path, weights: &Path) -> Result<Adapter> {
    let config = read_json(config_path)?;
    let in_config = |error: tokenmill_core::Error| error.in_file(config_path);
    check_supported(&config).map_err(in_config)?;
    let ranks = PerModule::read(&config, "r", "rank_pattern").map_err(in_config)?;
    let alphas = PerModule::read(&config, "lora_alpha", "alpha_pattern").map_err(in_config)?;

    let mut halves = Halves::default();
    let mut copies = BTreeMap::new();
    for (name, tensor) in plain_tensors(weights)? {
        let matrix = || tensor.to_matrix(&name).map_err(|error| error.in_file(weights));
        match role_of(name.strip_prefix(PEFT_PREFIX).unwrap_or(&name)).map_err(|error| error.in_file(weights))? {
            Role::Half(module, half) => halves.add(module, half, matrix()?),
            Role::Copy(module) => drop(copies.insert(format!("{module}.weight"), matrix()?)),
        }
    }
    let mut pairs = BTreeMap::new();
    for pair in halves.into_pairs() {
        let (module, a, b) = pair.map_err(|error| error.in_file(weights))?;
        let rank = ranks.of(&module);
        if rank != a.rows() as f64 {
            let problem = format!("it gives `{module}` the rank {rank}, but that has rank {}", a.rows());
            return Err(in_config(error!(Model, "{problem}; use the config that was saved with the weights")));
        }
        let scale = alphas.of(&module) / if is_truthy(&config["use_rslora"]) { rank.sqrt() } else { rank };
        let pair = LoraPair::new(&module, a, b, scale as f32).map_err(|error| error.in_file(weights))?;
        let is_new = pairs.insert(format!("{}.weight", plain_name(&module)), pair).is_none();
        ensure!(is_new, Model, "{} has `{module}` twice; save the adapter again", weights.display());
    }

    let base_name = config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty());
    Ok(Adapter {
        path: config_path.to_owned(),
        scale: 1.0,
        base_name: base_name.map(str::to_owned),
        base_architecture: None,
        warnings: Vec::from_iter(unknown_settings(&config, config_path)),
        format: Format::HuggingFace,
        pairs,
        copies,
        covers_all_layers: covers_all_layers(&config),
    })
}

fn check_supported(config: &Value) -> Result<()> {
    let remedy = "merge the adapter into its base model (PEFT's merge_and_unload)";
    let kind = &config["peft_type"];
    ensure!(
        kind.as_str().is_some_and(|kind| kind.eq_ignore_ascii_case("lora")),
        Model,
        "`peft_type` is {kind}, and only LORA is supported; {remedy}"
    );
    if let Some((key, feature)) = UNSUPPORTED.iter().find(|(key, _)| is_truthy(&config[key])) {
        return Err(error!(Model, "`{key}` is set, and there is no support for {feature}; {remedy}"));
    }
    if let Some(init) = config["init_lora_weights"].as_str() {
        ensure!(
            PLAIN_INITS.iter().any(|plain| init.eq_ignore_ascii_case(plain)),
            Model,
            "`init_lora_weights` is {init:?}, which changes the base model's weights too; convert the adapter to a plain \
             LoRA (PEFT's path_initial_model_for_weight_conversion), or merge it"
        );
    }
    Ok(())
}

fn unknown_settings(config: &Value, path: &Path) -> Option<String> {
    let fields = config.as_object()?.iter().filter(|(key, value)| is_truthy(value) && !KNOWN.contains(&key.as_str()));
    let keys = Vec::from_iter(fields.take(3).map(|(key, _)| format!("`{key}`"))).join(", ");
    (!keys.is_empty()).then(|| format!("{} has settings that are unknown, and are not applied: {keys}", path.display()))
}

/// Whether the config picks modules only by their names within a layer.
fn covers_all_layers(config: &Value) -> bool {
    let is_plain =
        |target: &Value| target.as_str().is_some_and(|it| it.split('.').all(|part| part.parse::<usize>().is_err()));
    let targets = &config["target_modules"];
    let has_plain_targets = targets == "all-linear" || targets.as_array().is_some_and(|all| all.iter().all(is_plain));
    has_plain_targets && config["layers_to_transform"].is_null() && !is_truthy(&config["exclude_modules"])
}

/// What a tensor is to an adapter.
enum Role<'a> {
    /// The matrix A (0) or B (1) of a module.
    Half(&'a str, usize),
    /// The base model's own embedding table or LM head.
    Copy(&'a str),
}

fn role_of(name: &str) -> Result<Role<'_>> {
    for (half, matrix) in [".lora_A.", ".lora_B."].into_iter().enumerate() {
        // A trainer that saves the state dict itself leaves the adapter's name in.
        if let Some((module, "weight" | "default.weight")) = name.split_once(matrix) {
            return Ok(Role::Half(module, half));
        }
    }
    if let "lm_head.weight" | "lm_head.base_layer.weight" = plain_name(name) {
        return Ok(Role::Copy("lm_head"));
    }
    if let "embed_tokens.weight" | "embed_tokens.base_layer.weight" = plain_name(name) {
        return Ok(Role::Copy("embed_tokens"));
    }
    let feature = if name.contains(".lora_embedding_") {
        "LoRA on an embedding table"
    } else if name.contains(".lora_magnitude_vector") {
        "DoRA"
    } else {
        "modules or biases that were trained whole"
    };
    Err(error!(Model, "it has `{name}`, and there is no support for {feature}; merge the adapter into its base model"))
}

/// A setting with exceptions for some modules, as `r` has in `rank_pattern`.
struct PerModule {
    default: f64,
    exceptions: Vec<(Regex, f64)>,
}

impl PerModule {
    fn read(config: &Value, key: &str, pattern_key: &str) -> Result<Self> {
        let number = |value: &Value, key: &str| {
            value.as_f64().ok_or_else(|| error!(Model, "`{key}` has {value} in place of a number; repair it"))
        };
        let default = if config[key].is_null() { DEFAULT_RANK } else { number(&config[key], key)? };
        let patterns = &config[pattern_key];
        ensure!(
            patterns.is_null() || patterns.as_object().is_some_and(|all| all.len() <= MAX_PATTERNS),
            Model,
            "`{pattern_key}` must be an object of up to {MAX_PATTERNS} keys; repair it"
        );
        let mut exceptions = Vec::new();
        for (pattern, value) in patterns.as_object().into_iter().flatten() {
            // As in PEFT, a pattern matches whole parts at the end of a module's name.
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|cause| {
                error!(
                    Model,
                    "`{pattern_key}` has {pattern:?}, which cannot be used ({cause}); name the modules plainly"
                )
            })?;
            exceptions.push((regex, number(value, pattern_key)?));
        }
        Ok(Self { default, exceptions })
    }

    fn of(&self, module: &str) -> f64 {
        self.exceptions.iter().find(|(regex, _)| regex.is_match(module)).map_or(self.default, |&(_, value)| value)
    }
}
