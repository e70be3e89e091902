//! The columns of the output, and how its rows are written and read back.

use std::{
    collections::HashMap,
    io::{BufRead, Read},
    path::Path,
};

use csv::{QuoteStyle, ReaderBuilder, WriterBuilder};
use serde_json::{Value, value::RawValue};
use tokenmill::Result;
use tokenmill_core::error;

use super::{cell::Cell, input::Table};

/// What makes a spreadsheet take a cell for a formula. Some East Asian versions take the wide forms too.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// The cells of a row as the output has them, without CSV's quotes.
pub type Spelled = Vec<String>;

pub struct Layout {
    /// It is `None` for JSON Lines.
    delimiter: Option<u8>,
    /// The input's columns, those of the answer, and last that of the error.
    columns: Vec<String>,
    pub input_width: usize,
    /// The schema's properties, if each has a column.
    properties: Option<Vec<String>>,
}

impl Layout {
    /// The extension of `output` decides the format. Without a known one, JSON Lines stays so, and other tables become CSV.
    pub fn new(table: &Table, schema: Option<&Value>, output: Option<&Path>) -> Result<Self> {
        let extension = output.and_then(Path::extension).unwrap_or_default().to_ascii_lowercase();
        let delimiter = match extension.to_str().unwrap_or_default() {
            "csv" => Some(b','),
            "tsv" | "tab" => Some(b'\t'),
            "jsonl" | "ndjson" | "json" => None,
            "xlsx" | "xls" | "ods" => {
                return Err(error!(InvalidInput, "--output cannot be a workbook; end its name in .csv"));
            }
            _ => (!table.is_json()).then_some(b','),
        };
        let properties = schema.and_then(properties_of);
        let mut columns = table.columns.clone();
        for mut name in properties.clone().unwrap_or(vec!["answer".into()]).into_iter().chain(["error".into()]) {
            while columns.contains(&name) {
                name.insert_str(0, "answer_");
            }
            columns.push(name);
        }
        Ok(Self { delimiter, columns, input_width: table.columns.len(), properties })
    }

    pub fn is_json(&self) -> bool {
        self.delimiter.is_none()
    }

    /// The first line of CSV or TSV.
    pub fn header(&self) -> String {
        if self.is_json() {
            String::new()
        } else {
            self.line(&Vec::from_iter(self.columns.iter().map(|it| as_text(it))))
        }
    }

    pub fn spell(&self, cells: &[Cell]) -> Spelled {
        let spell = |cell: &Cell| match (cell, self.is_json()) {
            (Cell::Absent, _) => String::new(),
            (Cell::Text(text), true) => Value::from(text.as_str()).to_string(),
            (Cell::Text(text), false) => as_text(text),
            (Cell::Json(json), false) if json == "null" => String::new(),
            // JSON has line breaks only between its values.
            (Cell::Json(json), _) => json.replace(['\n', '\r'], ""),
        };
        cells.iter().map(spell).collect()
    }

    /// The cells that follow the input's, for a reply's `text` and a row's `error`. `is_json` says that a schema shaped the text.
    pub fn answer(&self, text: Option<&str>, is_json: bool, mut error: Option<String>) -> Spelled {
        let mut cells = match (&self.properties, text) {
            (None, None) => vec![Cell::Absent],
            (None, Some(text)) => {
                vec![
                    serde_json::from_str(text)
                        .ok()
                        .filter(|_| is_json)
                        .map_or(Cell::Text(text.into()), Cell::of_answer),
                ]
            }
            (Some(properties), _) => {
                let text = text.unwrap_or("{}");
                let mut object: HashMap<String, &RawValue> = serde_json::from_str(text).unwrap_or_else(|_| {
                    error = Some(format!("the answer is no object, so give the schema that type: {text}"));
                    HashMap::new()
                });
                let cells =
                    properties.iter().map(|name| object.remove(name).map_or(Cell::Absent, Cell::of_answer)).collect();
                if let Some(other) = object.keys().min() {
                    error.get_or_insert(format!(
                        "the answer also had {other:?}, which has no column; list it in the schema"
                    ));
                }
                cells
            }
        };
        cells.push(error.map_or(Cell::Json("null".into()), |message| Cell::Text(message.replace(['\n', '\r'], " "))));
        self.spell(&cells)
    }

    pub fn has_error(&self, row: &[String]) -> bool {
        row.last().is_some_and(|error| error != if self.is_json() { "null" } else { "" })
    }

    pub fn line(&self, row: &[String]) -> String {
        let Some(delimiter) = self.delimiter else {
            let present = self.columns.iter().zip(row).filter(|(_, json)| !json.is_empty());
            let members = present.map(|(name, json)| format!("{}:{json}", Value::from(name.as_str())));
            return format!("{{{}}}\n", Vec::from_iter(members).join(","));
        };
        // LibreOffice splits at any of these by default, which could start a formula in the middle of a cell.
        let has_delimiter = row.iter().any(|cell| cell.contains([',', ';', '\t']));
        let quote_style = if has_delimiter { QuoteStyle::NonNumeric } else { QuoteStyle::Necessary };
        let mut writer = WriterBuilder::new().delimiter(delimiter).quote_style(quote_style).from_writer(Vec::new());
        // Writing to memory does not fail.
        let _ = writer.write_record(row);
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
    }

    /// Reads back the rows of an output, from the start of one. Each comes with its length, and is `None` if it has other columns.
    pub fn read_rows<'a>(
        &'a self,
        text: impl BufRead + 'a,
    ) -> Box<dyn Iterator<Item = std::io::Result<(Option<Spelled>, u64)>> + 'a> {
        match self.delimiter {
            Some(delimiter) => Box::new(self.read_csv(text, delimiter)),
            None => {
                Box::new(text.split(b'\n').map(|line| line.map(|line| (self.read_json(&line), line.len() as u64 + 1))))
            }
        }
    }

    fn read_csv(
        &self,
        text: impl Read,
        delimiter: u8,
    ) -> impl Iterator<Item = std::io::Result<(Option<Spelled>, u64)>> {
        let mut reader = ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text);
        std::iter::from_fn(move || {
            let start = reader.position().byte();
            let record = reader.byte_records().next()?;
            let cells = |record: csv::ByteRecord| {
                let cells = record.iter().map(|cell| String::from_utf8_lossy(cell).into_owned());
                (record.len() == self.columns.len()).then(|| cells.collect())
            };
            Some(record.map(|record| (cells(record), reader.position().byte() - start)).map_err(Into::into))
        })
    }

    fn read_json(&self, line: &[u8]) -> Option<Spelled> {
        let mut object: HashMap<String, &RawValue> = serde_json::from_slice(line).ok()?;
        let row =
            Vec::from_iter(self.columns.iter().map(|name| object.remove(name).map_or("", RawValue::get).to_owned()));
        (object.is_empty() && row.last().is_some_and(|error| !error.is_empty())).then_some(row)
    }
}

/// The names of the properties, if every answer is an object that has some.
fn properties_of(schema: &Value) -> Option<Vec<String>> {
    // OpenAI's form wraps the schema, and some libraries refer to it from the top.
    let schema = schema.get("schema").unwrap_or(schema);
    let referred = schema["$ref"].as_str().and_then(|target| schema.pointer(target.strip_prefix('#')?));
    let schema = referred.unwrap_or(schema);
    let properties = schema["properties"].as_object().filter(|properties| !properties.is_empty())?;
    (schema["type"].is_null() || schema["type"] == "object").then(|| properties.keys().cloned().collect())
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula. A plain number stays as it is.
fn as_text(text: &str) -> String {
    let is_number = text.bytes().all(|byte| b"0123456789.,+-eE%".contains(&byte))
        && text.trim_end_matches('%').replace(',', "").parse::<f64>().is_ok();
    let start = text.trim_start_matches(|it: char| it.is_whitespace() || it.is_control() || it == '\u{feff}');
    if start.starts_with(FORMULA_STARTS) && !is_number { format!("'{text}") } else { text.to_owned() }
}
