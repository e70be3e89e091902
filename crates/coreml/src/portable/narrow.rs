//! Narrowed calls: runs a function that was exported for a fixed number of token slots on only the last few of them.
//!
//! Most ops work for any length of an axis. Reshapes and slices have the lengths written into their arguments, so they
//! are adapted here. That cannot be right for every graph, so a caller must first compare a narrowed call with a full
//! one.

use tokenmill_core::{Result, error};

use super::ops::{Call, Slice};
use crate::{program::Type, tensor::Tensor, view::Dims};

/// The axis along which a value is shorter than declared, and its declared shape.
fn short_axis(x: &Tensor, declared: &Type) -> Option<(usize, Dims)> {
    let shape = Dims::from(declared.fixed().filter(|shape| shape.len() == x.rank())?);
    Some((shape.iter().zip(x.shape()).position(|(whole, len)| whole != len)?, shape))
}

/// Reshapes a narrowed value. The slot axis of the result is the one with the same length, and the same number of
/// elements before it, as in the input.
pub(super) fn reshape(x: &Tensor, declared: &Type, result: &Type) -> Option<Result<Tensor>> {
    let (axis, whole) = short_axis(x, declared)?;
    let mut shape = result.fixed()?;
    let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
    let Some(own) =
        (0..shape.len()).find(|&own| shape[own] == whole[axis] && before(&shape, own) == before(&whole, axis))
    else {
        return Some(Err(error!(Model, "it merges the slots with another axis")));
    };
    shape[own] = x.shape()[axis];
    Some(x.reshaped(&shape))
}

/// Slices a narrowed value. A slice that takes a single slot is assumed to want the last one.
pub(super) fn slice(call: &Call, x: &Tensor, declared: &Type) -> Option<Result<Tensor>> {
    let (axis, whole) = short_axis(x, declared)?;
    let slice = Slice::of(call, &whole).ok().filter(|slice| slice.len(axis) == 1)?;
    let last = x.to_f16_if_lossless(axis, x.shape()[axis].checked_sub(1)?, 1);
    Some(last.and_then(|last| last.broadcast(&whole)?.viewed(|view| slice.apply(view))))
}
