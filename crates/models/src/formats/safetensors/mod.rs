//! Hugging Face folders: `config.json` beside one safetensors file or an index of shards.

mod mlx;
mod quantized;
mod scheme;
mod stored;
mod training;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use safetensors::{SafeTensorError, SafeTensors};
use serde_json::{Map, Value};
use tokenmill_core::{Bytes, Error, Result, ensure, error};

use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format, is_assistant},
        tensors::{Tensors, check_tail, merge_shard},
    },
    files::{
        read::{read_json, read_optional_json, recognize},
        safe_paths::{is_plain_name, safe_join, safe_map},
    },
    formats::gguf::split_name,
    metadata::{modules::pooling_file, sidecars::refuse_adapter},
};
use scheme::Scheme;
pub use scheme::{QUANTIZATION_CONFIGS, check_quantization};
use stored::{StoredTensor, StoredTensors};
pub use training::{PYTORCH_FILES, conversion_command};
pub(crate) use training::{refuse_pytorch_file, refuse_run_folder};

/// The kinds of model that keep a text model's settings in `text_config`, and can run on text alone.
const MULTIMODAL: [&str; 9] =
    ["gemma3", "gemma4", "gemma4_unified", "idefics3", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen4"];

/// The files that may hold the settings of an image processor.
pub const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

/// The files in a folder that have this extension in any letter case, in order of name.
pub(crate) fn files_with_extension(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(|cause| Error::io("list", folder, &cause))?;
    // macOS leaves `._name` files beside copies on foreign disks.
    let visible = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension)));
    paths.sort();
    Ok(paths)
}

/// The names of the shards that a `model.safetensors.index.json` lists. They cannot lead outside its folder.
///
/// Some MLX folders have the index of the model that they were made from. If none of its shards is among the folder's
/// `files` and a whole set of others is, that set is returned.
pub fn shard_names(index: &Path, files: &[String]) -> Result<BTreeSet<String>> {
    let json = read_json(index)?;
    let bad = || error!(Model, "{}: `weight_map` must name files beside it; download it again", index.display());
    let names = json["weight_map"].as_object().filter(|map| !map.is_empty()).ok_or_else(bad)?.values();
    let names = names.map(|name| name.as_str().filter(|name| is_plain_name(name)).map(str::to_owned).ok_or_else(bad));
    let listed: BTreeSet<String> = names.collect::<Result<_>>()?;
    if files.iter().any(|file| listed.contains(file)) {
        return Ok(listed);
    }
    let is_shard = |file: &&String| matches!(split_name(file), Some(("model-", _, _, ".safetensors")));
    let present = BTreeSet::from_iter(files.iter().filter(is_shard).cloned());
    let count = present.len();
    let is_whole = (1..=count).all(|part| present.contains(&format!("model-{part:05}-of-{count:05}.safetensors")));
    Ok(if count > 0 && is_whole { present } else { listed })
}

fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let single = folder.join("model.safetensors");
    let index = folder.join("model.safetensors.index.json");
    if single.exists() {
        return Ok(vec![single]);
    }
    let found = files_with_extension(folder, "safetensors")?;
    if index.exists() {
        let names = Vec::from_iter(found.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())));
        let shards: Vec<_> =
            shard_names(&index, &names)?.iter().map(|name| safe_join(folder, name)).collect::<Result<_>>()?;
        return match shards.iter().find(|shard| !shard.exists()) {
            Some(shard) => Err(error!(Io, "shard {} is missing; download it too", shard.display())),
            None => Ok(shards),
        };
    }
    if found.is_empty() {
        training::refuse_pytorch_folder(folder)?;
        refuse_run_folder(folder)?;
        return Err(error!(Model, "{} has no model.safetensors; download the weights too", folder.display()));
    }
    Ok(found)
}

/// The folder's own weights, unless the user named a file that is not among them.
pub(crate) fn chosen_weights(folder: &Path, weights: Option<&Path>) -> Result<Vec<PathBuf>> {
    let files = weight_files(folder);
    if let Some(named) = weights
        && !files.as_ref().is_ok_and(|files| files.iter().any(|file| file.file_name() == named.file_name()))
    {
        return Ok(vec![named.to_owned()]);
    }
    files
}

/// Reads a folder's settings and tensors. `weights` is the one weight file to use, if the user named one.
pub(crate) fn checkpoint(folder: &Path, weights: Option<&Path>) -> Result<Checkpoint> {
    refuse_adapter(folder)?;
    let path = folder.join("config.json");
    ensure!(path.exists(), Model, "{} has no config.json; copy it from the model's repository", folder.display());
    let (config, is_multimodal) = read_config(&path)?;

    let scheme = Scheme::read(folder)?;

    let mut tensors = StoredTensors::new();
    for path in chosen_weights(folder, weights)? {
        let is_named = weights.is_some_and(|named| named.file_name() == path.file_name());
        let file = if is_named { Bytes::map(&path) } else { safe_map(&path) }?;
        merge_shard(&mut tensors, read_safetensors(&path, file)?, &path)?;
    }
    let tensors = quantized::assemble(tensors, &scheme);
    let mut checkpoint = Checkpoint::new(config, Format::HuggingFace, mlx::with_usual_names(tensors));
    checkpoint.has_pooling_module = pooling_file(folder).is_some();
    if is_multimodal {
        checkpoint.skip_other_media();
    }
    Ok(checkpoint)
}

/// Reads the two files of one of sentence-transformers' modules.
pub(crate) fn module_checkpoint(settings: &Path, weights: &Path) -> Result<Checkpoint> {
    let config = Config::new(Format::HuggingFace, "", read_json(settings)?);
    let remedy = "download it too, or save the model again with a new release of sentence-transformers";
    ensure!(weights.exists(), Model, "{} is missing; {remedy}", weights.display());
    Ok(Checkpoint::new(config, Format::HuggingFace, plain_tensors(weights)?))
}

/// The tensors of one file that is not quantized.
pub(crate) fn plain_tensors(path: &Path) -> Result<Tensors> {
    Ok(quantized::assemble(read_safetensors(path, safe_map(path)?)?, &Scheme::None))
}

/// The settings of a folder's image processor. Newer releases of Transformers save them inside the processor's own.
pub(crate) fn image_processor_config(folder: &Path) -> Result<Config> {
    let nested = read_optional_json(&folder.join(PROCESSOR_FILES[0]))?["image_processor"].take();
    let is_nested = nested.is_object();
    let values = if is_nested { nested } else { read_optional_json(&folder.join(PROCESSOR_FILES[1]))? };
    let mut config = Config::new(Format::HuggingFace, "", values);
    config.origin = PROCESSOR_FILES[usize::from(!is_nested)];
    Ok(config)
}

/// The settings of the text model in a `config.json`, and whether that is part of a multimodal one.
pub(crate) fn read_config(path: &Path) -> Result<(Config, bool)> {
    let mut values = read_json(path)?;
    if values["model_type"] == "qwen3_asr" {
        // The original release has all its settings one level down.
        let mut whole = if values["thinker_config"].is_object() { values["thinker_config"].take() } else { values };
        values = Value::Object(whole["text_config"].as_object().cloned().unwrap_or_default());
        values["audio_config"] = whole["audio_config"].take();
        values["model_type"] = "qwen3_asr".into();
    }
    let is_multimodal =
        values["text_config"].is_object() && MULTIMODAL.iter().any(|kind| values["model_type"] == *kind);
    let is_draft_head = values["model_type"].as_str().is_some_and(is_assistant);
    let text_config = values["text_config"].take();
    if (is_multimodal || is_draft_head)
        && let Value::Object(mut text) = text_config
        && let Some(values) = values.as_object_mut()
    {
        // The settings of `text_config` move to the top level. For tied embeddings, the outer setting wins.
        text.retain(|key, _| key != "tie_word_embeddings" || !values.contains_key(key));
        text.retain(|key, _| key != "model_type" || !is_draft_head);
        if values["model_type"] == "mistral3" {
            text.entry("model_type").or_insert("mistral".into());
            // Mistral 3 ties them by default, though its text model alone does not.
            if !values.contains_key("tie_word_embeddings") {
                text.entry("tie_word_embeddings").or_insert(true.into());
            }
        }
        if values["model_type"] == "idefics3" {
            text.entry("model_type").or_insert("llama".into());
        }
        values.extend(text);
    }
    let Some(architecture) = values["model_type"].as_str().map(str::to_owned) else {
        return Err(error!(Model, "`model_type` is missing; download the file again").in_file(path));
    };
    merge_rope_settings(&mut values).map_err(|error| error.in_file(path))?;
    Ok((Config::new(Format::HuggingFace, &architecture, values), is_multimodal))
}

/// Gathers the RoPE settings under their newest names. Where there are both, `rope_scaling` was added by hand, and
/// wins.
fn merge_rope_settings(config: &mut Value) -> Result<()> {
    let rename_type = |settings: &mut Map<String, Value>| {
        if let Some(kind) = settings.remove("type") {
            settings.entry("rope_type").or_insert(kind);
        }
    };
    let mut merged = Map::new();
    for key in ["rope_parameters", "rope_scaling"] {
        let settings = config.as_object_mut().and_then(|values| values.remove(key)).unwrap_or_default();
        ensure!(settings.is_null() || settings.is_object(), Model, "`{key}` is {settings}, but must be an object");
        let mut settings = settings.as_object().cloned().unwrap_or_default();
        rename_type(&mut settings);
        for per_layer_type in settings.values_mut().filter_map(Value::as_object_mut) {
            rename_type(per_layer_type);
        }
        merged.extend(settings);
    }
    if !merged.is_empty() {
        config["rope_parameters"] = merged.into();
    }
    Ok(())
}

fn read_safetensors(path: &Path, file: Bytes) -> Result<StoredTensors> {
    let (header_len, metadata) = SafeTensors::read_metadata(&file).map_err(|cause| header_error(path, &file, cause))?;
    let mut tensors = StoredTensors::new();
    for (name, info) in metadata.tensors() {
        let (start, end) = info.data_offsets;
        let bytes = file.slice(8 + header_len + start, end - start);
        let bytes = bytes.ok_or_else(|| error!(Model, "tensor `{name}` lies outside the file").in_file(path))?;
        tensors.insert(name, StoredTensor { dtype: info.dtype, shape: info.shape.clone(), bytes });
    }
    check_tail(&file, &tensors, |tensor| Some(&tensor.bytes), path)?;
    Ok(tensors)
}

fn header_error(path: &Path, file: &[u8], cause: SafeTensorError) -> Error {
    let path = path.display();
    if let Some(problem) = recognize(file) {
        return error!(Model, "{path} {problem}");
    }
    match cause {
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            error!(Model, "{path} is truncated, or not the size that its header gives; download it again")
        }
        _ => error!(Model, "{path} is not a valid safetensors file ({cause}); download it again"),
    }
}
