//! Reads the lines of a job's input. They are read twice, to plan the job and then to run it, and are never all in memory.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read, Seek},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use same_file::Handle;
use tokenmill::{Error, Result};
use tokenmill_core::os::remedy_for_open_files;
use tokenmill_core::{ensure, error};
use tokenmill_models::strip_utf8_bom;
use tokenmill_server::MAX_BODY_BYTES;

use crate::{overwrite, permissions::Readers};

pub struct InputFile {
    pub name: String,
    /// Who may read it. `None` for a pipe.
    pub readers: Option<Readers>,
    file: File,
}

/// A line that is not blank.
pub struct Line {
    /// Counted from 1, with blank lines included, as an editor shows it.
    pub number: u64,
    /// `None` if the line is over the size limit.
    pub text: Option<Vec<u8>>,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        if path.as_os_str() == "-" {
            ensure!(!io::stdin().is_terminal(), InvalidInput, "stdin is a terminal; pipe the input in, or name a file");
            let redirected = overwrite::regular(Handle::stdin().ok()).and_then(|stdin| stdin.as_file().metadata().ok());
            let readers = redirected.as_ref().map(Readers::of);
            return Ok(Self { readers, ..Self::copy_of(io::stdin().lock(), "stdin".into())? });
        }
        let name = path.display().to_string();
        ensure!(!path.is_dir(), Io, "{name} is a folder; name a file with one item on each line");
        let file = File::open(path).map_err(|cause| Error::io("read", path, &cause))?;
        match file.metadata() {
            Ok(metadata) if metadata.is_file() => Ok(Self { name, readers: Some(Readers::of(&metadata)), file }),
            _ => Self::copy_of(file, name),
        }
    }

    /// Copies a pipe, which can be read only once, to a temporary file. That file has no name, so even a killed process
    /// leaves nothing behind.
    fn copy_of(mut pipe: impl Read, name: String) -> Result<Self> {
        let file = tempfile::tempfile().and_then(|mut file| io::copy(&mut pipe, &mut file).map(|_| file));
        let file = file.map_err(|cause| {
            let folder = tempfile::env::temp_dir();
            let remedy = remedy_for_open_files(&cause).unwrap_or("give the input as a file");
            error!(Io, "cannot copy {name} to {}: {cause}; {remedy}", folder.display())
        })?;
        Ok(Self { name, readers: None, file })
    }

    /// Reads from the start of the file, without its byte order mark. UTF-16 with such a mark is converted to UTF-8.
    pub fn reader(&self) -> Result<impl BufRead> {
        (&self.file).rewind().map_err(|cause| self.read_error(&cause))?;
        Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(&self.file)))
    }

    pub fn read_error(&self, cause: &io::Error) -> Error {
        Error::io("read", self.name.as_ref(), cause)
    }

    /// The lines, from the start of the file.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Line>>> {
        let failed = |cause| self.read_error(&cause);
        let mut reader = self.reader()?;
        let mut number = 0;
        Ok(std::iter::from_fn(move || next_line(&mut reader, &mut number).map_err(failed).transpose()))
    }
}

fn next_line(reader: &mut impl BufRead, number: &mut u64) -> io::Result<Option<Line>> {
    // The byte order mark and the line ending do not count towards the limit.
    let most = MAX_BODY_BYTES + "\u{feff}\r\n".len();
    loop {
        let mut bytes = Vec::new();
        if reader.take(most as u64).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(None);
        }
        *number += 1;
        if bytes.len() == most && !bytes.ends_with(b"\n") {
            reader.skip_until(b'\n')?;
            return Ok(Some(Line { number: *number, text: None }));
        }
        // Concatenated files have byte order marks in the middle too.
        let text = strip_utf8_bom(&bytes).trim_ascii_end();
        if !text.is_empty() {
            return Ok(Some(Line { number: *number, text: (text.len() <= MAX_BODY_BYTES).then(|| text.to_vec()) }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_may_have_16_mib_beside_its_mark_and_ending() {
        for (mark, ending) in [(&b""[..], &b"\n"[..]), ("\u{feff}".as_bytes(), &b"\r\n"[..])] {
            for (len, resumable) in [(16 << 20, Some(16 << 20)), ((16 << 20) + 1, None)] {
                let bytes = [mark, &vec![b'x'; len], ending, b"next"].concat();
                let mut reader = &bytes[..];
                let mut number = 0;
                let lines = std::iter::from_fn(|| next_line(&mut reader, &mut number).unwrap());
                let found = Vec::from_iter(lines.map(|line| (line.number, line.text.map(|text| text.len()))));
                assert_eq!(found, [(1, resumable), (2, Some(4))]);
            }
        }
    }
}
