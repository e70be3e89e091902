//! `/v1/audio/transcriptions` and `/v1/audio/translations`, which take a form and not JSON.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::AtomicBool},
    thread,
};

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
use memchr::memmem;
use serde_json::{Value, json};
use tokenmill::{Audio, ErrorKind, Segment, SpeechSettings, Transcript, Transcription, internal};
use tokio::sync::mpsc;

use crate::{
    server::{
        Field, Need, Protocol, Record, Refusal, Result, Server, Shared,
        account::{Account, CancelOnDrop},
        body, json_response,
        lanes::Lanes,
        metrics::Time,
        models,
        run::{HEARTBEAT, streaming},
    },
    subtitles::{Format, vtt_note},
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
    /// The audio has been opened, and the settings suit the model.
    Started,
    /// What a segment added to the text.
    Text(String),
    Done(Result<Transcript>),
}

pub fn route(lanes: &Lanes, translates: bool) -> MethodRouter<Arc<Server>> {
    let lanes = lanes.sibling();
    post(async move |State(server): Shared, Extension(record): Extension<Arc<Record>>, request: Request| {
        respond(server, &lanes, record, request, translates)
            .await
            .unwrap_or_else(|refusal| refusal.response(Protocol::OpenAi))
    })
}

/// Returns the file, and the other fields as JSON would have them.
async fn read_form(body: Bytes, boundary: String) -> Result<(Option<Bytes>, Value)> {
    let malformed = |_| Refusal::new(StatusCode::BAD_REQUEST, "the body is not a whole multipart form; send it again");
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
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
    // The parser has made a copy. Keeping that and freeing the body would leave as much again in holes of the heap.
    let in_body = |copy: Bytes| memmem::find(&body, &copy).map_or(copy.clone(), |at| body.slice(at..at + copy.len()));
    Ok((file.map(in_body), fields))
}

async fn respond(
    server: Arc<Server>,
    lanes: &Lanes,
    record: Arc<Record>,
    request: Request,
    translates: bool,
) -> Result<Response> {
    let kind = request.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let boundary = kind.and_then(|kind| multer::parse_boundary(kind).ok()).ok_or_else(|| {
        Refusal::new(StatusCode::BAD_REQUEST, "the body must be multipart/form-data, with the audio as `file`")
    })?;
    let received = body::receive_upload(request.into_body(), &server).await?;
    let reading = lanes.run(received.len(), || {
        let (bytes, room) = received.into_parts();
        Ok((tokio::runtime::Handle::current().block_on(read_form(bytes.into(), boundary))?, room))
    });
    let ((file, mut fields), room) = reading.await?;
    if fields["model"] == USUAL_MODEL && models::named(server.models(), USUAL_MODEL).is_err() {
        fields["model"].take();
    }
    let form = Field::body(&fields)?;
    let served = models::choose(server.models(), &form, Need::Speech)?.clone();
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

    let account = Account::open(&served, record, 1)?;
    settings.validate().map_err(|error| blame(&account, &error))?;
    // Until its turn, a request holds nothing but its upload.
    let turn = served.turn().await;

    // It has a thread of its own, since it may take minutes.
    let (sender, progress) = mpsc::unbounded_channel();
    let mut listener = Listener { progress, cancel: CancelOnDrop::default() };
    let is_cancelled = listener.cancel.0.clone();
    let work = move || {
        match open(&account, file, &settings, is_cancelled) {
            Ok(transcription) => transcribe(&account, transcription, &sender),
            Err(error) => drop(sender.send(Progress::Done(Err(blame(&account, &error))))),
        }
        drop((turn, room));
    };
    let busy = |_| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server cannot start a thread; try again soon");
    thread::Builder::new().name("tokenmill-audio".into()).spawn(work).map_err(busy)?;
    while let Some(progress) = listener.progress.recv().await {
        match progress {
            Progress::Started if streams => {
                return Ok(streaming(stream::unfold(listener, next_event), "text/event-stream"));
            }
            Progress::Done(outcome) => {
                let transcript = outcome?;
                return Ok(with_warnings(whole(&transcript, format), &transcript.warnings));
            }
            _ => {}
        }
    }
    Err(Refusal::fault())
}

/// The client's end of a transcription. Dropping it cancels the work.
struct Listener {
    progress: mpsc::UnboundedReceiver<Progress>,
    cancel: CancelOnDrop,
}

/// Names the field at fault, unless the server is.
fn blame(account: &Account, error: &tokenmill::Error) -> Refusal {
    let named = [("sound track", "track"), ("language", "language"), ("prompt", "prompt"), ("translate", "model")];
    let named = named.into_iter().find(|(word, _)| error.kind() != ErrorKind::Io && error.to_string().contains(word));
    if matches!(error.kind(), ErrorKind::Io | ErrorKind::InvalidInput) && account.served.check_health().is_ok() {
        Refusal::of_request(error, named.map_or("file", |(_, field)| field))
    } else {
        account.refusal(error)
    }
}

fn open(
    account: &Account,
    file: Bytes,
    settings: &SpeechSettings,
    is_cancelled: Arc<AtomicBool>,
) -> tokenmill::Result<Transcription> {
    let mut audio = Audio::from_bytes(file, "the upload")?;
    internal::cancel_audio_with(&mut audio, is_cancelled);
    account.served.model.transcribe(audio, settings)
}

fn transcribe(account: &Account, mut transcription: Transcription, sender: &mpsc::UnboundedSender<Progress>) {
    let _ = sender.send(Progress::Started);
    let mut has_text = false;
    let outcome = loop {
        match transcription.next() {
            _ if sender.is_closed() => break None,
            Some(Ok(Segment { text, .. })) => {
                let gap = if std::mem::replace(&mut has_text, true) { internal::gap_before(&text) } else { "" };
                account.note_first_token();
                let _ = sender.send(Progress::Text(format!("{gap}{text}")));
            }
            Some(Err(error)) => break Some(Err(blame(account, &error))),
            None => break Some(Ok(transcription.so_far().clone())),
        }
    };
    let ending = match &outcome {
        None => "abort",
        Some(Ok(transcript)) if transcript.warnings.is_empty() => "stop",
        Some(Ok(_)) => "length",
        Some(Err(refusal)) => {
            account.record.note(|facts| facts.cause = Some(refusal.cause()));
            "error"
        }
    };
    account.count_tokens([0, 0, transcription.so_far().output_ids.len()]);
    account.record.server.metrics.count_ending(&account.served, ending);
    account.time(Time::Whole, account.record.arrived);
    account.record.note(|facts| facts.ending = Some(ending.into()));
    if let Some(outcome) = outcome {
        let _ = sender.send(Progress::Done(outcome));
    }
}

async fn next_event(mut listener: Listener) -> Option<(Bytes, Listener)> {
    let event = match tokio::time::timeout(HEARTBEAT, listener.progress.recv()).await {
        Err(_) | Ok(Some(Progress::Started)) => return Some((":\n\n".into(), listener)),
        Ok(None) => return None,
        Ok(Some(Progress::Text(delta))) => json!({"type": "transcript.text.delta", "delta": delta}),
        Ok(Some(Progress::Done(Ok(transcript)))) => {
            let mut event = json!({"type": "transcript.text.done", "text": transcript.text});
            if !transcript.warnings.is_empty() {
                event["warnings"] = json!(transcript.warnings);
            }
            event
        }
        Ok(Some(Progress::Done(Err(refusal)))) => refusal.json(Protocol::OpenAi),
    };
    Some((format!("data: {event}\n\n").into(), listener))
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
            let notes = String::from_iter(warnings.iter().map(|warning| vtt_note(warning)));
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
