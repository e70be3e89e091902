//! Ops that rearrange elements, most of them without a copy, and ops that make a tensor from nothing.

use smallvec::{SmallVec, smallvec};
use tokenmill_core::{Result, ensure, error};

use super::{Call, Outputs, Single, axis_of, by_type, indexing::take, wrapped};
use crate::{
    tensor::{Number, Tensor, zeros},
    view::{Dims, View, checked_count},
};

pub(super) fn kernel(kind: &str) -> Option<Single> {
    Some(match kind {
        "reshape" => reshape,
        "transpose" => transpose,
        "expand_dims" => |call| {
            let x = call.tensor("x")?;
            let mut shape = Dims::from(x.shape());
            let axes = call.axes(x.rank() + call.tensor("axes")?.count().min(64))?;
            for axis in axes {
                shape.insert(axis.min(shape.len()), 1);
            }
            x.reshaped(&shape)
        },
        "squeeze" => |call| {
            let x = call.tensor("x")?;
            let axes = call.axes(x.rank())?;
            let kept = x.shape().iter().enumerate().filter(|&(axis, &len)| len != 1 || !axes.contains(&axis));
            x.reshaped(&Dims::from_iter(kept.map(|(_, &len)| len)))
        },
        "slice_by_index" => |call| {
            let x = call.tensor("x")?;
            let slice = Slice::of(call, x.shape())?;
            x.viewed(|view| slice.apply(view))
        },
        "slice_by_size" => slice_by_size,
        "reverse" => |call| {
            call.tensor("x")?.viewed(|view| {
                for axis in call.axes(view.dims.len())? {
                    view.narrow(axis, view.dims[axis].saturating_sub(1), view.dims[axis], -1);
                }
                Ok(())
            })
        },
        "tile" => tile,
        "concat" => concat,
        "stack" => |call| {
            let parts = call.tensors("values")?;
            stack(&parts, call.axis(0, parts[0].rank() + 1)?)
        },
        "pad" => pad,
        "shape" => |call| {
            let shape = call.tensor("x")?.shape();
            Ok(Tensor::new(&[shape.len()], shape.iter().map(|&len| len as i32).collect()))
        },
        "fill" => |call| filled(call, &call.dims("shape")?),
        "fill_like" => |call| filled(call, call.tensor("ref_tensor")?.shape()),
        "range_1d" => range,
        _ => return None,
    })
}

/// A slice of a tensor, resolved for its shape.
pub(crate) struct Slice(SmallVec<[AxisSlice; 6]>);

#[derive(Clone, Copy)]
struct AxisSlice {
    start: usize,
    len: usize,
    step: isize,
    /// Whether the axis is squeezed out of the result.
    is_dropped: bool,
}

impl Slice {
    /// Reads a slice from an op's arguments. Bounds are clamped as in NumPy. A masked bound holds a meaningless number.
    pub fn of(call: &Call, shape: &[usize]) -> Result<Self> {
        let begin = call.ints("begin")?;
        let end = call.ints("end")?;
        let stride = call.ints("stride")?;
        let masks = [call.ints("begin_mask")?, call.ints("end_mask")?, call.ints("squeeze_mask")?];
        ensure!(begin.len() == shape.len() && end.len() == shape.len(), Model, "the bounds do not suit {shape:?}");
        let axis = |(axis, &len): (usize, &usize)| {
            let [from_start, to_end, is_dropped] =
                masks.each_ref().map(|mask| mask.get(axis).is_some_and(|&bit| bit != 0));
            if is_dropped {
                let index = wrapped(if from_start { 0 } else { begin[axis] }, len);
                let start = index.ok_or_else(|| error!(Model, "{shape:?} has no index {}", begin[axis]))?;
                return Ok(AxisSlice { start, len: 1, step: 1, is_dropped });
            }
            let step = i64::from(stride.get(axis).copied().unwrap_or(1));
            let len = len as i64;
            ensure!(step != 0, Model, "a stride is 0");
            let (first, last) = if step > 0 { (0, len) } else { (len - 1, -1) };
            let bound = |index: i32| {
                (i64::from(index) + if index < 0 { len } else { 0 }).clamp(first.min(last), first.max(last))
            };
            let start = if from_start { first } else { bound(begin[axis]) };
            let stop = if to_end { last } else { bound(end[axis]) };
            let count = (((stop - start) * step.signum()).max(0) as usize).div_ceil(step.unsigned_abs() as usize);
            Ok(AxisSlice { start: start.max(0) as usize, len: count, step: step as isize, is_dropped })
        };
        shape.iter().enumerate().map(axis).collect::<Result<_>>().map(Self)
    }

    pub fn len(&self, axis: usize) -> usize {
        self.0[axis].len
    }

    /// The view must have the shape that the slice was made for.
    pub fn apply(&self, view: &mut View) -> Result<()> {
        for (axis, &AxisSlice { start, len, step, is_dropped }) in self.0.iter().enumerate().rev() {
            view.narrow(axis, start, len, step);
            if is_dropped {
                view.dims.remove(axis);
                view.strides.remove(axis);
            }
        }
        Ok(())
    }
}

fn slice_by_size(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let begin = call.ints("begin")?;
    let size = call.ints("size")?;
    ensure!(begin.len() == x.rank() && size.len() == x.rank(), Model, "the bounds do not suit {:?}", x.shape());
    x.viewed(|view| {
        for (axis, &len) in x.shape().iter().enumerate() {
            let start = wrapped(begin[axis], len).unwrap_or(len);
            view.narrow(axis, start, usize::try_from(size[axis]).unwrap_or(len).min(len - start), 1);
        }
        Ok(())
    })
}

/// A length of -1 is inferred. A length of 0 copies that of the input's axis at the same distance from the end.
fn reshape(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let requested = call.ints("shape")?;
    let len = |(axis, &len): (usize, &i32)| match len {
        0 if x.count() > 0 => x.shape().iter().rev().nth(requested.len() - 1 - axis).copied().unwrap_or(1),
        _ => len.unsigned_abs() as usize,
    };
    let mut shape = Dims::from_iter(requested.iter().enumerate().map(len));
    if let Some(axis) = requested.iter().position(|&len| len == -1) {
        shape[axis] = x.count() / checked_count(&shape)?.max(1);
    }
    x.reshaped(&shape)
}

fn transpose(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let order = call.ints("perm")?.iter().map(|&axis| axis_of(axis, x.rank())).collect::<Result<Dims>>()?;
    let is_complete = order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
    ensure!(is_complete, Model, "{order:?} is no order of {} axes", x.rank());
    x.transposed(&order)
}

fn tile(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let counts = call.dims("reps")?;
    ensure!(counts.len() == x.rank(), Model, "{counts:?} does not suit {:?}", x.shape());
    let pairs = || counts.iter().zip(x.shape());
    let spaced = x.reshaped(&Dims::from_iter(pairs().flat_map(|(_, &len)| [1, len])))?;
    let repeated = spaced.broadcast(&Dims::from_iter(pairs().flat_map(|(&count, &len)| [count, len])))?;
    repeated.reshaped(&Dims::from_iter(pairs().map(|(count, len)| count * len)))
}

fn concat(call: &Call) -> Result<Tensor> {
    let parts = call.tensors("values")?;
    // Scalars are joined as vectors of one.
    if parts[0].rank() == 0 {
        return stack(&parts, 0);
    }
    let axis = call.axis(0, parts[0].rank())?;
    if !call.flag("interleave", false)? {
        return by_type!(parts[0], join(&parts, axis));
    }
    let stacked = stack(&parts, axis + 1)?;
    let mut shape = Dims::from(parts[0].shape());
    shape[axis] *= parts.len();
    stacked.reshaped(&shape)
}

fn stack(parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let mut shape = Dims::from(parts[0].shape());
    shape.insert(axis, 1);
    let parts = parts.iter().map(|part| part.reshaped(&shape)).collect::<Result<Vec<_>>>()?;
    by_type!(parts[0], join(&Vec::from_iter(&parts), axis))
}

fn join<T: Number>(parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let mut shape = Dims::from(parts[0].shape());
    shape[axis] = 0;
    for part in parts {
        let fits =
            part.rank() == shape.len() && (0..shape.len()).all(|own| own == axis || part.shape()[own] == shape[own]);
        ensure!(fits, Model, "{:?} cannot be joined to {:?}", part.shape(), parts[0].shape());
        shape[axis] += part.shape()[axis];
    }
    let mut values = zeros::<T>(&shape)?;
    let mut start = 0;
    for part in parts {
        let mut place = View::dense(&shape);
        place.narrow(axis, start, part.shape()[axis], 1);
        part.strided()?.copy_to(&mut values, &place);
        start += part.shape()[axis];
    }
    Ok(Tensor::new(&shape, values))
}

pub(super) fn split(call: &Call) -> Result<Outputs> {
    let x = call.tensor("x")?;
    let axis = call.axis(0, x.rank())?;
    let mut sizes = call.dims("split_sizes")?;
    let len = x.shape()[axis];
    if sizes.is_empty() {
        let count = call.number::<i32>("num_splits", 1)?.clamp(1, 1 << 16) as usize;
        sizes = smallvec![len / count; count];
    }
    ensure!(sizes.iter().sum::<usize>() == len, Model, "a length of {len} cannot be split into {sizes:?}");
    let mut start = 0;
    let part = |size: usize| {
        start += size;
        x.to_f16_if_lossless(axis, start - size, size)
    };
    sizes.into_iter().map(part).collect()
}

/// The pairs of margins are for the last axes.
fn pad(call: &Call) -> Result<Tensor> {
    let mut x = call.tensor("x")?.clone();
    let margins = call.dims("pad")?;
    let mode = call.text("mode", "constant");
    let first =
        x.rank().checked_sub(margins.len() / 2).ok_or_else(|| error!(Model, "there are more margins than axes"))?;
    for (axis, &[before, after]) in (first..).zip(margins.as_chunks().0).filter(|(_, margins)| **margins != [0, 0]) {
        let len = x.shape()[axis];
        if mode == "constant" {
            let margin = |len: usize| {
                let mut shape = Dims::from(x.shape());
                shape[axis] = len;
                Tensor::new(&[], vec![call.number("constant_val", 0.0f32)?]).broadcast(&shape)
            };
            x = by_type!(x, join(&[&margin(before)?, &x, &margin(after)?], axis))?;
            continue;
        }
        let mut indices = zeros::<i32>(&[before + len + after])?;
        let last = len as i64 - 1;
        for (index, place) in indices.iter_mut().zip(-(before as i64)..) {
            *index = match mode {
                "reflect" => last - (last - place.abs()).abs(),
                "replicate" => place.min(last).max(0),
                _ => return Err(error!(Model, "there is no mode {mode:?}")),
            } as i32;
        }
        x = by_type!(x, take(&x, &Tensor::new(&[indices.len()], indices), axis, 0))?;
    }
    Ok(x)
}

fn filled(call: &Call, shape: &[usize]) -> Result<Tensor> {
    call.optional("value")?.cloned().unwrap_or_else(|| Tensor::new(&[], vec![0.0])).reshaped(&[])?.broadcast(shape)
}

fn range(call: &Call) -> Result<Tensor> {
    let is_int = call.tensor("start")?.is_int();
    let number = |name: &str| {
        if is_int { call.number(name, 1).map(f64::from) } else { call.number(name, 1.0f32).map(f64::from) }
    };
    let start = number("start")?;
    let end = number("end")?;
    let step = number("step")?;
    let shape = [((end - start) / step).ceil() as usize];
    let values = (0..zeros::<i32>(&shape)?.len()).map(|index| start + index as f64 * step);
    if is_int {
        Ok(Tensor::new(&shape, values.map(|value| value as i32).collect()))
    } else {
        Ok(Tensor::new(&shape, values.map(|value| value as f32).collect()))
    }
}
