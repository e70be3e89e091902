//! Finds the drafter for speculative decoding, and checks that it suits the target model.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_hub::Files;
use tokenmill_models::{Architecture, DraftVocabulary, Source};

use crate::{Draft, LoadOptions, Tokenizer, hub};

/// Where draft tokens come from.
pub(crate) enum Drafts {
    None,
    /// Every kind of retrieval, and the model's head if that could be added to its plan.
    Auto {
        has_head: bool,
    },
    Ngrams,
    /// A multi-token prediction (MTP) head, which is part of the model's own plan.
    Head,
    Model {
        files: Box<Files>,
        architecture: Box<Architecture>,
    },
}

impl Drafts {
    /// `name` is the model as the user gave it. If a head is to draft, it is added to `architecture`.
    pub fn find(name: &Path, source: &Source, architecture: &mut Architecture, options: &LoadOptions) -> Result<Self> {
        let head = match &options.draft {
            Draft::None => return Ok(Self::None),
            Draft::Auto if !architecture.writes_text() => return Ok(Self::None),
            _ if !architecture.writes_text() => {
                let path = source.path().display();
                return Err(error!(InvalidInput, "{path} is no language model, so it takes no drafts; drop them"));
            }
            Draft::Auto => {
                if let Some((with_head, _)) = default_head(name, source, architecture.family, options) {
                    *architecture = with_head;
                }
                return Ok(Self::Auto { has_head: architecture.plan.draft_head.is_some() });
            }
            Draft::Ngram => return Ok(Self::Ngrams),
            Draft::Mtp if architecture.family == "gemma4" => {
                let head = Source::open(&gemma_drafter(name, source, options)?)?;
                let path = head.path().display();
                ensure!(
                    head.is_draft_head()?,
                    InvalidInput,
                    "{path} is no drafter for Gemma 4; give it as a draft model"
                );
                Some(head)
            }
            Draft::Mtp => None,
            Draft::Model(path) => match Files::open(&locate(path, options)?)? {
                Files::Weights(drafter) if drafter.is_draft_head()? => Some(drafter),
                files => return Self::model(files, options),
            },
        };
        *architecture = source.with_draft_head(options.quant, head.as_ref(), DraftVocabulary::Whole)?;
        Ok(Self::Head)
    }

    fn model(files: Files, options: &LoadOptions) -> Result<Self> {
        let path = files.path().display();
        let Files::Weights(source) = &files else {
            return Err(error!(
                InvalidInput,
                "{path} is a Core ML bundle, which cannot draft; use GGUF or safetensors"
            ));
        };
        // A draft model that is quantized already stays as it is.
        let mut architecture = source.architecture(options.quant).or_else(|_| source.architecture(None))?;
        options.kv.apply(&mut architecture.plan);
        ensure!(architecture.writes_text(), InvalidInput, "{path} is no language model, so it cannot draft; use one");
        Ok(Self::Model { files: Box::new(files), architecture: Box::new(architecture) })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Auto { has_head: false } => "auto",
            Self::Auto { has_head: true } => "auto+mtp",
            Self::Ngrams => "ngram",
            Self::Head => "mtp",
            Self::Model { .. } => "model",
        }
    }

    pub fn architecture(&self) -> Option<&Architecture> {
        if let Self::Model { architecture, .. } = self { Some(architecture) } else { None }
    }

    /// Refuses a draft model in which any id means something else. The padding of either may be longer.
    pub fn check_vocabulary(&self, tokenizer: &Tokenizer, vocabulary: usize) -> Result<()> {
        let Self::Model { files, architecture } = self else { return Ok(()) };
        let draft_tokenizer = Tokenizer::from_files(files, &LoadOptions::default())?;
        let ids = architecture.sizes.vocabulary;
        let spell = |tokenizer: &Tokenizer, id: u32| {
            tokenizer.text().token_bytes(id).filter(|bytes| *bytes != format!("[PAD{id}]").as_bytes())
        };
        let Some(id) = (0..ids.max(vocabulary) as u32).find(|&id| spell(tokenizer, id) != spell(&draft_tokenizer, id))
        else {
            return Ok(());
        };
        let theirs = draft_tokenizer.spelling(id).unwrap_or_default();
        let ours = tokenizer.spelling(id).unwrap_or_default();
        Err(error!(
            InvalidInput,
            "the draft model {} has another vocabulary: its token {id} is {theirs:?}, not {ours:?}; use a smaller model \
             of the same family, or ngram",
            files.path().display()
        ))
    }
}

/// The draft model or head that [`Drafts::find`] would open, if that has files of its own.
pub(super) fn path(name: &Path, source: &Source, options: &LoadOptions) -> Result<Option<PathBuf>> {
    match &options.draft {
        Draft::Model(path) => locate(path, options).map(Some),
        Draft::Mtp if source.architecture(None)?.family == "gemma4" => gemma_drafter(name, source, options).map(Some),
        Draft::Auto if source.architecture(None).is_ok_and(|model| model.family == "gemma4") => {
            Ok(default_head(name, source, "gemma4", options).and_then(|(_, path)| path))
        }
        _ => Ok(None),
    }
}

/// The model with the head that it gets by default, and the head's path if that has files of its own.
///
/// Nobody asked for this head. So it is never downloaded, and one that cannot be used is passed over.
fn default_head(
    name: &Path,
    source: &Source,
    family: &str,
    options: &LoadOptions,
) -> Option<(Architecture, Option<PathBuf>)> {
    // A head is part of what identifies a model in the disk cache, so entries that were saved without it would be lost.
    if options.cache_dir.is_some() {
        return None;
    }
    let with_head = |head: Option<&Source>| source.with_draft_head(options.quant, head, DraftVocabulary::Short).ok();
    match family {
        "gemma4" => {
            let offline = LoadOptions { offline: true, ..options.clone() };
            let mut drafters = gemma_drafters(name, source, &offline);
            drafters.find_map(|path| Some((with_head(Some(&open_drafter(&path)?))?, Some(path))))
        }
        _ if source.has_mtp_head().ok()? => Some((with_head(None)?, None)),
        _ => None,
    }
}

fn locate(draft_model: &Path, options: &LoadOptions) -> Result<PathBuf> {
    hub::locate(draft_model, hub::Scope::Weights, options).map_err(as_draft)
}

fn as_draft(cause: Error) -> Error {
    cause.prepend("the draft is neither auto, none, ngram, mtp nor a model: ")
}

fn open_drafter(path: &Path) -> Option<Source> {
    Source::open(path).ok().filter(|source| source.is_draft_head().unwrap_or(false))
}

/// Finds Gemma 4's drafter. Where several models share a folder, it is the first that fits this one.
fn gemma_drafter(name: &Path, source: &Source, options: &LoadOptions) -> Result<PathBuf> {
    let fits = |path: &Path| {
        open_drafter(path).is_some_and(|head| source.with_draft_head(None, Some(&head), DraftVocabulary::Whole).is_ok())
    };
    // If none fits, loading the first will say why.
    let mut first = None;
    let found = gemma_drafters(name, source, options).find(|path| {
        first.get_or_insert_with(|| path.clone());
        fits(path)
    });
    found.or(first).ok_or_else(|| {
        let place = folder_of(source).join("drafter");
        error!(
            InvalidInput,
            "Gemma 4's drafter is a model of its own; give it as the draft, or put it in {}",
            place.display()
        )
    })
}

/// What may be Gemma 4's drafter: a `drafter` folder or an `mtp-*` GGUF file with the model, or the model's name with
/// `-assistant`. Those on disk come first, and then those on the hub.
fn gemma_drafters(name: &Path, source: &Source, options: &LoadOptions) -> impl Iterator<Item = PathBuf> {
    let folder = folder_of(source);
    let folders = [folder.join("drafter"), format!("{}-assistant", folder.display()).into()];
    let mut files = Vec::from_iter(fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path()));
    files.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.starts_with("mtp-") && name.ends_with(".gguf")
    });
    files.sort();

    let mut hub_names = Vec::new();
    if let Some(hub_name) = name.to_str().filter(|_| !name.exists()).and_then(tokenmill_hub::canonical_name) {
        let without_quant = hub_name.split(':').next().unwrap_or_default();
        hub_names.extend((source.format() == "gguf").then(|| format!("{without_quant}:mtp")));
        hub_names.push(format!("{}-assistant", without_quant.split('@').next().unwrap_or_default()));
    }
    let on_hub =
        hub_names.into_iter().filter_map(|name| hub::locate(Path::new(&name), hub::Scope::Weights, options).ok());
    folders.into_iter().filter(|path| path.is_dir()).chain(files).chain(on_hub)
}

fn folder_of(source: &Source) -> PathBuf {
    let path = std::path::absolute(source.path()).unwrap_or_else(|_| source.path().to_owned());
    if path.is_dir() { &path } else { path.parent().unwrap_or(&path) }.components().collect()
}
