//! A model's settings and named tensors, in the same shape for every format. No tensor is copied.

pub(crate) mod config;
pub(crate) mod tensors;

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use tokenmill_core::{DType, LinearWeights, Result, Weight, ensure, error};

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
    ensure!(
        dtype.is_float(),
        InvalidInput,
        "it is already quantized ({dtype}), and only float weights can be quantized while loading; drop --quant"
    );
    Ok(weight.quantized(quant.dtype()))
}

/// What a family builds its plan from. It remembers which tensors were taken, so that none is silently left out.
pub(crate) struct Checkpoint {
    pub config: Config,
    /// Whether a GGUF converter has had the tensors. It reorders and offsets some, depending on the family.
    pub is_converted: bool,
    /// What was left out or assumed, a sentence each.
    pub warnings: Vec<String>,
    /// Whose names the tensors have.
    naming: Format,
    /// What a multimodal release has in place of `model.`, and before `lm_head.`.
    prefixes: [&'static str; 2],
    tensors: Tensors,
    taken: RefCell<BTreeSet<String>>,
    skipped: RefCell<Vec<String>>,
    /// A prefix that a family asks for, and what the files have in its place.
    alias: RefCell<Option<(String, &'static str)>>,
}

impl Checkpoint {
    pub fn new(config: Config, naming: Format, tensors: Tensors) -> Self {
        let nests = [
            ["model.language_model.", ""],
            ["language_model.model.", "language_model."],
            ["thinker.model.", "thinker."],
        ];
        let prefixes = nests.into_iter().find(|[body, _]| tensors.keys().any(|name| name.starts_with(body)));
        let (is_converted, prefixes) = (naming == Format::Gguf, prefixes.unwrap_or(["model.", ""]));
        let (taken, skipped, alias, warnings) = Default::default();
        Self { config, is_converted, warnings, naming, prefixes, tensors, taken, skipped, alias }
    }

    pub fn has_gguf_names(&self) -> bool {
        self.naming == Format::Gguf
    }

    fn spell(&self, name: &Name) -> String {
        let (name, [body, head]) = (name.spelled(self.naming), self.prefixes);
        if let Some((asked, stored)) = &*self.alias.borrow()
            && let Some(rest) = name.strip_prefix(asked)
        {
            return format!("{stored}{rest}");
        }
        let is_beside_text =
            |rest: &&str| rest.starts_with("audio_tower.") || rest.starts_with("multi_modal_projector.");
        match name.strip_prefix("model.").filter(|rest| !is_beside_text(rest)) {
            Some(rest) => format!("{body}{rest}"),
            None => format!("{}{name}", if name.starts_with("lm_head.") { head } else { "" }),
        }
    }

    pub fn alias(&self, asked: String, stored: &'static str) {
        self.alias.replace(Some((asked, stored)));
    }

    pub fn has(&self, name: &Name) -> bool {
        !name.spelled(self.naming).is_empty() && self.tensors.contains_key(&self.spell(name))
    }

    /// The outermost dimension of a tensor.
    pub fn rows(&self, name: &Name) -> Result<usize> {
        Ok(self.find(&self.spell(name))?.shape.first().copied().unwrap_or(1))
    }

    pub fn matrix(&self, name: &Name, rows: usize, columns: usize, quant: Option<Quant>) -> Result<Weight> {
        self.tensor(name, &[rows, columns], quant)
    }

    /// A tensor of any shape, as a matrix whose rows are its last dimension.
    pub fn tensor(&self, name: &Name, shape: &[usize], quant: Option<Quant>) -> Result<Weight> {
        quantized(self.take(name, shape)?, quant)
    }

    /// The filters of a convolution, as a matrix with a row for each.
    pub fn filters(&self, name: &Name, shape: &[usize], quant: Option<Quant>) -> Result<Weight> {
        let all = self.take(name, shape)?;
        quantized(Weight::new(all.dtype(), shape[0], shape[1..].iter().product(), all.stored(0..all.rows()))?, quant)
    }

    /// The `weight` under a name, with the `bias` beside it if there is one.
    pub fn affine(
        &self,
        name: &Name,
        rows: usize,
        columns: usize,
        needs_bias: bool,
        quant: Option<Quant>,
    ) -> Result<LinearWeights> {
        let weight = self.matrix(&name.join("weight", "weight"), rows, columns, quant)?;
        let bias = name.join("bias", "bias");
        let bias = (needs_bias || self.has(&bias)).then(|| self.vector(&bias, rows));
        Ok(LinearWeights { weight, bias: bias.transpose()?.map(Arc::from) })
    }

    /// Declares that the tensors whose names start like this play no part in the model.
    pub fn skip(&self, prefix: &Name) {
        self.skipped.borrow_mut().extend(Some(self.spell(prefix)).filter(|prefix| !prefix.is_empty()));
    }

    /// Leaves out the parts of a multimodal release that see and hear.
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

    /// Formats differ on dimensions of 1, so those are not compared.
    fn take(&self, name: &Name, shape: &[usize]) -> Result<Weight> {
        let name = self.spell(name);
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
        self.taken.borrow_mut().insert(name);
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        match tensor.transcode {
            Some(transcode) => Weight::transcoded(dtype, outer.iter().product(), columns, bytes, transcode),
            None => Weight::new(dtype, outer.iter().product(), columns, bytes),
        }
    }

    /// Refuses a checkpoint with a tensor that its family did not take, since running without it would be wrong.
    pub fn check_all_taken(&self) -> Result<()> {
        let taken = self.taken.borrow();
        // Old Transformers releases saved the RoPE frequencies, which follow from the settings.
        let is_idle = |name: &str| {
            name.ends_with("rotary_emb.inv_freq") || self.skipped.borrow().iter().any(|prefix| name.starts_with(prefix))
        };
        match self.tensors.keys().find(|name| !taken.contains(*name) && !is_idle(name)) {
            Some(name) => Err(error!(
                Model,
                "tensor `{name}` has no place in the model that the settings describe; check the layer count, or \
                 download the model again"
            )),
            None => Ok(()),
        }
    }

    pub fn parameters(&self) -> u64 {
        let taken = self.taken.borrow();
        taken.iter().map(|name| self.tensors[name].shape.iter().map(|&n| n as u64).product::<u64>()).sum()
    }
}
