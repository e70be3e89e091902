//! Entry points for the targets in `fuzz/`. A program that can be read is also compiled, and run if it is small.

use tokenmill_core::Bytes;
use tokenmill_cpu::CpuDevice;

use crate::{
    Executor,
    portable::Portable,
    program::{Function, Part, Port, Scalar, blob, proto, text},
    tensor::Tensor,
};

/// A function with a larger value is not run, since it would only be slow.
const MAX_ELEMENTS: usize = 1 << 14;

/// Reads MIL text, whose every weight file is `weights`.
pub fn text(input: &[u8], weights: &[u8]) {
    let weights = Bytes::from(weights.to_vec());
    let functions = text::parse(input, &mut |_, at, scalar| blob::read(&weights, at, scalar));
    run(functions.unwrap_or_default());
}

/// Reads a MIL protobuf, whose every weight file is `weights`.
pub fn proto(input: &[u8], weights: &[u8]) {
    let weights = Bytes::from(weights.to_vec());
    let functions = proto::parse(input, &mut |_, at, scalar| blob::read(&weights, at, scalar));
    run(functions.ok().flatten().unwrap_or_default());
}

/// Reads each record of a weight file as each type, and decodes what it points at.
pub fn weights(input: &[u8]) {
    let file = Bytes::from(input.to_vec());
    let names = "bool fp16 fp32 bf16 int4 int8 int16 int32 uint1 uint2 uint3 uint4 uint6 uint8 uint16 uint32";
    for at in (0..input.len() as u64).step_by(64).filter(|&at| blob::read(&file, at, Scalar::Other).is_ok()) {
        for name in names.split(' ') {
            let Ok(bytes) = blob::read(&file, at, Scalar::named(name)) else { continue };
            let kind = format!("tensor<{name}, [{}]>", bytes.len() * 8 / Scalar::named(name).bits());
            let constant = format!("{kind} y = const()[val = {kind}(BLOBFILE(path = \"\", offset = {at}))];");
            text(format!("program(1.3) {{ func main<ios18>() {{ {constant} }} -> (y); }}").as_bytes(), input);
        }
    }
}

fn run(functions: Vec<Function>) {
    let part = Part { path: "input".into(), functions, is_compiled: true, root: None, files: Vec::new() };
    let is_small =
        |port: &Port| port.kind.shape.iter().flatten().map(|&len| len.max(1)).product::<usize>() <= MAX_ELEMENTS;
    let input = |port: &Port| {
        let shape = Vec::from_iter(port.kind.shape.iter().map(|len| len.unwrap_or(1)));
        Tensor::new(&shape, (0..shape.iter().product()).map(|index: usize| (index % 3) as f32).collect())
    };
    for function in part.functions.iter().filter(|function| function.values().chain(&function.states).all(is_small)) {
        let mut executor = Portable::new(&CpuDevice::new(Some("portable"), Some(1)).unwrap()).unwrap();
        if executor.load(&part, &[function]).is_ok() {
            for is_narrowed in [false, true] {
                executor.narrow(is_narrowed);
                let outputs = executor.predict(0, 0, function.inputs.iter().map(input).collect());
                outputs.iter().flatten().for_each(|output| drop(output.to_vec::<f32>()));
            }
        }
    }
}
