//! The tower of Qwen3-VL, which Qwen3.5 has too: a ViT with RoPE in two dimensions, for images of any size.
//!
//! With DeepStack, the outputs of some layers are projected as well, and added to the text model's first layers.

use serde_json::Value as Json;
use tokenmill_core::{Result, Rows, Value, error};
use tokenmill_image::Filter;

use super::{
    ImageMarkup, ImageProcessor, TowerFamily, VisionTower,
    processor::{ProcessorDefaults, Sizing},
    tower::{COLUMN_AXIS, ROW_AXIS, TowerLoader, VitModules, VitSizes, axial_rope, setting, weight_of},
};
use crate::{
    checkpoint::config::{Config, Name, name},
    layers::limits::{layer_count_or, split_into_heads},
};

pub(super) const QWEN3_VL: TowerFamily =
    TowerFamily { projector_type: "qwen3vl_merger", patch_module: ".patch_embed.proj.", read_processor, build };

const MODULES: VitModules = VitModules {
    norms: ["norm1", "norm2"],
    qkv: &["attn.qkv"],
    output: "attn.proj",
    mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
};

/// The limits on an image's pixels that every release has.
const MIN_PIXELS: f64 = 65_536.0;
const MAX_PIXELS: f64 = 16_777_216.0;

fn read_processor(config: &Config, processor: &Config) -> Result<ImageProcessor> {
    let pixels = |limit: &str, edge: &str, default: f64| {
        let names =
            [name(limit, format!("vision.image_{limit}")), name(format!("size.{edge}"), format!("vision.{edge}"))];
        // Ollama's converter writes 0 for a limit that it has not found.
        let pixels = processor.optional_number(processor.first_present(&names))?;
        Result::Ok(pixels.unwrap_or(default).max(1.0) as usize)
    };
    let sizing = Sizing::Bounded {
        min_pixels: pixels("min_pixels", "shortest_edge", MIN_PIXELS)?.min(MAX_PIXELS as usize),
        max_pixels: pixels("max_pixels", "longest_edge", MAX_PIXELS)?,
    };
    let patch_size = config.count(&setting("patch_size", "patch_size"), Some(16))?;
    let merge_size = config.count(&setting("spatial_merge_size", "spatial_merge_size"), Some(2))?;
    let markup = ImageMarkup {
        template_token: "<|image_pad|>",
        template_affixes: ["<|vision_start|>", "<|vision_end|>"],
        placeholder: "<|image_pad|>",
        affixes: ["", ""],
        required_tokens: &["<|vision_start|>", "<|vision_end|>"],
    };
    let defaults = ProcessorDefaults { filter: Filter::Bicubic, normalization: [0.5, 0.5], markup };
    ImageProcessor::read(processor, defaults, sizing, patch_size, merge_size)
}

/// The layers whose outputs go to DeepStack, in ascending order.
fn deepstack_layers(config: &Config) -> Result<Vec<usize>> {
    if let Some(flags) = config.get(&name("", "vision.is_deepstack_layers")).and_then(Json::as_array) {
        return Ok((0..flags.len()).filter(|&layer| flags[layer] == true).collect());
    }
    let indexes = setting("deepstack_visual_indexes", "deepstack_visual_indexes");
    let Some(listed) = config.get(&indexes) else { return Ok(Vec::new()) };
    let layers: Option<Vec<usize>> = serde_json::from_value(listed.clone()).ok();
    let layers = layers.filter(|layers| layers.is_sorted_by(|earlier, later| earlier < later));
    layers.ok_or_else(|| error!(Model, "{} must list layers in ascending order; repair it", config.describe(&indexes)))
}

fn build(mut loader: TowerLoader) -> Result<VisionTower> {
    let checkpoint = loader.checkpoint;
    let config = &checkpoint.config;
    config.allow_only(&setting("hidden_act", "hidden_activation"), &["gelu_pytorch_tanh".into()])?;
    let hidden_size = config.count(&setting("hidden_size", "embedding_length"), Some(1152))?;
    let heads = config.count(&setting("num_heads", "attention.head_count"), Some(16))?;
    let head_dim = split_into_heads(hidden_size, heads)?;
    loader.sizes = VitSizes { hidden_size, heads, head_dim, epsilon: 1e-6 };
    let theta = config.number(&setting("rope_parameters.rope_theta", "rope.freq_base"), Some(1e4))?;
    let rope = axial_rope(theta, head_dim, [ROW_AXIS, COLUMN_AXIS])?;
    let tower = loader.find_module(&["visual", "vision_tower"], "v");
    let deepstack_layers = if loader.text.deepstack_layers > 0 { deepstack_layers(config)? } else { Vec::new() };

    let positions = loader.position_grid(&weight_of(&tower.join("pos_embed", "position_embd")))?;
    let mut x = embed_patches(&mut loader, &tower.join("patch_embed.proj", "patch_embd"))?;
    let mut features = Vec::new();
    for index in 0..layer_count_or(config, &setting("depth", "block_count"), 27)? {
        let layer = tower.join(&format!("blocks.{index}"), &format!("blk.{index}"));
        x = loader.vit_layer(&layer, &MODULES, Some(&rope), x)?;
        features.extend(deepstack_layers.contains(&index).then_some(x));
    }
    features.insert(0, loader.layer_norm(&tower.join("merger.norm", "post_ln"), x)?);
    let feature_count = features.len();
    let output = loader.builder.concat_all(features);
    let encoder = loader.finish_plan(output);

    // A row of the projector's input has all the features of its first patch, then those of the next.
    let patch_width = feature_count * hidden_size;
    let patches = loader.patches_per_token();
    let input = loader.builder.input_embeds(Rows::All, patches * patch_width);
    let mut outputs = Vec::new();
    for feature in 0..feature_count {
        let starts = (0..patches).map(|patch| patch * patch_width + feature * hidden_size);
        let parts = starts.map(|start| loader.builder.select_columns(input, start..start + hidden_size)).collect();
        let merged = loader.builder.concat_all(parts);
        outputs.push(match feature.checked_sub(1) {
            None => {
                let merger = name(tower.in_format(config.format).to_owned() + ".merger", "mm");
                merger_mlp(&mut loader, [merger.join("linear_fc1", "0"), merger.join("linear_fc2", "2")], merged)?
            }
            Some(index) => {
                let gguf = format!("deepstack.{}", deepstack_layers[index]);
                let merger = tower.join(&format!("deepstack_merger_list.{index}"), &gguf);
                let normed = loader.layer_norm(&merger.join("norm", "norm"), merged)?;
                merger_mlp(&mut loader, [merger.join("linear_fc1", "fc1"), merger.join("linear_fc2", "fc2")], normed)?
            }
        });
    }
    let output = loader.builder.concat_all(outputs);
    Ok(VisionTower { encoder, positions, pool: None, projector: loader.finish_plan(output) })
}

/// The kernel spans two frames of a video. llama.cpp's converter stores a tensor for each.
fn embed_patches(loader: &mut TowerLoader, module: &Name) -> Result<Value> {
    let second_frame = module.join("weight.1", "weight.1");
    let kernel = if loader.checkpoint.has(&second_frame) {
        let first = loader.patch_kernel(&weight_of(module), 1)?;
        first.iter().zip(loader.patch_kernel(&second_frame, 1)?).map(|(first, second)| first + second).collect()
    } else {
        let frames = loader.checkpoint.config.count(&setting("temporal_patch_size", "temporal_patch_size"), Some(2))?;
        loader.patch_kernel(&weight_of(module), frames)?
    };
    loader.embed_patches(&kernel, Some(&module.join("bias", "bias")))
}

fn merger_mlp(loader: &mut TowerLoader, [first, second]: [Name; 2], input: Value) -> Result<Value> {
    let hidden = loader.linear(&first, loader.builder.width(input), input, None)?;
    let hidden = loader.builder.gelu(hidden);
    loader.linear(&second, loader.text.hidden_size, hidden, None)
}
