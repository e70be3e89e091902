//! The formats in which a transcript is written.

use std::path::Path;

use clap::ValueEnum;
use serde_json::{Value, json};
use tokenmill::{ModelInfo, Segment, Transcript};
use tokenmill_server::subtitles::{SubtitleFormat, join_lines};

use super::line_limits::LineLimits;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "txt")]
    Text,
    Json,
    Srt,
    Vtt,
}

impl Format {
    pub fn extension(self) -> &'static str {
        match self {
            Self::Text => "txt",
            Self::Json => "json",
            Self::Srt => "srt",
            Self::Vtt => "vtt",
        }
    }

    pub fn subtitles(self) -> Option<SubtitleFormat> {
        match self {
            Self::Text | Self::Json => None,
            Self::Srt => Some(SubtitleFormat::Srt),
            Self::Vtt => Some(SubtitleFormat::Vtt),
        }
    }
}

/// Turns one transcript into text, a segment at a time.
pub struct Formatter {
    format: Format,
    line_limits: Option<LineLimits>,
    /// The number of cues so far.
    cues: usize,
}

impl Formatter {
    pub fn new(format: Format, line_limits: Option<LineLimits>) -> Self {
        Self { format, line_limits, cues: 0 }
    }

    pub fn header(&self) -> &'static str {
        self.format.subtitles().map_or("", SubtitleFormat::header)
    }

    /// What is written for one segment. JSON is written only at the end.
    pub fn entry(&mut self, segment: &Segment) -> String {
        let Some(subtitles) = self.format.subtitles() else {
            return if self.format == Format::Text {
                format!("{}\n", join_lines(&segment.text))
            } else {
                String::new()
            };
        };
        let mut number = || {
            self.cues += 1;
            self.cues
        };
        match self.line_limits {
            None => subtitles.cue(number(), segment),
            Some(limits) => {
                let words = segment.words.iter().map(|word| (word.text.as_str(), [word.start, word.end]));
                limits.cues(words).iter().map(|cue| subtitles.spell(number(), cue.times, &cue.lines)).collect()
            }
        }
    }

    /// What comes after the last segment. `error` is why the transcript stops short, if it does.
    pub fn ending(&self, file: &Path, transcript: &Transcript, info: &ModelInfo, error: Option<&str>) -> String {
        if self.format != Format::Json {
            return String::new();
        }
        let object = json!({
            "file": file.to_string_lossy(),
            "text": transcript.text,
            "language": transcript.language,
            "segments": Vec::from_iter(transcript.segments.iter().map(segment_json)),
            "output_ids": transcript.output_ids,
            "seconds": transcript.seconds,
            "warnings": transcript.warnings,
            "error": error,
            "device": info.device,
            "kernels": info.kernels,
        });
        format!("{object}\n")
    }
}

pub fn segment_json(segment: &Segment) -> Value {
    let mut object =
        json!({"start": segment.start, "end": segment.end, "text": segment.text, "language": segment.language});
    if !segment.words.is_empty() {
        let words = segment.words.iter().map(|word| json!({"word": word.text, "start": word.start, "end": word.end}));
        object["words"] = words.collect();
    }
    object
}
