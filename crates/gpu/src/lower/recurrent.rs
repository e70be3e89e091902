//! Lowers the recurrent ops, which keep their state in each sequence's slot: causal convolution, token shift and the
//! gated delta net.

use tokenmill_core::{CacheKind, CausalConv, GatedDeltaNet, Value};

use super::{Element, Lowering};
use crate::{
    graph::{BufferId, BufferInit, Dispatch, Launch},
    shader::Kernel,
    step_inputs::StepShape,
};

const THREADS: usize = 64;

impl Lowering<'_> {
    /// A causal convolution or, without `conv`, a token shift.
    pub(super) fn causal_conv(&mut self, input: Value, conv: Option<&CausalConv>, output: Value) {
        let width = self.plan.shape(input).width;
        let history_len = conv.map_or(1, |conv| conv.taps.len() / width - 1);
        let taps = conv.map(|conv| self.constants(&conv.taps));
        let bias = conv.and_then(|conv| conv.bias.as_ref()).map(|bias| self.constants(bias));
        let kernel = self
            .kernel("causal_conv")
            .set("history_len", history_len)
            .set("has_silu", conv.is_some_and(|conv| conv.has_silu))
            .reads("taps", "f32", taps)
            .reads("bias", "f32", bias);
        self.scan(kernel, Element::F32, history_len, &[(input, "f32")], output);
    }

    pub(super) fn delta_rule(&mut self, inputs: &[Value; 5], delta_net: &GatedDeltaNet, output: Value) {
        let &GatedDeltaNet { key_size, value_size, ref key_heads, ref rates, ref biases } = delta_net;
        let element = if key_size.is_multiple_of(4) { Element::VEC4_F32 } else { Element::F32 };
        let sizes = [
            ("len", 4 * key_size / element.bytes),
            ("value_size", value_size),
            ("heads", key_heads.len()),
            ("key_count", self.plan.shape(inputs[0]).width / key_size),
        ];
        let key_heads = self.buffer(BufferInit::Words(key_heads.iter().map(|&head| head as u32).collect()));
        let rates = self.constants(rates);
        let biases = self.constants(biases);
        let kernel = self
            .kernel("gated_delta_net")
            .sizes(sizes)
            .reads("key_heads", "u32", key_heads)
            .reads("rates", "f32", rates)
            .reads("biases", "f32", biases);
        let input_types = [element.wgsl_type, element.wgsl_type, "f32", "f32", "f32"];
        let inputs: Vec<_> = inputs.iter().copied().zip(input_types).collect();
        self.scan(kernel, element, key_size, &inputs, output);
    }

    /// Adds a kernel that scans over each span's rows, with `depth` floats of state per output column. `inputs` are its
    /// inputs with their WGSL types.
    ///
    /// Speculative rows do not advance the state. Their inputs are saved, and the same kernel replays the accepted
    /// ones.
    fn scan(&mut self, kernel: Kernel, element: Element, depth: usize, inputs: &[(Value, &str)], output: Value) {
        let output = self.define(output);
        let width = output.shape.width;
        let pool = self.pool(CacheKind::Slots, 4 * depth * width);
        let kernel = pool.bind(kernel, element, true).sizes([("width", width), ("threads", THREADS)]).writes(
            "y",
            "f32",
            output.buffer,
        );
        let reading = |buffers: Vec<BufferId>| {
            let mut kernel = kernel.clone();
            for (n, (buffer, (_, wgsl_type))) in buffers.into_iter().zip(inputs).enumerate() {
                kernel = kernel.reads(&format!("input{n}"), wgsl_type, buffer);
            }
            kernel
        };
        let launch = move |step: &StepShape| Launch {
            groups: [width.div_ceil(THREADS), step.spans, 1],
            bytes: step.spans * pool.page_bytes,
            flops: 0,
        };
        self.push(reading(inputs.iter().map(|(value, _)| self.tensors[value].buffer).collect()), launch);
        if self.limits.speculative_rows > 0 {
            let kernel = reading(inputs.iter().map(|&(value, _)| self.save_speculative_rows(value)).collect());
            self.graph.replay.dispatches.push(Dispatch { name: self.name, kernel, launch: Box::new(launch) });
        }
    }

    /// Copies a value's speculative rows to a buffer that outlives the step.
    fn save_speculative_rows(&mut self, value: Value) -> BufferId {
        let width = self.plan.shape(value).width;
        let saved = self.buffer(BufferInit::Zeros(4 * self.limits.speculative_rows * width));
        self.map_into(self.map_kernel("speculative_rows", value), saved, width, |step| step.speculative);
        saved
    }
}
