//! The routes that list and describe models. None loads one, but each may read the disk.

use std::sync::Arc;

use axum::{
    extract::{Path, Request, State, rejection::PathRejection},
    response::Response,
    routing::{MethodRouter, get, post},
};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{blocking_queues::BlockingQueues, state::Server};
use crate::{
    error::Result,
    inference::ModelKind,
    json::{JsonField, json_response},
    protocol::Protocol,
    protocols::{llama_cpp, ollama, openai},
    registry::{ListedModel, ModelDetails, Registry},
};

type ServerState = State<Arc<Server>>;

async fn answer(
    server: Arc<Server>,
    queues: &BlockingQueues,
    protocol: Protocol,
    describe: impl FnOnce(&Registry) -> Result<Value> + Send + 'static,
) -> Response {
    let described = queues.run(0, move || describe(server.models())).await;
    described.map_or_else(|error| error.response(protocol), |json| json_response(&json))
}

fn details(models: &Registry, name: Option<&str>, kind: ModelKind) -> Result<ModelDetails> {
    models.details(&JsonField::body(&json!({"model": name}))?, kind)
}

/// `/v1/models` and `/api/tags`.
pub fn list(queues: &BlockingQueues, write: fn(&[ListedModel]) -> Value) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    get(async move |State(server): ServerState, request: Request| {
        let protocol = Protocol::of(&request);
        answer(server, &queues, protocol, move |models| Ok(write(&models.list()))).await
    })
}

/// `/v1/models/NAME`.
pub fn one_model(queues: &BlockingQueues) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    get(async move |State(server): ServerState, name: Result<Path<String>, PathRejection>| {
        // An empty name would mean the default model.
        let name = name.map_or("?".into(), |Path(name)| name);
        let describe =
            move |models: &Registry| Ok(openai::model(&details(models, Some(&name), ModelKind::Any)?.listed));
        answer(server, &queues, Protocol::OpenAi, describe).await
    })
}

/// `/props`, for the model that `?model=` names, or else the first that writes text.
pub fn props(queues: &BlockingQueues) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    get(async move |State(server): ServerState, request: Request| {
        let name = request.uri().query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("model="));
        let name = name.map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
        let describe = move |models: &Registry| {
            let of_kind = |kind| details(models, name.as_deref(), kind);
            Ok(llama_cpp::props(&of_kind(ModelKind::Text).or_else(|_| of_kind(ModelKind::Any))?))
        };
        answer(server, &queues, Protocol::LlamaCpp, describe).await
    })
}

/// `/api/show`.
pub fn show(queues: &BlockingQueues) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    post(async move |State(server): ServerState, request: Request| {
        let shown = async {
            let body = server.body_limits.receive_json(request.into_body()).await?;
            let size = body.len();
            let describe = move || server.models().details(&JsonField::body(&body.parse()?)?, ModelKind::Any);
            queues.run(size, describe).await
        };
        shown.await.map_or_else(|error| error.response(Protocol::Ollama), |model| json_response(&ollama::show(&model)))
    })
}
