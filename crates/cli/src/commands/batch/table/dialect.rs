//! Finds the delimiter, the quoting and the header of a CSV or TSV file as a spreadsheet saved it.

use std::io::{self, BufRead, Read};

use csv::{ByteRecord, ReaderBuilder};
use tokenmill::Result;
use tokenmill_core::{ensure, error};
use tokenmill_server::MAX_BODY_BYTES;

use super::template::Template;
use crate::input_file::InputFile;

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The header is looked for among so many rows, within so many bytes.
const SAMPLE_ROWS: usize = 50;
const SAMPLE_BYTES: u64 = 1 << 20;

pub struct Dialect {
    delimiter: u8,
    /// A TSV file need not quote anything. Its quotes are then text.
    has_quoting: bool,
    /// The rows above the header, such as a title.
    pub title_rows: usize,
    /// The header's cells, without white space around them.
    pub header: Vec<String>,
}

/// The first rows, as one delimiter splits them.
struct Sample {
    delimiter: u8,
    rows: Vec<Vec<String>>,
}

pub fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

fn filled_cells(row: &[String]) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

/// Turns CRLF and CR into LF, also within cells.
struct LineFeeds<R> {
    text: R,
    follows_cr: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.text.read(buffer)?;
            let mut kept = 0;
            for index in 0..len {
                let byte = buffer[index];
                if byte != b'\n' || !self.follows_cr {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.follows_cr = byte == b'\r';
            }
            if kept > 0 || len == 0 {
                return Ok(kept);
            }
        }
    }
}

/// The rows that have anything in them, each with the line on which it starts.
fn records<R: Read>(text: R, delimiter: u8, has_quoting: bool) -> impl Iterator<Item = csv::Result<(u64, ByteRecord)>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).quoting(has_quoting).has_headers(false).flexible(true);
    let mut reader = builder.from_reader(LineFeeds { text, follows_cr: false }.chain(&b"\n"[..]));
    let read = move || {
        let record = reader.byte_records().next()?;
        // A record's own position is before any blank lines above it.
        let lines = |record: &ByteRecord| 1 + record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        Some(record.map(|record| (reader.position().line().saturating_sub(lines(&record)), record)))
    };
    std::iter::from_fn(read).filter(|record| !record.as_ref().is_ok_and(|(_, row)| row.iter().all(is_blank)))
}

impl Sample {
    fn new(start: &[u8], delimiter: u8) -> Self {
        let cells = |(_, record): (u64, ByteRecord)| {
            record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect()
        };
        Self {
            delimiter,
            rows: records(start, delimiter, true).map_while(Result::ok).take(SAMPLE_ROWS).map(cells).collect(),
        }
    }

    /// The indices of the rows that could be the header. Each has more cells filled than any row above it.
    fn possible_headers(&self) -> Vec<usize> {
        let mut indices = Vec::from_iter(0..self.rows.len());
        indices.dedup_by(|row, above| filled_cells(&self.rows[*row]) <= filled_cells(&self.rows[*above]));
        indices
    }

    /// How well a header explains the rows below it: whether none is wider, and then how many columns it has.
    fn fit(&self, header: usize) -> (bool, usize) {
        let width = self.rows[header].len();
        let below = &self.rows[header + 1..];
        let fitting = below.iter().filter(|row| row.iter().skip(width).all(String::is_empty)).count();
        // One stray delimiter must not decide against the right one.
        (fitting == below.len() || (width > 1 && 2 * fitting >= below.len()), filled_cells(&self.rows[header]))
    }
}

impl Dialect {
    /// The header is the row that has the prompt's columns. If no row has them, it is the likeliest row.
    pub fn detect(input: &InputFile, prompt: &str) -> Result<Self> {
        let name = &input.name;
        let mut start = Vec::new();
        input.reader()?.take(SAMPLE_BYTES).read_to_end(&mut start).map_err(|cause| input.read_error(&cause))?;
        let is_workbook = start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xD0\xCF\x11\xE0");
        ensure!(!is_workbook, Io, "{name} is a workbook, and no text; save its sheet as CSV UTF-8");
        ensure!(
            !start.contains(&0),
            Io,
            "{name} is no text, or UTF-16 without a byte order mark; save it as CSV UTF-8"
        );

        let samples = DELIMITERS.map(|delimiter| Sample::new(&start, delimiter));
        let candidates =
            samples.iter().flat_map(|sample| sample.possible_headers().into_iter().map(move |row| (sample, row)));
        let rank = |&(sample, row): &(&Sample, usize)| {
            let has_columns = Template::new(prompt, &sample.rows[row], name).is_ok();
            let (is_fitting, columns) = sample.fit(row);
            (has_columns, is_fitting && columns > 1, is_fitting, std::cmp::Reverse(row), columns)
        };
        let best = candidates.rev().max_by_key(rank);
        let (sample, title_rows) = best.ok_or_else(|| error!(Io, "{name} is empty; give a table with a header"))?;

        let header = sample.rows[title_rows].clone();
        if let Err(cause) = Template::new(prompt, &header, name) {
            let lower_header = sample.rows.iter().position(|row| Template::new(prompt, row, name).is_ok());
            return Err(match lower_header {
                Some(row) => cause.append(&format!("; if its header is row {}, delete the rows above that", row + 1)),
                None => cause,
            });
        }
        let delimiter = sample.delimiter;
        let stray_quote = find_stray_quote(input, delimiter)?;
        if let Some(line) = stray_quote.filter(|_| delimiter != b'\t') {
            let remedy = "put such a cell in quotes as a whole, and double the quotes inside it";
            return Err(error!(
                Io,
                "line {line} of {name} opens a quote that does not close at the end of a cell; {remedy}"
            ));
        }
        Ok(Self { delimiter, has_quoting: stray_quote.is_none(), title_rows, header })
    }

    /// The rows below the header, each with its line.
    pub fn rows<R: Read>(&self, text: R) -> impl Iterator<Item = csv::Result<(u64, ByteRecord)>> + use<R> {
        records(text, self.delimiter, self.has_quoting).skip(self.title_rows + 1)
    }
}

/// The line of the first quoted cell that does not end properly. The csv crate reads on in such a cell, and so would join
/// rows without a word. It has no limit on the size of a row either, so that is checked here too.
fn find_stray_quote(input: &InputFile, delimiter: u8) -> Result<Option<u64>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Place {
        CellStart,
        Unquoted,
        Quoted,
        AfterQuote,
    }
    let mut reader = input.reader()?;
    let mut place = Place::CellStart;
    let mut line = 1;
    let mut quote_line = 1;
    let mut row_bytes = 0;
    let mut stray_quote = None;
    loop {
        let bytes = reader.fill_buf().map_err(|cause| input.read_error(&cause))?;
        if bytes.is_empty() {
            return Ok(stray_quote.or((place == Place::Quoted).then_some(quote_line)));
        }
        for &byte in bytes {
            let ends_line = matches!(byte, b'\r' | b'\n');
            place = match (place, byte) {
                (Place::CellStart, b'"') if stray_quote.is_none() => {
                    quote_line = line;
                    Place::Quoted
                }
                (Place::Quoted, b'"') => Place::AfterQuote,
                (Place::AfterQuote, b'"') | (Place::Quoted, _) => Place::Quoted,
                _ if ends_line || byte == delimiter => Place::CellStart,
                (Place::AfterQuote, _) => {
                    stray_quote = Some(quote_line);
                    Place::Unquoted
                }
                _ => Place::Unquoted,
            };
            line += u64::from(byte == b'\n');
            row_bytes = if ends_line && place != Place::Quoted { 0 } else { row_bytes + 1 };
            ensure!(
                row_bytes <= MAX_BODY_BYTES,
                Io,
                "the row around line {line} of {} is over the limit of {} MiB; shorten it, or close a quote that is open",
                input.name,
                MAX_BODY_BYTES >> 20
            );
        }
        let len = bytes.len();
        reader.consume(len);
    }
}
