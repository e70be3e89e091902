//! A tree of draft tokens must give each of them the bits that plain decoding of its path would.

use tokenmill_core::{PageOffset, TreeShape};

use super::*;

/// Full, windowed and latent attention, with 16 and 8 bits. Only its output rows go through the last layer.
fn attention_model(rng: &mut TestRng) -> Plan {
    let mut sketch = TestPlan::default();
    let [query, key, value] = [192, 48, 48].map(|width| sketch.embed(weight(rng, DType::F32, VOCABULARY, width)));
    let rope_config = rope_config(rng, 8);
    let key = sketch.add(48, |output| Op::Rope { input: key, head_size: 24, rope_config, output });
    let hidden = sketch.attention([query, key, value], 24);
    (sketch.window, sketch.is_q8) = (Some(WINDOW), true);
    let key = sketch.linear(hidden, linear_weights(rng, DType::F32, 32, 192), None);
    let hidden = sketch.attention([hidden, key, key], 16);
    (sketch.window, sketch.is_q8, sketch.latent_size) = (None, false, Some(16));
    let input = sketch.attention([hidden, key, key], 32);
    let output = sketch.plan.value(Rows::Output, 96);
    sketch.ops.push(("op", Op::SelectRows { input, output }));
    sketch.end_stage(output)
}

fn random_shape(rng: &mut TestRng) -> TreeShape {
    let len = 3 + rng.next_u32() as usize % 13;
    let next_depth = |depth: &mut usize, _| {
        *depth = (1 + rng.next_u32() as usize % (2 * *depth + 1)).min(*depth + 1);
        Some(*depth)
    };
    TreeShape::new((0..len).scan(0, next_depth)).unwrap()
}

#[test]
fn each_token_of_a_tree_gets_the_bits_of_plain_decoding() {
    const PAGES: [u32; 5] = [3, 1, 4, 15, 9];
    let rng = &mut rng(31);
    let plan = attention_model(rng);
    let reference = ReferenceDevice::default();
    let cpus = [devices(1).remove(0), devices(3).remove(0)];
    for device in cpus.iter().map(|device| device as &dyn Device).chain([&reference as &dyn Device]) {
        let [mut plain, mut speculating] = [(); 2].map(|()| PlanRunner::on(device, &plan, LIMITS).unwrap());
        let mut done = 0;
        // The trees then cross the end of a page, and the end of a split.
        for prompt_end in [55, 245] {
            let prompt = tokens(rng, prompt_end - done);
            for runner in [&mut plain, &mut speculating] {
                step(runner, done, &prompt, &PAGES);
            }
            done = prompt_end;
            while done < prompt_end + 20 {
                let shape = random_shape(rng);
                let own = tokens(rng, 1 + shape.tokens());
                let mut batch = Batch::default();
                batch.push_with_state(0, &[1, 2], &[20], 0, SeqState { windows: &[20], slot: 2, longrope: false });
                batch.push_with_state(
                    done,
                    &own,
                    &PAGES,
                    own.len(),
                    SeqState { windows: &PAGES, ..SeqState::default() },
                );
                batch.mark_tree(shape);
                let found = speculating.step(&batch).unwrap().to_vec();

                // The accepted path is decoded last, so that it stays in the plain runner's cache.
                let accepted = rng.next_u32() as usize % shape.tokens();
                for index in (0..shape.tokens()).chain([accepted]) {
                    let mut path = Vec::from_iter(shape.path_from(index).map(|index| own[1 + index]).chain([own[0]]));
                    path.reverse();
                    let expected = step(&mut plain, done, &path, &PAGES).split_off(96 * (path.len() - 1));
                    assert!(
                        bits(&found[96 * (1 + index)..][..96]) == bits(&expected),
                        "{index} of {shape:?} at {done}"
                    );
                }
                for (position, stored_at) in Vec::from_iter(batch.spans()[1].displaced(3 + accepted)).into_iter().rev()
                {
                    let [from, to] = [stored_at, position].map(|position| PageOffset::of(&PAGES, position));
                    for kind in [CacheKind::Pages, CacheKind::Windows] {
                        speculating.edit(StateEdit::Move { kind, from, to }).unwrap();
                    }
                }
                done += 1 + shape.depth(accepted);
            }
        }
    }
}

#[test]
fn recurrent_models_refuse_a_tree() {
    let mut runner = PlanRunner::on(&devices(1)[0], &hybrid_model(&mut rng(32)), LIMITS).unwrap();
    let mut batch = Batch::default();
    batch.push_with_state(0, &[1, 2, 3], &[0], 3, SeqState { windows: &[0], ..SeqState::default() });
    batch.mark_tree(TreeShape::new([1, 1]).unwrap());
    assert!(!runner.verifies_trees() && runner.step(&batch).is_err());
}
