//! The families whose tiny models are not stored, but written from a seed. `tools/make_seeded_models.py` made their
//! recipes, and got Transformers' logits for the same weights.

use std::{collections::BTreeMap, thread};

use safetensors::Dtype;
use serde_json::json;
use tokenmill::{Draft, Kv, LoadOptions, Logprobs, Prompt, Quant};
use tokenmill_cpu::CpuDevice;

use crate::*;

/// The largest error that has been measured is 0.002.
const TOLERANCE: f32 = 0.005;

pub fn names() -> Vec<String> {
    let stem = |path: PathBuf| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let names = Vec::from_iter(fixture("seeded").read_dir().unwrap().map(|entry| stem(entry.unwrap().path())));
    assert_eq!(names.len(), 20);
    names
}

/// The tokens for which a recipe has logits.
pub fn tokens() -> Vec<u32> {
    (0..90).map(|i| 20 + (7 * i * i + 3 * i) % 467).collect()
}

/// The top byte of SplitMix64's output, for a counter that is made of the three numbers.
fn random_byte(seed: u64, tensor: u64, index: u64) -> f64 {
    let z = (seed << 48 | tensor << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (z >> 56) as f64
}

type ShapeAndRange = (Vec<usize>, f64, f64);

/// The folder of a tiny model, with the config and the weights of a recipe.
pub fn write_weights(recipe: &Value, base: &str) -> Copy {
    let seed = recipe["seed"].as_u64().unwrap();
    let listed: BTreeMap<String, ShapeAndRange> = serde_json::from_value(recipe["tensors"].clone()).unwrap();
    let draw = |((name, (shape, least, most)), tensor): ((String, ShapeAndRange), u64)| {
        let count = shape.iter().product::<usize>() as u64;
        let values = (0..count).map(|index| least + (most - least) * random_byte(seed, tensor, index) / 255.0);
        let (dtype, bytes) = if name.ends_with("_blocks") || name.ends_with("_scales") {
            (Dtype::U8, values.map(|value| value.round_ties_even() as u8).collect())
        } else {
            (Dtype::BF16, values.flat_map(|value| half::bf16::from_f32(value as f32).to_le_bytes()).collect())
        };
        (name, (dtype, shape, bytes))
    };
    Copy::of(base)
        .edit("config.json", |bytes| *bytes = recipe["config"].as_str().unwrap().into())
        .edit_tensors(|tensors| *tensors = listed.into_iter().zip(0..).map(draw).collect())
}

pub struct Seeded {
    pub folder: Copy,
    /// The first few logits after each of the [`tokens`].
    logits: Vec<Vec<f32>>,
}

impl Seeded {
    pub fn write(name: &str) -> Self {
        let recipe = read_json(fixture("seeded").join(format!("{name}.json")));
        let folder = write_weights(&recipe, "qwen3");
        Self { folder, logits: serde_json::from_value(recipe["logits"].clone()).unwrap() }
    }

    pub fn load(&self, change: impl FnOnce(&mut LoadOptions)) -> Model {
        Model::load_with(self.folder.path(""), &with(change)).unwrap()
    }

    /// The largest error in rows of logits, the last of which follows the last token.
    pub fn error_of(&self, rows: &[Vec<f32>]) -> f32 {
        let expected = &self.logits[self.logits.len() - rows.len()..];
        let gaps = rows.iter().zip(expected).map(|(found, expected)| largest_gap(&found[..expected.len()], expected));
        gaps.max_by(f32::total_cmp).unwrap()
    }

    /// The largest error in a prefill and the 20 decode steps after it.
    pub fn largest_error(&self, model: &Model) -> f32 {
        let tokens = [tokens(), vec![0]].concat();
        self.error_of(&steps::logits(model, &tokens[..70], &tokens[70..]))
    }
}

#[test]
fn seeded_models_match_transformers_on_the_scalar_device_and_on_every_kernel_path() {
    for name in names() {
        let seeded = Seeded::write(&name);
        let gap = seeded.error_of(&families::scalar_logits(&seeded.folder.path(""), &tokens()));
        assert!(gap < 1e-3, "{name}: {gap}");
        // The kernels round the inputs of quantized weights, and the BF16 path those of BF16 ones. Either may overturn
        // the choice of an expert.
        if name.ends_with("mxfp4") {
            continue;
        }
        for kernels in CpuDevice::kernel_names().into_iter().filter(|kernels| !kernels.ends_with("bf16")) {
            let gap = seeded.largest_error(&seeded.load(|options| options.kernels = Some(kernels.into())));
            assert!(gap < TOLERANCE, "{name} on {kernels}: {gap}");
        }
    }
}

#[test]
fn quantized_weights_and_a_q8_kv_cache_stay_close() {
    // In Transformers, rounding the weights to Q8_0 alone gives errors of up to 0.12. We round the inputs too.
    let cases = ["gpt_oss", "deepseek_v3", "granitemoehybrid", "qwen4"]
        .into_iter()
        .flat_map(|name| [(name, Some(Quant::Q8), Kv::F16, 0.25), (name, None, Kv::Q8, 0.1)]);
    for (name, quant, kv, tolerance) in cases.chain([("gpt_oss_mxfp4", None, Kv::F16, 0.06)]) {
        let seeded = Seeded::write(name);
        let model = seeded.load(|options| (options.quant, options.kv) = (quant, kv));
        // Some tokens get another expert or block, so this takes the median.
        let error_after = |len: usize| {
            let expected = &seeded.logits[len - 1];
            largest_gap(&model.logits(Prompt::Ids(tokens()[..len].to_vec())).unwrap()[..expected.len()], expected)
        };
        let mut errors = Vec::from_iter((1..90).step_by(4).map(error_after));
        errors.sort_by(f32::total_cmp);
        assert!(errors[errors.len() / 2] < tolerance, "{name} with {quant:?} and {kv:?}: {errors:?}");
    }
}

#[test]
fn a_seed_gives_the_same_bits_alone_and_with_a_crowd_a_cache_or_drafts() {
    // Some prompts continue others. They repeat themselves, so that n-grams are drafted.
    let prompt = |seed: u32| Prompt::Ids((0..30 + seed * 95).map(|i| i % 7 * 31 + seed % 2 * (i / 110)).collect());
    let reply = |model: &Model, seed: u32| -> Vec<Logprobs> {
        let settings = with(|settings: &mut Settings| {
            settings.temperature = Some(1.0);
            settings.seed = Some(seed.into());
            settings.max_tokens = Some(15);
            settings.ignore_eos = true;
            settings.log_probabilities = Some(2);
            settings.logit_bias = vec![(0, 9.0), (31, 9.0), (62, 9.0)];
        });
        model.generate(prompt(seed), &settings).unwrap().finish().unwrap().logprobs
    };
    for name in ["gpt_oss", "ministral3", "nemotron_h_moe", "granitemoehybrid", "deepseek_v3", "lfm2_moe", "qwen4"] {
        let seeded = Seeded::write(name);
        let load = |threads, draft| {
            seeded.load(|options| {
                options.threads = Some(threads);
                options.draft = draft;
                options.draft_tokens = (threads > 1).then_some(3);
                options.context = Some(400);
            })
        };
        let alone = Vec::from_iter((0..4).map(|seed| reply(&load(1, Draft::None), seed)));
        let shared = &load(3, Draft::Ngram);
        for seeds in [vec![0, 1, 2, 3, 3, 2, 1, 0], vec![3], vec![0]] {
            thread::scope(|scope| {
                for seed in seeds {
                    let expected = &alone[seed as usize];
                    scope.spawn(move || assert!(reply(shared, seed) == *expected, "{name}"));
                }
            });
        }
    }
}

#[test]
fn latent_attention_caches_one_compressed_vector_for_each_layer() {
    let (layers, kv_lora_rank, qk_rope_head_dim) = (3, 64, 16);
    let model = Seeded::write("glm4_moe_lite").load(|_| ());
    assert_eq!(model.info().cache_bytes_per_token, 2 * layers * (kv_lora_rank + qk_rope_head_dim));
}

#[test]
fn a_multi_token_head_in_the_folder_is_left_out_but_a_layer_is_not() {
    let Seeded { folder, .. } = Seeded::write("deepseek_v3");
    let folder = folder.set("config.json", "num_hidden_layers", json!(2));
    assert_refused(folder.load(), &["model.layers.2."]);
    let folder = folder.edit_tensors(|tensors| {
        tensors.insert("model.layers.2.enorm.weight".into(), tensors["model.norm.weight"].clone());
    });
    assert!(folder.load().unwrap().info().warnings.is_empty());
}

#[test]
fn other_published_spellings_give_the_same_logits() {
    for (name, from, to) in [
        ("nemotron_h", r#""head_dim""#, r#""attention_head_dim""#),
        ("deepseek_v3", r#""deepseek_v3""#, r#""kimi_k2""#),
    ] {
        let Seeded { folder, logits } = Seeded::write(name);
        let folder = folder.edit("config.json", |bytes| {
            let config = str::from_utf8(bytes).unwrap();
            assert!(config.contains(from));
            *bytes = config.replace(from, to).into();
        });
        let seeded = Seeded { folder, logits };
        assert!(seeded.largest_error(&seeded.load(|_| ())) < TOLERANCE, "{name}");
    }
}

#[test]
fn what_these_families_do_not_implement_is_refused_by_name() {
    for (name, key, value, cause) in [
        ("deepseek_v3", "scoring_func", json!("softmax"), "scoring_func"),
        ("deepseek_v3", "topk_group", json!(1), "1 of 4 groups"),
        ("granitemoehybrid", "layer_types", json!(["mamba", "attention", "conv"]), "conv"),
        ("granitemoehybrid", "time_step_limit", json!([1, 0]), "time_step_limit"),
        ("granitemoehybrid", "mamba_n_groups", json!(3), "8 heads in 3 groups"),
        ("lfm2", "conv_L_cache", json!(17), "17 taps"),
        ("mixtral", "rope_parameters", json!({"llama_4_scaling_beta": 0.1}), "llama_4_scaling_beta"),
        ("qwen4", "indexer_compress_ratio", json!(3), "indexer_compress_ratio"),
        ("qwen4", "indexer_kv_heads", json!(2), "indexer_kv_heads"),
    ] {
        assert_refused(Seeded::write(name).folder.set("config.json", key, value).load(), &[cause]);
    }
}

#[test]
fn no_value_of_their_settings_causes_a_panic() {
    for name in ["gpt_oss", "nemotron_h_latent_moe", "granitemoehybrid_moe", "deepseek_v3", "lfm2", "qwen4"] {
        let without_infinity =
            |bytes: &mut Vec<u8>| *bytes = str::from_utf8(bytes).unwrap().replace("Infinity", "9").into();
        families::assert_no_setting_panics(&Seeded::write(name).folder.edit("config.json", without_infinity));
    }
}
