//! Carries JSON through a [`Value`] with all its digits.
//!
//! A `Value` rounds an integer of over 64 bits to a float, which changes an id or an account number in a tool call. The
//! `arbitrary_precision` feature of `serde_json` would keep it, but that feature reaches every program that uses the
//! library, and breaks their untagged enums.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
};

use serde_json::Value;

use super::surrogates::replace_lone_surrogates;

/// A float keeps this many decimal digits.
const FLOAT_DIGITS: usize = 15;

/// Every placeholder has this many digits.
const PLACEHOLDER_DIGITS: usize = 18;

/// Puts a random number in the place of a piece of JSON, and later puts the piece back into any text made from the
/// value.
pub struct Placeholders<Text = String> {
    first: u64,
    texts: Vec<Text>,
}

impl<Text> Default for Placeholders<Text> {
    fn default() -> Self {
        let least = 10u64.pow(PLACEHOLDER_DIGITS as u32 - 1);
        Self { first: least + RandomState::new().hash_one(()) % (8 * least), texts: Vec::new() }
    }
}

impl<Text> Placeholders<Text> {
    /// The number that stands for this text.
    pub fn hold(&mut self, text: Text) -> Value {
        self.texts.push(text);
        (self.first + self.texts.len() as u64 - 1).into()
    }

    /// Whether nothing is held.
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Where each placeholder is in a text, and what it stands for.
    pub fn find(&self, text: &str) -> Vec<(Range<usize>, &Text)> {
        let mut found = Vec::new();
        let mut digits = 0;
        for (at, byte) in text.bytes().enumerate() {
            digits = if byte.is_ascii_digit() { digits + 1 } else { 0 };
            if digits >= PLACEHOLDER_DIGITS
                && let range = (at + 1 - PLACEHOLDER_DIGITS..at + 1)
                && let Some(original) = self.original(&text[range.clone()])
            {
                found.push((range, original));
                digits = 0;
            }
        }
        found
    }

    fn original(&self, digits: &str) -> Option<&Text> {
        let index = digits.parse::<u64>().ok()?.checked_sub(self.first)?;
        self.texts.get(usize::try_from(index).ok()?)
    }
}

impl Placeholders {
    /// Parses JSON, with a placeholder for each number that would lose digits.
    pub fn parse(&mut self, json: &str) -> serde_json::Result<Value> {
        let mut replaced = String::new();
        let mut copied = 0;
        for (start, number) in long_numbers(json) {
            replaced += &json[copied..start];
            replaced += &self.hold(number.to_owned()).to_string();
            copied = start + number.len();
        }
        serde_json::from_str(&replace_lone_surrogates(&(replaced + &json[copied..])))
    }

    /// Replaces each placeholder in a text by what it stands for.
    pub fn restore(&self, text: String) -> String {
        if self.texts.is_empty() {
            return text;
        }
        let mut restored = String::new();
        let mut copied = 0;
        for (range, original) in self.find(&text) {
            restored += &text[copied..range.start];
            restored += original;
            copied = range.end;
        }
        restored + &text[copied..]
    }
}

/// The numbers in a JSON text that would lose digits in a [`Value`], each with its offset.
fn long_numbers(json: &str) -> Vec<(usize, &str)> {
    let bytes = json.as_bytes();
    let mut numbers = Vec::new();
    let mut in_string = false;
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        let mut len = 1;
        match byte {
            b'\\' => len = 2,
            b'"' => in_string = !in_string,
            b'-' | b'0'..=b'9' if !in_string => {
                len = bytes[at..].iter().take_while(|byte| byte.is_ascii_digit() || b"+-.eE".contains(byte)).count();
                let number = &json[at..at + len];
                if loses_digits(number) {
                    numbers.push((at, number));
                }
            }
            _ => {}
        }
        at += len;
    }
    numbers
}

/// Whether a JSON text has a number that would lose digits in a [`Value`].
pub fn has_long_numbers(json: &str) -> bool {
    !long_numbers(json).is_empty()
}

fn loses_digits(number: &str) -> bool {
    let has_many_digits = number.bytes().filter(u8::is_ascii_digit).count() > FLOAT_DIGITS;
    has_many_digits && number.parse::<u64>().is_err() && number.parse::<i64>().is_err() && number.parse::<f64>().is_ok()
}

/// Turns the arguments of each past call in a request into a string of JSON, if they would otherwise lose digits.
///
/// `request` was parsed from `json`. Every protocol takes such a string in place of the object.
pub fn keep_digits_of_calls(request: &mut Value, json: &str) {
    if !has_long_numbers(json) {
        return;
    }
    let mut placeholders = Placeholders::default();
    if let Ok(exact) = placeholders.parse(json) {
        stringify_arguments(request, &exact, &placeholders);
    }
}

fn stringify_arguments(value: &mut Value, exact: &Value, placeholders: &Placeholders) {
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                stringify_arguments(item, &exact[index], placeholders);
            }
        }
        Value::Object(fields) => {
            let is_call = fields.get("name").is_some_and(Value::is_string);
            for (key, field) in fields {
                let exact = &exact[key];
                match key.as_str() {
                    "arguments" | "input" if is_call && field.is_object() && field != exact => {
                        *field = placeholders.restore(exact.to_string()).into();
                    }
                    "body" | "messages" | "input" | "content" | "tool_calls" | "function" => {
                        stringify_arguments(field, exact, placeholders);
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_digit_comes_back() {
        let json = r#"{"a":123456789012345678901,"b":[-3.14159265358979323846,1.5,18446744073709551615],"c\"":"é 99999999999999999999999"}"#;
        let mut placeholders = Placeholders::default();
        let value = placeholders.parse(json).unwrap();
        assert_eq!(placeholders.texts, ["123456789012345678901", "-3.14159265358979323846"]);
        assert_eq!(placeholders.restore(value.to_string()), json);
    }

    #[test]
    fn only_the_arguments_of_calls_become_strings() {
        let json = r#"{"seed": 1e0, "top_p": 0.12345678901234567890, "messages": [{"tool_calls": [
            {"function": {"name": "f", "arguments": {"id": 123456789012345678901}}},
            {"function": {"name": "f", "arguments": {"id": 1}}}]}]}"#;
        let mut request: Value = serde_json::from_str(json).unwrap();
        keep_digits_of_calls(&mut request, json);
        let calls = &request["messages"][0]["tool_calls"];
        assert_eq!(calls[0]["function"]["arguments"], r#"{"id":123456789012345678901}"#);
        assert_eq!(calls[1]["function"]["arguments"]["id"], 1);
        assert!(request["top_p"].is_f64());
    }
}
