//! Reads the fields of a request, and names the one that is wrong. A field that is null counts as absent.

use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::{Refusal, Result};

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

impl<'a> Field<'a> {
    pub fn body(value: &'a Value) -> Result<Self> {
        let body = value.is_object().then(|| Self { value, path: String::new() });
        body.ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "the body must be a JSON object"))
    }

    pub fn get(&self, key: &str) -> Self {
        Self {
            value: &self.value[key],
            path: if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) },
        }
    }

    /// The first of these that is set and is no empty string, or else the first that is set, or else the first.
    pub fn any(&self, keys: &[&str]) -> Self {
        let set = keys.iter().map(|key| self.get(key)).filter(Self::is_set);
        set.min_by_key(|field| *field.value == "").unwrap_or_else(|| self.get(keys[0]))
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// `problem` completes the sentence "FIELD ...".
    pub fn refuse(&self, problem: &str) -> Refusal {
        Refusal::of_field(&self.path, format!("`{}` {problem}", self.path))
    }

    pub fn wrong(&self, wanted: &str) -> Refusal {
        self.refuse(&format!("{}must be {wanted}", if self.is_set() { "" } else { "is missing; it " }))
    }

    /// For an error of the library about this field.
    pub fn blame(&self, error: tokenmill::Error) -> Refusal {
        Refusal::of_request(&error, &self.path)
    }

    pub fn read<T>(&self, wanted: &str, parse: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.is_set().then(|| parse(self.value).ok_or_else(|| self.wrong(wanted))).transpose()
    }

    pub fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.wrong("a string"))
    }

    pub fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub fn is_on(&self) -> Result<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let wanted = format!("a number from {} to {}", range.start(), range.end());
        self.read(&wanted, |value| value.as_f64().map(|number| number as f32).filter(|number| range.contains(number)))
    }

    /// A whole number, which some languages write as `5.0`.
    pub fn whole(&self, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let wanted = match *range.end() {
            i64::MAX => format!("a whole number, {} or more", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        let round = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        self.read(&wanted, |value| value.as_i64().or_else(|| round(value)).filter(|number| range.contains(number)))
    }

    pub fn count(&self, range: RangeInclusive<i64>) -> Result<Option<usize>> {
        Ok(self.whole(range)?.map(|number| usize::try_from(number.max(0)).unwrap_or(usize::MAX)))
    }

    /// One of these words.
    pub fn word(&self, words: &[&str]) -> Result<Option<&'a str>> {
        self.read(&format!("one of: {}", words.join(", ")), |value| value.as_str().filter(|word| words.contains(word)))
    }

    pub fn required_word(&self, words: &[&str]) -> Result<&'a str> {
        self.word(words)?.ok_or_else(|| self.wrong(&format!("one of: {}", words.join(", "))))
    }

    pub fn map(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    /// A field that is an object, if it is there.
    pub fn object(&self, key: &str) -> Result<Self> {
        let field = self.get(key);
        field.map()?;
        Ok(field)
    }

    /// The items of a list. There are none if it is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let (items, path) = (self.read("a list", Value::as_array)?.into_iter().flatten(), self.path.clone());
        Ok(items.enumerate().map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    /// The items of a list of objects.
    pub fn objects(&self) -> Result<Vec<Self>> {
        self.items()?.map(|item| if item.value.is_object() { Ok(item) } else { Err(item.wrong("an object")) }).collect()
    }

    /// The items of a list, or else the field alone.
    pub fn one_or_many(&self) -> Result<Vec<Self>> {
        Ok(if self.value.is_array() || !self.is_set() { self.items()?.collect() } else { vec![self.clone()] })
    }

    /// Refuses any of these fields that asks for something: one that is not absent, false, zero or empty.
    pub fn unsupported(&self, keys: &[&str], remedy: &str) -> Result<()> {
        let asks = |field: &Self| match field.value {
            Value::Null => false,
            Value::Bool(is_on) => *is_on,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(_) => true,
        };
        keys.iter()
            .map(|key| self.get(key))
            .find(asks)
            .map_or(Ok(()), |field| Err(field.refuse(&format!("is not supported; {remedy}"))))
    }

    /// Refuses the field unless it has the value that changes nothing.
    pub fn only(&self, neutral: Value) -> Result<()> {
        let is_neutral = *self.value == neutral || (neutral.is_number() && self.value.as_f64() == neutral.as_f64());
        if !self.is_set() || is_neutral {
            Ok(())
        } else {
            Err(self.refuse(&format!("is supported only as {neutral}; leave it out")))
        }
    }

    /// The texts of a string, or of a list of parts of these kinds.
    pub fn parts(&self, kinds: &[&str]) -> Result<Vec<String>> {
        if !self.value.is_array() {
            let text = self.read("a string or a list of text parts", Value::as_str)?;
            return Ok(Vec::from_iter(text.map(str::to_owned)));
        }
        let texts = self.objects()?.into_iter().map(|part| match part.get("type").required_text()? {
            "refusal" => part.get("refusal").required_text(),
            kind if kinds.contains(&kind) => part.get("text").required_text(),
            _ => Err(part.not_text()),
        });
        texts.map(|text| text.map(str::to_owned)).collect()
    }

    pub fn not_text(&self) -> Refusal {
        let kind: String = self.value["type"].as_str().unwrap_or_default().chars().take(40).collect();
        self.refuse(&format!("is of type `{kind}`, which is not supported; send text only"))
    }
}
