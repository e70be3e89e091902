//! One tensor of the file that is being written: where its values come from, and their quantization.

use std::{ops::Range, thread};

use tokenmill_core::{DType, Result, Weight, ensure, error};

use crate::{checkpoint::tensors::Tensor, formats::gguf::header::TYPE_NAMES};

/// A thread quantizes about this many values at a time.
const CHUNK_VALUES: usize = 1 << 20;

pub(super) struct OutputTensor {
    pub name: String,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub dtype: DType,
    /// The float matrices that are stacked in it. They have the same shape.
    pub parts: Vec<Weight>,
    /// For each row, the row of the stacked parts that it takes. Without it, they are taken in order.
    pub row_order: Option<Vec<usize>>,
    /// The same for the columns.
    pub column_order: Option<Vec<usize>>,
    /// What is done to each value.
    pub change: Option<fn(f32) -> f32>,
}

impl OutputTensor {
    pub fn new(name: &str, shape: Vec<usize>, dtype: DType, weight: Weight) -> Self {
        Self {
            name: name.to_owned(),
            shape,
            dtype,
            parts: vec![weight],
            row_order: None,
            column_order: None,
            change: None,
        }
    }

    pub fn of_values(name: &str, values: &[f32]) -> Result<Self> {
        Ok(Self::new(name, vec![values.len()], DType::F32, f32_weight(values, values.len())?))
    }

    /// A float tensor of a GGUF file, as it is.
    pub fn of_stored(name: &str, tensor: &Tensor) -> Result<Self> {
        let (dtype, bytes) = tensor.data.clone().map_err(|reason| error!(Model, "tensor `{name}` {reason}"))?;
        let (&columns, outer) = tensor.shape.split_last().unwrap_or((&1, &[]));
        Ok(Self::new(name, tensor.shape.clone(), dtype, Weight::new(dtype, outer.iter().product(), columns, bytes)?))
    }

    pub fn columns(&self) -> usize {
        self.parts[0].columns()
    }

    pub fn rows(&self) -> usize {
        self.row_order.as_ref().map_or(self.parts.len() * self.parts[0].rows(), Vec::len)
    }

    pub fn bytes(&self) -> usize {
        self.rows() * (self.columns() / self.dtype.block_len()) * self.dtype.block_bytes()
    }

    pub fn type_number(&self) -> u32 {
        let name = self.dtype.to_string();
        TYPE_NAMES.iter().position(|known| *known == name).unwrap_or_default() as u32
    }

    /// Encodes the rows on several threads, and gives them to `write` in order.
    pub fn write(&self, threads: usize, write: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let rows = self.rows();
        let chunk_rows = (CHUNK_VALUES / self.columns()).clamp(1, rows.div_ceil(threads));
        let chunks = Vec::from_iter((0..rows).step_by(chunk_rows).map(|first| first..rows.min(first + chunk_rows)));
        for round in chunks.chunks(threads) {
            let encoded: Result<Vec<Vec<u8>>> = thread::scope(|scope| {
                let spawn = |rows: &Range<usize>| {
                    let rows = rows.clone();
                    thread::Builder::new().spawn_scoped(scope, || self.encode(rows))
                };
                let workers = Vec::from_iter(round.iter().map(spawn));
                let finish = |worker: std::io::Result<thread::ScopedJoinHandle<_>>| {
                    let worker =
                        worker.map_err(|cause| error!(Runtime, "cannot start a thread: {cause}; use fewer"))?;
                    worker.join().map_err(|_| error!(Runtime, "a thread that quantizes weights has stopped"))?
                };
                workers.into_iter().map(finish).collect()
            });
            encoded?.iter().try_for_each(|bytes| write(bytes))?;
            for part in &self.parts {
                part.release(0..part.rows());
            }
        }
        Ok(())
    }

    fn encode(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let columns = self.columns();
        let mut values = vec![0.0; rows.len() * columns];
        for (row, values) in rows.clone().zip(values.chunks_exact_mut(columns)) {
            self.parts[0].dtype().dequantize(self.stored_row(row), values);
            if let Some(order) = &self.column_order {
                let reordered = Vec::from_iter(order.iter().map(|&column| values[column]));
                values.copy_from_slice(&reordered);
            }
        }
        let name = &self.name;
        ensure!(
            values.iter().all(|value| value.is_finite()),
            Model,
            "tensor `{name}` holds NaN or infinity; download the model again"
        );
        if let Some(change) = self.change {
            for value in &mut values {
                *value = change(*value);
            }
        }
        if matches!(self.dtype, DType::F16 | DType::BF16) {
            // Only a tensor that is copied has these types.
            return Ok(rows.flat_map(|row| self.stored_row(row)).copied().collect());
        }
        let weight = f32_weight(&values, columns)?.quantized(self.dtype);
        let mut encoded = vec![0; weight.rows() * weight.row_bytes()];
        weight.mapped().copy_rows(0..weight.rows(), &mut encoded);
        Ok(encoded)
    }

    fn stored_row(&self, row: usize) -> &[u8] {
        let row = self.row_order.as_ref().map_or(row, |order| order[row]);
        let part_rows = self.parts[0].rows();
        // A float weight needs no scratch space.
        self.parts[row / part_rows].row(row % part_rows, &mut [])
    }
}

fn f32_weight(values: &[f32], columns: usize) -> Result<Weight> {
    let bytes = Vec::from_iter(values.iter().map(|value| value.to_le_bytes())).into_flattened();
    Weight::new(DType::F32, values.len() / columns, columns, bytes.into())
}
