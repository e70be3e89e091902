//! The models that the server was started with. A request picks among them by name, and can load nothing.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use axum::http::StatusCode;
use jiff::Timestamp;
use tokenmill::{Model, internal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    Field, Refusal, Result,
    answer::{self, AnswerRoom},
};
use crate::log::{self, Level};

/// The requests whose texts are with an embedding model at once. That fills its steps, even with one short text each.
const EMBEDDING_TURNS: usize = 32;

pub struct Served {
    pub name: String,
    /// Other names that mean it: what followed `--model`, and the last part of that.
    aliases: Vec<String>,
    pub model: Model,
    pub loaded: Timestamp,
    /// For the replies that are running or waiting.
    places: Arc<Semaphore>,
    capacity: usize,
    /// For the requests whose audio or texts to embed may be with the engine.
    turns: Arc<Semaphore>,
    /// Each request that waits for a turn holds a clone.
    waiting: Arc<()>,
    answer_room: Arc<Semaphore>,
    was_failing: AtomicBool,
}

impl Served {
    /// It takes `capacity` replies at once, and works on `parallel` of them.
    pub fn new(name: String, given: &str, model: Model, capacity: usize, parallel: usize) -> Self {
        let turns = if model.info().pooling.is_some() { EMBEDDING_TURNS } else { parallel };
        Self {
            name,
            aliases: aliases(given),
            model,
            loaded: Timestamp::now(),
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            turns: Arc::new(Semaphore::new(turns)),
            waiting: Arc::default(),
            answer_room: Arc::new(Semaphore::new(answer::ALL_BYTES)),
            was_failing: false.into(),
        }
    }

    /// Refuses if the model cannot run. The cause is logged the first time, and clients are not told it.
    pub fn check_health(&self) -> Result<()> {
        let health = internal::check_health(&self.model);
        let was_failing = self.was_failing.swap(health.is_err(), Ordering::Relaxed);
        health.map_err(|cause| {
            if !was_failing {
                log::message(Level::Error, &format!("{} cannot run: {cause}", self.name));
            }
            let message = "a model cannot run until the server is restarted; the server's log has the cause";
            Refusal { code: Some("model_unavailable"), ..Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message) }
        })
    }

    /// Waits, in order of arrival, until the engine has room for a request's audio or texts.
    pub async fn turn(&self) -> Option<OwnedSemaphorePermit> {
        let _waiting = self.waiting.clone();
        self.turns.clone().acquire_owned().await.ok()
    }

    pub fn waiting_for_turns(&self) -> usize {
        Arc::strong_count(&self.waiting) - 1
    }

    pub fn answer_room(&self) -> AnswerRoom {
        AnswerRoom::within(self.answer_room.clone())
    }

    /// The routes that it suits.
    pub fn kind(&self) -> Need {
        match self.model.info() {
            info if info.transcribes => Need::Speech,
            info if info.pooling.is_some() => Need::Embeddings,
            _ => Need::Text,
        }
    }

    /// What it can do, in Ollama's words.
    pub fn capabilities(&self) -> Vec<&'static str> {
        let (info, writes) = (self.model.info(), self.kind() == Need::Text);
        let all = [
            (writes, "completion"),
            (writes && info.has_chat_template, "tools"),
            (info.can_think, "thinking"),
            (self.kind() == Need::Embeddings, "embedding"),
            (self.kind() == Need::Speech, "transcription"),
        ];
        all.into_iter().filter_map(|(has, name)| has.then_some(name)).collect()
    }

    pub fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        let capacity = self.capacity;
        if replies > capacity {
            return Err(Refusal::of_field(
                "n",
                format!("`n` makes {replies} replies, and this server holds {capacity} at once; ask for fewer"),
            ));
        }
        self.places.clone().try_acquire_many_owned(replies as u32).map_err(|_| {
            let message = format!("the queue is full, with {capacity} replies running or waiting; try again soon");
            Refusal { code: Some("rate_limit_exceeded"), ..Refusal::new(StatusCode::TOO_MANY_REQUESTS, message) }
        })
    }
}

/// What a route needs of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Text,
    Embeddings,
    Speech,
    Any,
}

/// The other names of the model for which `given` followed `--model`.
pub fn aliases(given: &str) -> Vec<String> {
    vec![given.to_owned(), given.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned()]
}

/// Whether a request's `name` means the model that is `known` by this name or alias.
pub fn is_called(known: &str, name: &str) -> bool {
    // Ollama's clients add a tag.
    [name, name.strip_suffix(":latest").unwrap_or(name)].iter().any(|name| known.eq_ignore_ascii_case(name))
}

pub fn named<'a>(models: &'a [Arc<Served>], name: &str) -> Result<&'a Arc<Served>> {
    let is_it = |known: &String| is_called(known, name);
    let found = models.iter().find(|served| is_it(&served.name));
    found.or_else(|| models.iter().find(|served| served.aliases.iter().any(is_it))).ok_or_else(|| {
        let known: Vec<_> = models.iter().map(|served| &*served.name).collect();
        let name: String = name.chars().take(100).collect();
        let message = format!("`model` is {name:?}, which is not served here; use one of: {}", known.join(", "));
        Refusal { status: StatusCode::NOT_FOUND, code: Some("model_not_found"), ..Refusal::of_field("model", message) }
    })
}

/// The model that a body names, or else the first that suits the route.
pub fn choose<'a>(models: &'a [Arc<Served>], body: &Field, need: Need) -> Result<&'a Arc<Served>> {
    let suits = |served: &&Arc<Served>| need == Need::Any || served.kind() == need;
    let field = body.any(if need == Need::Any { &["model", "name"] } else { &["model"] });
    let chosen = match field.text()?.filter(|name| !name.is_empty()) {
        Some(name) => Some(named(models, name)?).filter(suits),
        None => models.iter().find(suits),
    };
    chosen.ok_or_else(|| {
        let kind = match need {
            Need::Text => "a model that writes text",
            Need::Speech => "a speech model",
            _ => "an embedding model",
        };
        let remedy =
            models.iter().find(suits).map_or("but none is loaded".into(), |other| format!("such as {}", other.name));
        field.refuse(&format!("must be {kind} on this route, {remedy}"))
    })
}
