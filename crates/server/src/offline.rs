//! Answers OpenAI's requests without HTTP, for batch jobs. Apart from its time stamp, a response depends only on its
//! request.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll, ready},
};

use axum::http::StatusCode;
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde_json::Value;
use tokenmill::{Reply, Stream};

use crate::{
    cutoff::{Cutoff, CutoffCause, RequiredOutput},
    error::{ApiError, Result},
    ids::renumber,
    inference::{
        Caller, EncodeRequest, InferenceRequest, JsonRoute, ProtocolWriter, Reservation, ResponseBudget, ServedModel,
        choose_model, submit,
    },
    json::JsonField,
    logger::{LogLevel, Logger},
    protocols::{check_unread_fields, openai},
    warning_header::warning_line,
};

/// A request that has been submitted. Dropping it cancels the request.
pub struct PendingResponse<'a> {
    /// The model that took it.
    pub served: &'a Arc<ServedModel>,
    /// The number of its replies, or of its texts to embed or to rerank.
    pub sequences: usize,
    /// Resolves to the response's JSON text.
    pub response: LocalBoxFuture<'static, Result<String>>,
}

/// The route that a batch line's `url` names.
pub fn route(url: &JsonField) -> Result<&'static JsonRoute> {
    let found = openai::ROUTES.iter().find(|route| *url.value == route.path);
    found.ok_or_else(|| {
        url.must_be(&format!("one of: {}", openai::ROUTES.each_ref().map(|route| route.path).join(", ")))
    })
}

/// Submits a request. What the server would draw at random is derived from `key`: every id, and the seed if the
/// request has none.
pub fn begin<'a>(
    models: &'a [Arc<ServedModel>],
    route: &JsonRoute,
    body: &Value,
    key: u128,
) -> Result<PendingResponse<'a>> {
    // As in the server, a panic fails one request. Otherwise every run of the job would end at the same line.
    let accepted = catch_unwind(AssertUnwindSafe(|| accept(models, route, body, key)));
    let pending = accepted.unwrap_or_else(|_| Err(ApiError::panicked())).map_err(with_full_cause)?;
    let response = pending.response.map(|response| response.map_err(with_full_cause)).boxed_local();
    Ok(PendingResponse { response, ..pending })
}

/// Whoever reads the output of a job also runs it, so no cause is hidden.
fn with_full_cause(mut error: ApiError) -> ApiError {
    if let Some(cause) = error.hidden_cause.take() {
        error.message = cause.into();
    }
    error
}

fn accept<'a>(
    models: &'a [Arc<ServedModel>],
    route: &JsonRoute,
    body: &Value,
    key: u128,
) -> Result<PendingResponse<'a>> {
    let body = JsonField::body(body)?;
    body.unsupported(&["stream"], "a batch has whole answers, so leave it out")?;
    let served = choose_model(models, &body, route.model_kind)?;
    let request = (route.parse)(&body, served, &Caller::default())?;
    check_unread_fields(&body)?;
    warn_once(&body.log.warnings(), served.logger);
    let (sequences, response) = match request {
        InferenceRequest::Generate(mut request) => {
            request.settings.seed.get_or_insert(key as u64);
            // Only `/v1/completions` has several prompts, and it has no tools.
            let required = request.prompts.first().map(|prompt| RequiredOutput::by(prompt, &request.settings));
            let streams = submit::generate(&mut request, served, &mut Reservation::default())?;
            (streams.len(), generate(streams, request.writer, required, key, served.logger).boxed_local())
        }
        InferenceRequest::Encode(request) => (request.inputs.len(), encode(request).boxed_local()),
        InferenceRequest::Ready(response) => (0, async { Ok(response.into_string()) }.boxed_local()),
    };
    Ok(PendingResponse { served, sequences, response })
}

/// Logs a line of warnings unless it has been logged before, since most lines of a job would get the same.
fn warn_once(warnings: &[String], logger: &dyn Logger) {
    const MAX_LINES: usize = 8;
    static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(line) = warning_line(warnings).filter(|line| logged.len() < MAX_LINES && !logged.contains(line)) {
        logger.message(LogLevel::Warn, &line);
        logged.push(line);
    }
}

async fn encode(EncodeRequest { inputs, write, .. }: EncodeRequest) -> Result<String> {
    let tokens = inputs.iter().map(|input| input.ids().len()).sum();
    let mut results = Vec::new();
    for batch in inputs.chunks(submit::TEXTS_PER_BATCH) {
        results.extend(submit::encode(batch).await.map_err(|error| ApiError::during_inference(&error))?);
    }
    Ok(write(results, tokens).into_string())
}

async fn generate(
    streams: Vec<Stream>,
    mut writer: Box<dyn ProtocolWriter>,
    required: Option<RequiredOutput>,
    key: u128,
    logger: &'static dyn Logger,
) -> Result<String> {
    let mut replies = finish(streams, &mut *writer).await?;
    for reply in &replies {
        warn_once(&reply.warnings, logger);
    }
    if let Some(cutoff) = replies.iter().find_map(|reply| required?.cutoff(reply)) {
        return Err(incomplete(cutoff));
    }
    for (call, number) in replies.iter_mut().flat_map(|reply| &mut reply.tool_calls).zip(0..) {
        // Some templates take only ids of nine letters and digits.
        call.id = format!("{:09x}", key.wrapping_add(number) % (1 << 36));
    }
    // Prefix cache hits depend on the other requests, so they are not reported.
    for reply in &mut replies {
        reply.timings.cached_tokens = 0;
    }
    let mut response = writer.full_response(&replies.iter().collect::<Vec<_>>());
    renumber(&mut response["id"], key);
    for (item, number) in response.get_mut("output").and_then(Value::as_array_mut).into_iter().flatten().zip(1..) {
        renumber(&mut item["id"], key.wrapping_add(number));
    }
    Ok(writer.serialize(&response).into_string())
}

/// Over HTTP, the client reads `finish_reason`. In a batch, any record without an error is taken for a good answer, so
/// structured output that was cut off must be an error.
fn incomplete(Cutoff { part, cause }: Cutoff) -> ApiError {
    let (cause, remedy) = match cause {
        CutoffCause::MaxTokens => ("its limit on tokens", "raise that in the body"),
        CutoffCause::Context => ("the context", "raise --context, or shorten the prompt"),
        CutoffCause::StopString(_) => ("a stop string", "take that out of `stop`"),
    };
    let message = format!("the reply's {part} was cut short by {cause}; {remedy}");
    ApiError::new(StatusCode::BAD_REQUEST, message).with_code("incomplete_reply")
}

/// Reads all the streams side by side, since one that is left unread would pause.
async fn finish(mut streams: Vec<Stream>, writer: &mut dyn ProtocolWriter) -> Result<Vec<Reply>> {
    let mut budget = ResponseBudget::default();
    let mut read = |choice: usize, stream: &mut Stream, context: &mut Context| {
        while let Some(token) = ready!(stream.poll_next(context)) {
            let token = token.map_err(|error| ApiError::during_inference(&error))?;
            budget.keep(writer, choice, &token, stream.so_far())?;
        }
        Poll::Ready(Result::<()>::Ok(()))
    };
    poll_fn(|context| {
        let mut has_more = false;
        for (choice, stream) in streams.iter_mut().enumerate() {
            has_more |= read(choice, stream, context)?.is_pending();
        }
        if has_more { Poll::Pending } else { Poll::Ready(Result::<()>::Ok(())) }
    })
    .await?;
    streams.into_iter().map(|stream| stream.finish().map_err(|error| ApiError::during_inference(&error))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct NoLog;

    impl Logger for NoLog {
        fn is_enabled(&self, _: LogLevel) -> bool {
            false
        }

        fn message(&self, _: LogLevel, _: &str) {}

        fn event(&self, _: LogLevel, _: String, _: &str, _: Vec<(&str, Value)>) {}
    }

    #[test]
    fn a_panic_fails_only_its_request() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny/llama");
        let model = tokenmill::Model::load(path).unwrap();
        let models = [Arc::new(ServedModel::new("llama".into(), path, model, 0, &NoLog))];
        let route = JsonRoute {
            path: "/",
            model_kind: crate::inference::ModelKind::Text,
            parse: |_, _, _| panic!("on purpose"),
        };
        let error = begin(&models, &route, &serde_json::json!({}), 0).err().unwrap();
        assert_eq!(error.status.as_u16(), 500);
    }
}
