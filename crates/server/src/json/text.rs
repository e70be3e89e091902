//! JSON that is kept as text.
//!
//! A [`Value`] takes about 16 times the memory of its text. So the long lists in a response, such as logprobs and
//! embeddings, are serialized item by item, and the response's `Value` holds placeholders for them.

use std::{io, mem};

use axum::body::Bytes;
use serde::Serialize;
use serde_json::Value;
use tokenmill_models::Placeholders;

const CHUNK_BYTES: usize = 64 << 10;

/// Text in chunks, so that it is never copied as it grows. Clones share the chunks that are full.
#[derive(Clone, Default)]
pub struct JsonText {
    full: Vec<Bytes>,
    last: Vec<u8>,
    len: usize,
}

impl JsonText {
    pub fn of(value: &impl Serialize) -> Self {
        let mut text = Self::default();
        text.push_value(value);
        text
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push_str(&mut self, text: &str) {
        self.push_bytes(text.as_bytes());
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(CHUNK_BYTES) {
            if self.last.len() + piece.len() > CHUNK_BYTES {
                self.end_chunk();
            }
            self.last.extend_from_slice(piece);
        }
        self.len += bytes.len();
    }

    fn end_chunk(&mut self) {
        if !self.last.is_empty() {
            self.full.push(mem::take(&mut self.last).into_boxed_slice().into());
        }
    }

    fn push_value(&mut self, value: &impl Serialize) {
        // Writing to memory cannot fail, and all our keys are strings.
        let _ = serde_json::to_writer(self, value);
    }

    pub fn append(&mut self, other: &Self) {
        if !other.full.is_empty() {
            self.end_chunk();
            self.full.extend_from_slice(&other.full);
            self.len += other.len - other.last.len();
        }
        self.push_bytes(&other.last);
    }

    pub fn into_chunks(mut self) -> Vec<Bytes> {
        self.end_chunk();
        self.full
    }

    pub fn into_string(self) -> String {
        String::from_utf8_lossy(&self.into_chunks().concat()).into_owned()
    }
}

impl From<&str> for JsonText {
    fn from(text: &str) -> Self {
        let mut this = Self::default();
        this.push_str(text);
        this
    }
}

impl io::Write for JsonText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push_bytes(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A list that grows as text.
#[derive(Clone, Default)]
pub struct JsonList(JsonText);

impl JsonList {
    pub fn push(&mut self, item: &impl Serialize) {
        if self.0.len > 0 {
            self.0.push_str(",");
        }
        self.0.push_value(item);
    }

    pub fn bytes(&self) -> usize {
        self.0.len
    }

    pub fn text(&self) -> JsonText {
        let mut text = JsonText::from("[");
        text.append(&self.0);
        text.push_str("]");
        text
    }
}

impl<Item: Serialize> FromIterator<Item> for JsonList {
    fn from_iter<Items: IntoIterator<Item = Item>>(items: Items) -> Self {
        let mut list = Self::default();
        for item in items {
            list.push(&item);
        }
        list
    }
}

/// The texts that placeholders stand for.
#[derive(Default)]
pub struct RawJson(Placeholders<JsonText>);

impl RawJson {
    /// A value that [`Self::serialize`] writes as this text.
    pub fn hold(&mut self, text: JsonText) -> Value {
        self.0.hold(text)
    }

    pub fn serialize(&self, value: &Value) -> JsonText {
        if self.0.is_empty() {
            return JsonText::of(value);
        }
        let outline = value.to_string();
        let mut text = JsonText::default();
        let mut copied = 0;
        for (range, held) in self.0.find(&outline) {
            text.push_str(&outline[copied..range.start]);
            text.append(held);
            copied = range.end;
        }
        text.push_str(&outline[copied..]);
        text
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn held_lists_come_out_as_values_would() {
        for count in [0, 1, 30_000] {
            let items = Vec::from_iter((0..count).map(|number| json!({"é": number})));
            let mut raw = RawJson::default();
            let list = raw.hold(JsonList::from_iter(&items).text());
            let text = raw.serialize(&json!({"a": list, "b": ["é".repeat(5 * count), list]}));
            let expected = json!({"a": items, "b": ["é".repeat(5 * count), items]}).to_string();
            assert!(text.len() == expected.len() && text.into_string() == expected, "{count}");
        }
    }
}
