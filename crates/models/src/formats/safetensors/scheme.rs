//! Reads how a folder's weights were quantized, and refuses the schemes that are not implemented.
//!
//! This needs only the small config files, so a download can be refused before its weights are fetched. What may differ
//! from layer to layer is mostly left to the shapes of the tensors, and only checked against the config.

use std::{collections::HashMap, path::Path};

use serde_json::Value;
use tokenmill_core::{Affine, Result, error, transcode::ZeroPointBias};

use crate::files::read::read_optional_json;

/// The files in which older releases of AutoGPTQ, AutoAWQ and ModelOpt keep their settings, if `config.json` has none.
pub const QUANTIZATION_CONFIGS: [&str; 3] = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"];

const METHODS: [&str; 8] = ["awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "modelopt"];

const MODELOPT_ALGORITHMS: [&str; 7] =
    ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MIXED_PRECISION"];

const COMPRESSED_FORMATS: [&str; 8] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
];

pub(super) enum Scheme {
    None,
    /// The usual settings, and those of single modules.
    Mlx(MlxLayer, HashMap<String, MlxLayer>),
    Awq(Grouping),
    Gptq(Grouping, ZeroPointBias),
    CompressedTensors(Vec<WeightArgs>),
    /// Transformers' FP8, with the rows and columns of its blocks if it has any.
    Fp8(Option<[usize; 2]>),
    ModelOpt,
    /// gpt-oss's experts, as they were released.
    Mxfp4,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MlxMode {
    Affine,
    Mxfp4,
    Nvfp4,
    Mxfp8,
}

#[derive(Clone, Copy)]
pub(super) struct MlxLayer {
    pub mode: MlxMode,
    pub bits: usize,
    pub group_size: usize,
}

/// The settings of AWQ or GPTQ.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub bits: usize,
    /// `None` if a whole row is one group.
    pub group_size: Option<usize>,
    /// Whether some modules have other settings.
    pub has_overrides: bool,
    /// Whether a module must have a `g_idx`.
    pub desc_act: bool,
}

/// One of the `config_groups` of compressed-tensors.
pub(super) struct WeightArgs {
    pub bits: usize,
    pub is_symmetric: bool,
    /// The rows and columns of a group or block, if there are any.
    pub block: Option<[usize; 2]>,
    /// Whether its modules have a `weight_g_idx`.
    pub reorders_groups: bool,
}

/// Refuses a folder whose config files name a quantization that is not supported.
pub fn check_quantization(folder: &Path) -> Result<()> {
    Scheme::read(folder).map(drop)
}

impl Scheme {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let config = read_optional_json(&path)?;
        for level in [&config, &config["text_config"], &config["thinker_config"]] {
            for key in ["quantization", "quantization_config", "compression_config"] {
                if !level[key].is_null() {
                    return Self::parse(Settings { values: &level[key], prefix: key }, None)
                        .map_err(|error| error.in_file(&path));
                }
            }
        }
        for (file, method) in QUANTIZATION_CONFIGS.into_iter().zip(["gptq", "awq", "modelopt"]) {
            let path = folder.join(file);
            let values = &read_optional_json(&path)?;
            if !values.is_null() {
                return Self::parse(Settings { values, prefix: "" }, Some(method))
                    .map_err(|error| error.in_file(&path));
            }
        }
        Ok(Self::None)
    }

    fn parse(settings: Settings, default_method: Option<&str>) -> Result<Self> {
        let is_modelopt = settings.has("quant_algo") || settings.values["producer"]["name"] == "modelopt";
        let default_method = default_method.or(is_modelopt.then_some("modelopt"));
        if !settings.has("quant_method") && default_method.is_none() {
            // Old configs of bitsandbytes name no method.
            for key in ["load_in_4bit", "load_in_8bit"] {
                settings.refuse_if_set(key)?;
            }
            return read_mlx(settings);
        }
        Ok(match settings.choice("quant_method", &METHODS, default_method)? {
            "awq" => read_awq(settings)?,
            "mxfp4" => Self::Mxfp4,
            "gptq" => read_gptq(settings)?,
            "compressed-tensors" => read_compressed_tensors(settings)?,
            "modelopt" => {
                let nested = Settings { values: &settings.values["quantization"], ..settings };
                let settings = if nested.values.is_object() { nested } else { settings };
                settings.choice("quant_algo", &MODELOPT_ALGORITHMS, None)?;
                settings
                    .check_each("quantized_layers", |layer| layer.choice("quant_algo", &MODELOPT_ALGORITHMS, None))?;
                Self::ModelOpt
            }
            _ => {
                settings.choice("fmt", &["e4m3", "float8_e4m3fn"], Some("e4m3"))?;
                Self::Fp8(settings.block("weight_block_size")?)
            }
        })
    }
}

fn read_mlx(settings: Settings) -> Result<Scheme> {
    let usual = read_mlx_layer(settings, None)?;
    let mut overrides = HashMap::new();
    for (module, values) in settings.values.as_object().into_iter().flatten().filter(|(_, values)| values.is_object()) {
        let prefix = &format!("{}.{module}", settings.prefix);
        overrides.insert(module.clone(), read_mlx_layer(Settings { values, prefix }, Some(usual))?);
    }
    Ok(Scheme::Mlx(usual, overrides))
}

/// As in MLX, a module with settings of its own is affine unless those say otherwise.
fn read_mlx_layer(settings: Settings, usual: Option<MlxLayer>) -> Result<MlxLayer> {
    let (mode, bits, group_size) =
        match settings.choice("mode", &["affine", "mxfp4", "nvfp4", "mxfp8"], Some("affine"))? {
            "mxfp4" => (MlxMode::Mxfp4, 4, 32),
            "nvfp4" => (MlxMode::Nvfp4, 4, 16),
            "mxfp8" => (MlxMode::Mxfp8, 8, 32),
            _ => {
                let bits = settings.number("bits", &Affine::WIDTHS, usual.map(|usual| usual.bits))?;
                let group_size =
                    settings.number("group_size", &[32, 64, 128, 256], usual.map(|usual| usual.group_size))?;
                (MlxMode::Affine, bits, group_size)
            }
        };
    settings.number("bits", &[bits], Some(bits))?;
    settings.number("group_size", &[group_size], Some(group_size))?;
    settings.refuse_if_set("global_scale")?;
    Ok(MlxLayer { mode, bits, group_size })
}

fn read_grouping(settings: Settings, widths: &[usize]) -> Result<Grouping> {
    // These add terms to a layer's result, or rotate its inputs.
    for key in ["adapter", "rotation", "is_marlin_format"] {
        settings.refuse_if_set(key)?;
    }
    settings.choice("pack_dtype", &["int32"], Some("int32"))?;
    let bits = settings.number(settings.first_of(["bits", "w_bit"]), widths, None)?;
    let group_size = settings.group_size(settings.first_of(["group_size", "q_group_size"]))?;
    for key in ["dynamic", "extra_config"] {
        settings.check_each(key, |modules| {
            modules.refuse_if_set("adapter")?;
            // A module of 16 or 32 bits is not quantized.
            modules.number("bits", &[widths, &[16, 32]].concat(), Some(bits))?;
            modules.group_size("group_size")
        })?;
    }
    let has_overrides = settings.is_set("dynamic") || settings.is_set("extra_config");
    let desc_act = settings.is_set("desc_act") && !settings.is_set("static_groups") && group_size.is_some();
    Ok(Grouping { bits, group_size, has_overrides, desc_act })
}

fn read_awq(settings: Settings) -> Result<Scheme> {
    for key in ["version", "format", "checkpoint_format"] {
        settings.choice(key, &["gemm"], Some("gemm"))?;
    }
    if settings.values["backend"] == "llm-awq" {
        settings.choice("backend", &["autoawq"], None)?;
    }
    Ok(Scheme::Awq(Grouping { desc_act: false, ..read_grouping(settings, &[4])? }))
}

fn read_gptq(settings: Settings) -> Result<Scheme> {
    let format =
        settings.choice(settings.first_of(["checkpoint_format", "format"]), &["gptq", "gptq_v2"], Some("gptq"))?;
    let zero_point_bias = match format {
        "gptq_v2" => ZeroPointBias::None,
        _ if settings.values["meta"]["quantizer"].to_string().contains("gptqmodel") => ZeroPointBias::OneWithCarry,
        _ => ZeroPointBias::One,
    };
    Ok(Scheme::Gptq(read_grouping(settings, &[2, 3, 4, 8])?, zero_point_bias))
}

fn read_compressed_tensors(settings: Settings) -> Result<Scheme> {
    let sparsity = Settings { values: &settings.values["sparsity_config"], prefix: &settings.name("sparsity_config") };
    sparsity.choice("format", &["dense"], Some("dense"))?;
    settings.refuse_if_set("transform_config")?;
    let groups = settings.values["config_groups"].as_object().into_iter().flatten();
    let mut all = Vec::new();
    for (name, group) in groups.filter(|(_, group)| !group["weights"].is_null()) {
        let group = Settings { values: group, prefix: &settings.name(&format!("config_groups.{name}")) };
        let format = settings.choice("format", &COMPRESSED_FORMATS, None)?;
        group.choice("format", &COMPRESSED_FORMATS, Some(format))?;
        let weights = Settings { values: &group.values["weights"], prefix: &group.name("weights") };
        let is_float = weights.choice("type", &["int", "float"], Some("int"))? == "float";
        let bits = weights.number("num_bits", if is_float { &[4, 8] } else { &Affine::WIDTHS }, Some(8))?;
        let strategies = ["tensor", "channel", "group", "block", "tensor_group"];
        let block = match weights.choice("strategy", &strategies, Some("group"))? {
            "block" => weights.block("block_structure")?,
            "tensor_group" if is_float && bits == 4 => Some([1, weights.number("group_size", &[16], None)?]),
            "group" | "tensor_group" => weights.group_size("group_size")?.map(|size| [1, size]),
            _ => None,
        };
        let is_symmetric = weights.values["symmetric"] != false;
        let actorder = &weights.values["actorder"];
        all.push(WeightArgs {
            bits,
            is_symmetric,
            block,
            reorders_groups: actorder == "group" || actorder == "dynamic",
        });
    }
    Ok(Scheme::CompressedTensors(all))
}

/// An object of settings, with its path for messages.
#[derive(Clone, Copy)]
struct Settings<'a> {
    values: &'a Value,
    prefix: &'a str,
}

impl Settings<'_> {
    fn name(&self, key: &str) -> String {
        if self.prefix.is_empty() { key.to_owned() } else { format!("{}.{key}", self.prefix) }
    }

    fn has(&self, key: &str) -> bool {
        !self.values[key].is_null()
    }

    fn first_of(&self, keys: [&'static str; 2]) -> &'static str {
        keys.into_iter().find(|key| self.has(key)).unwrap_or(keys[0])
    }

    /// Whether it is neither absent, false nor empty.
    fn is_set(&self, key: &str) -> bool {
        match &self.values[key] {
            Value::Null | Value::Bool(false) => false,
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        }
    }

    /// Checks each object inside this setting, such as the settings of single modules.
    fn check_each<T>(&self, key: &str, check: impl Fn(Settings) -> Result<T>) -> Result<()> {
        for (name, values) in self.values[key].as_object().into_iter().flatten() {
            check(Settings { values, prefix: &self.name(&format!("{key}.{name}")) })?;
        }
        Ok(())
    }

    fn refusal<T>(&self, key: &str, supported: &str) -> Result<T> {
        const MAX_SHOWN: usize = 80;
        let name = self.name(key);
        if !self.has(key) {
            return Err(error!(Model, "`{name}` is missing; repair the model or download it again"));
        }
        let value = String::from_iter(self.values[key].to_string().chars().take(MAX_SHOWN));
        Err(error!(Model, "`{name}` is {value}, which is not supported; use a release of the model with {supported}"))
    }

    fn refuse_if_set(&self, key: &str) -> Result<()> {
        if self.is_set(key) { self.refusal(key, "no such setting") } else { Ok(()) }
    }

    /// One of these words, in any letter case. Without a default it is required.
    fn choice<'w>(&self, key: &str, words: &[&'w str], default: Option<&'w str>) -> Result<&'w str> {
        let given = self.values[key].as_str().unwrap_or_default();
        let found =
            if self.has(key) { words.iter().copied().find(|word| word.eq_ignore_ascii_case(given)) } else { default };
        found.map_or_else(|| self.refusal(key, &format!("one of: {}", words.join(", "))), Ok)
    }

    /// The same for numbers.
    fn number(&self, key: &str, numbers: &[usize], default: Option<usize>) -> Result<usize> {
        let given = self.values[key].as_f64();
        let found =
            if self.has(key) { numbers.iter().copied().find(|&number| given == Some(number as f64)) } else { default };
        found.map_or_else(|| self.refusal(key, &format!("one of: {numbers:?}")), Ok)
    }

    /// The columns in a group, or `None` for a whole row.
    fn group_size(&self, key: &str) -> Result<Option<usize>> {
        match self.values[key].as_u64() {
            Some(size) if size > 0 && size.is_multiple_of(32) => Ok(Some(size as usize)),
            _ if self.values[key] == -1 || !self.has(key) => Ok(None),
            _ => self.refusal(key, "groups of a multiple of 32"),
        }
    }

    /// The rows and columns in a block, if it is set.
    fn block(&self, key: &str) -> Result<Option<[usize; 2]>> {
        match serde_json::from_value::<Option<[usize; 2]>>(self.values[key].clone()) {
            Ok(None) => Ok(None),
            Ok(Some([rows, columns])) if rows > 0 && columns > 0 && columns.is_multiple_of(32) => {
                Ok(Some([rows, columns]))
            }
            _ => self.refusal(key, "blocks whose width is a multiple of 32"),
        }
    }
}
