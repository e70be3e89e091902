//! Quantized folders, as MLX, AutoAWQ, AutoGPTQ, compressed-tensors, Transformers and ModelOpt pack them.

use serde_json::json;
use tokenmill::{LoadOptions, Prompt, Quant};
use tokenmill_core::{Batch, Limits, PlanRunner, ReferenceDevice, Runner, SeqState};
use tokenmill_models::Source;

use crate::*;

pub fn folder(name: &str) -> PathBuf {
    fixture("quantized").join(name)
}

pub fn options() -> LoadOptions {
    with(|options: &mut LoadOptions| options.tokenizer = Some(folder("tokenizer.json")))
}

/// The prompt, and each folder with its logits.
pub fn golden() -> (Vec<u32>, Vec<(PathBuf, Vec<f32>)>) {
    let golden = read_json(folder("golden.json"));
    let cases = golden["last_logits"].as_object().unwrap().iter();
    let cases = Vec::from_iter(cases.map(|(name, logits)| (folder(name), floats(logits))));
    assert_eq!(cases.len(), 20);
    (ids(&golden["prompt_ids"]), cases)
}

#[test]
fn every_format_is_read_without_loss() {
    let (prompt, cases) = golden();
    for (path, expected) in cases {
        let model = Source::open(&path).unwrap().architecture(None).unwrap();
        assert!(model.warnings.is_empty(), "{path:?}: {:?}", model.warnings);
        assert!(model.plan.weights().iter().any(|weight| !weight.dtype().is_float()), "{path:?}");
        let limits = Limits { rows: 32, output_rows: 1, sequences: 1, context: 64, pages: 1, ..Limits::default() };
        let limits = Limits {
            vocabulary: 64,
            seq_states: 1,
            is_recurrent: true,
            input_embed_width: model.sizes.width,
            ..limits
        };
        let mut batch = Batch::default();
        batch.push_with_state(0, &prompt, &[0], 1, SeqState::default());
        let mut runner = PlanRunner::on(&ReferenceDevice::default(), &model.plan, limits).unwrap();
        // What remains comes from the 16 bits of the KV cache.
        let gap = largest_gap(runner.step(&batch).unwrap(), &expected);
        assert!(gap < 0.005, "{path:?}: {gap}");
    }
}

#[test]
fn every_format_runs_with_the_same_bits_on_any_threads_and_when_streamed() {
    let (prompt, cases) = golden();
    for (path, expected) in cases {
        let [one, three] = [1, 3].map(|threads| {
            let mut options = options();
            options.threads = Some(threads);
            Model::load_with(&path, &options).unwrap().logits(Prompt::Ids(prompt.clone())).unwrap()
        });
        // The kernels round activations to 8 bits.
        let gap = largest_gap(&one, &expected);
        assert!(gap < 0.12 && one == three, "{path:?}: {gap}");
        streamed::assert_same_bits(&path, None);
    }
}

#[test]
fn schemes_that_are_unknown_or_damaged_are_refused_by_name() {
    let cases = [
        ("awq", "/quant_method", json!("bitsandbytes"), "bitsandbytes"),
        ("awq", "/version", json!("gemv"), "gemv"),
        ("awq", "/bits", json!(3), "bits"),
        ("awq", "/group_size", json!(64), "scales"),
        ("gptq", "/bits", json!("four"), "bits"),
        ("gptq", "/bits", json!(8), "proj"),
        ("gptq", "/group_size", json!(48), "group_size"),
        ("compressed-int4", "/format", json!("marlin-24"), "marlin-24"),
        ("compressed-int4", "/config_groups/group_0/weights/symmetric", json!(false), "weight_zero_point"),
        ("compressed-int4", "/config_groups/group_0/weights/num_bits", json!(8), "weight_shape"),
        ("fp8-blocks-moe", "/fmt", json!("e5m2"), "e5m2"),
        ("fp8-blocks-moe", "/weight_block_size", json!([16, 64]), "weight_scale_inv"),
        ("gptq", "", Value::Null, "quantization_config"),
    ];
    for (name, pointer, value, cause) in cases {
        let mut settings = read_json(folder(name).join("config.json"))["quantization_config"].take();
        *settings.pointer_mut(pointer).unwrap() = value;
        let copy = Copy::of_folder(&folder(name)).set("config.json", "quantization_config", settings);
        assert_refused(Model::load_with(copy.0.path(), &options()), &[cause]);
    }
    for (settings, cause) in
        [(json!({"bits": 7, "group_size": 32}), "bits"), (json!({"bits": 8, "group_size": 32}), "scales")]
    {
        let copy = Copy::of_folder(&folder("mlx-tied")).set("config.json", "quantization", settings);
        assert_refused(Model::load_with(copy.0.path(), &options()), &[cause]);
    }
    let mut requantizing = options();
    requantizing.quant = Some(Quant::Q4K);
    assert_refused(Model::load_with(folder("awq"), &requantizing), &["already quantized"]);
}

#[test]
fn a_module_with_a_missing_or_stray_part_is_refused() {
    let module = "model.layers.0.self_attn.o_proj";
    let refused = |name: &str, cause: &str, change: &dyn Fn(&mut Tensors)| {
        let copy = Copy::of_folder(&folder(name)).edit_tensors(change);
        assert_refused(Model::load_with(copy.0.path(), &options()), &[module, cause]);
    };
    for (name, part) in [
        ("mlx-tied", "biases"),
        ("awq", "qzeros"),
        ("gptq-desc_act", "g_idx"),
        ("compressed-nvfp4", "weight_global_scale"),
        ("modelopt-nvfp4-moe", "weight_scale_2"),
        ("fp8-blocks-moe", "weight_scale_inv"),
    ] {
        refused(name, "missing", &|tensors| drop(tensors.remove(&format!("{module}.{part}")).unwrap()));
    }
    refused("gptq-desc_act", "g_idx", &|tensors| tensors.get_mut(&format!("{module}.g_idx")).unwrap().2[0] = 9);
    refused("awq", "pre_quant_scale", &|tensors| {
        tensors.insert(format!("{module}.pre_quant_scale"), tensors["model.norm.weight"].clone());
    });
}

#[test]
fn the_settings_of_single_modules_are_checked_too() {
    let gptq = json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"+:.*mlp.*": {"bits": 5}}});
    let layers = json!({"model.layers.0.mlp.up_proj": {"quant_algo": "W4A8_AWQ"}});
    let modelopt = json!({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers});
    for (settings, cause) in [(gptq, "mlp.*.bits` is 5"), (modelopt, "W4A8_AWQ")] {
        let copy = Copy::of_folder(&folder("gptq")).set("config.json", "quantization_config", settings);
        assert_refused(tokenmill_models::check_quantization(copy.0.path()), &[cause]);
    }
}

#[test]
fn a_stale_index_gives_way_to_a_whole_set_of_shards() {
    let index =
        json!({"weight_map": {"a": "model-00001-of-00005.safetensors", "b": "model-00005-of-00005.safetensors"}});
    let copy = Copy::of_folder(&folder("mlx-tied"))
        .edit("model.safetensors.index.json", |bytes| *bytes = index.to_string().into());
    let logits = |path: &Path| Model::load_with(path, &options())?.logits(Prompt::Ids(vec![1, 2]));
    fs::rename(copy.path("model.safetensors"), copy.path("model-00001-of-00002.safetensors")).unwrap();
    assert_refused(logits(copy.0.path()), &["is missing"]);
    fs::rename(copy.path("model-00001-of-00002.safetensors"), copy.path("model-00001-of-00001.safetensors")).unwrap();
    assert_eq!(logits(copy.0.path()).unwrap(), logits(&folder("mlx-tied")).unwrap());
}

#[test]
fn k_quant_mixes_have_the_types_that_llama_quantize_gives() {
    let types = |name: &str, quant| {
        let model = Source::open(&tiny(name)).unwrap().architecture(Some(quant)).unwrap();
        Vec::from_iter(model.plan.weights().iter().map(|weight| weight.dtype().to_string())).join(" ")
    };
    // The tied embedding, and then query, key, value, output, gate, up and down in each of two layers.
    let mix = "Q6_K Q4_K Q4_K Q4_K Q4_K Q4_K Q4_K Q4_K Q4_K Q4_K Q6_K Q4_K Q4_K Q4_K Q6_K";
    assert_eq!(types("qwen2", Quant::Q4K), mix);
    assert_eq!(types("qwen2", Quant::Q5K), mix.replace("Q4_K", "Q5_K"));
    assert_eq!(types("qwen2", Quant::Q6K), mix.replace("Q4_K", "Q6_K"));
    // Rows of 64 and 96 values are not whole super-blocks.
    assert_eq!(types("llama", Quant::Q4K), mix.replace("Q4_K", "Q5_0").replace("Q6_K", "Q8_0") + " Q8_0");
}
