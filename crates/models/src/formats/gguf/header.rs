//! Parses the metadata and tensor table of one GGUF file. Every count is checked against the file's size before use.

use std::{collections::HashMap, ops::Range, path::Path};

use serde_json::{Map, Value};
use tokenmill_core::{
    Bytes, DType, Error, Result, ensure, error,
    transcode::{Fp8Codes, GgufNvfp4},
};

use super::ollama::mxfp4::{self, SequentialMxfp4};
use crate::{
    checkpoint::tensors::{OverlapGuard, Tensor, Tensors},
    files::read::recognize,
};

const MAX_ENTRIES: u64 = 1 << 16;
const MAX_ITEMS: u64 = 1 << 22;
const MAX_STRING: u64 = 1 << 26;

// The two metadata value types that are not scalars of a fixed size.
pub(crate) const STRING: u32 = 8;
pub(crate) const ARRAY: u32 = 9;

/// GGUF's weight types by number. A gap is a type that was withdrawn.
#[rustfmt::skip]
pub(crate) const TYPE_NAMES: [&str; 44] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K",
    "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64", "F64",
    "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0", "Q2_0",
    "F8_E4M3",
];

/// The one supported type that has no `DType` of the same name.
const FP8: &str = "F8_E4M3";

/// A metadata array, left in the file until it is asked for.
pub(crate) struct Array {
    kind: u32,
    len: usize,
    bytes: Bytes,
}

impl Array {
    /// Its items, if they are strings.
    pub fn strings(&self) -> Option<Vec<String>> {
        let mut cursor = Cursor::new(&self.bytes, 0);
        (self.kind == STRING).then(|| (0..self.len).map(|_| cursor.string().ok()).collect())?
    }

    /// Whether it could be a setting with an item for each layer.
    fn is_setting(&self) -> bool {
        self.len <= 4096 && self.kind != STRING
    }

    fn values(&self) -> Result<Value> {
        let mut cursor = Cursor::new(&self.bytes, 0);
        (0..self.len).map(|_| cursor.scalar(self.kind)).collect()
    }

    /// Its items, if they are bytes.
    pub fn bytes(&self) -> Option<&[u8]> {
        (self.kind != STRING && self.bytes.len() == self.len).then_some(&self.bytes)
    }

    /// Its items, if they are numbers.
    pub fn numbers(&self) -> Option<Vec<f64>> {
        let mut cursor = Cursor::new(&self.bytes, 0);
        (0..self.len).map(|_| cursor.scalar(self.kind).ok()?.as_f64()).collect()
    }
}

struct TensorInfo {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: usize,
}

impl TensorInfo {
    fn type_name(&self) -> String {
        let name = TYPE_NAMES.get(self.kind as usize).filter(|name| !name.is_empty());
        name.map_or_else(|| format!("number {}", self.kind), |name| name.to_string())
    }
}

pub(crate) fn dtype_named(name: &str) -> Option<DType> {
    DType::FIXED.iter().copied().find(|dtype| dtype.to_string() == name)
}

pub(crate) struct Header {
    pub file: Bytes,
    /// An object of the metadata. An array appears here only as a description.
    pub values: Value,
    pub arrays: HashMap<String, Array>,
    /// Each key, with the place of its type and value in the file.
    pub entries: Vec<(String, Range<usize>)>,
    tensor_infos: Vec<TensorInfo>,
    data_start: usize,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let file = Bytes::map(path)?;
        let foreign = || recognize(&file).unwrap_or("is not a GGUF file; download it again");
        ensure!(file.starts_with(b"GGUF"), Model, "{} {}", path.display(), foreign());
        Self::parse(&file).map_err(|error| error.in_file(path))
    }

    pub fn parse(file: &Bytes) -> Result<Self> {
        Self::parse_at(file, &mut Cursor::new(file, 4))
    }

    /// Parses the first bytes of a file. Returns `None` if the header goes on past them.
    pub fn parse_start(start: &Bytes) -> Result<Option<Self>> {
        let mut cursor = Cursor::new(start, 4);
        let header = Self::parse_at(start, &mut cursor);
        if cursor.ran_out { Ok(None) } else { header.map(Some) }
    }

    fn parse_at(file: &Bytes, cursor: &mut Cursor) -> Result<Self> {
        let version = cursor.u32()?;
        ensure!(!matches!(version.swap_bytes(), 2 | 3), Model, "it is big-endian; use the little-endian release");
        ensure!(
            matches!(version, 2 | 3),
            Model,
            "GGUF version {version} is not supported; use a file of version 2 or 3"
        );
        let tensor_count = cursor.count("the tensor count", MAX_ENTRIES)?;
        let value_count = cursor.count("the metadata count", MAX_ENTRIES)?;

        let mut values = Map::new();
        let mut arrays = HashMap::new();
        let mut entries = Vec::new();
        for _ in 0..value_count {
            let key = cursor.string()?;
            let start = cursor.offset;
            let kind = cursor.u32()?;
            let value = if kind == ARRAY {
                let array = cursor.array(file)?;
                let description = format!("an array of {} items", array.len);
                arrays.insert(key.clone(), array);
                Value::Array(vec![description.into()])
            } else {
                cursor.scalar(kind)?
            };
            entries.push((key.clone(), start..cursor.offset));
            values.insert(key, value);
        }

        let mut tensor_infos = Vec::new();
        for _ in 0..tensor_count {
            let name = cursor.string()?;
            let rank = cursor.u32()?;
            if rank > 4 {
                return Err(damaged(&format!("a tensor has {rank} dimensions")));
            }
            let dimension = format!("a dimension of tensor `{name}`");
            let mut shape = (0..rank).map(|_| cursor.count(&dimension, u32::MAX.into())).collect::<Result<Vec<_>>>()?;
            shape.reverse();
            tensor_infos.push(TensorInfo {
                name,
                shape,
                kind: cursor.u32()?,
                offset: cursor.count("an offset", 1 << 62)?,
            });
        }
        let alignment = values.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|&n| n.is_power_of_two() && n <= 1 << 30);
        let alignment = alignment.ok_or_else(|| damaged("`general.alignment` is not a power of two"))?;
        let data_start = cursor.offset.next_multiple_of(alignment as usize);
        Ok(Self { file: file.clone(), values: values.into(), arrays, entries, tensor_infos, data_start })
    }

    /// The metadata, with the arrays that could be settings expanded. Their total is limited, since one byte in the
    /// file takes dozens as a JSON value.
    pub fn settings(&self) -> Result<Value> {
        let arrays = || self.arrays.iter().filter(|(_, array)| array.is_setting());
        let items: u64 = arrays().map(|(_, array)| array.len as u64).sum();
        if items > MAX_ITEMS {
            return Err(damaged(&format!("its short arrays have {items} items, over the limit of {MAX_ITEMS}")));
        }
        let mut values = self.values.clone();
        for (key, array) in arrays() {
            values[key] = array.values()?;
        }
        Ok(values)
    }

    pub fn is_adapter(&self) -> bool {
        self.values["general.type"] == "adapter" || !self.values["adapter.type"].is_null()
    }

    /// The name and type of each tensor whose type is not supported. This needs none of the tensors' data.
    pub fn unsupported_types(&self) -> impl Iterator<Item = (&str, String)> {
        let infos = self.tensor_infos.iter().filter(|info| !self.is_sequential_mxfp4(info));
        let types = infos.map(|info| (info.name.as_str(), info.type_name()));
        types.filter(|(_, kind)| kind != FP8 && dtype_named(kind).is_none())
    }

    fn is_sequential_mxfp4(&self, info: &TensorInfo) -> bool {
        info.kind == mxfp4::TYPE_NUMBER && self.values["general.architecture"] == "gpt-oss"
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensor_infos.iter().any(|info| info.name == name)
    }

    pub fn tensors(&self) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        let mut overlap_guard = OverlapGuard::new(&self.file);
        for info in &self.tensor_infos {
            let tensor = self.tensor(info)?;
            if let Some(bytes) = tensor.bytes() {
                overlap_guard.add(&info.name, bytes)?;
            }
            if tensors.insert(info.name.clone(), tensor).is_some() {
                return Err(damaged(&format!("tensor `{}` appears twice", info.name)));
            }
        }
        Ok(tensors)
    }

    fn tensor(&self, info: &TensorInfo) -> Result<Tensor> {
        let shape = info.shape.clone();
        let columns = shape.last().copied().unwrap_or(1);
        let type_name = info.type_name();
        let bytes = |row_bytes: Option<usize>| self.bytes_of(info, &type_name, row_bytes);
        Ok(match dtype_named(&type_name) {
            Some(dtype @ DType::NVFP4) => {
                let row_bytes = dtype.bytes_for(columns).filter(|_| columns.is_multiple_of(GgufNvfp4::BLOCK_LEN));
                Tensor::transcoded(shape, dtype, bytes(row_bytes)?, GgufNvfp4)
            }
            Some(dtype) => Tensor::new(shape, dtype, bytes(dtype.bytes_for(columns))?),
            None if type_name == FP8 => {
                let bytes = bytes(Some(columns))?;
                match Fp8Codes::new(columns, bytes.len(), None) {
                    Ok(codes) => Tensor::transcoded(shape, codes.dtype(), bytes, codes),
                    Err(cause) => Tensor::unusable(shape, format!("cannot be used: {cause}; use another release")),
                }
            }
            None if self.is_sequential_mxfp4(info) => {
                Tensor::transcoded(shape, DType::MXFP4, bytes(DType::MXFP4.bytes_for(columns))?, SequentialMxfp4)
            }
            None => Tensor::of_unsupported_type(shape, &type_name),
        })
    }

    /// `row_bytes` is `None` if the type cannot hold such rows.
    fn bytes_of(&self, info: &TensorInfo, dtype: &str, row_bytes: Option<usize>) -> Result<Bytes> {
        let TensorInfo { name, shape, offset, .. } = info;
        let outer = &shape[..shape.len().saturating_sub(1)];
        let size = row_bytes.and_then(|row| outer.iter().try_fold(row, |size, &n| size.checked_mul(n)));
        let size = size.ok_or_else(|| damaged(&format!("tensor `{name}` cannot have shape {shape:?} in {dtype}")))?;
        self.file.slice(self.data_start.saturating_add(*offset), size).ok_or_else(|| {
            let len = self.file.len();
            error!(
                Model,
                "the file is truncated: it ends at byte {len}, before tensor `{name}` does; download it again"
            )
        })
    }
}

pub(crate) fn damaged(problem: &str) -> Error {
    error!(Model, "the file is damaged: {problem}; download it again")
}

/// Reads little-endian fields one after another.
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    pub offset: usize,
    /// Whether a read went past the end.
    ran_out: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], offset: usize) -> Self {
        Self { bytes, offset, ran_out: false }
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let taken = self.bytes[self.offset..].get(..len);
        self.ran_out |= taken.is_none();
        let taken = taken.ok_or_else(|| error!(Model, "the file is truncated inside its header; download it again"))?;
        self.offset += len;
        Ok(taken)
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<usize> {
        let count = u64::from_le_bytes(self.fixed()?);
        let fitting = usize::try_from(count).ok().filter(|_| count <= limit);
        fitting.ok_or_else(|| damaged(&format!("{what} is {count}, over the limit of {limit}")))
    }

    fn string_bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.count("the length of a string", MAX_STRING)?;
        self.take(len)
    }

    fn string(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.string_bytes()?).into_owned())
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        // JSON has no NaN or infinity. Null would read as an absent setting, so they become text, which is refused.
        let float = |x: f64| if x.is_finite() { x.into() } else { x.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.fixed()?).into(),
            1 => i8::from_le_bytes(self.fixed()?).into(),
            2 => u16::from_le_bytes(self.fixed()?).into(),
            3 => i16::from_le_bytes(self.fixed()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.fixed()?).into(),
            6 => float(f32::from_le_bytes(self.fixed()?).into()),
            7 => (self.fixed()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => u64::from_le_bytes(self.fixed()?).into(),
            11 => i64::from_le_bytes(self.fixed()?).into(),
            12 => float(f64::from_le_bytes(self.fixed()?)),
            _ => return Err(damaged(&format!("a metadata value has type {kind}"))),
        })
    }

    fn array(&mut self, file: &Bytes) -> Result<Array> {
        let kind = self.u32()?;
        let len = self.count("the length of an array", MAX_ITEMS)?;
        let start = self.offset;
        for _ in 0..len {
            if kind == STRING {
                self.string_bytes()?;
            } else {
                self.scalar(kind)?;
            }
        }
        let bytes = file.slice(start, self.offset - start).ok_or_else(|| damaged("an array is out of bounds"))?;
        Ok(Array { kind, len, bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A header with `count` bytes in arrays of up to 4,096.
    fn with_items(count: usize) -> Header {
        let array = |(number, items): (usize, &[u8])| {
            let key = format!("{number:04}");
            let len = (items.len() as u64).to_le_bytes();
            [&4u64.to_le_bytes()[..], key.as_bytes(), &ARRAY.to_le_bytes(), &[0; 4], &len, items].concat()
        };
        let arrays = Vec::from_iter(vec![7; count].chunks(4096).enumerate().map(array));
        let file = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(arrays.len() as u64).to_le_bytes(), &arrays.concat()].concat();
        Header::parse(&file.into()).unwrap()
    }

    #[test]
    fn short_arrays_are_limited_together() {
        assert_eq!(with_items(1 << 22).settings().unwrap()["1023"][4095], 7);
        let message = with_items((1 << 22) + 1).settings().unwrap_err().to_string();
        assert!(message.contains("4194305 items, over the limit"), "{message}");
    }
}
