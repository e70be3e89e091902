//! Matches a `:QUANT` to one of a repository's GGUF or APR files, and picks one when the name has none.

use std::collections::BTreeMap;

use tokenmill_core::{Field, Result, error};
use tokenmill_models::{DRAFTER_WORDS, GgufRole, split_name};

use crate::name::{HubName, weights_stem};

/// What to take when the name does not say. `Q4_K_XL` is Unsloth's `UD-Q4_K_XL`, which is about the size of Q4_K_M.
const PREFERRED: [&str; 11] =
    ["Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "MXFP4", "MXFP4_MOE", "F16", "BF16"];

/// The `QUANT` that picks the vision tower of a repository.
pub(super) const MMPROJ: &str = "mmproj";

/// The most choices that a message lists. Naming each one compares it with all the others.
const MAX_SUGGESTIONS: usize = 64;

/// One file, or all the parts of a split one.
pub(super) struct Choice<'a> {
    /// Its name without the part numbers and the extension.
    pub stem: &'a str,
    lowercase: String,
    /// Any one of its parts.
    pub file: &'a str,
    role: GgufRole,
}

impl Choice<'_> {
    /// The names of all its parts, whether or not they are there.
    pub fn parts(&self) -> Vec<String> {
        let Some((stem, _, count, _)) = split_name(self.file) else { return vec![self.file.to_owned()] };
        (1..=count).map(|part| format!("{stem}{part:05}{}", &self.file[stem.len() + 5..])).collect()
    }

    /// Whether its name ends with the words `quant`, which are in lower case.
    fn ends_with(&self, quant: &str) -> bool {
        let before = self.lowercase.strip_suffix(quant);
        before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
    }

    fn is_in_folder(&self, folder: &str) -> bool {
        self.lowercase.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
    }
}

/// The files of one format in a repository or a snapshot, in order of name.
pub(super) struct Quants<'a> {
    choices: Vec<Choice<'a>>,
    /// The role of the files that are taken for models. A doubtful name counts only where there is no plain one.
    model_role: GgufRole,
}

impl<'a> Quants<'a> {
    pub fn gguf(files: &'a [String]) -> Self {
        Self::new(files.iter().filter(|file| is_gguf(file)))
    }

    pub fn apr(files: &'a [String]) -> Self {
        Self::new(files.iter().filter(|file| file.to_lowercase().ends_with(".apr") && !file.contains('/')))
    }

    fn new(files: impl Iterator<Item = &'a String>) -> Self {
        let by_stem = BTreeMap::from_iter(files.filter_map(|file| Some((weights_stem(file)?, file.as_str()))));
        let choices = Vec::from_iter(by_stem.into_iter().map(|(stem, file)| Choice {
            stem,
            lowercase: stem.to_lowercase(),
            file,
            role: GgufRole::of(stem),
        }));
        let has_plain = choices.iter().any(|choice| choice.role == GgufRole::Model);
        Self { choices, model_role: if has_plain { GgufRole::Model } else { GgufRole::ModelOrDrafter } }
    }

    pub fn is_empty(&self) -> bool {
        self.choices.is_empty()
    }

    pub fn has_models(&self) -> bool {
        self.models().next().is_some()
    }

    fn models(&self) -> impl Iterator<Item = &Choice<'a>> + Clone {
        self.choices.iter().filter(|choice| choice.role == self.model_role)
    }

    /// All that may run by themselves.
    pub fn possible_models(&self) -> impl Iterator<Item = &Choice<'a>> {
        self.choices.iter().filter(|choice| choice.role != GgufRole::Companion)
    }

    /// The models, the preferred ones first.
    #[cfg(feature = "download")]
    pub fn ranked(&self) -> Vec<&Choice<'a>> {
        let mut models = Vec::from_iter(self.models());
        models.sort_by_cached_key(|model| rank(model));
        models
    }

    /// The file that a `QUANT` means. `Q4_K_M` prefers `x-Q4_K_M` to `x-UD-Q4_K_M`.
    ///
    /// A companion is picked only by a `QUANT` that has its mark, such as `mtp`, `mmproj` or `mtp-x-Q8_0`.
    pub fn pick(&self, quant: &str) -> Option<&Choice<'a>> {
        let quant = quant.to_lowercase();
        let quant = quant.strip_suffix(".gguf").unwrap_or(&quant);
        if DRAFTER_WORDS.contains(&quant) || quant == MMPROJ {
            let marked = self.choices.iter().filter(|it| it.role != GgufRole::Model && it.lowercase.contains(quant));
            return marked.min_by_key(|choice| (choice.role != GgufRole::Companion, rank(choice)));
        }
        let widest = GgufRole::of(quant).max(self.model_role);
        let eligible = self.choices.iter().filter(|choice| choice.role <= widest);
        let by_ending = eligible.filter(|choice| choice.ends_with(quant)).min_by_key(|it| (it.role, it.stem.len()));
        by_ending.or_else(|| only(self.models().filter(|choice| choice.is_in_folder(quant))))
    }

    /// The file that a name asks for.
    pub fn choose(&self, name: &HubName) -> Result<&Choice<'a>> {
        let preferred =
            || self.models().min_by_key(|model| rank(model)).filter(|model| rank(model).0 < PREFERRED.len());
        let chosen = match &name.quant {
            Some(quant) => self.pick(quant),
            None => only(self.models()).or_else(preferred),
        };
        chosen.ok_or_else(|| {
            let (problem, offered) = match self.has_models() {
                true => ("picks no file", Vec::from_iter(self.possible_models())),
                false => ("has no model, only files that go with one", Vec::from_iter(&self.choices)),
            };
            let known = Vec::from_iter(offered.iter().take(MAX_SUGGESTIONS).map(|choice| self.quant_of(choice)));
            error!(
                Download,
                "{name} {problem}; write {}:QUANT with one of: {}",
                name.with_quant(None),
                known.join(", ")
            )
            .about(Field::Quant)
        })
    }

    /// The shortest `QUANT` that picks this file among the others.
    pub fn quant_of(&self, choice: &Choice<'a>) -> &'a str {
        let stem = choice.stem;
        let mut endings = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]);
        endings.find(|ending| self.pick(ending).is_some_and(|picked| picked.stem == stem)).unwrap_or(stem)
    }
}

/// The index of the one among some `QUANT`s that a name without any would get.
pub(super) fn preferred_quant(quants: &[&str]) -> Option<usize> {
    PREFERRED.iter().find_map(|preferred| quants.iter().position(|quant| quant.eq_ignore_ascii_case(preferred)))
}

pub(super) fn is_gguf(file: &str) -> bool {
    file.to_lowercase().ends_with(".gguf")
}

/// Its place among the preferred quants, and then the length of its name.
fn rank(choice: &Choice) -> (usize, usize) {
    let place = PREFERRED.iter().position(|quant| choice.ends_with(&quant.to_lowercase()));
    (place.unwrap_or(PREFERRED.len()), choice.stem.len())
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(stems: &[&str], name: &str) -> Option<String> {
        let files = Vec::from_iter(stems.iter().map(|stem| format!("{stem}.gguf")));
        Quants::gguf(&files).choose(&HubName::parse(name).unwrap()).ok().map(|choice| choice.stem.to_owned())
    }

    #[test]
    fn a_companion_is_picked_only_by_its_own_mark() {
        for companion in [
            "mtp-Q4_K_M",
            "eagle3-m-Q4_K_M",
            "DFlash-m-Q4_K_M",
            "dspark-m-Q4_K_M",
            "m-mtp-Q4_K_M",
            "MTP/m-Q4_K_M",
            "m.mmproj-Q4_K_M",
            "imatrix_unsloth",
            "Qwen3.imatrix",
        ] {
            let files = [companion, "long-model-IQ4_XS"];
            assert_eq!(chosen(&files, "a/b").as_deref(), Some(files[1]), "{companion}");
            assert_eq!(chosen(&files, "a/b:Q4_K_M"), None, "{companion}");
            assert_eq!(chosen(&files, &format!("a/b:{companion}")).as_deref(), Some(companion));
        }
        assert_eq!(chosen(&["mtp-m-Q8_0"], "a/b"), None);
        assert_eq!(chosen(&["m-Q4_0", "mtp-m-BF16", "mtp-m-Q8_0"], "a/b:MTP").unwrap(), "mtp-m-Q8_0");
    }

    #[test]
    fn a_model_may_have_a_companions_word_in_its_name() {
        for model in ["m-MTP-Q4_K_M", "m-IQ4_XS-imatrix", "m-imatrix-Q4_K_M", "smtp-Q8_0"] {
            assert_eq!(chosen(&[model, "mtp-m-Q4_K_M", "imatrix"], "a/b").as_deref(), Some(model));
        }
    }

    #[test]
    fn unsloths_q4_ranks_with_q4_k_m() {
        assert_eq!(chosen(&["m-Q4_K_S", "m-UD-Q4_K_XL", "m-Q8_0"], "a/b").unwrap(), "m-UD-Q4_K_XL");
        assert_eq!(chosen(&["m-BF16", "m-mxfp4"], "a/b").unwrap(), "m-mxfp4");
        assert_eq!(chosen(&["m-Q4_K_M", "m-UD-Q4_K_XL"], "a/b").unwrap(), "m-Q4_K_M");
    }

    #[test]
    fn files_of_one_name_are_told_apart_by_their_folders() {
        let files = ["new/m.gguf", "old/m.gguf"].map(str::to_owned);
        let quants = Quants::gguf(&files);
        assert_eq!(Vec::from_iter(quants.possible_models().map(|model| quants.quant_of(model))), ["m", "old/m"]);
        assert_eq!(quants.pick("old").unwrap().stem, "old/m");
    }
}
