use std::{fs, path::Path};

use serde_json::Value;

use super::*;
use crate::tests::{fixture, outside};

fn load(part: &Part) -> Portable {
    let mut executor = Portable::new(CpuDevice::new(None, Some(2)).unwrap()).unwrap();
    executor.load(part, &Vec::from_iter(&part.functions)).unwrap();
    executor
}

fn tensor(json: &Value) -> Tensor {
    let shape: Vec<usize> = serde_json::from_value(json["shape"].clone()).unwrap();
    Tensor::new::<f32>(&shape, serde_json::from_value(json["values"].clone()).unwrap())
}

#[test]
fn ops_match_numpy() {
    let mut faults = Vec::new();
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
            assert_eq!(outputs.len(), case["outputs"].as_array().unwrap().len());
            for ((port, output), expected) in
                function.outputs.iter().zip(outputs).zip(case["outputs"].as_array().unwrap())
            {
                let found = output.to_vec::<f32>().unwrap();
                let expected = tensor(expected);
                let tolerance = if port.kind.scalar == Scalar::F16 { 2e-3 } else { 2e-5 };
                let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * (1.0 + b.abs());
                if output.shape() != expected.shape()
                    || !found.iter().zip(expected.values().unwrap().iter()).all(is_close)
                {
                    faults.push(format!(
                        "{name} {} {}: {found:?}, not {:?}",
                        function.name,
                        port.name,
                        expected.values::<f32>()
                    ));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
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
    // It returns the old first row, which it has moved down to make room for the new one.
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
        let part = Part::open(&outside(&format!("coreml/palettes/lut{bits}.mlpackage"))).unwrap();
        let file = fs::read(outside(&format!("coreml/palettes/lut{bits}_dense.npy"))).unwrap();
        let dense = Vec::from_iter(
            file[file.len() - 512..].as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()),
        );
        let mut executor = load(&part);
        let infer = part.functions.iter().position(|function| function.name == "infer").unwrap();
        for column in 0..16 {
            let row = Tensor::new(&[1, 16], (0..16).map(|index| f32::from(index == column)).collect());
            let inputs = part.functions[infer]
                .inputs
                .iter()
                .map(|port| if port.name == "x" { row.clone() } else { Tensor::new(&[1], vec![2]) });
            let outputs = executor.predict(infer, 0, inputs.collect()).unwrap();
            assert_eq!(
                outputs[0].to_vec::<f32>().unwrap(),
                Vec::from_iter(dense[column..].iter().step_by(16).copied())
            );
        }
    }
}
