//! Writes embeddings as JSON Lines or as a NumPy array. An earlier file is replaced only by a complete one.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use clap::ValueEnum;
use tempfile::NamedTempFile;
use tokenmill::{Embedding, Error};
use tokenmill_core::ensure;

use crate::{
    commands::texts::{Text, Texts},
    failure::{Failure, Outcome},
    output::{self, note},
    permissions::Readers,
};

/// The length of the header of a `.npy` file, which is padded to a multiple of 64.
const NPY_HEADER_BYTES: usize = 128;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Jsonl,
    Npy,
}

enum Sink {
    Stdout,
    /// A pipe or a device.
    Stream(File),
    /// A file beside the output, which takes its place at the end.
    Partial(NamedTempFile),
}

pub struct VectorFile {
    sink: Sink,
    path: PathBuf,
    format: Format,
    dimensions: usize,
    rows: u64,
}

impl VectorFile {
    pub fn create(path: Option<&Path>, format: Option<Format>, texts: &Texts, dimensions: usize) -> Outcome<Self> {
        let is_named = |kind: &str| path.and_then(Path::extension).is_some_and(|name| name.eq_ignore_ascii_case(kind));
        ensure!(
            format.is_some() || !["npz", "csv", "tsv", "parquet", "pt", "safetensors"].into_iter().any(is_named),
            InvalidInput,
            "vectors can be saved only as JSON Lines or as a NumPy array; end the name of --output in .jsonl or .npy"
        );
        let format = format.unwrap_or(if is_named("npy") { Format::Npy } else { Format::Jsonl });
        let is_shown = path.is_none() && io::stdout().is_terminal();
        ensure!(format == Format::Jsonl || !is_shown, InvalidInput, "a NumPy array is not text; give --output");

        // The file that a link leads to is replaced, and not the link.
        let target = path.map(|path| path.canonicalize().unwrap_or(path.to_owned())).unwrap_or_default();
        let sink = match path {
            None => Ok(Sink::Stdout),
            Some(path) if path.exists() && !path.is_file() => File::options().write(true).open(path).map(Sink::Stream),
            // Texts can be recovered from their embeddings, so the output is as private as the input.
            Some(_) => partial_file(&target, texts.file.readers.unwrap_or(Readers::Owner)).map(Sink::Partial),
        };
        let sink = sink.map_err(|cause| Error::io("write", &target, &cause))?;
        let mut file = Self { sink, path: target, format, dimensions, rows: 0 };
        if format == Format::Npy {
            file.write(&npy_header(texts.count, dimensions))?;
            file.update_header()?;
        }
        Ok(file)
    }

    pub fn append(&mut self, texts: &[Text], embeddings: &[Embedding]) -> Outcome {
        let mut bytes = Vec::new();
        for ((index, text), embedding) in (self.rows..).zip(texts).zip(embeddings) {
            match self.format {
                Format::Npy => bytes.extend(embedding.vector.iter().flat_map(|value| value.to_le_bytes())),
                Format::Jsonl => write_json_line(&mut bytes, index, text, embedding).map_err(Failure::Output)?,
            }
        }
        self.write(&bytes)?;
        self.rows += embeddings.len() as u64;
        self.update_header()
    }

    /// Keeps a partial array readable, so that it is of use even after a kill.
    fn update_header(&mut self) -> Outcome {
        let (Sink::Partial(file), Format::Npy) = (&mut self.sink, self.format) else { return Ok(()) };
        let header = npy_header(self.rows, self.dimensions);
        let written = file.rewind().and_then(|()| file.write_all(&header)).and_then(|()| file.seek(SeekFrom::End(0)));
        Ok(written.map(drop).map_err(|cause| Error::io("write", &self.path, &cause))?)
    }

    pub fn finish(self) -> Outcome {
        let Sink::Partial(file) = &self.sink else { return Ok(()) };
        let renamed = file.as_file().sync_all().and_then(|()| fs::rename(file.path(), &self.path));
        let outcome = renamed.map_err(|cause| Error::io("write", &self.path, &cause).into());
        outcome.inspect_err(|_| self.abandon())
    }

    /// Keeps the vectors that are done in their own file, after a failure.
    pub fn abandon(self) {
        if self.rows > 0
            && let Sink::Partial(file) = self.sink
            && let Ok((_, path)) = file.keep()
        {
            note!("The first {} vectors are in {}.", self.rows, path.display());
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Outcome {
        let written = match &mut self.sink {
            Sink::Stdout if self.format == Format::Jsonl => return output::print(&String::from_utf8_lossy(bytes)),
            Sink::Stdout => {
                return io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()).map_err(Failure::Output);
            }
            Sink::Stream(file) => file.write_all(bytes),
            Sink::Partial(file) => file.write_all(bytes),
        };
        Ok(written.map_err(|cause| Error::io("write", &self.path, &cause))?)
    }
}

fn partial_file(target: &Path, readers: Readers) -> io::Result<NamedTempFile> {
    let readers = target.metadata().map_or(readers, |earlier| readers.and(Readers::of(&earlier)));
    let folder = target.parent().unwrap_or(Path::new(""));
    readers.temporary_file(tempfile::Builder::new().prefix("vectors-").suffix(".partial"), folder)
}

fn write_json_line(bytes: &mut Vec<u8>, index: u64, text: &Text, embedding: &Embedding) -> io::Result<()> {
    write!(bytes, r#"{{"index":{index},"#)?;
    if let Some(id) = &text.id {
        write!(bytes, r#""id":{id},"#)?;
    }
    if embedding.was_truncated {
        write!(bytes, r#""truncated":true,"#)?;
    }
    // A JSON value would hold each number as an f64, and so write twice the digits.
    write!(bytes, r#""embedding":"#)?;
    serde_json::to_writer(&mut *bytes, &embedding.vector)?;
    writeln!(bytes, "}}")
}

/// Version 1.0 of the format: a magic string, the length of the rest, and a Python dict that ends with a newline.
fn npy_header(rows: u64, dimensions: usize) -> Vec<u8> {
    const START: &[u8] = b"\x93NUMPY\x01\x00";
    let len = NPY_HEADER_BYTES - START.len() - 2;
    let dict = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {dimensions}), }}");
    [START, &(len as u16).to_le_bytes(), format!("{dict:0$}\n", len - 1).as_bytes()].concat()
}
