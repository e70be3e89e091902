//! Tensors that share their storage. Slicing, transposing, tiling and reshaping copy nothing.

use std::{borrow::Cow, sync::Arc};

use bytemuck::Pod;
use half::{f16, slice::HalfFloatSliceExt};
use tokenmill_core::{Bytes, Result, ensure, error};
use tokenmill_cpu::Floats;

use crate::view::{Dims, View, checked_count, step, walk};

/// The most elements that are ever allocated for one tensor.
const MAX_STORED: usize = 1 << 31;

/// Booleans and integers of every width are `I32`.
#[derive(Debug)]
pub(crate) enum Data {
    F32(Vec<f32>),
    F16(Vec<f16>),
    I32(Vec<i32>),
    /// F16 in a file, aligned.
    Mapped(Bytes),
}

/// A type that storage can have. Every type converts to every other.
pub(crate) trait Number: Pod + PartialOrd {
    fn wrap(values: Vec<Self>) -> Data;
    fn of(data: &Data) -> Option<&[Self]>;
    fn from_float(value: f32) -> Self;

    fn from_int(value: i32) -> Self {
        Self::from_float(value as f32)
    }

    fn from_floats(floats: &[f32], values: &mut [Self]) {
        values.iter_mut().zip(floats).for_each(|(value, &float)| *value = Self::from_float(float));
    }

    fn from_halves(halves: &[f16], values: &mut [Self]) {
        values.iter_mut().zip(halves).for_each(|(value, half)| *value = Self::from_float(half.to_f32()));
    }
}

impl Number for f32 {
    fn wrap(values: Vec<Self>) -> Data {
        Data::F32(values)
    }

    fn of(data: &Data) -> Option<&[Self]> {
        if let Data::F32(values) = data { Some(values) } else { None }
    }

    fn from_float(value: f32) -> Self {
        value
    }

    fn from_halves(halves: &[f16], values: &mut [Self]) {
        halves.convert_to_f32_slice(values);
    }
}

impl Number for f16 {
    fn wrap(values: Vec<Self>) -> Data {
        Data::F16(values)
    }

    fn of(data: &Data) -> Option<&[Self]> {
        match data {
            Data::F16(values) => Some(values),
            Data::Mapped(bytes) => Some(bytemuck::cast_slice(bytes)),
            _ => None,
        }
    }

    fn from_float(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn from_floats(floats: &[f32], values: &mut [Self]) {
        values.convert_from_f32_slice(floats);
    }
}

impl Number for i32 {
    fn wrap(values: Vec<Self>) -> Data {
        Data::I32(values)
    }

    fn of(data: &Data) -> Option<&[Self]> {
        if let Data::I32(values) = data { Some(values) } else { None }
    }

    fn from_float(value: f32) -> Self {
        value as Self
    }

    fn from_int(value: i32) -> Self {
        value
    }
}

/// Zeros for a shape. Failing to get the memory is an error, not an abort.
pub(crate) fn zeros<T: Pod>(shape: &[usize]) -> Result<Vec<T>> {
    let count = checked_count(shape)?;
    ensure!(count <= MAX_STORED, Model, "the shape {shape:?} is over the limit of {MAX_STORED} elements");
    bytemuck::try_zeroed_vec(count)
        .map_err(|()| error!(Runtime, "cannot get the memory for a tensor of {shape:?}").public())
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    data: Arc<Data>,
    shape: Dims,
    /// Yields the elements in row-major order. Its dims differ from `shape` after a reshape that strides cannot
    /// express, as when tiled heads are merged. The copy is then put off until an op needs strides.
    view: View,
}

impl Tensor {
    /// There must be one value per element of `shape`.
    pub fn new<T: Number>(shape: &[usize], values: Vec<T>) -> Self {
        debug_assert_eq!(shape.iter().product::<usize>(), values.len());
        Self::stored(shape, T::wrap(values))
    }

    pub fn stored(shape: &[usize], data: Data) -> Self {
        Self { data: Arc::new(data), shape: shape.into(), view: View::dense(shape) }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn is_int(&self) -> bool {
        matches!(*self.data, Data::I32(_))
    }

    /// The whole storage, if it has this type.
    pub fn storage<T: Number>(&self) -> Option<&[T]> {
        T::of(&self.data)
    }

    /// The whole storage, unless it has integers.
    pub fn float_storage(&self) -> Option<Floats<'_>> {
        self.storage().map(Floats::F32).or_else(|| self.storage().map(Floats::F16))
    }

    /// The address of the storage, which identifies it.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.data).addr()
    }

    pub fn shares_storage(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.data, &other.data)
    }

    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.data) > 1
    }

    /// The elements in order.
    pub fn values<T: Number>(&self) -> Result<Cow<'_, [T]>> {
        match self.storage() {
            _ if self.count() == 0 => Ok(Cow::Owned(Vec::new())),
            Some(storage) if self.view.is_dense() => Ok(storage[self.view.offset..][..self.count()].into()),
            _ => self.to_vec().map(Cow::Owned),
        }
    }

    pub fn to_vec<T: Number>(&self) -> Result<Vec<T>> {
        let mut values = zeros(&self.shape)?;
        self.copy_to(&mut values, &View::dense(&self.view.dims));
        Ok(values)
    }

    /// Copies the elements into `values` at `target`, which must have the dims of [`Self::view`].
    pub fn copy_to<T: Number>(&self, values: &mut [T], target: &View) {
        self.copy_between(&self.view, values, target);
    }

    /// Like [`Self::copy_to`], for another view of this tensor's storage.
    pub fn copy_between<T: Number>(&self, source: &View, values: &mut [T], target: &View) {
        let own = self.storage::<T>();
        let floats = self.storage::<f32>();
        let halves = self.storage::<f16>();
        walk([source, target], |[from, to], len, steps| match (own, floats, halves) {
            (Some(own), ..) if steps == [1, 1] => values[to..][..len].copy_from_slice(&own[from..][..len]),
            (_, Some(floats), _) if steps == [1, 1] => T::from_floats(&floats[from..][..len], &mut values[to..][..len]),
            (.., Some(halves)) if steps == [1, 1] => T::from_halves(&halves[from..][..len], &mut values[to..][..len]),
            (Some(own), ..) => (0..len).for_each(|i| values[step(to, i, steps[1])] = own[step(from, i, steps[0])]),
            _ => (0..len).for_each(|i| values[step(to, i, steps[1])] = self.at(step(from, i, steps[0]))),
        });
    }

    /// The element at an offset in the storage.
    pub fn at<T: Number>(&self, offset: usize) -> T {
        match &*self.data {
            Data::I32(values) => T::from_int(values[offset]),
            _ => T::from_float(self.float_storage().map_or(0.0, |floats| floats.get(offset))),
        }
    }

    /// A dense copy with storage of its own, of the same type.
    pub fn copied(&self) -> Result<Self> {
        Ok(match *self.data {
            Data::F32(_) => Self::new(&self.shape, self.to_vec::<f32>()?),
            Data::I32(_) => Self::new(&self.shape, self.to_vec::<i32>()?),
            Data::F16(_) | Data::Mapped(_) => Self::new(&self.shape, self.to_vec::<f16>()?),
        })
    }

    /// This tensor with a view whose dims equal its shape. That takes a copy after some reshapes.
    pub fn strided(&self) -> Result<Self> {
        if self.shape == self.view.dims { Ok(self.clone()) } else { self.copied() }
    }

    /// Like [`Self::strided`], with storage of type `T`.
    pub fn typed<T: Number>(&self) -> Result<Self> {
        if self.storage::<T>().is_some() { self.strided() } else { Ok(Self::new(&self.shape, self.to_vec::<T>()?)) }
    }

    /// A new view of the same storage. `change` gets a view with the tensor's shape, and must stay within its elements.
    pub fn viewed(&self, change: impl FnOnce(&mut View) -> Result<()>) -> Result<Self> {
        let Self { data, mut view, .. } = self.strided()?;
        change(&mut view)?;
        checked_count(&view.dims)?;
        Ok(Self { data, shape: view.dims.clone(), view })
    }

    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        ensure!(checked_count(shape)? == self.count(), Model, "{:?} cannot be reshaped to {shape:?}", self.shape);
        let view = if self.count() == 0 { Some(View::dense(shape)) } else { self.view.reshaped(shape) };
        Ok(Self { data: self.data.clone(), shape: shape.into(), view: view.unwrap_or_else(|| self.view.clone()) })
    }

    /// `order` must have each axis once.
    pub fn transposed(&self, order: &[usize]) -> Result<Self> {
        self.viewed(|view| {
            view.dims = order.iter().map(|&axis| view.dims[axis]).collect();
            view.strides = order.iter().map(|&axis| view.strides[axis]).collect();
            Ok(())
        })
    }

    /// Moves one axis, and keeps the order of the others.
    pub fn moved(&self, from: usize, to: usize) -> Result<Self> {
        let mut order = Dims::from_iter((0..self.rank()).filter(|&axis| axis != from));
        order.insert(to, from);
        if from == to { Ok(self.clone()) } else { self.transposed(&order) }
    }

    /// Consecutive indices of an axis, which must exist.
    pub fn to_f16_if_lossless(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        self.viewed(|view| {
            view.narrow(axis, start, len, 1);
            Ok(())
        })
    }

    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        self.viewed(|view| {
            let mut own = view.dims.iter().zip(&view.strides).rev();
            let strides = shape.iter().rev().map(|len| match own.next() {
                None | Some((1, _)) => Some(0),
                Some((own, &stride)) => (own == len).then_some(stride),
            });
            let strides = strides.collect::<Option<_>>().filter(|_| self.rank() <= shape.len());
            view.strides = strides.ok_or_else(|| error!(Model, "{:?} does not broadcast to {shape:?}", self.shape))?;
            view.strides.reverse();
            view.dims = shape.into();
            Ok(())
        })
    }

    /// Overwrites the elements that `select` narrows the view to. The storage is copied first if it is shared, mapped
    /// or not dense.
    pub fn update(&mut self, select: impl FnOnce(&mut View) -> Result<()>, values: &Self) -> Result<()> {
        if self.is_shared()
            || self.shape != self.view.dims
            || !self.view.is_dense()
            || matches!(*self.data, Data::Mapped(_))
        {
            *self = self.copied()?;
        }
        let mut target = self.view.clone();
        select(&mut target)?;
        let values = values.broadcast(&target.dims)?;
        match Arc::get_mut(&mut self.data) {
            Some(Data::F32(storage)) => values.copy_to(storage, &target),
            Some(Data::F16(storage)) => values.copy_to(storage, &target),
            Some(Data::I32(storage)) => values.copy_to(storage, &target),
            Some(Data::Mapped(_)) | None => unreachable!("a copy has storage of its own"),
        }
        Ok(())
    }
}

/// The shape that these shapes broadcast to, if they are compatible. [`Tensor::broadcast`] checks that they are.
pub(crate) fn common_shape(shapes: &[&[usize]]) -> Dims {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let len =
        |back: usize| shapes.iter().filter_map(|shape| shape.iter().rev().nth(back)).copied().find(|&len| len != 1);
    (0..rank).rev().map(|back| len(back).unwrap_or(1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_view_may_pass_the_limit_on_elements() {
        // These elements take no memory.
        assert_eq!(zeros::<()>(&[2, 1 << 30]).unwrap().len(), 1 << 31);
        let view = Tensor::new(&[], vec![1.0f32]).broadcast(&[(1 << 31) + 1]).unwrap();
        let message = view.copied().unwrap_err().to_string();
        assert!(message.contains("over the limit of 2147483648 elements"), "{message}");
    }
}
