//! SigLIP's vision transformer, with the projectors of Gemma 3 and of Idefics3, which SmolVLM is.

use tokenmill_core::{LinearWeights, Plan, Result, Rows, ensure};
use tokenmill_image::Filter;

use super::{
    AveragePool, ImageMarkup, ImageProcessor, PositionEmbeddings, TowerFamily, VisionTower,
    processor::{ProcessorDefaults, Sizing, read_side},
    tower::{TowerLoader, VitModules, VitSizes, setting, weight_of},
};
use crate::{
    checkpoint::config::{Config, Name, name},
    layers::limits::{layer_count_or, split_into_heads},
};

pub(super) const GEMMA3: TowerFamily = TowerFamily {
    projector_type: "gemma3",
    patch_module: "embeddings.patch_embedding.",
    read_processor: read_gemma3_processor,
    build: build_gemma3,
};

pub(super) const IDEFICS3: TowerFamily = TowerFamily {
    projector_type: "idefics3",
    read_processor: read_idefics3_processor,
    build: build_idefics3,
    ..GEMMA3
};

const MODULES: VitModules = VitModules {
    norms: ["layer_norm1", "layer_norm2"],
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.out_proj",
    mlp: ["mlp.fc1", "mlp.fc2"],
};

fn read_gemma3_processor(config: &Config, processor: &Config) -> Result<ImageProcessor> {
    processor.allow_only(&name("do_pan_and_scan", ""), &[false.into()])?;
    let side = read_side(config, &setting("image_size", "image_size"), Some(224))?;
    let patch_size = config.count(&setting("patch_size", "patch_size"), Some(16))?;
    let tokens = config.count(&name("mm_tokens_per_image", "mm.tokens_per_image"), Some(256))?;
    let merge_size =
        config.count(&name("", "vision.projector.scale_factor"), Some(side / patch_size / tokens.isqrt()))?;
    let markup = ImageMarkup {
        template_token: "<start_of_image>",
        template_affixes: ["", ""],
        placeholder: "<image_soft_token>",
        affixes: ["\n\n<start_of_image>", "<end_of_image>\n\n"],
        required_tokens: &["<start_of_image>", "<end_of_image>"],
    };
    let defaults = ProcessorDefaults { filter: Filter::Bilinear, normalization: [0.5, 0.5], markup };
    ImageProcessor::read(processor, defaults, Sizing::Square { side }, patch_size, merge_size)
}

fn read_idefics3_processor(config: &Config, processor: &Config) -> Result<ImageProcessor> {
    let side = read_side(config, &setting("image_size", "image_size"), Some(224))?;
    processor.allow_only(&name("max_image_size.longest_edge", ""), &[side.into()])?;
    // Every release scales an image to four tiles along its longer side.
    let longest_edge = read_side(processor, &name("size.longest_edge", "vision.preproc_image_size"), Some(4 * side))?;
    let sizing = Sizing::Tiled { side, longest_edge, splits: processor.flag(&name("do_image_splitting", ""), true)? };
    let patch_size = config.count(&setting("patch_size", "patch_size"), Some(32))?;
    let merge_size = config.count(&name("scale_factor", "vision.projector.scale_factor"), Some(2))?;
    let markup = ImageMarkup {
        template_token: "<image>",
        template_affixes: ["", ""],
        placeholder: "<image>",
        affixes: ["<fake_token_around_image><global-img>", "<fake_token_around_image>"],
        required_tokens: &["<fake_token_around_image>"],
    };
    let defaults = ProcessorDefaults { filter: Filter::Lanczos, normalization: [0.5, 0.5], markup };
    ImageProcessor::read(processor, defaults, sizing, patch_size, merge_size)
}

/// The defaults are those of the family's `vision_config`.
fn build_encoder(
    loader: &mut TowerLoader,
    tower: &Name,
    default_hidden_size: usize,
    default_heads: usize,
) -> Result<(Plan, PositionEmbeddings)> {
    let checkpoint = loader.checkpoint;
    let config = &checkpoint.config;
    config.allow_only(&setting("hidden_act", "hidden_activation"), &["gelu_pytorch_tanh".into()])?;
    let hidden_size = config.count(&setting("hidden_size", "embedding_length"), Some(default_hidden_size))?;
    let heads = config.count(&setting("num_attention_heads", "attention.head_count"), Some(default_heads))?;
    let epsilon = config.number(&setting("layer_norm_eps", "attention.layer_norm_epsilon"), Some(1e-6))? as f32;
    loader.sizes = VitSizes { hidden_size, heads, head_dim: split_into_heads(hidden_size, heads)?, epsilon };
    // SigLIP's own pooling head plays no part.
    checkpoint.skip(&tower.join("head.", "head."));

    let positions = loader.position_grid(&weight_of(&tower.join("embeddings.position_embedding", "position_embd")))?;
    let tokens = loader.processor.max_tile_tokens().unwrap_or_default();
    ensure!(
        matches!(positions, PositionEmbeddings::Grid { side, .. } if side * side == tokens * loader.patches_per_token()),
        Model,
        "its position embeddings are not for images of its size; download the model again"
    );
    let patch_embedding = tower.join("embeddings.patch_embedding", "patch_embd");
    let kernel = loader.patch_kernel(&weight_of(&patch_embedding), 1)?;
    let mut x = loader.embed_patches(&kernel, Some(&patch_embedding.join("bias", "bias")))?;
    for index in 0..layer_count_or(config, &setting("num_hidden_layers", "block_count"), 12)? {
        x = loader.vit_layer(
            &tower.join(&format!("encoder.layers.{index}"), &format!("blk.{index}")),
            &MODULES,
            None,
            x,
        )?;
    }
    x = loader.layer_norm(&tower.join("post_layernorm", "post_ln"), x)?;
    Ok((loader.finish_plan(x), positions))
}

/// The projector averages a token's patches, normalizes them, and applies one matrix.
fn build_gemma3(mut loader: TowerLoader) -> Result<VisionTower> {
    let tower = loader.find_module(&["vision_tower.vision_model", "vision_tower"], "v");
    let (encoder, positions) = build_encoder(&mut loader, &tower, 768, 12)?;
    let VitSizes { hidden_size, epsilon, .. } = loader.sizes;
    let checkpoint = loader.checkpoint;

    let module = loader.find_module(&["multi_modal_projector"], "mm");
    let mut norm = checkpoint.vector(&weight_of(&module.join("mm_soft_emb_norm", "soft_emb_norm")), hidden_size)?;
    // The norm multiplies by `1 + weight`. GGUF converters have added the 1 already.
    if !checkpoint.is_converted {
        for weight in &mut norm {
            *weight += 1.0;
        }
    }
    let projection = module.join("mm_input_projection_weight", "input_projection.weight");
    let weight = checkpoint.matrix(&projection, hidden_size, loader.text.hidden_size, None)?.transposed();
    let x = loader.builder.input_embeds(Rows::All, hidden_size);
    let x = loader.builder.rms_norm(x, norm, epsilon, None);
    let x = loader.builder.linear("vision products", x, LinearWeights::new(weight, None), None);
    let pool = AveragePool { scale: vec![1.0; hidden_size], shift: vec![0.0; hidden_size] };
    Ok(VisionTower { encoder, positions, pool: Some(pool), projector: loader.finish_plan(x) })
}

/// The projector concatenates a token's patches, which is called pixel shuffle, and applies one matrix.
fn build_idefics3(mut loader: TowerLoader) -> Result<VisionTower> {
    let tower = loader.find_module(&["vision_model"], "v");
    let (encoder, positions) = build_encoder(&mut loader, &tower, 1152, 16)?;
    let module = loader.find_module(&["connector.modality_projection.proj"], "mm.model.fc");
    let x = loader.builder.input_embeds(Rows::All, loader.patches_per_token() * loader.sizes.hidden_size);
    let x = loader.linear(&module, loader.text.hidden_size, x, None)?;
    Ok(VisionTower { encoder, positions, pool: None, projector: loader.finish_plan(x) })
}
