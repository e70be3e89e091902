//! Gather and scatter ops, whose indices are themselves tensors.

use tokenmill_core::{Result, ensure, error};

use super::{Call, Operand, Single, arithmetic::select, by_type, wrapped};
use crate::{
    portable::palette::read_row,
    tensor::{Number, Tensor, zeros},
    view::{Dims, View},
};

pub(super) fn kernel(kind: &str) -> Option<Single> {
    Some(match kind {
        "gather" => gather,
        "gather_along_axis" => |call| pick(call, along_axis),
        "gather_nd" => |call| pick(call, by_coordinates),
        "scatter" => |call| scatter(call, by_slices),
        "scatter_along_axis" => |call| scatter(call, along_axis),
        "scatter_nd" => |call| scatter(call, by_coordinates),
        "one_hot" => one_hot,
        "band_part" => band_part,
        _ => return None,
    })
}

fn index_in(index: i32, len: usize) -> Result<usize> {
    wrapped(index, len).ok_or_else(|| error!(Model, "the index {index} is outside a length of {len}"))
}

fn gather(call: &Call) -> Result<Tensor> {
    let indices = call.tensor("indices")?;
    let batch_axes = call.number::<i32>("batch_dims", 0)? as usize;
    let x = match call.operand("x")? {
        Operand::Palette(palette) => match palette.matrix() {
            Some(matrix) if call.axis(0, palette.shape.len())? == 0 => {
                let shape = Dims::from_iter(indices.shape().iter().chain(&palette.shape[1..]).copied());
                let mut values = zeros(&shape)?;
                for (&index, values) in indices.values()?.iter().zip(values.chunks_exact_mut(matrix.columns)) {
                    read_row(&matrix, index_in(index, matrix.rows)?, values);
                }
                return Ok(Tensor::new(&shape, values));
            }
            _ => palette.expanded()?,
        },
        _ => call.tensor("x")?.clone(),
    };
    by_type!(x, take(&x, indices, call.axis(0, x.rank())?, batch_axes))
}

/// Reads only the slices that are chosen, since `x` may be a whole embedding table.
pub(super) fn take<T: Number>(x: &Tensor, indices: &Tensor, axis: usize, batch_axes: usize) -> Result<Tensor> {
    let fits = batch_axes <= axis && indices.shape().starts_with(&x.shape()[..batch_axes]);
    ensure!(fits, Model, "indices of {:?} do not suit {:?}", indices.shape(), x.shape());
    let before = &x.shape()[..axis];
    let after = &x.shape()[axis + 1..];
    let index_shape = &indices.shape()[batch_axes..];
    let shape = Dims::from_iter([before, index_shape, after].into_iter().flatten().copied());
    let slice_len: usize = after.iter().product();
    let indices_per_batch: usize = index_shape.iter().product();
    let outer_per_batch: usize = before[batch_axes..].iter().product();

    let mut values = zeros::<T>(&shape)?;
    let x = x.strided()?;
    let indices = indices.values::<i32>()?;
    let view = x.view();
    let len = view.dims[axis];
    let mut slice = View { offset: 0, dims: after.into(), strides: view.strides[axis + 1..].into() };
    let target = View::dense(after);
    for (number, values) in values.chunks_exact_mut(slice_len.max(1)).enumerate() {
        let outer = number / indices_per_batch;
        let batch = outer / outer_per_batch;
        let index = index_in(indices[batch * indices_per_batch + number % indices_per_batch], len)?;
        slice.offset = view.offset_of(axis + 1, outer * len + index);
        x.copy_between(&slice, values, &target);
    }
    Ok(Tensor::new(&shape, values))
}

/// Turns an op's indices into flat offsets in a dense tensor of the given shape.
type FindOffsets = fn(&Call, &[usize], &Tensor) -> Result<Tensor>;

/// A tensor in which each element is its own flat offset.
fn numbered(shape: &[usize]) -> Result<Tensor> {
    let mut offsets = zeros::<i32>(shape)?;
    for (number, offset) in offsets.iter_mut().enumerate() {
        *offset = number as i32;
    }
    Ok(Tensor::new(shape, offsets))
}

fn by_slices(call: &Call, shape: &[usize], indices: &Tensor) -> Result<Tensor> {
    take::<i32>(&numbered(shape)?, indices, call.axis(0, shape.len())?, 0)
}

fn along_axis(call: &Call, shape: &[usize], indices: &Tensor) -> Result<Tensor> {
    let axis = call.axis(0, shape.len())?;
    let mut view = View::dense(shape);
    let mut offsets = indices.to_vec::<i32>()?;
    let fits =
        indices.rank() == shape.len() && (0..shape.len()).all(|own| own == axis || indices.shape()[own] <= shape[own]);
    ensure!(fits, Model, "indices of {:?} do not suit {shape:?}", indices.shape());
    let stride = std::mem::take(&mut view.strides[axis]) as usize;
    view.dims = indices.shape().into();
    for (number, element) in offsets.iter_mut().enumerate() {
        *element = (view.offset_of(shape.len(), number) + index_in(*element, shape[axis])? * stride) as i32;
    }
    Ok(Tensor::new(indices.shape(), offsets))
}

/// The last axis of the indices holds coordinates, which follow those of any batch axes.
fn by_coordinates(call: &Call, shape: &[usize], indices: &Tensor) -> Result<Tensor> {
    let batch_axes = call.number::<i32>("batch_dims", 0)? as usize;
    let parts = indices.shape().split_last().filter(|&(&depth, outer)| {
        depth > 0 && batch_axes.saturating_add(depth) <= shape.len() && outer.starts_with(&shape[..batch_axes])
    });
    let (&depth, outer) =
        parts.ok_or_else(|| error!(Model, "indices of {:?} do not suit {shape:?}", indices.shape()))?;
    let (indexed, after) = shape.split_at(batch_axes + depth);
    let result = Dims::from_iter(outer.iter().chain(after).copied());
    let slice_len: usize = after.iter().product();
    let indices_per_batch: usize = outer[batch_axes..].iter().product();
    let mut offsets = zeros::<i32>(&result)?;
    let coordinates = indices.values::<i32>()?;
    for (number, (offsets, coordinates)) in
        offsets.chunks_exact_mut(slice_len.max(1)).zip(coordinates.chunks(depth)).enumerate()
    {
        let mut pairs = coordinates.iter().zip(&indexed[batch_axes..]);
        let slice = pairs.try_fold(number / indices_per_batch, |slice, (&index, &len)| {
            index_in(index, len).map(|index| slice * len + index)
        })?;
        for (number, offset) in (slice * slice_len..).zip(offsets) {
            *offset = number as i32;
        }
    }
    Ok(Tensor::new(&result, offsets))
}

fn pick(call: &Call, find: FindOffsets) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let offsets = find(call, x.shape(), call.tensor("indices")?)?;
    by_type!(x, take(&x.reshaped(&[x.count()])?, &offsets, 0, 0))
}

fn scatter(call: &Call, find: FindOffsets) -> Result<Tensor> {
    fn run<T: Number + Into<f64>>(call: &Call, offsets: &Tensor, narrow: impl Fn(f64) -> T) -> Result<Tensor> {
        let combine: fn(f64, f64) -> f64 = match call.text("mode", "add") {
            "update" => |_, new| new,
            "add" => |old, new| old + new,
            "sub" => |old, new| old - new,
            "mul" => |old, new| old * new,
            "div" => |old, new| old / new,
            "max" => f64::max,
            "min" => f64::min,
            mode => return Err(error!(Model, "there is no mode {mode:?}")),
        };
        let data = call.tensor("data")?;
        let updates = call.tensor("updates")?.broadcast(offsets.shape())?;
        let mut values = data.to_vec::<T>()?;
        for (&element, &update) in offsets.values::<i32>()?.iter().zip(updates.values::<T>()?.iter()) {
            values[element as usize] = narrow(combine(values[element as usize].into(), update.into()));
        }
        Ok(Tensor::new(data.shape(), values))
    }
    let data = call.tensor("data")?;
    let offsets = find(call, data.shape(), call.tensor("indices")?)?;
    if data.is_int() { run(call, &offsets, |value| value as i32) } else { run(call, &offsets, |value| value as f32) }
}

fn one_hot(call: &Call) -> Result<Tensor> {
    let indices = call.tensor("indices")?;
    let len = call.number::<i32>("one_hot_vector_size", 0)?.max(1) as usize;
    let shape = Dims::from_iter(indices.shape().iter().copied().chain([len]));
    let mut is_hot = zeros::<i32>(&shape)?;
    for (row, &index) in is_hot.chunks_exact_mut(len).zip(indices.values::<i32>()?.iter()) {
        if let Some(hot) = row.get_mut(index as usize) {
            *hot = 1;
        }
    }
    let value = |name: &str, default: i32| {
        call.optional(name).map(|value| value.cloned().unwrap_or_else(|| Tensor::new(&[], vec![default])))
    };
    let on = value("on_value", 1)?;
    let off = value("off_value", 0)?;
    by_type!(on, select(&Tensor::new(&shape, is_hot), &on, &off))?.moved(indices.rank(), call.axis(-1, shape.len())?)
}

/// Keeps `lower` diagonals below the main one and `upper` above it. A negative number keeps all on that side.
fn band_part(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let &[.., rows, columns] = x.shape() else { return Err(error!(Model, "{:?} is no matrix", x.shape())) };
    let limit = |name: &str| call.number::<i32>(name, -1).map(|count| usize::try_from(count).unwrap_or(usize::MAX));
    let below = limit("lower")?;
    let above = limit("upper")?;
    let mut is_kept = zeros::<i32>(&[rows, columns])?;
    for (number, element) in is_kept.iter_mut().enumerate() {
        let row = number / columns;
        let column = number % columns;
        *element = i32::from(row.saturating_sub(column) <= below && column.saturating_sub(row) <= above);
    }
    by_type!(x, select(&Tensor::new(&[rows, columns], is_kept), x, &Tensor::new(&[], vec![0])))
}
