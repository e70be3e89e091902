//! What the routes that describe models are told of one, whether it is loaded or not.

use jiff::Timestamp;
use tokenmill::{ModelInfo, Tokenizer};

use crate::inference::{ModelKind, RequestDefaults, ServedModel};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Loaded,
    Loading,
    Unloaded,
}

#[derive(Clone)]
pub struct ListedModel {
    pub name: String,
    /// If it is a LoRA adapter, the name of its base model.
    pub parent: Option<String>,
    /// Until the model has been loaded or shown, it lacks what comes from the tokenizer.
    pub info: ModelInfo,
    /// When its files last changed, or when it was loaded.
    pub modified: Timestamp,
    pub status: Status,
    /// When it will be unloaded if no request comes.
    pub expires: Option<Timestamp>,
}

impl ListedModel {
    pub(super) fn of(served: &ServedModel, expires: Option<Timestamp>) -> Self {
        let info = served.model.info().clone();
        Self {
            name: served.name.clone(),
            parent: served.parent.clone(),
            info,
            modified: served.loaded,
            status: Status::Loaded,
            expires,
        }
    }

    /// What it can do, in Ollama's words.
    pub fn capabilities(&self) -> Vec<&'static str> {
        let info = &self.info;
        let kind = ModelKind::of(info);
        let generates = kind == ModelKind::Text;
        let all = [
            (generates, "completion"),
            (generates && info.has_chat_template, "tools"),
            (generates && info.can_infill, "insert"),
            (info.can_see, "vision"),
            (info.can_think, "thinking"),
            (kind == ModelKind::Embeddings, "embedding"),
            (kind == ModelKind::Rerank, "rerank"),
            (kind == ModelKind::Speech, "transcription"),
        ];
        all.into_iter().filter_map(|(has, name)| has.then_some(name)).collect()
    }
}

/// All that can be said of a model without its weights.
pub struct ModelDetails {
    pub listed: ListedModel,
    pub tokenizer: Tokenizer,
    pub defaults: RequestDefaults,
    /// The most replies that it generates at once.
    pub parallel: usize,
    pub has_disk_cache: bool,
}

impl ModelDetails {
    pub(super) fn of(served: &ServedModel) -> Self {
        Self {
            listed: ListedModel::of(served, None),
            tokenizer: served.model.tokenizer().clone(),
            defaults: served.defaults.clone(),
            parallel: served.model.info().parallel,
            has_disk_cache: served.has_disk_cache,
        }
    }
}
