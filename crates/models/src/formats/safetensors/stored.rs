//! A tensor as a safetensors file has it, which may be only one part of a quantized weight.

use std::collections::BTreeMap;

use safetensors::Dtype;
use tokenmill_core::{Bytes, DType, ScaleType};

use crate::checkpoint::tensors::Tensor;

pub(super) struct StoredTensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

pub(super) type StoredTensors = BTreeMap<String, StoredTensor>;

impl StoredTensor {
    fn float_type(&self) -> Option<DType> {
        match self.dtype {
            Dtype::F32 => Some(DType::F32),
            Dtype::F16 => Some(DType::F16),
            Dtype::BF16 => Some(DType::BF16),
            _ => None,
        }
    }

    pub fn scale_type(&self) -> Option<ScaleType> {
        Some(match self.float_type()? {
            DType::F32 => ScaleType::F32,
            DType::F16 => ScaleType::F16,
            _ => ScaleType::BF16,
        })
    }

    /// Its values, if they are floats.
    pub fn floats(&self) -> Option<Vec<f32>> {
        let dtype = self.float_type()?;
        let mut values = vec![0.0; self.bytes.len() / dtype.block_bytes()];
        dtype.dequantize(&self.bytes, &mut values);
        self.bytes.release();
        Some(values)
    }

    /// Its values, if they are integers that fit 32 bits.
    pub fn integers(&self) -> Option<Vec<i32>> {
        let values = match self.dtype {
            Dtype::I32 => Some(self.bytes.as_chunks().0.iter().copied().map(i32::from_le_bytes).collect()),
            Dtype::I64 => {
                self.bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes).try_into().ok()).collect()
            }
            _ => None,
        };
        self.bytes.release();
        values
    }

    pub fn is_all_zeros(&self) -> bool {
        self.bytes.pieces().all(|piece| piece.iter().all(|&byte| byte == 0))
    }

    /// The tensor by itself.
    pub fn into_tensor(self) -> Tensor {
        match self.float_type() {
            Some(dtype) => Tensor::new(self.shape, dtype, self.bytes),
            None => Tensor::of_unsupported_type(self.shape, &self.dtype.to_string()),
        }
    }
}
