//! Weight files: a header, then records of 64 bytes that each point at their data.

use tokenmill_core::{Bytes, Result, ensure, error};

use super::Scalar;

const VERSION: u32 = 2;
const SENTINEL: u32 = 0xdead_beef;
const RECORD_BYTES: usize = 64;

pub(crate) fn read(file: &Bytes, offset: u64, scalar: Scalar) -> Result<Bytes> {
    let part = |start: u64, len: u64| {
        let part = usize::try_from(start).ok().zip(usize::try_from(len).ok());
        part.and_then(|(start, len)| file.slice(start, len)).ok_or_else(|| {
            let size = file.len();
            let end = start.saturating_add(len);
            error!(Model, "is truncated: it has {size} bytes, and the graph needs {end}")
        })
    };
    let word = |bytes: &[u8], index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
    let long = |bytes: &[u8], index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
    let version = word(&part(0, RECORD_BYTES as u64)?, 1);
    ensure!(version == VERSION, Model, "is not a Core ML weight file of version {VERSION}");
    let record = part(offset, RECORD_BYTES as u64)?;
    ensure!(word(&record, 0) == SENTINEL, Model, "has no record at offset {offset}, where the graph expects one");
    ensure!(
        scalar == Scalar::Other || word(&record, 1) == Scalar::ALL[scalar as usize].blob_id,
        Model,
        "does not have {} values at offset {offset}, as the graph says",
        scalar.name()
    );
    part(long(&record, 2), long(&record, 1))
}
