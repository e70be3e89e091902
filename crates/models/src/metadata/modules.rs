//! The list of modules that sentence-transformers saves beside a model, and the files that it leads to.

use std::path::Path;

use serde_json::Value;
use tokenmill_core::{Result, error};

use crate::files::{
    read::{check_json_size, read_member},
    safe_paths::stays_inside,
};

pub(crate) const MODULE_LIST: &str = "modules.json";

pub(crate) fn read_module_list(path: &Path) -> Result<Vec<Value>> {
    let text = read_member(path)?;
    check_json_size(text.as_bytes())
        .map_err(|problem| error!(Model, "{} {problem}; download it again", path.display()))?;
    serde_json::from_str(&text)
        .map_err(|cause| error!(Model, "{} is not a JSON list ({cause}); download it again", path.display()))
}

/// The name of a module's Python class, without its package.
pub(crate) fn class_of(module: &Value) -> &str {
    module["type"].as_str().unwrap_or_default().rsplit('.').next().unwrap_or_default()
}

/// The files of this name in the folders of the modules of one class. There are none if the list cannot be read.
fn module_files(folder: &Path, class: &str, file: &str) -> Vec<String> {
    let modules = read_module_list(&folder.join(MODULE_LIST)).unwrap_or_default();
    let paths = modules.iter().filter(|module| class_of(module) == class).filter_map(|module| module["path"].as_str());
    let joined = |path: &str| {
        let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
        Vec::from_iter(parts.chain([file])).join("/")
    };
    paths.filter(|path| stays_inside(path)).map(joined).collect()
}

/// The name of the pooling's settings file, if the folder's list gives a valid one.
pub(crate) fn pooling_file(folder: &Path) -> Option<String> {
    module_files(folder, "Pooling", "config.json").pop()
}

/// The name of the file with the two tokens that a language model scores by, if the folder's list gives a valid one.
pub(crate) fn logit_score_file(folder: &Path) -> Option<String> {
    module_files(folder, "LogitScore", "config.json").pop()
}

/// The names of the settings of the folder's `Dense` modules, and those of their weights.
pub fn dense_files(folder: &Path) -> [Vec<String>; 2] {
    ["config.json", "model.safetensors"].map(|file| module_files(folder, "Dense", file))
}
