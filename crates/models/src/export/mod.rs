//! Quantizes a float model and saves it as a GGUF file that llama.cpp loads.
//!
//! The family loads the model as it would to run it, which gives each tensor its GGUF name and its type. A Hugging Face
//! model then needs what llama.cpp's converter does: other keys for its settings, and changes to some tensors.

mod convert;
mod hyperparameters;
mod metadata;
mod rope;
mod tensor;
mod text;

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use tokenmill_core::{Result, ensure, error};

use crate::{
    Quant, Source,
    checkpoint::{Checkpoint, LoadedTensor, TEXT_ONLY_WARNING, config::Format},
    families,
    formats::gguf::header::Header,
    layers::heads::{DraftHeadKind, DraftVocabulary, has_mtp_head},
};
use metadata::{Metadata, encode_string};
use tensor::OutputTensor;
pub use text::GgufText;

/// GGUF's default alignment of tensors.
const ALIGNMENT: usize = 32;

/// A GGUF file that is ready to be written. No weight has been read yet.
pub struct GgufExport {
    metadata: Metadata,
    tensors: Vec<OutputTensor>,
    /// The model's family.
    pub family: &'static str,
    /// The number of tokens that its vocabulary must have.
    pub vocab_size: usize,
    /// One sentence for each thing that the file or llama.cpp leaves out.
    pub warnings: Vec<String>,
}

impl GgufExport {
    /// Plans the file, or refuses a model that GGUF cannot express.
    ///
    /// A model that is not GGUF already also needs [its tokenizer](Self::set_text).
    pub fn new(source: &Source, quant: Quant) -> Result<Self> {
        ensure!(
            source.own_adapters().is_empty(),
            InvalidInput,
            "{} has a LoRA adapter, which the file would lack; quantize its base model",
            source.path().display()
        );
        let checkpoint = source.checkpoint()?;
        let mut export =
            Self::plan(checkpoint, source.gguf_header(), quant).map_err(|error| error.in_file(source.path()))?;
        if source.find_vision().is_ok_and(|vision| vision.is_some()) {
            export.warnings.retain(|warning| warning != TEXT_ONLY_WARNING);
            export.warnings.push(
                "the vision tower is not saved; to take images, the file needs the model's mmproj file beside it, which \
                 llama.cpp's convert_hf_to_gguf.py --mmproj writes"
                    .into(),
            );
        }
        if source.has_manifest_settings() {
            export.warnings.push("the manifest's template, system prompt, messages and parameters are left out".into());
        }
        Ok(export)
    }

    fn plan(mut checkpoint: Checkpoint, header: Option<&Header>, quant: Quant) -> Result<Self> {
        let mut dtypes = checkpoint.tensors().values().filter_map(|tensor| Some(tensor.data.as_ref().ok()?.0));
        if let Some(dtype) = dtypes.find(|dtype| !dtype.is_float()) {
            return Err(error!(
                InvalidInput,
                "it is already quantized ({dtype}), and a second rounding would lose more; use its F16 or BF16 release"
            ));
        }
        let has_mtp = has_mtp_head(&checkpoint);
        let head = has_mtp.then_some(DraftHeadKind::Mtp(DraftVocabulary::Whole));
        let (architecture, loaded) = checkpoint.record(|checkpoint| families::build(checkpoint, Some(quant), head))?;
        ensure!(
            header.is_some() || architecture.pooling.is_none(),
            InvalidInput,
            "an embedding model or a reranker cannot be saved from a folder; convert it with llama.cpp's \
             convert_hf_to_gguf.py, or quantize it while it loads"
        );
        let mut export = Self {
            metadata: Metadata::default(),
            tensors: Vec::new(),
            family: architecture.family,
            vocab_size: architecture.sizes.vocabulary,
            warnings: architecture.warnings,
        };
        match header {
            Some(header) => export.copy(header, &checkpoint, &loaded)?,
            None => export.convert(&checkpoint, loaded, has_mtp)?,
        }
        export.metadata.set("general.file_type", file_type(quant));
        export.metadata.set("general.quantization_version", 2usize);
        Ok(export)
    }

    /// Takes over all the metadata and tensors of a GGUF model.
    fn copy(&mut self, header: &Header, checkpoint: &Checkpoint, loaded: &[LoadedTensor]) -> Result<()> {
        for (key, value) in &header.entries {
            if !key.starts_with("split.") && key != "general.alignment" {
                self.metadata.set_encoded(key, header.file[value.clone()].to_vec());
            }
        }
        let dtypes = BTreeMap::from_iter(loaded.iter().map(|loaded| (&loaded.stored_name, loaded.dtype)));
        for (name, tensor) in checkpoint.tensors() {
            let mut output = OutputTensor::of_stored(name, tensor)?;
            if let Some(&dtype) = dtypes.get(name) {
                output.dtype = dtype;
            }
            self.tensors.push(output);
            if let (Some(scales), Some(module)) = (&tensor.scales, name.strip_suffix(".weight")) {
                self.tensors.push(OutputTensor::of_values(&format!("{module}.scale"), scales)?);
            }
        }
        Ok(())
    }

    fn convert(&mut self, checkpoint: &Checkpoint, loaded: Vec<LoadedTensor>, has_mtp: bool) -> Result<()> {
        let family = self.family;
        let remedy = "convert it with llama.cpp's convert_hf_to_gguf.py";
        let decoder = families::decoder_config(checkpoint)?.ok_or_else(|| {
            error!(
                InvalidInput,
                "only language models can be converted to GGUF, and this is a {family} model; {remedy}"
            )
        })?;
        let is_from_hugging_face = checkpoint.config.format == Format::HuggingFace && !checkpoint.is_converted;
        ensure!(is_from_hugging_face, InvalidInput, "it was made from a GGUF file; quantize that file");

        let settings = hyperparameters::describe(family, checkpoint, &decoder, has_mtp)?;
        self.tensors = settings.tensors;
        self.tensors.extend(convert::tensors(&decoder, loaded)?);
        self.metadata = settings.metadata;
        self.warnings.extend(settings.warnings);
        hyperparameters::check(&self.metadata, &self.tensors, &decoder)
    }

    /// Sets the vocabulary, chat templates and sampling defaults, in place of any that the model has.
    pub fn set_text(&mut self, text: &GgufText) {
        self.warnings.extend(text.write(&mut self.metadata));
    }

    /// The size of the file.
    pub fn file_bytes(&self) -> u64 {
        let tensors = self.tensors.iter().map(|tensor| tensor.bytes().next_multiple_of(ALIGNMENT) as u64);
        self.header().len() as u64 + tensors.sum::<u64>()
    }

    /// Quantizes the weights on so many threads, and writes the file.
    pub fn write(&self, output: &mut dyn Write, threads: usize) -> Result<()> {
        let mut write = |bytes: &[u8]| {
            output.write_all(bytes).map_err(|cause: io::Error| error!(Io, "cannot write the file: {cause}"))
        };
        write(&self.header())?;
        for tensor in &self.tensors {
            tensor.write(threads, &mut write)?;
            let bytes = tensor.bytes();
            write(&[0; ALIGNMENT][..bytes.next_multiple_of(ALIGNMENT) - bytes])?;
        }
        Ok(())
    }

    /// Everything that comes before the tensors' data.
    fn header(&self) -> Vec<u8> {
        let mut header = b"GGUF".to_vec();
        header.extend(3u32.to_le_bytes());
        header.extend((self.tensors.len() as u64).to_le_bytes());
        self.metadata.encode(&mut header);
        let mut offset = 0;
        for tensor in &self.tensors {
            encode_string(&tensor.name, &mut header);
            header.extend((tensor.shape.len() as u32).to_le_bytes());
            header.extend(tensor.shape.iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
            header.extend(tensor.type_number().to_le_bytes());
            header.extend((offset as u64).to_le_bytes());
            offset += tensor.bytes().next_multiple_of(ALIGNMENT);
        }
        header.resize(header.len().next_multiple_of(ALIGNMENT), 0);
        header
    }
}

/// llama.cpp's number for each mix.
fn file_type(quant: Quant) -> usize {
    match quant {
        Quant::Q4 => 2,
        Quant::Q8 => 7,
        Quant::Q4K => 15,
        Quant::Q5K => 17,
        Quant::Q6K => 18,
    }
}
