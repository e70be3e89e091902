//! Prints transcripts as they are made.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use indicatif::ProgressBar;
use tokenmill::{ErrorKind, Model, Segment, Transcript};
use tokenmill_server::subtitles::join_lines;

use super::{
    Transcriber,
    ffmpeg::with_audio,
    format::{Format, Formatter, segment_json},
    lock,
    recordings::Recording,
};
use crate::{
    failure::{Failure, Outcome},
    output::{self, note},
    signals,
};

pub fn run(transcriber: &Transcriber, recordings: &[Recording]) -> Outcome {
    let mut has_failed = false;
    let mut gap = "";
    for Recording { path, .. } in recordings {
        let mut print_name = || {
            if recordings.len() == 1 || transcriber.format == Format::Json {
                return Ok(());
            }
            let name = path.display().to_string().replace('\n', " ");
            output::print_line(format!("{}==> {name} <==", std::mem::replace(&mut gap, "\n")))
        };
        match transcribe(transcriber, path, &mut print_name) {
            Err(Failure::Error(error)) if error.kind() == ErrorKind::Io && transcriber.can_go_on() => {
                output::library_error(&error);
                has_failed = true;
            }
            other => other?,
        }
    }
    if has_failed { Err(Failure::Reported) } else { Ok(()) }
}

/// Prints words as they are confirmed. A pipe gets a line for each group of them, and a terminal one for each sentence.
pub fn run_live(transcriber: &Transcriber, file: &Path) -> Outcome {
    let mut transcription =
        with_audio(file, |audio| transcriber.model()?.transcribe_live(audio, &transcriber.settings))?;
    let mut is_in_line = false;
    while let Some(segment) = transcription.next() {
        output::warn(&transcription.take_warnings());
        let segment = segment?;
        if transcriber.format == Format::Json {
            output::print_line(segment_json(&segment))?;
            continue;
        }
        let has_space = is_in_line && segment.words.first().is_some_and(|word| word.text.starts_with(' '));
        is_in_line = io::stdout().is_terminal() && !segment.text.ends_with(['.', '?', '!', '。', '？', '！']);
        let [before, after] = [if has_space { " " } else { "" }, if is_in_line { "" } else { "\n" }];
        output::print(&format!("{before}{}{after}", join_lines(&segment.text)))?;
    }
    output::warn(&transcription.take_warnings());
    output::print(if is_in_line { "\n" } else { "" })
}

fn transcribe(transcriber: &Transcriber, file: &Path, print_name: &mut dyn FnMut() -> Outcome) -> Outcome {
    let (model, started, mut transcription) = with_audio(file, |audio| {
        let model = transcriber.model()?;
        Ok((model, Instant::now(), model.transcribe(audio, &transcriber.settings)?))
    })?;
    print_name()?;
    let formatter = transcriber.formatter();
    output::print(formatter.header())?;
    let bar = match transcription.seconds() {
        Some(seconds) => output::bar(seconds.ceil() as u64, "Transcribing [{wide_bar}] {pos}/{len} s, {eta} left"),
        None => output::bar(u64::MAX, "Transcribing: {pos} s"),
    };
    bar.tick();
    let printer = Arc::new(Mutex::new(Printer {
        formatter,
        file: file.to_owned(),
        model: model.clone(),
        bar,
        transcript: transcription.so_far().clone(),
        has_text: false,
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
        if failure.is_some() && !printer.has_text {
            printer.formatter = Formatter::new(Format::Text, None);
        }
        printer.close(failure.as_ref().map(ToString::to_string).as_deref())?;
        Ok(failure)
    })?;

    let transcript = transcription.so_far();
    let info = model.info();
    if failure.is_none() && transcriber.format != Format::Json {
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
    formatter: Formatter,
    file: PathBuf,
    model: Model,
    bar: ProgressBar,
    /// The transcript up to the last chunk that gave text.
    transcript: Transcript,
    has_text: bool,
    is_closed: bool,
}

impl Printer {
    fn segment(&mut self, segment: &Segment, so_far: &Transcript) -> Outcome {
        if self.is_closed {
            return Ok(());
        }
        if so_far.segments.len() > self.transcript.segments.len() {
            self.transcript.clone_from(so_far);
        }
        self.has_text = true;
        self.bar.set_position(so_far.seconds as u64);
        let entry = self.formatter.entry(segment);
        self.bar.suspend(|| output::print(&entry))
    }

    /// Prints what comes after the last segment, unless that has been done.
    fn close(&mut self, error: Option<&str>) -> Outcome {
        if std::mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        self.bar.finish_and_clear();
        output::print(&self.formatter.ending(&self.file, &self.transcript, self.model.info(), error))?;
        output::warn(&self.transcript.warnings);
        Ok(())
    }
}
