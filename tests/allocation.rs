//! A warm step allocates nothing. The allocator counts every thread, so this test has a process to itself.

use std::{alloc::System, path::Path};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tokenmill_core::{Batch, Limits, PlanRunner, Runner, SeqState};
use tokenmill_cpu::CpuDevice;
use tokenmill_models::{Quant, Source};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn a_warm_step_allocates_nothing() {
    for (name, quant) in
        [("qwen3", None), ("qwen3", Some(Quant::Q4)), ("qwen3_5_moe", Some(Quant::Q8)), ("gemma4", None)]
    {
        let source =
            Source::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tiny").join(name)).unwrap();
        let model = source.architecture(quant).unwrap();
        let (plan, device) = (model.plan, CpuDevice::new(None, Some(3)).unwrap());
        let limits = Limits {
            rows: 300,
            output_rows: 4,
            sequences: 2,
            context: 512,
            pages: 6,
            vocabulary: 512,
            input_embed_width: model.sizes.width,
            ..Limits::default()
        };
        let mut runner =
            PlanRunner::on(&device, &plan, Limits { window: 16, is_recurrent: true, seq_states: 2, ..limits }).unwrap();
        let (mut prefill, mut decode) = (Batch::default(), Batch::default());
        let [long, short] =
            [(&[0, 1, 2, 3, 4][..], 0), (&[5], 1)].map(|(windows, slot)| SeqState { windows, slot, longrope: false });
        prefill.push_with_state(0, &[3; 290], long.windows, 2, long);
        prefill.push_with_state(0, &[4; 9], short.windows, 1, short);
        decode.push_with_state(290, &[5], long.windows, 1, long);
        // Threads allocate as they start, which may be some steps after they were asked to.
        let mut allocations = || {
            let region = Region::new(ALLOCATOR);
            assert_eq!([&prefill, &decode].map(|batch| runner.step(batch).unwrap().len()), [3 * 512, 512]);
            region.change().allocations + region.change().reallocations
        };
        let rounds: Vec<_> = (0..40).map(|_| allocations()).collect();
        assert_eq!(rounds[30..], [0; 10]);
    }
}
