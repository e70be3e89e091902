//! Finds the model that a name means.

use std::path::Path;

use tokenmill_core::{Result, error};

use super::{LocalModel, Store, folder::file_name};
use crate::{canonical_name, name::weights_stem, quants::preferred_quant};

/// The most models that a message about an ambiguous name lists.
const MAX_LISTED: usize = 8;

/// The model with this name, or else with this alias, or else with this short name. A short name lacks the owner, the
/// tag or both. Letter case and Ollama's `:latest` do not matter.
pub fn find_by_name<'a>(models: &'a [LocalModel], name: &str) -> Result<Option<&'a LocalModel>> {
    let wanted = canonical_name(name).unwrap_or_else(|| name.to_owned());
    let is_wanted = |known: &str| without_latest(known).eq_ignore_ascii_case(without_latest(&wanted));
    let rules: [&dyn Fn(&LocalModel) -> bool; 4] = [
        &|model| without_latest(&model.name).eq_ignore_ascii_case(without_latest(name)),
        &|model| is_wanted(&model.name),
        &|model| model.aliases.iter().any(|alias| is_wanted(alias)),
        &|model| names_of(model).flat_map(short_names).any(is_wanted),
    ];
    let matching = |rule: &dyn Fn(&LocalModel) -> bool| Vec::from_iter(models.iter().filter(|model| rule(model)));
    let Some(found) = rules.into_iter().map(matching).find(|found| !found.is_empty()) else { return Ok(None) };
    if let [model] = found[..] {
        return Ok(Some(model));
    }
    usual_quant(&found).map(Some).ok_or_else(|| {
        let names = Vec::from_iter(found.iter().take(MAX_LISTED).map(|model| &*model.name)).join(", ");
        error!(InvalidInput, "`{name}` could mean {} models; give a whole name, such as: {names}", found.len())
    })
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

fn without_latest(name: &str) -> &str {
    name.rsplit_once(':').filter(|(_, tag)| tag.eq_ignore_ascii_case("latest")).map_or(name, |(name, _)| name)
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
