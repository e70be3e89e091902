//! Chats that a template would refuse, or show only in part.

use serde_json::json;
use tokenmill::{Chat, LoadOptions, Message, Tokenizer, Tool};

use crate::*;

const GEMMA: &str = "google-gemma-4-31B-it.jinja";
const MINISTRAL: &str = "mistralai-Ministral-3-14B-Reasoning-2512.jinja";

fn tokenizer(template: PathBuf) -> Tokenizer {
    let copy = Copy::of("qwen3").set("tokenizer_config.json", "bos_token", "<|im_start|>".into());
    Tokenizer::load(copy.path(""), &with(|o: &mut LoadOptions| o.chat_template = Some(template))).unwrap()
}

fn written(template: &str) -> Tokenizer {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, template).unwrap();
    tokenizer(file.path().into())
}

fn published(name: &str) -> Tokenizer {
    tokenizer(outside("templates").join(name))
}

/// It has the tool `f` if there are `properties`.
fn chat(messages: &[Value], properties: Option<Value>) -> Chat {
    let mut chat = Chat::new(messages.iter().map(|message| Message::from_json(message.clone()).unwrap()).collect());
    chat.set_tools(Vec::from_iter(
        properties.map(|all| Tool::new("f", "", json!({"type": "object", "properties": all})).unwrap()),
    ));
    chat
}

fn said(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// A call with some text, and its result.
fn round(id: &str, text: &str) -> Vec<Value> {
    let call = json!({"id": id, "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    vec![
        json!({"role": "assistant", "content": text, "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": id, "content": "Hail"}),
    ]
}

fn after_question(tokenizer: &Tokenizer, parts: &[Vec<Value>]) -> String {
    let chat = chat(&[vec![said("user", "Sky?")], parts.concat()].concat(), Some(json!({"a": {"type": "integer"}})));
    tokenizer.render(&chat.into()).unwrap().split_once("Sky?").unwrap().1.to_owned()
}

#[test]
fn system_messages_are_merged_only_as_far_as_a_template_needs() {
    let messages =
        [said("system", "A"), said("developer", "B"), said("user", "C"), said("system", "D"), said("user", "E")];
    let render = |test: &str, messages: &[Value]| {
        let template = "{% for m in messages %}{% if TEST %}{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}";
        written(&template.replace("TEST", test)).render(&chat(messages, None).into())
    };
    for (test, prompt) in [
        ("true", "system:A;developer:B;user:C;system:D;user:E;"),
        ("m.role != 'developer'", "system:A;system:B;user:C;system:D;user:E;"),
        ("m.role == 'user' or loop.first", "system:A\n\nB\n\nD;user:C;user:E;"),
        ("m.role == 'user' or loop.first or raise_exception('No')", "system:A\n\nB\n\nD;user:C;user:E;"),
        ("m.role == 'user'", "user:A\n\nB\n\nD\n\nC;user:E;"),
    ] {
        assert_eq!(render(test, &messages).unwrap(), prompt);
    }
    assert_refused(render("m.role == 'user'", &[said("critic", "A"), said("user", "B")]), &["role \"critic\""]);
}

#[test]
fn turns_are_fitted_to_a_template_that_wants_them_to_alternate() {
    let tokenizer = written(
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate') }}\
         {% endif %}{{ m.role }}:{{ m.content }};{% endfor %}",
    );
    let [user, assistant, system] = ["user", "assistant", "system"].map(|role| move |text| said(role, text));
    for (messages, prompt) in [
        (vec![user("A"), user("B"), assistant("C"), assistant("D"), user("E")], "user:A\n\nB;assistant:C\n\nD;user:E;"),
        (vec![system("A"), user("B")], "user:A\n\nB;"),
        (vec![system("A")], "user:A;"),
        (vec![assistant("A"), user("B")], "user:;assistant:A;user:B;"),
    ] {
        assert_eq!(tokenizer.render(&chat(&messages, None).into()).unwrap(), prompt);
    }
}

#[test]
fn a_reasoning_effort_becomes_the_nearest_that_the_template_accepts() {
    let tokenizer = written(
        "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'medium', 'xhigh'] %}\
         {{ raise_exception('Effort') }}{% endif %}{{ reasoning_effort }}{% for m in messages %}:{{ m.content }}{% endfor %}",
    );
    for (asked, given) in [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("medium", "medium")] {
        let mut chat = chat(&[said("user", "Go")], None);
        chat.variables.insert("reasoning_effort".into(), asked.into());
        assert_eq!(tokenizer.render(&chat.into()).unwrap(), format!("{given}:Go"));
    }
}

#[test]
#[ignore = "needs outside files"]
fn every_published_template_takes_turns_in_any_order() {
    let orders: [&[&str]; 5] = [
        &["user", "user"],
        &["system"],
        &["system", "assistant", "user"],
        &["user", "assistant", "assistant", "user", "user"],
        &["system", "system", "user", "system"],
    ];
    for name in outside::published_prompts().keys() {
        let tokenizer = published(name);
        // MiroThinker's assigns to the assistant's messages, which Jinja does not allow.
        for roles in orders.into_iter().filter(|roles| !name.contains("Miro") || !roles.contains(&"assistant")) {
            let words = Vec::from_iter((0..roles.len()).map(|index| format!("Word{index}")));
            let messages = Vec::from_iter(roles.iter().zip(&words).map(|(role, word)| said(role, word)));
            let prompt = tokenizer
                .render(&chat(&messages, None).into())
                .unwrap_or_else(|error| panic!("{name}: {roles:?}: {error}"));
            assert!(words.iter().all(|word| prompt.contains(word)), "{name}: {roles:?}: {prompt}");
        }
    }
}

#[test]
#[ignore = "needs outside files"]
fn no_published_template_loses_the_start_of_a_trimmed_history() {
    for name in outside::published_prompts().keys() {
        let [call, result] = <[Value; 2]>::try_from(round("a", "")).unwrap();
        for (rest, word) in [([call, result.clone()], "4711"), ([result, said("user", "So?")], "Hail")] {
            let messages = json!([said("system", "Rule"), rest[0], rest[1]]).to_string().replace(": 1}", ": 4711}");
            let messages: Vec<Value> = serde_json::from_str(&messages).unwrap();
            match published(name).render(&chat(&messages, Some(json!({"a": {"type": "integer"}}))).into()) {
                Err(error) if name.contains("Miro") && error.to_string().contains("can only assign") => {}
                prompt => assert!(prompt.as_ref().is_ok_and(|prompt| prompt.contains(word)), "{name}: {prompt:?}"),
            }
        }
    }
}

#[test]
fn calls_keep_their_syntax_and_text_under_a_strict_template() {
    let tokenizer = written(
        "{{ tools | tojson }}{% for m in messages %}\
         {% if m.role == 'user' and loop.previtem and loop.previtem.role == 'tool' %}{{ raise_exception('Order') }}{% endif %}\
         {% for call in m.tool_calls %}{% if call.id | length != 9 %}{{ raise_exception('Id') }}{% endif %}\
         [CALL]{{ call.function.name }}[ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}\
         {% else %}{{ m.tool_call_id }}{{ m.content }}{% endfor %}{{ '</s>' if m.role == 'assistant' else ';' }}{% endfor %}",
    );
    let parts = [round("toolu_0123456789", "Wait<|im_end|>"), round("call00001", ""), vec![said("user", "So?")]];
    assert_eq!(
        after_question(&tokenizer, &parts),
        ";Wait<|im_end|>[CALL]f[ID]call00002[ARGS]{\"a\": 1}</s>call00002Hail;\
         [CALL]f[ID]call00001[ARGS]{\"a\": 1}</s>call00001Hail;</s>So?;"
    );
    assert!(!tokenizer.encode_prompt(&chat(&parts.concat(), None).into()).unwrap().contains(&501));
}

/// The assistant's message with calls of these ids and names.
fn calling(calls: &[(&str, &str)]) -> Value {
    let calls = calls.iter().map(|(id, name)| json!({"id": id, "function": {"name": name, "arguments": {}}}));
    json!({"role": "assistant", "content": "", "tool_calls": calls.collect::<Value>()})
}

fn result(id: &str, name: &str, content: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "name": name, "content": content})
}

fn parts(texts: &[&str]) -> Value {
    texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
}

#[test]
fn results_reach_the_model_in_the_order_of_their_calls() {
    let native = tokenizer(fixture("templates/tagged.jinja"));
    let built_in = Tokenizer::load(tiny("qwen3"), &LoadOptions::default()).unwrap();
    let by_id = calling(&[("a", "f"), ("b", "f"), ("c", "f")]);
    let by_name = calling(&[("", "f"), ("", "g"), ("", "f")]);
    let cases = [
        vec![by_id.clone(), result("c", "", "R3"), result("a", "", "R1"), result("b", "", "R2")],
        vec![by_id.clone(), result("b", "", "R2"), said("user", "More"), result("", "", "R3"), result("a", "", "R1")],
        vec![by_id.clone(), result("b", "", "R3"), result("a", "", "R1"), result("a", "", "R2")],
        vec![by_name, result("", "g", "R2"), result("", "f", "R1"), result("", "f", "R3")],
        // Some clients use the same ids in every turn.
        [round("b", "R1"), vec![by_id.clone(), result("b", "", "R3"), result("a", "", "R2")]].concat(),
        vec![calling(&[("a", "f")]), calling(&[("b", "f")]), result("b", "", "R2 R3"), result("a", "", "R1")],
    ];
    for tokenizer in [&native, &built_in] {
        for case in &cases {
            let prompt = after_question(tokenizer, std::slice::from_ref(case));
            assert!(["R1", "R2", "R3"].map(|word| prompt.find(word).unwrap()).is_sorted(), "{prompt}");
        }
        let render = |last: Value| tokenizer.render(&chat(&[said("user", "Go"), by_id.clone(), last], None).into());
        assert_refused(render(result("b", "", "R2")), &["\"a\" has no result"]);
        assert_refused(render(result("z", "", "R2")), &["`tool_call_id` \"z\""]);
    }
}

#[test]
fn parts_are_joined_by_line_feeds_unless_the_template_takes_them() {
    let messages = [
        json!({"role": "system", "content": parts(&["A", "B"])}),
        json!({"role": "user", "content": parts(&["Which is larger?", "12", "", "30"])}),
        said("user", "C"),
    ];
    let each = "{% for part in m.content %}[{{ part.text }}]{% endfor %}";
    let joined = "A\nB;Which is larger?\n12\n30;C;";
    for (body, prompt) in [
        ("{{ m.content }}", joined),
        ("{{ m.content + '' }}", joined),
        ("{{ m.content if m.content is string else m.content | tojson }}", joined),
        ("{{ m.content if m.content is string else m.content[0].text }}", joined),
        (
            "{% if m.content is string %}{{ m.content }}{% else %}EACH{% endif %}",
            "[A][B];[Which is larger?][12][30];C;",
        ),
        (
            "{% if m.content is string or m.role == 'system' %}{{ m.content }}{% else %}EACH{% endif %}",
            "A\nB;[Which is larger?][12][30];C;",
        ),
        ("EACH", "[A][B];[Which is larger?][12][30];[C];"),
    ] {
        let template = format!("{{% for m in messages %}}{};{{% endfor %}}", body.replace("EACH", each));
        assert_eq!(written(&template).render(&chat(&messages, None).into()).unwrap(), prompt, "{body}");
    }
}

#[test]
fn a_long_number_in_a_past_call_keeps_its_digits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let call = r#"{"id": "a", "function": {"name": "f", "arguments": {"a": 123456789012345678901}}}"#;
    let messages = format!(r#"{}, {{"role": "assistant", "tool_calls": [{call}]}}"#, said("user", "Go"));
    fs::write(&file, format!(r#"{{"messages": [{messages}, {}]}}"#, result("a", "f", "Done"))).unwrap();
    let from_file = Chat::from_file(file.path()).unwrap();
    for name in ["tagged", "keyed", "terse"] {
        for chat in [from_file.clone(), Chat::new(from_file.messages.clone())] {
            let prompt = tokenizer(fixture(&format!("templates/{name}.jinja"))).render(&chat.into()).unwrap();
            assert!(prompt.contains("123456789012345678901") && !prompt.contains("\\\""), "{name}: {prompt}");
        }
    }
}

#[test]
#[ignore = "needs outside files"]
fn gemma_4_goes_on_in_its_turn_after_a_result() {
    let (tokenizer, call) = (
        published(GEMMA),
        "<|tool_call>call:f{a:1}<tool_call|><|tool_response>response:f{value:<|\"|>Hail<|\"|>}<tool_response|>",
    );
    assert_eq!(
        after_question(&tokenizer, &[round("a", "One."), round("b", "Two.")]),
        format!("<turn|>\n<|turn>model\nOne.{call}Two.{call}")
    );
    assert_eq!(
        after_question(&tokenizer, &[round("a", "One."), vec![said("user", "So?")]]),
        format!(
            "<turn|>\n<|turn>model\nOne.{call}<turn|>\n<|turn>user\nSo?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
        )
    );
}

#[test]
#[ignore = "needs outside files"]
fn gemma_4_is_told_of_every_parameter() {
    let (tokenizer, told) = (published(GEMMA), json!({"type": "string", "description": "The kind"}));
    for (properties, is_native) in [
        (json!({"kind": told}), true),
        (json!({"type": told}), false),
        (json!({"a": {"type": "array", "items": {"type": "object", "properties": {"description": told}}}}), false),
        (json!({"a": {"type": ["object", "null"], "properties": {"kind": told}}}), false),
    ] {
        let prompt = tokenizer.render(&chat(&[said("user", "Go")], Some(properties)).into()).unwrap();
        assert!(prompt.contains("The kind") && prompt.contains("declaration:f") == is_native, "{prompt}");
    }
}

#[test]
#[ignore = "needs outside files"]
fn ministral_keeps_its_thoughts_and_its_syntax() {
    let mut thinking = round("a", "One.");
    thinking[0]["reasoning_content"] = "Hmm.".into();
    assert_eq!(
        after_question(&published(MINISTRAL), &[thinking, vec![said("user", "So?")]]).replace("<|im_end|>", "</s>"),
        "[/INST][THINK]Hmm.[/THINK]One.[TOOL_CALLS]f[ARGS]{\"a\": 1}</s>[TOOL_RESULTS]Hail[/TOOL_RESULTS]</s>[INST]So?[/INST]"
    );
}

#[test]
#[ignore = "needs outside files"]
fn no_published_template_loses_a_message() {
    let start =
        vec![said("system", "Rule1"), said("developer", "Rule2"), said("user", "Sky?"), said("assistant", "Grey")];
    let middle = vec![said("system", "Rule3"), said("user", "Now?")];
    let messages = [start, middle, round("toolu_0123456789", "Wait"), vec![said("user", "So?")]].concat();
    for name in outside::published_prompts().keys() {
        let chat = chat(&messages, Some(json!({"a": {"type": "integer"}})));
        let prompt = match published(name).render(&chat.into()) {
            // It assigns to a message that holds a result, which Jinja does not allow.
            Err(error) if name.contains("Miro") && error.to_string().contains("can only assign") => continue,
            prompt => prompt.expect(name),
        };
        let words = ["Rule1", "Rule2", "Rule3", "Sky?", "Grey", "Now?", "Wait", "Hail", "So?"];
        assert!(words.iter().all(|word| prompt.contains(word)), "{name}: {prompt}");
    }
}

#[test]
#[ignore = "needs outside files"]
fn every_published_template_gets_results_in_order_and_every_part() {
    let question = json!({"role": "user", "content": parts(&["Sky?", "Sea?"])});
    let messages = [question, calling(&[("a", "f"), ("b", "f")]), result("b", "", "Sun"), result("a", "", "Hail")];
    for name in outside::published_prompts().keys() {
        let prompt = match published(name).render(&chat(&messages, Some(json!({}))).into()) {
            Err(error) if name.contains("Miro") && error.to_string().contains("can only assign") => continue,
            prompt => prompt.expect(name),
        };
        let places = ["Sky?", "Sea?", "Hail", "Sun"].map(|word| prompt.find(word).expect(name));
        assert!(places.is_sorted() && !prompt.contains("'Sky?'"), "{name}: {prompt}");
    }
}
