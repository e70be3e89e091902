//! Tests the matmuls that Core ML programs use against plain sums.

use half::f16;
use tokenmill_cpu::{CpuDevice, Floats, Palettized, Strided, TensorOps};

fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * 7919 + seed * 104_729) % 257) as f32 / 128.0 - 1.0).collect()
}

/// Checks a product on every kernel path against plain sums, and bit for bit against the other paths and
/// against each row alone.
fn check(dense: &[f32], columns: usize, product: impl Fn(&mut TensorOps, &[f32], &mut [f32])) {
    let input = noise(23 * columns, 1);
    let width = dense.len() / columns;
    let mut first = None;
    for name in CpuDevice::kernel_names() {
        let [mut one, mut three] =
            [1, 3].map(|n| TensorOps::new(&CpuDevice::new(Some(name), Some(n)).unwrap()).unwrap());
        let mut all = vec![f32::NAN; 23 * width];
        let mut alone = vec![f32::NAN; width];
        product(&mut three, &input, &mut all);
        if name != "portable-unfused" {
            assert_eq!(*first.get_or_insert_with(|| all.clone()), all, "{name}");
        }
        for (row, results) in input.chunks(columns).zip(all.chunks(width)) {
            product(&mut one, row, &mut alone);
            assert_eq!(alone, results, "{name}");
            for (weights, result) in dense.chunks(columns).zip(results) {
                let expected: f32 = weights.iter().zip(row).map(|(a, b)| a * b).sum();
                assert!((expected - result).abs() < 1e-4, "{name}: {result}, not {expected}");
            }
        }
    }
}

#[test]
fn palettized_products_match_plain_sums() {
    for (bits, columns) in [(1, 37), (2, 16), (3, 51), (4, 5), (4, 64), (6, 49), (8, 33)] {
        let (rows, group) = (70, 5);
        let palettes = Vec::from_iter(noise((rows / group) << bits, 2).into_iter().map(f16::from_f32));
        let indices = Vec::from_iter((0..(rows * columns * bits).div_ceil(8)).map(|i| (i * i * 31 + i / 3) as u8));
        let bit = |at: usize| usize::from(indices[at / 8] >> (at % 8) & 1);
        let index = |i: usize| (0..bits).map(|place| bit(i * bits + place) << place).sum::<usize>();
        let value = |i: usize| palettes[((i / columns / group) << bits) + index(i)].to_f32();
        let matrix = Palettized { indices: &indices, bits, rows, columns, palettes: Floats::F16(&palettes), group };
        let dense = Vec::from_iter((0..rows * columns).map(value));
        check(&dense, columns, |ops, input, output| ops.palettized_linear(&matrix, input, output));
    }
}

#[test]
fn strided_products_match_plain_sums() {
    let (rows, len, stride) = (13, 85, 90);
    let singles = noise(rows * stride, 3);
    let halves = Vec::from_iter(singles.iter().map(|&x| f16::from_f32(x)));
    for values in [Floats::F32(&singles), Floats::F16(&halves)] {
        let right = Strided { values, rows, len, stride };
        let dense = Vec::from_iter((0..rows * len).map(|i| singles[i / len * stride + i % len]));
        check(&dense, len, |ops, input, output| ops.matmul(input, &[right], true, output));
        let transposed = Vec::from_iter((0..rows * len).map(|i| singles[i % rows * stride + i / rows]));
        check(&transposed, rows, |ops, input, output| ops.matmul(input, &[right], false, output));
    }
}
