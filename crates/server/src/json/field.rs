//! Typed access to the fields of a request, with errors that name the field. A null field counts as absent.

use std::{ops::RangeInclusive, sync::Arc};

use axum::http::StatusCode;
use serde_json::{Map, Value};
use tokenmill_models::is_truthy;

use super::field_log::FieldLog;
use crate::error::{ApiError, Result};

/// A value in a request, with its path from the top, such as `messages[0].content`.
#[derive(Clone)]
pub struct JsonField<'a> {
    pub(crate) value: &'a Value,
    pub(crate) path: String,
    pub(crate) log: Arc<FieldLog>,
}

impl<'a> JsonField<'a> {
    /// The top of a request, which must be an object.
    pub fn body(value: &'a Value) -> Result<Self> {
        let body = value.is_object().then(|| Self { value, path: String::new(), log: Arc::default() });
        body.ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, "the body must be a JSON object"))
    }

    /// A field of this object. It is null if it is absent. From here on, the caller must honour it, refuse it, or
    /// [ignore](Self::ignore) it.
    pub fn get(&self, key: &str) -> Self {
        let field = self.peek(key);
        self.log.note_read(&field.path);
        field
    }

    /// As [`Self::get`], but the field does not count as read.
    pub(crate) fn peek(&self, key: &str) -> Self {
        self.at(&self.value[key], if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) })
    }

    /// Another value of the same request, which errors call `path`.
    pub(crate) fn at<'b>(&self, value: &'b Value, path: String) -> JsonField<'b> {
        JsonField { value, path, log: self.log.clone() }
    }

    /// Accepts the field as a hint that has no effect. The response's warning names it.
    pub(crate) fn ignore(&self) {
        self.log.note_ignored(&self.path);
    }

    /// The field that goes by any of these names, as [`Self::or`] chooses it.
    pub(crate) fn any(&self, keys: &[&str]) -> Self {
        keys[1..].iter().fold(self.get(keys[0]), |chosen, key| chosen.or(self.get(key)))
    }

    /// This field, or `other`, which means the same. One that is set is preferred, then one that is not an empty string,
    /// and then this one. If the two differ, the other is ignored.
    pub(crate) fn or(self, other: Self) -> Self {
        let rank = |field: &Self| (!field.is_set(), *field.value == "");
        let (chosen, left) = if rank(&other) < rank(&self) { (other, self) } else { (self, other) };
        if left.is_used() && left.value != chosen.value {
            left.ignore();
        }
        chosen
    }

    /// Whether it is anything but absent, false, zero or empty.
    pub(crate) fn is_used(&self) -> bool {
        is_truthy(self.value)
    }

    pub(crate) fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// A 400 error about this field. `problem` completes the sentence "FIELD ...".
    pub fn invalid(&self, problem: &str) -> ApiError {
        ApiError::invalid_param(&self.path, format!("`{}` {problem}", self.path))
    }

    /// A 400 error which says that the field must be `wanted`.
    pub fn must_be(&self, wanted: &str) -> ApiError {
        self.invalid(&format!("{}must be {wanted}", if self.is_set() { "" } else { "is missing; it " }))
    }

    /// Turns a library error into an API error whose `param` is this field.
    pub(crate) fn wrap_error(&self, error: tokenmill::Error) -> ApiError {
        ApiError::with_param(&error, &self.path)
    }

    /// Parses the field if it is set. If `parse` fails, the error says that the field must be `wanted`.
    pub(crate) fn read<T>(&self, wanted: &str, parse: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.is_set().then(|| parse(self.value).ok_or_else(|| self.must_be(wanted))).transpose()
    }

    pub(crate) fn text(&self) -> Result<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    /// A string that must be present.
    pub fn required_text(&self) -> Result<&'a str> {
        self.text()?.ok_or_else(|| self.must_be("a string"))
    }

    pub(crate) fn flag(&self) -> Result<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub(crate) fn is_on(&self) -> Result<bool> {
        Ok(self.flag()? == Some(true))
    }

    pub(crate) fn number(&self, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let wanted = format!("a number from {} to {}", range.start(), range.end());
        self.read(&wanted, |value| value.as_f64().map(|number| number as f32).filter(|number| range.contains(number)))
    }

    /// An integer. Some languages write one as `5.0`, which is accepted.
    pub(crate) fn integer(&self, range: RangeInclusive<i64>) -> Result<Option<i64>> {
        let wanted = match *range.end() {
            i64::MAX => format!("a whole number, {} or more", range.start()),
            end => format!("a whole number from {} to {end}", range.start()),
        };
        let round = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        self.read(&wanted, |value| value.as_i64().or_else(|| round(value)).filter(|number| range.contains(number)))
    }

    /// An integer in which any negative value counts as 0.
    pub(crate) fn count(&self, range: RangeInclusive<i64>) -> Result<Option<usize>> {
        Ok(self.integer(range)?.map(|number| usize::try_from(number.max(0)).unwrap_or(usize::MAX)))
    }

    /// A length in which -1 means no limit, as in llama.cpp and Ollama.
    pub(crate) fn window(&self) -> Result<Option<usize>> {
        Ok(self.integer(-1..=i64::MAX)?.map(|count| count.try_into().unwrap_or(usize::MAX)))
    }

    /// A list of strings, if the field is set.
    pub(crate) fn texts(&self) -> Result<Option<Vec<String>>> {
        let texts = self.items()?.map(|item| item.required_text().map(str::to_owned)).collect::<Result<_>>()?;
        Ok(self.is_set().then_some(texts))
    }

    /// One of these words.
    pub fn word(&self, words: &[&str]) -> Result<Option<&'a str>> {
        self.read(&format!("one of: {}", words.join(", ")), |value| value.as_str().filter(|word| words.contains(word)))
    }

    pub(crate) fn required_word(&self, words: &[&str]) -> Result<&'a str> {
        self.word(words)?.ok_or_else(|| self.must_be(&format!("one of: {}", words.join(", "))))
    }

    /// An object, if the field is set.
    pub fn map(&self) -> Result<Option<&'a Map<String, Value>>> {
        self.read("an object", Value::as_object)
    }

    /// A field that is an object, if it is there.
    pub(crate) fn object(&self, key: &str) -> Result<Self> {
        let field = self.get(key);
        field.map()?;
        Ok(field)
    }

    /// The items of a list. There are none if it is absent.
    pub(crate) fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = self.read("a list", Value::as_array)?.into_iter().flatten();
        let list = self.clone();
        Ok(items.enumerate().map(move |(index, value)| list.at(value, format!("{}[{index}]", list.path))))
    }

    /// The items of a list of objects.
    pub(crate) fn objects(&self) -> Result<Vec<Self>> {
        self.items()?
            .map(|item| if item.value.is_object() { Ok(item) } else { Err(item.must_be("an object")) })
            .collect()
    }

    /// The items of a list, or else the field alone.
    pub(crate) fn one_or_many(&self) -> Result<Vec<Self>> {
        Ok(if self.value.is_array() || !self.is_set() { self.items()?.collect() } else { vec![self.clone()] })
    }

    /// Rejects a request that uses any of these fields. Absent, false, zero and empty values do not count as use.
    pub(crate) fn unsupported(&self, keys: &[&str], remedy: &str) -> Result<()> {
        match keys.iter().map(|key| self.get(key)).find(Self::is_used) {
            Some(field) => Err(field.invalid(&format!("is not supported; {remedy}"))),
            None => Ok(()),
        }
    }

    /// Rejects the field unless it is absent or has the value `neutral`, which changes nothing.
    pub(crate) fn only(&self, neutral: Value) -> Result<()> {
        let is_neutral = *self.value == neutral || (neutral.is_number() && self.value.as_f64() == neutral.as_f64());
        if !self.is_set() || is_neutral {
            Ok(())
        } else {
            Err(self.invalid(&format!("is supported only as {neutral}; leave it out")))
        }
    }

    /// The texts of a string, or of a list of parts of these kinds.
    pub(crate) fn parts(&self, kinds: &[&str]) -> Result<Vec<String>> {
        if !self.value.is_array() {
            let text = self.read("a string or a list of text parts", Value::as_str)?;
            return Ok(Vec::from_iter(text.map(str::to_owned)));
        }
        self.objects()?.iter().map(|part| part.part_text(kinds)).collect()
    }

    /// The text of one such part.
    pub(crate) fn part_text(&self, kinds: &[&str]) -> Result<String> {
        let text = match self.get("type").required_text()? {
            "refusal" => self.get("refusal").required_text()?,
            kind if kinds.contains(&kind) => self.get("text").required_text()?,
            _ => return Err(self.not_text()),
        };
        self.unsupported(&["image_url"], "give the image a part of its own")?;
        Ok(text.to_owned())
    }

    pub(crate) fn not_text(&self) -> ApiError {
        let kind: String = self.value["type"].as_str().unwrap_or_default().chars().take(40).collect();
        let remedy = match kind.as_str() {
            "file" | "input_file" | "document" => "send its text, or an image of each page",
            "image" | "image_url" | "input_image" => {
                "put an image in a user's message, in a part of this API's own type"
            }
            _ => "send text or images",
        };
        self.invalid(&format!("is of type `{kind}`, which is not supported here; {remedy}"))
    }
}
