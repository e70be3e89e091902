//! An embedding model's pooling: how a text's hidden states become one vector, as sentence-transformers configures it.

use std::path::Path;

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use crate::{
    checkpoint::config::{Config, Format, name},
    files::{
        read::{check_json_size, read_json, read_member, read_optional_json},
        safe_paths::{safe_join, stays_inside},
    },
};

/// How the hidden states of a text's tokens are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// The state of the first token.
    First,
    /// The state of the last token.
    Last,
    /// Their mean.
    Mean,
    /// The largest value in each dimension.
    Max,
    /// Their sum over the square root of their number.
    RootMean,
}

/// Each pool's name in sentence-transformers, and the switch that its older releases saved.
const POOLS: [(Pool, &str, &str); 5] = [
    (Pool::First, "cls", "pooling_mode_cls_token"),
    (Pool::Last, "lasttoken", "pooling_mode_lasttoken"),
    (Pool::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pool::Max, "max", "pooling_mode_max_tokens"),
    (Pool::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
];

impl Pool {
    /// Its name in sentence-transformers.
    pub fn name(self) -> &'static str {
        POOLS.iter().find(|(pool, ..)| *pool == self).map_or("", |(_, name, _)| name)
    }
}

/// What is done to a text before an encoder, and to the hidden states after it.
#[derive(Clone, Debug)]
pub struct Pooling {
    /// What is put before each text.
    pub prefix: String,
    /// Whether a text is put in lower case before the tokenizer sees it.
    pub lowercase: bool,
    /// How the states are combined.
    pub pool: Pool,
    /// Whether the result is L2-normalized.
    pub normalize: bool,
    /// Whether the model is a decoder, which can take a text in several steps.
    pub is_causal: bool,
}

impl Pooling {
    /// Only Ollama's GGUF files say whether to normalize. Other GGUF files are normalized, as in llama.cpp. A folder
    /// starts with the defaults of sentence-transformers for a bare encoder: the mean, not normalized.
    pub(crate) fn from_config(config: &Config) -> Result<Self> {
        let kind = name("", "pooling_type");
        config.allow_only(&kind, &[1.into(), 2.into(), 3.into()])?;
        let pool = match config.get(&kind).and_then(Value::as_u64) {
            Some(2) => Pool::First,
            Some(3) => Pool::Last,
            _ => Pool::Mean,
        };
        let normalize = config.flag(&name("", "normalize_embeddings"), config.format == Format::Gguf)?;
        Ok(Self { prefix: String::new(), lowercase: false, pool, normalize, is_causal: false })
    }

    /// The pooling of a decoder whose GGUF file makes it an embedding model, as Qwen3-Embedding's does.
    pub(crate) fn of_decoder(config: &Config) -> Result<Option<Self>> {
        // Under a causal mask, only the last token has seen the whole text.
        let kind = name("", "pooling_type");
        config.allow_only(&kind, &[0.into(), 3.into()])?;
        config.optional_count(&kind)?.map(|_| Ok(Self { is_causal: true, ..Self::from_config(config)? })).transpose()
    }

    /// Applies the files that sentence-transformers saves beside an encoder. They may shorten its context.
    pub(crate) fn read_modules(&mut self, folder: &Path, hidden_size: usize, context: &mut usize) -> Result<()> {
        let list = folder.join("modules.json");
        let mut settings = folder.join("1_Pooling/config.json");
        if list.exists() {
            for module in &read_module_list(&list)? {
                let path = module["path"].as_str().unwrap_or_default();
                match class_of(module) {
                    "Transformer" => {}
                    "Normalize" => self.normalize = true,
                    "Pooling" => {
                        if !stays_inside(path) {
                            let problem =
                                error!(Model, "the path {path:?} leaves the model's folder; download it again");
                            return Err(problem.in_file(&list));
                        }
                        settings = safe_join(folder, &format!("./{path}/config.json"))?;
                    }
                    other => {
                        let problem = error!(Model, "the module `{other}` is not supported; use a model without one");
                        return Err(problem.in_file(&list));
                    }
                }
            }
        }
        let pooling = if list.exists() { read_json(&settings)? } else { read_optional_json(&settings)? };
        if !pooling.is_null() {
            self.pool = chosen_pool(&pooling).map_err(|error| error.in_file(&settings))?;
        }

        let encoder = read_optional_json(&folder.join("sentence_bert_config.json"))?;
        let tokenizer = read_optional_json(&folder.join("tokenizer_config.json"))?;
        let max_seq_length = encoder["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64());
        if let Some(len) = max_seq_length
            && len >= 2
        {
            *context = len.min(*context as u64) as usize;
        }
        self.lowercase = encoder["do_lower_case"] == true;

        let path = folder.join("config_sentence_transformers.json");
        let model = read_optional_json(&path)?;
        let truncate_dim = &model["truncate_dim"];
        ensure!(
            truncate_dim.is_null() || truncate_dim.as_u64().is_some_and(|len| len >= hidden_size as u64),
            Model,
            "{}: `truncate_dim` is {truncate_dim}, which is not supported; remove it, and shorten the vectors yourself",
            path.display()
        );
        let prefix = model["default_prompt_name"].as_str().and_then(|name| model["prompts"][name].as_str());
        self.prefix = prefix.unwrap_or_default().to_owned();
        ensure!(
            self.prefix.is_empty() || pooling["include_prompt"] != false,
            Model,
            "{}: leaving a prompt out of the pooling (`include_prompt`) is not supported; use another model",
            settings.display()
        );
        Ok(())
    }
}

fn read_module_list(path: &Path) -> Result<Vec<Value>> {
    let text = read_member(path)?;
    check_json_size(text.as_bytes())
        .map_err(|problem| error!(Model, "{} {problem}; download it again", path.display()))?;
    serde_json::from_str(&text)
        .map_err(|cause| error!(Model, "{} is not a JSON list ({cause}); download it again", path.display()))
}

/// The name of a module's Python class, without its package.
fn class_of(module: &Value) -> &str {
    module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default()
}

/// The name of the pooling's settings file, if the folder has a `modules.json` that gives a valid one.
pub(crate) fn pooling_file(folder: &Path) -> Option<String> {
    let modules = read_module_list(&folder.join("modules.json")).ok()?;
    let path = modules.iter().rfind(|module| class_of(module) == "Pooling")?["path"].as_str()?;
    let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
    stays_inside(path).then(|| Vec::from_iter(parts.chain(["config.json"])).join("/"))
}

fn chosen_pool(settings: &Value) -> Result<Pool> {
    let is_on = |(key, value): &(&String, &Value)| key.starts_with("pooling_mode_") && **value == true;
    let chosen: Vec<&str> = match &settings["pooling_mode"] {
        Value::String(mode) => vec![mode],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => settings.as_object().into_iter().flatten().filter(is_on).map(|(key, _)| key.as_str()).collect(),
    };
    let known = POOLS.iter().find(|(_, name, switch)| chosen == [*name] || chosen == [*switch]);
    known.map(|&(pool, ..)| pool).ok_or_else(|| {
        let names = POOLS.map(|(_, name, _)| name).join(", ");
        error!(Model, "the pooling {chosen:?} is not supported; use a model with one of: {names}")
    })
}
