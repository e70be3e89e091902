//! Writes each transcript to a file of its own. A file appears only when it is whole, so one that exists is done.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use indicatif::ProgressBar;
use tokenmill::{Audio, Error, ErrorKind, Result};
use tokenmill_core::ensure;

use super::{
    Transcriber,
    ffmpeg::{is_stdin, with_audio},
    recordings::{self, Recording},
    source_mark,
};
use crate::{
    failure::{Failure, Outcome},
    output::{self, note},
    permissions::Readers,
};

/// For the progress bar, a file that declares no length is taken to have 128 kbit/s.
const USUAL_BYTES_PER_SECOND: u64 = 16_000;

struct Job {
    recording: PathBuf,
    output: PathBuf,
    /// An estimate of the recording's length.
    seconds: u64,
}

pub fn run(transcriber: &Transcriber, recordings: Vec<Recording>, folder: &Path) -> Outcome {
    let has_stdin = recordings.iter().any(|recording| is_stdin(&recording.path));
    ensure!(!has_stdin, InvalidInput, "stdin has no name to give its output; drop --output-dir, and redirect stdout");
    let outputs = recordings::output_paths(&recordings, folder, transcriber.format.extension())?;
    fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
    let mut jobs = Vec::new();
    let mut failures = 0;
    for (Recording { path, .. }, output) in recordings.iter().zip(outputs) {
        match is_done(path, &output) {
            Ok(true) => {}
            Ok(false) => jobs.push(Job { seconds: estimate_seconds(path), recording: path.clone(), output }),
            Err(error) => {
                output::library_error(&error);
                failures += 1;
            }
        }
    }
    let skipped = recordings.len() - jobs.len() - failures;
    if skipped > 0 {
        note!("Found {skipped} of {} done, with {} left.", recordings.len(), jobs.len());
    }

    let total = jobs.iter().map(|job| job.seconds).sum();
    let bar = output::bar(total, "Transcribing {msg} [{wide_bar}] {percent}%, {eta} left");
    for (number, job) in (skipped + failures + 1..).zip(&jobs) {
        let place = format!("{number}/{}", recordings.len());
        bar.set_message(place.clone());
        let start = bar.position();
        match transcribe(transcriber, job, &bar) {
            Ok(text) => {
                write_whole(job, &text).map_err(|cause| Error::io("write", &job.output, &cause))?;
                bar.suspend(|| note!("{place} {}", job.output.display()));
            }
            Err(error) if error.kind() == ErrorKind::Io && transcriber.can_go_on() => {
                bar.suspend(|| output::library_error(&error));
                failures += 1;
            }
            Err(error) => return Err(error.into()),
        }
        bar.set_position(start + job.seconds);
    }
    bar.finish_and_clear();
    if failures > 0 {
        note!(
            "{failures} of {} got no file. Without --output-dir, what can be read of one is printed.",
            recordings.len()
        );
        return Err(Failure::Reported);
    }
    Ok(())
}

/// An output is never replaced, since someone may have corrected it.
fn is_done(recording: &Path, output: &Path) -> Result<bool> {
    if let Some(is_its_own) = source_mark::matches(output, recording) {
        let problem = format!("{} was made from another recording than {}", output.display(), recording.display());
        ensure!(is_its_own, Io, "{problem}; delete it, or give another --output-dir");
        return Ok(true);
    }
    let modified = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if modified(output).is_some_and(|written| modified(recording) > Some(written)) {
        output::warn(&[format!("{} is older than its recording; delete it to have it made again", output.display())]);
    }
    Ok(output.is_file())
}

fn estimate_seconds(recording: &Path) -> u64 {
    let Some(metadata) = recording.metadata().ok().filter(fs::Metadata::is_file) else { return 1 };
    let declared = Audio::open(recording).ok().and_then(|audio| audio.seconds());
    declared.map_or(metadata.len() / USUAL_BYTES_PER_SECOND, |seconds| seconds as u64).clamp(1, u32::MAX.into())
}

fn transcribe(transcriber: &Transcriber, job: &Job, bar: &ProgressBar) -> Result<String> {
    let start = |audio| {
        let model = bar.suspend(|| transcriber.model())?;
        Ok((model, model.transcribe(audio, &transcriber.settings)?))
    };
    let (model, mut transcription) = with_audio(&job.recording, start)?;
    let first_position = bar.position();
    let mut formatter = transcriber.formatter();
    let mut text = formatter.header().to_owned();
    while let Some(segment) = transcription.next() {
        text += &formatter.entry(&segment?);
        bar.set_position(first_position + job.seconds.min(transcription.so_far().seconds as u64));
    }
    let transcript = transcription.so_far();
    let warnings = Vec::from_iter(transcript.warnings.iter().map(|it| format!("{}: {it}", job.recording.display())));
    bar.suspend(|| output::warn(&warnings));
    Ok(text + &formatter.ending(&job.recording, transcript, model.info(), None))
}

/// The output gets no more readers than its recording has.
fn write_whole(job: &Job, text: &str) -> io::Result<()> {
    let readers = job.recording.metadata().map_or(Readers::Owner, |metadata| Readers::of(&metadata));
    fs::create_dir_all(job.output.parent().unwrap_or(Path::new("")))?;
    readers.write_atomically(&job.output, |file| {
        file.write_all(text.as_bytes())?;
        source_mark::set(file.path(), &job.recording);
        Ok(())
    })
}
