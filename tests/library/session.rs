//! Sessions, and the other parts of the API for callers who own their loop.

use proptest::prelude::*;
use tokenmill::{Chat, Device, ErrorKind, LoadOptions, Prompt, Session};

use crate::{seeded::Seeded, *};

fn arbitrary(len: usize, kind: usize) -> Vec<u32> {
    (0..len).map(|at| ((at * at + 3 * at + 31 * kind) % 480 + 10) as u32).collect()
}

fn fed(model: &Model, ids: &[u32]) -> Session {
    let mut session = model.session().unwrap();
    session.feed(ids).unwrap();
    session
}

/// The embeddings for which `tools/make_embeds_references.py` got logits from Transformers.
fn embeddings(width: usize) -> Vec<f32> {
    (0..5 * width).map(|at| (at * 37 % 101) as f32 / 101.0 - 0.5).collect()
}

/// Each step has a kind, picks one of the sessions, and has a size.
type Step = (u8, usize, usize);

/// After any steps, a session has the logits that another model gives for its tokens in one go.
pub fn assert_steps_change_no_bit(model: &Model, other: &Model, steps: &[Step]) {
    let mut sessions = vec![(model.session().unwrap(), Vec::new())];
    for &(kind, index, size) in steps {
        let count = sessions.len();
        let (session, tokens) = &mut sessions[index % count];
        let room = model.info().context - 1 - tokens.len();
        let mut fork = None;
        match kind {
            0..=3 => {
                let ids = arbitrary(if kind < 2 { 1 } else { size }.min(room), size);
                session.feed(&ids).unwrap();
                tokens.extend(ids);
            }
            4 => {
                tokens.truncate(tokens.len().saturating_sub(size));
                session.rewind(tokens.len()).unwrap();
            }
            _ => fork = Some((session.fork(), tokens.clone())),
        }
        assert_eq!(session.position(), tokens.len());
        if kind != 1 && kind != 3 && !tokens.is_empty() {
            let expected = other.logits(Prompt::Ids(tokens.clone())).unwrap();
            assert!(session.logits().unwrap() == expected, "{:?} after {:?}", model.info().path, (kind, index, size));
        }
        sessions.extend(fork);
    }
}

pub const STEPS: [Step; 9] =
    [(2, 0, 70), (0, 0, 1), (5, 0, 0), (1, 1, 2), (2, 1, 9), (0, 0, 3), (4, 1, 13), (0, 1, 4), (4, 0, 1)];

#[test]
fn any_steps_give_the_logits_of_a_whole_prompt() {
    let config = ProptestConfig { cases: 6, failure_persistence: None, ..ProptestConfig::default() };
    for name in ["llama", "gemma4", "mistral", "qwen3_5"] {
        // With two slots, sessions have to take turns.
        let model = Model::load_with(tiny(name), &LoadOptions::default().with_parallel(2)).unwrap();
        let other = Model::load(tiny(name)).unwrap();
        let mut runner = proptest::test_runner::TestRunner::new_with_rng(config.clone(), tokenmill_testing::rng(1));
        let steps = prop::collection::vec((0..6u8, 0..8usize, 0..100usize), 14);
        let check = |steps: Vec<Step>| {
            assert_steps_change_no_bit(&model, &other, &steps);
            Ok(())
        };
        runner.run(&steps, check).unwrap();
    }
}

#[test]
fn core_ml_bundles_take_the_same_steps() {
    let options = LoadOptions::default().with_device(Device::Cpu);
    for name in ["chunked", "monolithic"] {
        let [model, other] = [(); 2].map(|()| Model::load_with(fixture("coreml").join(name), &options).unwrap());
        assert_steps_change_no_bit(&model, &other, &STEPS.map(|(kind, index, size)| (kind, index, size.min(20))));
    }
    let argmax = Model::load_with(fixture("coreml/argmax"), &options).unwrap();
    assert_refused(argmax.session(), &["a session", "logits"]);
}

#[test]
fn idle_sessions_hold_up_no_other_request_and_share_their_prefix() {
    let model = Model::load_with(tiny("llama"), &LoadOptions::default().with_parallel(2)).unwrap();
    let mut sessions = Vec::from_iter((0..40).map(|kind| fed(&model, &arbitrary(140, kind))));
    let before = Vec::from_iter(sessions.iter_mut().map(|session| session.logits().unwrap().to_vec()));
    let reply = model.generate(Prompt::Ids(arbitrary(141, 39)), &greedy(3)).unwrap().finish().unwrap();
    assert!(reply.timings.cached_tokens >= 128);
    for (session, before) in sessions.iter_mut().zip(before) {
        session.feed(&[7]).unwrap();
        assert_ne!(session.logits().unwrap(), before);
        session.rewind(140).unwrap();
        assert_eq!(session.logits().unwrap(), before);
    }
}

#[test]
fn a_session_fills_the_whole_context_and_bad_input_leaves_it_unchanged() {
    let model = Model::load_with(tiny("llama"), &LoadOptions::default().with_context(70)).unwrap();
    let mut session = model.session().unwrap();
    assert_refused(session.logits(), &["empty"]);
    session.feed(&arbitrary(69, 0)).unwrap();
    assert_eq!(session.feed(&[1, 2]).unwrap_err().kind(), ErrorKind::ContextOverflow);
    assert_refused(session.feed(&[512]), &["512"]);
    assert_refused(session.feed_embeddings(&[0.0; 65]), &["65", "64"]);
    assert_refused(session.feed_embeddings(&[f32::NAN; 64]), &["NaN"]);
    assert_refused(session.rewind(70), &["69", "70"]);
    session.feed(&arbitrary(70, 0)[69..]).unwrap();
    let expected = Model::load(tiny("llama")).unwrap().logits(Prompt::Ids(arbitrary(70, 0))).unwrap();
    assert_eq!(session.logits().unwrap(), expected);
    session.reset();
    assert_eq!(session.position(), 0);
    for name in ["bert", "whisper"] {
        assert_refused(Model::load(tiny(name)).unwrap().session(), &["language model"]);
    }
}

/// The largest distance from Transformers' logits for the model with this name.
pub fn error_with_embeddings(model: &Model, name: &str) -> f32 {
    let mut session = fed(model, &[30, 31, 32]);
    session.feed_embeddings(&embeddings(model.info().width)).unwrap();
    session.feed(&[33]).unwrap();
    let expected = floats(&read_json(fixture("inputs_embeds.json"))[name]);
    largest_gap(&session.logits().unwrap()[..expected.len()], &expected)
}

#[test]
fn embeddings_are_taken_as_transformers_takes_them() {
    for name in ["llama", "gemma3", "qwen3_5"] {
        for path in [tiny(name), tiny(name).join("model.gguf")].into_iter().filter(|path| path.exists()) {
            let error = error_with_embeddings(&Model::load(&path).unwrap(), name);
            assert!(error < 0.01, "{path:?}: {error}");
        }
    }
    for name in ["granite", "nemotron_h"] {
        let error = error_with_embeddings(&Seeded::write(name).load(|_| {}), name);
        assert!(error < 0.01, "{name}: {error}");
    }
    let options = LoadOptions::default().with_device(Device::Cpu);
    let error = error_with_embeddings(&Model::load_with(fixture("coreml/chunked"), &options).unwrap(), "llama");
    assert!(error < 0.08, "Core ML: {error}");
    let monolithic = Model::load_with(fixture("coreml/monolithic"), &options).unwrap();
    assert_refused(monolithic.session().unwrap().feed_embeddings(&[0.0; 64]), &["token ids"]);
}

#[test]
fn embeddings_are_part_of_the_cache_key_and_can_be_rewound_into() {
    let rows = Vec::from_iter((0..150 * 64).map(|at| (at * 37 % 1009) as f32 / 1009.0 - 0.5));
    let other_rows = Vec::from_iter(rows.iter().map(|value| -value));
    let logits = |session: &mut Session, rows: &[f32]| {
        session.feed_embeddings(rows).unwrap();
        session.logits().unwrap().to_vec()
    };
    let cold = |rows: &[f32]| logits(&mut Model::load(tiny("llama")).unwrap().session().unwrap(), rows);

    let model = Model::load(tiny("llama")).unwrap();
    let mut session = model.session().unwrap();
    assert_eq!(logits(&mut session, &rows), cold(&rows));
    assert_eq!(logits(&mut model.session().unwrap(), &other_rows), cold(&other_rows));
    session.rewind(100).unwrap();
    assert_eq!(session.logits().unwrap(), cold(&rows[..100 * 64]));
    for row in rows[100 * 64..104 * 64].chunks(64) {
        logits(&mut session, row);
    }
    assert_eq!(session.logits().unwrap(), cold(&rows[..104 * 64]));
    let placeholders = Prompt::Ids(vec![0; 150]);
    let expected = Model::load(tiny("llama")).unwrap().logits(placeholders.clone()).unwrap();
    assert_eq!(model.logits(placeholders).unwrap(), expected);
}

#[test]
fn a_logits_hook_sees_each_step_and_a_bad_one_fails_only_its_request() {
    let model = Model::load(tiny("llama")).unwrap();
    let generate = |settings: Settings| model.generate(Prompt::Ids(vec![5, 6, 5, 6, 5]), &settings)?.finish();
    let counting = greedy(4).with_logits_hook(|tokens, logits| logits[tokens[tokens.len() - 1] as usize + 1] += 100.0);
    assert_eq!(generate(counting).unwrap().output_ids, [6, 7, 8, 9]);
    let idle = generate(greedy(9).with_logits_hook(|_, _| {})).unwrap();
    assert_refused(generate(greedy(4).with_logits_hook(|_, logits| logits[3] = f32::NAN)), &["NaN"]);
    assert_refused(generate(greedy(4).with_logits_hook(|_, logits| logits.fill(f32::NEG_INFINITY))), &["every token"]);
    assert_refused(generate(greedy(4).with_logits_hook(|_, logits| logits[9999] = 0.0)), &["panicked"]);
    assert_eq!(idle.output_ids, generate(greedy(9)).unwrap().output_ids);
}

#[test]
fn decoding_undoes_encoding() {
    for name in ["llama", "qwen3/model.gguf", "gemma3", "mistral"] {
        let model = Model::load(tiny(name)).unwrap();
        let tokenizer = model.tokenizer();
        let text = "The mill  turns.\nÅ 川";
        let mut ids = tokenizer.encode(text).unwrap();
        ids.push(model.info().stop_tokens[0].0);
        assert_eq!(tokenizer.decode_without_special_tokens(&ids).unwrap(), text, "{name}");
        assert!(tokenizer.decode(&ids).unwrap().ends_with('>'), "{name}");
        assert_refused(tokenizer.decode(&[1 << 20]), &["1048576"]);
    }
}

#[test]
fn tool_results_need_calls() {
    let model = Model::load(tiny("llama")).unwrap();
    let mut conversation = model.conversation(Chat::default());
    conversation.send("mill", &greedy(2)).unwrap().finish().unwrap();
    assert_refused(conversation.send_tool_results(&["rain"], &greedy(2)).map(drop), &["called no tool"]);
}
