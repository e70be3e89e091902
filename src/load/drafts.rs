//! Finds the drafter for speculative decoding, and checks that it suits the target model.

use std::path::{Path, PathBuf};

use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_hub::Files;
use tokenmill_models::{Architecture, Source};

use crate::{Draft, LoadOptions, Tokenizer, hub};

/// Where draft tokens come from.
pub(crate) enum Drafts {
    None,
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
            Draft::Auto | Draft::Ngram => return Ok(Self::Ngrams),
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
        *architecture = source.with_draft_head(options.quant, head.as_ref())?;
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
        _ => Ok(None),
    }
}

fn locate(draft_model: &Path, options: &LoadOptions) -> Result<PathBuf> {
    hub::locate(draft_model, hub::Scope::Weights, options).map_err(as_draft)
}

fn as_draft(cause: Error) -> Error {
    cause.prepend("the draft is neither none, ngram, mtp nor a model: ")
}

/// Finds Gemma 4's drafter. It is in a `drafter` folder with the model,
/// or is the `mtp-*` file of its repository, or has the model's name and `-assistant`, on disk or on the hub.
fn gemma_drafter(name: &Path, source: &Source, options: &LoadOptions) -> Result<PathBuf> {
    let path = std::path::absolute(source.path()).unwrap_or_else(|_| source.path().to_owned());
    let folder: PathBuf = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) }.components().collect();
    let beside = |path: &Path| PathBuf::from(format!("{}-assistant", path.display()));
    let found = [folder.join("drafter"), beside(&folder)].into_iter().find(|path| path.is_dir());
    let on_hub = || {
        let hub_name = tokenmill_hub::canonical_name(name.to_str().filter(|_| !name.exists())?)?;
        let without_quant = hub_name.split(':').next()?;
        let companion = (source.format() == "gguf").then(|| format!("{without_quant}:mtp"));
        let assistant = format!("{}-assistant", without_quant.split('@').next()?);
        let mut names = companion.into_iter().chain([assistant]);
        names.find_map(|name| hub::locate(Path::new(&name), hub::Scope::Weights, options).ok())
    };
    let found = found.or_else(on_hub);
    found.ok_or_else(|| {
        let place = folder.join("drafter");
        error!(
            InvalidInput,
            "Gemma 4's drafter is a model of its own; give it as the draft, or put it in {}",
            place.display()
        )
    })
}
