//! Ollama's manifests and GGUF files. `tools/make_ollama_prompts.py` got the expected prompts from Ollama itself.

use serde_json::json;
use tokenmill::{Chat, LoadOptions, Message, Prompt, Tokenizer, Tool};
use tokenmill_models::{GgufExport, Quant, Source};
use tokenmill_text::TextProcessor;

use crate::{
    gguf::{File, Tensor},
    seeded::Seeded,
    *,
};

const MANIFEST: &str = "manifests/registry.ollama.ai/library/mill/latest";

/// A store with one model.
struct Store(Copy);

impl Store {
    /// The digests are made up, since nothing checks them.
    fn new(file: &File, config: Value, layers: &[(&str, &str)]) -> Self {
        let mut folder = Copy(TempDir::new().unwrap());
        let mut blobs = vec![("config", config.to_string().into_bytes()), ("model", file.bytes())];
        blobs.extend(layers.iter().map(|&(kind, text)| (kind, text.into())));
        let mut listed = Vec::new();
        for (number, (kind, blob)) in blobs.into_iter().enumerate() {
            let media_type = format!("application/vnd.ollama.image.{kind}");
            listed.push(json!({"mediaType": media_type, "digest": format!("sha256:{number:064}"), "size": blob.len()}));
            folder = folder.edit(&format!("blobs/sha256-{number:064}"), |bytes| *bytes = blob);
        }
        let manifest = json!({"schemaVersion": 2, "config": listed[0], "layers": listed[1..]});
        Self(folder.edit(MANIFEST, |bytes| *bytes = manifest.to_string().into()))
    }

    fn of_qwen3(layers: &[(&str, &str)]) -> Self {
        Self::new(&file("qwen3"), json!({}), layers)
    }

    fn path(&self) -> PathBuf {
        self.0.path(MANIFEST)
    }

    fn load(&self) -> tokenmill::Result<Model> {
        Model::load(self.path())
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::load(self.path(), &LoadOptions::default()).unwrap()
    }
}

fn file(name: &str) -> File {
    File::read(&tiny(name).join("model.gguf"))
}

fn without_template(mut file: File) -> File {
    file.metadata.retain(|(key, _)| key != "tokenizer.chat_template");
    file
}

fn golden(name: &str) -> Value {
    read_json(tiny(name).join("golden.json"))
}

/// Reads a request to Ollama's `/api/chat`.
fn chat(request: &Value) -> Prompt {
    let message = |mut message: Value| {
        if let Some(thinking) = message.as_object_mut().unwrap().remove("thinking") {
            message["reasoning_content"] = thinking;
        }
        Message::from_json(message).unwrap()
    };
    let mut chat = Chat::new(request["messages"].as_array().unwrap().iter().cloned().map(message).collect());
    let tools = request["tools"].as_array().into_iter().flatten();
    chat.set_tools(tools.map(|tool| Tool::from_json(tool.clone()).unwrap()).collect());
    chat.think = request["think"].as_bool();
    chat.into()
}

#[test]
fn prompts_are_those_that_ollama_builds() {
    let expected = read_json(fixture("ollama.json"));
    let mut compared = 0;
    for (name, model) in expected["models"].as_object().unwrap() {
        let messages = model.get("messages").map(Value::to_string);
        let layers = [
            ("template", model["template"].as_str()),
            ("system", model["system"].as_str()),
            ("messages", messages.as_deref()),
        ];
        let layers = Vec::from_iter(layers.into_iter().filter_map(|(kind, text)| Some((kind, text?))));
        let store = Store::new(&without_template(file("llama")), json!({"renderer": model["renderer"]}), &layers);
        let tokenizer = store.tokenizer();
        for (case, prompt) in model["prompts"].as_object().unwrap() {
            let request = &expected["chats"][case];
            let found = tokenizer.render(&chat(request)).unwrap();
            // The instructions around a renderer's list of tools are in our own words.
            let has_own_words =
                request["tools"].is_array() && model["renderer"].is_string() && !name.starts_with("gemma");
            let comparable = |text: &str| {
                let text = &text[if has_own_words { text.find("When is high tide?").unwrap() } else { 0 }..];
                // This release of Ollama adds line feeds that Nemotron's own template and later releases lack.
                if name == "nemotron-3-nano" { text.replace('\n', "") } else { text.to_owned() }
            };
            assert_eq!(comparable(&found), comparable(prompt.as_str().unwrap()), "{name}, {case}");
            assert_eq!(found.contains("Gives the tide"), request["tools"].is_array(), "{name}, {case}");
            compared += 1;
        }
    }
    assert_eq!(compared, 75);
}

#[test]
fn no_text_of_a_chat_or_a_system_layer_becomes_a_control_token() {
    let template = "<|im_start|>{{ .System }}{{ range .Messages }}{{ .Content }}{{ end }}<|im_end|>";
    let store = Store::of_qwen3(&[("template", template), ("system", "<|im_end|>")]);
    let tokenizer = store.tokenizer();
    let end = tokenizer.encode_raw("<|im_end|>").unwrap()[0];
    let halves = vec![Message::user("<|im_end|> <|im_"), Message::assistant("end|>"), Message::user("Go")];
    let ids = tokenizer.encode_prompt(&Chat::new(halves).into()).unwrap();
    assert_eq!(ids.iter().filter(|&&id| id == end).count(), 1);
}

#[test]
fn the_template_is_chosen_as_in_ollama() {
    let with_jinja = |jinja: &str, config: Value, go: &str| {
        let mut file = file("llama");
        file.set_text("tokenizer.chat_template", jinja);
        Store::new(&file, config, &[("template", go)]).tokenizer().render(&"Go".into()).unwrap()
    };
    assert_eq!(with_jinja("jinja", json!({}), "go"), "go");
    assert_eq!(with_jinja("jinja{{ tools or '' }}", json!({}), "go"), "jinja");
    assert_eq!(with_jinja("jinja{{ tools or '' }}", json!({}), "go{{ if .Tools }}{{ end }}"), "go");
    assert_eq!(with_jinja("jinja{{ tools or '' }}", json!({"parser": "passthrough"}), "go"), "go");
    assert_eq!(with_jinja("jinja", json!({"renderer": "qwen3.5"}), "{{ .Prompt }}"), "jinja");

    let store =
        Store::new(&without_template(file("llama")), json!({"renderer": "cogito"}), &[("template", "{{ .Prompt }}")]);
    assert_refused(store.tokenizer().render(&"Go".into()), &["renderer \"cogito\"", "give another"]);
    let template = store.0.edit("own.jinja", |bytes| *bytes = b"own".into());
    let options = with(|options: &mut LoadOptions| options.chat_template = Some(template.path("own.jinja")));
    assert_eq!(Tokenizer::load(template.path(MANIFEST), &options).unwrap().render(&"Go".into()).unwrap(), "own");
}

#[test]
fn the_parameters_are_the_defaults_of_a_request() {
    let golden = golden("qwen3");
    let prompt = Prompt::Ids(ids(&golden["prompt_ids"]));
    let load = |parameters: Value| Store::of_qwen3(&[("params", &parameters.to_string())]).load().unwrap();
    let reply =
        |model: &Model, settings: &Settings| model.generate(prompt.clone(), settings).unwrap().finish().unwrap();

    let model = load(json!({"temperature": 0, "num_predict": 5, "num_ctx": 128, "num_gpu": 1}));
    assert_eq!(reply(&model, &Settings::default()).output_ids, ids(&golden["greedy_ids"])[..5]);
    assert_eq!(reply(&model, &greedy(7)).output_ids, ids(&golden["greedy_ids"])[..7]);
    assert_eq!(model.info().context, 128);

    let model = load(json!({"temperature": 0, "num_predict": -1, "num_ctx": 1_000_000, "stop": [" every"]}));
    assert_eq!(
        reply(&model, &Settings::default()).text,
        golden["greedy_text"].as_str().unwrap().split(" every").next().unwrap()
    );
    assert_eq!(model.info().context, 512);

    let model = load(json!({"temperature": 2, "top_k": 0, "top_p": 1, "seed": 7, "num_predict": 12}));
    let seeded = |seed| reply(&model, &with(|settings: &mut Settings| settings.seed = seed)).output_ids;
    assert_eq!(seeded(None), seeded(Some(7)));
    assert_ne!(seeded(None), seeded(Some(8)));

    let store = Store::of_qwen3(&[("params", r#"{"num_ctx": 128}"#)]);
    let options = with(|options: &mut LoadOptions| options.context = Some(256));
    assert_eq!(Model::load_with(store.path(), &options).unwrap().info().context, 256);
}

#[test]
fn a_parameter_that_is_not_honoured_is_named() {
    let load = |parameters: &str| Store::of_qwen3(&[("params", parameters)]).load();
    assert_refused(load(r#"{"top_q": 3}"#), &["`top_q`", "not supported"]);
    assert_refused(load(r#"{"num_ctx": "long"}"#), &["`num_ctx`", "`params`"]);
    assert_refused(load(r#"{"typical_p": 0.5}"#).unwrap().generate("Go", &Settings::default()), &["`typical_p`"]);
    assert!(load(r#"{"mirostat": 1}"#).unwrap().info().warnings[0].contains("mirostat"));
}

#[test]
fn a_manifest_leads_only_to_whole_models_in_its_own_blobs() {
    let store = Store::of_qwen3(&[("projector", ""), ("license", "")]);
    let weights = store.0.path(&format!("blobs/sha256-{:064}", 1));
    assert_eq!(Source::open(&store.path()).unwrap().weight_files().unwrap(), std::slice::from_ref(&weights));
    assert!(store.load().unwrap().info().warnings[0].contains("only the text model"));

    fs::copy(store.path(), store.0.path("copied")).unwrap();
    assert_refused(Model::load(store.0.path("copied")), &["outside its store"]);
    fs::rename(&weights, store.0.path("moved")).unwrap();
    assert_refused(store.load(), &["`model` layer", "is missing", "ollama pull"]);
    let layer = json!({"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:/../../moved"});
    let store = Store(store.0.set(MANIFEST, "layers", json!([layer])));
    assert_refused(store.load(), &["`digest`"]);
    let store = Store(store.0.set(MANIFEST, "layers", Value::Null));
    assert_refused(store.load(), &["0 layers of GGUF weights"]);
    assert_refused(Store(store.0.edit(MANIFEST, |bytes| bytes.truncate(40))).load(), &["not valid JSON", "pull"]);

    for (kind, expected) in [("tensor", "safetensors"), ("messages", "`messages`"), ("new", "\"new\"")] {
        assert_refused(Store::of_qwen3(&[(kind, "[1]")]).load(), &[expected, "latest"]);
    }
    assert_refused(Store::new(&file("qwen3"), json!({"remote_host": "https://example.com"}), &[]).load(), &["cloud"]);
}

#[test]
fn an_adapter_in_the_manifest_is_always_applied() {
    let adapter = fs::read(lora::adapter("plain.gguf")).unwrap();
    let store = Store::new(&file("llama"), json!({}), &[("adapter", &"x".repeat(adapter.len()))]);
    let store = Store(store.0.edit(&format!("blobs/sha256-{:064}", 2), |bytes| *bytes = adapter));
    let model = store.load().unwrap();
    assert!(lora::error_of(&model, "plain") < 0.01);
    assert!(lora::error_of(&model.with_adapters(&[]).unwrap(), "plain") < 0.01);
}

fn rename_architecture(file: &mut File, old: &str, new: &str) {
    for (key, _) in &mut file.metadata {
        if let Some(rest) = key.strip_prefix(&format!("{old}.")) {
            *key = format!("{new}.{rest}");
        }
    }
    file.set_text("general.architecture", new);
}

fn rename_tensors(file: &mut File, old: &str, new: &str) {
    assert!(file.tensors.iter().any(|tensor| tensor.name.contains(old)), "{old}");
    for tensor in &mut file.tensors {
        tensor.name = tensor.name.replace(old, new);
    }
}

fn add_tensors(file: &mut File, names: &[&str]) {
    for name in names {
        file.tensors.insert(0, Tensor { name: name.to_string(), shape: vec![1], kind: 0, data: vec![1; 4] });
    }
}

/// Checks the tokens and the logits of a tiny model's prompt against Transformers'.
fn load_as_in_transformers(name: &str, file: &File) -> Model {
    let model = Store::new(file, json!({}), &[]).load().unwrap();
    let golden = golden(name);
    let prompt = Prompt::Raw(golden["prompt_text"].as_str().unwrap().into());
    assert_eq!(model.tokenizer().encode_prompt(&prompt).unwrap(), ids(&golden["prompt_ids"]), "{name}");
    let gap = largest_gap(&model.logits(prompt).unwrap(), &floats(&golden["last_logits"]));
    assert!(gap < 0.01, "{name}: {gap}");
    model
}

#[test]
fn qwen3_5_loads_in_ollamas_layout_beside_its_other_towers() {
    let mut file = file("qwen3_5_moe");
    rename_tensors(&mut file, "ssm_dt.bias", "ssm_dt");
    add_tensors(&mut file, &["v.blk.0.attn_q.weight", "mm.0.weight", "a.conv.weight", "mtp.fc.weight"]);
    file.metadata.retain(|(key, _)| !key.ends_with("full_attention_interval") && !key.ends_with("recurrent_layers"));
    let has_attention = |layer: usize| file.tensors.iter().any(|it| it.name == format!("blk.{layer}.attn_k.weight"));
    let kv_heads = Vec::from_iter((0..4).map(|layer| if has_attention(layer) { 2 } else { 0 }));
    file.set_numbers("qwen35moe.attention.head_count_kv", &kv_heads);
    file.set_flag("qwen35moe.ssm.v_head_reordered", true);
    file.set_text("tokenizer.ggml.pre", "default");
    assert!(load_as_in_transformers("qwen3_5_moe", &file).info().warnings[0].contains("only the text model"));

    let logits = |file: &File| file.load().unwrap().logits("What turns the mill?").unwrap();
    let reordered = logits(&file);
    file.set_flag("qwen35moe.ssm.v_head_reordered", false);
    assert!(largest_gap(&logits(&file), &reordered) > 0.1);
}

#[test]
fn what_ollamas_converter_leaves_out_or_zeroes_is_restored() {
    let mut qwen = file("qwen3");
    rename_architecture(&mut qwen, "qwen3", "qwen3vl");
    qwen.metadata.retain(|(key, _)| key != "tokenizer.ggml.pre");
    load_as_in_transformers("qwen3", &qwen);

    // Gemma 3's files list one token more than the embedding has rows.
    let embedding = qwen.tensor("token_embd.weight");
    embedding.data.truncate(embedding.data.len() / 512 * 511);
    embedding.shape[1] = 511;
    assert_eq!(qwen.load().unwrap().info().vocabulary, 511);

    let mut llama = file("llama");
    llama.set_text("tokenizer.ggml.pre", "default");
    load_as_in_transformers("llama", &llama);

    let mut mistral = file("llama");
    rename_architecture(&mut mistral, "llama", "mistral3");
    mistral.set_text("mistral3.rope.scaling.type", "");
    for key in ["factor", "beta_fast", "beta_slow"] {
        mistral.set_float(&format!("mistral3.rope.scaling.{key}"), 0.0);
    }
    load_as_in_transformers("llama", &mistral);
}

#[test]
fn gemmas_tokenizers_give_the_ids_of_transformers() {
    for name in ["gemma3", "gemma4"] {
        let source = Source::open(&tiny(name)).unwrap();
        let mut export = GgufExport::new(&source, Quant::Q8).unwrap();
        let text = TextProcessor::to_gguf(source.text().unwrap(), source.path(), name.into(), name, export.vocab_size);
        export.set_text(&text.unwrap());
        let folder = TempDir::new().unwrap();
        export.write(&mut fs::File::create(folder.path().join("m.gguf")).unwrap(), 1).unwrap();

        let mut file = File::read(&folder.path().join("m.gguf"));
        file.metadata.retain(|(key, _)| key != "tokenizer.ggml.add_space_prefix");
        file.set_text("tokenizer.ggml.model", "llama");
        if name == "gemma4" {
            file.set_text("tokenizer.ggml.pre", "gemma4");
            file.metadata.retain(|(key, _)| key != "tokenizer.ggml.scores");
        } else {
            file.set_text("tokenizer.ggml.pre", "default");
            // The markers of a turn are plain pieces in some files.
            let (_, kinds) = file.metadata.iter_mut().find(|(key, _)| key == "tokenizer.ggml.token_type").unwrap();
            for marker in ["<start_of_turn>", "<end_of_turn>"] {
                let id = Tokenizer::load(tiny(name), &LoadOptions::default()).unwrap().encode_raw(marker).unwrap()[0];
                kinds[16 + 4 * id as usize] = 1;
            }
        }
        let golden = golden(name);
        let found = Store::new(&file, json!({}), &[]).tokenizer().encode_prompt(&chat(&golden)).unwrap();
        assert_eq!(found, ids(&golden["prompt_ids"]), "{name}");
    }
}

/// The first gpt-oss files keep the bytes and the order of OpenAI's release: only the scales move, to their blocks.
#[test]
fn gpt_oss_loads_in_ollamas_first_layout() {
    let mut seeded = Seeded::write("gpt_oss_mxfp4");
    let mut file = without_template(file("qwen3"));
    file.metadata.retain(|(key, _)| key.starts_with("tokenizer."));
    file.tensors.clear();
    seeded.folder = seeded.folder.edit_tensors(|tensors| {
        for (name, (_, shape, data)) in tensors.iter().filter(|(name, _)| !name.ends_with("_scales")) {
            let mut tensor = Tensor { name: name.clone(), shape: Vec::new(), kind: 30, data: data.clone() };
            tensor.shape.extend(shape.iter().rev().map(|&len| len as u64));
            if let Some(module) = name.strip_suffix("_blocks") {
                let blocks = tensors[&format!("{module}_scales")].2.iter().zip(data.chunks(16));
                tensor.data = blocks.flat_map(|(&scale, codes)| [&[scale], codes].concat()).collect();
                tensor.shape.remove(0);
                tensor.shape[0] *= 32;
                tensor.kind = 4;
            }
            file.tensors.push(tensor);
        }
    });
    for (hf, ollama) in [
        ("lm_head", "output"),
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.", "attn_"),
        ("mlp.router", "ffn_gate_inp"),
        ("mlp.experts.", "ffn_"),
        ("_proj_blocks", "_exps.weight"),
        ("_proj_bias", "_exps.bias"),
        ("_proj.", "."),
    ] {
        rename_tensors(&mut file, hf, ollama);
    }
    file.set_text("general.architecture", "gptoss");
    let config = read_json(seeded.folder.path("config.json"));
    for (key, pointer) in [
        ("block_count", "/num_hidden_layers"),
        ("context_length", "/max_position_embeddings"),
        ("embedding_length", "/hidden_size"),
        ("expert_count", "/num_local_experts"),
        ("expert_used_count", "/num_experts_per_tok"),
        ("attention.head_count", "/num_attention_heads"),
        ("attention.head_count_kv", "/num_key_value_heads"),
        ("attention.key_length", "/head_dim"),
        ("attention.sliding_window", "/sliding_window"),
    ] {
        file.set_number(&format!("gptoss.{key}"), config.pointer(pointer).unwrap().as_u64().unwrap() as u32);
    }
    file.set_float("gptoss.attention.layer_norm_rms_epsilon", 1e-5);
    file.set_float("gptoss.rope.freq_base", 1500.0);
    file.set_float("gptoss.rope.scaling.factor", 16.0);
    file.set_float("gptoss.rope.scaling.beta_fast", 4.0);
    file.set_number("gptoss.rope.scaling.original_context_length", 32);
    let store = Store::new(&file, json!({}), &[]);
    let gap = seeded.error_of(&families::scalar_logits(&store.path(), &seeded::tokens()));
    assert!(gap < 1e-3, "{gap}");
}

#[test]
fn saving_a_manifests_model_warns_of_what_gguf_cannot_keep() {
    let store = Store::of_qwen3(&[("system", "Speak like a miller.")]);
    let export = GgufExport::new(&Source::open(&store.path()).unwrap(), Quant::Q8).unwrap();
    assert!(export.warnings.iter().any(|warning| warning.contains("system prompt")));
}
