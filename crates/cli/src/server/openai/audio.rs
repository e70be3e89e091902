//! `/v1/audio/transcriptions` and `/v1/audio/translations`, which take a form and not JSON.

use std::{convert::Infallible, sync::Arc, thread};

use axum::{
    Extension,
    body::Bytes,
    extract::{Request, State},
    http::{
        HeaderValue, StatusCode,
        header::{ACCESS_CONTROL_EXPOSE_HEADERS, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
    routing::{MethodRouter, post},
};
use futures_util::stream;
use serde_json::{Value, json};
use tokenmill::{Audio, ErrorKind, Segment, SpeechSettings, Transcript, internal};
use tokio::sync::mpsc;

use crate::{
    server::{
        Field, Need, Protocol, Record, Refusal, Result, Server, Shared, body, json_response,
        metrics::Time,
        models, off_thread,
        run::{HEARTBEAT, streaming},
    },
    subtitles::Format,
};

/// The name that OpenAI's examples use. It means the first speech model.
const USUAL_MODEL: &str = "whisper-1";

/// The header that carries the warnings, since text and subtitles have no field for them.
const WARNING_HEADER: &str = "x-tokenmill-warning";

/// The most warnings in it. Proxies limit the size of headers.
const MAX_HEADER_WARNINGS: usize = 8;

/// The text fields of a form.
const MAX_FIELDS: usize = 64;
const MAX_FIELD_BYTES: usize = 1 << 20;

enum Progress {
    /// What a segment added to the text.
    Text(String),
    Done(Result<Transcript>),
}

pub fn route(translates: bool) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): Shared, Extension(record): Extension<Arc<Record>>, request: Request| {
        respond(server, record, request, translates).await.unwrap_or_else(|refusal| refusal.response(Protocol::OpenAi))
    })
}

/// Returns the file, and the other fields as JSON would have them.
async fn read_form(bytes: Vec<u8>, boundary: String) -> Result<(Option<Bytes>, Value)> {
    let malformed = |_| Refusal::new(StatusCode::BAD_REQUEST, "the body is not a whole multipart form; send it again");
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(bytes)]), boundary);
    let (mut file, mut fields, mut count) = (None, json!({}), 0);
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        let name = String::from_iter(field.name().unwrap_or_default().chars().take(64));
        let bytes = field.bytes().await.map_err(malformed)?;
        count += 1;
        if count > MAX_FIELDS || (name != "file" && bytes.len() > MAX_FIELD_BYTES) {
            return Err(Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "the form has over 64 fields, or text of over 1 MiB; send less",
            ));
        }
        let refuse = |problem: &str| Refusal::of_field(&name, format!("`{name}` {problem}"));
        if name == "file" {
            file.replace(bytes).map_or(Ok(()), |_| Err(refuse("is given twice; send one file in a request")))?;
            continue;
        }
        let text = str::from_utf8(&bytes).map_err(|_| refuse("must be text in UTF-8"))?;
        // Lists and objects come as `name[]` and `name[key]`.
        match name.split_once('[').map_or(&*name, |(name, _)| name) {
            _ if text.is_empty() => {}
            "temperature" => {
                fields["temperature"] =
                    text.trim().parse::<f64>().ok().filter(|it| it.is_finite()).map_or_else(|| text.into(), Into::into)
            }
            name @ ("stream" | "track") => {
                fields[name] = serde_json::from_str(&text.to_lowercase()).unwrap_or_else(|_| text.into())
            }
            name @ "timestamp_granularities" if fields[name].is_null() || text != "segment" => {
                fields[name] = text.into()
            }
            "timestamp_granularities" => {}
            name => fields[name] = text.into(),
        }
    }
    Ok((file, fields))
}

async fn respond(server: Arc<Server>, record: Arc<Record>, request: Request, translates: bool) -> Result<Response> {
    let kind = request.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let boundary = kind.and_then(|kind| multer::parse_boundary(kind).ok()).ok_or_else(|| {
        Refusal::new(StatusCode::BAD_REQUEST, "the body must be multipart/form-data, with the audio as `file`")
    })?;
    let (bytes, room) = body::receive_upload(request.into_body(), &server).await?.into_parts();
    let (file, mut fields) =
        off_thread(|| tokio::runtime::Handle::current().block_on(read_form(bytes, boundary))).await?;
    if fields["model"] == USUAL_MODEL && models::named(&server.models, USUAL_MODEL).is_err() {
        fields["model"].take();
    }
    let form = Field::body(&fields)?;
    let served = models::choose(&server.models, &form, Need::Speech)?.clone();
    record.note(|facts| facts.model = Some(served.name.clone()));

    let file = file.ok_or_else(|| form.get("file").wrong("an audio file"))?;
    form.unsupported(
        &["include", "known_speaker_names", "known_speaker_references", "keywords", "languages"],
        "leave it out",
    )?;
    form.get("chunking_strategy").only("auto".into())?;
    form.get("timestamp_granularities").only("segment".into())?;
    let format = form.get("response_format").word(&["json", "text", "srt", "verbose_json", "vtt"])?.unwrap_or("json");
    let streams = form.get("stream").is_on()?;
    if streams && !matches!(format, "json" | "text") {
        return Err(form.get("stream").refuse("gives only text; leave it out, or leave `response_format` out"));
    }
    let mut settings = SpeechSettings::default();
    settings.language = form.get("language").text()?.map(str::to_owned);
    settings.prompt = form.get("prompt").text()?.map(str::to_owned);
    settings.temperature = form.get("temperature").number(0.0..=1.0)?.unwrap_or(0.0);
    settings.translate = translates;
    settings.track = form.get("track").count(0..=i64::MAX)?;

    let (place, model) = (served.admit(1)?, served.model.clone());
    let blame = |error: tokenmill::Error| {
        let named = [("sound track", "track"), ("language", "language"), ("prompt", "prompt"), ("translate", "model")];
        let named =
            named.into_iter().find(|(word, _)| error.kind() != ErrorKind::Io && error.to_string().contains(word));
        if matches!(error.kind(), ErrorKind::Io | ErrorKind::InvalidInput) {
            Refusal::of_request(&error, named.map_or("file", |(_, field)| field))
        } else {
            Refusal::of_work(&error)
        }
    };
    let mut transcription = off_thread(move || {
        model.transcribe(Audio::from_bytes(file, "the upload").map_err(blame)?, &settings).map_err(blame)
    })
    .await?;

    // It has a thread of its own, since it may take minutes. A client that leaves is noticed at the next segment.
    let (sender, mut progress) = mpsc::unbounded_channel();
    let work = move || {
        let (_held, mut has_text) = ((place, room), false);
        let ending = loop {
            match transcription.next() {
                _ if sender.is_closed() => break "abort",
                Some(Ok(Segment { text, .. })) => {
                    let gap = if std::mem::replace(&mut has_text, true) { internal::gap_before(&text) } else { "" };
                    record
                        .note(|facts| facts.first_token = facts.first_token.or_else(|| Some(record.arrived.elapsed())));
                    let _ = sender.send(Progress::Text(format!("{gap}{text}")));
                }
                last => {
                    let outcome = last.transpose().map(|_| transcription.so_far().clone()).map_err(blame);
                    let ending = outcome
                        .as_ref()
                        .map_or("error", |whole| if whole.warnings.is_empty() { "stop" } else { "length" });
                    let _ = sender.send(Progress::Done(outcome));
                    break ending;
                }
            }
        };
        let tokens = [0, 0, transcription.so_far().output_ids.len()];
        record.server.metrics.count_tokens(&served, tokens);
        record.server.metrics.count_ending(&served, ending);
        record.server.metrics.time(&served, Time::Whole, record.arrived.elapsed());
        record.note(|facts| (facts.tokens, facts.ending) = (Some(tokens), Some(ending.into())));
    };
    let busy = |_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server cannot start a thread; try again soon");
    thread::Builder::new().name("tokenmill-audio".into()).spawn(work).map_err(busy)?;
    if streams {
        return Ok(streaming(stream::unfold(progress, next_event), "text/event-stream"));
    }
    while let Some(progress) = progress.recv().await {
        if let Progress::Done(outcome) = progress {
            let transcript = outcome?;
            return Ok(with_warnings(whole(&transcript, format), &transcript.warnings));
        }
    }
    Err(Refusal::fault())
}

async fn next_event(
    mut progress: mpsc::UnboundedReceiver<Progress>,
) -> Option<(String, mpsc::UnboundedReceiver<Progress>)> {
    let Ok(next) = tokio::time::timeout(HEARTBEAT, progress.recv()).await else {
        return Some((":\n\n".into(), progress));
    };
    let event = match next? {
        Progress::Text(delta) => json!({"type": "transcript.text.delta", "delta": delta}),
        Progress::Done(Ok(transcript)) => {
            let mut event = json!({"type": "transcript.text.done", "text": transcript.text});
            if !transcript.warnings.is_empty() {
                event["warnings"] = json!(transcript.warnings);
            }
            event
        }
        Progress::Done(Err(refusal)) => refusal.json(Protocol::OpenAi),
    };
    Some((format!("data: {event}\n\n"), progress))
}

fn with_warnings(mut response: Response, warnings: &[String]) -> Response {
    let mut text = warnings[..warnings.len().min(MAX_HEADER_WARNINGS)].join("; ");
    if warnings.len() > MAX_HEADER_WARNINGS {
        text += &format!("; and {} more", warnings.len() - MAX_HEADER_WARNINGS);
    }
    if let Some(value) = HeaderValue::from_str(&text).ok().filter(|value| !value.is_empty()) {
        response.headers_mut().insert(WARNING_HEADER, value);
        response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(WARNING_HEADER));
    }
    response
}

fn whole(transcript: &Transcript, format: &str) -> Response {
    let Transcript { text, segments, seconds, warnings, .. } = transcript;
    let translates = transcript.is_translation;
    let cues =
        |format: Format| String::from_iter((1..).zip(segments).map(|(number, segment)| format.entry(number, segment)));
    let mut answer = match format {
        "text" => return format!("{text}\n").into_response(),
        "srt" => return cues(Format::Srt).into_response(),
        "vtt" => {
            let notes = String::from_iter(warnings.iter().map(|warning| format!("NOTE {warning}\n\n")));
            return (
                [(CONTENT_TYPE, "text/vtt; charset=utf-8")],
                Format::Vtt.opening().to_owned() + &cues(Format::Vtt) + &notes,
            )
                .into_response();
        }
        "json" => json!({"text": text}),
        _ => {
            let segment = |(id, segment): (usize, &Segment)| {
                json!({
                    "id": id,
                    "seek": (segment.start * 100.0) as u64,
                    "start": segment.start,
                    "end": segment.end,
                    "text": format!("{}{}", internal::gap_before(&segment.text), segment.text),
                    "tokens": segment.ids,
                    "temperature": segment.temperature,
                    "avg_logprob": segment.log_probability,
                    "compression_ratio": segment.compression_ratio,
                    "no_speech_prob": segment.no_speech_probability,
                })
            };
            let language =
                if translates { Some("English") } else { transcript.language.and_then(internal::language_name) };
            json!({
                "task": if translates { "translate" } else { "transcribe" },
                "language": language.unwrap_or("unknown").to_lowercase(),
                "duration": seconds,
                "text": text,
                "segments": Vec::from_iter(segments.iter().enumerate().map(segment)),
            })
        }
    };
    answer["usage"] = json!({"type": "duration", "seconds": seconds.ceil() as u64});
    if !warnings.is_empty() {
        answer["warnings"] = json!(warnings);
    }
    json_response(&answer)
}
