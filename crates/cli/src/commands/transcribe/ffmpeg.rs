//! Opens a recording, through `ffmpeg` if it is in a format that the library does not read and that program is on the `PATH`.
//!
//! ffmpeg only decodes. It hands over every sound track with its flags and times, so tracks are chosen as for any other file.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
};

use tempfile::SpooledTempFile;
use tokenmill::{Audio, Error, Result};
use tokenmill_core::{Field, ensure, error};

use super::lock;
use crate::output;

/// A playlist in disguise must not make ffmpeg use the network.
const INPUT_OPTIONS: &str = "-nostdin -hide_banner -loglevel error -protocol_whitelist file,pipe,cache";

/// The containers that it may find. It would take raw PCM or other data for one of its rarer ones, and decode noise.
const FORMATS: &str = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dtshd,dv,eac3,flac,flv,g722,g729,gsm,iff,ircam,loas,matroska,mlp,\
                       mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,tak,truehd,tta,voc,w64,wav,wtv,wv,xwma";

/// The resampler puts silence where the sound starts late or pauses.
const OUTPUT_OPTIONS: &str = "-map 0:a -map_metadata -1 -map_chapters -1 -af aresample=16000:async=1:first_pts=0 -ac 2 -c:a pcm_s16le \
                              -default_mode passthrough -live 1 -cluster_time_limit 100 -f matroska pipe:1";

/// A second output that discards all, so that times count from the start of the picture if that comes first.
const KEEP_VIDEO_START: &str = "-map 0:a -map 0:v? -c copy -f null -";

/// The bytes from stdin that are kept in memory. Any more go to a temporary file.
const REPLAY_MEMORY: usize = 4 << 20;

pub fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Opens a file or stdin, and passes it to `start`, which chooses its sound tracks. Either may find a format unsupported.
pub fn with_audio<T>(path: &Path, mut start: impl FnMut(Audio) -> Result<T>) -> Result<T> {
    let name = if is_stdin(path) { "stdin".into() } else { path.display().to_string() };
    let program = which::which("ffmpeg").ok();
    let mut replay = None;
    let audio = if is_stdin(path) || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        let stream: Box<dyn Read + Send> = match is_stdin(path) {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(path).map_err(|cause| Error::io("read", path, &cause))?),
        };
        Audio::from_reader(replay.insert(Replay::new(stream, program.is_some())).clone(), &name)
    } else {
        Audio::open(path)
    };
    let started = audio.and_then(&mut start);
    let recorded = replay.as_ref().and_then(Replay::stop_recording);
    let unsupported = match started {
        Err(cause) if cause.field() == Some(Field::AudioFormat) => cause,
        other => return other,
    };
    let Some(program) = program else {
        return Err(unsupported.append(", or put ffmpeg on the PATH to have it read this"));
    };
    let decoding = Decoding::start(program, path, replay.zip(recorded), &name);
    let mut decoded = BufReader::new(decoding.map_err(|cause| error!(Io, "cannot run ffmpeg for {name}: {cause}"))?);
    if let Err(cause) = decoded.fill_buf() {
        ensure!(
            !cause.to_string().contains("matches no streams"),
            Io,
            "{name} has no sound track; use a recording with sound"
        );
        return Err(error!(
            Io,
            "cannot read {name}: {cause}; give a recording in a container, such as WAV, and no raw samples"
        ));
    }
    start(Audio::from_reader(decoded, &name)?)
}

/// A stream that keeps what has been read of it, until it is known that ffmpeg will not need that.
#[derive(Clone)]
struct Replay(Arc<ReplayState>);

struct ReplayState {
    stream: Mutex<Box<dyn Read + Send>>,
    /// It has a lock of its own, since a read of the stream may wait for long.
    recorded: Mutex<Option<Recorded>>,
}

struct Recorded {
    bytes: SpooledTempFile,
    /// Whether they are the whole stream.
    is_whole: bool,
}

impl Replay {
    fn new(stream: Box<dyn Read + Send>, records: bool) -> Self {
        let recorded = records.then(|| Recorded { bytes: tempfile::spooled_tempfile(REPLAY_MEMORY), is_whole: false });
        Self(Arc::new(ReplayState { stream: stream.into(), recorded: recorded.into() }))
    }

    fn stop_recording(&self) -> Option<Recorded> {
        lock(&self.0.recorded).take()
    }
}

impl Read for Replay {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = lock(&self.0.stream).read(buffer)?;
        if let Some(recorded) = &mut *lock(&self.0.recorded) {
            recorded.bytes.write_all(&buffer[..len])?;
            recorded.is_whole = len == 0;
        }
        Ok(len)
    }
}

/// The output of a running ffmpeg. Dropping it stops the program.
struct Decoding {
    child: Child,
    output: ChildStdout,
    /// What it prints on stderr. A pipe could fill up.
    log: File,
    name: String,
}

impl Decoding {
    fn start(program: PathBuf, path: &Path, stream: Option<(Replay, Recorded)>, name: &str) -> io::Result<Self> {
        let mut command = Command::new(program);
        command.args(INPUT_OPTIONS.split(' ')).args(["-format_whitelist", FORMATS]);
        match &stream {
            // The prefix keeps a name with a colon from being taken for a protocol.
            None => command.arg("-i").arg(OsString::from_iter(["file:".as_ref(), path.as_os_str()])),
            // A file that had to be read to its end has its index there, so ffmpeg must be able to go back.
            Some((_, Recorded { is_whole: true, .. })) => {
                command.args(["-read_ahead_limit", "-1", "-i", "cache:pipe:0"])
            }
            Some(_) => command.args(["-i", "pipe:0"]),
        };
        command.args(OUTPUT_OPTIONS.split_whitespace()).args(KEEP_VIDEO_START.split(' '));
        let log = tempfile::tempfile()?;
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?).spawn()?;
        let input = child.stdin.take();
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let decoding = Self { child, output, log, name: name.into() };
        if let Some(((rest, mut recorded), mut input)) = stream.zip(input) {
            recorded.bytes.rewind()?;
            thread::Builder::new().spawn(move || io::copy(&mut recorded.bytes.chain(rest), &mut input))?;
        }
        Ok(decoding)
    }

    /// ffmpeg passes over damage, so its first complaint becomes a warning if it has succeeded.
    fn finish(&mut self) -> io::Result<()> {
        let status = self.child.wait()?;
        self.log.rewind()?;
        let mut line = Vec::new();
        BufReader::new((&self.log).take(300)).read_until(b'\n', &mut line)?;
        self.log.set_len(0)?;
        let complaint = String::from_utf8_lossy(line.trim_ascii());
        if !status.success() {
            return Err(io::Error::other(format!("ffmpeg failed on it ({complaint})")));
        }
        if !complaint.is_empty() {
            output::warn(&[format!("{} may be damaged, so words may be missing; ffmpeg says: {complaint}", self.name)]);
        }
        Ok(())
    }
}

impl Read for Decoding {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.output.read(buffer)? {
            0 => self.finish().map(|()| 0),
            len => Ok(len),
        }
    }
}

impl Drop for Decoding {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
