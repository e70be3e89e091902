//! Reads the rows of a table in CSV, TSV or JSON Lines. They are read several times, and are never all in memory.

use std::collections::{HashMap, HashSet};

use csv::ByteRecord;
use serde_json::{Map, Value, value::RawValue};
use tokenmill::Result;
use tokenmill_core::{ensure, error};
use tokenmill_server::MAX_BODY_BYTES;

use super::{
    cell::{Cell, Row},
    dialect::{Dialect, is_blank},
};
use crate::{
    input_file::{InputFile, Line},
    output::note,
};

/// As many as a sheet of Excel has.
const MAX_COLUMNS: usize = 16_384;

pub struct Table {
    pub file: InputFile,
    pub columns: Vec<String>,
    /// It is `None` for JSON Lines.
    dialect: Option<Dialect>,
}

impl Table {
    /// The content decides the format. `prompt` helps to find the header.
    pub fn open(file: InputFile, prompt: &str) -> Result<Self> {
        let first_line = file.lines()?.next().transpose()?.and_then(|line| line.text).unwrap_or_default();
        let after = |opening: &[u8]| first_line.trim_ascii().strip_prefix(opening).map(<[u8]>::trim_ascii);
        ensure!(
            !matches!(after(b"["), Some([] | [b'{', ..])),
            Io,
            "{} is one JSON list; give JSON Lines, with an object on each line, as from `jq -c '.[]'`",
            file.name
        );
        let is_json = matches!(after(b"{"), Some([] | [b'"' | b'}', ..]));
        let dialect = if is_json { None } else { Some(Dialect::detect(&file, prompt)?) };
        let columns = match &dialect {
            Some(dialect) => named_columns(&file, dialect)?,
            None => keys(&file)?,
        };
        Ok(Self { file, columns, dialect })
    }

    pub fn is_json(&self) -> bool {
        self.dialect.is_none()
    }

    pub fn rows(&self) -> Result<Box<dyn Iterator<Item = Result<Row>> + '_>> {
        Ok(match &self.dialect {
            Some(dialect) => Box::new(records(&self.file, dialect)?.map(|record| self.csv_row(record?))),
            None => Box::new(self.file.lines()?.map(|line| self.json_row(&line?))),
        })
    }

    fn csv_row(&self, (line, record): (u64, ByteRecord)) -> Result<Row> {
        let cell = |index: usize| match str::from_utf8(record.get(index).unwrap_or_default()) {
            Ok(text) => Ok(Cell::Text(text.to_owned())),
            Err(_) => Err(error!(Io, "line {line} of {} is not UTF-8; save the file as CSV UTF-8", self.file.name)),
        };
        Ok(Row { line, cells: (0..self.columns.len()).map(cell).collect::<Result<_>>()? })
    }

    fn json_row(&self, line: &Line) -> Result<Row> {
        let object: HashMap<String, &RawValue> = parse_line(&self.file, line, serde_json::from_slice)?;
        let cell = |name: &String| object.get(name).map_or(Cell::Absent, |value| Cell::of_json(value));
        Ok(Row { line: line.number, cells: self.columns.iter().map(cell).collect() })
    }
}

/// The rows below the header, each with its line.
fn records<'a>(
    file: &'a InputFile,
    dialect: &Dialect,
) -> Result<impl Iterator<Item = Result<(u64, ByteRecord)>> + use<'a>> {
    Ok(dialect.rows(file.reader()?).map(|record| record.map_err(|cause| file.read_error(&cause.into()))))
}

/// The header's names, without the empty columns that a spreadsheet may add at the right.
fn named_columns(file: &InputFile, dialect: &Dialect) -> Result<Vec<String>> {
    let name = &file.name;
    let header = &dialect.header;
    ensure!(
        !header.iter().any(|it| it.contains('\u{fffd}')),
        Io,
        "the header of {name} is not UTF-8; save it as CSV UTF-8"
    );
    let mut width = header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    for record in records(file, dialect)? {
        let (line, record) = record?;
        let cells = record.len() - record.iter().rev().take_while(|cell| is_blank(cell)).count();
        ensure!(
            cells <= header.len(),
            Io,
            "line {line} of {name} has {cells} cells, and the header {}; put quotes around a cell that has the delimiter",
            header.len()
        );
        width = width.max(cells);
    }
    check_width(width, name)?;

    let mut columns = header[..width].to_vec();
    let mut seen = HashSet::new();
    for (number, column) in (1..).zip(&mut columns) {
        if column.is_empty() && seen.contains("") {
            *column = format!("column {number}");
        }
        ensure!(seen.insert(column.clone()), Io, "{name} has two columns called {column:?}; rename one");
    }
    if dialect.title_rows > 0 {
        note!("The header of {name} is its row {}. What is above that is left out.", dialect.title_rows + 1);
    }
    Ok(columns)
}

/// The keys of all the lines, in the order in which they first appear.
fn keys(file: &InputFile) -> Result<Vec<String>> {
    let mut keys = Map::new();
    for line in file.lines()? {
        let object: Map<String, Value> = parse_line(file, &line?, serde_json::from_slice)?;
        keys.extend(object.into_iter().map(|(key, _)| (key, Value::Null)));
        check_width(keys.len(), &file.name)?;
    }
    Ok(keys.into_iter().map(|(key, _)| key).collect())
}

fn check_width(columns: usize, name: &str) -> Result<()> {
    ensure!(
        columns <= MAX_COLUMNS,
        Io,
        "{name} has more than {MAX_COLUMNS} columns, which is the limit; leave some out"
    );
    Ok(())
}

fn parse_line<'a, T>(file: &InputFile, line: &'a Line, parse: fn(&'a [u8]) -> serde_json::Result<T>) -> Result<T> {
    let place = || format!("line {} of {}", line.number, file.name);
    let too_long = || error!(Io, "{} is over the limit of {} MiB; shorten it", place(), MAX_BODY_BYTES >> 20);
    parse(line.text.as_deref().ok_or_else(too_long)?).map_err(|cause| {
        error!(
            Io,
            "{} is no JSON object (see its column {}); give one whole object on each line",
            place(),
            cause.column()
        )
    })
}
