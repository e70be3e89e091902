//! Tells a GGUF model by its name from the files that are published beside it: projectors, drafters and importance
//! matrices.

use std::path::PathBuf;

/// The words that mark a drafter's file, as in llama.cpp.
pub const DRAFTER_WORDS: [&str; 4] = ["mtp", "eagle3", "dflash", "dspark"];

/// What the name of a GGUF file says of it. The likeliest to be a model comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GgufRole {
    /// Nothing says that it is not a model.
    Model,
    /// A drafter's word is inside the name. Both drafters and whole models with an MTP head are named so.
    ModelOrDrafter,
    /// It cannot run by itself.
    Companion,
}

impl GgufRole {
    /// `path` is relative to the repository or folder.
    pub fn of(path: &str) -> Self {
        let path = path.to_lowercase();
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_drafter_word = |word: &str| DRAFTER_WORDS.contains(&word);
        // A model that was quantized with an importance matrix may say so, but then it names its type too.
        let is_imatrix = name.contains("imatrix") && !words(name).any(is_weight_type);
        if is_imatrix || path.contains("mmproj") || words(name).next().is_some_and(is_drafter_word) {
            Self::Companion
        } else if words(&path).any(is_drafter_word) {
            Self::ModelOrDrafter
        } else {
            Self::Model
        }
    }
}

pub(super) fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '_', '.', '/'])
}

/// Whether a word starts the name of a quantized type, as `q4` and `iq2` do.
pub(super) fn is_weight_type(word: &str) -> bool {
    let bits = ["q", "iq", "tq", "mxfp", "nvfp"].iter().find_map(|prefix| word.strip_prefix(prefix));
    bits.is_some_and(|bits| bits.starts_with(|it: char| it.is_ascii_digit()))
}

/// Drops the companions from a folder's GGUF files, unless it has nothing else.
pub(crate) fn without_companions(mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    let role = |file: &PathBuf| GgufRole::of(&file.file_name().unwrap_or_default().to_string_lossy());
    let best = files.iter().map(role).min();
    files.retain(|file| Some(role(file)) == best);
    files
}
