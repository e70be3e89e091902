//! The ops that keep a state in each sequence's slot.

use tokenmill_core::{CacheKind, GatedDeltaNet, Value};

use super::Lowering;
use crate::{
    blueprint::{BufferId, Contents, Dispatch, Launch},
    feed::Shape,
    shader::Kernel,
};

const THREADS: usize = 64;

impl Lowering<'_> {
    /// Without taps, it is a delay.
    pub(super) fn convolve(&mut self, input: Value, taps: Option<&[f32]>, output: Value) {
        let width = self.plan.shape(input).width;
        let (earlier, taps) = (taps.map_or(1, |taps| taps.len() / width - 1), taps.map(|taps| self.numbers(taps)));
        let kernel = self.kernel("convolve").set("earlier", earlier).reads("taps", "f32", taps);
        self.scan(kernel, ("f32", 4), earlier, &[(input, "f32")], output);
    }

    pub(super) fn delta_rule(&mut self, inputs: &[Value; 5], delta_net: &GatedDeltaNet, output: Value) {
        let &GatedDeltaNet { key_size, value_size, ref key_heads, ref rates, ref biases } = delta_net;
        let element = if key_size.is_multiple_of(4) { ("vec4<f32>", 16) } else { ("f32", 4) };
        let sizes = [
            ("len", 4 * key_size / element.1),
            ("value_size", value_size),
            ("heads", key_heads.len()),
            ("key_count", self.plan.shape(inputs[0]).width / key_size),
        ];
        let key_heads = self.buffer(Contents::Words(key_heads.iter().map(|&head| head as u32).collect()));
        let [rates, biases] = [rates, biases].map(|numbers| self.numbers(numbers));
        let kernel = self.kernel("delta").sizes(sizes).reads("key_heads", "u32", key_heads);
        let inputs = Vec::from_iter(inputs.iter().copied().zip([element.0, element.0, "f32", "f32", "f32"]));
        self.scan(
            kernel.reads("rates", "f32", rates).reads("biases", "f32", biases),
            element,
            key_size,
            &inputs,
            output,
        );
    }

    /// Each column of the output has `depth` floats of state. The inputs of tentative rows are noted, and the same kernel
    /// plays those that are kept again.
    fn scan(&mut self, kernel: Kernel, element: (&str, usize), depth: usize, inputs: &[(Value, &str)], output: Value) {
        let output = self.define(output);
        let (width, pool) = (output.shape.width, self.pool(CacheKind::Slots, 4 * depth * output.shape.width));
        let kernel = pool.bind(kernel, element, true).sizes([("width", width), ("threads", THREADS)]).writes(
            "y",
            "f32",
            output.buffer,
        );
        let reading = |buffers: Vec<BufferId>| {
            let named = buffers.into_iter().zip(inputs).enumerate();
            named.fold(kernel.clone(), |kernel, (n, (buffer, input))| {
                kernel.reads(&format!("input{n}"), input.1, buffer)
            })
        };
        let launch = move |step: &Shape| Launch {
            groups: [width.div_ceil(THREADS), step.spans, 1],
            bytes: step.spans * pool.page_bytes,
        };
        self.push(reading(inputs.iter().map(|(value, _)| self.slots[value].buffer).collect()), launch);
        if self.limits.speculative_rows > 0 {
            let kernel = reading(inputs.iter().map(|&(value, _)| self.note(value)).collect());
            self.blueprint.replay.dispatches.push(Dispatch { name: self.name, kernel, launch: Box::new(launch) });
        }
    }

    fn note(&mut self, value: Value) -> BufferId {
        let width = self.plan.shape(value).width;
        let notes = self.buffer(Contents::Zeros(4 * self.limits.speculative_rows * width));
        self.map_into(self.mapping("tentative", value), notes, width, |step| step.speculative);
        notes
    }
}
