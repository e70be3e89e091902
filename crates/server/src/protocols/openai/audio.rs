//! The multipart form and the response formats of `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::convert::Infallible;

use axum::{
    body::Bytes,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use futures_util::stream;
use memchr::memmem;
use serde_json::{Value, json};
use tokenmill::{Segment, SpeechSettings, Transcript};
use tokenmill_models::{Language, gap_before};

use crate::{
    error::{ApiError, Result},
    json::{JsonField, json_response},
    subtitles::{SubtitleFormat, vtt_note},
    warning_header::with_warnings,
};

/// The limits on a form's fields: their number, and the size of each but the file.
const MAX_FIELDS: usize = 64;
const MAX_FIELD_BYTES: usize = 1 << 20;

pub struct AudioForm {
    pub file: Option<Bytes>,
    /// The other fields, as a JSON request would have them.
    pub fields: Value,
}

pub struct TranscriptionRequest<'a> {
    pub settings: SpeechSettings,
    /// The `response_format`.
    pub format: &'a str,
    pub is_streaming: bool,
}

impl<'a> TranscriptionRequest<'a> {
    pub fn parse(form: &JsonField<'a>, translates: bool) -> Result<Self> {
        form.unsupported(
            &["include", "known_speaker_names", "known_speaker_references", "keywords", "languages"],
            "leave it out",
        )?;
        form.get("chunking_strategy").only("auto".into())?;
        let granularities = form.get("timestamp_granularities");
        let mut word_timestamps = false;
        for granularity in granularities.value.as_array().into_iter().flatten() {
            word_timestamps |= granularity == "word";
            if granularity != "word" && granularity != "segment" {
                return Err(granularities.must_be("a list of \"word\" and \"segment\""));
            }
        }
        let format =
            form.get("response_format").word(&["json", "text", "srt", "verbose_json", "vtt"])?.unwrap_or("json");
        let is_streaming = form.get("stream").is_on()?;
        if is_streaming && !matches!(format, "json" | "text") {
            return Err(form.get("stream").invalid("gives only text; leave it out, or leave `response_format` out"));
        }
        if word_timestamps && format != "verbose_json" {
            return Err(granularities.invalid("can have \"word\" only with the `response_format` verbose_json"));
        }
        let mut settings = SpeechSettings::default().with_word_timestamps(word_timestamps);
        settings.language = form.get("language").text()?.map(str::to_owned);
        settings.prompt = form.get("prompt").text()?.map(str::to_owned);
        settings.temperature = form.get("temperature").number(0.0..=1.0)?.unwrap_or(0.0);
        settings.translate = translates;
        settings.track = form.get("track").count(0..=i64::MAX)?;
        Ok(Self { settings, format, is_streaming })
    }
}

pub async fn read_form(body: Bytes, boundary: String) -> Result<AudioForm> {
    let malformed = |_| ApiError::new(StatusCode::BAD_REQUEST, "the body is not a whole multipart form; send it again");
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
    let mut file = None;
    let mut fields = json!({});
    let mut count = 0;
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        let name = String::from_iter(field.name().unwrap_or_default().chars().take(64));
        let bytes = field.bytes().await.map_err(malformed)?;
        count += 1;
        if count > MAX_FIELDS || (name != "file" && bytes.len() > MAX_FIELD_BYTES) {
            return Err(ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "the form has over 64 fields, or text of over 1 MiB; send less",
            ));
        }
        let invalid = |problem: &str| {
            let error = ApiError::invalid_param(&name, format!("`{name}` {problem}"));
            // `param` is logged, so it may not be a name that the client made up.
            let is_known = ["file", "model", "language", "prompt", "response_format"].contains(&&*name);
            ApiError { param: error.param.filter(|_| is_known), ..error }
        };
        if name == "file" {
            if file.replace(bytes).is_some() {
                return Err(invalid("is given twice; send one file in a request"));
            }
            continue;
        }
        let text = str::from_utf8(&bytes).map_err(|_| invalid("must be text in UTF-8"))?;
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
            name @ "timestamp_granularities" => match fields[name].as_array_mut() {
                Some(listed) => listed.push(text.into()),
                None => fields[name] = json!([text]),
            },
            name => fields[name] = text.into(),
        }
    }
    // The parser has copied the file. Use the bytes in the body and free the copy: the other way round would leave as
    // much memory again in holes of the heap.
    let in_body = |copy: Bytes| memmem::find(&body, &copy).map_or(copy.clone(), |at| body.slice(at..at + copy.len()));
    Ok(AudioForm { file: file.map(in_body), fields })
}

/// The response to a request that is not streamed.
pub fn response(transcript: &Transcript, format: &str, has_words: bool) -> Response {
    with_warnings(formatted(transcript, format, has_words), &transcript.warnings)
}

fn formatted(transcript: &Transcript, format: &str, has_words: bool) -> Response {
    let Transcript { text, segments, seconds, warnings, .. } = transcript;
    let translates = transcript.is_translation;
    let cues = |format: SubtitleFormat| {
        String::from_iter((1..).zip(segments).map(|(number, segment)| format.cue(number, segment)))
    };
    let mut response = match format {
        "text" => return format!("{text}\n").into_response(),
        "srt" => return cues(SubtitleFormat::Srt).into_response(),
        "vtt" => {
            let notes = String::from_iter(warnings.iter().map(|warning| vtt_note(warning)));
            let body = SubtitleFormat::Vtt.header().to_owned() + &cues(SubtitleFormat::Vtt) + &notes;
            return ([(CONTENT_TYPE, "text/vtt; charset=utf-8")], body).into_response();
        }
        "json" => json!({"text": text}),
        _ => {
            let segment = |(id, segment): (usize, &Segment)| {
                json!({
                    "id": id,
                    "seek": (segment.start * 100.0) as u64,
                    "start": segment.start,
                    "end": segment.end,
                    "text": format!("{}{}", gap_before(&segment.text), segment.text),
                    "tokens": segment.ids,
                    "temperature": segment.temperature,
                    "avg_logprob": segment.log_probability,
                    "compression_ratio": segment.compression_ratio,
                    "no_speech_prob": segment.no_speech_probability,
                })
            };
            let spoken = transcript.language.and_then(Language::find).map(|language| language.name);
            let language = if translates { Some("English") } else { spoken };
            json!({
                "task": if translates { "translate" } else { "transcribe" },
                "language": language.unwrap_or("unknown").to_lowercase(),
                "duration": seconds,
                "text": text,
                "segments": Vec::from_iter(segments.iter().enumerate().map(segment)),
            })
        }
    };
    if has_words {
        let words = segments.iter().flat_map(|segment| &segment.words);
        response["words"] =
            words.map(|word| json!({"word": word.text.trim(), "start": word.start, "end": word.end})).collect();
    }
    response["usage"] = json!({"type": "duration", "seconds": seconds.ceil() as u64});
    if !warnings.is_empty() {
        response["warnings"] = json!(warnings);
    }
    json_response(&response)
}
