//! Applies the files that sentence-transformers saves beside a model: its modules, its prompts and its longest text.

use std::path::Path;

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use super::safetensors::module_checkpoint;
use crate::{
    architecture::Sizes,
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

/// Completes the pooling of the model in `folder`. Its context may become shorter.
pub(crate) fn apply(folder: &Path, pooling: &mut Pooling, sizes: &mut Sizes) -> Result<()> {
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

    let path = folder.join("config_sentence_transformers.json");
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
    let default = settings["default_prompt_name"].as_str();
    pooling.default_prompt = default.filter(|&name| pooling.prompts.contains_key(name)).map(str::to_owned);
    let has_default = pooling.default_prompt.as_ref().is_some_and(|name| !pooling.prompts[name].is_empty());
    ensure!(!(has_default && pooling.reranks), Model, "a reranker's `default_prompt_name` is not supported; remove it");
    ensure!(
        !has_default || pooling.includes_prompt,
        Model,
        "leaving a prompt out of the pooling (`include_prompt`) is not supported; use another model"
    );
    Ok(())
}
