//! Checks each block format against the `gguf` Python package.

use serde_json::{Value, from_value};
use tokenmill_core::{DType, Weight};

fn fixture() -> Value {
    serde_json::from_str(include_str!("../../../tests/fixtures/blocks.json")).unwrap()
}

#[test]
fn every_quantized_type_decodes_exactly() {
    for dtype in DType::ALL.iter().filter(|dtype| !dtype.is_float()) {
        let case = &fixture()["decoded"][dtype.to_string()];
        let mut values = vec![0.0; dtype.block_len()];
        dtype.dequantize(&from_value::<Vec<u8>>(case["bytes"].clone()).unwrap(), &mut values);
        assert_eq!(values, from_value::<Vec<f32>>(case["values"].clone()).unwrap(), "{dtype}");
    }
}

#[test]
fn quantizing_gives_the_same_blocks() {
    let values: Vec<f32> = from_value(fixture()["values"].clone()).unwrap();
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    for dtype in [DType::Q8_0, DType::Q4_0] {
        let weight = Weight::new(DType::F32, 1, values.len(), bytes.clone().into()).unwrap().quantized(dtype);
        let expected: Vec<u8> = from_value(fixture()["encoded"][dtype.to_string()].clone()).unwrap();
        assert_eq!(weight.row(0, &mut [0; 256]), expected, "{dtype}");
    }
}
