//! whisper.cpp's `ggml-*.bin` files. One has Whisper's sizes, its mel filters, the tokens of text, and then each tensor
//! behind a small header, under OpenAI's name.

mod text;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tokenmill_core::{Bytes, DType, Error, Result, ensure, error};

use super::gguf::header::{Cursor, TYPE_NAMES, damaged, dtype_named};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format},
        tensors::{Tensor, Tensors},
    },
    metadata::text::TextConfig,
};

/// The numbers after the magic, by their names in `config.json`. The decoder has the encoder's width.
const SIZES: [&str; 10] = [
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "decoder_width",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
];

/// The frequencies that each mel filter has a weight for.
const FREQUENCIES: u32 = 201;

const MAX_TOKENS: u32 = 1 << 20;
const MAX_TENSORS: usize = 1 << 16;

/// Parts of OpenAI's names, each with what Transformers has in its place. They are replaced in this order.
const RENAMES: [(&str, &str); 17] = [
    (".blocks.", ".layers."),
    (".attn.", ".self_attn."),
    (".attn_ln.", ".self_attn_layer_norm."),
    (".cross_attn.", ".encoder_attn."),
    (".cross_attn_ln.", ".encoder_attn_layer_norm."),
    (".query.", ".q_proj."),
    (".key.", ".k_proj."),
    (".value.", ".v_proj."),
    (".out.", ".out_proj."),
    (".mlp.0.", ".fc1."),
    (".mlp.2.", ".fc2."),
    (".mlp_ln.", ".final_layer_norm."),
    (".ln_post.", ".layer_norm."),
    (".ln.", ".layer_norm."),
    (".positional_embedding", ".embed_positions.weight"),
    (".token_embedding.", ".embed_tokens."),
    ("model.decoder.proj.", "proj_out."),
];

pub(crate) struct WhisperCpp {
    path: PathBuf,
    /// What `config.json` would say.
    config: Value,
    /// The bytes of each token of text.
    tokens: Vec<Vec<u8>>,
    tensors: Tensors,
}

impl WhisperCpp {
    /// Other programs had files with the same magic, but with no mel filters after their sizes.
    pub fn recognizes(file: &[u8]) -> bool {
        let number = |index: usize| file.as_chunks().0.get(index).copied().map(u32::from_le_bytes);
        file.starts_with(b"lmgg") && number(12) == number(10) && number(13) == Some(FREQUENCIES)
    }

    pub fn open(path: &Path, file: &Bytes) -> Result<Self> {
        Self::read(path, file).map_err(|error| error.in_file(path))
    }

    fn read(path: &Path, file: &Bytes) -> Result<Self> {
        let cursor = &mut Cursor::new(file, 4);
        let mut config = json!({});
        for key in SIZES {
            config[key] = cursor.u32()?.into();
        }
        let quantization_version = cursor.u32()? / 1000;
        // These are Whisper's usual filters, which the front end computes.
        let filter_weights = cursor.u32()? as usize * cursor.u32()? as usize;
        cursor.take(filter_weights.saturating_mul(size_of::<f32>()))?;

        let count = cursor.u32()?;
        ensure!(count <= MAX_TOKENS, Model, "it has {count} tokens, over the limit of {MAX_TOKENS}; download it again");
        let mut tokens = Vec::new();
        for _ in 0..count {
            let len = cursor.u32()?;
            tokens.push(cursor.take(len as usize)?.to_vec());
        }

        let mut tensors = Tensors::new();
        while cursor.offset < file.len() {
            let (name, tensor) = read_tensor(file, cursor, quantization_version)?;
            let renamed = RENAMES.iter().fold(format!("model.{name}"), |name, (old, new)| name.replace(old, new));
            if tensors.insert(renamed, tensor).is_some() || tensors.len() > MAX_TENSORS {
                return Err(damaged(&format!("tensor `{name}` is one too many")));
            }
        }
        // The header lacks two of these sizes, and one converter puts a limit on tokens in place of the third.
        for (key, tensor) in [
            ("encoder_ffn_dim", "model.encoder.layers.0.fc1.weight"),
            ("decoder_ffn_dim", "model.decoder.layers.0.fc1.weight"),
            ("max_target_positions", "model.decoder.embed_positions.weight"),
        ] {
            let tensor = tensors.get(tensor).ok_or_else(|| error!(Model, "it lacks weights; download it again"))?;
            config[key] = tensor.shape[0].into();
        }
        Ok(Self { path: path.to_owned(), config, tokens, tensors })
    }

    pub fn checkpoint(&self) -> Checkpoint {
        let mut config = Config::new(Format::HuggingFace, "whisper", self.config.clone());
        config.origin = "its header";
        Checkpoint::new(config, Format::HuggingFace, self.tensors.clone())
    }

    pub fn text(&self) -> Result<TextConfig> {
        text::text_config(&self.tokens, self.vocab_size()).ok_or_else(|| self.foreign_vocabulary())
    }

    /// What `generation_config.json` would say.
    pub fn generation_config(&self) -> Result<Value> {
        text::generation_config(&self.tokens, self.vocab_size()).ok_or_else(|| self.foreign_vocabulary())
    }

    fn vocab_size(&self) -> usize {
        self.config["vocab_size"].as_u64().unwrap_or(0) as usize
    }

    fn foreign_vocabulary(&self) -> Error {
        error!(Model, "its tokens are not laid out as Whisper's; use the model's Hugging Face folder")
            .in_file(&self.path)
    }
}

fn read_tensor(file: &Bytes, cursor: &mut Cursor, quantization_version: u32) -> Result<(String, Tensor)> {
    let [rank, name_len, kind] = [cursor.u32()?, cursor.u32()?, cursor.u32()?];
    if !(1..=4).contains(&rank) || name_len > 256 {
        return Err(damaged("the header of a tensor is not valid"));
    }
    let mut shape = (0..rank).map(|_| Ok(cursor.u32()? as usize)).collect::<Result<Vec<_>>>()?;
    let name = String::from_utf8_lossy(cursor.take(name_len as usize)?).into_owned();

    let dtype = TYPE_NAMES.get(kind as usize).and_then(|name| dtype_named(name)).filter(|&it| it != DType::NVFP4);
    let dtype = dtype.ok_or_else(|| {
        error!(Model, "tensor `{name}` has weight type {kind}, which is not supported; use the F16 or Q8_0 file")
    })?;
    // ggml changed the order of the codes in version 1, and the scales of these three types in version 2.
    let oldest_version = match dtype {
        DType::Q4_0 | DType::Q4_1 | DType::Q8_0 => 2,
        _ => u32::from(!dtype.is_float()),
    };
    ensure!(
        quantization_version >= oldest_version,
        Model,
        "it has {dtype} in a layout that ggml gave up in 2023; download the model again"
    );
    let row_bytes = dtype.bytes_for(shape[0]);
    let size = row_bytes.and_then(|row| shape[1..].iter().try_fold(row, |size, &len| size.checked_mul(len)));
    let bytes = size.and_then(|size| file.slice(cursor.offset, size));
    let bytes = bytes.ok_or_else(|| error!(Model, "the file is truncated in tensor `{name}`; download it again"))?;
    cursor.offset += bytes.len();
    shape.reverse();
    Ok((name, Tensor::new(shape, dtype, bytes)))
}
