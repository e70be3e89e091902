//! What can be wrong with a recording, and how to tell the user.

use std::io;

use tokenmill_core::{Error, Field, OptionName, error};

pub(crate) type AudioResult<T> = Result<T, AudioError>;

#[derive(Debug)]
pub(crate) enum AudioError {
    Io(io::Error),
    Empty,
    NoSamples,
    NoSound,
    NoIndex,
    NoTable,
    Truncated,
    /// Says what the file is instead.
    NotAudio(&'static str),
    UnknownFormat,
    /// Names the format or codec.
    Unsupported(String),
    /// Says what keeps the sound tracks from being chosen or mixed automatically.
    NeedsChoice(String),
    /// Says what is wrong.
    Damaged(&'static str),
}

impl From<io::Error> for AudioError {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

impl AudioError {
    /// A codec known only by a label from the file, which may hold any bytes.
    pub(crate) fn codec(label: &[u8]) -> Self {
        Self::Unsupported(format!("the codec {}", label[..label.len().min(32)].trim_ascii().escape_ascii()))
    }

    /// The error for the file `name`, of which `seconds` were decoded.
    pub(crate) fn into_error(self, name: &str, seconds: f64) -> Error {
        const FORMATS: &str = "WAV, AIFF, CAF, FLAC, MP3, M4A, MP4, AAC, Ogg or WebM";
        const AGAIN: &str = "copy, download or record it again";
        let name = name.replace(char::is_control, " ");
        let error = match self {
            Self::Io(cause) => {
                return error!(Io, "cannot read {name}: {cause}; check the path and that it can be read");
            }
            Self::Empty => error!(Io, "{name} is empty; {AGAIN}"),
            Self::NoSamples => error!(Io, "{name} holds no samples; {AGAIN}"),
            Self::NoSound => error!(Io, "{name} has no sound track; use a recording with sound"),
            Self::NoIndex => error!(Io, "{name} is truncated before its index (moov), so none of it plays; {AGAIN}"),
            Self::NoTable => {
                error!(Io, "{name} is truncated before its table of packets, so none of it plays; {AGAIN}")
            }
            Self::UnknownFormat => error!(Io, "{name} is not in a known audio format; use a recording in {FORMATS}")
                .about(Field::AudioFormat),
            Self::Truncated => error!(Io, "{name} is truncated at {seconds:.2} s; {AGAIN}"),
            Self::NotAudio(what) => error!(Io, "{name} is {what}; use a recording in {FORMATS}"),
            Self::Unsupported(what) => error!(
                Io,
                "{name} uses {what}, which is not supported; convert it, as with `ffmpeg -i INPUT output.wav`"
            )
            .about(Field::AudioFormat),
            Self::NeedsChoice(what) => error!(Io, "{name} has {what}").remedy(
                "choose a track with {}, or convert it, as with `ffmpeg -i INPUT output.wav`",
                &[OptionName::Track],
            ),
            Self::Damaged(what) => error!(Io, "{name} is damaged at {seconds:.2} s ({what}); {AGAIN}"),
        };
        // Whoever sent a recording may be told what is wrong with it, and can choose a track.
        error.public()
    }
}
