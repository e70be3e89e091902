//! Where records go: a file that can be resumed, stdout, or another stream.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use same_file::Handle;
use tokenmill_core::{ensure, error};

use super::resumable_file::{ResumableFile, StoredRecords, cannot_open};
use crate::{
    failure::{Failure, Outcome},
    output, overwrite,
    permissions::Readers,
};

pub struct OutputFile {
    pub name: String,
    sink: Sink,
    /// Who may read the input, if that is known.
    readers: Option<Readers>,
}

enum Sink {
    Stdout,
    Redirected(Redirected),
    /// A pipe or a device, which cannot be read back.
    Stream(File),
    File(ResumableFile),
}

/// A file that the shell opened as stdout. Stderr may go to it too, so it is only checked for truncation.
struct Redirected {
    stdout: Handle,
    len: u64,
}

impl Redirected {
    fn check_len(&mut self) -> Outcome {
        let len = self.stdout.as_file().metadata().map_err(Failure::Output)?.len();
        ensure!(
            len >= self.len,
            Io,
            "stdout was truncated by another program during the run; run it again, with --output"
        );
        self.len = len;
        Ok(())
    }
}

impl OutputFile {
    /// Creates the file if there is none, and changes nothing in one that exists.
    pub fn open(path: Option<&Path>, readers: Option<Readers>) -> Outcome<(Self, StoredRecords)> {
        let mut records = StoredRecords::default();
        let sink = match path {
            None => match overwrite::regular(Handle::stdout().ok()) {
                Some(stdout) => Sink::Redirected(Redirected { stdout, len: 0 }),
                None => Sink::Stdout,
            },
            Some(path) if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) => {
                Sink::Stream(File::options().write(true).open(path).map_err(|cause| cannot_open(path, &cause))?)
            }
            Some(path) => {
                // Piped input may be private, so its output is for the owner only.
                let (resumable, found) = ResumableFile::open(path, readers.unwrap_or(Readers::Owner))?;
                records = found;
                Sink::File(resumable)
            }
        };
        let name = path.map_or("stdout".into(), |path| path.display().to_string());
        Ok((Self { name, sink, readers }, records))
    }

    /// A file that has been opened and read.
    pub fn of_file(file: ResumableFile, path: &Path, readers: Readers) -> Self {
        Self { name: path.display().to_string(), sink: Sink::File(file), readers: Some(readers) }
    }

    /// Makes the output as private as the input. Then it removes a half-written last line, and the lines with these
    /// numbers, which must be in order.
    pub fn repair(&mut self, stale: &[u64]) -> Outcome {
        let restrict = |file: &File| {
            self.readers.unwrap_or(Readers::Anyone).restrict(file).map_err(|cause| {
                error!(Io, "cannot make {} as private as the input: {cause}; give another --output", self.name)
            })
        };
        match &mut self.sink {
            Sink::Stdout | Sink::Stream(_) => Ok(()),
            Sink::Redirected(redirected) => Ok(restrict(redirected.stdout.as_file())?),
            Sink::File(resumable) => {
                restrict(&resumable.file)?;
                resumable.repair(stale)
            }
        }
    }

    pub fn append(&mut self, line: &str) -> Outcome {
        match &mut self.sink {
            Sink::Stdout => output::print(line),
            Sink::Redirected(redirected) => {
                redirected.check_len()?;
                output::print(line)?;
                redirected.check_len()
            }
            Sink::Stream(stream) => stream.write_all(line.as_bytes()).map_err(|cause| match cause.kind() {
                io::ErrorKind::BrokenPipe => Failure::Output(cause),
                _ => error!(Io, "cannot write to {}: {cause}; give another --output", self.name).into(),
            }),
            Sink::File(resumable) => resumable.append(line),
        }
    }

    pub fn finish(&mut self) -> Outcome {
        if let Sink::File(resumable) = &mut self.sink { resumable.finish() } else { Ok(()) }
    }
}
