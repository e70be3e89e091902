//! llama.cpp's `mmproj` files, which hold the vision tower of a GGUF model: reading one, and finding the one that
//! belongs to a model.

use std::path::{Path, PathBuf};

use tokenmill_core::{OptionName, Result, ensure, error};

use super::header::Header;
use crate::{
    checkpoint::config::{Config, Format},
    files::safe_paths::check_file,
    formats::{
        companions::{is_weight_type, without_companions, words},
        gguf::split_name,
        safetensors::files_with_extension,
    },
    vision::{TowerFamily, VisionModel},
};

/// The `general.architecture` of every such file.
pub(crate) const ARCHITECTURE: &str = "clip";

/// Words of a file's name that say nothing of which model it is.
const PLAIN_WORDS: [&str; 9] = ["mmproj", "model", "gguf", "f16", "bf16", "f32", "fp16", "k", "0"];

fn read_config(header: &Header) -> Result<Config> {
    let is_mmproj = header.values["general.architecture"] == ARCHITECTURE;
    ensure!(is_mmproj, Model, "it is no mmproj file; give the one that was published with the model");
    Ok(Config::new(Format::Gguf, ARCHITECTURE, header.settings()?))
}

/// Opens the tower for a text model of this `hidden_size`.
pub(crate) fn open(path: &Path, family: &'static TowerFamily, hidden_size: usize) -> Result<VisionModel> {
    let header = Header::read(path)?;
    let read = || {
        let config = read_config(&header)?;
        family.check_mmproj(&config, hidden_size)?;
        VisionModel::new(family, config.clone(), &config, header.tensors()?)
    };
    read().map_err(|error| error.in_file(path))
}

fn lowercase_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The words of a file's name that say which model it is.
fn model_words(path: &Path) -> Vec<String> {
    let name = lowercase_name(path);
    words(&name).filter(|word| !PLAIN_WORDS.contains(word) && !is_weight_type(word)).map(str::to_owned).collect()
}

/// Finds the `mmproj` file of a model in its folder.
///
/// Towers of different fine-tunes have the same shape. So where a folder has several models, a file is taken only if
/// its name is the model's, or is plain like `mmproj-F16.gguf`.
pub(crate) fn find_beside(model: &Path, family: &TowerFamily, hidden_size: usize) -> Result<Option<PathBuf>> {
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let files = files_with_extension(folder, "gguf").unwrap_or_default();
    let fits = |path: &&PathBuf| {
        let check = || family.check_mmproj(&read_config(&Header::read(path)?)?, hidden_size);
        lowercase_name(path).contains("mmproj") && check_file(path).and_then(|()| check()).is_ok()
    };
    let fitting = Vec::from_iter(files.iter().filter(fits).map(|path| (model_words(path), path)));
    let own_words = model_words(model);
    let Some((first_words, first)) = fitting.first() else {
        // A damaged file that has the model's name is reported, so that it is not taken for a missing one.
        let is_named = |path: &&PathBuf| {
            lowercase_name(path).contains("mmproj") && model_words(path).iter().all(|word| own_words.contains(word))
        };
        let check = |path: &PathBuf| check_file(path).and_then(|()| Header::read(path)).map(drop);
        return files.iter().filter(is_named).try_for_each(check).map(|()| None);
    };

    // Of several weight types, the smallest file is the fastest.
    let size = |path: &Path| path.metadata().map_or(u64::MAX, |metadata| metadata.len());
    let named = fitting.iter().filter(|(words, _)| words.iter().all(|word| own_words.contains(word)));
    if let Some((_, path)) = named.min_by_key(|(words, path)| (usize::MAX - words.len(), size(path))) {
        return Ok(Some((*path).clone()));
    }
    let is_later_part = |path: &PathBuf| split_name(&lowercase_name(path)).is_some_and(|(_, part, ..)| part > 1);
    let models = without_companions(files.clone()).iter().filter(|path| !is_later_part(path)).count();
    if models == 1 && fitting.iter().all(|(words, _)| words == first_words) {
        return Ok(fitting.iter().map(|&(_, path)| path).min_by_key(|path| size(path)).cloned());
    }
    let error = error!(Model, "{} may be the tower of another model in that folder", first.display());
    Err(error.remedy("give this model's with {}", &[OptionName::Mmproj]))
}
