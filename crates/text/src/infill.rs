//! Fill in the middle (FIM): the prompt that asks a code model for the text between a prefix and a suffix.

use tokenmill_core::{Result, error};

use crate::tokenizer::{
    Vocabulary,
    fim_markers::{ENDINGS, FILE_MARKERS, MARKERS, REPOSITORY_MARKERS},
};

/// A gap in a file, for a code model to fill in (FIM). Nothing in its texts becomes a control token.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The text after the gap.
    pub suffix: String,
    /// The names and texts of other files, which the model reads first.
    pub files: Vec<(String, String)>,
}

impl Infill {
    /// The gap between these two texts.
    pub fn new(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), suffix: suffix.into(), files: Vec::new() }
    }
}

/// A part of a FIM prompt.
pub(crate) enum InfillPart<'a> {
    Token(u32),
    Text(&'a str),
}

/// The FIM tokens of one model.
pub(crate) struct FimTokens {
    /// Those before the prefix, the suffix and the middle.
    markers: Option<[u32; 3]>,
    repository: Option<u32>,
    file: Option<u32>,
    /// All that end the middle, beside the model's stop tokens.
    pub stop_ids: Vec<u32>,
}

impl FimTokens {
    /// `named` has the ids that the model's files give. Without them, the tokens are found by their spellings.
    pub fn find(vocabulary: &Vocabulary, named: Option<[u32; 3]>) -> Self {
        let id = |spelling: &str| vocabulary.id(spelling).filter(|&id| vocabulary.is_added(id));
        let markers = named.or_else(|| MARKERS.iter().find_map(|[pre, suf, mid]| Some([id(pre)?, id(suf)?, id(mid)?])));
        let repository = REPOSITORY_MARKERS.into_iter().find_map(id);
        let file = FILE_MARKERS.into_iter().find_map(id);
        let endings = ENDINGS.into_iter().filter_map(id);
        let stop_ids = markers.into_iter().flatten().chain(repository).chain(file).chain(endings).collect();
        Self { markers, repository, file, stop_ids }
    }

    pub fn are_present(&self) -> bool {
        self.markers.is_some()
    }

    /// The prompt in the order of prefix, suffix and middle (PSM). Other files come first, as in Qwen2.5-Coder's
    /// repository-level format.
    pub fn layout<'a>(&self, infill: &'a Infill) -> Result<Vec<InfillPart<'a>>> {
        use InfillPart::{Text, Token};

        let [prefix, suffix, middle] = self.markers.ok_or_else(|| {
            error!(
                InvalidInput,
                "this model has no fill-in-the-middle (FIM) tokens; use a code model, such as Qwen2.5-Coder"
            )
        })?;
        let mut parts = Vec::new();
        if !infill.files.is_empty() {
            let separator = || self.file.map_or(Text("\n\n"), Token);
            if let Some(repository) = self.repository {
                parts.extend([Token(repository), Text("project\n")]);
            }
            for (name, text) in &infill.files {
                parts.extend([separator(), Text(name), Text("\n"), Text(text)]);
            }
            parts.extend([separator(), Text("current\n")]);
        }
        parts.extend([Token(prefix), Text(&infill.prefix), Token(suffix), Text(&infill.suffix), Token(middle)]);
        Ok(parts)
    }
}
