//! A small model that takes the tokens of images, for comparing devices.

use tokenmill_core::{AttentionMask, Batch, DType, Device, Limits, Op, PlanRunner, RopeConfig, Runner, SeqState};
use tokenmill_synthetic::{LIMITS, TestPlan, VOCABULARY, floats, tokens, weight};

use crate::rng;

const WIDTH: usize = 32;

/// The outputs for text with two small images in it, for one large image whose tokens see each other, and for a token
/// after those. The model has M-RoPE, DeepStack's additions, and attention with and without a window.
pub fn run_with_images(device: &dyn Device) -> Vec<f32> {
    let rng = &mut rng(40);
    let mut sketch = TestPlan::default();
    let input = sketch.embed(weight(rng, DType::F32, VOCABULARY, WIDTH));
    let input = sketch.add(WIDTH, |output| Op::MergeEmbeds { input, start: 0, adds: false, output });
    let rope_config = RopeConfig { axes: vec![0, 1, 2, 0, 1], ..RopeConfig::new(floats(rng, 6)) }.into();
    let key = sketch.add(WIDTH, |output| Op::Rope { input, head_size: 16, rope_config, output });
    let input = sketch.attention([key, key, input], 16);
    let input = sketch.add(WIDTH, |output| Op::MergeEmbeds { input, start: WIDTH, adds: true, output });
    sketch.window = Some(20);
    let output = sketch.attention([input; 3], 16);
    for (_, op) in &mut sketch.ops {
        if let Op::Attention { attention_mask, .. } = op {
            *attention_mask = AttentionMask::CausalOutsideImages;
        }
    }
    let limits = Limits { input_embed_rows: 280, input_embed_width: 2 * WIDTH, ..LIMITS };
    let mut runner = PlanRunner::on(device, &sketch.end_stage(output), limits).unwrap();

    let pages = [3, 1, 4, 0, 5];
    let mut outputs = Vec::new();
    for (start, len, images) in [(0, 30, &[(4, 6), (15, 9)][..]), (30, 280, &[(30, 280)]), (310, 1, &[])] {
        let mut batch = Batch::default();
        let seq_state = SeqState { windows: &pages, ..SeqState::default() };
        batch.push_with_state(start, &tokens(rng, len), &pages, len, seq_state);
        for &(position, rows) in images {
            batch.add_input_embeds(&floats(rng, rows * 2 * WIDTH), 2 * WIDTH, Some(position));
        }
        if images.len() == 1 {
            batch.mark_image();
        }
        if images.is_empty() {
            batch.lag_rope_positions(270);
        } else {
            batch.set_rope_positions(|position| [start, position / 14, position % 14]);
        }
        outputs.extend(runner.step(&batch).unwrap());
    }
    outputs
}
