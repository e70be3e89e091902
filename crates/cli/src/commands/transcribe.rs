//! `tokenmill transcribe`: writes down what is said in audio files.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use clap::ValueEnum;
use indicatif::ProgressBar;
use serde_json::json;
use tokenmill::{Audio, DEFAULT_SPEECH_MODEL, ErrorKind, Model, Segment, SpeechSettings, Transcript};
use tokenmill_core::ensure;
use tokenmill_server::subtitles::{SubtitleFormat, join_lines};

use super::profile::show_profile;
use crate::{
    failure::{Failure, Outcome},
    options::{self, RuntimeArgs},
    output::{self, note},
    signals,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
    Srt,
    Vtt,
}

impl Format {
    fn header(self) -> &'static str {
        match self {
            Self::Text | Self::Json => "",
            Self::Srt => SubtitleFormat::Srt.header(),
            Self::Vtt => SubtitleFormat::Vtt.header(),
        }
    }

    /// What is printed for one segment. `number` counts from 1. JSON is printed only at the end.
    fn entry(self, number: usize, segment: &Segment) -> String {
        match self {
            Self::Text => format!("{}\n", join_lines(&segment.text)),
            Self::Json => String::new(),
            Self::Srt => SubtitleFormat::Srt.cue(number, segment),
            Self::Vtt => SubtitleFormat::Vtt.cue(number, segment),
        }
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// WAV, FLAC, MP3, M4A, MP4, Ogg or WebM files; - reads stdin [default: stdin, if something is piped in]
    #[arg(value_name = "AUDIO")]
    files: Vec<PathBuf>,
    /// What to print; JSON is one object on a line for each file
    #[arg(long, default_value = "text", ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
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
    /// A Whisper or Qwen3-ASR model: a Hugging Face folder, a Core ML bundle, or a hub name
    #[arg(short, long, default_value = DEFAULT_SPEECH_MODEL, help_heading = "Model")]
    model: PathBuf,
    #[command(flatten)]
    source: options::SourceArgs,
    #[command(flatten)]
    running: RuntimeArgs,
}

pub fn run(args: &Args) -> Outcome {
    let mut settings = SpeechSettings::default();
    settings.language.clone_from(&args.language);
    settings.prompt.clone_from(&args.prompt);
    settings.translate = args.translate;
    settings.temperature = args.temperature;
    settings.no_fallback = args.no_fallback;
    settings.max_tokens = args.max_tokens;
    settings.track = args.track;
    settings.validate()?;
    let stdin = [PathBuf::from("-")];
    let files = if args.files.is_empty() { &stdin } else { &args.files[..] };
    let pipes = files.iter().filter(|file| **file == stdin[0]).count();
    ensure!(pipes <= 1, InvalidInput, "stdin can be read only once; give - once");
    ensure!(
        pipes == 0 || !io::stdin().is_terminal(),
        InvalidInput,
        "there is no audio; give a file, as in: tokenmill transcribe talk.mp3"
    );
    let mut options = args.running.options(args.source.options());
    // The chunks of one file are batched together.
    options.parallel = None;
    options.profile = args.profile;

    // The model is loaded for the first file that opens, so that a wrong name costs no download.
    let mut loaded = None;
    let mut has_failed = false;
    let mut is_first = true;
    for file in files {
        let audio = if *file == stdin[0] { Audio::from_reader(io::stdin(), "stdin") } else { Audio::open(file) };
        if audio.is_ok() && loaded.is_none() {
            options::announce(loaded.insert(Model::load_with(&args.model, &options)?).info());
        }
        let outcome = match (audio, &loaded) {
            (Ok(audio), Some(model)) => transcribe(args, model, audio, &settings, file, std::mem::take(&mut is_first)),
            (other, _) => other.map(drop).map_err(Failure::Error),
        };
        match outcome {
            Err(Failure::Error(error)) if error.kind() == ErrorKind::Io => {
                output::library_error(&error);
                has_failed = true;
            }
            other => other?,
        }
    }
    if let Some(model) = loaded.filter(|_| args.profile) {
        show_profile(&model, None, &[]);
    }
    if has_failed { Err(Failure::Reported) } else { Ok(()) }
}

fn transcribe(
    args: &Args,
    model: &Model,
    audio: Audio,
    settings: &SpeechSettings,
    file: &Path,
    is_first: bool,
) -> Outcome {
    let format = if args.json { Format::Json } else { args.format };
    let started = Instant::now();
    let mut transcription = model.transcribe(audio, settings)?;
    if args.files.len() > 1 && format != Format::Json {
        output::print_line(format!(
            "{}==> {} <==",
            if is_first { "" } else { "\n" },
            file.display().to_string().replace('\n', " ")
        ))?;
    }
    output::print(format.header())?;
    let bar = match transcription.seconds() {
        Some(seconds) => output::bar(seconds.ceil() as u64, "Transcribing [{wide_bar}] {pos}/{len} s, {eta} left"),
        None => output::bar(u64::MAX, "Transcribing: {pos} s"),
    };
    bar.tick();
    let printer = Arc::new(Mutex::new(Printer {
        format,
        file: file.to_owned(),
        model: model.clone(),
        bar,
        transcript: transcription.so_far().clone(),
        count: 0,
        is_closed: false,
    }));
    let shared = printer.clone();
    let report = move || drop(lock(&shared).close(Some("interrupted")));
    let failure = signals::reporting(report, || -> Outcome<_> {
        let mut failure = None;
        while let Some(segment) = transcription.next() {
            match segment {
                Ok(segment) => lock(&printer).segment(&segment, transcription.so_far())?,
                Err(error) => failure = Some(error),
            }
        }
        let mut printer = lock(&printer);
        printer.transcript.clone_from(transcription.so_far());
        // If a file fails before it gives any text, only its error is printed, and no JSON.
        if failure.is_some() && printer.count == 0 {
            printer.format = Format::Text;
        }
        printer.close(failure.as_ref().map(ToString::to_string).as_deref())?;
        Ok(failure)
    })?;

    let transcript = transcription.so_far();
    let info = model.info();
    if failure.is_none() && format != Format::Json {
        let heard = match transcript.segments.len() {
            0 if transcript.warnings.is_empty() => "no speech",
            0 => "no text",
            _ => transcript.language.unwrap_or("speech"),
        };
        note!(
            "[{:.1} s of audio in {:.1} s | {heard} | {} {}]",
            transcript.seconds,
            started.elapsed().as_secs_f64(),
            info.device,
            info.kernels
        );
    }
    failure.map_or(Ok(()), |error| Err(error.into()))
}

/// Prints the transcript of one file. The Ctrl-C handler shares it, so that it can print the partial transcript.
struct Printer {
    format: Format,
    file: PathBuf,
    model: Model,
    bar: ProgressBar,
    /// The transcript up to the last chunk that gave text.
    transcript: Transcript,
    /// The number of segments that have been printed.
    count: usize,
    is_closed: bool,
}

fn lock(printer: &Mutex<Printer>) -> MutexGuard<'_, Printer> {
    printer.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Printer {
    fn segment(&mut self, segment: &Segment, so_far: &Transcript) -> Outcome {
        if self.is_closed {
            return Ok(());
        }
        if so_far.segments.len() > self.transcript.segments.len() {
            self.transcript.clone_from(so_far);
        }
        self.count += 1;
        self.bar.set_position(so_far.seconds as u64);
        self.bar.suspend(|| output::print(&self.format.entry(self.count, segment)))
    }

    /// Prints what comes after the last segment, unless that has been done.
    fn close(&mut self, error: Option<&str>) -> Outcome {
        if std::mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        self.bar.finish_and_clear();
        let transcript = &self.transcript;
        if self.format == Format::Json {
            let segments = transcript.segments.iter().map(|segment| {
                json!({"start": segment.start, "end": segment.end, "text": segment.text, "language": segment.language})
            });
            output::print_line(json!({
                "file": self.file.to_string_lossy(),
                "text": transcript.text,
                "language": transcript.language,
                "segments": Vec::from_iter(segments),
                "output_ids": transcript.output_ids,
                "seconds": transcript.seconds,
                "warnings": transcript.warnings,
                "error": error,
                "device": self.model.info().device,
                "kernels": self.model.info().kernels,
            }))?;
        }
        output::warn(&transcript.warnings);
        Ok(())
    }
}
