//! Tests the portable executor against results from NumPy and coremltools.

use std::{fs, path::Path};

use serde_json::Value;

use super::*;
use crate::tests::{external_fixture, fixture};

fn load(part: &Part) -> Portable {
    let mut executor = Portable::new(&CpuDevice::new(None, Some(2)).unwrap()).unwrap();
    executor.load(part, &Vec::from_iter(&part.functions)).unwrap();
    executor
}

fn tensor(json: &Value) -> Tensor {
    let shape: Vec<usize> = serde_json::from_value(json["shape"].clone()).unwrap();
    Tensor::new::<f32>(&shape, serde_json::from_value(json["values"].clone()).unwrap())
}

/// Whether two tensors have the same shape, and values within a tolerance that is both absolute and relative.
fn are_close(found: &Tensor, expected: &Tensor, tolerance: f32) -> bool {
    let found_values = found.to_vec::<f32>().unwrap();
    let expected_values = expected.to_vec::<f32>().unwrap();
    let is_close = |(found, expected): (&f32, &f32)| (found - expected).abs() <= tolerance * (1.0 + expected.abs());
    found.shape() == expected.shape() && found_values.iter().zip(&expected_values).all(is_close)
}

#[test]
fn ops_match_numpy() {
    let mut mismatches = Vec::new();
    for name in ["ops.mlpackage", "ops.mlmodelc", "ios16.mlpackage"] {
        let cases: Value = serde_json::from_slice(&fs::read(fixture(name).with_extension("json")).unwrap()).unwrap();
        let part = Part::open(&fixture(name)).unwrap();
        assert_eq!(part.functions.len(), cases.as_object().unwrap().len());
        let mut executor = load(&part);
        for (index, function) in part.functions.iter().enumerate() {
            let case = &cases[&function.name];
            let inputs = function.inputs.iter().map(|port| tensor(&case["inputs"][&port.name])).collect();
            let outputs =
                executor.predict(index, 0, inputs).unwrap_or_else(|error| panic!("{}: {error}", function.name));
            let expected_outputs = case["outputs"].as_array().unwrap();
            assert_eq!(outputs.len(), expected_outputs.len());
            for ((port, output), expected) in function.outputs.iter().zip(outputs).zip(expected_outputs) {
                let expected = tensor(expected);
                let tolerance = if port.kind.scalar == Scalar::F16 { 2e-3 } else { 2e-5 };
                if !are_close(&output, &expected, tolerance) {
                    let found = output.to_vec::<f32>().unwrap();
                    let expected = expected.to_vec::<f32>().unwrap();
                    mismatches.push(format!("{name} {} {}: {found:?}, not {expected:?}", function.name, port.name));
                }
            }
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

fn from_text(folder: &Path, body: &str) -> Part {
    let inputs = "state<tensor<fp16, [3, 2]>> cache, tensor<fp16, [1, 2]> x";
    fs::write(folder.join("model.mil"), format!("program(1.3) {{ func main<ios18>({inputs}) {{ {body} }} -> (y); }}"))
        .unwrap();
    Part::open(folder).unwrap()
}

#[test]
fn a_state_changes_in_place_and_earlier_reads_keep_their_values() {
    let folder = tempfile::tempdir().unwrap();
    let pair = |a, b| format!("tensor<int32, [2]>([{a}, {b}])");
    let first = format!("begin = {}, end = {}", pair(0, 0), pair(1, 2));
    let second = format!("begin = {}, end = {}", pair(1, 0), pair(2, 2));
    // The function moves the first row down, writes `x` in its place, and returns the old first row.
    let body = format!(
        "tensor<fp16, [3, 2]> old = read_state(input = cache);
        tensor<fp16, [1, 2]> y = slice_by_index({first}, x = old);
        tensor<fp16, [3, 2]> moved = slice_update({second}, update = y, x = old);
        tensor<fp16, [3, 2]> new = slice_update({first}, update = x, x = moved);
        write_state(data = new, input = cache);"
    );
    let mut executor = load(&from_text(folder.path(), &body));
    let mut addresses = Vec::new();
    for (x, y) in [(1.0, 0.0), (2.0, 1.0), (3.0, 2.0)] {
        let outputs = executor.predict(0, 0, vec![Tensor::new(&[1, 2], vec![x; 2])]).unwrap();
        assert_eq!(*outputs[0].values::<f32>().unwrap(), [y; 2]);
        addresses.push(executor.states[&0]["cache"].storage::<f16>().unwrap().as_ptr());
    }
    assert_eq!(*executor.states[&0]["cache"].values::<f32>().unwrap(), [3.0, 3.0, 2.0, 2.0, 0.0, 0.0]);
    assert!(addresses.iter().all(|&address| address == addresses[0]));
}

/// Each function sums the rows of its state after writing `x Wᵀ` to it, so a row of the identity gives a column of `W`.
#[test]
#[ignore = "needs TOKENMILL_FIXTURES"]
fn palettes_from_coremltools_decode_exactly() {
    for bits in [4, 6, 8] {
        let part = Part::open(&external_fixture(&format!("coreml/palettes/lut{bits}.mlpackage"))).unwrap();
        let file = fs::read(external_fixture(&format!("coreml/palettes/lut{bits}_dense.npy"))).unwrap();
        // The file ends with the 16 by 16 matrix in f16.
        let (halves, _) = file[file.len() - 512..].as_chunks();
        let dense = Vec::from_iter(halves.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()));
        let mut executor = load(&part);
        let infer = part.functions.iter().position(|function| function.name == "infer").unwrap();
        for column in 0..16 {
            let row = Tensor::new(&[1, 16], (0..16).map(|index| f32::from(index == column)).collect());
            let inputs = part.functions[infer]
                .inputs
                .iter()
                .map(|port| if port.name == "x" { row.clone() } else { Tensor::new(&[1], vec![2]) });
            let outputs = executor.predict(infer, 0, inputs.collect()).unwrap();
            let expected = Vec::from_iter(dense[column..].iter().step_by(16).copied());
            assert_eq!(outputs[0].to_vec::<f32>().unwrap(), expected);
        }
    }
}
