//! Attempts at decoding a chunk: builds their requests to the engine, judges the results, and does Whisper's
//! temperature fallback.

use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
};

use flate2::{Compress, Compression, FlushCompress};
use tokenmill_audio::RATE;
use tokenmill_core::{Field, Result, ensure, error};
use tokenmill_engine::{Handle, MediaRole, Request, Sampler, StopReason};
use tokenmill_models::Language;

use super::{
    AsrFamily, Segment, SpeechModel, SpeechSettings, Word,
    clip::Clip,
    detection::Detection,
    mel::HOP,
    qwen::Qwen,
    segmenter::Chunk,
    task::{AsrResult, AsrTask},
    whisper::{Thresholds, Whisper},
    words::{self, WordSpan},
};
use crate::Settings;

/// How much the temperature rises with each fallback.
const TEMPERATURE_INCREMENT: f32 = 0.2;

/// Whisper's `compression_ratio_threshold`, above which a text is taken to be a repetition loop.
const COMPRESSION_RATIO_THRESHOLD: f32 = 2.4;

/// Whisper hallucinates likely phrases for noise. So in a chunk with fewer seconds of sound than this, the no-speech
/// probability decides alone.
const LITTLE_SOUND: f32 = 1.0;

/// In a chunk where the VAD found no sound at all, the no-speech probability must be under this.
const NO_SPEECH_IF_STEADY: f32 = 0.1;

/// Speech has more tokens than this per second of sound. A phrase that is hallucinated for a long noise has fewer.
const MIN_TOKENS_PER_SECOND: f32 = 2.0;

/// For noise, Whisper gives no language this probability.
const CLEAR_LANGUAGE: f32 = 0.8;

/// For noise, it often gives none even this probability.
const WEAK_LANGUAGE: f32 = 0.5;

/// With less sound than this, in seconds, a sparse text may be one slow word.
const MUCH_SOUND: f32 = 3.0;

/// Where the language and the text both point to noise, this share of the threshold for no speech is enough.
const SHARE_WITH_EVIDENCE: f32 = 2.0 / 3.0;

/// Qwen3-ASR's audio takes 13 positions a second. The text of fast speech may take this share of that on top.
const TEXT_PER_ROW: f32 = 0.5;

/// Qwen3-ASR's replies end at this length, as in the reference implementation, since by then it is in a loop.
const QWEN_MAX_TOKENS: usize = 512;

/// An attempt that is in the engine.
pub(super) struct Submitted {
    handle: Handle<(AsrResult, StopReason)>,
    clip: Arc<Clip>,
    /// How many rows the clip was expected to have.
    row_count: usize,
    temperature: f32,
    language: Option<Language>,
}

pub(super) struct Attempt {
    pub result: AsrResult,
    pub reason: StopReason,
    pub temperature: f32,
    /// The language that the model was told, or chose.
    pub language: Option<Language>,
    /// How many times smaller its text gets in zlib.
    pub compression_ratio: f32,
    pub loops: bool,
}

impl Attempt {
    pub fn log_probability(&self) -> f32 {
        self.result.log_probabilities.iter().sum::<f32>() / self.result.ids.len().max(1) as f32
    }

    /// The tokens without a final stop token.
    pub fn ids(&self) -> &[u32] {
        &self.result.ids[..self.result.ids.len() - usize::from(self.reason == StopReason::Stop)]
    }
}

/// A model and the settings of one transcript.
pub(super) struct Recognizer {
    pub speech: Arc<SpeechModel>,
    pub settings: SpeechSettings,
    /// The language of every chunk, if the user or the model's config gives one.
    pub language: Option<Language>,
    pub translates: bool,
    /// The most frames in a chunk.
    pub max_frames: usize,
    /// The tokens before the audio, or for Whisper, before the language.
    prefix: Vec<u32>,
    thresholds: Thresholds,
    /// One serves all chunks. A new one for each would fragment the heap, by 30 MiB an hour.
    compressor: Compress,
    is_cancelled: Arc<AtomicBool>,
    /// It is set in a live transcription: the tokens that every attempt starts with. Such attempts have no timestamps.
    pub confirmed: Option<Vec<u32>>,
}

impl Recognizer {
    pub fn new(speech: Arc<SpeechModel>, settings: &SpeechSettings, is_cancelled: Arc<AtomicBool>) -> Result<Self> {
        let prompt = settings.prompt.as_deref().unwrap_or_default().trim();
        if prompt.len() > 1 << 20 {
            return Err(error!(InvalidInput, "the prompt is over the limit of 1 MiB; shorten it").about(Field::Prompt));
        }
        let (known, can_translate) = match &speech.family {
            AsrFamily::Whisper(whisper) => (whisper.known_languages(), whisper.is_multilingual()),
            AsrFamily::Qwen(_) => (Qwen::languages(), false),
        };
        if settings.translate && !can_translate {
            let error = error!(InvalidInput, "this model cannot translate; use a multilingual Whisper");
            return Err(error.about(Field::Translate));
        }
        if settings.word_timestamps && speech.aligner.is_none() {
            let problem = match speech.family {
                AsrFamily::Whisper(_) => "its generation_config.json lists no `alignment_heads` that it has; add those",
                AsrFamily::Qwen(_) => "it has no alignment heads; use a Whisper",
            };
            let error = error!(InvalidInput, "this model cannot tell when each word is spoken, since {problem}");
            return Err(error.about(Field::WordTimestamps));
        }
        let language = settings.spoken()?.map(|spoken| spoken.among(&known)).transpose()?;
        let mut recognizer = Self {
            language: language.or(known.first().copied().filter(|_| known.len() == 1)),
            translates: settings.translate,
            max_frames: speech.shape.max_frames,
            prefix: Vec::new(),
            thresholds: Thresholds::default(),
            compressor: Compress::new(Compression::default(), true),
            settings: settings.clone(),
            speech: speech.clone(),
            is_cancelled,
            confirmed: None,
        };
        let tokenizer = &speech.tokenizer;
        let context = speech.info.context;
        match &speech.family {
            AsrFamily::Whisper(whisper) => {
                let text = if prompt.is_empty() { String::new() } else { format!(" {prompt}") };
                let ids = tokenizer.encode_for_context(&text, context)?;
                let len = ids.len();
                let most = (context / 2).saturating_sub(1);
                if len > most {
                    let error =
                        error!(InvalidInput, "the prompt has {len} tokens, and this model takes {most}; shorten it");
                    return Err(error.about(Field::Prompt));
                }
                let defaults = whisper.defaults(language.is_some() || settings.translate);
                recognizer.language =
                    recognizer.language.or(defaults.language.filter(|_| !settings.asks_for_detection()));
                recognizer.translates |= defaults.translates;
                recognizer.prefix = whisper.prompt(&ids);
                recognizer.thresholds = whisper.thresholds;
            }
            AsrFamily::Qwen(_) => {
                recognizer.prefix = Qwen::before_audio(tokenizer, prompt, context)?;
                let after = Qwen::after_audio(tokenizer, recognizer.language)?;
                recognizer.max_frames = recognizer.frames_beside(recognizer.prefix.len() + after.len())?;
                recognizer.speech.info.check_ids(&after, false)?;
            }
        }
        recognizer.speech.info.check_ids(&recognizer.prefix, false)?;
        Ok(recognizer)
    }

    /// The most frames whose audio and text fit into Qwen3-ASR's context beside a prompt of `len` tokens.
    fn frames_beside(&self, len: usize) -> Result<usize> {
        let context = self.speech.info.context;
        let fits = |&frames: &usize| {
            let rows = self.speech.shape.rows(frames);
            let text = ((rows as f32 * TEXT_PER_ROW) as usize + 8).min(self.settings.max_tokens.unwrap_or(usize::MAX));
            len + rows + text <= context
        };
        (100..=self.speech.shape.max_frames).rfind(fits).ok_or_else(|| {
            error!(
                InvalidInput,
                "the prompt takes {len} of {context} positions, which leaves none for audio; shorten it"
            )
            .about(Field::Prompt)
        })
    }

    /// Whether speech is cut into chunks by Whisper's sequential long-form algorithm, as word timestamps need.
    pub fn is_sequential(&self) -> bool {
        self.settings.word_timestamps && self.confirmed.is_none()
    }

    /// The log-mel spectrogram of a chunk.
    pub fn clip(&self, chunk: &Chunk) -> Arc<Clip> {
        let shape = self.speech.shape;
        let is_qwen = matches!(self.speech.family, AsrFamily::Qwen(_));
        let window = shape.max_frames * HOP;
        let mut mel = self.speech.mel_extractor.log_mel(&chunk.samples, if is_qwen { RATE / 2 } else { window });
        // The sequential long-form algorithm pads the spectrogram with zeros, where a short clip is padded with silence.
        if self.is_sequential() && chunk.start + chunk.samples.len() > window && !chunk.is_steady() {
            mel[chunk.samples.len() / HOP * shape.bins..].fill(0.0);
        }
        Clip::new(mel, shape)
    }

    /// Starts the first attempt at a chunk.
    pub fn begin(&self, chunk: &Chunk, clip: &Arc<Clip>) -> Result<Submitted> {
        // Qwen3-ASR says that there is no speech by naming no language, so it must not be told one for what may be noise.
        let may_be_noise = matches!(self.speech.family, AsrFamily::Qwen(_)) && chunk.is_steady();
        self.submit(chunk, clip, self.language.filter(|_| !may_be_noise), self.settings.temperature)
    }

    /// Makes an attempt in the given language, at the first temperature.
    pub fn redo(&mut self, chunk: &Chunk, clip: &Arc<Clip>, language: Language) -> Result<Attempt> {
        self.receive(chunk, &self.submit(chunk, clip, Some(language), self.settings.temperature)?)
    }

    fn submit(
        &self,
        chunk: &Chunk,
        clip: &Arc<Clip>,
        language: Option<Language>,
        temperature: f32,
    ) -> Result<Submitted> {
        let config = self.speech.generation.clone();
        // A fixed seed keeps transcripts the same from run to run.
        let settings = Settings {
            temperature: Some(temperature),
            seed: Some(temperature.to_bits().into()),
            ..Settings::default()
        };
        let sampler = Sampler::new(settings.sampling(&config.sampling)?, Vec::new(), &[]);
        let mut tokens = self.prefix.clone();
        let mut stop_ids = config.stop_ids.clone();
        let mut rules = None;
        let mut guards_against_early_end = None;
        let mut result = AsrResult::default();
        let row_count = clip.row_count();
        let (item, default_limit) = match &self.speech.family {
            AsrFamily::Whisper(whisper) => {
                let rules = rules.insert(whisper.rules(language, self.translates, self.no_speech_limit(chunk)));
                rules.has_timestamps = self.confirmed.is_none();
                if let Some((confirmed, preamble)) = self.confirmed.as_ref().zip(rules.known_preamble())
                    && !confirmed.is_empty()
                {
                    result.ids = [&[rules.no_timestamps()], &confirmed[..]].concat();
                    result.preamble = preamble;
                    tokens.extend(result.preamble.iter().chain(&result.ids));
                }
                stop_ids.push(whisper.end);
                // For Whisper, Transformers adds the length of the prompt to `max_length`.
                (clip.to_item(0..1, MediaRole::CrossAttention), config.max_length.unwrap_or(usize::MAX))
            }
            AsrFamily::Qwen(qwen) => {
                let placeholders = tokens.len()..tokens.len() + row_count;
                let fits = row_count > 0 && placeholders.end < self.speech.info.context;
                ensure!(fits, Model, "the encoder gave {row_count} rows, which do not fit the context");
                tokens.resize(placeholders.end, qwen.pad);
                tokens.extend(Qwen::after_audio(&self.speech.tokenizer, language)?);
                // A neighbour's language takes a few positions more than were planned for.
                tokens.truncate(self.speech.info.context - 1);
                self.speech.info.check_ids(&qwen.ends, false)?;
                stop_ids.extend(&qwen.ends);
                guards_against_early_end = self.speech.info.coreml.map(|_| qwen.clone());
                let limit =
                    config.max_length.map_or(QWEN_MAX_TOKENS, |length| length.saturating_sub(tokens.len()).max(1));
                (clip.to_item(placeholders, MediaRole::Causal), limit)
            }
        };
        let task = AsrTask {
            max_tokens: self.settings.max_tokens.or(config.max_new_tokens).unwrap_or(default_limit),
            tokens: tokens.clone(),
            guards_against_early_end,
            vocabulary: self.speech.info.vocabulary,
            keeps_queries: self.settings.word_timestamps,
            prefilled: result.preamble.len() + result.ids.len(),
            result,
            masked: Vec::new(),
            is_cancelled: self.is_cancelled.clone(),
            sampler,
            config,
            rules,
            stop_ids,
        };
        let request = Request { media: [item].into(), ..Request::uncached(tokens) };
        Ok(Submitted {
            handle: self.speech.engine.submit(request, task),
            clip: clip.clone(),
            row_count,
            temperature,
            language,
        })
    }

    /// Waits for an attempt.
    pub fn receive(&mut self, chunk: &Chunk, submitted: &Submitted) -> Result<Attempt> {
        let Submitted { ref handle, ref clip, row_count, temperature, language } = *submitted;
        let outcome = handle.recv();
        if clip.row_count() != row_count {
            // The prompt had the wrong number of placeholders.
            return self.receive(chunk, &self.submit(chunk, clip, language, temperature)?);
        }
        let (result, reason) = outcome?;
        if reason == StopReason::Cancelled {
            return Err(error!(Runtime, "the engine gave no transcript; load the model again").public());
        }
        // The timestamps of a loop all differ, so they would hide it.
        let text = match &self.speech.family {
            AsrFamily::Whisper(whisper) => self.text(&whisper.without_timestamps(&result.ids)),
            AsrFamily::Qwen(_) => self.text(&result.ids),
        };
        let compression_ratio = self.compression_ratio(text.as_bytes());
        let loops = match self.thresholds.token_compression {
            // Transformers compresses the token ids, each in as few bytes as the vocabulary allows.
            Some(most) => {
                let width = self.speech.info.vocabulary.ilog2() as usize / 8 + 1;
                let bytes = result.ids.iter().flat_map(|id| id.to_le_bytes().into_iter().take(width));
                self.compression_ratio(&Vec::from_iter(bytes)) > most
            }
            None => compression_ratio > COMPRESSION_RATIO_THRESHOLD,
        };
        let mut attempt = Attempt { result, reason, temperature, language, compression_ratio, loops };
        attempt.language = language.or_else(|| self.detection(&attempt, 0.0).most_likely());
        Ok(attempt)
    }

    fn compression_ratio(&mut self, bytes: &[u8]) -> f32 {
        let mut compressed = Vec::with_capacity(2 * bytes.len() + 64);
        self.compressor.reset();
        let outcome = self.compressor.compress_vec(bytes, &mut compressed, FlushCompress::Finish);
        bytes.len() as f32 / outcome.map_or(0, |_| compressed.len()).max(1) as f32
    }

    pub fn text(&self, ids: &[u32]) -> String {
        let bytes = Vec::from_iter(ids.iter().flat_map(|&id| self.speech.tokenizer.reply_bytes(id, false)));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// For each of an attempt's tokens, the sample of the chunk at which it ends. There are none without word timestamps.
    pub fn token_times(&self, chunk: &Chunk, clip: &Clip, attempt: &Attempt) -> Result<Vec<usize>> {
        let Some(aligner) = &self.speech.aligner else { return Ok(Vec::new()) };
        aligner.token_times(clip.encoder_output(), &attempt.result.queries, chunk.samples.len())
    }

    /// The words among some of an attempt's tokens, each with the indices of its own.
    pub fn words(
        &self,
        chunk: &Chunk,
        attempt: &Attempt,
        tokens: Range<usize>,
        token_times: &[usize],
    ) -> Vec<(Word, Range<usize>)> {
        let Some(&last_time) = token_times.last() else { return Vec::new() };
        let start_of = |token: usize| {
            chunk.time(token.checked_sub(1).map_or(0, |before| *token_times.get(before).unwrap_or(&last_time)))
        };
        let language = if self.translates { None } else { attempt.language.map(|language| language.code) };
        let bytes =
            attempt.ids()[tokens.clone()].iter().map(|&id| self.speech.tokenizer.reply_bytes(id, false).to_vec());
        let timed = |WordSpan { text, tokens: own }| {
            let own = tokens.start + own.start..tokens.start + own.end;
            (Word { text, start: start_of(own.start), end: start_of(own.end) }, own)
        };
        words::group(bytes, language).into_iter().filter(|span| !span.text.trim().is_empty()).map(timed).collect()
    }

    /// A segment with these words, if there are any, and otherwise these times.
    pub fn to_segment(attempt: &Attempt, [start, end]: [f64; 2], text: &str, ids: &[u32], words: Vec<Word>) -> Segment {
        Segment {
            start: words.first().map_or(start, |word| word.start),
            end: words.last().map_or(end, |word| word.end),
            text: text.trim().to_owned(),
            language: attempt.language.map(|language| language.code),
            ids: ids.to_vec(),
            temperature: attempt.temperature,
            log_probability: attempt.log_probability(),
            compression_ratio: attempt.compression_ratio,
            no_speech_probability: attempt.result.no_speech_probability,
            words,
        }
    }

    /// What an attempt that was told no language detected, in a chunk with so many seconds of sound.
    pub fn detection(&self, attempt: &Attempt, seconds: f32) -> Detection {
        let probabilities = match &self.speech.family {
            AsrFamily::Whisper(whisper) => {
                whisper.known_languages().into_iter().zip(attempt.result.languages.iter().copied()).collect()
            }
            AsrFamily::Qwen(qwen) => {
                let head = qwen.split(attempt.ids()).0;
                let probability = libm::expf(attempt.result.log_probabilities[..head.len()].iter().sum());
                let language = Language::find(Qwen::language_name(&self.text(head)));
                Vec::from_iter(language.map(|language| (language, probability)))
            }
        };
        Detection { probabilities, seconds }
    }

    /// The probability of no speech above which Whisper's text for a chunk is dropped, however likely that text is.
    fn no_speech_limit(&self, chunk: &Chunk) -> f32 {
        match chunk.sound_after(0) {
            _ if chunk.is_steady() => self.thresholds.no_speech.min(NO_SPEECH_IF_STEADY),
            ..LITTLE_SOUND => self.thresholds.no_speech,
            _ => 1.0,
        }
    }

    /// Whether the model found no speech in the chunk.
    pub fn is_silent(&self, chunk: &Chunk, attempt: &Attempt) -> bool {
        match &self.speech.family {
            AsrFamily::Whisper(whisper) => self.is_noise(whisper, chunk, attempt),
            AsrFamily::Qwen(qwen) => self.text(qwen.split(attempt.ids()).1).trim().is_empty(),
        }
    }

    /// OpenAI's rule, that the text must also be unlikely, lets through the stock phrases that Whisper gives for noise.
    fn is_noise(&self, whisper: &Whisper, chunk: &Chunk, attempt: &Attempt) -> bool {
        let no_speech = attempt.result.no_speech_probability;
        if no_speech > self.no_speech_limit(chunk) || (chunk.is_steady() && !self.is_acceptable(attempt)) {
            return true;
        }
        let tokens = whisper.timed_texts(attempt.ids()).iter().map(|timed| timed.ids.len()).sum::<usize>();
        let is_sparse = (tokens as f32) < MIN_TOKENS_PER_SECOND * chunk.sound_after(0);
        let is_unlikely = attempt.log_probability() < self.thresholds.log_probability;
        // A model of English alone gives no probability of a language.
        let language = attempt.result.languages.iter().copied().max_by(f32::total_cmp);
        let is_clear = language.is_some_and(|probability| probability >= CLEAR_LANGUAGE);
        let is_weak = language.is_some_and(|probability| probability < WEAK_LANGUAGE);
        if no_speech > self.thresholds.no_speech && (is_unlikely || (is_sparse && !is_clear)) {
            return true;
        }
        let is_stock_phrase = is_sparse && chunk.sound_after(0) >= MUCH_SOUND && language.is_some() && !is_clear;
        no_speech > SHARE_WITH_EVIDENCE * self.thresholds.no_speech && (is_stock_phrase || (is_weak && attempt.loops))
    }

    /// Whether Whisper's best attempt is a loop on what it doubts is speech, as it is for a row of beeps.
    pub fn loops_on_noise(&self, best: &Attempt) -> bool {
        best.loops && best.result.no_speech_probability > self.thresholds.no_speech
    }

    /// Whether an attempt is likely enough, and does not loop.
    pub fn is_acceptable(&self, attempt: &Attempt) -> bool {
        !attempt.loops && attempt.log_probability() >= self.thresholds.log_probability
    }

    /// Tries higher temperatures until an attempt is acceptable. If none is, the likeliest that does not loop is kept.
    pub fn fall_back(&mut self, chunk: &Chunk, clip: &Arc<Clip>, mut best: Attempt) -> Result<Attempt> {
        let rank = |attempt: &Attempt| (!attempt.loops, attempt.log_probability());
        let SpeechSettings { temperature: first, no_fallback, .. } = self.settings;
        let steps = (1..).map(|step| first + step as f32 * TEMPERATURE_INCREMENT);
        for temperature in steps.take_while(|&temperature| temperature < 1.01 && !no_fallback) {
            if self.is_acceptable(&best) || self.is_silent(chunk, &best) {
                break;
            }
            let attempt = self.receive(chunk, &self.submit(chunk, clip, best.language, temperature)?)?;
            if rank(&attempt) > rank(&best) {
                best = attempt;
            }
        }
        Ok(best)
    }
}
