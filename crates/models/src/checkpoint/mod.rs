//! A model's config and named tensors, in the same form for every file format. No tensor is copied.

pub(crate) mod adapter;
pub(crate) mod config;
pub(crate) mod quant;
pub(crate) mod tensors;

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use tokenmill_core::{DType, LinearWeights, OptionName, Result, Weight, ensure, error};

use adapter::Adapter;
use config::{Config, Format, Name, name};
pub(crate) use quant::Quant;
use tensors::{Tensor, Tensors};

/// Old releases of Transformers saved these, which follow from the settings.
const ROPE_BUFFERS: [&str; 2] = ["rotary_emb.cos_cached", "rotary_emb.sin_cached"];

pub(crate) const TEXT_ONLY_WARNING: &str =
    "only the text model of this release is loaded, so it takes no images, video or audio";

/// What the tensors of a vision tower and its projector start with in a Hugging Face folder, after any `model.`.
pub(crate) const VISION_MODULES: [&str; 7] =
    ["vision_tower", "vision_model", "visual", "connector", "multi_modal_projector", "embed_vision", "vision_embedder"];

/// The most tensors that a warning names.
const MAX_NAMED: usize = 3;

/// Where the tensors of the text model are. A multimodal release nests them, and Nemotron-H has a name of its own.
#[derive(Clone, Copy)]
struct Prefixes {
    /// What stands in place of `model.`.
    model: &'static str,
    /// What comes before `lm_head.`.
    lm_head: &'static str,
}

impl Prefixes {
    const PLAIN: Self = Self { model: "model.", lm_head: "" };
    const NESTED: [Self; 5] = [
        Self { model: "model.text_model.", lm_head: "" },
        Self { model: "backbone.", lm_head: "" },
        Self { model: "model.language_model.", lm_head: "" },
        Self { model: "language_model.model.", lm_head: "language_model." },
        Self { model: "thinker.model.", lm_head: "thinker." },
    ];

    fn detect(tensors: &Tensors) -> Self {
        // A model that was saved without its LM head has no prefix.
        if tensors.contains_key("embed_tokens.weight") {
            return Self { model: "", lm_head: "" };
        }
        let is_used = |prefixes: &Self| tensors.keys().any(|name| name.starts_with(prefixes.model));
        Self::NESTED.into_iter().find(is_used).unwrap_or(Self::PLAIN)
    }
}

/// Parts of the usual tensor names, each with what a family has in its place.
///
/// They are replaced one after another until the files have the name, since writers differ in how many they use.
pub(crate) type Renames = &'static [(&'static str, &'static str)];

/// A tensor that a family has loaded.
pub(crate) struct LoadedTensor {
    pub stored_name: String,
    /// The tensors of single experts all have the name of their stack.
    pub gguf_name: String,
    pub shape: Vec<usize>,
    /// The tensor as it is stored.
    pub weight: Weight,
    /// The type that it has after any quantization.
    pub dtype: DType,
}

/// What a family builds its plan from. It records which tensors were used, so that none is silently left out.
pub(crate) struct Checkpoint {
    pub config: Config,
    /// Whether the tensors went through a GGUF converter, which permutes and offsets some, depending on the family.
    pub is_converted: bool,
    /// One sentence for each thing that was left out or assumed.
    pub warnings: Vec<String>,
    /// Whether the plan is to take the output of a vision tower.
    pub takes_images: bool,
    /// Whether sentence-transformers has saved a pooling beside it. That makes a decoder an embedding model.
    pub has_pooling_module: bool,
    /// The LoRA adapters whose updates its linear layers get.
    pub adapters: Vec<Arc<Adapter>>,
    /// The tensors of those that were used, each with the index of its adapter.
    adapted: RefCell<BTreeSet<(usize, String)>>,
    /// The naming convention of the tensors. In an APR file it may differ from that of the config.
    naming: Format,
    prefixes: Prefixes,
    renames: Renames,
    tensors: Tensors,
    used: RefCell<BTreeSet<String>>,
    /// The tensors in the order in which they were loaded, if a caller has asked for that.
    log: RefCell<Option<Vec<LoadedTensor>>>,
    /// Prefixes of the tensors that may stay unused.
    skipped: RefCell<Vec<String>>,
    /// A prefix that a family asks for, and what the files have in its place.
    alias: RefCell<Option<(String, &'static str)>>,
}

impl Checkpoint {
    pub fn new(config: Config, naming: Format, tensors: Tensors) -> Self {
        Self {
            config,
            is_converted: naming == Format::Gguf,
            warnings: Vec::new(),
            takes_images: false,
            has_pooling_module: false,
            adapters: Vec::new(),
            adapted: RefCell::default(),
            naming,
            prefixes: Prefixes::detect(&tensors),
            renames: &[],
            tensors,
            used: RefCell::default(),
            log: RefCell::default(),
            skipped: RefCell::default(),
            alias: RefCell::default(),
        }
    }

    /// Runs `load`, and also returns each tensor that it loaded, once.
    pub fn record<T>(&mut self, load: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Vec<LoadedTensor>)> {
        self.log.replace(Some(Vec::new()));
        let result = load(self)?;
        let mut loaded = self.log.take().unwrap_or_default();
        let mut seen = BTreeSet::new();
        loaded.retain(|tensor| seen.insert(tensor.stored_name.clone()));
        Ok((result, loaded))
    }

    /// Every tensor in the files, whether or not it is used.
    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }

    pub fn has_gguf_names(&self) -> bool {
        self.naming == Format::Gguf
    }

    /// The name under which the files have a tensor.
    fn stored_name(&self, name: &Name) -> String {
        let mut name = self.with_prefix(name.in_format(self.naming));
        for (usual, own) in self.renames {
            if self.tensors.contains_key(&name) {
                break;
            }
            name = name.replace(usual, own);
        }
        name
    }

    fn with_prefix(&self, name: &str) -> String {
        if let Some((asked, stored)) = &*self.alias.borrow()
            && let Some(rest) = name.strip_prefix(asked)
        {
            return format!("{stored}{rest}");
        }
        let is_outside_text_model =
            |rest: &&str| rest.starts_with("audio_tower.") || rest.starts_with("multi_modal_projector.");
        match name.strip_prefix("model.").filter(|rest| !is_outside_text_model(rest)) {
            Some(rest) => format!("{}{rest}", self.prefixes.model),
            None if name.starts_with("lm_head.") => format!("{}{name}", self.prefixes.lm_head),
            None => name.to_owned(),
        }
    }

    pub fn set_renames(&mut self, renames: Renames) {
        self.renames = renames;
    }

    /// From now on, names that start with `asked` are looked up with `stored` in its place.
    pub fn alias(&self, asked: String, stored: &'static str) {
        self.alias.replace(Some((asked, stored)));
    }

    pub fn has(&self, name: &Name) -> bool {
        !name.in_format(self.naming).is_empty() && self.tensors.contains_key(&self.stored_name(name))
    }

    /// Gives a tensor another name, if it exists and no tensor has that name.
    pub fn rename(&mut self, old: &Name, new: &Name) {
        if !self.has(new)
            && let Some(tensor) = self.tensors.remove(&self.stored_name(old))
        {
            self.tensors.insert(self.stored_name(new), tensor);
        }
    }

    /// The shape of a tensor, outermost dimension first.
    pub fn shape(&self, name: &Name) -> Result<&[usize]> {
        Ok(&self.find(&self.stored_name(name))?.shape)
    }

    pub fn is_float(&self, name: &Name) -> bool {
        self.find(&self.stored_name(name)).is_ok_and(|tensor| matches!(tensor.data, Ok((dtype, _)) if dtype.is_float()))
    }

    /// The outermost dimension of a tensor.
    pub fn rows(&self, name: &Name) -> Result<usize> {
        Ok(self.shape(name)?.first().copied().unwrap_or(1))
    }

    pub fn matrix(&self, name: &Name, rows: usize, columns: usize, quant: Option<Quant>) -> Result<Weight> {
        self.tensor(name, &[rows, columns], quant)
    }

    /// A tensor of any shape, as a matrix whose rows are its last dimension.
    pub fn tensor(&self, name: &Name, shape: &[usize], quant: Option<Quant>) -> Result<Weight> {
        self.quantized(name, self.take(name, shape)?, quant)
    }

    /// The weight of a convolution, as a matrix with a row for each output channel.
    pub fn conv_weight(&self, name: &Name, shape: &[usize], quant: Option<Quant>) -> Result<Weight> {
        let all = self.take(name, shape)?;
        let columns = shape[1..].iter().product();
        ensure!(all.dtype().is_float(), Model, "the convolution `{}` must not be quantized", self.stored_name(name));
        self.quantized(name, Weight::new(all.dtype(), shape[0], columns, all.stored(0..all.rows()))?, quant)
    }

    /// Quantizes the tensor that was loaded last, or a view of it, if the user asked for that.
    pub fn quantized(&self, tensor: &Name, weight: Weight, quant: Option<Quant>) -> Result<Weight> {
        let dtype = weight.dtype();
        let Some(quant) = quant else { return Ok(weight) };
        if !dtype.is_float() {
            let error = error!(
                InvalidInput,
                "it is already quantized ({dtype}), and only float weights can be quantized while loading"
            );
            return Err(error.remedy("drop {}", &[OptionName::Quant]));
        }
        let layers = self.config.count(&name("num_hidden_layers", "block_count"), Some(1))?;
        let dtype = quant.dtype(tensor.in_format(Format::Gguf), layers, weight.columns());
        let weight = weight.quantized(dtype);
        if let Some(loaded) = self.log.borrow_mut().iter_mut().flatten().next_back() {
            loaded.dtype = weight.dtype();
        }
        Ok(weight)
    }

    /// A linear layer's [own weights](Self::base_weights), and the updates that adapters have under its name.
    pub fn linear_weights(
        &self,
        name: &Name,
        rows: usize,
        columns: usize,
        needs_bias: bool,
        quant: Option<Quant>,
    ) -> Result<LinearWeights> {
        let base = self.base_weights(name, rows, columns, needs_bias, quant)?;
        Ok(LinearWeights { loras: self.loras(name, rows, columns)?, ..base })
    }

    /// A linear layer's `weight`, and its `bias` if it must have one or the file has one.
    pub fn base_weights(
        &self,
        name: &Name,
        rows: usize,
        columns: usize,
        needs_bias: bool,
        quant: Option<Quant>,
    ) -> Result<LinearWeights> {
        let weight = self.matrix(&name.join("weight", "weight"), rows, columns, quant)?;
        let bias = name.join("bias", "bias");
        let bias = if needs_bias || self.has(&bias) { Some(Arc::from(self.vector(&bias, rows)?)) } else { None };
        Ok(LinearWeights::new(weight, bias))
    }

    /// Declares that the tensors whose names start like this play no part in the model.
    pub fn skip(&self, prefix: &Name) {
        let prefix = self.stored_name(prefix);
        if !prefix.is_empty() {
            self.skipped.borrow_mut().push(prefix);
        }
    }

    /// Leaves out the vision and audio towers of a multimodal release.
    pub fn skip_other_media(&mut self) {
        let parts = VISION_MODULES.iter().chain(&["audio_tower", "embed_audio"]);
        self.skipped.get_mut().extend(parts.flat_map(|part| [format!("{part}."), format!("model.{part}.")]));
        self.warnings.push(TEXT_ONLY_WARNING.into());
    }

    /// Copies a small tensor as f32, and releases its pages of the file.
    pub fn vector(&self, name: &Name, len: usize) -> Result<Vec<f32>> {
        self.floats(name, &[len])
    }

    /// The same for a tensor of any shape.
    pub fn floats(&self, name: &Name, shape: &[usize]) -> Result<Vec<f32>> {
        let weight = self.take(name, shape)?;
        let values = weight.to_f32();
        weight.stored(0..weight.rows()).release();
        Ok(values)
    }

    fn find(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            error!(Model, "tensor `{name}` is missing; the weights are incomplete or do not match the model's settings")
        })
    }

    /// Checks a tensor's type and shape, and marks it as used. Formats differ on dimensions of 1, so those are ignored.
    fn take(&self, name: &Name, shape: &[usize]) -> Result<Weight> {
        let gguf_name = name.in_format(Format::Gguf);
        let name = self.stored_name(name);
        let tensor = self.find(&name)?;
        let (dtype, bytes) = tensor.data.clone().map_err(|reason| error!(Model, "tensor `{name}` {reason}"))?;
        ensure!(
            tensor.shape.iter().filter(|&&len| len != 1).eq(shape.iter().filter(|&&len| len != 1)),
            Model,
            "tensor `{name}` has shape {:?}, but the model's settings call for {shape:?}; download the model again",
            tensor.shape
        );
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let has_same_rows = dtype.is_float() || tensor.shape.last() == Some(&columns);
        ensure!(has_same_rows, Model, "tensor `{name}` is quantized along the wrong axis; download the model again");
        let weight = match &tensor.transcode {
            Some(transcode) => Weight::transcoded(dtype, outer.iter().product(), columns, bytes, transcode.clone()),
            None => Weight::new(dtype, outer.iter().product(), columns, bytes),
        }?;
        if let Some(log) = &mut *self.log.borrow_mut() {
            log.push(LoadedTensor {
                stored_name: name.clone(),
                gguf_name: gguf_name.to_owned(),
                shape: shape.to_vec(),
                weight: weight.clone(),
                dtype,
            });
        }
        self.used.borrow_mut().insert(name);
        Ok(match &tensor.scales {
            Some(scales) => weight.with_scales(scales.clone()),
            None => weight,
        })
    }

    /// Checks the tensors that the family did not use, and returns a warning if there are any.
    ///
    /// Transformers passes over such tensors, and a trainer's extra head does no harm. But one inside a layer, or a
    /// scale beside a weight, is refused, since running without it would be wrong. So is any in a GGUF file, as in
    /// llama.cpp.
    pub fn check_unused(&self) -> Result<Option<String>> {
        let used = self.used.borrow();
        let is_ignored = |name: &str| {
            name.ends_with("rotary_emb.inv_freq") || self.skipped.borrow().iter().any(|prefix| name.starts_with(prefix))
        };
        let unused = Vec::from_iter(self.tensors.keys().filter(|name| !used.contains(*name) && !is_ignored(name)));
        let layer_lists = BTreeSet::from_iter(used.iter().filter_map(|name| layer_list_of(name)));
        let modules = BTreeSet::from_iter(used.iter().map(|name| module_of(name)));
        let is_spare = |name: &str| {
            let is_in_layer = layer_list_of(name).is_some_and(|list| layer_lists.contains(list));
            let may_change_a_weight = modules.contains(module_of(name)) && !name.ends_with(".bias");
            let is_rope_buffer = ROPE_BUFFERS.iter().any(|end| name.ends_with(end));
            !self.has_gguf_names() && (is_rope_buffer || !(is_in_layer || may_change_a_weight))
        };
        if let Some(name) = unused.iter().find(|name| !is_spare(name)) {
            return Err(error!(
                Model,
                "tensor `{name}` has no place in the model that the settings describe; check the layer count, or \
                 download the model again"
            ));
        }
        let named = Vec::from_iter(unused.iter().take(MAX_NAMED).map(|name| format!("`{name}`"))).join(", ");
        Ok(match unused.len() {
            0 => None,
            1..=MAX_NAMED => Some(format!("the model has no use for these tensors, which are left out: {named}")),
            count => Some(format!("the model has no use for {count} tensors, which are left out, such as {named}")),
        })
    }

    /// The number of values in the tensors that were used.
    pub fn parameters(&self) -> u64 {
        let used = self.used.borrow();
        used.iter().map(|name| self.tensors[name].shape.iter().map(|&n| n as u64).product::<u64>()).sum()
    }
}

/// A tensor's name without its last part.
fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}

/// What comes before the first number in a name, such as `model.layers.`, if it has one.
fn layer_list_of(name: &str) -> Option<&str> {
    around_layer(name).map(|(list, ..)| list)
}

/// Splits a name such as `model.layers.3.mlp.up_proj.weight` around its first number.
fn around_layer(name: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for part in name.split('.') {
        if let Ok(layer) = part.parse() {
            return Some((&name[..start], layer, &name[start + part.len()..]));
        }
        start += part.len() + 1;
    }
    None
}
