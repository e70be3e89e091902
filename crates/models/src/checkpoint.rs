//! A model's settings and named tensors, in the same shape for every format. No tensor is copied.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use tokenmill_core::{Bytes, DType, Result, Weight, ensure, error};

use crate::config::{Config, Name};

/// A tensor as a file describes it.
#[derive(Clone)]
pub(crate) struct Tensor {
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// Its type and bytes, or the name of its type if that is not supported.
    pub data: Result<(DType, Bytes), String>,
}

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// Refuses a file whose end was never written, as a downloader that reserves the full size leaves it when interrupted.
///
/// Zeros can be honest weights, so the sign is a run of them that reaches the end and swallows a whole norm.
pub(crate) fn check_tail(file: &Bytes, tensors: &Tensors, path: &Path) -> Result<()> {
    let written = file.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let tail = file[written..].as_ptr_range();
    let lost = tensors.iter().find(|(name, tensor)| {
        name.ends_with("norm.weight") && tensor.data.as_ref().is_ok_and(|(_, bytes)| tail.contains(&bytes.as_ptr()))
    });
    match lost {
        Some((name, _)) => Err(error!(
            Model,
            "{} holds only zeros from byte {written} on, tensor `{name}` included; download it again",
            path.display()
        )),
        None => Ok(()),
    }
}

/// What a family builds its plan from. It remembers which tensors were taken, so that none is silently left out.
pub(crate) struct Checkpoint {
    pub config: Config,
    tensors: Tensors,
    taken: RefCell<BTreeSet<String>>,
}

impl Checkpoint {
    pub fn new(config: Config, tensors: Tensors) -> Self {
        Self { config, tensors, taken: RefCell::default() }
    }

    pub fn has(&self, name: &Name) -> bool {
        self.tensors.contains_key(self.config.spell(name))
    }

    /// The outermost dimension of a tensor.
    pub fn rows(&self, name: &Name) -> Result<usize> {
        Ok(self.find(self.config.spell(name))?.shape.first().copied().unwrap_or(1))
    }

    pub fn matrix(&self, name: &Name, rows: usize, columns: usize) -> Result<Weight> {
        let (dtype, bytes) = self.take(name, &[rows, columns])?;
        Weight::new(dtype, rows, columns, bytes)
    }

    pub fn vector(&self, name: &Name, len: usize) -> Result<Vec<f32>> {
        let (dtype, bytes) = self.take(name, &[len])?;
        let values = Weight::new(dtype, 1, len, bytes.clone())?.to_f32();
        bytes.release();
        Ok(values)
    }

    fn find(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            error!(Model, "tensor `{name}` is missing; the weights are incomplete or do not match the model's settings")
        })
    }

    fn take(&self, name: &Name, shape: &[usize]) -> Result<(DType, Bytes)> {
        let name = self.config.spell(name);
        let tensor = self.find(name)?;
        let data = tensor.data.clone().map_err(|dtype| {
            error!(
                Model,
                "tensor `{name}` has weight type {dtype}, which is not supported; download a Q4_K_M, Q8_0 or BF16 \
                 release of the model instead"
            )
        })?;
        ensure!(
            tensor.shape == shape,
            Model,
            "tensor `{name}` has shape {:?}, but the model's settings call for {shape:?}; download the model again",
            tensor.shape
        );
        self.taken.borrow_mut().insert(name.to_owned());
        Ok(data)
    }

    /// Refuses a checkpoint with a tensor that its family did not take, since running without it would be wrong.
    pub fn check_all_taken(&self) -> Result<()> {
        let taken = self.taken.borrow();
        // Old Transformers releases saved the RoPE frequencies, which follow from the settings.
        match self.tensors.keys().find(|name| !taken.contains(*name) && !name.ends_with("rotary_emb.inv_freq")) {
            Some(name) => Err(error!(
                Model,
                "tensor `{name}` has no place in the model that the settings describe; check the layer count, or \
                 download the model again"
            )),
            None => Ok(()),
        }
    }

    pub fn parameters(&self) -> u64 {
        let taken = self.taken.borrow();
        taken.iter().map(|name| self.tensors[name].shape.iter().map(|&n| n as u64).product::<u64>()).sum()
    }
}
