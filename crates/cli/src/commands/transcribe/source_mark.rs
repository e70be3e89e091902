//! An extended attribute on an output that says which recording it was made from. Recorders give many recordings one name.
//!
//! A file system may have no such attributes, and an editor may drop them. Nothing is then known of the output.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use sha2::{Digest, Sha256};

const ATTRIBUTE: &str = "user.tokenmill.recording";

/// So much of a recording's start is hashed, with its size.
const HASHED_BYTES: u64 = 1 << 20;

fn digest(recording: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe would take its audio away.
    let metadata = Some(recording.metadata()?).filter(|it| it.is_file()).ok_or(io::ErrorKind::InvalidInput)?;
    let mut bytes = metadata.len().to_le_bytes().to_vec();
    File::open(recording)?.take(HASHED_BYTES).read_to_end(&mut bytes)?;
    Ok(Sha256::digest(bytes).to_vec())
}

pub fn set(output: &Path, recording: &Path) {
    let _ = digest(recording).and_then(|digest| xattr::set(output, ATTRIBUTE, &digest));
}

/// Whether the output was made from this recording, if that is known.
pub fn matches(output: &Path, recording: &Path) -> Option<bool> {
    Some(xattr::get(output, ATTRIBUTE).ok()?? == digest(recording).ok()?)
}
