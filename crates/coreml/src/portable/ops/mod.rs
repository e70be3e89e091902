//! Looks up MIL ops by name, and gives their kernels access to their arguments.

mod arithmetic;
mod indexing;
mod matmul;
mod reductions;
mod shapes;

use std::{borrow::Cow, cell::RefCell, sync::Arc};

use smallvec::SmallVec;
use tokenmill_core::{Result, error};
use tokenmill_cpu::{Packed, TensorOps};

use super::palette::Palette;
use crate::{
    tensor::{Number, Tensor},
    view::Dims,
};
pub(super) use shapes::Slice;

pub(super) type Outputs = SmallVec<[Tensor; 1]>;

type Single = fn(&Call) -> Result<Tensor>;

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    One(Single),
    Many(fn(&Call) -> Result<Outputs>),
}

pub(super) fn kernel(kind: &str) -> Option<Kernel> {
    let tables =
        [arithmetic::binary, arithmetic::unary, shapes::kernel, indexing::kernel, reductions::kernel, matmul::kernel];
    match kind {
        "split" => Some(Kernel::Many(shapes::split)),
        "topk" => Some(Kernel::Many(reductions::top_k)),
        _ => tables.iter().find_map(|table| table(kind)).map(Kernel::One),
    }
}

/// The name of a parameter, hashed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(u64);

impl Key {
    #[inline]
    pub fn of(name: &str) -> Self {
        Self(name.bytes().fold(0, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into())))
    }
}

#[derive(Clone)]
pub(super) enum Operand {
    Register(usize),
    Tensor(Arc<Tensor>),
    Text(Arc<String>),
    /// A packed weight's index, and its shape.
    Packed(usize, Arc<Dims>),
    /// A palettized weight that has a [matrix form](Palette::matrix).
    Palette(Arc<Palette>),
}

impl Operand {
    pub fn register(&self) -> Option<usize> {
        if let Self::Register(register) = self { Some(*register) } else { None }
    }

    pub fn tensor<'a>(&'a self, registers: &'a [Option<Tensor>]) -> Result<&'a Tensor> {
        match self {
            Self::Register(register) => registers[*register].as_ref(),
            Self::Tensor(tensor) => Some(&**tensor),
            _ => None,
        }
        .ok_or_else(|| error!(Model, "an argument is no tensor"))
    }
}

pub(super) struct Call<'a> {
    pub tensor_ops: &'a RefCell<TensorOps>,
    pub packed: &'a Packed,
    pub registers: &'a [Option<Tensor>],
    pub arguments: &'a [(Key, Operand)],
}

impl<'a> Call<'a> {
    fn operands(&self, name: &str) -> impl Iterator<Item = &'a Operand> + use<'a> {
        let key = Key::of(name);
        self.arguments.iter().filter(move |(own, _)| *own == key).map(|(_, operand)| operand)
    }

    fn operand(&self, name: &str) -> Result<&'a Operand> {
        self.operands(name).next().ok_or_else(|| error!(Model, "`{name}` is missing"))
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        self.operand(name)?.tensor(self.registers)
    }

    fn tensors(&self, name: &str) -> Result<SmallVec<[&'a Tensor; 4]>> {
        self.operand(name)?;
        self.operands(name).map(|operand| operand.tensor(self.registers)).collect()
    }

    fn optional(&self, name: &str) -> Result<Option<&'a Tensor>> {
        self.operands(name).next().map(|operand| operand.tensor(self.registers)).transpose()
    }

    /// An argument as integers. The result is empty if the argument is absent.
    fn ints(&self, name: &str) -> Result<Cow<'a, [i32]>> {
        self.optional(name)?.map_or(Ok(Cow::Borrowed(&[])), Tensor::values)
    }

    /// Lengths, none of which may be negative.
    fn dims(&self, name: &str) -> Result<Dims> {
        let ints = self.ints(name)?;
        let dims: Option<Dims> = ints.iter().map(|&len| len.try_into().ok()).collect();
        dims.filter(|dims| dims.len() <= 64)
            .ok_or_else(|| error!(Model, "`{name}` cannot be {:?}", &ints[..ints.len().min(8)]))
    }

    fn number<T: Number>(&self, name: &str, default: T) -> Result<T> {
        self.optional(name)?.map_or(Ok(default), |tensor| Ok(tensor.values()?.first().copied().unwrap_or(default)))
    }

    fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.number(name, i32::from(default))? != 0)
    }

    fn axis(&self, default: i32, rank: usize) -> Result<usize> {
        axis_of(self.number("axis", default)?, rank)
    }

    /// The axes that an argument lists, ascending and each once, or all if it is absent.
    fn axes(&self, rank: usize) -> Result<Dims> {
        let Some(axes) = self.optional("axes")? else { return Ok((0..rank).collect()) };
        let mut axes = axes.values()?.iter().map(|&axis| axis_of(axis, rank)).collect::<Result<Dims>>()?;
        axes.sort_unstable();
        axes.dedup();
        Ok(axes)
    }

    fn text(&self, name: &str, default: &'a str) -> &'a str {
        if let Some(Operand::Text(text)) = self.operands(name).next() { text } else { default }
    }
}

/// A negative index counts from the end.
fn wrapped(index: i32, len: usize) -> Option<usize> {
    let index = i64::from(index) + if index < 0 { len as i64 } else { 0 };
    usize::try_from(index).ok().filter(|&index| index < len)
}

pub(super) fn axis_of(axis: i32, rank: usize) -> Result<usize> {
    wrapped(axis, rank).ok_or_else(|| error!(Model, "a tensor of rank {rank} has no axis {axis}"))
}

/// The inverse of a permutation of axes.
fn inverse(order: &[usize]) -> Dims {
    let mut inverse = Dims::from(order);
    for (position, &axis) in order.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}

/// Calls a generic function for integers if the tensor has them, and otherwise for floats.
macro_rules! by_type {
    ($tensor:expr, $function:ident($($argument:expr),*)) => {
        if $tensor.is_int() { $function::<i32>($($argument),*) } else { $function::<f32>($($argument),*) }
    };
}
use by_type;
