//! The tensors that a file lists, and the checks on them that the formats share.

use std::{collections::BTreeMap, path::Path};

use tokenmill_core::{Bytes, DType, Result, Transcode, error};

/// A tensor as a file describes it.
#[derive(Clone)]
pub(crate) struct Tensor {
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    /// Its type and bytes, or the name of its type if that is not supported.
    pub data: Result<(DType, Bytes), String>,
    /// What turns the bytes into that type, if they are not in it already.
    pub transcode: Option<Transcode>,
}

impl Tensor {
    pub fn has_same_contents(&self, other: &Self) -> bool {
        let (Ok((dtype, bytes)), Ok((other_dtype, other_bytes))) = (&self.data, &other.data) else { return false };
        let is_same = (&self.shape, dtype) == (&other.shape, other_dtype) && bytes.pieces().eq(other_bytes.pieces());
        [bytes, other_bytes].into_iter().for_each(Bytes::release);
        is_same
    }
}

pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// Adds the tensors of the file at `path` to those of a model's other files.
pub(crate) fn gather(tensors: &mut Tensors, more: Tensors, path: &Path) -> Result<()> {
    if let Some(name) = more.keys().find(|name| tensors.contains_key(*name)) {
        let remedy = "keep one set of weights in the folder";
        return Err(error!(Model, "{} repeats tensor `{name}` of another file; {remedy}", path.display()));
    }
    tensors.extend(more);
    Ok(())
}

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

/// Counts the bytes of a file's tensors. If many shared theirs, a small file could take any amount of memory.
pub(crate) struct Claims(usize);

impl Claims {
    /// A writer may list a tied matrix twice.
    pub fn on(file: &Bytes) -> Self {
        Self(file.len().saturating_mul(2))
    }

    pub fn add(&mut self, name: &str, bytes: &Bytes) -> Result<()> {
        self.0 = self.0.checked_sub(bytes.len()).ok_or_else(|| {
            error!(Model, "the file is damaged: its tensors overlap, up to `{name}`; download it again")
        })?;
        Ok(())
    }
}
