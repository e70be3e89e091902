//! Applies the files that sentence-transformers saves beside a model: its modules, its prompts and its longest text.

use std::path::Path;

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use super::safetensors::module_checkpoint;
use crate::{
    architecture::{Architecture, Sizes},
    checkpoint::config::name,
    files::{
        read::{read_json, read_optional_json},
        safe_paths::{safe_join, stays_inside},
    },
    metadata::{
        modules::{MODULE_LIST, class_of, read_module_list},
        pooling::{HeadLayer, Pool, Pooling},
    },
};

const MODEL_SETTINGS: &str = "config_sentence_transformers.json";

/// The ids of "yes" and "no" in Qwen3's vocabulary.
const QWEN3_YES_AND_NO: [u64; 2] = [9693, 2152];

/// Completes the pooling of the model in `folder`, and its instruction for reranking. Its context may become shorter.
pub(crate) fn apply(folder: &Path, architecture: &mut Architecture) -> Result<()> {
    let Architecture { pooling, rerank_instruction, sizes, family, .. } = architecture;
    if let Some(pooling) = pooling {
        let has_dense = *family == "gemma3" || folder.join("2_Dense").exists();
        let list = folder.join(MODULE_LIST);
        ensure!(
            list.exists() || !has_dense,
            Model,
            "{} is missing, so the `Dense` modules would be left out; download it too",
            list.display()
        );
        complete_pooling(folder, pooling, sizes)?;
    }
    if let Some(usual) = rerank_instruction.take() {
        *rerank_instruction = own_instruction(folder, usual);
    }
    Ok(())
}

/// A Qwen3 reranker's default prompt is its instruction. It has none if its modules score in another way than
/// Qwen3-Reranker's. That is no reason to refuse a model that can still write text.
fn own_instruction(folder: &Path, usual: String) -> Option<String> {
    let list = folder.join(MODULE_LIST);
    for module in if list.exists() { read_module_list(&list).ok()? } else { Vec::new() } {
        if class_of(&module) != "Transformer" {
            let path =
                module["path"].as_str().filter(|&path| stays_inside(path) && class_of(&module) == "LogitScore")?;
            let settings = read_json(&safe_join(folder, &format!("./{path}/config.json")).ok()?).ok()?;
            (["true_token_id", "false_token_id"].map(|key| settings[key].as_u64()) == QWEN3_YES_AND_NO.map(Some))
                .then_some(())?;
        }
    }
    let settings = read_optional_json(&folder.join(MODEL_SETTINGS)).ok()?;
    let own = settings["default_prompt_name"].as_str().and_then(|name| settings["prompts"][name].as_str());
    Some(own.filter(|own| !own.is_empty()).map_or(usual, str::to_owned))
}

fn complete_pooling(folder: &Path, pooling: &mut Pooling, sizes: &mut Sizes) -> Result<()> {
    let list = folder.join(MODULE_LIST);
    let usual_settings = folder.join("1_Pooling/config.json");
    if list.exists() {
        let modules = read_module_list(&list)?;
        for module in &modules {
            read_module(folder, module, pooling, sizes.width)?;
        }
        let is_pooled = pooling.reranks || modules.iter().any(|module| class_of(module) == "Pooling");
        ensure!(is_pooled, Model, "{} has no `Pooling` module; use a model with one", list.display());
    } else if usual_settings.exists() && !pooling.reranks {
        read_pooling(&usual_settings, pooling)?;
    }

    let encoder = read_optional_json(&folder.join("sentence_bert_config.json"))?;
    let tokenizer = read_optional_json(&folder.join("tokenizer_config.json"))?;
    let max_seq_length = encoder["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64());
    if let Some(len) = max_seq_length.filter(|&len| len >= 2) {
        sizes.context = len.min(sizes.context as u64) as usize;
    }
    pooling.lowercase = encoder["do_lower_case"] == true;
    pooling.takes_token_types =
        tokenizer["model_input_names"].as_array().is_none_or(|names| names.contains(&"token_type_ids".into()));

    let path = folder.join(MODEL_SETTINGS);
    read_prompts(&read_optional_json(&path)?, pooling, sizes.width).map_err(|error| error.in_file(&path))
}

fn read_module(folder: &Path, module: &Value, pooling: &mut Pooling, hidden_size: usize) -> Result<()> {
    let in_list = |problem: String| error!(Model, "{problem}").in_file(&folder.join(MODULE_LIST));
    let path = module["path"].as_str().unwrap_or_default();
    let file = |name: &str| match stays_inside(path) {
        true => safe_join(folder, &format!("./{path}/{name}")),
        false => Err(in_list(format!("the path {path:?} leaves the model's folder; download it again"))),
    };
    match class_of(module) {
        "Transformer" => {}
        "Pooling" if !pooling.reranks => read_pooling(&file("config.json")?, pooling)?,
        "Normalize" if !pooling.reranks => pooling.head.push(HeadLayer::Normalize),
        "Dense" if !pooling.reranks => {
            let layers =
                read_dense(&file("config.json")?, &file("model.safetensors")?, pooling.dimensions(hidden_size))?;
            pooling.head.extend(layers);
        }
        other => return Err(in_list(format!("the module `{other}` is not supported here; use a model without one"))),
    }
    Ok(())
}

fn read_pooling(path: &Path, pooling: &mut Pooling) -> Result<()> {
    let settings = read_json(path)?;
    pooling.pool = Pool::from_settings(&settings).map_err(|error| error.in_file(path))?;
    pooling.includes_prompt = settings["include_prompt"] != false;
    ensure!(
        !pooling.is_causal || pooling.pool == Pool::Last,
        Model,
        "{}: a decoder can be pooled only by its last token; use another model",
        path.display()
    );
    Ok(())
}

/// A linear layer over `inputs` values, and its activation.
fn read_dense(settings: &Path, weights: &Path, inputs: usize) -> Result<Vec<HeadLayer>> {
    let checkpoint = module_checkpoint(settings, weights)?;
    let config = &checkpoint.config;
    let read = || {
        config.allow_only(&name("use_residual", ""), &[false.into()])?;
        config.allow_only(&name("module_input_name", ""), &["sentence_embedding".into()])?;
        config.allow_only(&name("module_output_name", ""), &["sentence_embedding".into()])?;
        let outputs = config.count(&name("out_features", ""), None)?;
        let mut layers = vec![HeadLayer::linear(&checkpoint, &name("linear", ""), outputs, inputs)?];
        let setting = name("activation_function", "");
        let class = config.get(&setting).and_then(Value::as_str).unwrap_or("Tanh");
        match class.rsplit('.').next() {
            Some("Identity") => {}
            Some("Tanh") => layers.push(HeadLayer::Tanh),
            Some("GELU") => layers.push(HeadLayer::Gelu),
            _ => config.allow_only(&setting, &[])?,
        }
        Ok(layers)
    };
    read().map_err(|error: tokenmill_core::Error| error.in_file(settings.parent().unwrap_or(settings)))
}

fn read_prompts(settings: &Value, pooling: &mut Pooling, hidden_size: usize) -> Result<()> {
    let kind = settings["model_type"].as_str().unwrap_or("SentenceTransformer");
    ensure!(
        kind == "SentenceTransformer" || (kind == "CrossEncoder" && pooling.reranks),
        Model,
        "this kind of `{kind}` is not supported; use a model that gives one vector, or a classifier with one label"
    );
    let truncate_dim = &settings["truncate_dim"];
    ensure!(
        truncate_dim.is_null() || truncate_dim.as_u64() >= Some(pooling.dimensions(hidden_size) as u64),
        Model,
        "`truncate_dim` is {truncate_dim}, which is not supported; remove it, and ask for that many dimensions"
    );

    let prompts = settings["prompts"].as_object().into_iter().flatten();
    pooling.prompts = prompts.filter_map(|(name, text)| Some((name.clone(), text.as_str()?.to_owned()))).collect();
    // sentence-transformers gives every model these two prompts, and they are empty unless it has its own.
    let default = settings["default_prompt_name"].as_str();
    ensure!(
        default.is_none_or(|name| pooling.prompts.contains_key(name) || matches!(name, "query" | "document")),
        Model,
        "`default_prompt_name` is none of the `prompts`; correct it"
    );
    pooling.default_prompt = default.filter(|&name| pooling.prompts.contains_key(name)).map(str::to_owned);
    let has_default = pooling.default_prompt.as_ref().is_some_and(|name| !pooling.prompts[name].is_empty());
    ensure!(
        !(has_default && pooling.reranks && !pooling.is_causal),
        Model,
        "a cross-encoder's `default_prompt_name` is not supported; remove it"
    );
    ensure!(
        !has_default || pooling.includes_prompt,
        Model,
        "leaving a prompt out of the pooling (`include_prompt`) is not supported; use another model"
    );
    Ok(())
}
