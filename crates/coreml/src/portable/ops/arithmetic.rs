//! Ops that work element by element.

use std::f32::consts::FRAC_1_SQRT_2;

use half::f16;
use tokenmill_core::{Activation, Result, error};

use super::{Call, Single, by_type, inverse};
use crate::{
    program::Scalar,
    tensor::{Number, Tensor, common_shape, zeros},
    view::{Dims, View, step, walk},
};

pub(super) fn binary(kind: &str) -> Option<Single> {
    Some(match kind {
        "add" => |call| either(call, |a, b| a + b, i32::wrapping_add),
        "sub" => |call| either(call, |a, b| a - b, i32::wrapping_sub),
        "mul" => |call| either(call, |a, b| a * b, i32::wrapping_mul),
        "real_div" => |call| either(call, |a, b| a / b, |a, b| a.checked_div(b).unwrap_or(0)),
        "floor_div" => |call| either(call, |a, b| (a / b).floor(), floor_div),
        "mod" => {
            |call| either(call, |a, b| a - b * (a / b).floor(), |a, b| a.wrapping_sub(b.wrapping_mul(floor_div(a, b))))
        }
        "pow" => |call| {
            either(call, |a, b| if b == 2.0 { a * a } else { libm::powf(a, b) }, |a, b| f64::from(a).powi(b) as i32)
        },
        "maximum" => |call| either(call, f32::max, i32::max),
        "minimum" => |call| either(call, f32::min, i32::min),
        "equal" => |call| either(call, |a, b| i32::from(a == b), |a, b| (a == b).into()),
        "not_equal" | "logical_xor" => |call| either(call, |a, b| i32::from(a != b), |a, b| (a != b).into()),
        "less" => |call| either(call, |a, b| i32::from(a < b), |a, b| (a < b).into()),
        "less_equal" => |call| either(call, |a, b| i32::from(a <= b), |a, b| (a <= b).into()),
        "greater" => |call| either(call, |a, b| i32::from(a > b), |a, b| (a > b).into()),
        "greater_equal" => |call| either(call, |a, b| i32::from(a >= b), |a, b| (a >= b).into()),
        "logical_and" => |call| zip(call.tensor("x")?, call.tensor("y")?, |a: i32, b| a & b),
        "logical_or" => |call| zip(call.tensor("x")?, call.tensor("y")?, |a: i32, b| a | b),
        "select" => {
            |call| by_type!(call.tensor("a")?, select(call.tensor("cond")?, call.tensor("a")?, call.tensor("b")?))
        }
        _ => return None,
    })
}

pub(super) fn unary(kind: &str) -> Option<Single> {
    Some(match kind {
        "identity" => |call| call.tensor("x").cloned(),
        "cast" => cast,
        "logical_not" => |call| each(call, |x: i32| i32::from(x == 0)),
        "abs" => |call| if call.tensor("x")?.is_int() { each(call, i32::wrapping_abs) } else { each(call, f32::abs) },
        "sign" => |call| exact(call, |x| if x == 0.0 { x } else { x.signum() }),
        "square" => |call| exact(call, |x| x * x),
        "floor" => |call| exact(call, f64::floor),
        "ceil" => |call| exact(call, f64::ceil),
        "round" => |call| exact(call, f64::round_ties_even),
        "clip" => |call| {
            let low = call.number("alpha", f32::MIN)?.into();
            let high = call.number("beta", f32::MAX)?.into();
            exact(call, |x| {
                if x < low {
                    low
                } else if x > high {
                    high
                } else {
                    x
                }
            })
        },
        "sqrt" => |call| each(call, f32::sqrt),
        "rsqrt" => |call| with(call, "epsilon", 1e-12, |x, epsilon| (x + epsilon).sqrt().recip()),
        "inverse" => |call| with(call, "epsilon", 1e-4, |x, epsilon| (x + epsilon).recip()),
        "log" => |call| with(call, "epsilon", 1e-45, |x, epsilon| libm::logf(x + epsilon)),
        "exp" => |call| map(call.tensor("x")?, &|values| call.tensor_ops.borrow().exp(values)),
        "exp2" => |call| each(call, libm::exp2f),
        "sin" => |call| each(call, libm::sinf),
        "cos" => |call| each(call, libm::cosf),
        "tanh" => |call| each(call, libm::tanhf),
        "erf" => |call| each(call, libm::erff),
        "relu" => |call| each(call, |x: f32| if x < 0.0 { 0.0 } else { x }),
        "leaky_relu" => |call| with(call, "alpha", 0.01, |x, slope| if x < 0.0 { slope * x } else { x }),
        "softplus" => |call| each(call, |x: f32| x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))),
        "sigmoid" => |call| activate(call, Activation::Sigmoid),
        "silu" => |call| activate(call, Activation::Silu),
        "gelu" => |call| match call.text("mode", "EXACT") {
            "EXACT" => each(call, |x: f32| 0.5 * x * libm::erfcf(-x * FRAC_1_SQRT_2)),
            "TANH_APPROXIMATION" => activate(call, Activation::GeluTanh),
            "SIGMOID_APPROXIMATION" => each(call, |x: f32| x / (1.0 + libm::expf(-1.702 * x))),
            mode => Err(error!(Model, "there is no mode {mode:?}")),
        },
        _ => return None,
    })
}

fn floor_div(a: i32, b: i32) -> i32 {
    (f64::from(a) / f64::from(b)).floor() as i32
}

fn either<R: Number>(call: &Call, floats: impl Fn(f32, f32) -> R, ints: impl Fn(i32, i32) -> i32) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let y = call.tensor("y")?;
    if x.is_int() && y.is_int() { zip(x, y, ints) } else { zip(x, y, floats) }
}

/// The order in which a transposed tensor's axes are laid out in memory. A convolution's result is such a tensor, and
/// working in its memory order saves two real transpositions.
fn memory_order(tensor: &Tensor) -> Option<Dims> {
    let View { dims, strides, .. } = tensor.view();
    let innermost = dims.iter().rposition(|&len| len > 1)?;
    (strides[innermost] > 1 && **dims == *tensor.shape()).then(|| {
        let mut order = Dims::from_iter(0..dims.len());
        order.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        order
    })
}

/// Applies a binary op, with broadcasting. Only the innermost loop is compiled once for each op.
pub(super) fn zip<T: Number, R: Number>(x: &Tensor, y: &Tensor, combine: impl Fn(T, T) -> R) -> Result<Tensor> {
    zip_slices(x, y, &|values: &mut [R], left: &[T], right: &[T]| {
        let pairs = values.iter_mut().zip(left);
        match *right {
            [b] => pairs.for_each(|(to, &a)| *to = combine(a, b)),
            _ => pairs.zip(right).for_each(|((to, &a), &b)| *to = combine(a, b)),
        }
    })
}

/// Fills a slice of results from two slices of operands. The second may be one value, which is then broadcast.
type InnerLoop<'a, T, R> = &'a dyn Fn(&mut [R], &[T], &[T]);

fn zip_slices<T: Number, R: Number>(x: &Tensor, y: &Tensor, inner_loop: InnerLoop<T, R>) -> Result<Tensor> {
    let shape = common_shape(&[x.shape(), y.shape()]);
    let mut x = x.typed::<T>()?.broadcast(&shape)?;
    let mut y = y.typed::<T>()?.broadcast(&shape)?;
    let order =
        memory_order(&x).filter(|_| !x.view().strides.iter().zip(&shape).any(|(&stride, &len)| stride == 0 && len > 1));
    if let Some(order) = &order {
        x = x.transposed(order)?;
        y = y.transposed(order)?;
    }
    let mut values = zeros(&shape)?;
    let mut done = 0;
    let left = x.storage::<T>().unwrap_or_default();
    let right = y.storage::<T>().unwrap_or_default();
    let mut left_copy = Vec::new();
    let mut right_copy = Vec::new();
    walk([x.view(), y.view()], |[a, b], len, [left_step, right_step]| {
        let right_len = if right_step == 0 { len.min(1) } else { len };
        let left = contiguous(left, a, left_step, len, &mut left_copy);
        let right = contiguous(right, b, right_step, right_len, &mut right_copy);
        inner_loop(&mut values[done..][..len], left, right);
        done += len;
    });
    let result = Tensor::new(x.shape(), values);
    order.map_or(Ok(result.clone()), |order| result.transposed(&inverse(&order)))
}

/// `len` values that are `stride` apart, as a slice. They are gathered into `copy` unless they are adjacent.
fn contiguous<'a, T: Number>(
    values: &'a [T],
    start: usize,
    stride: isize,
    len: usize,
    copy: &'a mut Vec<T>,
) -> &'a [T] {
    if stride == 1 || len == 1 {
        return &values[start..][..len];
    }
    copy.clear();
    copy.extend((0..len).map(|index| values[step(start, index, stride)]));
    copy
}

fn map<T: Number>(x: &Tensor, change: &dyn Fn(&mut [T])) -> Result<Tensor> {
    let order = memory_order(x);
    let x = order.as_ref().map_or(Ok(x.clone()), |order| x.transposed(order))?;
    let mut values = x.to_vec()?;
    change(&mut values);
    let result = Tensor::new(x.shape(), values);
    order.map_or(Ok(result.clone()), |order| result.transposed(&inverse(&order)))
}

fn each<T: Number>(call: &Call, change: impl Fn(T) -> T) -> Result<Tensor> {
    map(call.tensor("x")?, &|values| values.iter_mut().for_each(|value| *value = change(*value)))
}

/// For ops that take integers too. An f64 holds either type exactly.
fn exact(call: &Call, change: impl Fn(f64) -> f64) -> Result<Tensor> {
    if call.tensor("x")?.is_int() {
        each(call, |x: i32| change(x.into()) as i32)
    } else {
        each(call, |x: f32| change(x.into()) as f32)
    }
}

fn with(call: &Call, name: &str, default: f32, change: impl Fn(f32, f32) -> f32) -> Result<Tensor> {
    let setting = call.number(name, default)?;
    each(call, |x| change(x, setting))
}

fn activate(call: &Call, activation: Activation) -> Result<Tensor> {
    map(call.tensor("x")?, &|values| call.tensor_ops.borrow().activate(activation, values))
}

fn cast(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    match Scalar::named(call.text("dtype", "")) {
        Scalar::F16 if x.storage::<f16>().is_none() => x.typed::<f16>(),
        scalar if scalar.is_float() => {
            if x.is_int() {
                x.typed::<f32>()
            } else {
                Ok(x.clone())
            }
        }
        Scalar::Bool => each(call, |x: f32| f32::from(x != 0.0))?.typed::<i32>(),
        Scalar::I8 => each(call, |x: i32| (x as i8).into()),
        Scalar::U8 => each(call, |x: i32| (x as u8).into()),
        Scalar::I16 => each(call, |x: i32| (x as i16).into()),
        Scalar::U16 => each(call, |x: i32| (x as u16).into()),
        Scalar::I32 | Scalar::U32 | Scalar::I64 => x.typed::<i32>(),
        _ => Err(error!(Model, "there is no cast to {:?}", call.text("dtype", ""))),
    }
}

pub(super) fn select<T: Number>(condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let shape = common_shape(&[condition.shape(), a.shape(), b.shape()]);
    let mut values = a.broadcast(&shape)?.to_vec::<T>()?;
    let others = b.broadcast(&shape)?.to_vec::<T>()?;
    for ((value, other), holds) in values.iter_mut().zip(others).zip(condition.broadcast(&shape)?.to_vec::<i32>()?) {
        *value = if holds != 0 { *value } else { other };
    }
    Ok(Tensor::new(&shape, values))
}
