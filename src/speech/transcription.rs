//! One transcript in the making: takes the pieces in turn, settles the language of each, and turns its tokens into segments.

use std::{collections::VecDeque, fmt, sync::Arc};

use tokenmill_audio::{Decoder, RATE};
use tokenmill_core::{Error, Result};

use super::{
    Dialect, Segment, Speech, SpeechSettings, Transcript,
    attempt::{Attempt, Recognizer, Submitted},
    cutter::{Cut, Cutter, Piece},
    detection::{Detection, Votes},
    languages::Language,
    qwen::{self, Qwen},
    whisper::{Stretch, Whisper},
};
use crate::{Model, StopReason, engine::Clip};

/// The pieces that are decoded side by side, so that each read of the weights serves both. With more, a long recording
/// would take more memory than one of a minute.
const PIECES: usize = 2;

/// How far past an unsure piece its next neighbour may start, in seconds.
const LOOKAHEAD: f64 = 60.0;

/// In a stream, a piece with this many seconds of sound does not wait for the audio of its next neighbour.
const LONG_SECONDS: f32 = 5.0;

/// The shortest pause at which a change of language is looked for, in frames. Looking costs two more attempts, so a piece
/// in the language of the one before needs the longer pause.
const TURN: usize = 30;
const TURN_IN_SAME_LANGUAGE: usize = 100;

/// A piece and the first attempt at it.
struct Pending {
    piece: Piece,
    clip: Arc<Clip>,
    submitted: Submitted,
    /// The result, if it has been waited for.
    attempt: Option<Attempt>,
}

/// The segments of a transcript, as they are ready. Dropping it stops the work.
///
/// If the audio breaks off, the segments before that come first, and then the error.
pub struct Transcription {
    recognizer: Recognizer,
    cutter: Cutter,
    pending: VecDeque<Pending>,
    /// The language of the last piece whose detection was firm.
    last_firm: Option<Language>,
    /// What was detected in the unsure pieces so far.
    detected: Votes,
    /// The seconds that were transcribed in each language.
    spoken: Votes,
    /// How the audio ended, once it has.
    ending: Option<Result<()>>,
    transcript: Transcript,
    /// The segments that have been handed out.
    delivered: usize,
    failure: Option<Error>,
}

impl Transcription {
    pub(super) fn new(
        model: Model,
        speech: Arc<Speech>,
        mut decoder: Decoder,
        settings: &SpeechSettings,
    ) -> Result<Self> {
        let recognizer = Recognizer::new(model, speech, settings, decoder.is_cancelled.clone())?;
        decoder.select(settings.track)?;
        Ok(Self {
            cutter: Cutter::new(decoder, recognizer.most_frames),
            transcript: Transcript {
                language: recognizer.language.map(|language| language.code),
                is_translation: recognizer.translates,
                ..Transcript::default()
            },
            recognizer,
            pending: VecDeque::new(),
            last_firm: None,
            detected: Votes::default(),
            spoken: Votes::default(),
            ending: None,
            delivered: 0,
            failure: None,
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
        let clip = self.recognizer.clip(&piece);
        Ok(Pending { submitted: self.recognizer.begin(&piece, &clip)?, attempt: None, piece, clip })
    }

    /// Cuts off the next stretch of audio, and submits it unless it is silence.
    fn cut(&mut self) -> Result<()> {
        match self.cutter.next() {
            Ok(Cut::Piece(piece)) => self.pending.push_back(self.begin(piece)?),
            Ok(Cut::Silence) => {}
            Ok(Cut::End) => self.ending = Some(Ok(())),
            Err(error) => self.ending = Some(Err(error)),
        }
        Ok(())
    }

    /// Deals with the next piece. Returns false if there is none.
    fn advance(&mut self) -> Result<bool> {
        // A stream may be slow to bring a second piece.
        let most = if self.cutter.decoder().is_stream() { 1 } else { PIECES };
        while self.ending.is_none() && self.pending.len() < most {
            self.cut()?;
        }
        self.warn_of_damage();
        let Some(Pending { piece, clip, submitted, attempt }) = self.pending.pop_front() else {
            self.transcript.seconds = self.cutter.position();
            return self.ending.replace(Ok(())).unwrap_or(Ok(())).map(|()| false);
        };
        let mut attempt = attempt.map_or_else(|| self.recognizer.receive(&submitted), Ok)?;
        if !self.recognizer.is_silent(&piece, &attempt) {
            let mut language = self.recognizer.language;
            if language.is_none() {
                let detection = self.recognizer.detection(&attempt, piece.sound_after(0));
                if self.split_if_mixed(&piece, &detection)? {
                    return Ok(true);
                }
                language = self.language_of(&piece, &detection)?;
            }
            if let Some(language) = language.filter(|_| language != attempt.language) {
                attempt = self.recognizer.redo(&piece, &clip, language)?;
            }
        }
        self.transcript.seconds = piece.time(usize::MAX);
        match &self.recognizer.speech.clone().dialect {
            Dialect::Whisper(whisper) => {
                let best = self.recognizer.fall_back(&piece, &clip, attempt)?;
                self.take_timed(whisper, &piece, &best)?;
            }
            Dialect::Qwen(qwen) => self.take_whole(qwen, &piece, &attempt)?,
        }
        Ok(true)
    }

    fn warn_of_damage(&mut self) {
        const DAMAGED: &str = "the audio is damaged";
        let warnings = &mut self.transcript.warnings;
        if let Some(time) = self.cutter.decoder().first_damage()
            && !warnings.iter().any(|warning| warning.starts_with(DAMAGED))
        {
            warnings.push(format!("{DAMAGED}, first at {time:.1} s, so words may be missing"));
        }
    }

    /// Waits for the first attempt at a pending piece. Returns what it detected, unless it found no speech.
    fn detection_of(recognizer: &mut Recognizer, pending: &mut Pending) -> Result<Option<Detection>> {
        let attempt = pending.attempt.take().map_or_else(|| recognizer.receive(&pending.submitted), Ok)?;
        let attempt = pending.attempt.insert(attempt);
        let has_speech = !recognizer.is_silent(&pending.piece, attempt);
        Ok(has_speech.then(|| recognizer.detection(attempt, pending.piece.sound_after(0))))
    }

    /// The model may be unsure because a piece has two languages. If one side of its longest pause is clearly not in the
    /// language of the whole, this puts back both sides, and returns true.
    fn split_if_mixed(&mut self, piece: &Piece, detection: &Detection) -> Result<bool> {
        let Some(language) = detection.likeliest().filter(|_| detection.may_be_mixed()) else { return Ok(false) };
        let shortest = if self.last_firm == Some(language) { TURN_IN_SAME_LANGUAGE } else { TURN };
        let Some([first, second]) = piece.turns(shortest) else { return Ok(false) };
        let mut sides = [self.begin(first)?, self.begin(second)?];
        let mut is_mixed = false;
        for side in &mut sides {
            let own = Self::detection_of(&mut self.recognizer, side)?;
            is_mixed |= own.is_some_and(|own| own.firm().is_some() && own.rules_out(language));
        }
        if is_mixed {
            for side in sides.into_iter().rev() {
                self.pending.push_front(side);
            }
        }
        Ok(is_mixed)
    }

    /// The language in which to transcribe a piece: its own, or a neighbour's if it is short or the model is unsure.
    fn language_of(&mut self, piece: &Piece, detection: &Detection) -> Result<Option<Language>> {
        let mut language = detection.likeliest();
        if language.is_some() && language != self.last_firm && !detection.is_sure() {
            let may_wait = !self.cutter.decoder().is_stream() || detection.seconds < LONG_SECONDS;
            let ahead = if may_wait { self.look_ahead(piece.time(usize::MAX) + LOOKAHEAD)? } else { Vec::new() };
            self.detected.add_detection(detection);
            // If no neighbour is firm either, the unsure pieces decide together.
            let mut votes = self.detected.clone();
            for detection in &ahead {
                votes.add_detection(detection);
            }
            let next_firm = ahead.last().and_then(Detection::firm);
            language = detection.between(self.last_firm, next_firm).or_else(|| detection.between(votes.winner(), None));
        }
        if language.is_some() && language == detection.firm() {
            self.last_firm = language;
        }
        Ok(language)
    }

    /// The detections of the next pieces with speech that start before `limit`, up to the first that is firm.
    fn look_ahead(&mut self, limit: f64) -> Result<Vec<Detection>> {
        let mut detections = Vec::new();
        for index in 0.. {
            while index == self.pending.len() && self.ending.is_none() && self.cutter.position() < limit {
                self.cut()?;
            }
            let Some(next) = self.pending.get_mut(index).filter(|next| next.piece.time(0) < limit) else { break };
            detections.extend(Self::detection_of(&mut self.recognizer, next)?);
            if detections.last().and_then(Detection::firm).is_some() {
                break;
            }
        }
        Ok(detections)
    }

    fn take_whole(&mut self, qwen: &Qwen, piece: &Piece, attempt: &Attempt) -> Result<()> {
        if self.split_if_cut(piece, attempt)? {
            return Ok(());
        }
        let ids = qwen.split(attempt.ids()).1;
        let text = qwen::without_loops(&self.recognizer.text(ids));
        self.transcript.output_ids.extend(&attempt.heard.ids);
        self.add(piece, attempt, &Stretch { start: 0, end: None, ids }, &text);
        self.warn_if_cut(piece, attempt);
        Ok(())
    }

    /// Whisper may stop before the end of a piece. What it left is then a piece of its own.
    fn take_timed(&mut self, whisper: &Whisper, piece: &Piece, attempt: &Attempt) -> Result<()> {
        if self.recognizer.is_silent(piece, attempt) || self.recognizer.loops_on_noise(attempt) {
            return Ok(());
        }
        let mut stretches = whisper.stretches(attempt.ids());
        // It was padded with silence, for which the model may have made something up.
        stretches.retain(|stretch| stretch.start < piece.samples.len());
        let has_more = whisper.promises_more(attempt.ids()) || stretches.last().is_some_and(|last| last.end.is_none());
        let closed = stretches.iter().rev().find_map(|stretch| stretch.end).filter(|&end| end >= RATE);
        let rest = closed.filter(|_| !self.hit_users_limit(attempt)).and_then(|end| piece.rest(end, has_more));
        if rest.is_none() && self.split_if_cut(piece, attempt)? {
            return Ok(());
        }
        self.transcript.output_ids.extend(&attempt.heard.ids);
        if !stretches.is_empty() {
            self.transcript.language = self.transcript.language.or(attempt.language.map(|language| language.code));
        }
        for stretch in stretches.iter().filter(|stretch| stretch.end.is_some() || rest.is_none()) {
            self.add(piece, attempt, stretch, &self.recognizer.text(stretch.ids));
        }
        match rest {
            Some(rest) => self.put_back(rest)?,
            None => self.warn_if_cut(piece, attempt),
        }
        Ok(())
    }

    /// Makes a part of the last piece the next piece.
    fn put_back(&mut self, part: Piece) -> Result<()> {
        self.transcript.seconds = part.time(0);
        self.pending.push_front(self.begin(part)?);
        Ok(())
    }

    fn hit_users_limit(&self, attempt: &Attempt) -> bool {
        attempt.reason == StopReason::Length && self.recognizer.settings.max_tokens.is_some()
    }

    /// If a sound attempt ran out of room, puts back the halves of its piece. Returns whether it did.
    fn split_if_cut(&mut self, piece: &Piece, attempt: &Attempt) -> Result<bool> {
        let ran_out = attempt.reason != StopReason::Stop && !self.hit_users_limit(attempt);
        if !ran_out || !self.recognizer.is_sound(attempt) {
            return Ok(false);
        }
        let Some([first, second]) = piece.halves() else { return Ok(false) };
        self.put_back(second)?;
        self.put_back(first)?;
        Ok(true)
    }

    fn warn_if_cut(&mut self, piece: &Piece, attempt: &Attempt) {
        if attempt.reason != StopReason::Stop {
            let start = piece.time(0);
            let end = piece.time(usize::MAX);
            let count = attempt.heard.ids.len();
            let warning = format!("the text from {start:.1} s to {end:.1} s was cut off at {count} tokens");
            self.transcript.warnings.push(warning);
        }
    }

    fn add(&mut self, piece: &Piece, attempt: &Attempt, stretch: &Stretch, text: &str) {
        let text = text.trim();
        if text.is_empty() {
            return;
        }
        let start = piece.time(stretch.start);
        let end = piece.time(stretch.end.unwrap_or(usize::MAX));
        if let Some(language) = attempt.language {
            self.spoken.add(language, (end - start) as f32);
            self.transcript.language = self.spoken.winner().map(|language| language.code);
        }
        let whole = &mut self.transcript.text;
        whole.push_str(if whole.is_empty() { "" } else { super::gap_before(text) });
        whole.push_str(text);
        self.transcript.segments.push(Segment {
            start,
            end,
            text: text.to_owned(),
            language: attempt.language.map(|language| language.code),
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
