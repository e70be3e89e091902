//! Writes values as Python's `json.dumps` does.

use minijinja::{
    Error, Value,
    value::{Kwargs, ValueKind},
};

use super::{MAX_DEPTH, MAX_INDENT, invalid, sizes};
use crate::tokenizer::ESCAPE;

/// Transformers' `tojson` filter. Unlike Jinja's, it keeps the order of keys and does not escape HTML.
pub(super) fn to_json(value: &Value, ensure_ascii: Option<&Value>, options: Kwargs) -> Result<String, Error> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(indent) if !indent.is_none() => Some(
            indent.as_str().map_or_else(|| " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)), str::to_owned),
        ),
        _ => None,
    };
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut writer = JsonWriter {
        ensure_ascii: options
            .get::<Option<bool>>("ensure_ascii")?
            .or(ensure_ascii.map(Value::is_true))
            .unwrap_or(false),
        sort_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
        comma,
        colon,
        text: String::new(),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct JsonWriter {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    text: String,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.text += &float(value.clone().try_into()?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_DEPTH => {
                self.container(value, depth)?
            }
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                return Err(invalid(format!("tojson takes up to {MAX_DEPTH} levels")));
            }
            kind => return Err(invalid(format!("tojson cannot write this value of type {kind}"))),
        }
        sizes::check(self.text.len())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            self.text += if index > 0 { &self.comma } else { "" };
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.to_string());
                self.text += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = &self.indent {
            sizes::check(self.text.len() + indent.len().saturating_mul(depth))?;
            self.text += &format!("\n{}", indent.repeat(depth));
        }
        Ok(())
    }

    fn string(&mut self, string: &str) {
        for character in serde_json::Value::from(string).to_string().chars() {
            if !self.ensure_ascii || character <= '~' || character == ESCAPE {
                self.text.push(character);
            } else {
                self.text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
    }
}

/// Formats a float as Python does. Rust gives the same digits and switches to an exponent at the same sizes, but Python
/// signs and pads the exponent.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
