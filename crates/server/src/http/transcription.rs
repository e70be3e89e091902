//! Runs a request to `/v1/audio/transcriptions` or `/v1/audio/translations` on a thread of its own, and sends its text.

use std::{sync::Arc, thread};

use axum::{
    Extension,
    body::Bytes,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::Response,
    routing::{MethodRouter, post},
};
use futures_util::stream;
use serde_json::json;
use tokenmill::{Audio, Canceller, ErrorKind, Segment, SpeechSettings, Transcript, Transcription};
use tokenmill_core::Field;
use tokenmill_models::gap_before;
use tokio::sync::mpsc;

use super::{
    blocking_queues::BlockingQueues,
    metrics::{Latency, TokenCounts},
    request_log::RequestLog,
    request_metrics::RequestMetrics,
    state::Server,
    streaming::{HEARTBEAT, streaming_response},
};
use crate::{
    error::{ApiError, Result},
    inference::{ModelKind, name_matches},
    json::JsonField,
    protocol::Protocol,
    protocols::openai::audio::{self, AudioForm, TranscriptionRequest},
    registry::Chosen,
};

/// The name that OpenAI's examples use. It means the first speech model.
const USUAL_MODEL: &str = "whisper-1";

/// What the transcribing thread reports.
enum Progress {
    /// The audio has been opened. If the client has left, this is dropped unread, which cancels the work.
    Opened(CancelGuard),
    /// The settings suit the model.
    Started,
    /// What a segment added to the text.
    Text(String),
    Done(Result<Transcript>),
}

/// The client's end of a transcription. Dropping it cancels the work.
struct Subscription {
    progress: mpsc::UnboundedReceiver<Progress>,
    cancel: Option<CancelGuard>,
}

/// Cancels a transcription when it is dropped.
struct CancelGuard(Canceller);

impl Drop for CancelGuard {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub fn route(queues: &BlockingQueues, translates: bool) -> MethodRouter<Arc<Server>> {
    let queues = queues.sibling();
    post(
        async move |State(server): State<Arc<Server>>, Extension(log): Extension<Arc<RequestLog>>, request: Request| {
            respond(server, &queues, log, request, translates)
                .await
                .unwrap_or_else(|error| error.response(Protocol::OpenAi))
        },
    )
}

async fn respond(
    server: Arc<Server>,
    queues: &BlockingQueues,
    log: Arc<RequestLog>,
    request: Request,
    translates: bool,
) -> Result<Response> {
    let kind = request.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let boundary = kind.and_then(|kind| multer::parse_boundary(kind).ok()).ok_or_else(|| {
        ApiError::new(StatusCode::BAD_REQUEST, "the body must be multipart/form-data, with the audio as `file`")
    })?;
    let received = server.body_limits.receive_upload(request.into_body()).await?;
    let reading = queues.run(received.len(), || {
        let (bytes, permits) = received.into_parts();
        let form = tokio::runtime::Handle::current().block_on(audio::read_form(bytes.into(), boundary))?;
        Ok((form, permits))
    });
    let (AudioForm { file, mut fields }, body_permits) = reading.await?;
    let choose = move || {
        let models = server.models();
        if fields["model"] == USUAL_MODEL && !models.list().iter().any(|it| name_matches(&it.name, USUAL_MODEL)) {
            fields["model"].take();
        }
        Ok((models.choose(&JsonField::body(&fields)?, ModelKind::Speech)?, fields))
    };
    let (chosen, fields) = queues.run(0, choose).await?;
    let served = match chosen {
        Chosen::Ready(lease) => lease,
        Chosen::Loading(model) => model.loaded().await?,
    };
    let form = JsonField::body(&fields)?;
    log.update(|fields| fields.model = Some(served.name.clone()));
    let file = file.ok_or_else(|| form.get("file").must_be("an audio file"))?;
    let TranscriptionRequest { settings, format, is_streaming } = TranscriptionRequest::parse(&form, translates)?;
    let has_words = settings.word_timestamps;

    let metrics = RequestMetrics::admit(served, log, 1)?;
    settings.validate().map_err(|error| api_error(&metrics, &error))?;
    // While it waits for a slot, a request holds nothing but its upload.
    let slot = metrics.served.acquire_engine_slot().await;

    // It has a thread of its own, since it may take minutes.
    let (sender, progress) = mpsc::unbounded_channel();
    let mut subscription = Subscription { progress, cancel: None };
    let work = move || {
        match open(&metrics, file, &settings, &sender) {
            Ok(transcription) => transcribe(&metrics, transcription, &sender),
            Err(error) => drop(sender.send(Progress::Done(Err(api_error(&metrics, &error))))),
        }
        drop(slot);
        drop(body_permits);
    };
    thread::Builder::new().name("tokenmill-audio".into()).spawn(work).map_err(|_| ApiError::out_of_threads())?;
    while let Some(progress) = subscription.progress.recv().await {
        match progress {
            Progress::Opened(guard) => subscription.cancel = Some(guard),
            Progress::Started if is_streaming => {
                return Ok(streaming_response(stream::unfold(subscription, next_event), "text/event-stream"));
            }
            Progress::Done(outcome) => {
                let transcript = outcome?;
                return Ok(audio::response(&transcript, format, has_words));
            }
            _ => {}
        }
    }
    Err(ApiError::panicked())
}

/// The error for the client. Unless the server is at fault, it names a field of the form.
fn api_error(metrics: &RequestMetrics, error: &tokenmill::Error) -> ApiError {
    let param = match error.field() {
        Some(Field::Track) => "track",
        Some(Field::Language) => "language",
        Some(Field::Prompt) => "prompt",
        Some(Field::WordTimestamps) => "timestamp_granularities",
        // The route asks for the translation, so it is the model that must change.
        Some(Field::Translate) => "model",
        _ => "file",
    };
    if matches!(error.kind(), ErrorKind::Io | ErrorKind::InvalidInput) && metrics.served.check_health().is_ok() {
        ApiError::with_param(error, param)
    } else {
        metrics.api_error(error)
    }
}

fn open(
    metrics: &RequestMetrics,
    file: Bytes,
    settings: &SpeechSettings,
    sender: &mpsc::UnboundedSender<Progress>,
) -> tokenmill::Result<Transcription> {
    let audio = Audio::from_bytes(file, "the upload")?;
    let _ = sender.send(Progress::Opened(CancelGuard(audio.canceller())));
    // A message that is sent just as the client leaves may stay in the channel.
    if sender.is_closed() {
        audio.canceller().cancel();
    }
    metrics.served.model.transcribe(audio, settings)
}

fn transcribe(metrics: &RequestMetrics, mut transcription: Transcription, sender: &mpsc::UnboundedSender<Progress>) {
    let _ = sender.send(Progress::Started);
    let mut has_text = false;
    let outcome = loop {
        match transcription.next() {
            _ if sender.is_closed() => break None,
            Some(Ok(Segment { text, .. })) => {
                let gap = if std::mem::replace(&mut has_text, true) { gap_before(&text) } else { "" };
                metrics.note_first_token();
                let _ = sender.send(Progress::Text(format!("{gap}{text}")));
            }
            Some(Err(error)) => break Some(Err(api_error(metrics, &error))),
            None => break Some(Ok(transcription.so_far().clone())),
        }
    };
    let finish_reason = match &outcome {
        None => "abort",
        Some(Ok(transcript)) if transcript.warnings.is_empty() => "stop",
        Some(Ok(_)) => "length",
        Some(Err(error)) => {
            metrics.log.update(|fields| fields.error = Some(error.summary()));
            "error"
        }
    };
    metrics.count_tokens(TokenCounts { output: transcription.so_far().output_ids.len(), ..TokenCounts::default() });
    metrics.record_finish(finish_reason, finish_reason.into());
    metrics.observe(Latency::EndToEnd, metrics.log.arrived);
    if let Some(outcome) = outcome {
        let _ = sender.send(Progress::Done(outcome));
    }
}

async fn next_event(mut subscription: Subscription) -> Option<(Bytes, Subscription)> {
    let event = match tokio::time::timeout(HEARTBEAT, subscription.progress.recv()).await {
        Err(_) | Ok(Some(Progress::Opened(_) | Progress::Started)) => return Some((":\n\n".into(), subscription)),
        Ok(None) => return None,
        Ok(Some(Progress::Text(delta))) => json!({"type": "transcript.text.delta", "delta": delta}),
        Ok(Some(Progress::Done(Ok(transcript)))) => {
            let mut event = json!({"type": "transcript.text.done", "text": transcript.text});
            if !transcript.warnings.is_empty() {
                event["warnings"] = json!(transcript.warnings);
            }
            event
        }
        Ok(Some(Progress::Done(Err(api_error)))) => api_error.json(Protocol::OpenAi),
    };
    Some((format!("data: {event}\n\n").into(), subscription))
}
