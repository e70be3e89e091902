//! Dropping the oldest part of a prompt.

use serde_json::json;
use tokenmill::{Chat, Infill, Message, Prompt};
use tokenmill_testing::ScriptedModel;

use crate::*;

const CONTEXT: usize = 1200;

fn model() -> (Model, TempDir) {
    let folder = TempDir::new().unwrap();
    ScriptedModel::default().write(folder.path());
    (Model::load(folder.path()).unwrap(), folder)
}

/// The messages that are kept. They leave a quarter of the context for the reply.
fn kept(model: &Model, messages: &[Message]) -> Vec<Message> {
    let mut prompt = Chat::new(messages.to_vec()).into();
    let dropped = model.truncate(&mut prompt, CONTEXT, &Settings::default()).unwrap().unwrap_or_default();
    assert!(model.tokenizer().encode_prompt(&prompt).unwrap().len() <= CONTEXT * 3 / 4);
    let Prompt::Chat(chat) = prompt else { panic!("a chat stays a chat") };
    assert_eq!(chat.messages.len() + dropped.messages.len(), messages.len());
    chat.messages
}

#[test]
fn a_chat_loses_its_oldest_turns_in_large_steps() {
    let (model, _folder) = model();
    let mut messages = vec![Message::system("Be brief.")];
    let mut starts = Vec::new();
    for turn in 0..80 {
        messages.push(Message::user(format!("Question {turn}?")));
        let kept = kept(&model, &messages);
        assert_eq!([kept[0].content(), kept[1].role()], ["Be brief.", "user"]);
        assert_eq!(kept.last().unwrap().content(), format!("Question {turn}?"));
        starts.push(kept[1].content().to_owned());
        messages.push(Message::assistant("An answer."));
    }
    starts.dedup();
    assert!((3..=9).contains(&starts.len()), "{starts:?}");
}

#[test]
fn an_agent_keeps_its_task_and_each_result_keeps_its_call() {
    let (model, _folder) = model();
    let mut messages = vec![Message::system("Be brief."), Message::user("Fix it.")];
    for round in 0..40 {
        let id = format!("call{round}");
        let call =
            json!({"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "f", "arguments": "{}"}}]});
        let result = json!({"role": "tool", "tool_call_id": id, "content": format!("Result {round}")});
        messages.extend([call, result].map(|message| Message::from_json(message).unwrap()));
    }
    let kept = kept(&model, &messages);
    assert!(kept.len() < messages.len());
    assert_eq!(
        [kept[1].content(), kept[2].role(), kept.last().unwrap().content()],
        ["Fix it.", "assistant", "Result 39"]
    );
}

#[test]
fn a_gap_keeps_the_text_next_to_it() {
    let folder = TempDir::new().unwrap();
    ScriptedModel { pieces: &["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], ..ScriptedModel::default() }
        .write(folder.path());
    let model = Model::load(folder.path()).unwrap();
    let long = "1 ".repeat(4000);
    for [prefix, suffix] in [["return ".into(), format!(";{long}")], [format!("{long}return "), ";".into()]] {
        let mut prompt = Prompt::Infill(Infill::new(prefix, suffix));
        assert!(model.truncate(&mut prompt, CONTEXT, &greedy(10)).unwrap().is_some());
        assert!(model.tokenizer().render(&prompt).unwrap().contains("return <fim_suffix>;"));
    }
}

#[test]
fn raw_text_loses_its_start_and_a_last_message_is_never_cut() {
    let (model, _folder) = model();
    let ids = Vec::from_iter((0..2000).map(|index| index % 400));
    let mut prompt = Prompt::Ids(ids.clone());
    let dropped = model.truncate(&mut prompt, CONTEXT, &greedy(10)).unwrap().unwrap();
    assert!(matches!(prompt, Prompt::Ids(kept) if kept == ids[dropped.tokens..] && (800..=1190).contains(&kept.len())));

    let mut prompt =
        Chat::new(vec![Message::user("Hi"), Message::assistant("Hi"), Message::user("1 ".repeat(2000))]).into();
    assert!(model.truncate(&mut prompt, CONTEXT, &greedy(10)).unwrap().is_none());
}
