//! `tokenmill transcribe`: writes down what is said in audio files.

mod ffmpeg;
mod format;
mod line_limits;
mod recordings;
mod source_mark;
mod to_files;
mod to_stdout;

use std::{
    cell::OnceCell,
    io::{self, IsTerminal},
    num::NonZero,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokenmill::{DEFAULT_SPEECH_MODEL, LoadOptions, Model, Result, SpeechSettings};
use tokenmill_core::ensure;

use super::profile::show_profile;
use crate::{
    failure::Outcome,
    options::{self, RuntimeArgs},
};
use format::{Format, Formatter};
use line_limits::LineLimits;

#[derive(clap::Args)]
pub struct Args {
    /// Audio or video files, or folders of them; - reads stdin [default: stdin, if something is piped in]
    #[arg(value_name = "AUDIO")]
    files: Vec<PathBuf>,
    /// What to print; JSON is one object on a line for each file
    #[arg(long, default_value = "text", ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Write a file for each recording into this folder, and skip those that have one
    #[arg(short, long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Give the time of each word in JSON, and time subtitles by their words; it needs a Whisper
    #[arg(long)]
    word_timestamps: bool,
    /// The most characters in a line of subtitles, such as 42; it needs a Whisper
    #[arg(long, value_name = "N")]
    max_line_width: Option<NonZero<usize>>,
    /// The most lines in one subtitle, such as 2
    #[arg(long, alias = "max-line-count", value_name = "N", requires = "max_line_width")]
    max_lines: Option<NonZero<usize>>,
    /// Print words while they are spoken, as from a microphone on a pipe; it needs a Whisper
    #[arg(long, conflicts_with = "output_dir")]
    live: bool,
    /// The language that is spoken, such as de or German; auto detects it for each piece [default: the model's own, or auto]
    #[arg(long)]
    language: Option<String>,
    /// The sound track to take, counted from 0 [default: the one flagged as default, or else all, mixed]
    #[arg(long, value_name = "N")]
    track: Option<usize>,
    /// Names, jargon or earlier text, to help the model with its spelling
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Write English, whatever is spoken; it needs a multilingual Whisper
    #[arg(long)]
    translate: bool,
    /// The temperature of the first attempt, from 0 to 1
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,
    /// Never try again at a higher temperature, even if Whisper loops
    #[arg(long)]
    no_fallback: bool,
    /// The most tokens for each piece of up to 30 seconds
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Show the time per op on stderr
    #[arg(long)]
    profile: bool,
    /// A Whisper or Qwen3-ASR model: a Hugging Face folder, a ggml file of whisper.cpp, a Core ML bundle, or a hub name
    #[arg(short, long, default_value = DEFAULT_SPEECH_MODEL, help_heading = "Model")]
    model: PathBuf,
    #[command(flatten)]
    source: options::SourceArgs,
    #[command(flatten)]
    running: RuntimeArgs,
}

/// The model and the settings that all the recordings share.
struct Transcriber {
    name: PathBuf,
    options: LoadOptions,
    model: OnceCell<Result<Model>>,
    settings: SpeechSettings,
    format: Format,
    line_limits: Option<LineLimits>,
}

impl Transcriber {
    fn new(args: &Args) -> Result<Self> {
        let format = if args.json { Format::Json } else { args.format };
        let lines = args.max_lines.map_or(usize::MAX, NonZero::get);
        let line_limits = args.max_line_width.map(|width| LineLimits { width: width.get(), lines });
        let has_cues = format.subtitles().is_some();
        ensure!(
            has_cues || line_limits.is_none(),
            InvalidInput,
            "--max-line-width is for subtitles; add --format srt or vtt"
        );
        ensure!(!has_cues || !args.live, InvalidInput, "--live gives a few words at a time; use --format text or json");
        ensure!(
            !args.word_timestamps || format != Format::Text,
            InvalidInput,
            "plain text has no times; give --word-timestamps with --format json, srt or vtt"
        );

        let mut settings = SpeechSettings::default();
        settings.language.clone_from(&args.language);
        settings.prompt.clone_from(&args.prompt);
        settings.translate = args.translate;
        settings.temperature = args.temperature;
        settings.no_fallback = args.no_fallback;
        settings.max_tokens = args.max_tokens;
        settings.track = args.track;
        settings.word_timestamps = args.word_timestamps || line_limits.is_some();
        settings.validate()?;

        let mut options = args.running.options(args.source.options());
        // The chunks of one file are batched together.
        options.parallel = None;
        options.profile = args.profile;
        Ok(Self { name: args.model.clone(), options, model: OnceCell::new(), settings, format, line_limits })
    }

    /// The model is loaded for the first file that opens, so that a wrong name costs no download.
    fn model(&self) -> Result<&Model> {
        let load = || Model::load_with(&self.name, &self.options).inspect(|model| options::announce(model.info()));
        self.model.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Whether it is worth trying another recording after an error.
    fn can_go_on(&self) -> bool {
        !matches!(self.model.get(), Some(Err(_)))
    }

    fn formatter(&self) -> Formatter {
        Formatter::new(self.format, self.line_limits)
    }
}

pub fn run(args: &Args) -> Outcome {
    let transcriber = Transcriber::new(args)?;
    let stdin = [PathBuf::from("-")];
    let inputs = if args.files.is_empty() { &stdin } else { &args.files[..] };
    let pipes = inputs.iter().filter(|file| ffmpeg::is_stdin(file)).count();
    ensure!(pipes <= 1, InvalidInput, "stdin can be read only once; give - once");
    ensure!(
        pipes == 0 || !io::stdin().is_terminal(),
        InvalidInput,
        "there is no audio; give a file, as in: tokenmill transcribe talk.mp3"
    );
    let recordings = recordings::find(inputs)?;
    ensure!(!args.live || recordings.len() == 1, InvalidInput, "--live follows one stream; give only - for stdin");

    let outcome = match &args.output_dir {
        Some(folder) => to_files::run(&transcriber, recordings, folder),
        None if args.live => to_stdout::run_live(&transcriber, &recordings[0].path),
        None => to_stdout::run(&transcriber, &recordings),
    };
    if let Some(Ok(model)) = transcriber.model.get().filter(|_| args.profile) {
        show_profile(model, None, &[]);
    }
    outcome
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
