//! Speech recognition (ASR). Voice activity detection (VAD) splits the audio into chunks. Each chunk is a request to
//! the engine, with its log-mel spectrogram as the encoder input.

mod alignment;
mod attempt;
mod clip;
mod detection;
mod generation_config;
mod live;
mod mel;
mod qwen;
mod segmenter;
mod task;
mod transcription;
mod vad;
mod whisper;
mod words;

use std::{fmt, io::Read, path::Path, sync::Arc};

use derive_setters::Setters;
use serde_json::Value;
use tokenmill_audio::Decoder;
use tokenmill_core::{AudioShape, Field, Result, ensure, error};
use tokenmill_cpu::CpuDevice;
use tokenmill_engine::Engine;
use tokenmill_models::{AlignmentHeads, Language};
use tokenmill_text::TextProcessor;

use crate::{Canceller, info::CurrentInfo};
use alignment::Aligner;
use generation_config::{AsrGenerationConfig, Keys};
pub use live::LiveTranscription;
use mel::MelExtractor;
use qwen::Qwen;
pub use transcription::Transcription;
use whisper::Whisper;

/// The hub name of a small speech model that is good enough to try things with.
pub const DEFAULT_SPEECH_MODEL: &str = "openai/whisper-base";

/// Sound in any of the usual formats, which is decoded as it is transcribed. Its content decides the format.
pub struct Audio(pub(crate) Decoder);

impl Audio {
    /// Opens a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Decoder::open(path.as_ref()).map(Self)
    }

    /// Takes the contents of a file. Errors call it `name`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static, name: &str) -> Result<Self> {
        Decoder::from_bytes(bytes, name).map(Self)
    }

    /// Reads a stream, such as a pipe. Errors call it `name`.
    pub fn from_reader(reader: impl Read + Send + 'static, name: &str) -> Result<Self> {
        Decoder::from_reader(reader, name).map(Self)
    }

    /// Takes the samples of one channel, from -1 to 1, with so many to a second.
    pub fn from_samples(samples: Vec<f32>, rate: u32) -> Result<Self> {
        Decoder::from_samples(samples, rate).map(Self)
    }

    /// The length in seconds, if its file declares one and has a single sound track.
    pub fn seconds(&self) -> Option<f64> {
        self.0.seconds()
    }

    /// Something that cancels the transcription of this audio from any thread, even while
    /// [`Model::transcribe`](crate::Model::transcribe) still looks for a sound track. The transcription then ends with an
    /// error.
    pub fn canceller(&self) -> Canceller {
        Canceller::of_transcription(self.0.is_cancelled.clone())
    }
}

impl fmt::Debug for Audio {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Audio").field("seconds", &self.0.seconds()).finish_non_exhaustive()
    }
}

/// Settings for one transcript. Start from [`SpeechSettings::default`] and set the fields that you need.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct SpeechSettings {
    /// The language that is spoken, as a code such as `de` or a name such as `German`. `auto` detects it for each
    /// chunk.
    ///
    /// The default is the language in the model's `generation_config.json`, and otherwise `auto`.
    #[setters(into)]
    pub language: Option<String>,
    /// Text that the model sees before each chunk, such as names or jargon that it should spell right.
    #[setters(into)]
    pub prompt: Option<String>,
    /// Writes English, whatever is spoken. Only a multilingual Whisper can. One whose config says so always does.
    pub translate: bool,
    /// The temperature of the first attempt at each chunk, from 0 to 1. 0 is greedy.
    pub temperature: f32,
    /// Keeps Whisper's first attempt even if it loops or is unlikely, where the default is temperature fallback.
    pub no_fallback: bool,
    /// The most tokens for each chunk of up to 30 seconds. The rest of a chunk that needs more is lost, with a warning.
    pub max_tokens: Option<usize>,
    /// The sound track to take from a file that has several, counted from 0.
    ///
    /// The default is the track that the file flags as default. If there is none, or it is silent, the others are mixed.
    pub track: Option<usize>,
    /// Gives each segment its [words](Segment::words), and makes its times those of its first and last. It needs a Whisper.
    pub word_timestamps: bool,
}

impl SpeechSettings {
    /// Checks what can be checked without a model. Transcribing does this too.
    pub fn validate(&self) -> Result<()> {
        let temperature = self.temperature;
        ensure!((0.0..=1.0).contains(&temperature), InvalidInput, "temperature must be from 0 to 1, not {temperature}");
        ensure!(self.max_tokens != Some(0), InvalidInput, "max-tokens must be at least 1");
        self.spoken().map(drop)
    }

    fn asks_for_detection(&self) -> bool {
        self.language.as_deref().is_some_and(|text| text.eq_ignore_ascii_case("auto"))
    }

    fn spoken(&self) -> Result<Option<Language>> {
        let given = self.language.as_deref().filter(|text| !text.trim().is_empty() && !self.asks_for_detection());
        let unknown = |text: &str| {
            let text = String::from_iter(text.chars().take(40));
            error!(InvalidInput, "language {text:?} is unknown; give a code such as de, or a name such as German")
                .about(Field::Language)
        };
        given.map(|text| Language::find(text).ok_or_else(|| unknown(text))).transpose()
    }
}

/// A stretch of speech: about a sentence from Whisper, and a whole chunk from Qwen3-ASR, which gives no times.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// When it begins, in seconds.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// What was said, without white space around it.
    pub text: String,
    /// The code of the language that the model took the speech to be in, if it named one.
    pub language: Option<&'static str>,
    /// The tokens of the text.
    pub ids: Vec<u32>,
    /// The temperature at which its chunk was decoded, after any fallback.
    pub temperature: f32,
    /// The mean logprob of the tokens of its chunk (`avg_logprob` in Whisper).
    pub log_probability: f32,
    /// How many times smaller the text of its chunk gets in zlib. A loop gives more than 2.4.
    pub compression_ratio: f32,
    /// Whisper's probability that its chunk has no speech.
    pub no_speech_probability: f32,
    /// Its words with their times, if [those were asked for](SpeechSettings::word_timestamps).
    pub words: Vec<Word>,
}

/// A word with its punctuation. In a script without spaces, it is a character or a few.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Word {
    /// The word, after the space that comes before it, if one does.
    pub text: String,
    /// When it begins, in seconds.
    pub start: f64,
    /// When it ends.
    pub end: f64,
}

/// What was said.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// The text of all the segments.
    pub text: String,
    /// The code of the language that was given, or of the one that is spoken longest, such as `en`.
    pub language: Option<&'static str>,
    /// Whether the text is a translation into English.
    pub is_translation: bool,
    /// The segments in order.
    pub segments: Vec<Segment>,
    /// Every token that was kept, with timestamps and stop tokens.
    pub output_ids: Vec<u32>,
    /// How much of the audio this covers, in seconds.
    pub seconds: f64,
    /// Where text may be missing, a sentence each. Show these to the user.
    pub warnings: Vec<String>,
}

enum AsrFamily {
    Whisper(Arc<Whisper>),
    Qwen(Arc<Qwen>),
}

/// What a speech model has beside its engine and its tokenizer.
pub(crate) struct SpeechParts {
    pub shape: AudioShape,
    pub alignment_heads: Option<AlignmentHeads>,
    /// It is set for a model that is a single file.
    pub generation_config: Option<Value>,
    pub cpu: CpuDevice,
}

/// A loaded speech model.
pub(crate) struct SpeechModel {
    engine: Arc<Engine>,
    tokenizer: TextProcessor,
    info: Arc<CurrentInfo>,
    shape: AudioShape,
    mel_extractor: MelExtractor,
    generation: Arc<AsrGenerationConfig>,
    family: AsrFamily,
    /// It is set for a Whisper with alignment heads.
    aligner: Option<Aligner>,
}

impl SpeechModel {
    pub fn new(
        engine: Arc<Engine>,
        tokenizer: TextProcessor,
        info: Arc<CurrentInfo>,
        parts: SpeechParts,
    ) -> Result<Self> {
        let folder = &info.path;
        let SpeechParts { shape, alignment_heads, generation_config, cpu } = parts;
        let keys = match generation_config {
            Some(values) => Keys::of_file(values, folder, info.vocabulary),
            None => Keys::for_generation(folder, info.vocabulary)?,
        };
        let generation = Arc::new(AsrGenerationConfig::new(&keys)?);
        let family = match info.family {
            "whisper" => AsrFamily::Whisper(Arc::new(Whisper::new(folder, &keys, &tokenizer, info.vocabulary)?)),
            _ => AsrFamily::Qwen(Arc::new(Qwen::new(folder, &keys, &tokenizer)?)),
        };
        let aligner = alignment_heads.map(|heads| Aligner::new(heads, shape, cpu));
        Ok(Self {
            engine,
            tokenizer,
            info,
            shape,
            mel_extractor: MelExtractor::new(shape.bins),
            generation,
            family,
            aligner,
        })
    }
}

#[cfg(test)]
mod tests;
