//! The tensors that a file lists, and the checks on them that the formats share.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use tokenmill_core::{Bytes, DType, Result, Weight, error, transcode::Transcode};

/// A tensor as a file describes it.
#[derive(Clone)]
pub(crate) struct Tensor {
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// Its type and bytes, or why it cannot be used, as the end of a sentence that starts with its name.
    pub data: Result<(DType, Bytes), String>,
    /// How to convert the bytes to that type, if the file stores them in another layout.
    pub transcode: Option<Arc<dyn Transcode>>,
    /// A factor on all its values, or one for each of the matrices that are stacked in it.
    pub scales: Option<Arc<[f32]>>,
}

impl Tensor {
    pub fn new(shape: Vec<usize>, dtype: DType, bytes: Bytes) -> Self {
        Self { shape, data: Ok((dtype, bytes)), transcode: None, scales: None }
    }

    pub fn transcoded(shape: Vec<usize>, dtype: DType, bytes: Bytes, transcode: impl Transcode + 'static) -> Self {
        Self { transcode: Some(Arc::new(transcode)), ..Self::new(shape, dtype, bytes) }
    }

    /// A tensor that is an error only if the model uses it.
    pub fn unusable(shape: Vec<usize>, reason: String) -> Self {
        Self { shape, data: Err(reason), transcode: None, scales: None }
    }

    pub fn of_unsupported_type(shape: Vec<usize>, type_name: &str) -> Self {
        let remedy = "download a Q4_K_M, Q8_0 or BF16 release of the model instead";
        Self::unusable(shape, format!("has weight type {type_name}, which is not supported; {remedy}"))
    }

    /// The tensor as a matrix, if it has two dimensions. `name` is for the error.
    pub fn to_matrix(&self, name: &str) -> Result<Weight> {
        let (dtype, bytes) = self.data.clone().map_err(|reason| error!(Model, "tensor `{name}` {reason}"))?;
        match (&self.shape[..], &self.transcode, &self.scales) {
            (&[rows, columns], None, None) => Weight::new(dtype, rows, columns, bytes),
            // GGUF leaves out an outer dimension of 1.
            (&[columns], None, None) => Weight::new(dtype, 1, columns, bytes),
            _ => Err(error!(Model, "tensor `{name}` is no plain matrix, which is not supported; merge the adapter")),
        }
    }

    pub fn bytes(&self) -> Option<&Bytes> {
        self.data.as_ref().ok().map(|(_, bytes)| bytes)
    }

    pub fn has_same_contents(&self, other: &Self) -> bool {
        let (Ok((dtype, bytes)), Ok((other_dtype, other_bytes))) = (&self.data, &other.data) else { return false };
        let is_same = self.shape == other.shape && dtype == other_dtype && bytes.pieces().eq(other_bytes.pieces());
        bytes.release();
        other_bytes.release();
        is_same
    }
}

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// Adds the tensors of the file at `path` to those of a model's other files.
pub(crate) fn merge_shard<T>(tensors: &mut BTreeMap<String, T>, more: BTreeMap<String, T>, path: &Path) -> Result<()> {
    if let Some(name) = more.keys().find(|name| tensors.contains_key(*name)) {
        let remedy = "keep one set of weights in the folder";
        return Err(error!(Model, "{} repeats tensor `{name}` of another file; {remedy}", path.display()));
    }
    tensors.extend(more);
    Ok(())
}

/// Refuses a file whose end was never written. A downloader that preallocates leaves such a file when interrupted.
///
/// Real weights can be zero, so the test is for a run of zeros at the end that covers a whole norm's weight.
pub(crate) fn check_tail<T>(
    file: &Bytes,
    tensors: &BTreeMap<String, T>,
    bytes_of: impl Fn(&T) -> Option<&Bytes>,
    path: &Path,
) -> Result<()> {
    let written = file.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let tail = file[written..].as_ptr_range();
    let lost = tensors.iter().find(|(name, tensor)| {
        name.ends_with("norm.weight") && bytes_of(tensor).is_some_and(|bytes| tail.contains(&bytes.as_ptr()))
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

/// Limits the total bytes of a file's tensors. If many could overlap, a small file could take any amount of memory.
pub(crate) struct OverlapGuard(usize);

impl OverlapGuard {
    /// Allows twice the file's size, since a writer may list a tied matrix twice.
    pub fn new(file: &Bytes) -> Self {
        Self(file.len().saturating_mul(2))
    }

    pub fn add(&mut self, name: &str, bytes: &Bytes) -> Result<()> {
        self.0 = self.0.checked_sub(bytes.len()).ok_or_else(|| {
            error!(Model, "the file is damaged: its tensors overlap, up to `{name}`; download it again")
        })?;
        Ok(())
    }
}
