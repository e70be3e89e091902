//! The hidden file beside a table's output that says what answered its rows. The table itself has no room for that.

use std::{
    ffi::OsString,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tokenmill::{Error, Result};

use super::super::fingerprint::Fingerprint;
use crate::permissions::Readers;

const VERSION: u64 = 1;

/// The fingerprints of the model, the prompt and the settings of two files.
#[derive(Clone, Copy, Default)]
pub struct Stamp {
    pub output: Option<Fingerprint>,
    /// That of the new version of the output, while one is being written.
    pub replacement: Option<Fingerprint>,
}

/// A hidden file beside the output.
pub fn companion(output: &Path, suffix: &str) -> PathBuf {
    output.with_file_name(OsString::from_iter([".".as_ref(), output.file_name().unwrap_or_default(), suffix.as_ref()]))
}

impl Stamp {
    /// A file that is missing or damaged vouches for nothing.
    pub fn read(output: &Path) -> Self {
        let bytes = fs::read(companion(output, ".tokenmill")).unwrap_or_default();
        let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let read = |key: &str| {
            Fingerprint::from_str_radix(json[key].as_str().filter(|_| json["version"] == VERSION)?, 16).ok()
        };
        Self { output: read("output"), replacement: read("replacement") }
    }

    pub fn write(self, output: &Path, readers: Readers) -> Result<()> {
        let spell = |fingerprint: Option<Fingerprint>| fingerprint.map(|it| format!("{it:016x}"));
        let json = json!({"version": VERSION, "output": spell(self.output), "replacement": spell(self.replacement)});
        let path = companion(output, ".tokenmill");
        let written = readers.write_atomically(&path, |file| writeln!(file, "{json}"));
        written.map_err(|cause| Error::io("write", &path, &cause))
    }
}
