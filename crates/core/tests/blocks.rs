//! Checks each block format against the `gguf` Python package.

use std::sync::Arc;

use serde_json::{Value, from_value};
use tokenmill_core::{DType, Weight, transcode::GgufNvfp4};

fn fixture() -> Value {
    serde_json::from_str(include_str!("../../../tests/fixtures/blocks.json")).unwrap()
}

#[test]
fn every_quantized_type_decodes_exactly() {
    for &dtype in DType::FIXED.iter().filter(|dtype| !dtype.is_float()) {
        let case = &fixture()["decoded"][dtype.to_string()];
        let bytes = from_value::<Vec<u8>>(case["bytes"].clone()).unwrap().into();
        let weight = match dtype {
            DType::NVFP4 => Weight::transcoded(dtype, 1, GgufNvfp4::BLOCK_LEN, bytes, Arc::new(GgufNvfp4)),
            _ => Weight::new(dtype, 1, dtype.block_len(), bytes),
        };
        let values = weight.unwrap().to_f32();
        assert_eq!(values, from_value::<Vec<f32>>(case["values"].clone()).unwrap(), "{dtype}");
    }
}

#[test]
fn quantizing_gives_the_same_blocks() {
    let values: Vec<f32> = from_value(fixture()["values"].clone()).unwrap();
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    for dtype in [DType::Q8_0, DType::Q4_0, DType::Q5_0, DType::Q5_1] {
        let weight = Weight::new(DType::F32, 1, values.len(), bytes.clone().into()).unwrap().quantized(dtype);
        let expected: Vec<u8> = from_value(fixture()["encoded"][dtype.to_string()].clone()).unwrap();
        assert_eq!(weight.row(0, &mut [0; 256]), expected, "{dtype}");
    }
}

#[test]
fn k_quants_round_as_finely_as_their_bits_allow() {
    // Sums of three sines, in blocks of 32 with magnitudes of their own. One block is all zeros, and one is constant.
    let value = |i: usize| match i / 32 {
        5 => 0.0,
        6 => 0.25,
        block => [1.3, 7.7, 29.1].map(|rate| (i as f32 * rate).sin()).iter().sum::<f32>() * (1 + block % 3) as f32,
    };
    let values = Vec::from_iter((0..4096).map(value));
    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    let error = |dtype| {
        let weight = Weight::new(DType::F32, 2, 2048, bytes.clone().into()).unwrap().quantized(dtype);
        assert_eq!(weight.dtype(), dtype);
        weight.to_f32().iter().zip(&values).map(|(found, value)| (found - value).powi(2)).sum::<f32>()
    };
    // Each is compared with a type that is exactly llama.cpp's. One more bit would quarter the squared error.
    assert!(error(DType::Q4_K) < 0.9 * error(DType::Q4_0));
    assert!(error(DType::Q5_K) < 0.9 * error(DType::Q5_0));
    assert!(error(DType::Q6_K) < 0.25 * error(DType::Q5_0));
}
