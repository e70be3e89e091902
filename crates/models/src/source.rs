//! Finds out what a path holds. Content decides the format, not the extension.

use std::path::{Path, PathBuf};

use tokenmill_core::{Bytes, Result, ensure};

use crate::{
    architecture::Architecture,
    checkpoint::{Checkpoint, Quant},
    families,
    files::{read::recognize, safe_paths::check_file},
    formats::{
        apr::Apr,
        gguf::{Gguf, split_name},
        safetensors::{self, files_with_extension},
    },
    layers::heads::Head,
    metadata::{sidecars::refuse_adapter, text::TextConfig},
};

enum Layout {
    Gguf(Box<Gguf>),
    Apr(Box<Apr>),
    Folder { weights: Option<PathBuf> },
}

/// A model on disk. Its text side and its weights are read separately, since some jobs need only the first.
pub struct Source {
    path: PathBuf,
    layout: Layout,
}

impl Source {
    /// Opens a GGUF file, any part of a split one, an APR file, a Hugging Face folder, or a safetensors file in such a folder.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Self::open_folder(path);
        }
        let file = Bytes::map(path)?;
        if file.starts_with(b"GGUF") {
            return Ok(Self { path: path.to_owned(), layout: Layout::Gguf(Box::new(Gguf::open(path)?)) });
        }
        if file.starts_with(b"APR\0") || file.starts_with(b"APRN") {
            return Ok(Self { path: path.to_owned(), layout: Layout::Apr(Box::new(Apr::open(path, file)?)) });
        }
        // Safetensors has no magic number: it opens with a length of 8 bytes, then JSON.
        let is_safetensors = file.get(4..9) == Some(b"\0\0\0\0{");
        let foreign = "is neither GGUF nor safetensors nor APR; give such a file or a Hugging Face model folder";
        ensure!(is_safetensors, Model, "{} {}", path.display(), recognize(&file).unwrap_or(foreign));
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(Self { path: folder.to_owned(), layout: Layout::Folder { weights: Some(path.to_owned()) } })
    }

    fn open_folder(path: &Path) -> Result<Self> {
        let mut ggufs = files_with_extension(path, "gguf")?;
        ggufs.dedup_by_key(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            split_name(&name).map_or(&*name, |(stem, ..)| stem).to_owned()
        });
        let has_safetensors = !files_with_extension(path, "safetensors")?.is_empty();
        if let ([first, rest @ ..], true) =
            (&files_with_extension(path, "apr")?[..], ggufs.is_empty() && !has_safetensors)
        {
            ensure!(
                rest.is_empty(),
                Model,
                "{} holds several APR models; name one, such as {}",
                path.display(),
                first.display()
            );
            check_file(first)?;
            return Self::open(first);
        }
        // GGUF repositories often have a config.json. With a tokenizer too, it is a folder whose weights are missing.
        let is_folder_model = ["config.json", "tokenizer.json"].iter().all(|file| path.join(file).exists());
        if ggufs.is_empty() || is_folder_model || has_safetensors {
            return Ok(Self { path: path.to_owned(), layout: Layout::Folder { weights: None } });
        }
        refuse_adapter(path)?;
        let example = ggufs[0].display();
        ensure!(ggufs.len() == 1, Model, "{} holds several GGUF models; name one, such as {example}", path.display());
        check_file(&ggufs[0])?;
        Ok(Self { layout: Layout::Gguf(Box::new(Gguf::open(&ggufs[0])?)), path: ggufs.remove(0) })
    }

    /// The file or the folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that hold its weights, in the order in which they are read.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        match &self.layout {
            Layout::Gguf(gguf) => Ok(gguf.parts.clone()),
            Layout::Apr(_) => Ok(vec![self.path.clone()]),
            Layout::Folder { weights } => safetensors::chosen_weights(&self.path, weights.as_deref()),
        }
    }

    /// The name of the format.
    pub fn format(&self) -> &'static str {
        match self.layout {
            Layout::Gguf(_) => "gguf",
            Layout::Apr(_) => "apr",
            Layout::Folder { .. } => "safetensors",
        }
    }

    /// Reads the vocabulary, chat template, stop tokens and sampling defaults.
    pub fn text(&self) -> Result<TextConfig> {
        match &self.layout {
            Layout::Gguf(gguf) => TextConfig::from_gguf(&gguf.first).map_err(|error| error.in_file(&self.path)),
            Layout::Apr(apr) => apr.text(),
            Layout::Folder { .. } => TextConfig::from_folder(&self.path),
        }
    }

    /// Builds the plan. The weights are mapped, not read.
    pub fn architecture(&self, quant: Option<Quant>) -> Result<Architecture> {
        self.build(quant, None)
    }

    /// The same with a head that drafts: the model's own, or one that [is a head](Self::is_draft_head) and nothing else.
    pub fn with_draft_head(&self, quant: Option<Quant>, head: Option<&Self>) -> Result<Architecture> {
        self.build(quant, Some(head.map(Self::checkpoint).transpose()?.map_or(Head::Own, families::assistant_head)))
    }

    /// Whether it is a drafter for Gemma 4, which cannot run by itself.
    pub fn is_draft_head(&self) -> Result<bool> {
        Ok(self.checkpoint()?.config.is_assistant())
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        match &self.layout {
            Layout::Gguf(gguf) => gguf.checkpoint(),
            Layout::Apr(apr) => apr.checkpoint(),
            Layout::Folder { weights } => safetensors::checkpoint(&self.path, weights.as_deref()),
        }
    }

    fn build(&self, quant: Option<Quant>, head: Option<Head>) -> Result<Architecture> {
        let mut architecture =
            families::build(self.checkpoint()?, quant, head).map_err(|error| error.in_file(&self.path))?;
        if let (Layout::Folder { .. }, Some(pooling)) = (&self.layout, &mut architecture.pooling) {
            pooling.read_modules(&self.path, architecture.sizes.width, &mut architecture.sizes.context)?;
        }
        Ok(architecture)
    }
}
