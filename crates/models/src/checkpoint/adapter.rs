//! A LoRA adapter in the same form for every file format, and how its matrices are matched to a model's linear layers.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use half::{f16, slice::HalfFloatSliceExt};
use tokenmill_core::{Error, Lora, Result, Weight, ensure, error};

use super::{
    Checkpoint, around_layer,
    config::{Format, Name},
};

const MAX_RANK: usize = 1024;

/// The modules that only wrap a model. Which of them a name starts with depends on the class that was trained.
const WRAPPERS: [&str; 9] =
    ["base_model", "model", "language_model", "text_model", "backbone", "thinker", "bert", "roberta", "mpnet"];

pub(crate) const ANOTHER_BASE: &str = "so the adapter is for another base model; load the model that it was trained on";

/// The two matrices of one linear layer.
pub(crate) struct LoraPair {
    pub a: Weight,
    pub b: Weight,
    /// `alpha / rank`, or what the adapter has in its place.
    pub scale: f32,
}

/// A LoRA adapter on disk. Its weights are mapped, not read.
pub struct Adapter {
    /// The folder or the file.
    pub path: PathBuf,
    /// The user's factor on all its updates.
    pub scale: f32,
    /// The model that it says it was trained on, by its hub name or its path.
    pub base_name: Option<String>,
    /// That model's `model_type` or `general.architecture`, if it is known.
    pub base_architecture: Option<String>,
    /// One sentence for each thing that was assumed.
    pub warnings: Vec<String>,
    pub(crate) format: Format,
    /// By the [plain name](plain_name) of the weight that each changes.
    pub(crate) pairs: BTreeMap<String, LoraPair>,
    /// The base model's own embeddings, which PEFT saves beside an adapter for the LM head.
    pub(crate) copies: BTreeMap<String, Weight>,
    /// Whether it was trained on every layer, so that its last is the model's.
    pub(crate) covers_all_layers: bool,
}

/// A tensor's name without the wrappers at its start.
pub(crate) fn plain_name(mut name: &str) -> &str {
    while let Some((_, rest)) = name.split_once('.').filter(|(first, _)| WRAPPERS.contains(first)) {
        name = rest;
    }
    name
}

impl LoraPair {
    /// Checks that the two matrices fit each other.
    pub fn new(module: &str, a: Weight, b: Weight, scale: f32) -> Result<Self> {
        let rank = a.rows();
        ensure!(
            b.columns() == rank,
            Model,
            "`{module}` has an A of rank {rank} and a B of rank {}; save the adapter again",
            b.columns()
        );
        ensure!(rank <= MAX_RANK, Model, "`{module}` has rank {rank}, over the limit of {MAX_RANK}; merge the adapter");
        Ok(Self { a, b, scale })
    }

    /// B starts at zero, and stays so in a layer that training never reached.
    fn is_untrained(&self) -> bool {
        self.b.to_f32().iter().all(|&value| value == 0.0)
    }
}

impl Adapter {
    /// An error about the adapter.
    pub(crate) fn error(&self, problem: impl std::fmt::Display) -> Error {
        error!(Model, "the adapter {} cannot be applied: {problem}", self.path.display())
    }

    /// Refuses an adapter that stops short of the layer of this weight, though it was trained on all layers.
    fn check_reaches(&self, weight: &str) -> Result<()> {
        let Some((list, layer, module)) = around_layer(weight).filter(|_| self.covers_all_layers) else {
            return Ok(());
        };
        let mut layers = self.pairs.keys().filter_map(|name| around_layer(name)).filter(|(own, ..)| *own == list);
        if layers.clone().all(|(_, own, _)| own < layer) && layers.any(|(.., own)| own == module) {
            return Err(self.error(format!("it ends before the model's layer {layer}, {ANOTHER_BASE}")));
        }
        Ok(())
    }
}

/// Converts a matrix to F16, after scaling it by a power of two to the top of that type's range. Returns it with the
/// factor that undoes this, or `None` if any value is not finite.
fn to_scaled_f16(matrix: &Weight) -> Option<(Arc<[f16]>, f32)> {
    let mut values = matrix.to_f32();
    matrix.release(0..matrix.rows());
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max()?);
    if !largest.is_finite() {
        return None;
    }
    let exponent = (14 - libm::frexpf(largest).1).clamp(-50, 50);
    let factor = libm::scalbnf(1.0, exponent);
    for value in &mut values {
        *value *= factor;
    }
    let mut halves = vec![f16::ZERO; values.len()];
    halves.convert_from_f32_slice(&values);
    Some((halves.into(), factor.recip()))
}

impl Checkpoint {
    /// The names that an adapter may have for a weight: the usual one, and those after each of the family's renames.
    fn names_in_adapter(&self, adapter: &Adapter, weight: &Name) -> Vec<String> {
        let mut names = vec![plain_name(weight.in_format(adapter.format)).to_owned()];
        for (usual, own) in self.renames {
            names.push(names[names.len() - 1].replace(usual, own));
        }
        names.dedup();
        names
    }

    /// Each adapter's update of the linear layer `module`, which has this shape. The rows are in the adapter's own order.
    pub fn loras(&self, module: &Name, rows: usize, columns: usize) -> Result<Vec<Lora>> {
        let weight = module.join("weight", "weight");
        // A draft head is numbered as a further layer, but no adapter is meant for it.
        if self.alias.borrow().as_ref().is_some_and(|(head, _)| weight.in_format(Format::HuggingFace).starts_with(head))
        {
            return Ok(Vec::new());
        }
        let mut loras = Vec::new();
        for (index, adapter) in self.adapters.iter().enumerate() {
            let names = self.names_in_adapter(adapter, &weight);
            let Some((name, pair)) = names.iter().find_map(|name| adapter.pairs.get_key_value(name)) else {
                names.iter().try_for_each(|name| adapter.check_reaches(name))?;
                continue;
            };
            let shape = [pair.b.rows(), pair.a.columns()];
            if shape != [rows, columns] {
                let expected = [rows, columns];
                return Err(adapter
                    .error(format!("its `{name}` is {shape:?}, and the model's is {expected:?}, {ANOTHER_BASE}")));
            }
            let damaged = || adapter.error(format!("its `{name}` has NaN or infinite values; train or save it again"));
            let (a, a_factor) = to_scaled_f16(&pair.a).ok_or_else(damaged)?;
            let (b, b_factor) = to_scaled_f16(&pair.b).ok_or_else(damaged)?;
            let scale = adapter.scale * pair.scale * a_factor * b_factor;
            loras.push(Lora { adapter: index, rank: pair.a.rows(), a, b, scale });
            self.adapted.borrow_mut().insert((index, name.clone()));
        }
        Ok(loras)
    }

    /// Whether an update comes from a GGUF adapter, whose converter reorders rows as it does in a model.
    pub fn is_from_gguf(&self, lora: &Lora) -> bool {
        self.adapters[lora.adapter].format == Format::Gguf
    }

    /// Refuses an adapter that brings its own version of this embedding table or LM head, unless that is the model's.
    pub fn check_copies(&self, tensor: &Name, own: &Weight) -> Result<()> {
        for (index, adapter) in self.adapters.iter().enumerate() {
            let names = self.names_in_adapter(adapter, tensor);
            let Some((name, copy)) = names.iter().find_map(|name| adapter.copies.get_key_value(name)) else { continue };
            if !is_same_matrix(copy, &own.unquantized()) {
                let problem = format!("it has saved a `{name}` that is not the model's, as after tokens were added");
                return Err(adapter.error(format!("{problem}; merge it into its base model")));
            }
            self.adapted.borrow_mut().insert((index, name.clone()));
        }
        Ok(())
    }

    /// Refuses an adapter of which any part would be left out.
    pub fn check_adapters_used(&self) -> Result<()> {
        let adapted = self.adapted.borrow();
        for (index, adapter) in self.adapters.iter().enumerate() {
            // A draft head changes no result.
            let is_left_out =
                |name: &&String| !adapted.contains(&(index, (*name).clone())) && !name.starts_with("mtp.");
            let trained = adapter.pairs.iter().filter(|(name, pair)| is_left_out(name) && !pair.is_untrained());
            if let Some(name) = trained.map(|(name, _)| name).chain(adapter.copies.keys().filter(is_left_out)).next() {
                return Err(adapter.error(why_left_out(name)));
            }
            if !adapted.iter().any(|(own, _)| *own == index) {
                return Err(adapter.error(format!("it changes none of the model's layers, {ANOTHER_BASE}")));
            }
        }
        Ok(())
    }
}

fn why_left_out(name: &str) -> String {
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let part = if has(&["experts.", "_exps."]) {
        "the experts of an MoE layer"
    } else if has(&["vision", "visual", "connector", "multi_modal", "audio_tower"]) {
        "a vision or audio tower"
    } else if has(&["embed_tokens", "token_embd", "word_embeddings"]) {
        "an embedding table"
    } else if has(&["kv_b_proj", "attn_kv_b", "attn_k_b", "attn_v_b"]) {
        "the up-projection of latent attention"
    } else {
        return format!("the model has no linear layer `{name}`, {ANOTHER_BASE}");
    };
    format!("its `{name}` adapts {part}, which is not supported; merge it into its base model")
}

/// Whether each row of `copy` is that of `own`, as far as the rounding of their types lets that be told.
fn is_same_matrix(copy: &Weight, own: &Weight) -> bool {
    let tolerance = if own.dtype().is_float() { 0.01 } else { 0.5 };
    let is_same_row = |row: usize| {
        let [theirs, ours] = [copy, own].map(|matrix| matrix.slice(row..row + 1).to_f32());
        let squares: f32 = ours.iter().map(|x| x * x).sum();
        let errors: f32 = ours.iter().zip(theirs).map(|(x, y)| (x - y) * (x - y)).sum();
        errors <= tolerance * tolerance * squares
    };
    let is_same = [copy.rows(), copy.columns()] == [own.rows(), own.columns()] && (0..own.rows()).all(is_same_row);
    for matrix in [copy, own] {
        matrix.release(0..matrix.rows());
    }
    is_same
}
