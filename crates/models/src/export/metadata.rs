//! Encodes the keys and values of a GGUF file.

use std::collections::BTreeMap;

use tokenmill_core::Result;

use crate::formats::gguf::header::{ARRAY, Header, STRING};

/// A value that GGUF has a type for.
pub(super) trait Encode {
    const TYPE: u32;
    fn encode(&self, output: &mut Vec<u8>);
}

/// Counts and ids are all far below 2³², and llama.cpp expects them as `u32`.
impl Encode for usize {
    const TYPE: u32 = 4;
    fn encode(&self, output: &mut Vec<u8>) {
        output.extend((*self as u32).to_le_bytes());
    }
}

impl Encode for i32 {
    const TYPE: u32 = 5;
    fn encode(&self, output: &mut Vec<u8>) {
        output.extend(self.to_le_bytes());
    }
}

impl Encode for f32 {
    const TYPE: u32 = 6;
    fn encode(&self, output: &mut Vec<u8>) {
        output.extend(self.to_le_bytes());
    }
}

impl Encode for bool {
    const TYPE: u32 = 7;
    fn encode(&self, output: &mut Vec<u8>) {
        output.push(u8::from(*self));
    }
}

impl Encode for &str {
    const TYPE: u32 = STRING;
    fn encode(&self, output: &mut Vec<u8>) {
        encode_string(self, output);
    }
}

impl<T: Encode> Encode for Vec<T> {
    const TYPE: u32 = ARRAY;
    fn encode(&self, output: &mut Vec<u8>) {
        output.extend(T::TYPE.to_le_bytes());
        output.extend((self.len() as u64).to_le_bytes());
        for item in self {
            item.encode(output);
        }
    }
}

pub(super) fn encode_string(text: &str, output: &mut Vec<u8>) {
    output.extend((text.len() as u64).to_le_bytes());
    output.extend(text.as_bytes());
}

/// Each key, with its encoded type and value.
#[derive(Default)]
pub(super) struct Metadata(BTreeMap<String, Vec<u8>>);

impl Metadata {
    pub fn set<T: Encode>(&mut self, key: &str, value: T) {
        let mut encoded = T::TYPE.to_le_bytes().to_vec();
        value.encode(&mut encoded);
        self.set_encoded(key, encoded);
    }

    pub fn set_encoded(&mut self, key: &str, encoded: Vec<u8>) {
        self.0.insert(key.to_owned(), encoded);
    }

    pub fn remove_prefix(&mut self, prefix: &str) {
        self.0.retain(|key, _| !key.starts_with(prefix));
    }

    /// Appends the number of keys, and then each key with its value. The architecture comes first, where tools that read
    /// only the start of a file look for it.
    pub fn encode(&self, output: &mut Vec<u8>) {
        output.extend((self.0.len() as u64).to_le_bytes());
        let mut entries = Vec::from_iter(&self.0);
        entries.sort_by_key(|(key, _)| *key != "general.architecture");
        for (key, value) in entries {
            encode_string(key, output);
            output.extend(value);
        }
    }

    /// The values as our GGUF reader gives them.
    pub fn read_back(&self) -> Result<serde_json::Value> {
        let mut file = [&b"GGUF"[..], &3u32.to_le_bytes(), &0u64.to_le_bytes()].concat();
        self.encode(&mut file);
        Header::parse(&file.into())?.settings()
    }
}
