//! The values of a Go template, and how Go prints them and writes them as JSON.

use std::{collections::BTreeMap, fmt, ops::Range, rc::Rc};

use serde_json::Value as Json;

use super::Outcome;

/// Clones are cheap. A template can build only texts, so the depth of a value is that of the request's JSON.
#[derive(Clone)]
pub(super) enum Value {
    Nil,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    /// A slice of a shared array.
    List(Rc<[Value]>, Range<usize>),
    Map(Rc<BTreeMap<Rc<str>, Value>>),
    Struct(Rc<[Field]>),
    /// A list or a map whose Go type has a `String` method, and the text that it returns.
    Stringer(Rc<(Value, String)>),
}

pub(super) struct Field {
    pub name: &'static str,
    /// Its key in JSON.
    pub key: &'static str,
    pub value: Value,
    /// Go's `omitempty`.
    pub is_optional: bool,
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<&Json> for Value {
    fn from(json: &Json) -> Self {
        match json {
            Json::Null => Self::Nil,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => number.as_i64().map_or(Self::Float(number.as_f64().unwrap_or_default()), Self::Int),
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::list(items.iter().map(Self::from)),
            Json::Object(fields) => Self::map(fields.iter().map(|(key, value)| (key.as_str(), value.into()))),
        }
    }
}

impl Value {
    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        let items = Rc::<[Self]>::from_iter(items);
        Self::List(items.clone(), 0..items.len())
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Self)>) -> Self {
        Self::Map(Rc::new(entries.into_iter().map(|(key, value)| (key.into(), value)).collect()))
    }

    pub fn printed_as(self, text: String) -> Self {
        Self::Stringer(Rc::new((self, text)))
    }

    pub fn printed_as_json(self) -> Self {
        let json = self.to_json();
        self.printed_as(json)
    }

    /// The value without any `String` method.
    pub fn plain(&self) -> &Self {
        if let Self::Stringer(inner) = self { &inner.0 } else { self }
    }

    /// The length of a text in bytes, or of a list or a map.
    pub fn len(&self) -> Option<usize> {
        match self.plain() {
            Self::Text(text) => Some(text.len()),
            Self::List(_, range) => Some(range.len()),
            Self::Map(entries) => Some(entries.len()),
            _ => None,
        }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::List(items, range) = self.plain() { &items[range.clone()] } else { &[] }
    }

    pub fn is_true(&self) -> bool {
        match *self {
            Self::Nil => false,
            Self::Bool(flag) => flag,
            Self::Int(number) => number != 0,
            Self::Float(number) => number != 0.0,
            _ => self.len() != Some(0),
        }
    }

    pub fn field(&self, name: &str) -> Outcome<Self> {
        let found = match self.plain() {
            Self::Nil => Some(Self::Nil),
            Self::Map(entries) => Some(entries.get(name).cloned().unwrap_or(Self::Nil)),
            Self::Struct(fields) => fields.iter().find(|field| field.name == name).map(|field| field.value.clone()),
            _ => None,
        };
        found.ok_or_else(|| format!("reads the field `{name}` of a value that has none"))
    }

    /// As Go's `json.Marshal`: compact, with sorted keys in maps.
    pub fn to_json(&self) -> String {
        let joined = |parts: Vec<String>| parts.join(",");
        let member = |key: &str, value: &Self| format!("{}:{}", json_string(key), value.to_json());
        match self {
            Self::Nil => "null".to_owned(),
            Self::Bool(_) | Self::Int(_) | Self::Float(_) => self.to_string(),
            Self::Text(text) => json_string(text),
            Self::List(..) => format!("[{}]", joined(self.items().iter().map(Self::to_json).collect())),
            Self::Map(entries) => format!("{{{}}}", joined(entries.iter().map(|(key, it)| member(key, it)).collect())),
            Self::Struct(fields) => {
                let shown = fields.iter().filter(|field| !field.is_optional || field.value.is_true());
                format!("{{{}}}", joined(shown.map(|field| member(field.key, &field.value)).collect()))
            }
            // A list of one type is written as that type alone.
            Self::Stringer(inner) => match inner.0.items() {
                [Self::Text(only)] => json_string(only),
                _ => inner.0.to_json(),
            },
        }
    }
}

/// Go also escapes what is unsafe in HTML and in JavaScript.
fn json_string(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len() + 2);
    for character in Json::from(text).to_string().chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

/// Go's `%v`, except that a struct is written as JSON. Templates are written for that, though some releases of Ollama
/// print a tool's `.Function` in Go's own notation.
impl fmt::Display for Value {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Nil => output.write_str("<nil>"),
            Self::Bool(flag) => flag.fmt(output),
            Self::Int(number) => number.fmt(output),
            Self::Float(number) => number.fmt(output),
            Self::Text(text) => output.write_str(text),
            Self::List(..) => {
                write!(output, "[{}]", Vec::from_iter(self.items().iter().map(Self::to_string)).join(" "))
            }
            Self::Map(entries) => {
                let entries = Vec::from_iter(entries.iter().map(|(key, value)| format!("{key}:{value}")));
                write!(output, "map[{}]", entries.join(" "))
            }
            Self::Struct(_) => output.write_str(&self.to_json()),
            Self::Stringer(inner) => output.write_str(&inner.1),
        }
    }
}
