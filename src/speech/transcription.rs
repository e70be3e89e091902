//! Long-form transcription: takes the chunks in turn, decides the language of each, and turns its tokens into segments.

use std::{collections::VecDeque, fmt, sync::Arc};

use tokenmill_audio::{Decoder, RATE};
use tokenmill_core::{Error, Result};
use tokenmill_engine::StopReason;
use tokenmill_models::{Language, gap_before};

use super::{
    AsrFamily, Segment, SpeechModel, SpeechSettings, Transcript,
    attempt::{Attempt, Recognizer, Submitted},
    clip::Clip,
    detection::{Detection, Votes},
    qwen::{self, Qwen},
    segmenter::{Chunk, Cut, Segmenter},
    whisper::{TimedText, Whisper},
};

/// The chunks that are decoded side by side, so that each read of the weights serves both. With more, a long recording
/// would take more memory than one of a minute.
const PARALLEL_CHUNKS: usize = 2;

/// How far past an unsure chunk its next neighbour may start, in seconds.
const LOOKAHEAD_SECONDS: f64 = 60.0;

/// In a stream, a chunk with this many seconds of sound does not wait for the audio of its next neighbour.
const LONG_SECONDS: f32 = 5.0;

/// The shortest pause at which a change of language is looked for, in frames. Looking costs two more attempts, so a
/// chunk in the language of the one before needs the longer pause.
const MIN_TURN_PAUSE: usize = 30;
const MIN_TURN_PAUSE_IN_SAME_LANGUAGE: usize = 100;

/// A chunk and the first attempt at it.
struct Pending {
    chunk: Chunk,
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
    segmenter: Segmenter,
    pending: VecDeque<Pending>,
    /// The language of the last chunk whose detection was reliable.
    last_reliable: Option<Language>,
    /// What was detected in the unsure chunks so far.
    detected: Votes,
    /// The seconds that were transcribed in each language.
    spoken: Votes,
    /// How the audio ended, once it has.
    ending: Option<Result<()>>,
    transcript: Transcript,
    has_warned_of_damage: bool,
    /// The segments that have been handed out.
    delivered: usize,
    failure: Option<Error>,
}

impl Transcription {
    pub(crate) fn new(speech: Arc<SpeechModel>, mut decoder: Decoder, settings: &SpeechSettings) -> Result<Self> {
        let recognizer = Recognizer::new(speech, settings, decoder.is_cancelled.clone())?;
        decoder.select(settings.track)?;
        Ok(Self {
            segmenter: Segmenter::new(decoder, recognizer.max_frames, recognizer.is_sequential()),
            transcript: Transcript {
                language: recognizer.language.map(|language| language.code),
                is_translation: recognizer.translates,
                ..Transcript::default()
            },
            recognizer,
            pending: VecDeque::new(),
            last_reliable: None,
            detected: Votes::default(),
            spoken: Votes::default(),
            ending: None,
            has_warned_of_damage: false,
            delivered: 0,
            failure: None,
        })
    }

    /// The length of the audio in seconds, if its file declares one. [`Transcript::seconds`] is how far the work has come.
    pub fn seconds(&self) -> Option<f64> {
        self.segmenter.decoder().seconds()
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

    fn begin(&self, chunk: Chunk) -> Result<Pending> {
        let clip = self.recognizer.clip(&chunk);
        Ok(Pending { submitted: self.recognizer.begin(&chunk, &clip)?, attempt: None, chunk, clip })
    }

    fn can_cut(&self) -> bool {
        self.ending.is_none() && !self.pending.back().is_some_and(|last| last.chunk.is_open)
    }

    /// Cuts off the next stretch of audio, and submits it unless it is silence.
    fn cut(&mut self) -> Result<()> {
        match self.segmenter.next() {
            Ok(Cut::Chunk(chunk)) => self.pending.push_back(self.begin(chunk)?),
            Ok(Cut::Silence) => {}
            Ok(Cut::End) => self.ending = Some(Ok(())),
            Err(error) => self.ending = Some(Err(error)),
        }
        Ok(())
    }

    /// Deals with the next chunk. Returns false if there is none.
    fn advance(&mut self) -> Result<bool> {
        // A stream may be slow to bring a second chunk.
        let most = if self.segmenter.decoder().is_stream() { 1 } else { PARALLEL_CHUNKS };
        while self.can_cut() && self.pending.len() < most {
            self.cut()?;
        }
        self.warn_of_damage();
        let Some(Pending { chunk, clip, submitted, attempt }) = self.pending.pop_front() else {
            self.transcript.seconds = self.segmenter.position();
            // An error that ended the audio is reported once.
            if let Some(Err(error)) = self.ending.replace(Ok(())) {
                return Err(error);
            }
            return Ok(false);
        };
        let mut attempt = match attempt {
            Some(attempt) => attempt,
            None => self.recognizer.receive(&chunk, &submitted)?,
        };
        if !self.recognizer.is_silent(&chunk, &attempt) {
            let mut language = self.recognizer.language;
            if language.is_none() {
                let detection = self.recognizer.detection(&attempt, chunk.sound_after(0));
                if self.split_if_mixed(&chunk, &detection)? {
                    return Ok(true);
                }
                language = self.language_of(&chunk, &detection)?;
            }
            if let Some(language) = language.filter(|_| language != attempt.language) {
                attempt = self.recognizer.redo(&chunk, &clip, language)?;
            }
        }
        self.transcript.seconds = chunk.time(usize::MAX);
        match &self.recognizer.speech.clone().family {
            AsrFamily::Whisper(whisper) => {
                let best = self.recognizer.fall_back(&chunk, &clip, attempt)?;
                self.add_timed(whisper, &chunk, &clip, &best)?;
            }
            AsrFamily::Qwen(qwen) => self.add_untimed(qwen, &chunk, &attempt)?,
        }
        Ok(true)
    }

    fn warn_of_damage(&mut self) {
        if let Some(time) = self.segmenter.decoder().first_damage()
            && !self.has_warned_of_damage
        {
            self.has_warned_of_damage = true;
            self.transcript
                .warnings
                .push(format!("the audio is damaged, first at {time:.1} s, so words may be missing"));
        }
    }

    /// Waits for the first attempt at a pending chunk. Returns what it detected, unless it found no speech.
    fn detection_of(recognizer: &mut Recognizer, pending: &mut Pending) -> Result<Option<Detection>> {
        let attempt = match pending.attempt.take() {
            Some(attempt) => attempt,
            None => recognizer.receive(&pending.chunk, &pending.submitted)?,
        };
        let attempt = pending.attempt.insert(attempt);
        let has_speech = !recognizer.is_silent(&pending.chunk, attempt);
        Ok(has_speech.then(|| recognizer.detection(attempt, pending.chunk.sound_after(0))))
    }

    /// The model may be unsure because a chunk has two languages. If one side of its longest pause is clearly not in
    /// the language of the whole, this puts back both sides, and returns true.
    fn split_if_mixed(&mut self, chunk: &Chunk, detection: &Detection) -> Result<bool> {
        let Some(language) = detection.most_likely().filter(|_| detection.may_be_mixed()) else { return Ok(false) };
        let shortest =
            if self.last_reliable == Some(language) { MIN_TURN_PAUSE_IN_SAME_LANGUAGE } else { MIN_TURN_PAUSE };
        let Some([first, second]) = chunk.turns(shortest) else { return Ok(false) };
        let mut sides = [self.begin(first)?, self.begin(second)?];
        let mut is_mixed = false;
        for side in &mut sides {
            let own = Self::detection_of(&mut self.recognizer, side)?;
            is_mixed |= own.is_some_and(|own| own.reliable().is_some() && own.rules_out(language));
        }
        if is_mixed {
            for side in sides.into_iter().rev() {
                self.pending.push_front(side);
            }
        }
        Ok(is_mixed)
    }

    /// The language in which to transcribe a chunk: its own, or a neighbour's if it is short or the model is unsure.
    fn language_of(&mut self, chunk: &Chunk, detection: &Detection) -> Result<Option<Language>> {
        let mut language = detection.most_likely();
        if language.is_some() && language != self.last_reliable && !detection.is_sure() {
            let may_wait = !self.segmenter.decoder().is_stream() || detection.seconds < LONG_SECONDS;
            let may_wait = may_wait && !chunk.is_open;
            let ahead =
                if may_wait { self.look_ahead(chunk.time(usize::MAX) + LOOKAHEAD_SECONDS)? } else { Vec::new() };
            self.detected.add_detection(detection);
            // If no neighbour is reliable either, the unsure chunks decide together.
            let mut votes = self.detected.clone();
            for detection in &ahead {
                votes.add_detection(detection);
            }
            let next_reliable = ahead.last().and_then(Detection::reliable);
            language = detection
                .between(self.last_reliable, next_reliable)
                .or_else(|| detection.between(votes.winner(), None));
        }
        if language.is_some() && language == detection.reliable() {
            self.last_reliable = language;
        }
        Ok(language)
    }

    /// The detections of the next chunks with speech that start before `limit`, up to the first that is reliable.
    fn look_ahead(&mut self, limit: f64) -> Result<Vec<Detection>> {
        let mut detections = Vec::new();
        for index in 0.. {
            while index == self.pending.len() && self.can_cut() && self.segmenter.position() < limit {
                self.cut()?;
            }
            let Some(next) = self.pending.get_mut(index).filter(|next| next.chunk.time(0) < limit) else { break };
            detections.extend(Self::detection_of(&mut self.recognizer, next)?);
            if detections.last().and_then(Detection::reliable).is_some() {
                break;
            }
        }
        Ok(detections)
    }

    /// Adds the text of Qwen3-ASR, which has no timestamps, as one segment.
    fn add_untimed(&mut self, qwen: &Qwen, chunk: &Chunk, attempt: &Attempt) -> Result<()> {
        if self.split_if_truncated(chunk, attempt)? {
            return Ok(());
        }
        let ids = qwen.split(attempt.ids()).1;
        let text = qwen::without_loops(&self.recognizer.text(ids));
        self.transcript.output_ids.extend(&attempt.result.ids);
        self.add_segment(chunk, attempt, &TimedText { start: 0, end: None, ids, first: 0 }, &text, &[]);
        self.warn_if_truncated(chunk, attempt);
        Ok(())
    }

    /// Adds a segment for each pair of Whisper's timestamps. If it stopped before the end of the chunk, the rest
    /// becomes a chunk of its own.
    fn add_timed(&mut self, whisper: &Whisper, chunk: &Chunk, clip: &Clip, attempt: &Attempt) -> Result<()> {
        if self.recognizer.is_silent(chunk, attempt) || self.recognizer.loops_on_noise(attempt) {
            return Ok(());
        }
        let mut timed_texts = whisper.timed_texts(attempt.ids());
        // The chunk was padded with silence, for which the model may have hallucinated text.
        timed_texts.retain(|timed| timed.start < chunk.samples.len());
        let has_more =
            whisper.promises_more(attempt.ids()) || timed_texts.last().is_some_and(|last| last.end.is_none());
        let closed = timed_texts.iter().rev().find_map(|timed| timed.end).filter(|&end| end >= RATE);
        let rest = closed.filter(|_| !self.hit_users_limit(attempt)).and_then(|end| self.rest_of(chunk, end, has_more));
        if rest.is_none() && self.split_if_truncated(chunk, attempt)? {
            return Ok(());
        }
        self.transcript.output_ids.extend(&attempt.result.ids);
        if !timed_texts.is_empty() {
            self.transcript.language = self.transcript.language.or(attempt.language.map(|language| language.code));
        }
        let mut token_times = self.recognizer.token_times(chunk, clip, attempt)?;
        if let Some(rest) = &rest {
            // The alignment runs to the end of the chunk, so the last word would overlap those of the rest.
            for time in &mut token_times {
                *time = (rest.start - chunk.start).min(*time);
            }
        }
        for timed in timed_texts.iter().filter(|timed| timed.end.is_some() || rest.is_none()) {
            self.add_segment(chunk, attempt, timed, &self.recognizer.text(timed.ids), &token_times);
        }
        match rest {
            Some(rest) if rest.is_open => {
                self.transcript.seconds = rest.time(0);
                self.segmenter.rewind(rest);
            }
            Some(rest) => self.put_back(rest)?,
            None => self.warn_if_truncated(chunk, attempt),
        }
        Ok(())
    }

    /// What is left to decode of a chunk whose last whole segment ends at the sample `end`.
    fn rest_of(&self, chunk: &Chunk, end: usize, has_more: bool) -> Option<Chunk> {
        let rest = chunk.rest(end, has_more || chunk.is_open);
        // The sequential algorithm goes on from that very sample.
        if self.recognizer.is_sequential() && has_more && (chunk.is_open || rest.is_some()) {
            Some(chunk.after(end))
        } else {
            rest
        }
    }

    /// Makes a part of the last chunk the next chunk.
    fn put_back(&mut self, part: Chunk) -> Result<()> {
        self.transcript.seconds = part.time(0);
        self.pending.push_front(self.begin(part)?);
        Ok(())
    }

    fn hit_users_limit(&self, attempt: &Attempt) -> bool {
        attempt.reason == StopReason::Length && self.recognizer.settings.max_tokens.is_some()
    }

    /// If an acceptable attempt ran out of room, puts back the halves of its chunk. Returns whether it did.
    fn split_if_truncated(&mut self, chunk: &Chunk, attempt: &Attempt) -> Result<bool> {
        let ran_out = attempt.reason != StopReason::Stop && !self.hit_users_limit(attempt);
        if !ran_out || !self.recognizer.is_acceptable(attempt) {
            return Ok(false);
        }
        let Some([first, second]) = chunk.halves() else { return Ok(false) };
        self.put_back(second)?;
        self.put_back(first)?;
        Ok(true)
    }

    fn warn_if_truncated(&mut self, chunk: &Chunk, attempt: &Attempt) {
        if attempt.reason != StopReason::Stop {
            let start = chunk.time(0);
            let end = chunk.time(usize::MAX);
            let count = attempt.result.ids.len();
            let warning = format!("the text from {start:.1} s to {end:.1} s was cut off at {count} tokens");
            self.transcript.warnings.push(warning);
        }
    }

    fn add_segment(&mut self, chunk: &Chunk, attempt: &Attempt, timed: &TimedText, text: &str, token_times: &[usize]) {
        let text = text.trim();
        if text.is_empty() {
            return;
        }
        let start = chunk.time(timed.start);
        let end = chunk.time(timed.end.unwrap_or(usize::MAX));
        if let Some(language) = attempt.language {
            self.spoken.add(language, (end - start) as f32);
            self.transcript.language = self.spoken.winner().map(|language| language.code);
        }
        let whole = &mut self.transcript.text;
        whole.push_str(if whole.is_empty() { "" } else { gap_before(text) });
        whole.push_str(text);
        let words = self.recognizer.words(chunk, attempt, timed.first..timed.first + timed.ids.len(), token_times);
        let words = words.into_iter().map(|(word, _)| word).collect();
        self.transcript.segments.push(Recognizer::to_segment(attempt, [start, end], text, timed.ids, words));
    }
}

impl Iterator for Transcription {
    type Item = Result<Segment>;

    fn next(&mut self) -> Option<Result<Segment>> {
        while self.delivered == self.transcript.segments.len() {
            if self.failure.is_some() {
                return None;
            }
            match self.advance() {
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
