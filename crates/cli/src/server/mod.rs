//! The HTTP server. Each protocol translates a body to one [`Work`], and that work's tokens back to its own events.

mod account;
mod answer;
mod anthropic;
mod body;
pub mod direct;
mod embed;
mod fields;
mod guard;
mod json_text;
mod keys;
mod lanes;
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

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    Extension, Router,
    extract::{Path, Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use serde_json::{Value, json};
use tokenmill::internal;
use tokio::sync::Semaphore;

pub use body::{MAX_BYTES, parse_json};
pub use fields::Field;
pub use guard::Guard;
pub use keys::Keys;
pub use listen::listen;
pub use models::{Need, Served, aliases, is_called};
pub use refusal::{Protocol, Refusal};

use account::CancelOnDrop;
use json_text::JsonText;
use keys::Key;
use lanes::Lanes;
use log::Record;
use metrics::Metrics;
use refusal::Result;
use work::Work;

pub struct Server {
    /// They are set once all have loaded.
    models: OnceLock<Vec<Arc<Served>>>,
    guard: Guard,
    /// How long a client may take to send its headers, to send its body, or to make room for more of a reply.
    patience: Duration,
    /// The bytes of the bodies that are being received or read.
    body_room: Arc<Semaphore>,
    reserve_room: Arc<Semaphore>,
    /// Audio is held until it is transcribed, so it has room of its own, and cannot crowd out other requests.
    upload_room: Arc<Semaphore>,
    metrics: Metrics,
    /// Where whole answers are turned into text.
    writing: Lanes,
}

type Shared = State<Arc<Server>>;

impl Server {
    /// It refuses requests until it is [opened](Self::open).
    pub fn new(guard: Guard, patience: Duration) -> Self {
        Self {
            models: OnceLock::new(),
            guard,
            patience,
            body_room: Arc::new(Semaphore::new(body::ALL_BYTES)),
            reserve_room: Arc::new(Semaphore::new(body::RESERVE_BYTES)),
            upload_room: Arc::new(Semaphore::new(body::ALL_UPLOADS)),
            metrics: Metrics::new(),
            writing: Lanes::new(),
        }
    }

    pub fn open(&self, models: Vec<Served>) {
        models.iter().for_each(|served| self.metrics.add_model(served));
        self.models.get_or_init(|| models.into_iter().map(Arc::new).collect());
    }

    fn is_open(&self) -> bool {
        self.models.get().is_some()
    }

    fn models(&self) -> &[Arc<Served>] {
        self.models.get().map_or(&[], Vec::as_slice)
    }

    fn router(self: &Arc<Self>) -> Router {
        let lanes = Lanes::new();
        let mut router = Router::new();
        for route in &openai::ROUTES {
            router = router.route(route.path, translated(&lanes, route.need, route.translate));
            if route.need == Need::Text {
                let render = translated(&lanes, route.need, |body, served| openai::render(route, body, served));
                router = router.route(&format!("{}/render", route.path), render);
            }
        }
        router
            .route("/v1/audio/transcriptions", openai::audio::route(&lanes, false))
            .route("/v1/audio/translations", openai::audio::route(&lanes, true))
            .route("/v1/models", get(async |server: Shared| json_response(&openai::models(server.models()))))
            .route("/v1/models/{*name}", get(one_model))
            .route("/v1/messages", translated(&lanes, Need::Text, anthropic::messages))
            .route("/v1/messages/count_tokens", translated(&lanes, Need::Text, anthropic::count_tokens))
            .route("/api/chat", translated(&lanes, Need::Text, ollama::chat))
            .route("/api/generate", translated(&lanes, Need::Text, ollama::generate))
            .route("/api/embed", translated(&lanes, Need::Embeddings, ollama::embed))
            .route("/api/embeddings", translated(&lanes, Need::Embeddings, ollama::embed_one))
            .route("/api/show", translated(&lanes, Need::Any, ollama::show))
            .route("/api/tags", get(async |server: Shared| json_response(&ollama::tags(server.models()))))
            .route("/api/ps", get(async |server: Shared| json_response(&ollama::tags(server.models()))))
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
            .layer(from_fn_with_state(self.clone(), refuse_while_loading))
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
    lanes: &Lanes,
    need: Need,
    translate: impl Fn(&Field, &Served) -> Result<Work> + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>> {
    let lanes = lanes.sibling();
    post(async move |State(server): Shared, Extension(record): Extension<Arc<Record>>, request: Request| {
        let protocol = Protocol::of(&request);
        let key = request.extensions().get::<Option<Key>>().cloned().flatten();
        let respond = async {
            let received = body::receive(request.into_body(), &server).await?;
            let size = received.len();
            let start = move || {
                let json = received.parse()?;
                let body = Field::body(&json)?;
                let served = models::choose(server.models(), &body, need)?;
                record.note(|facts| facts.model = Some(served.name.clone()));
                let mut work = translate(&body, served)?;
                drop(json);
                if let Work::Generate(job) = &mut work {
                    job.settings.cache_salt = cache_salt(key, job.settings.cache_salt.take());
                }
                run::start(work, served, record, protocol)
            };
            let cancel = CancelOnDrop::default();
            let is_cancelled = cancel.0.clone();
            let started = lanes.run(size, || internal::cancellable(is_cancelled, start));
            started.await?.respond(protocol).await
        };
        respond.await.unwrap_or_else(|refusal| refusal.response(protocol))
    })
}

/// Joins a request's key and its own salt, so that no salt reaches the cache of another key. The disk cache stores its hash.
fn cache_salt(key: Option<Key>, salt: Option<String>) -> Option<String> {
    if key.is_none() && salt.is_none() {
        return None;
    }
    Some(format!("key={};salt={}", key.map(|key| key.hex_digest()).unwrap_or_default(), salt.unwrap_or_default()))
}

fn json_response(value: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

async fn refuse_while_loading(server: Shared, request: Request, next: Next) -> Response {
    if server.is_open() || request.uri().path() == "/metrics" {
        return next.run(request).await;
    }
    let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the models are still loading; try again soon");
    Refusal { code: Some(refusal::LOADING), ..refusal }.response(Protocol::of(&request))
}

async fn one_model(server: Shared, name: Result<Path<String>, axum::extract::rejection::PathRejection>) -> Response {
    match models::named(server.models(), name.as_ref().map_or("", |name| name.as_str())) {
        Ok(served) => json_response(&openai::model(served)),
        Err(refusal) => refusal.response(Protocol::OpenAi),
    }
}

async fn health(server: Shared) -> Response {
    // Each is checked, so that each logs its cause.
    let checks = Vec::from_iter(server.models().iter().map(|served| served.check_health()));
    match checks.into_iter().find_map(Result::err) {
        None => json_response(&json!({"status": "ok"})),
        Some(refusal) => refusal.response(Protocol::OpenAi),
    }
}
