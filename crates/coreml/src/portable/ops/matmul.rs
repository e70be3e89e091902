//! Matrix multiplications, attention and convolutions, on the CPU back end's threaded kernels.

use smallvec::SmallVec;
use tokenmill_core::{Result, ensure, error};
use tokenmill_cpu::Strided;

use super::{
    Call, Operand, Single,
    arithmetic::{select, zip},
    reductions::softmax,
};
use crate::{
    tensor::{Tensor, common_shape, zeros},
    view::{Dims, View},
};

pub(super) fn kernel(kind: &str) -> Option<Single> {
    Some(match kind {
        "linear" => |call| biased(call, by_rows(call, call.tensor("x")?, call.operand("weight")?)?),
        "matmul" => matmul,
        "conv" => convolve,
        "scaled_dot_product_attention" => attend,
        _ => return None,
    })
}

fn biased(call: &Call, x: Tensor) -> Result<Tensor> {
    call.optional("bias")?.map_or(Ok(x.clone()), |bias| zip(&x, bias, |x: f32, bias| x + bias))
}

fn shape_of<'a>(call: &Call<'a>, weight: &'a Operand) -> Result<&'a [usize]> {
    match weight {
        Operand::Packed(_, shape) => Ok(shape),
        Operand::Palette(palette) => Ok(&palette.shape),
        _ => Ok(weight.tensor(call.registers)?.shape()),
    }
}

/// Multiplies the last axis of `x` by each row of a weight. The weight's axes after the first are flattened into its
/// rows.
fn by_rows<'a>(call: &Call<'a>, x: &Tensor, weight: &'a Operand) -> Result<Tensor> {
    let sizes = shape_of(call, weight)?.split_first().map(|(&rows, rest)| (rows, rest.iter().product::<usize>()));
    let sizes = sizes.filter(|(_, columns)| x.shape().last() == Some(columns));
    let (rows, columns) = sizes.ok_or_else(|| error!(Model, "{:?} does not suit its weight", x.shape()))?;
    let palettized = if let Operand::Palette(palette) = weight { palette.matrix() } else { None };
    if palettized.is_none() && !matches!(weight, Operand::Packed(..)) {
        return multiply(call, x, &weight.tensor(call.registers)?.reshaped(&[rows, columns])?, true);
    }
    let shape = Dims::from_iter(x.shape()[..x.rank() - 1].iter().copied().chain([rows]));
    let input = x.values()?;
    let mut output = zeros(&shape)?;
    match (weight, palettized) {
        _ if input.is_empty() => {}
        (_, Some(matrix)) => call.tensor_ops.borrow_mut().palettized_linear(&matrix, &input, &mut output),
        (&Operand::Packed(index, _), _) => {
            call.tensor_ops.borrow_mut().linear(call.packed, index, &input, &mut output)?
        }
        _ => {}
    }
    Ok(Tensor::new(&shape, output))
}

fn matmul(call: &Call) -> Result<Tensor> {
    let mut x = call.tensor("x")?.clone();
    let is_int = x.is_int();
    if call.flag("transpose_x", false)? && x.rank() > 1 {
        x = x.moved(x.rank() - 1, x.rank() - 2)?;
    }
    let product = match call.operand("y")? {
        weight @ (Operand::Packed(..) | Operand::Palette(_)) => by_rows(call, &x, weight)?,
        _ => multiply(call, &x, call.tensor("y")?, call.flag("transpose_y", false)?)?,
    };
    if is_int { product.typed::<i32>() } else { Ok(product) }
}

/// NumPy's `matmul` of `x` and `y`, or of `x` and the transpose of `y`. It reads `y`, usually a KV cache, in place.
fn multiply(call: &Call, x: &Tensor, y: &Tensor, mut transposed: bool) -> Result<Tensor> {
    let unsuited = || error!(Model, "{:?} cannot be multiplied by {:?}", x.shape(), y.shape());
    let (x_batch, x_rows, depth) = match *x.shape() {
        [ref batch @ .., rows, depth] => (batch, Some(rows), depth),
        [depth] => (&[][..], None, depth),
        [] => return Err(unsuited()),
    };
    let (y_batch, y_depth, width) = match *y.shape() {
        [ref batch @ .., width, depth] if transposed => (batch, depth, Some(width)),
        [ref batch @ .., depth, width] => (batch, depth, Some(width)),
        [depth] => (&[][..], depth, None),
        [] => return Err(unsuited()),
    };
    if depth != y_depth {
        return Err(unsuited());
    }
    let batch = common_shape(&[x_batch, y_batch]);
    let shape = Dims::from_iter(batch.iter().copied().chain(x_rows).chain(width));
    let mut output = zeros(&shape)?;
    let rows = x_rows.unwrap_or(1);
    if output.is_empty() || depth == 0 {
        return Ok(Tensor::new(&shape, output));
    }
    let in_batch = |tensor: &Tensor, matrix: &[usize]| {
        let shape = Dims::from_iter(batch.iter().chain(matrix).copied());
        if tensor.shape() == &shape[..] { Ok(tensor.clone()) } else { tensor.broadcast(&shape) }
    };
    transposed |= width.is_none();
    let mut matrix = if transposed { [width.unwrap_or(1), depth] } else { [depth, width.unwrap_or(1)] };
    let x = in_batch(x, &[rows, depth])?;
    let mut y = in_batch(y, &matrix)?;
    // The kernels need each row to be contiguous, but accept any stride between rows.
    let has_rows = |y: &Tensor, matrix: [usize; 2]| {
        let View { dims, strides, .. } = y.view();
        !y.is_int()
            && dims.ends_with(&matrix)
            && matches!(strides[..], [.., row, last] if row >= 0 && (last == 1 || matrix[1] == 1))
    };
    if !has_rows(&y, matrix) {
        let flipped = y.moved(y.rank() - 1, y.rank() - 2)?;
        if has_rows(&flipped, [matrix[1], matrix[0]]) {
            y = flipped;
            matrix.reverse();
            transposed = !transposed;
        } else {
            y = Tensor::new(y.shape(), y.to_vec::<f32>()?);
        }
    }
    let view = y.view();
    let storage = y.float_storage().ok_or_else(unsuited)?;
    let axes = view.dims.len() - 2;
    let count = batch.iter().product::<usize>();
    // Under GQA, a `tile` op makes several heads share their keys. Those heads are multiplied together.
    let sharing: usize = (0..axes)
        .rev()
        .take_while(|&axis| view.strides[axis] == 0 || view.dims[axis] == 1)
        .map(|axis| view.dims[axis])
        .product();
    let right = |number| Strided {
        values: storage.from(view.offset_of(axes, number)),
        rows: matrix[0],
        len: matrix[1],
        stride: view.strides[axes] as usize,
    };
    let rights: SmallVec<[_; 16]> = (0..count).step_by(sharing).map(right).collect();
    call.tensor_ops.borrow_mut().matmul(&x.values()?, &rights, transposed, &mut output);
    Ok(Tensor::new(&shape, output))
}

fn attend(call: &Call) -> Result<Tensor> {
    let query = call.tensor("query")?;
    let scale = Tensor::new(&[], vec![(query.shape().last().copied().unwrap_or(1) as f32).sqrt().recip()]);
    let scores = zip(&multiply(call, query, call.tensor("key")?, true)?, &scale, |x: f32, scale| x * scale)?;
    let scores = match call.optional("attn_mask")? {
        Some(mask) if mask.is_int() => select::<f32>(mask, &scores, &Tensor::new(&[], vec![f32::NEG_INFINITY]))?,
        Some(mask) => zip(&scores, mask, |x: f32, mask| x + mask)?,
        None => scores,
    };
    multiply(call, &softmax(call, &scores, scores.rank().saturating_sub(1))?, call.tensor("value")?, false)
}

/// A convolution by im2col: one row per output position, multiplied by the filters. With a 1×1 kernel, which is how
/// language models express their projections, the rows are only a view.
fn convolve(call: &Call) -> Result<Tensor> {
    let x = call.tensor("x")?;
    let weight = call.operand("weight")?;
    let groups = call.number::<i32>("groups", 1)? as usize;
    let filters = shape_of(call, weight)?;
    let fits = x.rank() > 2
        && filters.len() == x.rank()
        && !filters.contains(&0)
        && groups.checked_mul(filters[1]) == Some(x.shape()[1]);
    ensure!(
        fits && groups > 0 && filters[0] % groups == 0,
        Model,
        "{:?} does not suit filters of {filters:?}",
        x.shape()
    );
    let axes = x.rank() - 2;
    let per_axis = |setting: Dims| Dims::from_iter((0..axes).map(|axis| setting.get(axis).map_or(1, |&n| n.max(1))));
    let strides = per_axis(call.dims("strides")?);
    let dilations = per_axis(call.dims("dilations")?);
    let custom = call.dims("pad")?;
    let mut padded_shape = Dims::from(x.shape());
    let mut output_size = Dims::new();
    let mut starts = Dims::new();
    for axis in 0..axes {
        let len = x.shape()[2 + axis];
        let stride = strides[axis];
        let kernel_span = (filters[2 + axis] - 1).saturating_mul(dilations[axis]);
        let total =
            (len.next_multiple_of(stride).saturating_add(kernel_span).saturating_add(1)).saturating_sub(stride + len);
        let [before, after] = match (call.text("pad_type", "valid"), custom.as_chunks().0.get(axis)) {
            ("valid", _) | ("custom", None) => [0, 0],
            ("custom", Some(&margins)) => margins,
            ("same", _) => [total / 2, total - total / 2],
            ("same_lower", _) => [total - total / 2, total / 2],
            (other, _) => return Err(error!(Model, "there is no padding {other:?}")),
        };
        padded_shape[2 + axis] = len.saturating_add(before).saturating_add(after);
        ensure!(padded_shape[2 + axis] > kernel_span, Model, "{:?} is smaller than filters of {filters:?}", x.shape());
        output_size.push((padded_shape[2 + axis] - kernel_span - 1) / stride + 1);
        starts.push(before);
    }
    let mut padded = x.clone();
    if *padded_shape != *x.shape() {
        padded = Tensor::new::<f32>(&padded_shape, zeros(&padded_shape)?);
        let middle = |view: &mut View| {
            for (axis, &start) in starts.iter().enumerate() {
                view.narrow(2 + axis, start, x.shape()[2 + axis], 1);
            }
            Ok(())
        };
        padded.update(middle, x)?;
    }
    // The axes of the patches are the batch, the output positions, the channels and the kernel positions.
    let patches = padded.viewed(|view| {
        let View { dims, strides: old, .. } = view.clone();
        let scaled = |factors: &Dims, lens: &[usize]| {
            Vec::from_iter(
                (0..axes).map(|axis| if lens[axis] > 1 { old[2 + axis] * factors[axis] as isize } else { 0 }),
            )
        };
        view.dims = [&dims[..1], &output_size, &dims[1..2], &filters[2..]].concat().into();
        view.strides = [&old[..1], &scaled(&strides, &output_size), &old[1..2], &scaled(&dilations, &filters[2..])]
            .concat()
            .into();
        Ok(())
    })?;
    let count = x.shape()[0] * output_size.iter().product::<usize>();
    let len = filters[1..].iter().product();
    let rows = match groups {
        1 => by_rows(call, &patches.reshaped(&[count, len])?, weight)?,
        _ => {
            let filters = weight.tensor(call.registers)?.reshaped(&[groups, filters[0] / groups, len])?;
            multiply(call, &patches.reshaped(&[count, groups, len])?.moved(1, 0)?, &filters, true)?.moved(0, 1)?
        }
    };
    biased(call, rows.reshaped(&[&x.shape()[..1], &output_size, &filters[..1]].concat())?)?.moved(axes + 1, 1)
}
