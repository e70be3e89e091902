//! What chat templates expect of Python and of Transformers, beyond Jinja itself.

use minijinja::{
    Environment, Error, ErrorKind, Value,
    value::{Kwargs, ValueKind, from_args},
};

use super::SHIELD;

/// Starts the detail of an error that a template raised on purpose.
pub(super) const RAISED: &str = "raised: ";

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 256;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        let ours = value.as_str().map(|text| string_method(text, method, arguments)).transpose()?.flatten();
        ours.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments), Ok)
    });
    let is_container = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("iterable", is_container);
    environment.add_test("sequence", is_container);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_filter("length", |value: &Value| {
        let len = if value.is_undefined() { Some(0) } else { value.len() };
        len.ok_or_else(|| invalid(format!("a value of type {} has no length", value.kind())))
    });
    environment.add_filter("indent", indent);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |reason: String| Err::<Value, _>(invalid(format!("{RAISED}{reason}"))));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|cause| invalid(cause.to_string()))
    });
}

fn invalid(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.into())
}

/// The methods of `str` that `minijinja-contrib` lacks, or has with another meaning.
fn string_method(text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    let parts = |split: Option<(&str, &str)>, otherwise: [&str; 3]| -> Result<Value, Error> {
        Ok(Value::from_iter(
            split.map_or(Ok(otherwise), |(before, after)| argument().map(|middle| [before, middle, after]))?,
        ))
    };
    Ok(Some(match method {
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => parts(text.split_once(argument()?), [text, "", ""])?,
        "rpartition" => parts(text.rsplit_once(argument()?), ["", "", text])?,
        "index" => text[..text.find(argument()?).ok_or_else(|| invalid("substring not found"))?].chars().count().into(),
        "rsplit" => {
            let (separator, limit): (&str, Option<i64>) = from_args(arguments)?;
            let limit = limit.and_then(|limit| usize::try_from(limit).ok()).map_or(usize::MAX, |limit| limit + 1);
            text.rsplitn(limit, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        "title" => {
            let words = text.split_inclusive(|character: char| !character.is_alphabetic());
            let words = words.map(|word| word.split_at(word.ceil_char_boundary(1)));
            words.map(|(first, rest)| first.to_uppercase() + &rest.to_lowercase()).collect::<String>().into()
        }
        _ => return Ok(None),
    }))
}

/// Jinja's filter, which unlike MiniJinja's keeps a final line break.
fn indent(text: String, width: Option<usize>, first: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let spaces = " ".repeat(options.get::<Option<usize>>("width")?.or(width).unwrap_or(4).min(MAX_INDENT));
    let first = options.get::<Option<bool>>("first")?.or(first).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let lines = text.split('\n').enumerate().map(|(index, line)| {
        let indented = if index == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", if indented { &spaces } else { "" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// Python's `json.dumps`, which unlike Jinja's filter keeps the order of keys and does not escape HTML.
fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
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
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false),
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
            kind => return Err(invalid(format!("tojson cannot write this value of type {kind}"))),
        }
        Ok(())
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
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.text += &self.colon;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text += &format!("\n{}", indent.repeat(depth));
        }
    }

    fn string(&mut self, string: &str) {
        for character in serde_json::Value::from(string).to_string().chars() {
            if !self.ensure_ascii || character <= '~' || character == SHIELD {
                self.text.push(character);
            } else {
                self.text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
    }
}

/// Both languages give the shortest digits and switch to exponents at the same sizes, but Python signs and pads those.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
