//! Weights that are read from their files for each step give the bits that resident ones do.

use tokenmill::Quant;
use tokenmill_core::{Batch, Limits, PlanRunner, Runner, SeqState};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::Source;

use crate::*;

pub fn assert_same_bits(path: &Path, quant: Option<Quant>) {
    let model = Source::open(path).unwrap().architecture(quant).unwrap();
    let limits = Limits { rows: 16, output_rows: 1, sequences: 1, context: 64, pages: 1, ..Limits::default() };
    let (vocabulary, window) = (model.sizes.vocabulary, model.plan.window());
    let limits = Limits {
        vocabulary,
        window,
        seq_states: 1,
        is_recurrent: true,
        input_embed_width: model.sizes.width,
        ..limits
    };
    let cpu = CpuDevice::new(None, Some(2)).unwrap();
    let half = cpu.keeping(cpu.footprint(&model.plan, &limits).unwrap().weights / 2);
    let logits = [cpu.keeping(0), cpu.keeping(0).past_the_cache(), half.past_the_cache(), half, cpu].map(|device| {
        let mut runner = PlanRunner::on(&device, &model.plan, limits).unwrap();
        let steps = [(0, 9, 0), (9, 3, 1), (12, 1, 1), (13, 2, 0), (15, 1, 1)].map(|(start, len, wanted)| {
            let (mut batch, seq_state) =
                (Batch::default(), SeqState { windows: &[0][..window.min(1)], ..SeqState::default() });
            batch.push_with_state(
                start,
                &Vec::from_iter((start as u32..).take(len).map(|at| 31 * at % vocabulary as u32)),
                &[0],
                wanted,
                seq_state,
            );
            runner.step(&batch).unwrap().to_vec()
        });
        steps.concat()
    });
    assert!(logits[0].len() == 3 * vocabulary && logits.iter().all(|own| *own == logits[0]), "{path:?}");
}

#[test]
fn every_family_can_be_streamed() {
    crate::families::models().iter().for_each(|path| assert_same_bits(path, None));
    assert_same_bits(&tiny("qwen3_moe"), Some(Quant::Q4));
    assert_same_bits(&tiny("qwen2"), Some(Quant::Q4K));
}

#[test]
#[ignore = "needs the outside files"]
fn so_can_the_blocks_of_apr() {
    for kind in ["int4", "int8", "q4k"] {
        // The file has lost its RoPE scaling, so it needs its config beside it.
        let apr = fs::read(outside(&format!("apr/llama.import-{kind}.apr"))).unwrap();
        let copy = Copy::of("llama").edit("m.apr", |bytes| *bytes = apr);
        assert_same_bits(&copy.path("m.apr"), None);
    }
}
