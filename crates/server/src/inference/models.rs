//! A loaded model with its admission control, and how a request picks among several.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::http::StatusCode;
use jiff::Timestamp;
use serde_json::json;
use tokenmill::{Lora, Model, ModelInfo};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    defaults::RequestDefaults,
    request_budget,
    reservation::{MemoryPool, Reservation},
    response_budget::{self, ResponseBudget},
};
use crate::{
    error::{ApiError, LOADING, Result},
    flags::message_with_flags,
    json::JsonField,
    logger::{LogLevel, Logger},
};

/// How many requests may have texts in an embedding model at once. That fills its batches even with one short text each.
const EMBEDDING_SLOTS: usize = 32;

/// The most models that an error lists.
const MAX_LISTED: usize = 30;

/// A loaded model, with its names and its queues.
pub struct ServedModel {
    /// What requests call it.
    pub name: String,
    /// Other names that mean it: what followed `--model`, and the last part of that.
    aliases: Vec<String>,
    /// The model itself.
    pub model: Model,
    /// If it is a LoRA adapter, the name of its base model.
    pub parent: Option<String>,
    /// Whether it was loaded with a cache folder.
    pub has_disk_cache: bool,
    pub(crate) defaults: RequestDefaults,
    pub(crate) loaded: Timestamp,
    pub(crate) logger: &'static dyn Logger,
    /// One permit for each reply that is running or queued, `capacity` in all.
    permits: Arc<Semaphore>,
    capacity: usize,
    /// Limits the transcription and embedding requests that are in the engine at once.
    engine_slots: Arc<Semaphore>,
    /// Each request that waits for a slot holds a clone, so the reference count tells how many wait.
    waiting: Arc<()>,
    request_memory: MemoryPool,
    response_memory: MemoryPool,
    was_failing: AtomicBool,
}

impl ServedModel {
    /// `given` is the path or hub name that it was loaded from. It admits `capacity` replies.
    pub fn new(name: String, given: &str, model: Model, capacity: usize, logger: &'static dyn Logger) -> Self {
        let slots = if model.info().pooling.is_some() { EMBEDDING_SLOTS } else { model.info().parallel };
        Self {
            name,
            aliases: aliases(given),
            model,
            parent: None,
            has_disk_cache: false,
            defaults: RequestDefaults::default(),
            loaded: Timestamp::now(),
            logger,
            permits: Arc::new(Semaphore::new(capacity)),
            capacity,
            engine_slots: Arc::new(Semaphore::new(slots)),
            waiting: Arc::default(),
            request_memory: MemoryPool::new(
                request_budget::ALL_BYTES,
                "too many large requests are running or waiting; try again soon",
            ),
            response_memory: response_budget::memory_pool(),
            was_failing: false.into(),
        }
    }

    /// One of the model's adapters, as a model of its own. The two share their engine, and so their queues too.
    pub fn with_adapter(&self, lora: &Lora) -> tokenmill::Result<Self> {
        Ok(Self {
            name: lora.name.clone(),
            aliases: aliases(&lora.path.to_string_lossy()),
            model: self.model.with_adapters(&[&lora.name])?,
            parent: Some(self.name.clone()),
            defaults: self.defaults.clone(),
            permits: self.permits.clone(),
            engine_slots: self.engine_slots.clone(),
            waiting: self.waiting.clone(),
            request_memory: self.request_memory.clone(),
            response_memory: self.response_memory.clone(),
            was_failing: false.into(),
            ..*self
        })
    }

    /// Fails if the model cannot run. The cause is logged the first time, and clients are not told it.
    pub(crate) fn check_health(&self) -> Result<()> {
        let health = self.model.check_health();
        let was_failing = self.was_failing.swap(health.is_err(), Ordering::Relaxed);
        health.map_err(|cause| {
            if !was_failing {
                let cause = message_with_flags(&cause);
                self.logger.message(LogLevel::Error, &format!("{} cannot run: {cause}", self.name));
            }
            if self.model.stats().is_reloading {
                let message = "the GPU was lost, and the model is being loaded again; try again";
                return ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code(LOADING);
            }
            let message = "a model cannot run until the server is restarted; the server's log has the cause";
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("model_unavailable")
        })
    }

    /// Fails if the model will answer no request. One that is being loaded again will, after a wait.
    pub fn check_available(&self) -> tokenmill::Result<()> {
        // It is asked again, since a load may have ended in between.
        self.model
            .check_health()
            .or_else(|_| if self.model.stats().is_reloading { Ok(()) } else { self.model.check_health() })
    }

    /// Waits, first come first served, until the engine can take a request's audio or texts to embed.
    pub(crate) async fn acquire_engine_slot(&self) -> Option<OwnedSemaphorePermit> {
        let _waiting = self.waiting.clone();
        self.engine_slots.clone().acquire_owned().await.ok()
    }

    pub(crate) fn waiting_for_slots(&self) -> usize {
        Arc::strong_count(&self.waiting) - 1
    }

    pub(crate) fn response_budget(&self) -> ResponseBudget {
        ResponseBudget::new(self.response_memory.reservation())
    }

    /// An empty reservation for what a request holds until its replies end.
    pub(crate) fn request_reservation(&self) -> Reservation {
        self.request_memory.reservation()
    }

    /// Its kind, which decides the routes that it serves.
    pub fn kind(&self) -> ModelKind {
        ModelKind::of(self.model.info())
    }

    /// Reserves the queue for this many replies, or fails with 429 if it is full.
    pub(crate) fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        let capacity = self.capacity;
        if replies > capacity {
            return Err(ApiError::invalid_param(
                "n",
                format!("`n` makes {replies} replies, and this server holds {capacity} at once; ask for fewer"),
            ));
        }
        self.permits.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            let message = format!("the queue is full, with {capacity} replies running or waiting; try again soon");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
        })
    }
}

/// What a model does, or what a route needs it to do.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum ModelKind {
    /// Generates text.
    #[default]
    Text,
    /// Computes embeddings.
    Embeddings,
    /// Scores documents for a query.
    Rerank,
    /// Transcribes speech.
    Speech,
    /// For a route that takes every model.
    Any,
}

impl ModelKind {
    pub(crate) fn of(info: &ModelInfo) -> Self {
        match info {
            _ if info.transcribes => Self::Speech,
            _ if info.reranks => Self::Rerank,
            _ if info.pooling.is_some() => Self::Embeddings,
            _ => Self::Text,
        }
    }

    /// Whether a model can serve a route that needs this kind.
    pub(crate) fn is_met_by(self, info: &ModelInfo) -> bool {
        self.has_as_default(info) || (self == Self::Rerank && info.can_rerank())
    }

    /// Whether a model is made for such a route, and so may take a request that names none.
    pub(crate) fn has_as_default(self, info: &ModelInfo) -> bool {
        self == Self::Any || self == Self::of(info)
    }
}

/// The other names of a model that was loaded from the path or hub name `given`.
pub fn aliases(given: &str) -> Vec<String> {
    vec![given.to_owned(), given.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned()]
}

/// Whether the `name` in a request matches a model's name or alias, `known`.
pub fn name_matches(known: &str, name: &str) -> bool {
    // Ollama's clients add a tag.
    [name, name.strip_suffix(":latest").unwrap_or(name)].iter().any(|name| known.eq_ignore_ascii_case(name))
}

/// The model with this name, or else with this alias.
fn find_model<'a>(models: &'a [Arc<ServedModel>], name: &str) -> Result<&'a Arc<ServedModel>> {
    let is_it = |known: &String| name_matches(known, name);
    let found = models.iter().find(|served| is_it(&served.name));
    let found = found.or_else(|| models.iter().find(|served| served.aliases.iter().any(is_it)));
    found.ok_or_else(|| model_not_found(name, models.iter().map(|served| &*served.name), None))
}

/// `advice` says how to get the model, if that is known.
pub fn model_not_found<'a>(name: &str, known: impl Iterator<Item = &'a str>, advice: Option<String>) -> ApiError {
    let known = Vec::from_iter(known.take(MAX_LISTED)).join(", ");
    let remedy = match advice {
        Some(advice) => advice,
        None if known.is_empty() => "pull a model first".to_owned(),
        None => format!("use one of: {known}"),
    };
    let name: String = name.chars().take(100).collect();
    // The `ollama` command looks for the words "not found".
    let message = format!("`model` is {name:?}, which is not served here and was not found; {remedy}");
    ApiError {
        status: StatusCode::NOT_FOUND,
        code: Some("model_not_found"),
        ..ApiError::invalid_param("model", message)
    }
}

/// The model that would take a request whose `model` is `name`.
pub fn choose_model_by_name<'a>(
    models: &'a [Arc<ServedModel>],
    name: Option<&str>,
    model_kind: ModelKind,
) -> Result<&'a Arc<ServedModel>> {
    choose_model(models, &JsonField::body(&json!({"model": name}))?, model_kind)
}

/// The model that a body names, or else the first that suits the route.
pub fn choose_model<'a>(
    models: &'a [Arc<ServedModel>],
    body: &JsonField,
    model_kind: ModelKind,
) -> Result<&'a Arc<ServedModel>> {
    let suits = |served: &&Arc<ServedModel>| model_kind.is_met_by(served.model.info());
    let (field, name) = requested_name(body, model_kind)?;
    let chosen = match name {
        Some(name) => Some(find_model(models, name)?).filter(suits),
        None => {
            let is_default = |served: &&Arc<ServedModel>| model_kind.has_as_default(served.model.info());
            // Of several Qwen3 models, only the user knows which is the reranker.
            let is_only = |_: &_| models.iter().filter(suits).count() == 1;
            models.iter().find(is_default).or_else(|| models.iter().find(suits).filter(is_only))
        }
    };
    chosen.ok_or_else(|| wrong_kind(&field, model_kind, models.iter().find(suits).map(|other| &*other.name)))
}

/// The field in which a body names its model, and that name.
pub fn requested_name<'a>(body: &JsonField<'a>, model_kind: ModelKind) -> Result<(JsonField<'a>, Option<&'a str>)> {
    let field = body.any(if model_kind == ModelKind::Any { &["model", "name"] } else { &["model"] });
    let name = field.text()?.filter(|name| !name.is_empty());
    Ok((field, name))
}

/// The error for a model that does not suit its route. `other` is one that would.
pub fn wrong_kind(field: &JsonField, model_kind: ModelKind, other: Option<&str>) -> ApiError {
    let kind = match model_kind {
        ModelKind::Text => "a model that writes text",
        ModelKind::Speech => "a speech model",
        ModelKind::Embeddings => "an embedding model",
        ModelKind::Rerank => "a reranker",
        ModelKind::Any => "a model",
    };
    let remedy = other.map_or("but none is loaded or listed".into(), |other| format!("such as {other}"));
    field.invalid(&format!("must be {kind} on this route, {remedy}"))
}
