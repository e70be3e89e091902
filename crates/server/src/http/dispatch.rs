//! Takes a JSON request from its body to its response: choose the model, parse, admit, submit, respond.
//!
//! When the client disconnects, the handler's future is dropped, which cancels the request.

use std::sync::Arc;

use axum::{extract::Request, response::Response};
use serde_json::Value;
use tokenmill_text::cancellable;

use super::{
    api_keys::ApiKey,
    blocking_queues::{BlockingQueues, CancelOnDrop},
    body::ReceivedBody,
    embeddings,
    generation::Generation,
    request_log::RequestLog,
    request_metrics::RequestMetrics,
    state::Server,
    streaming::{EventStream, frame_events},
};
use crate::{
    error::Result,
    inference::{
        Caller, EncodeRequest, InferenceRequest, ModelKind, ProtocolWriter, ResponseBudget, ServedModel,
        requested_name, submit,
    },
    json::{JsonField, JsonText},
    protocol::Protocol,
    protocols::{check_unread_fields, ollama},
    registry::{Chosen, KeepAlive, Lease, LoadingModel, Registry},
    warning_header::{warning_line, with_warnings},
};

/// Turns the body of a request to one route into an inference request.
pub trait Parse:
    Fn(&JsonField, &ServedModel, &Caller) -> Result<InferenceRequest> + Copy + Send + Sync + 'static
{
}

impl<F: Fn(&JsonField, &ServedModel, &Caller) -> Result<InferenceRequest> + Copy + Send + Sync + 'static> Parse for F {}

/// A request whose body has arrived.
struct Received {
    server: Arc<Server>,
    log: Arc<RequestLog>,
    protocol: Protocol,
    key: Option<ApiKey>,
    body: ReceivedBody,
    model_kind: ModelKind,
    /// Its model, if it has had to wait for that to load.
    lease: Option<Lease>,
}

enum Prepared {
    /// With the warnings about it.
    Admitted(Admitted, Vec<String>),
    /// It is prepared again once its model has loaded. Meanwhile it holds neither a thread nor its parsed JSON.
    Waiting(Received, LoadingModel),
}

pub async fn handle(
    server: Arc<Server>,
    queues: &BlockingQueues,
    log: Arc<RequestLog>,
    request: Request,
    model_kind: ModelKind,
    parse: impl Parse,
) -> Result<Response> {
    let protocol = Protocol::of(&request);
    let key = request.extensions().get::<Option<ApiKey>>().cloned().flatten();
    let body = server.body_limits.receive_json(request.into_body()).await?;
    let size = body.len();
    let mut received = Received { server: server.clone(), log, protocol, key, body, model_kind, lease: None };
    let cancel = CancelOnDrop::default();
    loop {
        let is_cancelled = cancel.0.clone();
        match queues.run(size, move || cancellable(is_cancelled, || received.prepare(parse))).await? {
            Prepared::Admitted(admitted, warnings) => {
                return Ok(with_warnings(admitted.respond(&server, protocol).await?, &warnings));
            }
            Prepared::Waiting(waiting, model) => received = Received { lease: Some(model.loaded().await?), ..waiting },
        }
    }
}

impl Received {
    fn prepare(mut self, parse: impl Parse) -> Result<Prepared> {
        let json = self.body.parse()?;
        let body = JsonField::body(&json)?;
        if let Some(answer) = self.unload_if_asked(&body)? {
            let kind = ResponseKind::Ready(format!("{answer}\n").as_str().into());
            return Ok(Prepared::Admitted(Admitted { budget: ResponseBudget::default(), kind }, Vec::new()));
        }
        let served = match self.lease.take() {
            Some(lease) => {
                // They were honoured when the model was chosen.
                body.get("keep_alive");
                requested_name(&body, self.model_kind)?;
                lease
            }
            None => match self.server.models().choose(&body, self.model_kind)? {
                Chosen::Ready(lease) => lease,
                Chosen::Loading(model) => return Ok(Prepared::Waiting(self, model)),
            },
        };
        let Self { server, log, protocol, key, body: bytes, .. } = self;
        drop(bytes);
        log.update(|fields| fields.model = Some(served.name.clone()));
        let mut request = parse(&body, &served, &server.caller(key.as_ref()))?;
        // A route that runs no model, such as one that counts tokens, gets many fields that only matter to a reply.
        if !matches!(request, InferenceRequest::Ready(_)) {
            check_unread_fields(&body)?;
        }
        let mut warnings = body.log.warnings();
        drop(json);
        if let InferenceRequest::Generate(request) = &mut request {
            request.settings.cache_salt = cache_salt(key, request.settings.cache_salt.take());
        }
        let admitted = admit(request, served, log.clone(), protocol)?;
        warnings.extend_from_slice(admitted.first_warnings());
        log.update(|fields| fields.warning = warning_line(&warnings));
        Ok(Prepared::Admitted(admitted, warnings))
    }

    /// Ollama's clients unload a model of any kind with an empty prompt and a `keep_alive` of 0.
    fn unload_if_asked(&self, body: &JsonField) -> Result<Option<Value>> {
        let Registry::OnRequest(models) = self.server.models() else { return Ok(None) };
        let is_generation = self.protocol == Protocol::Ollama && self.model_kind == ModelKind::Text;
        if !(is_generation && ollama::is_empty(body) && KeepAlive::read(body)? == Some(KeepAlive::ZERO)) {
            return Ok(None);
        }
        Ok(Some(ollama::unloaded(&models.stop(body)?)))
    }
}

/// Joins a request's API key and its own salt, so that no salt can reach the prefix cache of another key. The disk cache
/// stores the hash of the result.
fn cache_salt(key: Option<ApiKey>, salt: Option<String>) -> Option<String> {
    if key.is_none() && salt.is_none() {
        return None;
    }
    Some(format!("key={};salt={}", key.map(|key| key.hex_digest()).unwrap_or_default(), salt.unwrap_or_default()))
}

/// A request that has its share of the model's queue and of the memory for responses.
struct Admitted {
    budget: ResponseBudget,
    kind: ResponseKind,
}

enum ResponseKind {
    Streamed { generation: Generation, writer: Box<dyn ProtocolWriter>, first_events: JsonText },
    Buffered { generation: Generation, writer: Box<dyn ProtocolWriter> },
    Encoded { metrics: RequestMetrics, request: EncodeRequest },
    Ready(JsonText),
}

/// Admits a request, and starts any generation. That tokenizes prompts and compiles grammars, so it must not run on the
/// network thread.
fn admit(request: InferenceRequest, served: Lease, log: Arc<RequestLog>, protocol: Protocol) -> Result<Admitted> {
    let mut budget = served.response_budget();
    let kind = match request {
        InferenceRequest::Generate(mut request) => {
            let metrics = RequestMetrics::admit(served, log, request.prompts.len() * request.choices)?;
            budget.grow_for(&*request.writer)?;
            let mut memory = metrics.served.request_reservation();
            let streams = submit::generate(&mut request, &metrics.served, &mut memory)?;
            let generation = Generation::new(metrics, streams, memory);
            let mut writer = request.writer;
            if request.is_streaming {
                let first_events = frame_events(writer.begin(&generation.replies()), &*writer, protocol);
                ResponseKind::Streamed { generation, writer, first_events }
            } else {
                ResponseKind::Buffered { generation, writer }
            }
        }
        InferenceRequest::Encode(request) => {
            let metrics = RequestMetrics::admit(served, log, 1)?;
            budget.grow_to(request.response_bytes)?;
            ResponseKind::Encoded { metrics, request }
        }
        InferenceRequest::Ready(text) => {
            budget.grow_to(text.len())?;
            ResponseKind::Ready(text)
        }
    };
    Ok(Admitted { budget, kind })
}

impl Admitted {
    fn first_warnings(&self) -> &[String] {
        match &self.kind {
            ResponseKind::Streamed { generation, .. } | ResponseKind::Buffered { generation, .. } => {
                &generation.first_warnings
            }
            ResponseKind::Encoded { .. } | ResponseKind::Ready(_) => &[],
        }
    }

    async fn respond(self, server: &Server, protocol: Protocol) -> Result<Response> {
        let Self { mut budget, kind } = self;
        let text = match kind {
            ResponseKind::Streamed { generation, writer, first_events } => {
                return Ok(EventStream { generation, writer, budget, protocol }.into_response(first_events));
            }
            ResponseKind::Buffered { mut generation, mut writer } => {
                while let Some((choice, token)) = generation.next().await? {
                    if let Some(token) = token {
                        let kept = budget.keep(&mut *writer, choice, &token, generation.reply(choice));
                        kept.inspect_err(|error| generation.fail(error))?;
                    }
                }
                let serialize = move || {
                    let response = writer.full_response(&generation.replies());
                    Ok(writer.serialize(&response))
                };
                server.serializing.run(budget.bytes(), serialize).await?
            }
            ResponseKind::Encoded { metrics, request: EncodeRequest { inputs, write, .. } } => {
                let (results, tokens) = embeddings::encode_in_batches(&metrics, inputs).await?;
                server.serializing.run(budget.bytes(), move || Ok(write(results, tokens))).await?
            }
            ResponseKind::Ready(text) => text,
        };
        Ok(budget.send(text))
    }
}
