//! LM Studio's folder, which has a subfolder `OWNER/NAME` for each repository of the hub.

use std::path::PathBuf;

use tokenmill_models::{read_optional_json, read_text};

use super::{LocalModel, Store, folder::models_under, names::quant_aliases};

/// The folders of models. The user may have moved both LM Studio's home and the folder within it.
fn folders() -> Vec<PathBuf> {
    let Some(user_home) = std::env::home_dir() else { return Vec::new() };
    let moved = read_text(&user_home.join(".lmstudio-home-pointer")).ok().map(|text| PathBuf::from(text.trim()));
    let homes = moved.into_iter().chain([".lmstudio", ".cache/lm-studio"].map(|home| user_home.join(home)));
    let mut folders = Vec::new();
    for home in homes.filter(|home| home.is_absolute()) {
        let settings = read_optional_json(&home.join("settings.json")).unwrap_or_default();
        let chosen = settings["downloadsFolder"].as_str().map(PathBuf::from).filter(|folder| folder.is_absolute());
        folders.push(chosen.unwrap_or_else(|| home.join("models")));
    }
    folders.dedup();
    folders
}

/// Each has the name that it would have in the Hugging Face cache.
pub(super) fn models() -> Vec<LocalModel> {
    let mut models = Vec::new();
    for found in folders().iter().flat_map(|folder| models_under(folder)) {
        let is_repository = found.folder.matches('/').count() == 1;
        let hub_name = found.quant.as_ref().filter(|_| is_repository).map(|quant| format!("{}:{quant}", found.folder));
        let mut model = found.named_by_path(Store::LmStudio);
        if let Some(hub_name) = hub_name {
            model.aliases = quant_aliases(&hub_name, &model.path);
            model.aliases.push(std::mem::replace(&mut model.name, hub_name));
        }
        models.push(model);
    }
    models
}
