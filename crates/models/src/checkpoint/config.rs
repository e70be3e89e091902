//! Typed access to a model's hyperparameters, in `config.json` or in GGUF metadata.

use serde_json::Value;
use tokenmill_core::{Result, error};

/// The largest count or size that a setting may give. It keeps products of settings far from overflow.
const MAX_COUNT: u64 = 1 << 24;

const COUNT: &str = "a whole number from 1 to 16777216";

fn count(value: &Value) -> Option<usize> {
    value.as_u64().filter(|n| (1..=MAX_COUNT).contains(n)).map(|n| n as usize)
}

/// Whose naming convention settings or tensors follow. An APR file may follow either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Gguf,
    HuggingFace,
}

/// Whether this `model_type` is Gemma 4's assistant, which is a draft head and cannot run by itself.
pub(crate) fn is_assistant(architecture: &str) -> bool {
    architecture.starts_with("gemma4") && architecture.ends_with("assistant")
}

/// What a setting or tensor is called in a Hugging Face model and in GGUF. It is empty in a format that lacks it.
#[derive(Clone)]
pub(crate) struct Name {
    hf: String,
    gguf: String,
}

pub(crate) fn name(hf: impl Into<String>, gguf: impl Into<String>) -> Name {
    Name { hf: hf.into(), gguf: gguf.into() }
}

impl Name {
    pub fn in_format(&self, format: Format) -> &str {
        match format {
            Format::Gguf => &self.gguf,
            Format::HuggingFace => &self.hf,
        }
    }

    /// Appends a dot and a part to both spellings.
    pub fn join(&self, hf: &str, gguf: &str) -> Name {
        name(format!("{}.{hf}", self.hf), format!("{}.{gguf}", self.gguf))
    }
}

/// `config.json`, or the GGUF metadata under the architecture's prefix.
#[derive(Clone)]
pub(crate) struct Config {
    pub format: Format,
    pub architecture: String,
    values: Value,
    /// What messages call the source of settings that have Hugging Face names.
    pub origin: &'static str,
}

impl Config {
    pub fn new(format: Format, architecture: &str, values: Value) -> Self {
        Self { format, architecture: architecture.to_owned(), values, origin: "config.json" }
    }

    pub fn is_assistant(&self) -> bool {
        is_assistant(&self.architecture)
    }

    /// Fills in the keys that the settings lack from a JSON object. A key that is null stays null.
    pub fn add_defaults(&mut self, defaults: &str) {
        if let Some(values) = self.values.as_object_mut()
            && let Ok(Value::Object(defaults)) = serde_json::from_str(defaults)
        {
            for (key, value) in defaults {
                values.entry(key).or_insert(value);
            }
        }
    }

    /// Sets a key at the top level of a `config.json`.
    pub fn set(&mut self, key: &str, value: Value) {
        self.values[key] = value;
    }

    /// The name as a message should give it.
    pub fn describe(&self, name: &Name) -> String {
        match self.format {
            Format::Gguf => format!("`{}.{}`", self.architecture, name.gguf),
            Format::HuggingFace => format!("`{}` in {}", name.hf, self.origin),
        }
    }

    /// The value, unless it is absent or null. In `config.json`, dots lead into nested objects.
    pub fn get(&self, name: &Name) -> Option<&Value> {
        let value = match self.format {
            Format::Gguf => &self.values[format!("{}.{}", self.architecture, name.gguf)],
            Format::HuggingFace => name.hf.split('.').fold(&self.values, |object, key| &object[key]),
        };
        Some(value).filter(|value| !value.is_null())
    }

    /// The first of these names that has a value. If none has, it is the first name, for use in a message.
    pub fn first_present<'a>(&self, names: &'a [Name]) -> &'a Name {
        names.iter().find(|name| self.get(name).is_some()).unwrap_or(&names[0])
    }

    fn read<T>(
        &self,
        name: &Name,
        default: Option<T>,
        expected: &str,
        parse: impl Fn(&Value) -> Option<T>,
    ) -> Result<T> {
        let remedy = "repair the model or download it again";
        match self.get(name) {
            None => default.ok_or_else(|| error!(Model, "{} is missing; {remedy}", self.describe(name))),
            Some(value) => parse(value)
                .ok_or_else(|| error!(Model, "{} is {value}, but must be {expected}; {remedy}", self.describe(name))),
        }
    }

    /// A count or size. Without a default it is required.
    pub fn count(&self, name: &Name, default: Option<usize>) -> Result<usize> {
        self.read(name, default, COUNT, count)
    }

    /// A count that may be one number, or a list with a number for each layer.
    pub fn count_at(&self, name: &Name, layer: usize, default: Option<usize>) -> Result<usize> {
        self.read(name, default, COUNT, |value| count(value.get(layer).unwrap_or(value)))
    }

    /// Whether a setting is a list with a 0 for this layer. That is how GGUF marks a layer that lacks a module.
    pub fn is_zero_at(&self, name: &Name, layer: usize) -> bool {
        self.get(name).is_some_and(|list| list[layer] == 0)
    }

    /// A count for an optional feature. It is `None` if the setting is absent or 0.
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

    /// A positive number for an optional feature. It is `None` if the setting is absent or 0.
    pub fn optional_number(&self, name: &Name) -> Result<Option<f64>> {
        let is_set = self.get(name).is_some_and(|value| value.as_f64() != Some(0.0));
        is_set.then(|| self.number(name, None)).transpose()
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
