//! Copies tensors to and from memory whose strides another library chose. This does not need macOS, so that it is
//! tested everywhere.
#![cfg(any(test, target_os = "macos"))]

use tokenmill_core::{Result, error};

use crate::{
    tensor::{Number, Tensor, zeros},
    view::{View, step, walk},
};

impl View {
    pub fn strided(dims: &[usize], strides: &[usize]) -> Self {
        Self { offset: 0, dims: dims.into(), strides: strides.iter().map(|&stride| stride as isize).collect() }
    }

    /// Checks that the view fits in a buffer of `bytes` bytes, with elements of type `T`.
    fn check<T>(&self, bytes: usize) -> Result<()> {
        let mut axes = self.dims.iter().zip(&self.strides);
        let last = axes.try_fold(0usize, |last, (len, &stride)| {
            last.checked_add(len.saturating_sub(1).checked_mul(stride as usize)?)
        });
        let fits = self.dims.len() == self.strides.len() && last.is_some_and(|last| last < bytes / size_of::<T>());
        fits.then_some(()).ok_or_else(|| error!(Runtime, "{bytes} bytes do not hold an array of {:?}", self.dims))
    }
}

impl Tensor {
    pub fn read_strided<T: Number>(bytes: &[u8], view: &View) -> Result<Self> {
        view.check::<T>(bytes.len())?;
        let mut values = zeros::<T>(&view.dims)?;
        let element = |place: usize| bytemuck::pod_read_unaligned(&bytes[place * size_of::<T>()..][..size_of::<T>()]);
        walk([view, &View::dense(&view.dims)], |[from, to], len, [stride, _]| {
            (0..len).for_each(|index| values[to + index] = element(step(from, index, stride)));
        });
        Ok(Self::new(&view.dims, values))
    }

    /// The view has the tensor's shape.
    pub fn write_strided<T: Number>(&self, bytes: &mut [u8], view: &View) -> Result<()> {
        view.check::<T>(bytes.len())?;
        let whole = bytes.len() / size_of::<T>() * size_of::<T>();
        let values = bytemuck::try_cast_slice_mut::<_, T>(&mut bytes[..whole]);
        self.strided()?.copy_to(values.map_err(|_| error!(Runtime, "an array is not aligned"))?, view);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn padded_rows_are_converted_both_ways() {
        let tensor = Tensor::new(&[1, 2, 3], vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let view = View::strided(&[1, 2, 3], &[8, 4, 1]);
        let mut halves = [f16::ZERO; 8];
        tensor.write_strided::<f16>(bytemuck::cast_slice_mut(&mut halves), &view).unwrap();
        assert_eq!(halves.map(f32::from), [1.0, 2.0, 3.0, 0.0, 4.0, 5.0, 6.0, 0.0]);
        let transposed =
            Tensor::read_strided::<f16>(bytemuck::cast_slice(&halves), &View::strided(&[3, 2], &[1, 4])).unwrap();
        assert_eq!(*transposed.values::<f32>().unwrap(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
        assert!(Tensor::read_strided::<f16>(bytemuck::cast_slice(&halves[..6]), &view).is_err());
    }
}
