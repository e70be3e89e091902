//! A small model with LoRA adapters, for comparing devices.

use std::sync::Arc;

use half::f16;
use tokenmill_core::{
    Activation, Batch, DType, Device, LinearWeights, Lora, Op, Plan, PlanRunner, Projection, Rows, Runner, SeqState,
};
use tokenmill_synthetic::{LIMITS, TestPlan, VOCABULARY, floats, linear_weights, tokens, weight};

use crate::rng;

const COLUMNS: usize = 288;

/// The length of each sequence of the test batch, and the adapters that it uses.
const SEQUENCES: [(usize, &[usize]); 6] = [(1, &[0]), (37, &[1]), (3, &[]), (9, &[0, 1, 40]), (2, &[40]), (1, &[1, 7])];

/// Three adapters, of which no layer has all in the same ranks. The adapter 7 changes no layer.
fn plan_with_adapters(dtype: DType) -> Plan {
    let rng = &mut rng(50);
    let mut sketch = TestPlan::default();
    let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, COLUMNS));
    let mut layer = |rows: usize, ranks: &[(usize, usize)]| {
        let weights = linear_weights(rng, dtype, rows, COLUMNS);
        let mut matrix = |len: usize| -> Arc<[f16]> { floats(rng, len).into_iter().map(f16::from_f32).collect() };
        let loras = ranks.iter().map(|&(adapter, rank)| Lora {
            adapter,
            rank,
            a: matrix(rank * COLUMNS),
            b: matrix(rows * rank),
            scale: 0.3 / rank as f32,
        });
        LinearWeights { loras: loras.collect(), ..weights }
    };
    let gate = layer(75, &[(0, 16), (40, 1)]);
    let up = layer(75, &[(1, 5), (40, 40)]);
    let gated = sketch.add(75, |output| Op::GatedLinear { input, gate, up, activation: Activation::Silu, output });

    let layers = [(layer(75, &[(0, 33), (1, 16)]), Some(gated)), (layer(20, &[]), None), (layer(130, &[(1, 8)]), None)];
    let projections = Vec::from_iter(layers.map(|(weights, residual)| Projection {
        output: sketch.plan.value(Rows::All, weights.weight.rows()),
        weights,
        residual,
    }));
    let [first, second, third] = [0, 1, 2].map(|index| projections[index].output);
    sketch.ops.push(("op", Op::Linear { input, projections }));
    let joined = sketch.add(95, |output| Op::Concat { inputs: [first, second], output });
    let output = sketch.add(225, |output| Op::Concat { inputs: [joined, third], output });
    sketch.end_stage(output)
}

/// The outputs of six sequences with different adapters, with `per_step` of them in each step. The base has weights of this type.
pub fn run_with_adapters(device: &dyn Device, dtype: DType, per_step: usize) -> Vec<f32> {
    let mut runner = PlanRunner::on(device, &plan_with_adapters(dtype), LIMITS).unwrap();
    let rng = &mut rng(51);
    let mut outputs = Vec::new();
    for sequences in SEQUENCES.chunks(per_step) {
        let mut batch = Batch::default();
        for (page, &(len, adapters)) in (0..).zip(sequences) {
            let seq_state = SeqState { windows: &[page], slot: page, ..SeqState::default() };
            batch.push_with_state(0, &tokens(rng, len), &[page], len, seq_state);
            batch.set_adapters(adapters.iter().copied().collect());
        }
        outputs.extend(runner.step(&batch).unwrap());
    }
    outputs
}
