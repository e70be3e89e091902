//! Typed access to a model's settings, under the names that either format gives them.

use serde_json::Value;
use tokenmill_core::{Result, error};

/// The largest count or size that a setting may give. It keeps products of settings far from overflow.
const MAX_COUNT: u64 = 1 << 24;

const COUNT: &str = "a whole number from 1 to 16777216";

fn count(value: &Value) -> Option<usize> {
    value.as_u64().filter(|n| (1..=MAX_COUNT).contains(n)).map(|n| n as usize)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Gguf,
    Folder,
}

pub(crate) fn is_assistant(architecture: &str) -> bool {
    architecture.starts_with("gemma4") && architecture.ends_with("assistant")
}

/// What a setting or tensor is called in a Hugging Face folder and in GGUF.
#[derive(Clone)]
pub(crate) struct Name {
    folder: String,
    gguf: String,
}

pub(crate) fn name(folder: impl Into<String>, gguf: impl Into<String>) -> Name {
    Name { folder: folder.into(), gguf: gguf.into() }
}

impl Name {
    pub fn spelled(&self, format: Format) -> &str {
        match format {
            Format::Gguf => &self.gguf,
            Format::Folder => &self.folder,
        }
    }

    /// Appends a dot and a part to both spellings.
    pub fn join(&self, folder: &str, gguf: &str) -> Name {
        name(format!("{}.{folder}", self.folder), format!("{}.{gguf}", self.gguf))
    }
}

/// `config.json`, or the GGUF metadata under the architecture's prefix. An empty name is absent from that format.
#[derive(Clone)]
pub(crate) struct Config {
    pub format: Format,
    pub architecture: String,
    values: Value,
    /// Where a folder's kind of settings came from, as messages put it.
    pub origin: &'static str,
}

impl Config {
    pub fn new(format: Format, architecture: &str, values: Value) -> Self {
        Self { format, architecture: architecture.to_owned(), values, origin: "config.json" }
    }

    /// Whether it is that of a drafter for Gemma 4.
    pub fn is_assistant(&self) -> bool {
        is_assistant(&self.architecture)
    }

    /// Gives a folder's settings those of a JSON object that they lack. A setting that is null stays so.
    pub fn add_defaults(&mut self, defaults: &str) {
        if let (Format::Folder, Some(values), Ok(Value::Object(defaults))) =
            (self.format, self.values.as_object_mut(), serde_json::from_str(defaults))
        {
            defaults.into_iter().for_each(|(key, value)| _ = values.entry(key).or_insert(value));
        }
    }

    /// Sets a key at the top level of a folder's settings.
    pub fn set(&mut self, key: &str, value: Value) {
        self.values[key] = value;
    }

    /// The name as a message should give it.
    pub fn describe(&self, name: &Name) -> String {
        match self.format {
            Format::Gguf => format!("`{}.{}`", self.architecture, name.gguf),
            Format::Folder => format!("`{}` in {}", name.folder, self.origin),
        }
    }

    /// The value, unless it is absent or null. In a folder, dots lead into nested objects.
    pub fn get(&self, name: &Name) -> Option<&Value> {
        let value = match self.format {
            Format::Gguf => &self.values[format!("{}.{}", self.architecture, name.gguf)],
            Format::Folder => name.folder.split('.').fold(&self.values, |object, key| &object[key]),
        };
        Some(value).filter(|value| !value.is_null())
    }

    /// The first of some names that has a value, or else the first of all.
    pub fn first<'a>(&self, names: &'a [Name]) -> &'a Name {
        names.iter().find(|name| self.get(name).is_some()).unwrap_or(&names[0])
    }

    fn read<T>(&self, name: &Name, default: Option<T>, wanted: &str, parse: impl Fn(&Value) -> Option<T>) -> Result<T> {
        let remedy = "repair the model or download it again";
        match self.get(name) {
            None => default.ok_or_else(|| error!(Model, "{} is missing; {remedy}", self.describe(name))),
            Some(value) => parse(value)
                .ok_or_else(|| error!(Model, "{} is {value}, but must be {wanted}; {remedy}", self.describe(name))),
        }
    }

    /// A count or size. Without a default it is required.
    pub fn count(&self, name: &Name, default: Option<usize>) -> Result<usize> {
        self.read(name, default, COUNT, count)
    }

    /// A count that may be given for each layer.
    pub fn count_at(&self, name: &Name, layer: usize, default: Option<usize>) -> Result<usize> {
        self.read(name, default, COUNT, |value| count(value.get(layer).unwrap_or(value)))
    }

    /// A count that is absent or 0 where there is no such thing.
    pub fn optional_count(&self, name: &Name) -> Result<Option<usize>> {
        self.read(name, Some(None), COUNT, |value| if value == 0 { Some(None) } else { count(value).map(Some) })
    }

    pub fn flag(&self, name: &Name, default: bool) -> Result<bool> {
        self.read(name, Some(default), "true or false", Value::as_bool)
    }

    /// A positive number. Without a default it is required.
    pub fn number(&self, name: &Name, default: Option<f64>) -> Result<f64> {
        self.read(name, default, "a positive number", |value| value.as_f64().filter(|&x| x > 0.0))
    }

    /// Refuses a setting that is present with any value but these, which are the ones that we implement.
    pub fn allow_only(&self, name: &Name, allowed: &[Value]) -> Result<()> {
        let same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
        match self.get(name) {
            Some(value) if !allowed.iter().any(|allowed| same(allowed, value)) => Err(error!(
                Model,
                "{} is {value}, which is not supported; use a release of the model without that setting",
                self.describe(name)
            )),
            _ => Ok(()),
        }
    }
}
