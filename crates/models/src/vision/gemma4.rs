//! Gemma 4's tower: the text model's kind of layers, with RoPE in two dimensions and linear layers that may be clipped.

use std::sync::Arc;

use tokenmill_core::{Activation, LinearWeights, Result, RopeConfig, Rows, Value, Weight, ensure};
use tokenmill_image::Filter;

use super::{
    AveragePool, ImageMarkup, ImageProcessor, PositionEmbeddings, TowerFamily, VisionTower,
    processor::{ProcessorDefaults, Sizing},
    tower::{COLUMN_AXIS, ROW_AXIS, TowerLoader, VitSizes, axial_rope, setting, weight_of},
};
use crate::{
    checkpoint::config::{Config, Name, name},
    layers::limits::{layer_count_or, read_head_dim},
};

pub(super) const GEMMA4: TowerFamily =
    TowerFamily { projector_type: "gemma4v", patch_module: ".patch_embedder.input_proj.", read_processor, build };

/// The most tokens that the releases give an image.
pub(crate) const DEFAULT_MAX_TOKENS: usize = 280;

fn read_processor(config: &Config, processor: &Config) -> Result<ImageProcessor> {
    let max_soft_tokens = name("max_soft_tokens", "");
    processor.allow_only(&max_soft_tokens, &[70, 140, 280, 560, 1120].map(Into::into))?;
    let sizing = Sizing::Filled { max_tokens: processor.count(&max_soft_tokens, Some(DEFAULT_MAX_TOKENS))? };
    let patch_size = config.count(&setting("patch_size", "patch_size"), Some(16))?;
    let merge_size = config.count(&setting("pooling_kernel_size", "projector.scale_factor"), Some(3))?;
    let markup = ImageMarkup {
        template_token: "<|image|>",
        template_affixes: ["", ""],
        placeholder: "<|image|>",
        affixes: ["<|image>", "<image|>"],
        required_tokens: &["<|image>", "<image|>"],
    };
    let defaults = ProcessorDefaults { filter: Filter::Bicubic, normalization: [0.0, 1.0], markup };
    let mut processor = ImageProcessor::read(processor, defaults, sizing, patch_size, merge_size)?;
    // The tower itself starts with `2 × pixel - 1`.
    processor.scale = processor.scale.map(|scale| 2.0 * scale);
    processor.shift = processor.shift.map(|shift| 2.0 * shift - 1.0);
    Ok(processor)
}

fn build(mut loader: TowerLoader) -> Result<VisionTower> {
    let checkpoint = loader.checkpoint;
    let config = &checkpoint.config;
    config.allow_only(&setting("hidden_activation", "hidden_activation"), &["gelu_pytorch_tanh".into()])?;
    let hidden_size = config.count(&setting("hidden_size", "embedding_length"), Some(768))?;
    let heads = config.count(&setting("num_attention_heads", "attention.head_count"), Some(12))?;
    let default_head_dim = if checkpoint.has_gguf_names() { (hidden_size / heads).max(1) } else { 64 };
    let head_dim = read_head_dim(config, &setting("head_dim", "attention.key_length"), Some(default_head_dim))?;
    let epsilon = config.number(&setting("rms_norm_eps", "attention.layer_norm_epsilon"), Some(1e-6))? as f32;
    loader.sizes = VitSizes { hidden_size, heads, head_dim, epsilon };
    let theta = config.number(&setting("rope_parameters.rope_theta", "rope.freq_base"), Some(100.0))?;
    let rope = axial_rope(theta, head_dim, [COLUMN_AXIS, ROW_AXIS])?;
    let tower = loader.find_module(&["vision_tower"], "v");
    // Ollama's converter writes the limits of the clipped layers once more, all in this tensor.
    checkpoint.skip(&name("", "v.clamp_data"));

    let positions =
        read_positions(&loader, &tower.join("patch_embedder.position_embedding_table", "position_embd.weight"))?;
    let kernel = loader.patch_kernel(&weight_of(&tower.join("patch_embedder.input_proj", "patch_embd")), 1)?;
    let mut x = loader.embed_patches(&kernel, None)?;
    for index in 0..layer_count_or(config, &setting("num_hidden_layers", "block_count"), 16)? {
        let layer = tower.join(&format!("encoder.layers.{index}"), &format!("blk.{index}"));
        x = attention_block(&mut loader, &layer, &rope, x)?;
        x = mlp_block(&mut loader, &layer, x)?;
    }
    let encoder = loader.finish_plan(x);

    // The mean is multiplied by `√hidden_size`. The large models then standardize it as `(x - bias) × scale`.
    let mut pool = AveragePool { scale: vec![(hidden_size as f32).sqrt(); hidden_size], shift: vec![0.0; hidden_size] };
    let std_scale = tower.join("std_scale", "std_scale");
    if config.flag(&setting("standardize", "standardize"), checkpoint.has(&std_scale))? {
        let biases = checkpoint.vector(&tower.join("std_bias", "std_bias"), hidden_size)?;
        for (index, scale) in checkpoint.vector(&std_scale, hidden_size)?.into_iter().enumerate() {
            pool.scale[index] *= scale;
            pool.shift[index] = -biases[index] * scale;
        }
    }
    let x = loader.builder.input_embeds(Rows::All, hidden_size);
    let x = loader.builder.rms_norm(x, vec![1.0; hidden_size], epsilon, None);
    let projection = loader.find_module(&["embed_vision.embedding_projection"], "mm.input_projection");
    let weights = loader.linear_weights(&projection, loader.text.hidden_size, hidden_size)?;
    let x = clipped(&mut loader, &projection, weights, x)?;
    Ok(VisionTower { encoder, positions, pool: Some(pool), projector: loader.finish_plan(x) })
}

/// The table has thousands of embeddings for each axis. Only as many are read as the longest strip of an image needs.
fn read_positions(loader: &TowerLoader, tensor: &Name) -> Result<PositionEmbeddings> {
    let size = loader.checkpoint.shape(tensor)?.get(1).copied().unwrap_or(1);
    let table = loader.checkpoint.tensor(tensor, &[2, size, loader.sizes.hidden_size], None)?;
    let needed = loader.processor.max_tile_tokens().unwrap_or_default() * loader.processor.merge_size;
    ensure!(needed <= size, Model, "it has {size} position embeddings, but needs {needed}; download the model again");
    let [columns, rows] = [0, size].map(|start| table.slice(start..start + needed).to_f32());
    Ok(PositionEmbeddings::Axes { columns, rows })
}

/// `x + norm(attention(norm(x)))`, with a norm on each query, key and value head.
fn attention_block(loader: &mut TowerLoader, layer: &Name, rope: &Arc<RopeConfig>, x: Value) -> Result<Value> {
    let VitSizes { hidden_size, heads, head_dim, epsilon } = loader.sizes;
    let kv_heads =
        loader.checkpoint.config.count(&setting("num_key_value_heads", "attention.head_count_kv"), Some(heads))?;
    ensure!(heads.is_multiple_of(kv_heads), Model, "{heads} query heads cannot share {kv_heads} key heads evenly");
    let normed = norm(loader, &layer.join("input_layernorm", "ln1"), x, None)?;

    let mut rotated = |letter: &str, heads: usize| {
        let module = layer.join(&format!("self_attn.{letter}_proj"), &format!("attn_{letter}"));
        let LinearWeights { weight, bias, .. } = inner_weights(loader, &module, heads * head_dim, hidden_size)?;
        ensure!(bias.is_none(), Model, "a bias in its attention is not supported; use another release of the model");
        let weights = LinearWeights::new(with_paired_rows(&weight, head_dim)?, bias);
        let projected = clipped(loader, &module, weights, normed)?;
        let norm = layer.join(&format!("self_attn.{letter}_norm.weight"), &format!("attn_{letter}_norm.weight"));
        let norm = loader.checkpoint.vector(&norm, head_dim)?;
        let norm = (0..head_dim).map(|index| norm[stored_index(index, head_dim)]).collect();
        let normed = loader.builder.rms_norm(projected, norm, epsilon, None);
        Ok(loader.builder.rope(normed, head_dim, rope))
    };
    let query = rotated("q", heads)?;
    let key = rotated("k", kv_heads)?;
    let value = clipped_linear(loader, &layer.join("self_attn.v_proj", "attn_v"), kv_heads * head_dim, normed)?;
    let value = loader.builder.rms_norm(value, vec![1.0; head_dim], epsilon, None);

    let attended = loader.attend([query, key, value], 1.0);
    let output = clipped_linear(loader, &layer.join("self_attn.o_proj", "attn_out"), hidden_size, attended)?;
    norm(loader, &layer.join("post_attention_layernorm", "attn_post_norm"), output, Some(x))
}

/// `x + norm(mlp(norm(x)))`.
fn mlp_block(loader: &mut TowerLoader, layer: &Name, x: Value) -> Result<Value> {
    let config = &loader.checkpoint.config;
    let intermediate_size = config.count(&setting("intermediate_size", "feed_forward_length"), Some(3072))?;
    let normed = norm(loader, &layer.join("pre_feedforward_layernorm", "ln2"), x, None)?;
    let gate = clipped_linear(loader, &layer.join("mlp.gate_proj", "ffn_gate"), intermediate_size, normed)?;
    let up = clipped_linear(loader, &layer.join("mlp.up_proj", "ffn_up"), intermediate_size, normed)?;
    let hidden = loader.builder.gate(up, gate, Activation::GeluTanh);
    let output = clipped_linear(loader, &layer.join("mlp.down_proj", "ffn_down"), loader.sizes.hidden_size, hidden)?;
    norm(loader, &layer.join("post_feedforward_layernorm", "ffn_post_norm"), output, Some(x))
}

fn norm(loader: &mut TowerLoader, module: &Name, input: Value, residual: Option<Value>) -> Result<Value> {
    let weight = loader.checkpoint.vector(&weight_of(module), loader.sizes.hidden_size)?;
    Ok(loader.builder.rms_norm(input, weight, loader.sizes.epsilon, residual))
}

/// In a Hugging Face folder, a clipped layer has its weights in a module named `linear`.
fn inner_weights(loader: &TowerLoader, module: &Name, rows: usize, columns: usize) -> Result<LinearWeights> {
    let inner = if loader.checkpoint.has_gguf_names() { module.clone() } else { module.join("linear", "") };
    loader.linear_weights(&inner, rows, columns)
}

fn clipped_linear(loader: &mut TowerLoader, module: &Name, rows: usize, input: Value) -> Result<Value> {
    let weights = inner_weights(loader, module, rows, loader.builder.width(input))?;
    clipped(loader, module, weights, input)
}

/// Applies a linear layer, and clamps its input and its output if the module has limits for them.
fn clipped(loader: &mut TowerLoader, module: &Name, weights: LinearWeights, input: Value) -> Result<Value> {
    let clamp = |loader: &mut TowerLoader, side: &str, value: Value| {
        let [min, max] = ["min", "max"].map(|end| module.join(&format!("{side}_{end}"), &format!("{side}_{end}")));
        if !loader.checkpoint.has(&min) {
            return Result::Ok(value);
        }
        let min = loader.checkpoint.vector(&min, 1)?[0];
        let max = loader.checkpoint.vector(&max, 1)?[0];
        Ok(loader.builder.clamp(value, min, max))
    };
    let input = clamp(loader, "input", input)?;
    let output = loader.apply(weights, input, None);
    clamp(loader, "output", output)
}

/// The model rotates each half of a head by itself, while our RoPE pairs the two halves. Swapping the second and third
/// quarters of queries and keys turns one into the other, and changes no score.
fn stored_index(index: usize, head_dim: usize) -> usize {
    let quarter = head_dim / 4;
    match index % head_dim / quarter {
        1 => index + quarter,
        2 => index - quarter,
        _ => index,
    }
}

fn with_paired_rows(weight: &Weight, head_dim: usize) -> Result<Weight> {
    ensure!(
        weight.scale() == 1.0 && weight.column_order().is_none(),
        Model,
        "its quantization is not supported in this tower; use a release whose tower is not quantized"
    );
    let mut bytes = Vec::new();
    let mut scratch = vec![0; weight.row_bytes()];
    for row in 0..weight.rows() {
        bytes.extend_from_slice(weight.row(stored_index(row, head_dim), &mut scratch));
    }
    Weight::new(weight.dtype(), weight.rows(), weight.columns(), bytes.into())
}
