//! The HTTP server. Each protocol translates a body to one [`Work`], and that work's tokens back to its own events.

mod anthropic;
mod body;
pub mod direct;
mod fields;
mod guard;
mod listen;
mod log;
mod metrics;
mod models;
mod ollama;
mod openai;
mod page;
mod refusal;
mod run;
mod work;

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::{Path, Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use serde_json::{Value, json};
use tokenmill::internal;
use tokio::sync::Semaphore;

pub use body::{MAX_BYTES, parse_json};
pub use fields::Field;
pub use guard::Guard;
pub use listen::serve;
pub use models::{Need, Served, aliases, is_called};
pub use refusal::{Protocol, Refusal};

use crate::output::note;
use guard::KeyDigest;
use log::{Log, Record};
use metrics::Metrics;
use refusal::Result;
use work::Work;

pub struct Server {
    models: Vec<Arc<Served>>,
    guard: Guard,
    /// How long a client may take to send its headers, to send its body, or to make room for more of a reply.
    patience: Duration,
    /// The bytes of the bodies that are being received or read.
    body_room: Arc<Semaphore>,
    /// Audio is held until it is transcribed, so it has room of its own, and cannot crowd out other requests.
    upload_room: Arc<Semaphore>,
    metrics: Metrics,
    log: Log,
}

type Shared = State<Arc<Server>>;

impl Server {
    pub fn new(models: Vec<Served>, guard: Guard, patience: Duration) -> Self {
        let (metrics, body_room) = (Metrics::new(&models), Arc::new(Semaphore::new(body::ALL_BYTES)));
        Self {
            models: models.into_iter().map(Arc::new).collect(),
            guard,
            patience,
            body_room,
            upload_room: Arc::new(Semaphore::new(body::ALL_UPLOADS)),
            metrics,
            log: Log::start(|line| note!("{line}")),
        }
    }

    fn router(self: &Arc<Self>) -> Router {
        let mut router = Router::new();
        for route in &openai::ROUTES {
            router = router.route(route.path, translated(route.need, route.translate));
            if route.need == Need::Text {
                let render = translated(route.need, |body, served| openai::render(route, body, served));
                router = router.route(&format!("{}/render", route.path), render);
            }
        }
        router
            .route("/v1/audio/transcriptions", openai::audio::route(false))
            .route("/v1/audio/translations", openai::audio::route(true))
            .route("/v1/models", get(async |server: Shared| json_response(&openai::models(&server.models))))
            .route("/v1/models/{*name}", get(one_model))
            .route("/v1/messages", translated(Need::Text, anthropic::messages))
            .route("/v1/messages/count_tokens", translated(Need::Text, anthropic::count_tokens))
            .route("/api/chat", translated(Need::Text, ollama::chat))
            .route("/api/generate", translated(Need::Text, ollama::generate))
            .route("/api/embed", translated(Need::Embeddings, ollama::embed))
            .route("/api/embeddings", translated(Need::Embeddings, ollama::embed_one))
            .route("/api/show", translated(Need::Any, ollama::show))
            .route("/api/tags", get(async |server: Shared| json_response(&ollama::tags(&server.models))))
            .route("/api/ps", get(async |server: Shared| json_response(&ollama::tags(&server.models))))
            .route("/api/version", get(async || json_response(&json!({"version": env!("CARGO_PKG_VERSION")}))))
            .route("/health", get(health))
            .route("/metrics", get(metrics::scrape))
            .merge(page::routes())
            .fallback(async |request: Request| {
                let message = "there is no such route; OpenAI's start with /v1, and Ollama's with /api";
                Refusal::new(StatusCode::NOT_FOUND, message).response(Protocol::of(&request))
            })
            .method_not_allowed_fallback(async |request: Request| {
                let message = format!("this route does not take {}", request.method());
                Refusal::new(StatusCode::METHOD_NOT_ALLOWED, message).response(Protocol::of(&request))
            })
            .layer(from_fn_with_state(self.clone(), guard::check))
            .layer(from_fn_with_state(self.clone(), log::observe))
            .with_state(self.clone())
    }
}

/// A route that takes JSON and needs a model.
pub struct Route {
    pub path: &'static str,
    pub need: Need,
    translate: fn(&Field, &Served) -> Result<Work>,
}

fn translated(
    need: Need,
    translate: impl Fn(&Field, &Served) -> Result<Work> + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): Shared, Extension(record): Extension<Arc<Record>>, request: Request| {
        let protocol = Protocol::of(&request);
        let key = request.extensions().get::<Option<KeyDigest>>().copied().flatten();
        let respond = async {
            let received = body::receive(request.into_body(), &server).await?;
            let started = off_thread(move || {
                let json = received.parse()?;
                let body = Field::body(&json)?;
                let served = models::choose(&server.models, &body, need)?;
                record.note(|facts| facts.model = Some(served.name.clone()));
                let mut work = translate(&body, served)?;
                if let Work::Generate(job) = &mut work {
                    job.settings.cache_salt = cache_salt(key, job.settings.cache_salt.take());
                }
                run::start(work, served, record)
            });
            started.await?.respond(protocol).await
        };
        respond.await.unwrap_or_else(|refusal| refusal.response(protocol))
    })
}

/// Joins a request's key and its own salt, so that no salt reaches the cache of another key. The disk cache stores its hash.
fn cache_salt(key: Option<KeyDigest>, salt: Option<String>) -> Option<String> {
    if key.is_none() && salt.is_none() {
        return None;
    }
    Some(format!("key={};salt={}", key.map(|key| key.hex()).unwrap_or_default(), salt.unwrap_or_default()))
}

/// Parsing, templates and tokenizing can take a while, and the one network thread must keep the streams flowing.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Refusal::fault())?
}

fn json_response(value: &Value) -> Response {
    json_text_response(value.to_string())
}

fn json_text_response(json: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], json).into_response()
}

async fn one_model(server: Shared, name: Result<Path<String>, axum::extract::rejection::PathRejection>) -> Response {
    match models::named(&server.models, name.as_ref().map_or("", |name| name.as_str())) {
        Ok(served) => json_response(&openai::model(served)),
        Err(refusal) => refusal.response(Protocol::OpenAi),
    }
}

async fn health(server: Shared) -> Response {
    match server.models.iter().find(|served| internal::activity(&served.model).has_stopped) {
        None => json_response(&json!({"status": "ok"})),
        Some(_) => Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "an engine has stopped; restart the server")
            .response(Protocol::OpenAi),
    }
}
