//! Opens a model from a path. The content decides the format, and not the extension.

mod vision;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::Value;
use tokenmill_core::{Bytes, Result, ensure};

use crate::{
    architecture::Architecture,
    checkpoint::{Checkpoint, Quant, TEXT_ONLY_WARNING, adapter::Adapter},
    families,
    files::{
        read::{read_optional_json, recognize},
        safe_paths::check_file,
    },
    formats::{
        apr::Apr,
        companions::without_companions,
        gguf::{Gguf, header::Header, split_name},
        ollama::{OllamaModel, is_manifest},
        safetensors::{self, files_with_extension, refuse_pytorch_file, refuse_run_folder},
        sentence_transformers,
        whisper_cpp::WhisperCpp,
    },
    layers::heads::{DraftHeadKind, DraftVocabulary, has_mtp_head},
    metadata::{sidecars::refuse_adapter, text::TextConfig},
};

enum Reader {
    Gguf(Box<Gguf>),
    Apr(Box<Apr>),
    WhisperCpp(Box<WhisperCpp>),
    /// A Hugging Face folder. `weights` is the file in it that the user named, if any.
    Safetensors {
        weights: Option<PathBuf>,
    },
}

/// A model on disk. Its tokenizer and its weights are read separately, since some jobs need only the tokenizer.
pub struct Source {
    path: PathBuf,
    reader: Reader,
    /// The manifest that led to a GGUF file, if one did.
    ollama: Option<Box<OllamaModel>>,
    /// It is set if its plans are built to take images: the most tokens in one, for a model that limits those.
    image_tokens: Option<usize>,
    /// The LoRA adapters that its plans are built with.
    adapters: Vec<Arc<Adapter>>,
}

impl Source {
    /// Opens a GGUF file, any part of a split one, an APR file, a file of whisper.cpp, an Ollama manifest, a Hugging Face folder, or a
    /// safetensors file in such a folder.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Self::open_folder(path);
        }
        let file = Bytes::map(path)?;
        if file.starts_with(b"GGUF") {
            return Ok(Self::new(path, Reader::Gguf(Box::new(Gguf::open(path)?))));
        }
        if file.starts_with(b"APR\0") || file.starts_with(b"APRN") {
            return Ok(Self::new(path, Reader::Apr(Box::new(Apr::open(path, file)?))));
        }
        if WhisperCpp::recognizes(&file) {
            return Ok(Self::new(path, Reader::WhisperCpp(Box::new(WhisperCpp::open(path, &file)?))));
        }
        // Safetensors has no magic number: it opens with a length of 8 bytes, then JSON.
        let is_safetensors = file.get(4..9) == Some(b"\0\0\0\0{");
        if !is_safetensors && is_manifest(&file) {
            let ollama = OllamaModel::open(path)?;
            let reader = Reader::Gguf(Box::new(Gguf::open(&ollama.weights)?));
            return Ok(Self { ollama: Some(Box::new(ollama)), ..Self::new(path, reader) });
        }
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if !is_safetensors {
            refuse_pytorch_file(path, folder)?;
        }
        let foreign = "is neither GGUF nor safetensors nor APR; give such a file or a Hugging Face model folder";
        ensure!(is_safetensors, Model, "{} {}", path.display(), recognize(&file).unwrap_or(foreign));
        Ok(Self::new(folder, Reader::Safetensors { weights: Some(path.to_owned()) }))
    }

    fn new(path: &Path, reader: Reader) -> Self {
        Self { path: path.to_owned(), reader, ollama: None, image_tokens: None, adapters: Vec::new() }
    }

    fn open_folder(path: &Path) -> Result<Self> {
        let mut ggufs = without_companions(files_with_extension(path, "gguf")?);
        // The parts of a split GGUF file count as one model.
        ggufs.dedup_by_key(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            split_name(&name).map_or(&*name, |(stem, ..)| stem).to_owned()
        });
        let has_safetensors = !files_with_extension(path, "safetensors")?.is_empty();
        let aprs = files_with_extension(path, "apr")?;
        if ggufs.is_empty()
            && !has_safetensors
            && let [first, rest @ ..] = &aprs[..]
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
        if ggufs.is_empty() && !has_safetensors && !path.join("config.json").exists() {
            refuse_run_folder(path)?;
        }
        // GGUF repositories often have a config.json. With a tokenizer too, it is a folder whose weights are missing.
        let is_folder_model = ["config.json", "tokenizer.json"].iter().all(|file| path.join(file).exists());
        if ggufs.is_empty() || is_folder_model || has_safetensors {
            return Ok(Self::new(path, Reader::Safetensors { weights: None }));
        }
        refuse_adapter(path)?;
        let example = ggufs[0].display();
        ensure!(ggufs.len() == 1, Model, "{} holds several GGUF models; name one, such as {example}", path.display());
        check_file(&ggufs[0])?;
        Ok(Self::new(&ggufs[0], Reader::Gguf(Box::new(Gguf::open(&ggufs[0])?))))
    }

    /// The file or the folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that hold its weights, in the order in which they are read.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        match &self.reader {
            Reader::Gguf(gguf) => Ok(gguf.parts.clone()),
            Reader::Apr(_) | Reader::WhisperCpp(_) => Ok(vec![self.path.clone()]),
            Reader::Safetensors { weights } => safetensors::chosen_weights(&self.path, weights.as_deref()),
        }
    }

    /// The name of the format.
    pub fn format(&self) -> &'static str {
        match self.reader {
            Reader::Gguf(_) => "gguf",
            Reader::Apr(_) => "apr",
            Reader::WhisperCpp(_) => "ggml",
            Reader::Safetensors { .. } => "safetensors",
        }
    }

    /// Reads the vocabulary, chat template, stop tokens and sampling defaults.
    pub fn text(&self) -> Result<TextConfig> {
        match &self.reader {
            Reader::Gguf(gguf) => self.gguf_text(gguf).map_err(|error| error.in_file(&self.path)),
            Reader::Apr(apr) => apr.text(),
            Reader::WhisperCpp(whisper) => whisper.text(),
            Reader::Safetensors { .. } => TextConfig::from_folder(&self.path),
        }
    }

    fn gguf_text(&self, gguf: &Gguf) -> Result<TextConfig> {
        let mut text = TextConfig::from_gguf(&gguf.first)?;
        if let Some(ollama) = &self.ollama {
            ollama.apply(&mut text)?;
        }
        Ok(text)
    }

    /// The context that the model is to run with by default, if it names one beside the length that it was trained for.
    pub fn default_context(&self) -> Option<usize> {
        self.ollama.as_ref()?.context()
    }

    /// Whether a manifest adds a template, a prompt or parameters to its GGUF file.
    pub(crate) fn has_manifest_settings(&self) -> bool {
        self.ollama.as_ref().is_some_and(|ollama| ollama.has_settings())
    }

    /// As [`Self::text`], with the vocabulary, special tokens and any chat template of another model, or of a
    /// `tokenizer.json`. This model keeps its own stop tokens and sampling defaults.
    pub fn text_with_tokenizer(&self, tokenizer: &Path) -> Result<TextConfig> {
        let is_json = tokenizer.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let mut text = if is_json && tokenizer.is_file() {
            TextConfig::from_json(tokenizer)?
        } else if tokenizer.is_dir() && files_with_extension(tokenizer, "gguf")?.is_empty() {
            TextConfig::from_folder(tokenizer)?
        } else {
            Self::open(tokenizer)?.text()?
        };
        let own = match &self.reader {
            Reader::Safetensors { .. } => Some(TextConfig::without_vocabulary(&self.path)?),
            // The reason to give a tokenizer may be that this one cannot be read.
            _ => self.text().ok(),
        };
        if let Some(own) = own {
            text.stop_ids.extend(own.stop_ids);
            text.stop_names.extend(own.stop_names);
            text.generation = own.generation;
            text.system_prompt = own.system_prompt;
            text.first_messages = own.first_messages;
            if text.templates.is_empty() && text.ollama_template.is_none() {
                text.templates = own.templates;
                text.ollama_template = own.ollama_template;
            }
        }
        Ok(text)
    }

    /// The files of the LoRA adapters that are part of the model, as those of an Ollama manifest are.
    pub fn own_adapters(&self) -> &[PathBuf] {
        self.ollama.as_ref().map_or(&[], |ollama| &ollama.adapters)
    }

    /// Has its plans take these adapters, which are numbered in their order.
    pub fn set_adapters(&mut self, adapters: Vec<Adapter>) {
        self.adapters = adapters.into_iter().map(Arc::new).collect();
    }

    /// The `model_type` or `general.architecture` of the model, which need not have its weights.
    pub fn architecture_name(&self) -> Option<String> {
        match &self.reader {
            Reader::Safetensors { .. } => {
                Some(safetensors::read_config(&self.path.join("config.json")).ok()?.0.architecture)
            }
            _ => Some(self.checkpoint().ok()?.config.architecture),
        }
    }

    /// Builds the plan. The weights are mapped, not read.
    pub fn architecture(&self, quant: Option<Quant>) -> Result<Architecture> {
        self.build(quant, None)
    }

    /// Builds the plan with a draft head: the [assistant](Self::is_draft_head) that is given, or else the model's MTP
    /// head.
    pub fn with_draft_head(
        &self,
        quant: Option<Quant>,
        head: Option<&Self>,
        vocabulary: DraftVocabulary,
    ) -> Result<Architecture> {
        let kind = match head {
            Some(assistant) => families::assistant_head(assistant.checkpoint()?, vocabulary),
            None => DraftHeadKind::Mtp(vocabulary),
        };
        self.build(quant, Some(kind))
    }

    /// Whether its own files have an MTP head.
    pub fn has_mtp_head(&self) -> Result<bool> {
        Ok(has_mtp_head(&self.checkpoint()?))
    }

    /// Whether it is Gemma 4's assistant, a draft head that cannot run by itself.
    pub fn is_draft_head(&self) -> Result<bool> {
        Ok(self.checkpoint()?.config.is_assistant())
    }

    /// The header of a GGUF model, or of its first part.
    pub(crate) fn gguf_header(&self) -> Option<&Header> {
        if let Reader::Gguf(gguf) = &self.reader { Some(&gguf.first) } else { None }
    }

    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        match &self.reader {
            Reader::Gguf(gguf) => gguf.checkpoint(),
            Reader::Apr(apr) => apr.checkpoint(),
            Reader::WhisperCpp(whisper) => Ok(whisper.checkpoint()),
            Reader::Safetensors { weights } => safetensors::checkpoint(&self.path, weights.as_deref()),
        }
    }

    fn build(&self, quant: Option<Quant>, head: Option<DraftHeadKind>) -> Result<Architecture> {
        let mut checkpoint = self.checkpoint()?;
        let takes_images = self.image_tokens.is_some();
        checkpoint.takes_images = takes_images;
        checkpoint.adapters.clone_from(&self.adapters);
        checkpoint.warnings.retain(|warning| !takes_images || warning != TEXT_ONLY_WARNING);
        if let (Reader::Safetensors { .. }, "whisper") = (&self.reader, &*checkpoint.config.architecture) {
            let mut generation_config = read_optional_json(&self.path.join("generation_config.json"))?;
            checkpoint
                .config
                .set("alignment_heads", generation_config.get_mut("alignment_heads").map(Value::take).into());
        }
        let mut architecture =
            families::build(&mut checkpoint, quant, head).map_err(|error| error.in_file(&self.path))?;
        match &self.reader {
            Reader::Safetensors { .. } => sentence_transformers::apply(&self.path, &mut architecture)?,
            Reader::WhisperCpp(whisper) => architecture.generation_config = Some(whisper.generation_config()?),
            Reader::Gguf(_) | Reader::Apr(_) => {}
        }
        if let Some(images) = architecture.images.as_mut().filter(|images| images.is_bidirectional) {
            images.max_bidirectional_tokens = self.image_tokens.unwrap_or_default();
        }
        let has_projector = self.ollama.as_ref().is_some_and(|ollama| ollama.projector.is_some());
        if has_projector && !takes_images && !architecture.warnings.iter().any(|it| it == TEXT_ONLY_WARNING) {
            architecture.warnings.push(TEXT_ONLY_WARNING.to_owned());
        }
        Ok(architecture)
    }
}
