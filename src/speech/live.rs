//! Live transcription. The latest audio is transcribed again and again, and a word is given out once it is confirmed.
//!
//! A word is confirmed when two passes in a row agree on it (LocalAgreement), when the alignment heads place it well before the
//! end of the audio (AlignAtt), or when the speaker pauses. Later passes start from the confirmed tokens, so no word changes.

use std::{
    fmt,
    ops::Range,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use tokenmill_audio::{Decoder, RATE};
use tokenmill_core::{Result, error};
use tokenmill_engine::StopReason;
use tokenmill_models::Language;

use super::{
    Segment, SpeechModel, SpeechSettings, Word,
    attempt::{Attempt, Recognizer},
    clip::Clip,
    mel::HOP,
    segmenter::Chunk,
    vad::Vad,
};

/// Times here are in frames, of 10 ms, unless they say otherwise. A pass waits for this much new audio.
const MIN_STEP: usize = 20;

/// It takes no more than this, even if more has arrived. In a full window, Whisper may leave out a sentence that is repeated.
const MAX_STEP: usize = 500;

/// A pause this long confirms every word before it.
const PAUSE: usize = 70;

/// A pause this long starts a new window, which keeps only [`LEAD`] of it.
const LONG_PAUSE: usize = 200;
const LEAD: usize = 100;

/// The delay that is aimed for, in seconds. What the passes leave of it is spent on lookahead.
const TARGET_DELAY: f64 = 1.7;

/// The least and the most seconds of audio that must follow a word.
const MIN_LOOKAHEAD: f64 = 0.5;
const MAX_LOOKAHEAD: f64 = 1.0;

/// A word on which two passes agree needs this much less.
const CREDIT_FOR_AGREEMENT: f64 = 0.4;

/// A longer window is cut at a confirmed word.
const LONG_WINDOW: usize = 1500;

/// The most that a window may hold. It gets that long only if audio comes faster than it is spoken, or has no words.
const MAX_WINDOW: usize = 2800;

/// The seconds of confirmed words that a cut keeps as context, if it finds no end of a sentence.
const CONTEXT_SECONDS: f64 = 3.0;

/// With this many seconds of sound after its last word, the model has stopped early.
const UNREAD_SECONDS: f32 = 1.5;

/// More tokens than this in a second are a loop.
const MAX_TOKENS_PER_SECOND: usize = 15;

/// An input that brings nothing for this long counts as a pause.
const STALL: Duration = Duration::from_millis(700);

/// Audio is handed over in pieces of at most this length. Once so many wait for the model, the input has to wait.
const PIECE: usize = 10;
const MAX_PIECES: usize = 4096;

/// What the reading thread sends.
enum Arrival {
    Samples(Vec<f32>),
    /// The time at which the audio is first damaged.
    Damage(f64),
    End(Result<()>),
}

/// The words of audio that is still being recorded, as they are confirmed. Each segment has those of one pass, with their times.
///
/// The text depends on when the audio arrives, so it is not the same in every run. Memory does not grow with the length.
pub struct LiveTranscription {
    recognizer: Recognizer,
    /// The user's limit on the tokens of one pass.
    max_tokens: usize,
    arrivals: Receiver<Arrival>,
    /// How the audio ended, once it has.
    ending: Option<Result<()>>,
    is_done: bool,
    window: Window,
    /// The language of the latest words.
    language: Option<Language>,
    /// When the latest word ended, in seconds.
    spoken_until: f64,
    warnings: Vec<String>,
}

/// The audio that each pass reads, and what is known of its text.
struct Window {
    /// The index of its first sample in the whole audio.
    start: usize,
    samples: Vec<f32>,
    vad: Vad,
    /// The confirmed words, each with its tokens.
    confirmed: Vec<(Word, Vec<u32>)>,
    /// The words that followed those in the latest pass.
    unconfirmed: Vec<String>,
    /// No word is left to confirm before this frame.
    finished: usize,
    /// Whether the next pass should not wait for more audio.
    has_backlog: bool,
}

impl Window {
    fn frames(&self) -> usize {
        self.samples.len() / HOP
    }

    fn frame_at(&self, seconds: f64) -> usize {
        (((seconds * RATE as f64) as usize).saturating_sub(self.start) / HOP).min(self.frames())
    }

    /// Drops the audio before a frame, and the first `words` of the confirmed ones.
    fn cut(&mut self, frame: usize, words: usize) {
        self.samples.drain(..frame * HOP);
        self.start += frame * HOP;
        self.vad.advance(frame);
        self.confirmed.drain(..words);
        self.finished = self.finished.saturating_sub(frame);
    }

    /// Starts afresh at a frame, with no confirmed word.
    fn restart(&mut self, frame: usize) {
        self.cut(frame, self.confirmed.len());
        self.unconfirmed.clear();
    }

    /// Cuts before the last sentence that has a confirmed word, or else a few seconds before the last such word.
    fn shorten(&mut self) {
        let words = Vec::from_iter(self.confirmed.iter().map(|(word, _)| word));
        let Some(last) = words.last() else { return };
        let is_far_in = |index: &usize| self.frame_at(words[*index].start) >= LONG_WINDOW / 3;
        let starts_sentence = |index: &usize| words[index - 1].text.ends_with(['.', '?', '!', '。', '？', '！']);
        let leaves_context = |index: &usize| words[*index].start <= last.end - CONTEXT_SECONDS;
        let candidates = (1..words.len()).rev().filter(is_far_in);
        if let Some(index) = candidates.clone().find(starts_sentence).or(candidates.clone().find(leaves_context)) {
            self.cut(self.frame_at(words[index].start), index);
        }
    }
}

impl LiveTranscription {
    pub(crate) fn new(speech: Arc<SpeechModel>, mut decoder: Decoder, settings: &SpeechSettings) -> Result<Self> {
        let settings = settings.clone().with_word_timestamps(true);
        let mut recognizer = Recognizer::new(speech, &settings, decoder.is_cancelled.clone())?;
        recognizer.confirmed = Some(Vec::new());
        decoder.select(settings.track)?;
        let (sender, arrivals) = mpsc::sync_channel(MAX_PIECES);
        let read = move || {
            let mut is_damaged = false;
            loop {
                let mut samples = Vec::new();
                match decoder.read(&mut samples) {
                    Ok(true) => {
                        samples.chunks(PIECE * HOP).try_for_each(|piece| sender.send(Arrival::Samples(piece.into())))?
                    }
                    ending => return sender.send(Arrival::End(ending.map(drop))),
                }
                if let Some(time) = decoder.first_damage().filter(|_| !is_damaged) {
                    is_damaged = true;
                    sender.send(Arrival::Damage(time))?;
                }
            }
        };
        let reader = thread::Builder::new().name("tokenmill-audio".into()).spawn(read);
        reader.map_err(|cause| error!(Runtime, "cannot start to read the audio: {cause}"))?;
        let window = Window {
            start: 0,
            samples: Vec::new(),
            vad: Vad::new(),
            confirmed: Vec::new(),
            unconfirmed: Vec::new(),
            finished: 0,
            has_backlog: false,
        };
        Ok(Self {
            recognizer,
            max_tokens: settings.max_tokens.unwrap_or(usize::MAX),
            arrivals,
            ending: None,
            is_done: false,
            window,
            language: None,
            spoken_until: 0.0,
            warnings: Vec::new(),
        })
    }

    /// Takes the warnings that have come up since the last call. Show these to the user.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    fn is_window_full(&self) -> bool {
        self.window.frames() >= MAX_WINDOW.min(self.recognizer.max_frames.saturating_sub(2 * PIECE)).max(1)
    }

    /// Waits for new audio, and takes all that has arrived. Returns whether the input has stalled or ended.
    fn receive(&mut self) -> bool {
        let step = if std::mem::take(&mut self.window.has_backlog) { 0 } else { MIN_STEP };
        let wanted = self.window.frames() + step;
        let most = self.window.frames() + MAX_STEP;
        while self.ending.is_none() && !self.is_window_full() && self.window.frames() < most {
            let has_enough = self.window.frames() >= wanted;
            match self.arrivals.recv_timeout(if has_enough { Duration::ZERO } else { STALL }) {
                Ok(Arrival::Samples(samples)) => self.window.samples.extend(samples),
                Ok(Arrival::Damage(time)) => {
                    self.warnings.push(format!("the audio is damaged, first at {time:.1} s, so words may be missing"));
                }
                Ok(Arrival::End(ending)) => self.ending = Some(ending),
                Err(RecvTimeoutError::Timeout) => return !has_enough,
                Err(RecvTimeoutError::Disconnected) => {
                    self.ending = Some(Err(error!(Runtime, "the audio cannot be read")))
                }
            }
        }
        self.ending.is_some()
    }

    /// Reads more audio, and makes a pass over the window if it has any new sound.
    fn advance(&mut self) -> Result<Option<Segment>> {
        let has_stopped = self.receive();
        let frames = self.window.frames();
        let sounds = self.window.vad.sounds(&self.window.samples, frames);
        let pause = sounds.iter().rev().take_while(|&&is_sound| !is_sound).count();
        let mut segment = None;
        if sounds[self.window.finished..].contains(&true) {
            let chunk = Chunk::new(self.window.start, self.window.samples.clone(), sounds);
            segment = self.pass(&chunk, has_stopped || pause >= PAUSE)?;
        } else if pause >= LONG_PAUSE {
            self.window.restart(frames - LEAD);
        }
        if self.window.frames() > LONG_WINDOW {
            self.window.shorten();
        }
        if self.is_window_full() {
            // No word was found to cut at, as in music.
            self.window
                .restart(self.window.frame_at(self.spoken_until).max(self.window.frames() - self.window.frames() / 4));
            self.window.has_backlog = true;
        }
        self.is_done = self.ending.is_some() && !self.window.has_backlog;
        Ok(segment)
    }

    /// Transcribes the window, and confirms what it can. If the speech `has_stopped`, that is every word.
    fn pass(&mut self, chunk: &Chunk, has_stopped: bool) -> Result<Option<Segment>> {
        let started = Instant::now();
        let clip = self.recognizer.clip(chunk);
        let (attempt, first_token) = self.attempt(chunk, &clip)?;
        let is_noise = self.window.confirmed.is_empty() && self.recognizer.is_silent(chunk, &attempt);
        let tokens = first_token..attempt.ids().len();
        let mut words = Vec::new();
        // A speaker may repeat a sentence too, but only a loop goes on until the limit on tokens.
        let is_loop = attempt.loops && attempt.reason != StopReason::Stop;
        if is_loop && !is_noise && (has_stopped || self.is_window_full()) {
            let end = chunk.time(usize::MAX);
            self.warnings.push(format!("the model repeated itself before {end:.1} s, so words may be missing"));
        }
        if !is_noise && !is_loop && !tokens.is_empty() {
            words =
                self.recognizer.words(chunk, &attempt, tokens, &self.recognizer.token_times(chunk, &clip, &attempt)?);
        }

        let is_whole = has_stopped && attempt.reason == StopReason::Stop;
        let count = if is_whole { words.len() } else { self.count_settled(chunk, &words, started.elapsed()) };
        self.window.unconfirmed = words[count..].iter().map(|(word, _)| word.text.clone()).collect();
        let has_no_words = words.is_empty();
        words.truncate(count);
        let segment = self.confirm(&attempt, first_token, words);

        let read_until = self.window.frame_at(self.spoken_until).max(self.window.finished);
        let has_stopped_early =
            !self.window.confirmed.is_empty() && chunk.sound_after(read_until * HOP) >= UNREAD_SECONDS;
        let is_stuck = has_stopped || has_no_words || attempt.reason == StopReason::Context;
        if has_stopped_early && is_stuck {
            // Whisper often ends at a full stop. It takes up the rest once that is the start of a window.
            self.window.restart(read_until.max(1));
            self.window.has_backlog = true;
        } else if has_stopped {
            self.window.finished = self.window.frames();
        }
        Ok(segment)
    }

    /// Decodes what follows the confirmed tokens. Also returns the index of the first new token.
    fn attempt(&mut self, chunk: &Chunk, clip: &Arc<Clip>) -> Result<(Attempt, usize)> {
        let confirmed = Vec::from_iter(self.window.confirmed.iter().flat_map(|(_, ids)| ids).copied());
        // The token that turns timestamps off comes before them.
        let first_token = 1 + confirmed.len();
        let open_frames = self.window.frames() - self.window.frame_at(self.spoken_until);
        let most_tokens = self.max_tokens.min((1 + open_frames / 100) * MAX_TOKENS_PER_SECOND);
        self.recognizer.settings.max_tokens = Some(first_token + most_tokens);
        self.recognizer.confirmed = Some(confirmed);

        let known_language = self.recognizer.language.or(self.language.filter(|_| first_token > 1));
        if let Some(language) = known_language {
            return Ok((self.recognizer.redo(chunk, clip, language)?, first_token));
        }
        let mut attempt = self.recognizer.receive(chunk, &self.recognizer.begin(chunk, clip)?)?;
        let language = self.recognizer.detection(&attempt, chunk.sound_after(0)).between(self.language, None);
        if let Some(language) = language.filter(|_| language != attempt.language) {
            attempt = self.recognizer.redo(chunk, clip, language)?;
        }
        Ok((attempt, first_token))
    }

    /// How many of the new words more audio is unlikely to change. The last is never one, since it may be cut off.
    fn count_settled(&self, chunk: &Chunk, words: &[(Word, Range<usize>)], pass_time: Duration) -> usize {
        // Audio may wait for one pass to end, and then for its own.
        let lookahead = (TARGET_DELAY - 2.0 * pass_time.as_secs_f64()).clamp(MIN_LOOKAHEAD, MAX_LOOKAHEAD);
        let followed_by =
            |seconds: f64| words.partition_point(|(word, _)| word.end + seconds <= chunk.time(usize::MAX));
        let agreed = words.iter().zip(&self.window.unconfirmed).take_while(|((word, _), before)| word.text == **before);
        agreed
            .count()
            .min(followed_by(lookahead - CREDIT_FOR_AGREEMENT))
            .max(followed_by(lookahead))
            .min(words.len().saturating_sub(1))
    }

    fn confirm(&mut self, attempt: &Attempt, first_token: usize, words: Vec<(Word, Range<usize>)>) -> Option<Segment> {
        let ids = &attempt.ids()[first_token..words.last()?.1.end];
        let mut next_token = first_token;
        let mut timed = Vec::new();
        for (word, tokens) in words {
            // Each pass has times of its own.
            let word = Word { start: word.start.max(self.spoken_until), end: word.end.max(self.spoken_until), ..word };
            self.spoken_until = word.end;
            self.window.confirmed.push((word.clone(), attempt.ids()[next_token..tokens.end].to_vec()));
            next_token = tokens.end;
            timed.push(word);
        }
        self.language = attempt.language;
        Some(Recognizer::to_segment(attempt, [self.spoken_until; 2], &self.recognizer.text(ids), ids, timed))
    }
}

impl Iterator for LiveTranscription {
    type Item = Result<Segment>;

    fn next(&mut self) -> Option<Result<Segment>> {
        while !self.is_done {
            match self.advance() {
                Ok(None) => {}
                Ok(Some(segment)) => return Some(Ok(segment)),
                Err(error) => {
                    self.is_done = true;
                    self.ending = Some(Err(error));
                }
            }
        }
        self.ending.take()?.err().map(Err)
    }
}

impl fmt::Debug for LiveTranscription {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("LiveTranscription").field("seconds", &self.spoken_until).finish_non_exhaustive()
    }
}
