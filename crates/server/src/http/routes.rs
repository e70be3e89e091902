//! The table of routes, the middleware around it, and the handlers that need no engine.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Path, Request, State, rejection::PathRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use serde_json::json;

use super::{
    access,
    blocking_queues::BlockingQueues,
    dispatch, page,
    request_log::{self, RequestLog},
    state::Server,
    transcription,
};
use crate::{
    error::{ApiError, LOADING, Result},
    inference::{InferenceRequest, ModelKind, ServedModel, find_model},
    json::{JsonField, json_response},
    protocol::Protocol,
    protocols::{anthropic, ollama, openai},
};

type ServerState = State<Arc<Server>>;

pub fn router(server: &Arc<Server>) -> Router {
    let queues = BlockingQueues::new();
    let mut router = Router::new();
    // `/v1/chat/completions`, `/v1/completions`, `/v1/responses` and `/v1/embeddings`, which the offline path shares.
    for route in &openai::ROUTES {
        router = router.route(route.path, post_json(&queues, route.model_kind, route.parse));
        if route.model_kind == ModelKind::Text {
            let render = post_json(&queues, route.model_kind, |body, served| openai::render(route, body, served));
            router = router.route(&format!("{}/render", route.path), render);
        }
    }
    router
        .route("/v1/audio/transcriptions", transcription::route(&queues, false))
        .route("/v1/audio/translations", transcription::route(&queues, true))
        .route("/v1/models", get(async |server: ServerState| json_response(&openai::models(server.models()))))
        .route("/v1/models/{*name}", get(one_model))
        .route("/v1/messages", post_json(&queues, ModelKind::Text, anthropic::messages))
        .route("/v1/messages/count_tokens", post_json(&queues, ModelKind::Text, anthropic::count_tokens))
        .route("/api/chat", post_json(&queues, ModelKind::Text, ollama::chat))
        .route("/api/generate", post_json(&queues, ModelKind::Text, ollama::generate))
        .route("/api/embed", post_json(&queues, ModelKind::Embeddings, ollama::embed))
        .route("/api/embeddings", post_json(&queues, ModelKind::Embeddings, ollama::embed_one))
        .route("/api/show", post_json(&queues, ModelKind::Any, ollama::show))
        .route("/api/tags", get(async |server: ServerState| json_response(&ollama::tags(server.models()))))
        .route("/api/ps", get(async |server: ServerState| json_response(&ollama::tags(server.models()))))
        .route("/api/version", get(async || json_response(&json!({"version": env!("CARGO_PKG_VERSION")}))))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route(page::MARKDOWN_PATH, markdown_route(&queues))
        .merge(page::routes())
        .fallback(async |request: Request| {
            let message = "there is no such route; OpenAI's start with /v1, and Ollama's with /api";
            ApiError::new(StatusCode::NOT_FOUND, message).response(Protocol::of(&request))
        })
        .method_not_allowed_fallback(async |request: Request| {
            let message = format!("this route does not take {}", request.method());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message).response(Protocol::of(&request))
        })
        .layer(from_fn_with_state(server.clone(), reject_while_loading))
        .layer(from_fn_with_state(server.access.clone(), access::check))
        .layer(from_fn_with_state(server.telemetry.clone(), request_log::observe))
        .with_state(server.clone())
}

/// A POST route whose JSON body `parse` turns into an inference request. It gets blocking queues of its own.
fn post_json(
    queues: &BlockingQueues,
    model_kind: ModelKind,
    parse: impl Fn(&JsonField, &ServedModel) -> Result<InferenceRequest> + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    post(async move |State(server): ServerState, Extension(log): Extension<Arc<RequestLog>>, request: Request| {
        let protocol = Protocol::of(&request);
        let response = dispatch::handle(server, &queues, log, request, model_kind, parse).await;
        response.unwrap_or_else(|error| error.response(protocol))
    })
}

fn markdown_route(queues: &BlockingQueues) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    post(async move |State(server): ServerState, request: Request| {
        markdown(&server, &queues, request).await.unwrap_or_else(|error| error.response(Protocol::OpenAi))
    })
}

async fn markdown(server: &Server, queues: &BlockingQueues, request: Request) -> Result<Response> {
    let received = server.body_limits.receive_json(request.into_body()).await?;
    let size = received.len();
    let parse = move || {
        let json = received.parse()?;
        page::markdown::to_nodes(JsonField::body(&json)?.get("text").required_text()?).ok_or_else(|| {
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "the text is too long to show as Markdown; send less")
        })
    };
    let nodes = queues.run(size, parse).await?;
    // The route has no model of its own, so responses that wait for slow clients count against the first one's memory.
    let mut budget = server.models().first().map(|served| served.response_budget()).unwrap_or_default();
    budget.grow_to(nodes.len())?;
    Ok(budget.send(nodes.as_str().into()))
}

async fn reject_while_loading(server: ServerState, request: Request, next: Next) -> Response {
    if server.is_open() || request.uri().path() == "/metrics" {
        return next.run(request).await;
    }
    let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the models are still loading; try again soon");
    error.with_code(LOADING).response(Protocol::of(&request))
}

async fn one_model(server: ServerState, name: Result<Path<String>, PathRejection>) -> Response {
    match find_model(server.models(), name.as_ref().map_or("", |name| name.as_str())) {
        Ok(served) => json_response(&openai::model(served)),
        Err(error) => error.response(Protocol::OpenAi),
    }
}

async fn health(server: ServerState) -> Response {
    // Every model is checked, even after a failure, so that each logs its cause.
    let checks = Vec::from_iter(server.models().iter().map(|served| served.check_health()));
    match checks.into_iter().find_map(Result::err) {
        None => json_response(&json!({"status": "ok"})),
        Some(error) => error.response(Protocol::OpenAi),
    }
}

async fn metrics(server: ServerState) -> Response {
    let text = server.telemetry.metrics.scrape(server.models());
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}
