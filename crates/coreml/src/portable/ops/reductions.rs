//! Ops that work along axes. Each result depends on its own line of elements alone, taken in a fixed order.

use smallvec::smallvec;
use tokenmill_core::{Result, ensure, error};

use super::{Call, Outputs, Single, arithmetic::zip, indexing::take, inverse};
use crate::{
    tensor::{Number, Tensor, zeros},
    view::Dims,
};

/// The number of independent accumulators in a fold, so that the compiler can vectorize it.
const WAYS: usize = 8;

pub(super) fn kernel(kind: &str) -> Option<Single> {
    Some(match kind {
        "reduce_sum" => {
            |call| reduce(call, |line| sum(line, |x| x), |line| line.iter().fold(0, |a, &b| a.wrapping_add(b)))
        }
        "reduce_prod" => {
            |call| reduce(call, |line| line.iter().product(), |line| line.iter().fold(1, |a, &b| a.wrapping_mul(b)))
        }
        "reduce_max" => |call| reduce(call, largest, |line| line.iter().copied().fold(i32::MIN, i32::max)),
        "reduce_min" => |call| {
            reduce(
                call,
                |line| line.iter().copied().fold(f32::INFINITY, f32::min),
                |line| line.iter().copied().fold(i32::MAX, i32::min),
            )
        },
        "reduce_mean" => |call| reduce_floats(call, |line| sum(line, |x| x) / line.len() as f32),
        "reduce_sum_square" => |call| reduce_floats(call, |line| sum(line, |x| x * x)),
        "reduce_l2_norm" => |call| reduce_floats(call, |line| sum(line, |x| x * x).sqrt()),
        "reduce_argmax" => |call| arg_best(call, |x, best| x > best),
        "reduce_argmin" => |call| arg_best(call, |x, best| x < best),
        "softmax" => |call| {
            let x = call.tensor("x")?;
            softmax(call, x, call.axis(-1, x.rank())?)
        },
        "layer_norm" => layer_norm,
        "cumsum" => cumulative_sum,
        _ => return None,
    })
}

#[inline]
fn fold(line: &[f32], start: f32, add: impl Fn(f32, f32) -> f32, merge: impl Fn(f32, f32) -> f32) -> f32 {
    let (whole, tail) = line.as_chunks::<WAYS>();
    let mut totals = [start; WAYS];
    for values in whole {
        for way in 0..WAYS {
            totals[way] = add(totals[way], values[way]);
        }
    }
    tail.iter().fold(totals.into_iter().fold(start, merge), |total, &value| add(total, value))
}

fn sum(line: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    fold(line, 0.0, |total, x| total + term(x), |a, b| a + b)
}

fn largest(line: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold(line, f32::NEG_INFINITY, larger, larger)
}

/// A tensor with some axes moved to the end, so that they form lines.
struct Lines {
    tensor: Tensor,
    order: Dims,
    len: usize,
}

impl Lines {
    fn of(x: &Tensor, axes: &[usize]) -> Result<Self> {
        let order = Dims::from_iter((0..x.rank()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()));
        let len = axes.iter().map(|&axis| x.shape()[axis]).product();
        ensure!(len > 0, Model, "an axis of {:?} is empty", x.shape());
        Ok(Self { tensor: x.transposed(&order)?, order, len })
    }

    /// Changes every line, given all at once, and puts the axes back.
    fn map(&self, change: impl FnOnce(&mut [f32])) -> Result<Tensor> {
        let mut values = self.tensor.to_vec()?;
        change(&mut values);
        Tensor::new(self.tensor.shape(), values).transposed(&inverse(&self.order))
    }
}

fn reduce_along<T: Number, R: Number>(call: &Call, axes: &[usize], result: impl Fn(&[T]) -> R) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let keeps = call.flag("keep_dims", false)?;
    let len = |(axis, &len): (usize, &usize)| if axes.contains(&axis) { keeps.then_some(1) } else { Some(len) };
    let shape = Dims::from_iter(x.shape().iter().enumerate().filter_map(len));
    let lines = Lines::of(x, axes)?;
    Ok(Tensor::new(&shape, lines.tensor.values()?.chunks_exact(lines.len).map(result).collect()))
}

fn reduce(call: &Call, floats: impl Fn(&[f32]) -> f32, ints: impl Fn(&[i32]) -> i32) -> Result<Tensor> {
    let x = call.tensor("x")?;
    if x.is_int() { reduce_along(call, &call.axes(x.rank())?, ints) } else { reduce_floats(call, floats) }
}

fn reduce_floats(call: &Call, result: impl Fn(&[f32]) -> f32) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let reduced = reduce_along(call, &call.axes(x.rank())?, result)?;
    if x.is_int() { reduced.typed::<i32>() } else { Ok(reduced) }
}

/// The index of the best value along an axis. Ties go to the first.
fn arg_best(call: &Call, beats: impl Fn(f32, f32) -> bool) -> Result<Tensor> {
    let index = |line: &[f32]| {
        (1..line.len()).fold(0, |best, index| if beats(line[index], line[best]) { index } else { best }) as i32
    };
    reduce_along(call, &[call.axis(-1, call.tensor("x")?.rank())?], index)
}

pub(super) fn softmax(call: &Call, x: &Tensor, axis: usize) -> Result<Tensor> {
    let lines = Lines::of(x, &[axis])?;
    lines.map(|values| {
        for line in values.chunks_exact_mut(lines.len) {
            let top = largest(line);
            line.iter_mut().for_each(|x| *x -= top);
            call.tensor_ops.borrow().exp(line);
            let factor = sum(line, |x| x).recip();
            line.iter_mut().for_each(|x| *x *= factor);
        }
    })
}

fn layer_norm(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let axes = call.axes(x.rank())?;
    let epsilon = call.number("epsilon", 1e-5f32)?;
    let lines = Lines::of(x, &axes)?;
    let mut result = lines.map(|values| {
        for line in values.chunks_exact_mut(lines.len) {
            let mean = sum(line, |x| x) / lines.len as f32;
            let factor = (sum(line, |x| (x - mean) * (x - mean)) / lines.len as f32 + epsilon).sqrt().recip();
            line.iter_mut().for_each(|x| *x = (*x - mean) * factor);
        }
    })?;
    let shape = Dims::from_iter((0..x.rank()).map(|axis| if axes.contains(&axis) { x.shape()[axis] } else { 1 }));
    if let Some(scale) = call.optional("gamma")? {
        result = zip(&result, &scale.reshaped(&shape)?, |x: f32, scale| x * scale)?;
    }
    call.optional("beta")?
        .map_or(Ok(result.clone()), |shift| zip(&result, &shift.reshaped(&shape)?, |x: f32, shift| x + shift))
}

fn cumulative_sum(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let is_exclusive = call.flag("exclusive", false)?;
    let is_reversed = call.flag("reverse", false)?;
    let lines = Lines::of(x, &[call.axis(0, x.rank())?])?;
    let sums = lines.map(|values| {
        for line in values.chunks_exact_mut(lines.len) {
            let mut total = 0.0;
            for index in (0..lines.len).map(|index| if is_reversed { lines.len - 1 - index } else { index }) {
                let before = total;
                total += line[index];
                line[index] = if is_exclusive { before } else { total };
            }
        }
    })?;
    if x.is_int() { sums.typed::<i32>() } else { Ok(sums) }
}

pub(super) fn top_k(call: &Call) -> Result<Outputs> {
    let x = call.tensor("x")?;
    let count = call.number::<i32>("k", 1)?;
    let is_ascending = call.flag("ascending", false)?;
    let axis = call.axis(-1, x.rank())?;
    let last = x.rank().saturating_sub(1);
    let lines = Lines::of(x, &[axis])?;
    let count = usize::try_from(count).ok().filter(|count| (1..=lines.len).contains(count));
    let count = count.ok_or_else(|| error!(Model, "`k` does not suit a length of {}", lines.len))?;
    let shape = Dims::from_iter(lines.tensor.shape()[..last].iter().copied().chain([count]));
    let mut indices = zeros::<i32>(&shape)?;
    for (line, indices) in lines.tensor.values::<f32>()?.chunks_exact(lines.len).zip(indices.chunks_exact_mut(count)) {
        let mut order = Vec::from_iter(0..lines.len);
        order.sort_by(|&a, &b| if is_ascending { line[a].total_cmp(&line[b]) } else { line[b].total_cmp(&line[a]) });
        for (target, index) in indices.iter_mut().zip(order) {
            *target = index as i32;
        }
    }
    let indices = Tensor::new(&shape, indices);
    let mut outputs: Outputs =
        smallvec![super::by_type!(x, take(&lines.tensor, &indices, last, last))?.moved(last, axis)?];
    if call.flag("return_indices", true)? {
        outputs.push(indices.moved(last, axis)?);
    }
    Ok(outputs)
}
