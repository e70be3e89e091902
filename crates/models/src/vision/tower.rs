//! The plans of a vision tower, and the parts of a vision transformer (ViT) that the families share.
//!
//! An image's patches go through a tower in the order of its tokens: all those of the first square that is merged into
//! a token, then those of the next. So merging them only reads several rows as one.

use std::sync::Arc;

use tokenmill_core::{
    AttentionMask, DType, KvCacheShape, LinearWeights, Plan, Result, RopeConfig, Rows, Value, Weight, ensure,
};
use tokenmill_image::Size;

use super::ImageProcessor;
use crate::{
    architecture::ImageInput,
    checkpoint::{
        Checkpoint,
        config::{Name, name},
    },
    layers::{builder::PlanBuilder, loader::slice_outputs},
};

const LINEAR: &str = "vision products";

// The axes of a `RopePosition` that have a patch's row and its column.
pub(super) const ROW_AXIS: u8 = 1;
pub(super) const COLUMN_AXIS: u8 = 2;

/// A vision tower with its projector, before they are compiled.
pub struct VisionTower {
    /// It has a row for each patch. Its input is the patch's pixels, row by row with their channels side by side, and
    /// then its position embedding. RoPE gets the patch's row and column on the second and third axes.
    pub encoder: Plan,
    /// The learned position embeddings of the patches.
    pub positions: PositionEmbeddings,
    /// It is set if the encoder's rows for one token are averaged. Otherwise they are concatenated.
    pub pool: Option<AveragePool>,
    /// It has a row for each token, and gives the text model's input embeddings.
    pub projector: Plan,
}

impl VisionTower {
    pub(super) fn output_width(&self) -> usize {
        self.projector.stages.last().map_or(0, |stage| self.projector.shape(stage.output).width)
    }
}

/// A token's row is the mean of its patches' rows, times `scale` plus `shift`.
#[allow(missing_docs)]
pub struct AveragePool {
    pub scale: Vec<f32>,
    pub shift: Vec<f32>,
}

/// Tables with one embedding after another.
#[allow(missing_docs)]
pub enum PositionEmbeddings {
    /// One for each cell of a square grid. For another grid they are interpolated bilinearly, corner to corner.
    Grid { table: Vec<f32>, side: usize },
    /// The sum of one for the patch's column and one for its row.
    Axes { columns: Vec<f32>, rows: Vec<f32> },
}

impl PositionEmbeddings {
    /// Adds the embedding of the patch at `row` and `column` of a `grid` to `output`.
    // Being inline, it is optimized along with its caller.
    #[inline]
    pub fn add_to(&self, grid: Size, row: usize, column: usize, output: &mut [f32]) {
        let width = output.len();
        let mut add = |table: &[f32], index: usize, weight: f32| {
            if weight == 0.0 {
                return;
            }
            for (output, value) in output.iter_mut().zip(&table[index * width..]) {
                *output += weight * value;
            }
        };
        match self {
            Self::Grid { table, side } => {
                for (table_row, row_weight) in bilinear_taps(row, grid.height, *side) {
                    for (table_column, column_weight) in bilinear_taps(column, grid.width, *side) {
                        add(table, table_row * side + table_column, row_weight * column_weight);
                    }
                }
            }
            Self::Axes { columns, rows } => {
                add(columns, column, 1.0);
                add(rows, row, 1.0);
            }
        }
    }
}

/// The two of `side` cells that lie around cell `index` of `len`, each with its weight.
fn bilinear_taps(index: usize, len: usize, side: usize) -> [(usize, f32); 2] {
    let place = (index * (side - 1)) as f32 / (len - 1).max(1) as f32;
    let before = (place as usize).min(side - 1);
    [(before, 1.0 - place.fract()), ((before + 1).min(side - 1), place.fract())]
}

/// The sizes of a ViT's layers.
#[derive(Clone, Copy, Default)]
pub(super) struct VitSizes {
    pub hidden_size: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub epsilon: f32,
}

/// The modules of a layer with LayerNorms, as Hugging Face folders name them.
pub(super) struct VitModules {
    pub norms: [&'static str; 2],
    /// One for the query, key and value together, or else one for each.
    pub qkv: &'static [&'static str],
    pub output: &'static str,
    pub mlp: [&'static str; 2],
}

/// Builds the encoder's plan, and then the projector's.
pub(super) struct TowerLoader<'a> {
    pub builder: PlanBuilder,
    pub checkpoint: &'a Checkpoint,
    pub processor: &'a ImageProcessor,
    pub text: ImageInput,
    pub sizes: VitSizes,
    quantizes: bool,
    /// A layer needs its keys and values only once, so all the layers share one KV cache.
    cache: Option<usize>,
}

/// The name of a setting in `vision_config`, or under `vision` in GGUF.
pub(super) fn setting(hf: &str, gguf: &str) -> Name {
    name(format!("vision_config.{hf}"), format!("vision.{gguf}"))
}

pub(super) fn weight_of(module: &Name) -> Name {
    module.join("weight", "weight")
}

pub(super) fn f32_matrix(values: &[f32], columns: usize) -> Result<Weight> {
    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    Weight::new(DType::F32, values.len() / columns, columns, bytes.into())
}

/// RoPE in two dimensions. Half of the pairs are rotated by the first of `axes`, and the others by the second.
pub(super) fn axial_rope(theta: f64, head_dim: usize, axes: [u8; 2]) -> Result<Arc<RopeConfig>> {
    ensure!(head_dim.is_multiple_of(4), Model, "RoPE in two dimensions cannot rotate a head of {head_dim}");
    let pairs = head_dim / 4;
    let frequencies = Vec::from_iter((0..pairs).map(|pair| libm::pow(theta, -(pair as f64) / pairs as f64) as f32));
    let axes = axes.map(|axis| vec![axis; pairs]).concat();
    Ok(RopeConfig { axes, ..RopeConfig::new(frequencies.repeat(2)) }.into())
}

impl<'a> TowerLoader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, processor: &'a ImageProcessor, text: ImageInput, quantizes: bool) -> Self {
        let builder = PlanBuilder::default();
        Self { builder, checkpoint, processor, text, sizes: VitSizes::default(), quantizes, cache: None }
    }

    /// The module that has one of these Hugging Face names, with or without `model.` before it.
    pub fn find_module(&self, hf_names: &[&str], gguf: &str) -> Name {
        let candidates = hf_names.iter().flat_map(|module| [format!("model.{module}"), (*module).to_owned()]);
        let has =
            |module: &String| self.checkpoint.tensors().keys().any(|name| name.starts_with(&format!("{module}.")));
        name(candidates.into_iter().find(has).unwrap_or_else(|| hf_names[0].to_owned()), gguf)
    }

    /// The number of patches that make one token.
    pub fn patches_per_token(&self) -> usize {
        self.processor.merge_size.pow(2)
    }

    /// The number of values in the pixels of a patch.
    pub fn patch_len(&self) -> usize {
        3 * self.processor.patch_size.pow(2)
    }

    /// Reads the kernel of a patch embedding, as a matrix for pixels with their channels side by side.
    ///
    /// The kernel is for `frames` frames of a video. An image is repeated in all of them, so their weights are summed.
    pub fn patch_kernel(&self, tensor: &Name, frames: usize) -> Result<Vec<f32>> {
        let shape = self.checkpoint.shape(tensor)?;
        let patch_len = self.patch_len();
        let len = shape.iter().try_fold(1usize, |len, &dimension| len.checked_mul(dimension));
        ensure!(
            len == (self.sizes.hidden_size * patch_len).checked_mul(frames),
            Model,
            "its patch embedding has shape {shape:?}, which does not suit its settings; download the model again"
        );
        // MLX stores the channels last, and so does a linear layer over patches. A convolution has them first.
        let has_channels_last = shape.len() == 2 || (shape.last() == Some(&3) && self.processor.patch_size != 3);
        let area = patch_len / 3;
        let stored = self.checkpoint.floats(tensor, shape)?;
        let mut kernel = vec![0.0; self.sizes.hidden_size * patch_len];
        for (row, stored) in kernel.chunks_mut(patch_len).zip(stored.chunks(frames * patch_len)) {
            for (index, value) in stored.iter().enumerate() {
                let column =
                    if has_channels_last { index % patch_len } else { index % area * 3 + index / (frames * area) };
                row[column] += value;
            }
        }
        Ok(kernel)
    }

    /// Starts the encoder: projects each patch, and adds its position embedding.
    pub fn embed_patches(&mut self, kernel: &[f32], bias: Option<&Name>) -> Result<Value> {
        let patch_len = self.patch_len();
        let hidden_size = self.sizes.hidden_size;
        let bias = bias.map(|bias| self.checkpoint.vector(bias, hidden_size)).transpose()?.map(Arc::from);
        let input = self.builder.input_embeds(Rows::All, patch_len + hidden_size);
        let pixels = self.builder.select_columns(input, 0..patch_len);
        let positions = self.builder.select_columns(input, patch_len..patch_len + hidden_size);
        let weights = LinearWeights::new(f32_matrix(kernel, patch_len)?, bias);
        Ok(self.builder.linear(LINEAR, pixels, weights, Some(positions)))
    }

    /// Reads a table of position embeddings for a square grid.
    pub fn position_grid(&self, tensor: &Name) -> Result<PositionEmbeddings> {
        let side = self.checkpoint.rows(tensor)?.isqrt();
        let table = self.checkpoint.floats(tensor, &[side * side, self.sizes.hidden_size])?;
        Ok(PositionEmbeddings::Grid { table, side })
    }

    /// A linear layer's weights, with its bias if the file has one.
    pub fn linear_weights(&self, module: &Name, rows: usize, columns: usize) -> Result<LinearWeights> {
        self.checkpoint.linear_weights(module, rows, columns, false, None)
    }

    fn quantized(&self, LinearWeights { weight, bias, .. }: LinearWeights) -> LinearWeights {
        LinearWeights::new(if self.quantizes { weight.quantized(DType::Q8_0) } else { weight }, bias)
    }

    /// Applies a linear layer, and adds `residual`.
    pub fn apply(&mut self, weights: LinearWeights, input: Value, residual: Option<Value>) -> Value {
        let weights = self.quantized(weights);
        self.builder.linear(LINEAR, input, weights, residual)
    }

    /// Reads a linear layer with `rows` outputs, and applies it.
    pub fn linear(&mut self, module: &Name, rows: usize, input: Value, residual: Option<Value>) -> Result<Value> {
        let weights = self.linear_weights(module, rows, self.builder.width(input))?;
        Ok(self.apply(weights, input, residual))
    }

    pub fn layer_norm(&mut self, module: &Name, input: Value) -> Result<Value> {
        let width = self.builder.width(input);
        let weight = self.checkpoint.vector(&weight_of(module), width)?;
        let bias = self.checkpoint.vector(&module.join("bias", "bias"), width)?;
        Ok(self.builder.layer_norm(input, weight, bias, self.sizes.epsilon))
    }

    /// Every patch attends to every patch.
    pub fn attend(&mut self, [query, key, value]: [Value; 3], scale: f32) -> Value {
        let head_dim = self.sizes.head_dim;
        let shape = KvCacheShape::new(self.builder.width(key) / head_dim, head_dim);
        let cache = *self.cache.get_or_insert_with(|| self.builder.kv_cache(shape));
        let attended = self.builder.attention(query, Some([key, value]), cache, scale, AttentionMask::Bidirectional);
        self.builder.rename_last("vision attention");
        attended
    }

    /// A layer of the original ViT: `x += attention(norm(x))`, then `x += mlp(norm(x))`.
    pub fn vit_layer(
        &mut self,
        layer: &Name,
        modules: &VitModules,
        rope: Option<&Arc<RopeConfig>>,
        x: Value,
    ) -> Result<Value> {
        let VitSizes { hidden_size, head_dim, .. } = self.sizes;
        let normed = self.layer_norm(&layer.join(modules.norms[0], "ln1"), x)?;
        let weights = self.qkv_weights(layer, modules.qkv)?.map(|weights| self.quantized(weights));
        let [mut query, mut key, value] = self.builder.linears(LINEAR, normed, weights);
        if let Some(rope) = rope {
            query = self.builder.rope(query, head_dim, rope);
            key = self.builder.rope(key, head_dim, rope);
        }
        let attended = self.attend([query, key, value], (head_dim as f32).sqrt().recip());
        let x = self.linear(&layer.join(modules.output, "attn_out"), hidden_size, attended, Some(x))?;

        let mut up = layer.join(modules.mlp[0], "ffn_up");
        let mut down = layer.join(modules.mlp[1], "ffn_down");
        // Many published mmproj files have these two names the wrong way round.
        if self.checkpoint.shape(&weight_of(&up))?.last() != Some(&hidden_size) {
            std::mem::swap(&mut up, &mut down);
        }
        let normed = self.layer_norm(&layer.join(modules.norms[1], "ln2"), x)?;
        let hidden = self.linear(&up, self.checkpoint.rows(&weight_of(&up))?, normed, None)?;
        let hidden = self.builder.gelu_tanh(hidden);
        self.linear(&down, hidden_size, hidden, Some(x))
    }

    fn qkv_weights(&self, layer: &Name, modules: &[&str]) -> Result<[LinearWeights; 3]> {
        let size = self.sizes.hidden_size;
        let fused = layer.join(modules[0], "attn_qkv");
        let is_fused =
            if self.checkpoint.has_gguf_names() { self.checkpoint.has(&weight_of(&fused)) } else { modules.len() == 1 };
        if is_fused {
            let fused = self.linear_weights(&fused, 3 * size, size)?;
            return Ok([0, 1, 2].map(|part| slice_outputs(&fused, part * size..(part + 1) * size)));
        }
        let read =
            |part: usize, gguf| self.linear_weights(&layer.join(modules[part % modules.len()], gguf), size, size);
        Ok([read(0, "attn_q")?, read(1, "attn_k")?, read(2, "attn_v")?])
    }

    /// Ends the plan that is being built, and starts another.
    pub fn finish_plan(&mut self, output: Value) -> Plan {
        self.builder.end_stage(output);
        std::mem::take(&mut self.builder).finish()
    }
}
