//! Reads the rows that earlier runs wrote, and keeps only a digest of each.

use std::{
    collections::HashMap,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use tokenmill::{Error, Result};
use tokenmill_core::{ensure, error};

use super::{
    super::{
        request::{RecordKey, digest},
        resumable_file::ResumableFile,
    },
    layout::{Layout, Spelled},
};
use crate::failure::Outcome;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The most that is read to tell whether a file starts with a row of JSON.
const MAX_FIRST_LINE: u64 = 64 << 20;

/// Gives each row a key from its input's cells. Rows that are alike are told apart by their order.
#[derive(Default)]
pub struct RowKeys(HashMap<RecordKey, u32>);

impl RowKeys {
    pub fn next(&mut self, input_cells: &[String]) -> RecordKey {
        let cells = digest(&Vec::from_iter(input_cells.iter().map(String::as_bytes)));
        let count = self.0.entry(cells).or_default();
        *count += 1;
        digest(&[&cells, &count.to_le_bytes()])
    }
}

#[derive(Clone, Copy)]
pub struct StoredRow {
    pub key: RecordKey,
    pub has_error: bool,
    offset: u64,
}

/// A locked file, and its whole rows.
pub struct StoredTable {
    pub file: ResumableFile,
    pub rows: Vec<StoredRow>,
    /// Whether it has not even a header.
    pub is_blank: bool,
}

impl StoredTable {
    /// Fails for a file that no job with these columns has written.
    pub fn read(mut file: ResumableFile, path: &Path, layout: &Layout) -> Outcome<Self> {
        let (rows, whole_len) = whole_rows(&file.file, path, layout)?;
        file.keep(whole_len)?;
        Ok(Self { file, rows, is_blank: whole_len == 0 })
    }

    /// The cells of a row that follow the input's.
    pub fn answer(&self, row: &StoredRow, layout: &Layout) -> io::Result<Spelled> {
        (&self.file.file).seek(SeekFrom::Start(row.offset))?;
        let cells = layout.read_rows(BufReader::new(&self.file.file)).next().transpose()?.and_then(|(cells, _)| cells);
        Ok(cells.ok_or(io::ErrorKind::InvalidData)?.split_off(layout.input_width))
    }
}

/// Also returns where the last of them ends.
fn whole_rows(mut file: &std::fs::File, path: &Path, layout: &Layout) -> Result<(Vec<StoredRow>, u64)> {
    let name = path.display();
    let failed = |cause: io::Error| Error::io("read", path, &cause);
    let foreign = || {
        error!(
            Io,
            "{name} exists, and does not have just this job's columns; it was left as it is, so give another --output"
        )
    };
    let len = file.metadata().map_err(failed)?.len();
    let header = if layout.is_json() { "{\"".into() } else { layout.header() };
    let mut start = Vec::new();
    file.take((BYTE_ORDER_MARK.len() + header.len()) as u64).read_to_end(&mut start).map_err(failed)?;
    let after_mark = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start);
    if !after_mark.starts_with(header.as_bytes()) {
        return if header.as_bytes().starts_with(after_mark) { Ok((Vec::new(), 0)) } else { Err(foreign()) };
    }
    let mut last_byte = [0];
    file.seek(SeekFrom::End(-1)).and_then(|_| file.read_exact(&mut last_byte)).map_err(failed)?;

    let mut offset = (start.len() - after_mark.len() + layout.header().len()) as u64;
    file.seek(SeekFrom::Start(offset)).map_err(failed)?;
    let mut keys = RowKeys::default();
    let mut rows = Vec::new();
    for row in layout.read_rows(BufReader::new(file)) {
        let (cells, row_len) = row.map_err(failed)?;
        let is_last = offset + row_len >= len;
        let is_ours = cells.is_some() || !rows.is_empty() || !layout.is_json();
        match cells.filter(|_| !is_last || last_byte == *b"\n") {
            Some(cells) => {
                rows.push(StoredRow {
                    key: keys.next(&cells[..layout.input_width]),
                    has_error: layout.has_error(&cells),
                    offset,
                });
            }
            // Without a header, only a row shows that the file is ours, or the start of one that is cut off.
            None if !is_ours && !is_torn_json(file).map_err(failed)? => {
                return Err(foreign());
            }
            None => {
                let number = rows.len() + 1;
                ensure!(
                    is_last,
                    Io,
                    "row {number} of {name} does not have this job's columns; delete it, or give another --output"
                );
                break;
            }
        }
        offset += row_len;
    }
    Ok((rows, offset))
}

fn is_torn_json(mut file: &std::fs::File) -> io::Result<bool> {
    file.rewind()?;
    let mut text = Vec::new();
    file.take(MAX_FIRST_LINE).read_to_end(&mut text)?;
    Ok(!text.contains(&b'\n') && serde_json::from_slice::<serde_json::Value>(&text).is_err_and(|cause| cause.is_eof()))
}
