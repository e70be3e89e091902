//! Takes the tiny GGUF files apart and puts them together again, sharing no code with the reader under test.

use std::{fs, path::Path};

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<u64>,
    pub kind: u32,
    pub data: Vec<u8>,
}

/// Each metadata value is its type and its bytes, as the file has them.
#[derive(Clone, Default)]
pub struct File {
    pub metadata: Vec<(String, Vec<u8>)>,
    pub tensors: Vec<Tensor>,
}

fn number(bytes: &mut &[u8], size: usize) -> usize {
    bytes.split_off(..size).unwrap().iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn string(bytes: &mut &[u8]) -> String {
    let len = number(bytes, 8);
    String::from_utf8(bytes.split_off(..len).unwrap().to_vec()).unwrap()
}

fn skip(bytes: &mut &[u8], kind: usize) {
    match kind {
        8 => drop(string(bytes)),
        9 => {
            let kind = number(bytes, 4);
            (0..number(bytes, 8)).for_each(|_| skip(bytes, kind));
        }
        _ => _ = number(bytes, [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][kind]),
    }
}

fn encode(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl File {
    /// Reads a file of F32 and F16 tensors.
    pub fn read(path: &Path) -> Self {
        let whole = fs::read(path).unwrap();
        let (bytes, mut file) = (&mut &whole[8..], Self::default());
        let tensors = number(bytes, 8);
        for _ in 0..number(bytes, 8) {
            let (key, value) = (string(bytes), *bytes);
            let kind = number(bytes, 4);
            skip(bytes, kind);
            file.metadata.push((key, value[..value.len() - bytes.len()].to_vec()));
        }
        let mut offsets = Vec::new();
        for _ in 0..tensors {
            let (name, shape) = (string(bytes), (0..number(bytes, 4)).map(|_| number(bytes, 8) as u64).collect());
            file.tensors.push(Tensor { name, shape, kind: number(bytes, 4) as u32, data: Vec::new() });
            offsets.push(number(bytes, 8));
        }
        let data = &whole[(whole.len() - bytes.len()).next_multiple_of(32)..];
        for (tensor, offset) in file.tensors.iter_mut().zip(offsets) {
            tensor.data = data[offset..][..tensor.shape.iter().product::<u64>() as usize * (4 >> tensor.kind)].to_vec();
        }
        file
    }

    fn set(&mut self, key: &str, kind: u32, value: &[u8]) {
        self.metadata.retain(|(known, _)| known != key);
        self.metadata.push((key.into(), [&kind.to_le_bytes(), value].concat()));
    }

    pub fn set_number(&mut self, key: &str, value: u32) {
        self.set(key, 4, &value.to_le_bytes());
    }

    pub fn set_float(&mut self, key: &str, value: f32) {
        self.set(key, 6, &value.to_le_bytes());
    }

    pub fn set_flag(&mut self, key: &str, value: bool) {
        self.set(key, 7, &[value.into()]);
    }

    pub fn set_flags(&mut self, key: &str, values: &[bool]) {
        let mut array = 7u32.to_le_bytes().to_vec();
        array.extend((values.len() as u64).to_le_bytes());
        array.extend(values.iter().map(|&value| u8::from(value)));
        self.set(key, 9, &array);
    }

    pub fn set_numbers(&mut self, key: &str, values: &[u32]) {
        let mut array = 4u32.to_le_bytes().to_vec();
        array.extend((values.len() as u64).to_le_bytes());
        array.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        self.set(key, 9, &array);
    }

    /// Writes the file into a folder of its own, and loads it.
    pub fn load(&self) -> tokenmill::Result<tokenmill::Model> {
        let folder = tempfile::TempDir::new().unwrap();
        fs::write(folder.path().join("m.gguf"), self.bytes()).unwrap();
        tokenmill::Model::load(folder.path().join("m.gguf"))
    }

    pub fn set_text(&mut self, key: &str, value: &str) {
        self.set(key, 8, &encode(value));
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend([self.tensors.len(), self.metadata.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        bytes.extend(self.metadata.iter().flat_map(|(key, value)| [encode(key), value.clone()].concat()));
        let mut data = Vec::new();
        for tensor in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            bytes.extend(encode(&tensor.name).into_iter().chain((tensor.shape.len() as u32).to_le_bytes()));
            bytes.extend(tensor.shape.iter().flat_map(|size| size.to_le_bytes()));
            bytes.extend(tensor.kind.to_le_bytes().into_iter().chain((data.len() as u64).to_le_bytes()));
            data.extend(&tensor.data);
        }
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        [bytes, data].concat()
    }
}
