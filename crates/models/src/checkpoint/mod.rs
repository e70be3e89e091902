//! A model's config and named tensors, in the same form for every file format. No tensor is copied.

pub(crate) mod config;
pub(crate) mod tensors;

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use tokenmill_core::{DType, LinearWeights, OptionName, Result, Weight, ensure, error};

use config::{Config, Format, Name};
use tensors::{Tensor, Tensors};

/// How to quantize float weights while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quant {
    /// Q8_0: about half the size of 16-bit weights, with little loss.
    Q8,
    /// Q4_0, with the output matrix in Q8_0: about a third of the size, with a loss that small models feel.
    Q4,
}

impl Quant {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Quant::Q8 => DType::Q8_0,
            Quant::Q4 => DType::Q4_0,
        }
    }
}

fn quantized(weight: Weight, quant: Option<Quant>) -> Result<Weight> {
    let dtype = weight.dtype();
    let Some(quant) = quant else { return Ok(weight) };
    if !dtype.is_float() {
        let error = error!(
            InvalidInput,
            "it is already quantized ({dtype}), and only float weights can be quantized while loading"
        );
        return Err(error.remedy("drop {}", &[OptionName::Quant]));
    }
    Ok(weight.quantized(quant.dtype()))
}

/// Where the tensors of the text model are. A multimodal release nests them.
#[derive(Clone, Copy)]
struct Prefixes {
    /// What stands in place of `model.`.
    model: &'static str,
    /// What comes before `lm_head.`.
    lm_head: &'static str,
}

impl Prefixes {
    const PLAIN: Self = Self { model: "model.", lm_head: "" };
    const NESTED: [Self; 3] = [
        Self { model: "model.language_model.", lm_head: "" },
        Self { model: "language_model.model.", lm_head: "language_model." },
        Self { model: "thinker.model.", lm_head: "thinker." },
    ];

    fn detect(tensors: &Tensors) -> Self {
        let is_used = |prefixes: &Self| tensors.keys().any(|name| name.starts_with(prefixes.model));
        Self::NESTED.into_iter().find(is_used).unwrap_or(Self::PLAIN)
    }
}

/// What a family builds its plan from. It records which tensors were used, so that none is silently left out.
pub(crate) struct Checkpoint {
    pub config: Config,
    /// Whether the tensors went through a GGUF converter, which permutes and offsets some, depending on the family.
    pub is_converted: bool,
    /// One sentence for each thing that was left out or assumed.
    pub warnings: Vec<String>,
    /// The naming convention of the tensors. In an APR file it may differ from that of the config.
    naming: Format,
    prefixes: Prefixes,
    tensors: Tensors,
    used: RefCell<BTreeSet<String>>,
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
            naming,
            prefixes: Prefixes::detect(&tensors),
            tensors,
            used: RefCell::default(),
            skipped: RefCell::default(),
            alias: RefCell::default(),
        }
    }

    pub fn has_gguf_names(&self) -> bool {
        self.naming == Format::Gguf
    }

    /// The name under which the files have a tensor.
    fn stored_name(&self, name: &Name) -> String {
        let name = name.in_format(self.naming);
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

    /// From now on, names that start with `asked` are looked up with `stored` in its place.
    pub fn alias(&self, asked: String, stored: &'static str) {
        self.alias.replace(Some((asked, stored)));
    }

    pub fn has(&self, name: &Name) -> bool {
        !name.in_format(self.naming).is_empty() && self.tensors.contains_key(&self.stored_name(name))
    }

    /// The outermost dimension of a tensor.
    pub fn rows(&self, name: &Name) -> Result<usize> {
        Ok(self.find(&self.stored_name(name))?.shape.first().copied().unwrap_or(1))
    }

    pub fn matrix(&self, name: &Name, rows: usize, columns: usize, quant: Option<Quant>) -> Result<Weight> {
        self.tensor(name, &[rows, columns], quant)
    }

    /// A tensor of any shape, as a matrix whose rows are its last dimension.
    pub fn tensor(&self, name: &Name, shape: &[usize], quant: Option<Quant>) -> Result<Weight> {
        quantized(self.take(name, shape)?, quant)
    }

    /// The weight of a convolution, as a matrix with a row for each output channel.
    pub fn conv_weight(&self, name: &Name, shape: &[usize], quant: Option<Quant>) -> Result<Weight> {
        let all = self.take(name, shape)?;
        let columns = shape[1..].iter().product();
        quantized(Weight::new(all.dtype(), shape[0], columns, all.stored(0..all.rows()))?, quant)
    }

    /// A linear layer's `weight`, and its `bias` if it must have one or the file has one.
    pub fn linear_weights(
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
        Ok(LinearWeights { weight, bias })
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
        let parts = [
            "vision_tower",
            "visual",
            "multi_modal_projector",
            "embed_vision",
            "vision_embedder",
            "audio_tower",
            "embed_audio",
        ];
        self.skipped.get_mut().extend(parts.iter().flat_map(|part| [format!("{part}."), format!("model.{part}.")]));
        self.warnings
            .push("only the text model of this release is loaded; images, video and audio are not supported".into());
    }

    /// Copies a small tensor as f32, and releases its pages of the file.
    pub fn vector(&self, name: &Name, len: usize) -> Result<Vec<f32>> {
        let weight = self.take(name, &[len])?;
        let values = weight.to_f32();
        weight.stored(0..1).release();
        Ok(values)
    }

    fn find(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| {
            error!(Model, "tensor `{name}` is missing; the weights are incomplete or do not match the model's settings")
        })
    }

    /// Checks a tensor's type and shape, and marks it as used. Formats differ on dimensions of 1, so those are ignored.
    fn take(&self, name: &Name, shape: &[usize]) -> Result<Weight> {
        let name = self.stored_name(name);
        let tensor = self.find(&name)?;
        let (dtype, bytes) = tensor.data.clone().map_err(|dtype| {
            error!(
                Model,
                "tensor `{name}` has weight type {dtype}, which is not supported; download a Q4_K_M, Q8_0 or BF16 \
                 release of the model instead"
            )
        })?;
        ensure!(
            tensor.shape.iter().filter(|&&len| len != 1).eq(shape.iter().filter(|&&len| len != 1)),
            Model,
            "tensor `{name}` has shape {:?}, but the model's settings call for {shape:?}; download the model again",
            tensor.shape
        );
        self.used.borrow_mut().insert(name);
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        match tensor.transcode {
            Some(transcode) => Weight::transcoded(dtype, outer.iter().product(), columns, bytes, transcode),
            None => Weight::new(dtype, outer.iter().product(), columns, bytes),
        }
    }

    /// Refuses a checkpoint with a tensor that its family did not use, since running without it would be wrong.
    pub fn check_all_used(&self) -> Result<()> {
        let used = self.used.borrow();
        // Old Transformers releases saved the RoPE frequencies, which follow from the settings.
        let is_ignored = |name: &str| {
            name.ends_with("rotary_emb.inv_freq") || self.skipped.borrow().iter().any(|prefix| name.starts_with(prefix))
        };
        match self.tensors.keys().find(|name| !used.contains(*name) && !is_ignored(name)) {
            Some(name) => Err(error!(
                Model,
                "tensor `{name}` has no place in the model that the settings describe; check the layer count, or \
                 download the model again"
            )),
            None => Ok(()),
        }
    }

    /// The number of values in the tensors that were used.
    pub fn parameters(&self) -> u64 {
        let used = self.used.borrow();
        used.iter().map(|name| self.tensors[name].shape.iter().map(|&n| n as u64).product::<u64>()).sum()
    }
}
