//! Finds the model that a name means.

use std::path::Path;

use tokenmill_core::{Result, ensure};

use super::{LocalModel, Store, folder::file_name};
use crate::{canonical_name, name::weights_stem, quants::preferred_quant};

/// The most models that a message about an ambiguous name lists.
const MAX_LISTED: usize = 8;

/// The model with this name, or else with this alias, or else with this short name. A short name lacks the owner, the
/// tag or both. Letter case and Ollama's `:latest` do not matter.
pub fn find_by_name<'a>(models: &'a [LocalModel], name: &str) -> Result<Option<&'a LocalModel>> {
    let found = matches(models, name);
    usual_quant(&found).map_or_else(|| only(&found, name), |model| Ok(Some(model)))
}

/// As [`find_by_name`], but it never chooses among the files of a repository. That is for deleting.
pub fn find_unambiguous<'a>(models: &'a [LocalModel], name: &str) -> Result<Option<&'a LocalModel>> {
    only(&matches(models, name), name)
}

fn only<'a>(found: &[&'a LocalModel], name: &str) -> Result<Option<&'a LocalModel>> {
    let listed = || Vec::from_iter(found.iter().take(MAX_LISTED).map(|model| &*model.name)).join(", ");
    let count = found.len();
    ensure!(count <= 1, InvalidInput, "`{name}` could mean {count} models; give a whole name, such as: {}", listed());
    Ok(found.first().copied())
}

/// The models that the first rule with any match finds.
fn matches<'a>(models: &'a [LocalModel], name: &str) -> Vec<&'a LocalModel> {
    let hub_name = canonical_name(name);
    let wanted = hub_name.as_deref().unwrap_or(name);
    let is_wanted = |known: &str| name_key(known) == name_key(wanted);
    // A model that only looks like a repository must not stand in for it. Its own whole name still finds it.
    let is_address = hub_name.is_some() && !name_key(name).starts_with(&name_key(without_tag(wanted)));
    let fits_loosely = |model: &LocalModel| hub_name.is_none() || model.is_from_hub();
    let fits = |model: &LocalModel| !is_address || model.is_from_hub();
    let rules: [&dyn Fn(&LocalModel) -> bool; 4] = [
        &|model| name_key(&model.name) == name_key(name),
        &|model| fits(model) && is_wanted(&model.name),
        &|model| fits(model) && model.aliases.iter().any(|alias| is_wanted(alias)),
        &|model| fits_loosely(model) && names_of(model).flat_map(short_names).any(is_wanted),
    ];
    let matching = |rule: &dyn Fn(&LocalModel) -> bool| Vec::from_iter(models.iter().filter(|model| rule(model)));
    rules.into_iter().map(matching).find(|found| !found.is_empty()).unwrap_or_default()
}

/// The other hub names of a GGUF file. Its `QUANT` may be any ending of its name, such as `UD-Q4_K_XL` for `Q4_K_XL`.
pub(super) fn quant_aliases(hub_name: &str, path: &Path) -> Vec<String> {
    let file = file_name(path);
    let (Some((repository, _)), Some(stem)) = (hub_name.split_once(':'), weights_stem(&file)) else {
        return Vec::new();
    };
    let endings = stem.match_indices(['-', '.']).map(|(at, _)| &stem[at + 1..]);
    [stem].into_iter().chain(endings).map(|quant| format!("{repository}:{quant}")).collect()
}

/// Two names with the same key are one name.
pub(super) fn name_key(name: &str) -> String {
    let name = name.to_ascii_lowercase();
    name.strip_suffix(":latest").unwrap_or(&name).to_owned()
}

fn names_of(model: &LocalModel) -> impl Iterator<Item = &str> {
    [&model.name].into_iter().chain(&model.aliases).map(String::as_str)
}

fn short_names(name: &str) -> [&str; 3] {
    let last = name.rsplit('/').next().unwrap_or(name);
    [last, without_tag(last), without_tag(name)]
}

fn without_tag(name: &str) -> &str {
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(name, |(name, _)| name)
}

/// Among the GGUF files of one repository, the one that its hub name alone would pick.
fn usual_quant<'a>(models: &[&'a LocalModel]) -> Option<&'a LocalModel> {
    let repository = without_tag(&models.first()?.name);
    // Ollama's tags are sizes too, and so name different models.
    let quant_of = |model: &&'a LocalModel| {
        model.name.strip_prefix(repository)?.strip_prefix(':').filter(|_| model.store != Store::Ollama)
    };
    let quants = models.iter().map(quant_of).collect::<Option<Vec<_>>>()?;
    Some(models[preferred_quant(&quants)?])
}
