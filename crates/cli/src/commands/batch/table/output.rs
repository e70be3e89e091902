//! Where a table's rows go, in the input's order, and which of them an earlier run has answered.
//!
//! If the output is the start of what this run would write, rows are appended to it. Otherwise a new version is written beside
//! it, with the answers that still hold, and takes its place at the end. That version can be resumed in the same way.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use tokenmill::{Error, Result};
use tokenmill_core::ensure;

use super::{
    super::{
        fingerprint::Fingerprint,
        output_file::OutputFile,
        progress::{Counts, counted},
        request::RecordKey,
        resumable_file::ResumableFile,
    },
    layout::{Layout, Spelled},
    stamp::{Stamp, companion},
    stored::{StoredRow, StoredTable},
};
use crate::{failure::Outcome, output::note, permissions::Readers};

const REPLACEMENT_SUFFIX: &str = ".partial";

/// An output that has been read and locked, but not changed.
pub struct Earlier {
    path: PathBuf,
    table: StoredTable,
    readers: Readers,
}

pub struct TableOutput<'a> {
    layout: &'a Layout,
    sink: OutputFile,
    /// How many of the job's first rows the sink has already.
    pub written: usize,
    pub counts: Counts,
    /// It is set while a new version of the output is written.
    replaced: Option<Replaced>,
}

struct Replaced {
    earlier: Earlier,
    fingerprint: Fingerprint,
    /// The rows that need not change.
    rows: HashMap<RecordKey, StoredRow>,
    /// Whether nothing says what answered those. They are then answered again, and must come out the same.
    must_check: bool,
}

impl Earlier {
    /// Fails if the output has answers that would be lost, unless they are to be redone. `keys` has those of the job's rows.
    pub fn open(path: &Path, readers: Readers, layout: &Layout, keys: &[RecordKey], redo: bool) -> Outcome<Self> {
        let table = StoredTable::read(ResumableFile::open_unread(path, readers)?, path, layout)?;
        if !is_start_of(keys, &table.rows) {
            check_strays(path, &table.rows, keys, redo)?;
        }
        // A new version replaces the file that a link leads to, and gets no more readers than that has.
        let path = if path.is_symlink() { path.canonicalize().unwrap_or(path.into()) } else { path.into() };
        let readers = table.file.file.metadata().map_or(readers, |metadata| readers.and(Readers::of(&metadata)));
        Ok(Self { path, table, readers })
    }
}

/// Deals with the answers to rows that the input no longer has.
fn check_strays(path: &Path, rows: &[StoredRow], keys: &[RecordKey], redo: bool) -> Result<()> {
    let name = path.display();
    let keys = HashSet::<_>::from_iter(keys);
    let mut strays = (1..).zip(rows).filter(|(_, row)| !row.has_error && !keys.contains(&row.key));
    let Some((first, _)) = strays.next() else { return Ok(()) };
    let count = strays.count() + 1;
    ensure!(
        count == 1 || rows.iter().any(|row| keys.contains(&row.key)),
        Io,
        "{name} has answers to another table, with none of these rows; delete it, or give another --output"
    );
    ensure!(
        redo,
        Io,
        "{name} has answers to rows that have been changed or removed ({count} in all, the first in its row {first}); add \
         --redo to bring it up to date, or give another --output"
    );
    note!("Dropping {} to rows that have been changed or removed.", counted(count as u64, "answer"));
    Ok(())
}

fn is_start_of(keys: &[RecordKey], rows: &[StoredRow]) -> bool {
    rows.len() <= keys.len() && rows.iter().zip(keys).all(|(row, key)| row.key == *key)
}

impl<'a> TableOutput<'a> {
    /// An output that cannot be read back, such as stdout.
    pub fn stream(mut sink: OutputFile, layout: &'a Layout, header: &str, rows: usize) -> Outcome<Self> {
        sink.repair(&[])?;
        sink.append(header)?;
        Ok(Self {
            layout,
            sink,
            written: 0,
            counts: Counts { pending: rows as u64, ..Counts::default() },
            replaced: None,
        })
    }

    /// Goes on with a file. With `redo`, rows with an error or with another fingerprint are answered again.
    pub fn resume(
        earlier: Earlier,
        layout: &'a Layout,
        header: &str,
        keys: &[RecordKey],
        fingerprint: Fingerprint,
        redo: bool,
    ) -> Outcome<Self> {
        let Earlier { path, table, readers } = &earlier;
        let stamp = Stamp::read(path);
        let is_same_job = table.rows.is_empty() || stamp.output == Some(fingerprint);
        ensure!(
            is_same_job || redo || stamp.output.is_none(),
            Io,
            "{} was answered with another model, prompt, schema or sampling; use the same ones, add --redo to answer it all \
             again, or give another --output",
            path.display()
        );
        let holds = |row: &&StoredRow| !redo || (is_same_job && !row.has_error);
        if is_same_job && is_start_of(keys, &table.rows) && table.rows.iter().all(|row| holds(&row)) {
            Stamp { output: Some(fingerprint), replacement: None }.write(path, *readers)?;
            let _ = fs::remove_file(companion(path, REPLACEMENT_SUFFIX));
            return Self::append_to(earlier.table, &earlier.path, earlier.readers, layout, header, keys);
        }

        let new_path = companion(path, REPLACEMENT_SUFFIX);
        let open_new = || StoredTable::read(ResumableFile::open_unread(&new_path, *readers)?, &new_path, layout);
        let resumed =
            open_new().ok().filter(|new| stamp.replacement == Some(fingerprint) && is_start_of(keys, &new.rows));
        let new = match resumed {
            Some(new) => new,
            None => {
                let _ = fs::remove_file(&new_path);
                open_new()?
            }
        };
        Stamp { replacement: Some(fingerprint), ..stamp }.write(path, *readers)?;
        let mut output = Self::append_to(new, &new_path, *readers, layout, header, keys)?;
        let rows = HashMap::from_iter(table.rows.iter().filter(holds).map(|row| (row.key, *row)));
        let must_check = !is_same_job && !redo;
        if !is_same_job && redo {
            note!("The model, the prompt or a setting may have changed, so every row is answered again.");
        }
        if must_check {
            note!(
                "Nothing says what answered the rows in {}, so they are answered again to check them.",
                path.display()
            );
        } else {
            for row in keys[output.written..].iter().filter_map(|key| rows.get(key)) {
                output.counts.count_done(row);
            }
        }
        Ok(Self { replaced: Some(Replaced { earlier, fingerprint, rows, must_check }), ..output })
    }

    fn append_to(
        table: StoredTable,
        path: &Path,
        readers: Readers,
        layout: &'a Layout,
        header: &str,
        keys: &[RecordKey],
    ) -> Outcome<Self> {
        let mut sink = OutputFile::of_file(table.file, path, readers);
        sink.repair(&[])?;
        if table.is_blank {
            sink.append(header)?;
        }
        let mut counts = Counts { pending: keys.len() as u64, ..Counts::default() };
        table.rows.iter().for_each(|row| counts.count_done(row));
        Ok(Self { layout, sink, written: table.rows.len(), counts, replaced: None })
    }

    /// The answer that an earlier run gave to a row, if that still holds.
    pub fn earlier_answer(&self, key: &RecordKey) -> Outcome<Option<Spelled>> {
        self.replaced
            .as_ref()
            .filter(|replaced| !replaced.must_check)
            .map_or(Ok(None), |it| it.answer(key, self.layout))
    }

    /// Writes the next row. `line` is its line in the input.
    pub fn append(&mut self, line: u64, key: &RecordKey, mut row: Spelled, answer: Spelled) -> Outcome {
        if let Some(replaced) = self.replaced.as_ref().filter(|replaced| replaced.must_check) {
            ensure!(
                replaced.answer(key, self.layout)?.is_none_or(|earlier| earlier == answer),
                Io,
                "{} has another answer to line {line} than this job gives; add --redo to replace its answers, or give another \
                 --output",
                replaced.earlier.path.display()
            );
        }
        row.extend(answer);
        self.sink.append(&self.layout.line(&row))
    }

    pub fn finish(mut self) -> Outcome {
        self.sink.finish()?;
        let Some(Replaced { earlier: Earlier { path, table, readers }, fingerprint, .. }) = self.replaced else {
            return Ok(());
        };
        let new_path = companion(&path, REPLACEMENT_SUFFIX);
        // A kill between these steps must not leave either version with the fingerprint of the other.
        Stamp { output: None, replacement: Some(fingerprint) }.write(&path, readers)?;
        drop((self.sink, table));
        fs::rename(new_path, &path).map_err(|cause| Error::io("replace", &path, &cause))?;
        Ok(Stamp { output: Some(fingerprint), replacement: None }.write(&path, readers)?)
    }
}

impl Replaced {
    fn answer(&self, key: &RecordKey, layout: &Layout) -> Outcome<Option<Spelled>> {
        let answer = self.rows.get(key).map(|row| self.earlier.table.answer(row, layout)).transpose();
        Ok(answer.map_err(|cause| Error::io("read", &self.earlier.path, &cause))?)
    }
}

impl Counts {
    fn count_done(&mut self, row: &StoredRow) {
        self.pending -= 1;
        *if row.has_error { &mut self.rejected } else { &mut self.answered } += 1;
    }
}
