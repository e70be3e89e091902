//! The table of routes, the middleware around it, and the handlers that need no engine.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Path, Request, State, rejection::PathRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{MethodFilter, MethodRouter, get, on, post},
};
use serde_json::json;

use super::{
    access,
    api_keys::ApiKey,
    blocking_queues::BlockingQueues,
    describe, dispatch, manage, page,
    request_log::{self, RequestLog},
    state::Server,
    transcription,
};
use crate::{
    error::{ApiError, LOADING, Result},
    inference::{Caller, ModelKind, OwnResponses, ServedModel},
    json::{JsonField, json_response},
    protocol::Protocol,
    protocols::{anthropic, llama_cpp, ollama, openai},
    registry::Registry,
};

type ServerState = State<Arc<Server>>;

type Route = (String, MethodRouter<Arc<Server>>);

const OPENAPI: &str = include_str!("openapi.json");

/// Every route but those of the chat page. `openapi.json` describes each of them.
fn api_routes(queues: &BlockingQueues) -> Vec<Route> {
    let mut routes = Vec::new();
    // The routes that the offline path shares.
    for route in &openai::ROUTES {
        routes.push((route.path.to_owned(), post_json(queues, route.model_kind, route.parse)));
        if route.model_kind == ModelKind::Text {
            let render =
                post_json(queues, route.model_kind, |body: &JsonField, served: &ServedModel, caller: &Caller| {
                    openai::render(route, body, served, caller)
                });
            routes.push((format!("{}/render", route.path), render));
        }
    }
    let get_response = on_stored_response(MethodFilter::GET, openai::stored_response);
    let delete_response = on_stored_response(MethodFilter::DELETE, openai::delete_response);
    let others = [
        ("/v1/responses/{id}", get_response.merge(delete_response)),
        ("/rerank", post_json(queues, ModelKind::Rerank, openai::rerank)),
        ("/v2/rerank", post_json(queues, ModelKind::Rerank, openai::rerank)),
        ("/v1/audio/transcriptions", transcription::route(queues, false)),
        ("/v1/audio/translations", transcription::route(queues, true)),
        ("/v1/models", describe::list(queues, openai::models)),
        ("/v1/models/{*name}", describe::one_model(queues)),
        ("/v1/messages", post_json(queues, ModelKind::Text, anthropic::messages)),
        ("/v1/messages/count_tokens", post_json(queues, ModelKind::Text, anthropic::count_tokens)),
        ("/api/chat", post_json(queues, ModelKind::Text, ollama::chat)),
        ("/api/generate", post_json(queues, ModelKind::Text, ollama::generate)),
        ("/api/embed", post_json(queues, ModelKind::Embeddings, ollama::embed)),
        ("/api/embeddings", post_json(queues, ModelKind::Embeddings, ollama::embed_one)),
        ("/api/show", describe::show(queues)),
        ("/api/pull", manage::pull_route(queues)),
        ("/api/delete", manage::delete_route(queues)),
        ("/api/tags", describe::list(queues, ollama::tags)),
        ("/api/ps", get(async |server: ServerState| json_response(&ollama::running(&server.models().running())))),
        ("/api/version", get(async || json_response(&ollama::version()))),
        ("/completion", post_json(queues, ModelKind::Text, llama_cpp::completion)),
        ("/completions", post_json(queues, ModelKind::Text, llama_cpp::completion)),
        ("/infill", post_json(queues, ModelKind::Text, llama_cpp::infill)),
        ("/tokenize", post_json(queues, ModelKind::Any, llama_cpp::tokenize)),
        ("/detokenize", post_json(queues, ModelKind::Any, llama_cpp::detokenize)),
        ("/apply-template", post_json(queues, ModelKind::Text, llama_cpp::apply_template)),
        ("/props", describe::props(queues)),
        ("/health", get(health)),
        ("/metrics", get(metrics)),
        ("/openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], OPENAPI))),
    ];
    routes.extend(others.map(|(path, handler)| (path.to_owned(), handler)));
    routes
}

pub fn router(server: &Arc<Server>) -> Router {
    let queues = BlockingQueues::new();
    api_routes(&queues)
        .into_iter()
        .fold(Router::new(), |router, (path, handler)| router.route(&path, handler))
        .route(page::MARKDOWN_PATH, markdown_route(&queues))
        .merge(page::routes())
        .fallback(async |request: Request| {
            let message =
                "there is no such route; OpenAI's start with /v1, Ollama's with /api, and /openapi.json lists them all";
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
fn post_json(queues: &BlockingQueues, model_kind: ModelKind, parse: impl dispatch::Parse) -> MethodRouter<Arc<Server>> {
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
    send_large(server, &nodes)
}

/// Sends JSON for a route that has no model of its own, within a limit on the memory that waits for slow clients.
fn send_large(server: &Server, json: &str) -> Result<Response> {
    let mut budget = server.response_budget();
    budget.grow_to(json.len())?;
    Ok(budget.send(json.into()))
}

fn on_stored_response(
    method: MethodFilter,
    action: fn(&OwnResponses, &str) -> Result<String>,
) -> MethodRouter<Arc<Server>> {
    on(
        method,
        async move |server: ServerState,
                    Extension(key): Extension<Option<ApiKey>>,
                    id: Result<Path<String>, PathRejection>| {
            let json = action(&server.own_responses(key.as_ref()), id.as_ref().map_or("", |id| id.as_str()));
            json.and_then(|json| send_large(&server, &json)).unwrap_or_else(|error| error.response(Protocol::Responses))
        },
    )
}

async fn reject_while_loading(server: ServerState, request: Request, next: Next) -> Response {
    if server.is_open() || request.uri().path() == "/metrics" {
        return next.run(request).await;
    }
    let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the models are still loading; try again soon");
    error.with_code(LOADING).response(Protocol::of(&request))
}

async fn health(server: ServerState) -> Response {
    let mut models = server.models().loaded();
    if !matches!(server.models(), Registry::Fixed(_)) {
        // A failed model that is loaded on request needs no restart, since its next request loads it again.
        models.retain(|served| served.model.stats().is_reloading);
    }
    // Every model is checked, even after a failure, so that each logs its cause.
    let checks = Vec::from_iter(models.iter().map(|served| served.check_health()));
    match checks.into_iter().find_map(Result::err) {
        None => json_response(&json!({"status": "ok"})),
        Some(error) => error.response(Protocol::OpenAi),
    }
}

async fn metrics(server: ServerState) -> Response {
    let text = server.telemetry.metrics.scrape(&server.models().loaded());
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn openapi_describes_exactly_the_routes() {
        let document: serde_json::Value = serde_json::from_str(OPENAPI).unwrap();
        let described = BTreeSet::from_iter(document["paths"].as_object().unwrap().keys().cloned());
        let served = api_routes(&BlockingQueues::new()).into_iter().map(|(path, _)| path.replace('*', ""));
        assert_eq!(described, served.collect());
    }
}
