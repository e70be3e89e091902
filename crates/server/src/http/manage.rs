//! `/api/pull` and `/api/delete`, which change the Hugging Face cache and no other store.

use std::{
    cell::Cell,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use axum::{
    body::Bytes,
    extract::{Request, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{self, MethodRouter},
};
use futures_util::stream;
use serde_json::{Value, json};
use tokenmill::Error;
use tokenmill_hub::{LocalModel, Store, canonical_name, find_by_name, find_unambiguous};
use tokio::sync::{Semaphore, mpsc};

use super::{blocking_queues::BlockingQueues, state::Server, streaming::streaming_response};
use crate::{
    disclosure::without_paths,
    error::{ApiError, Result},
    flags::message_with_flags,
    inference::{ModelKind, requested_name},
    json::{JsonField, json_response},
    logger::LogLevel,
    protocol::Protocol,
    protocols::ollama,
    registry::{OnRequest, Registry},
};

/// The most downloads at once.
static DOWNLOADS: Semaphore = Semaphore::const_new(4);

/// The least time between two lines of progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The lines that may wait for a slow client. Further lines of progress are dropped.
const WAITING_LINES: usize = 64;

type ServerState = State<Arc<Server>>;

pub fn pull_route(queues: &BlockingQueues) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    routing::post(async move |State(server): ServerState, request: Request| {
        pull(server, &queues, request).await.unwrap_or_else(|error| error.response(Protocol::Ollama))
    })
}

pub fn delete_route(queues: &BlockingQueues) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    routing::delete(async move |State(server): ServerState, request: Request| {
        let deleted = with_body(&server, &queues, request, delete).await;
        deleted.map_or_else(|error| error.response(Protocol::Ollama), |()| StatusCode::OK.into_response())
    })
}

async fn with_body<T: Send + 'static>(
    server: &Arc<Server>,
    queues: &BlockingQueues,
    request: Request,
    work: fn(&Server, &JsonField) -> Result<T>,
) -> Result<T> {
    let body = server.body_limits.receive_json(request.into_body()).await?;
    let server = server.clone();
    queues.run(body.len(), move || work(&server, &JsonField::body(&body.parse()?)?)).await
}

fn required_name<'a>(body: &JsonField<'a>) -> Result<&'a str> {
    let (field, name) = requested_name(body, ModelKind::Any)?;
    name.ok_or_else(|| field.must_be("the name of a model"))
}

/// The server's models, if its clients may add and delete some.
fn managed(server: &Server) -> Result<&OnRequest> {
    let reason = match server.models() {
        Registry::OnRequest(models) if models.catalog.discovers() => {
            if server.access.may_manage_models() {
                return Ok(models);
            }
            "a server that others can reach downloads and deletes models only with a key; start it with --api-key"
        }
        _ => "this server has only the models that it was started with, and neither downloads nor deletes any",
    };
    Err(ApiError::new(StatusCode::FORBIDDEN, reason))
}

fn find_on_machine(models: &OnRequest, name: &str) -> Result<Option<LocalModel>> {
    let on_machine = models.catalog.on_machine();
    Ok(find_by_name(&on_machine, name).map_err(|cause| ApiError::with_param(&cause, "model"))?.cloned())
}

/// Tells the client the cause, but none of the server's paths.
fn failure(server: &Server, cause: &Error) -> ApiError {
    let whole = message_with_flags(cause);
    server.telemetry.logger.message(LogLevel::Error, &whole);
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, without_paths(&whole))
}

/// The hub name that a request to pull has to download, if any. Clients also pull a model only to make sure of it.
fn name_to_download(server: &Server, body: &JsonField) -> Result<Option<String>> {
    let Registry::OnRequest(models) = server.models() else {
        return server.models().details(body, ModelKind::Any).map(|_| None);
    };
    let name = required_name(body)?;
    if let Some(spec) = models.catalog.configured_as(name) {
        let hub_name = spec.model.to_str().filter(|_| !spec.model.exists()).and_then(canonical_name);
        let is_elsewhere = |name: &String| {
            find_on_machine(models, name).is_ok_and(|it| it.is_some_and(|it| it.store != Store::HuggingFace))
        };
        return match hub_name.filter(|name| managed(server).is_ok() && !is_elsewhere(name)) {
            Some(hub_name) => Ok(Some(hub_name)),
            None => models.catalog.find(name).map(|_| None),
        };
    }
    match (find_on_machine(models, name)?, managed(server)) {
        (Some(model), Ok(_)) if model.store == Store::HuggingFace => Ok(Some(model.name)),
        (Some(_), _) => Ok(None),
        (None, allowed) => {
            let name = canonical_name(name).ok_or_else(|| models.catalog.not_found(name))?;
            allowed.map(|_| Some(name))
        }
    }
}

async fn pull(server: Arc<Server>, queues: &BlockingQueues, request: Request) -> Result<Response> {
    let read = |server: &Server, body: &JsonField| Ok((name_to_download(server, body)?, body.get("stream").flag()?));
    let (name, is_streaming) = with_body(&server, queues, request, read).await?;
    let (sender, mut lines) = mpsc::channel(WAITING_LINES);
    let success = json!({"status": "success"});
    if let Some(name) = name {
        let permit = DOWNLOADS.try_acquire().map_err(|_| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many downloads are running; try again when one has ended")
        })?;
        let work = move || {
            let outcome = download(&server, &name, &sender);
            drop(permit);
            let _ = sender.blocking_send(outcome.map(|()| success));
        };
        thread::Builder::new().name("tokenmill-pull".into()).spawn(work).map_err(|_| ApiError::out_of_threads())?;
    } else {
        let _ = sender.try_send(Ok(success));
        drop(sender);
    }

    if is_streaming == Some(false) {
        let mut last = Value::Null;
        while let Some(line) = lines.recv().await {
            last = line?;
        }
        return Ok(json_response(&last));
    }
    let next_line = move |context: &mut std::task::Context| {
        let json = |line: Result<Value>| line.unwrap_or_else(|error| error.json(Protocol::Ollama));
        lines.poll_recv(context).map(|line| line.map(|line| Bytes::from(format!("{}\n", json(line)))))
    };
    Ok(streaming_response(stream::poll_fn(next_line), "application/x-ndjson"))
}

/// It stops once the client has gone, and the next pull resumes.
fn download(server: &Server, name: &str, lines: &mpsc::Sender<Result<Value>>) -> Result<()> {
    let models = managed(server)?;
    let logger = server.telemetry.logger;
    let _ = lines.try_send(Ok(json!({"status": "pulling manifest"})));
    let last_line = Cell::new(None::<Instant>);
    let on_progress = |file: &str, completed: u64, total: u64| {
        if completed == total || last_line.get().is_none_or(|last| last.elapsed() > PROGRESS_INTERVAL) {
            last_line.set(Some(Instant::now()));
            let status = format!("pulling {file}");
            let digest = format!("sha256:{}", ollama::digest(file));
            let _ =
                lines.try_send(Ok(json!({"status": status, "digest": digest, "total": total, "completed": completed})));
        }
    };
    let options = tokenmill_hub::Options {
        offline: models.catalog.is_offline(),
        on_progress: &on_progress,
        on_warning: &|warning| logger.message(LogLevel::Warn, warning),
        is_cancelled: &|| lines.is_closed(),
    };
    tokenmill_hub::pull(name, &options).map_err(|cause| failure(server, &cause))?;
    logger.message(LogLevel::Info, &format!("Pulled {name}"));
    Ok(())
}

fn delete(server: &Server, body: &JsonField) -> Result<()> {
    let models = managed(server)?;
    let name = required_name(body)?;
    let refused = |reason: &str| ApiError::new(StatusCode::FORBIDDEN, format!("the model is not deleted: {reason}"));
    if models.catalog.configured_as(name).is_some() {
        return Err(refused("it is in the server's config file; remove it from there"));
    }
    let on_machine = models.catalog.on_machine();
    let model = find_unambiguous(&on_machine, name).map_err(|cause| ApiError::with_param(&cause, "model"))?;
    let model = model.ok_or_else(|| models.catalog.not_found(name))?;
    if let Some(spec) = models.catalog.configured_on(model) {
        return Err(refused(&format!("it is `{}` in the server's config file; remove it from there", spec.name)));
    }
    if let Some(reason) = model.store.how_to_delete() {
        return Err(refused(reason));
    }
    if models.pool.is_in_use(&model.name) {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            "the model is answering requests; delete it when they have ended",
        ));
    }
    models.pool.retire(&model.name);
    tokenmill_hub::remove(&model.name).map_err(|cause| failure(server, &cause))?;
    server.telemetry.logger.message(LogLevel::Info, &format!("Deleted {}", model.name));
    Ok(())
}
