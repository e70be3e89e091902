//! Fill in the middle (FIM).

use std::time::Duration;

use tokenmill::{Infill, Prompt, StopReason};
use tokenmill_testing::ScriptedModel;

use crate::*;

#[test]
fn a_gap_is_laid_out_with_the_models_tokens_and_ends_at_the_next_marker() {
    let folder = TempDir::new().unwrap();
    let pieces = ["<|fim_prefix|>", "<|fim_suffix|>", "<|file_sep|>", "<|fim_middle|>", "a + b", "<|fim_pad|>", "More"];
    ScriptedModel { pieces: &pieces, ..ScriptedModel::default() }.write(folder.path());
    let model = Model::load(folder.path()).unwrap();
    assert!(model.info().can_infill);

    let mut infill = Infill::new("return <|fim_middle|>", ";\n");
    infill.files.push(("lib.c".into(), "int a;\n".into()));
    let prompt = Prompt::Infill(infill);
    assert_eq!(
        model.tokenizer().render(&prompt).unwrap(),
        "<|file_sep|>lib.c\nint a;\n<|file_sep|>current\n<|fim_prefix|>return <|fim_middle|><|fim_suffix|>;\n<|fim_middle|>"
    );
    let reply = model.generate(prompt, &greedy(9)).unwrap().finish().unwrap();
    assert_eq!(reply.text, "a + b");
    // The marker in the user's text stays text.
    assert_eq!(reply.prompt_ids.iter().filter(|&id| Some(id) == reply.prompt_ids.last()).count(), 1);
}

#[test]
fn a_model_without_the_tokens_says_so() {
    let model = Model::load(tiny("llama")).unwrap();
    assert!(!model.info().can_infill);
    assert_refused(model.generate(Prompt::Infill(Infill::new("a", "b")), &greedy(1)).map(drop), &["FIM"]);
}

#[test]
fn a_time_limit_ends_a_reply_at_a_line_break() {
    let folder = TempDir::new().unwrap();
    ScriptedModel { pieces: &["One", " line\n", "Another"], ..ScriptedModel::default() }.write(folder.path());
    let settings = with(|settings: &mut Settings| settings.time_limit = Some(Duration::ZERO));
    let reply = Model::load(folder.path()).unwrap().generate("Go", &settings).unwrap().finish().unwrap();
    assert_eq!((&*reply.text, reply.stop_reason), ("One line\n", StopReason::Length));
}
