//! Images in a prompt. `tools/make_vision_models.py` made the recipes of the models, and got Transformers' ids and
//! logits for the chat in `images/chat.json`.

use serde_json::json;
use tokenmill::{Chat, Draft, Image, LoadOptions, Message, Prompt, Reply, Tokenizer, Tool};

use crate::*;

const FAMILIES: [&str; 7] =
    ["idefics3", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4_small", "gemma4_large"];

/// The largest error that has been measured is 0.009. Much of it comes from pixels that are resized to one level more or less.
const TOLERANCE: f32 = 0.03;

pub struct Sighted {
    folder: Copy,
    recipe: Value,
}

impl Sighted {
    pub fn write(name: &str) -> Self {
        let recipe = read_json(fixture("vision").join(format!("{name}.json")));
        let folder = seeded::write_weights(&recipe, recipe["tokenizer"].as_str().unwrap());
        let mut added = read_json(folder.path("tokenizer.json"))["added_tokens"].take();
        for (token, id) in recipe["added_tokens"].as_array().unwrap().iter().zip(512..) {
            let flags = json!({"single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
            let mut entry = flags;
            (entry["id"], entry["content"], entry["special"]) = (id.into(), token.clone(), true.into());
            added.as_array_mut().unwrap().push(entry);
        }
        let folder = folder
            .set("tokenizer.json", "added_tokens", added)
            .set("tokenizer_config.json", "chat_template", recipe["template"].clone())
            .edit("preprocessor_config.json", |bytes| *bytes = recipe["image_processor"].to_string().into());
        Self { folder, recipe }
    }

    pub fn load(&self, change: impl FnOnce(&mut LoadOptions)) -> Model {
        Model::load_with(self.folder.path(""), &with(change)).unwrap()
    }

    /// The largest error in the logits after the chat, and in the logprobs of the reply.
    pub fn largest_error(&self, model: &Model) -> f32 {
        let expected = floats(&self.recipe["logits"]);
        let in_prefill = largest_gap(&model.logits(chat()).unwrap()[..expected.len()], &expected);
        let reply = answer(model, chat());
        assert_eq!(reply.output_ids, ids(&self.recipe["reply"]));
        in_prefill.max(largest_gap(&logprobs(&reply), &floats(&self.recipe["logprobs"])))
    }
}

fn image(name: &str) -> Image {
    Image::from_file(fixture("images").join(name)).unwrap()
}

/// A black image, in a file that is small whatever its size.
fn blank(width: u32, height: u32) -> Image {
    let len = width.div_ceil(32) * 4 * height;
    let header = [62 + len, 0, 62, 40, width, height, 0x1_0001, 0, len, 0, 0, 2, 0, 0, 0].map(u32::to_le_bytes);
    Image::from_bytes([b"BM", header.as_flattened(), &vec![0; len as usize]].concat()).unwrap()
}

fn chat() -> Chat {
    Chat::from_file(fixture("images/chat.json")).unwrap()
}

fn about(image: Image) -> Chat {
    Chat::new(vec![Message::user("What is in the mill?").with_image(image)])
}

fn settings() -> Settings {
    let mut settings = greedy(6);
    (settings.log_probabilities, settings.ignore_eos, settings.keep_special_tokens) = (Some(0), true, true);
    settings
}

fn answer(model: &Model, chat: Chat) -> Reply {
    model.generate(chat, &settings()).unwrap().finish().unwrap()
}

fn logprobs(reply: &Reply) -> Vec<f32> {
    reply.logprobs.iter().map(|token| token.chosen.log_probability).collect()
}

fn tower_passes(model: &Model) -> u64 {
    model.profile().iter().find(|op| op.name == "vision attention").map_or(0, |op| op.calls)
}

#[test]
fn ids_and_logits_match_transformers() {
    for name in FAMILIES {
        let sighted = Sighted::write(name);
        let model = sighted.load(|_| ());
        assert!(model.info().can_see && model.info().warnings.is_empty(), "{name}: {:?}", model.info().warnings);
        assert_eq!(model.encode_prompt(&chat().into(), &settings()).unwrap(), ids(&sighted.recipe["ids"]), "{name}");
        let gap = sighted.largest_error(&model);
        assert!(gap < TOLERANCE, "{name}: {gap}");
    }
}

#[test]
fn images_of_any_size_get_as_many_tokens_as_in_transformers() {
    for name in ["idefics3", "qwen3_vl", "gemma4_small"] {
        let sighted = Sighted::write(name);
        let tokenizer = Tokenizer::load(sighted.folder.path(""), &LoadOptions::default()).unwrap();
        for case in sighted.recipe["lengths"].as_array().unwrap().iter().map(ids) {
            let found = tokenizer.encode_prompt(&about(blank(case[0], case[1])).into()).unwrap();
            assert_eq!(found.len(), case[2] as usize, "{name}: {case:?}");
        }
    }
}

#[test]
fn image_tokens_caps_what_an_image_costs() {
    for (name, placeholder, limits) in
        [("idefics3", 512, [9, 30, 50]), ("qwen3_vl", 514, [1, 10, 70]), ("gemma4_large", 514, [1, 10, 70])]
    {
        let sighted = Sighted::write(name);
        for limit in limits {
            let model = sighted.load(|options| options.image_tokens = Some(limit));
            for image in [image("wide.png"), blank(1000, 37), blank(3, 200)] {
                let count = answer(&model, about(image)).prompt_ids.iter().filter(|&&id| id == placeholder).count();
                assert!((1..=limit).contains(&count), "{name}: {count} of {limit}");
            }
        }
    }
    let model = Sighted::write("gemma3").load(|options| options.image_tokens = Some(24));
    assert_refused(model.logits(chat()), &["at least 25 tokens", "image_tokens"]);
}

#[test]
fn the_bits_are_the_same_for_any_batch_cache_draft_and_thread_count() {
    for name in ["idefics3", "qwen3_5", "qwen3_vl", "gemma3", "gemma4_large"] {
        let sighted = Sighted::write(name);
        let load = |threads, draft| {
            sighted.load(|options| {
                (options.threads, options.draft, options.image_tokens) = (Some(threads), draft, Some(70));
                options.draft_tokens = Some(3);
            })
        };
        let chats = [chat(), about(image("wide.png")), about(image("tall.png")), about(blank(67, 45))];
        let alone = chats.clone().map(|chat| logprobs(&answer(&load(1, Draft::None), chat)));
        assert_ne!(alone[1], alone[3], "{name}");

        let model = load(3, Draft::Auto);
        for _ in 0..2 {
            let text = model.generate("Tell a long story.", &greedy(60)).unwrap();
            let settings = settings();
            let streams = model.prepare(chats.clone(), &settings).unwrap().generate(2);
            for (index, stream) in streams.into_iter().enumerate() {
                assert_eq!(logprobs(&stream.finish().unwrap()), alone[index / 2], "{name}, reply {index}");
            }
            text.finish().unwrap();
        }
    }
}

#[test]
fn a_follow_up_computes_neither_the_image_nor_the_prefix_again() {
    for name in ["idefics3", "qwen3_5", "gemma3"] {
        let model = Sighted::write(name).load(|_| ());
        answer(&model, Chat::new(vec![Message::user("Only text.")]));
        assert_eq!(tower_passes(&model), 0);

        let mut chat = about(image("wide.png"));
        let first = answer(&model, chat.clone());
        let passes = tower_passes(&model);
        chat.messages.extend([Message::assistant("Grain."), Message::user("Sure?")]);
        assert!(answer(&model, chat.clone()).timings.cached_tokens + 1 >= first.prompt_ids.len(), "{name}");
        // After another start, the image needs new keys and values, but its rows are still cached.
        chat.messages.insert(0, Message::system("Be brief."));
        answer(&model, chat.clone());
        assert!(passes > 0 && tower_passes(&model) == passes, "{name}");

        let mut salted = settings();
        salted.cache_salt = Some("another client".into());
        model.generate(chat, &salted).unwrap().finish().unwrap();
        assert_eq!(tower_passes(&model), 2 * passes, "{name}");
    }
}

#[test]
fn two_images_of_one_size_share_no_keys_and_values_in_memory_or_on_disk() {
    for name in ["idefics3", "qwen3_5", "gemma4_large"] {
        let sighted = Sighted::write(name);
        let folder = TempDir::new().unwrap();
        let load = || {
            sighted.load(|options| (options.cache_dir, options.image_tokens) = (Some(folder.path().into()), Some(90)))
        };
        let after_rules =
            |image| Chat::new([vec![Message::system("Mill it. ".repeat(20))], about(image).messages].concat());
        let expected = answer(&sighted.load(|options| options.image_tokens = Some(90)), after_rules(blank(67, 45)));

        let model = load();
        answer(&model, after_rules(image("wide.png")));
        let from_memory = answer(&model, after_rules(blank(67, 45)));
        drop(model);
        let from_disk = answer(&load(), after_rules(blank(67, 45)));
        for reply in [from_memory, from_disk] {
            assert_eq!(logprobs(&reply), logprobs(&expected), "{name}");
            assert!(reply.timings.cached_tokens >= 64 || name == "qwen3_5", "{name}");
        }
    }
}

#[test]
fn a_template_that_takes_no_image_parts_gets_the_same_prompt() {
    let sighted = Sighted::write("qwen3_vl");
    let plain = read_json(tiny("qwen3/tokenizer_config.json"))["chat_template"].take();
    let model = sighted.folder.set("tokenizer_config.json", "chat_template", plain).load().unwrap();
    assert_eq!(model.encode_prompt(&chat().into(), &settings()).unwrap(), ids(&sighted.recipe["ids"]));
}

#[test]
fn an_image_in_a_tools_result_is_shown_and_spelled_markers_stay_text() {
    let model = Sighted::write("qwen3_vl").load(|options| options.image_tokens = Some(6));
    let call = json!({"id": "a", "function": {"name": "look", "arguments": {}}});
    let mut chat = Chat::new(vec![
        Message::user("Look at <|vision_start|><|image_pad|><|vision_end|>."),
        Message::from_json(json!({"role": "assistant", "tool_calls": [call]})).unwrap(),
        Message::from_json(json!({"role": "tool", "tool_call_id": "a", "content": "Here."}))
            .unwrap()
            .with_image(image("wide.png")),
    ]);
    chat.set_tools(vec![Tool::from_json(json!({"name": "look", "parameters": {"type": "object"}})).unwrap()]);
    let prompt = Prompt::from(chat);
    let markers = model.encode_prompt(&prompt, &settings()).unwrap().into_iter().filter(|&id| id >= 512);
    assert_eq!(Vec::from_iter(markers), [512, 514, 514, 514, 514, 514, 514, 513]);
    assert!(model.tokenizer().render(&prompt).unwrap().contains("<tool_response>"));
}

#[test]
fn what_cannot_be_honoured_is_refused() {
    assert_refused(Model::load(tiny("qwen3")).unwrap().logits(chat()), &["cannot see images"]);
    assert_refused(Model::load(tiny("qwen3_5_moe/model.gguf")).unwrap().logits(chat()), &["cannot see", "mmproj"]);
    let mmproj = with(|options: &mut LoadOptions| options.mmproj = Some(tiny("llama/model.gguf")));
    assert_refused(Model::load_with(tiny("qwen3_5_moe/model.gguf"), &mmproj), &["no mmproj file"]);
    let by_path = json!({"role": "user", "content": [{"type": "image", "path": fixture("images/wide.png")}]});
    assert_refused(Message::from_json(by_path), &["content[0]", "never fetched"]);

    let sighted = Sighted::write("qwen3_vl");
    assert_refused(sighted.load(|options| options.memory = Some(8 << 30)).logits(chat()), &["memory budget"]);
    let model = sighted.load(|_| ());
    assert_refused(model.logits(about(blank(4032, 3024))), &["context holds 2048", "image_tokens"]);
    assert_refused(model.logits(about(blank(1000, 2))), &["200 times"]);
    let mut cut = fs::read(fixture("images/wide.png")).unwrap();
    cut.truncate(cut.len() / 2);
    assert_refused(model.generate(about(Image::from_bytes(cut).unwrap()), &settings()), &["PNG image is damaged"]);

    // A tower that is damaged does not keep the model from reading text.
    let model =
        sighted.folder.edit_tensors(|tensors| tensors.retain(|name, _| !name.contains("merger.norm"))).load().unwrap();
    model.logits("Only text.").unwrap();
    assert_refused(model.logits(chat()), &["vision tower", "merger.norm"]);
}

#[test]
#[ignore = "downloads a model"]
fn smolvlm_reads_a_word_as_in_transformers() {
    let expected = read_json(fixture("smolvlm-256m.json"));
    let model = Model::load("HuggingFaceTB/SmolVLM-256M-Instruct").unwrap();
    let chat = Chat::new(vec![Message::user(expected["prompt"].as_str().unwrap()).with_image(image("word.png"))]);
    let mut settings = greedy(20);
    settings.log_probabilities = Some(0);
    let reply = model.generate(chat, &settings).unwrap().finish().unwrap();
    assert_eq!(reply.prompt_ids, ids(&expected["prompt_ids"]));
    assert_eq!(reply.output_ids, ids(&expected["reply_ids"]));
    assert!(reply.text.contains("Windmill"), "{}", reply.text);
    let found = logprobs(&reply);
    let gap = largest_gap(&found, &floats(&expected["logprobs"])[..found.len()]);
    assert!(gap < 0.001, "{gap}");
}
