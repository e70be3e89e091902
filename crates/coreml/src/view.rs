//! Strided views: where the elements of a tensor are in its storage.

use smallvec::{SmallVec, smallvec};
use tokenmill_core::{Result, error};

pub(crate) type Dims = SmallVec<[usize; 6]>;

/// The most elements in a shape, even that of a view. It keeps all arithmetic on sizes from overflowing.
const MAX_ELEMENTS: usize = 1 << 36;

/// The number of elements in an untrusted shape.
pub(crate) fn checked_count(shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)));
    let fits = bound.filter(|&bound| bound <= MAX_ELEMENTS);
    fits.map(|_| shape.iter().product()).ok_or_else(|| error!(Model, "the shape {shape:?} is too large"))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub offset: usize,
    pub dims: Dims,
    pub strides: SmallVec<[isize; 6]>,
}

impl View {
    /// Row-major order.
    pub fn dense(dims: &[usize]) -> Self {
        let mut strides = smallvec![0; dims.len()];
        let mut step = 1;
        for axis in (0..dims.len()).rev() {
            strides[axis] = step;
            step *= dims[axis] as isize;
        }
        Self { offset: 0, dims: dims.into(), strides }
    }

    /// Whether the elements are contiguous and in row-major order.
    pub fn is_dense(&self) -> bool {
        let mut step = 1;
        self.axes().rev().all(|(len, stride)| std::mem::replace(&mut step, stride * len as isize) == stride)
    }

    /// The length and stride of each axis whose length is not 1.
    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.dims.iter().copied().zip(self.strides.iter().copied()).filter(|&(len, _)| len != 1)
    }

    /// The same elements in the same order under another shape, if strides can express that. No axis may be empty.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let mut old = self.axes().rev();
        let mut strides = smallvec![0; dims.len()];
        let mut left = 1;
        let mut stride = 0;
        for axis in (0..dims.len()).rev().filter(|&axis| dims[axis] != 1) {
            while left % dims[axis] != 0 {
                let (len, step) = old.next()?;
                if left == 1 {
                    stride = step;
                } else if step != stride * left as isize {
                    return None;
                }
                left *= len;
            }
            strides[axis] = stride;
            stride *= dims[axis] as isize;
            left /= dims[axis];
        }
        Some(Self { offset: self.offset, dims: dims.into(), strides })
    }

    /// Keeps `len` indices of an axis, from `start` on and `step` apart. They must exist.
    pub fn narrow(&mut self, axis: usize, start: usize, len: usize, step: isize) {
        if len > 0 {
            self.offset = self.offset.wrapping_add_signed(start as isize * self.strides[axis]);
        }
        self.dims[axis] = len;
        self.strides[axis] *= if len > 1 { step } else { 1 };
    }

    /// The storage offset of the element, or block of elements, with the row-major index `number` over the first `axes`
    /// axes.
    pub fn offset_of(&self, axes: usize, mut number: usize) -> usize {
        (0..axes).rev().fold(self.offset, |offset, axis| {
            let index = number % self.dims[axis];
            number /= self.dims[axis];
            offset.wrapping_add_signed(index as isize * self.strides[axis])
        })
    }
}

/// Iterates over views of one shape together, in row-major order. `run` is called for each run of evenly spaced
/// elements, which is as long as the strides allow, with its offset in each view, its length, and its step in each
/// view.
pub(crate) fn walk<const N: usize>(views: [&View; N], mut run: impl FnMut([usize; N], usize, [isize; N])) {
    let mut axes = SmallVec::<[(usize, [isize; N]); 8]>::new();
    for (axis, &len) in views[0].dims.iter().enumerate() {
        let steps = views.map(|view| view.strides[axis]);
        match axes.last_mut() {
            _ if len == 0 => return,
            _ if len == 1 => {}
            Some(outer) if outer.1 == steps.map(|step| step * len as isize) => *outer = (outer.0 * len, steps),
            _ => axes.push((len, steps)),
        }
    }
    let (len, steps) = axes.pop().unwrap_or((1, [1; N]));
    let mut offsets = views.map(|view| view.offset);
    let mut indices: Dims = smallvec![0; axes.len()];
    'runs: loop {
        run(offsets, len, steps);
        for (index, &(len, strides)) in indices.iter_mut().zip(&axes).rev() {
            *index = if *index + 1 < len { *index + 1 } else { 0 };
            let moves = if *index > 0 { 1 } else { 1 - len as isize };
            for (offset, stride) in offsets.iter_mut().zip(strides) {
                *offset = offset.wrapping_add_signed(moves * stride);
            }
            if *index > 0 {
                continue 'runs;
            }
        }
        return;
    }
}

/// The storage offset of the element at `index` in a run.
#[inline]
pub(crate) fn step(first: usize, index: usize, stride: isize) -> usize {
    first.wrapping_add_signed(index as isize * stride)
}
