//! LoRA adapters on matmuls, with other adapters for each sequence.

use super::*;

#[test]
fn adapters_match_the_reference_with_the_same_bits_in_any_batch() {
    for dtype in [DType::F16, DType::Q8_0, DType::Q4_0] {
        let expected = run_with_adapters(&reference_for(false), dtype, 3);
        let first = run_with_adapters(&devices(1)[0], dtype, 1);
        for device in devices(3) {
            let what = format!("{dtype} on {}", device.kernels());
            let found = run_with_adapters(&device, dtype, 3);
            assert_close(1e-5, &found, &expected, &what);
            assert!(bits(&found) == bits(&run_with_adapters(&device, dtype, 1)), "{what}");
            assert!(device.arithmetic() != devices(1)[0].arithmetic() || bits(&found) == bits(&first), "{what}");
        }
    }
}

#[test]
fn the_int16_gemm_takes_adapters_too() {
    let expected = run_with_adapters(&ReferenceDevice::default(), DType::F16, 3);
    assert_close(3e-4, &run_with_adapters(&devices(2)[0].with_int16_gemm(), DType::F16, 3), &expected, "int16");
}
