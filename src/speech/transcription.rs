//! One transcript in the making: submits pieces, judges what comes back, and tries again or goes on.

use std::{collections::VecDeque, fmt, sync::Arc};

use flate2::{Compress, Compression, FlushCompress};
use tokenmill_audio::{Decoder, RATE};
use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_models::SamplingDefaults;

use super::{
    Dialect, Segment, Speech, SpeechSettings, Transcript,
    cutter::{Cutter, Piece},
    languages::Language,
    mel::HOP,
    qwen::{self, Frame, Qwen},
    whisper::{Stretch, Whisper},
};
use crate::{
    Model, Settings, StopReason,
    engine::{Clip, Event, Handle, Heard, Listening, Request, Sampler, Task},
};

/// The pieces that are decoded side by side, so that each read of the weights serves both. With more, a long recording
/// would take more memory than one of a minute.
const PIECES: usize = 2;

/// Whisper's own thresholds for a failed attempt and for silence, and its step of temperature.
const MOST_COMPRESSION: f32 = 2.4;
const LEAST_LOG_PROBABILITY: f32 = -1.0;
const SILENCE: f32 = 0.6;
const WARMING: f32 = 0.2;

/// Qwen3-ASR's audio takes 13 positions a second. Fast speech may take half as many again.
const TEXT_PER_ROW: f32 = 0.5;

/// Its replies end here, as in the reference, since by then it is in a loop.
const QWEN_TOKENS: usize = 512;

struct Attempt {
    heard: Heard,
    reason: StopReason,
    temperature: f32,
    compression: f32,
}

impl Attempt {
    fn log_probability(&self) -> f32 {
        self.heard.log_probability / self.heard.ids.len().max(1) as f32
    }

    fn is_silent(&self) -> bool {
        self.heard.silence > SILENCE && self.log_probability() < LEAST_LOG_PROBABILITY
    }
}

struct Pending {
    piece: Piece,
    clip: Arc<Clip>,
    handle: Handle,
}

/// The segments of a transcript, as they are ready. Dropping it stops the work.
///
/// If the audio breaks off, the segments before that come first, and then the error.
pub struct Transcription {
    model: Model,
    speech: Arc<Speech>,
    settings: SpeechSettings,
    /// Whisper keeps to the first that it has heard. Qwen3-ASR has one only if it was given.
    language: Option<Language>,
    /// The tokens around the audio. Whisper has all of its own before.
    frame: Frame,
    cutter: Cutter,
    pending: VecDeque<Pending>,
    /// One serves all pieces. Making each its own scatters the heap, by 30 MiB an hour.
    compressor: Compress,
    /// How the audio ended, once it has.
    ending: Option<Result<()>>,
    transcript: Transcript,
    /// The segments that have been handed out.
    delivered: usize,
    failure: Option<Error>,
}

impl Transcription {
    pub(super) fn new(model: Model, speech: Arc<Speech>, decoder: Decoder, settings: &SpeechSettings) -> Result<Self> {
        let (tokenizer, context, shape) = (model.tokenizer(), model.info().context, speech.shape);
        let prompt = settings.prompt.as_deref().unwrap_or_default().trim();
        ensure!(prompt.len() <= 1 << 20, InvalidInput, "the prompt is over the limit of 1 MiB; shorten it");
        let (known, translates) = match &speech.dialect {
            Dialect::Whisper(whisper) if whisper.is_multilingual() => {
                (whisper.languages.iter().map(|&(_, language)| language).collect(), true)
            }
            Dialect::Whisper(_) => (Vec::from_iter(Language::find("en")), false),
            Dialect::Qwen(_) => (Qwen::languages(), false),
        };
        ensure!(
            translates || !settings.translate,
            InvalidInput,
            "this model cannot translate; use a multilingual Whisper"
        );
        let language = settings.spoken()?.map(|spoken| {
            let is_it = |own: &&Language| {
                **own == spoken || [own.code, spoken.code].iter().all(|code| ["tl", "fil"].contains(code))
            };
            known.iter().find(is_it).copied().ok_or_else(|| {
                let codes = Vec::from_iter(known.iter().map(|language| language.code)).join(", ");
                error!(
                    InvalidInput,
                    "this model does not know the language {}; use another model, or one of: {codes}", spoken.name
                )
            })
        });
        let language = language.transpose()?.or(known.first().copied().filter(|_| known.len() == 1));
        let (frame, frames) = match &speech.dialect {
            Dialect::Whisper(whisper) => {
                let ids = if prompt.is_empty() { Vec::new() } else { tokenizer.encode(&format!(" {prompt}"))? };
                let (len, most) = (ids.len(), (context / 2).saturating_sub(1));
                ensure!(
                    len <= most,
                    InvalidInput,
                    "the prompt has {len} tokens, and this model takes {most}; shorten it"
                );
                (Frame(whisper.prompt(&ids), Vec::new()), shape.most_frames)
            }
            Dialect::Qwen(qwen) => {
                let frame = qwen.frame(tokenizer, prompt, language)?;
                let text = |rows: usize| {
                    ((rows as f32 * TEXT_PER_ROW) as usize + 8).min(settings.max_tokens.unwrap_or(usize::MAX))
                };
                let len = frame.0.len() + frame.1.len();
                let frames = (100..=shape.most_frames)
                    .rfind(|&frames| len + shape.rows(frames) + text(shape.rows(frames)) <= context);
                let no_room = || {
                    error!(
                        InvalidInput,
                        "the prompt takes {len} of {context} positions, which leaves none for audio; shorten it"
                    )
                };
                (frame, frames.ok_or_else(no_room)?)
            }
        };
        model.check_ids(&[&frame.0[..], &frame.1].concat(), false)?;
        Ok(Self {
            cutter: Cutter::new(decoder, frames, matches!(speech.dialect, Dialect::Whisper(_))),
            transcript: Transcript { language: language.map(|language| language.code), ..Transcript::default() },
            settings: settings.clone(),
            pending: VecDeque::new(),
            compressor: Compress::new(Compression::default(), true),
            ending: None,
            delivered: 0,
            failure: None,
            model,
            speech,
            language,
            frame,
        })
    }

    /// The length of the audio in seconds, if its file declares one. [`Transcript::seconds`] is how far the work has come.
    pub fn seconds(&self) -> Option<f64> {
        self.cutter.decoder().seconds()
    }

    /// All that has been transcribed, which may be a little more than has been read. It stays valid after an error.
    pub fn so_far(&self) -> &Transcript {
        &self.transcript
    }

    /// Waits for the rest, and returns the whole transcript.
    pub fn finish(mut self) -> Result<Transcript> {
        self.by_ref().for_each(drop);
        self.failure.map_or(Ok(self.transcript), Err)
    }

    fn begin(&self, piece: Piece) -> Result<Pending> {
        let (shape, is_qwen) = (self.speech.shape, matches!(self.speech.dialect, Dialect::Qwen(_)));
        let mel = self.speech.spectrograph.of(&piece.samples, if is_qwen { RATE / 2 } else { shape.most_frames * HOP });
        let replaces = is_qwen.then(|| self.frame.0.len()..self.frame.0.len() + shape.rows(mel.len() / shape.bins));
        let clip = Arc::new(Clip { mel, replaces, rows: Default::default() });
        Ok(Pending { handle: self.submit(&clip, self.settings.temperature)?, piece, clip })
    }

    fn submit(&self, clip: &Arc<Clip>, temperature: f32) -> Result<Handle> {
        // A fixed seed keeps transcripts the same from run to run.
        let settings = Settings {
            temperature: Some(temperature),
            seed: Some(temperature.to_bits().into()),
            ..Settings::default()
        };
        let sampler = Sampler::new(settings.sampling(&SamplingDefaults::default())?, Vec::new(), &[]);
        let (tokens, rules, stop_ids, most) = match &self.speech.dialect {
            Dialect::Whisper(whisper) => (
                self.frame.0.clone(),
                Some(whisper.rules(self.language, self.settings.translate)),
                vec![whisper.end],
                usize::MAX,
            ),
            Dialect::Qwen(qwen) => {
                let rows = clip.replaces.as_ref().map_or(0, |tokens| tokens.len());
                (qwen.prompt(&self.frame, rows), None, qwen.ends.clone(), QWEN_TOKENS)
            }
        };
        let (clip, max_tokens) = (clip.clone(), self.settings.max_tokens.unwrap_or(most));
        let task =
            Listening { clip, sampler, rules, stop_ids, max_tokens, heard: Heard::default(), masked: Vec::new() };
        Ok(self.model.engine.submit(Request {
            tokens,
            task: Task::Listen(Box::new(task)),
            keep: false,
            bookmarks: Vec::new(),
        }))
    }

    fn text(&self, ids: &[u32]) -> String {
        let bytes = Vec::from_iter(ids.iter().flat_map(|&id| self.model.tokenizer().reply_bytes(id, false)));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn receive(&mut self, handle: &Handle, temperature: f32) -> Result<Attempt> {
        let Event::Heard(heard, reason) = handle.next()? else {
            return Err(error!(Runtime, "the engine gave no transcript; load the model again"));
        };
        let text = self.text(&heard.ids);
        let mut bytes = Vec::with_capacity(2 * text.len() + 64);
        self.compressor.reset();
        let compressed =
            self.compressor.compress_vec(text.as_bytes(), &mut bytes, FlushCompress::Finish).map_or(0, |_| bytes.len());
        Ok(Attempt { heard, reason, temperature, compression: text.len() as f32 / compressed.max(1) as f32 })
    }

    /// Tries higher temperatures until an attempt is sound. If none is, the likeliest that does not loop is kept.
    fn fall_back(&mut self, clip: &Arc<Clip>, mut best: Attempt) -> Result<Attempt> {
        let rank = |attempt: &Attempt| (attempt.compression <= MOST_COMPRESSION, attempt.log_probability());
        let SpeechSettings { temperature: first, no_fallback, .. } = self.settings;
        let steps = (1..).map(|step| first + step as f32 * WARMING);
        for temperature in steps.take_while(|&temperature| temperature < 1.01 && !no_fallback) {
            if rank(&best) >= (true, LEAST_LOG_PROBABILITY) || best.is_silent() {
                break;
            }
            let attempt = self.receive(&self.submit(clip, temperature)?, temperature)?;
            best = if rank(&attempt) > rank(&best) { attempt } else { best };
        }
        Ok(best)
    }

    /// Deals with the next piece. Returns false if there is none.
    fn advance(&mut self) -> Result<bool> {
        // Until the language is known, a second piece could not be told it. A stream may be slow to bring one.
        let is_open = self.language.is_none() && matches!(self.speech.dialect, Dialect::Whisper(_));
        let most = if is_open || self.cutter.decoder().is_stream() { 1 } else { PIECES };
        while self.ending.is_none() && self.pending.len() < most {
            match self.cutter.next() {
                Ok(Some(piece)) => self.pending.push_back(self.begin(piece)?),
                other => self.ending = Some(other.map(drop)),
            }
        }
        let Some(Pending { piece, clip, handle }) = self.pending.pop_front() else {
            self.transcript.seconds = self.cutter.position();
            let damage = self
                .cutter
                .decoder()
                .first_damage()
                .map(|time| format!("the audio is damaged, first at {time:.1} s, so words may be missing"));
            self.transcript.warnings.extend(damage.filter(|warning| !self.transcript.warnings.contains(warning)));
            return self.ending.replace(Ok(())).unwrap_or(Ok(())).map(|()| false);
        };
        let (attempt, speech) = (self.receive(&handle, self.settings.temperature)?, self.speech.clone());
        self.transcript.seconds = piece.time(usize::MAX);
        match &speech.dialect {
            Dialect::Whisper(whisper) => {
                self.fall_back(&clip, attempt).and_then(|best| self.take_timed(whisper, &piece, &best))?
            }
            Dialect::Qwen(qwen) => self.take_whole(qwen, &piece, &attempt),
        }
        Ok(true)
    }

    fn take_whole(&mut self, qwen: &Qwen, piece: &Piece, attempt: &Attempt) {
        let (head, ids) = qwen.split(&attempt.heard.ids);
        let head = self.text(head);
        let name = head.trim().strip_prefix("language").unwrap_or_default().trim();
        self.transcript.output_ids.extend(&attempt.heard.ids);
        if !name.eq_ignore_ascii_case("none") {
            self.transcript.language = self.transcript.language.or(Language::find(name).map(|language| language.code));
            self.add(piece, attempt, &Stretch { start: 0, end: None, ids }, &qwen::without_loops(&self.text(ids)));
            self.warn_if_cut(piece, attempt);
        }
    }

    /// Whisper may stop before the end of a piece. What it left is then a piece of its own.
    fn take_timed(&mut self, whisper: &Whisper, piece: &Piece, attempt: &Attempt) -> Result<()> {
        let is_doubtful = attempt.heard.silence > SILENCE;
        if attempt.is_silent() || (is_doubtful && piece.sound_after(0) < 1.0) {
            return Ok(());
        }
        let (ids, mut stretches) = (&attempt.heard.ids, whisper.stretches(&attempt.heard.ids));
        // It was padded with silence, for which the model may have made something up.
        stretches.retain(|stretch| stretch.start < piece.samples.len());
        if !stretches.is_empty() {
            let language = self.language.or(whisper.language_of(&attempt.heard.preamble));
            self.transcript.language = language.map(|language| language.code);
            self.language = if is_doubtful { self.language } else { language };
        }
        // Timestamps are not exact, so where it claims to be done, a little sound after that is its last word.
        let has_more = whisper.promises_more(ids) || stretches.last().is_some_and(|last| last.end.is_none());
        let closed = stretches.iter().rev().find_map(|stretch| stretch.end).filter(|&end| end >= RATE);
        let rest = closed
            .filter(|_| attempt.reason != StopReason::Length)
            .and_then(|end| piece.rest(end, if has_more { 0.4 } else { 1.5 }));
        self.transcript.output_ids.extend(ids);
        for stretch in stretches.iter().filter(|stretch| stretch.end.is_some() || rest.is_none()) {
            self.add(piece, attempt, stretch, &self.text(stretch.ids));
        }
        match rest {
            Some(rest) => {
                self.transcript.seconds = rest.time(0);
                self.pending.push_front(self.begin(rest)?);
            }
            None => self.warn_if_cut(piece, attempt),
        }
        Ok(())
    }

    fn warn_if_cut(&mut self, piece: &Piece, attempt: &Attempt) {
        if attempt.reason != StopReason::Stop {
            let (start, end, count) = (piece.time(0), piece.time(usize::MAX), attempt.heard.ids.len());
            self.transcript
                .warnings
                .push(format!("the text from {start:.1} s to {end:.1} s was cut off at {count} tokens"));
        }
    }

    fn add(&mut self, piece: &Piece, attempt: &Attempt, stretch: &Stretch, text: &str) {
        let (text, whole) = (text.trim(), &mut self.transcript.text);
        if text.is_empty() {
            return;
        }
        whole.push_str(if whole.is_empty() { "" } else { super::gap_before(text) });
        whole.push_str(text);
        self.transcript.segments.push(Segment {
            start: piece.time(stretch.start),
            end: piece.time(stretch.end.unwrap_or(usize::MAX)),
            text: text.to_owned(),
            ids: stretch.ids.to_vec(),
            temperature: attempt.temperature,
            log_probability: attempt.log_probability(),
            compression_ratio: attempt.compression,
            no_speech_probability: attempt.heard.silence,
        });
    }
}

impl Iterator for Transcription {
    type Item = Result<Segment>;

    fn next(&mut self) -> Option<Result<Segment>> {
        while self.delivered == self.transcript.segments.len() {
            match self.failure.is_none().then(|| self.advance())? {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => {
                    self.pending.clear();
                    return Some(Err(self.failure.insert(error).clone()));
                }
            }
        }
        self.delivered += 1;
        Some(Ok(self.transcript.segments[self.delivered - 1].clone()))
    }
}

impl fmt::Debug for Transcription {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Transcription").field("so_far", &self.transcript).finish_non_exhaustive()
    }
}
