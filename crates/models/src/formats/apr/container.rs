//! Parses the header, metadata and index of an APR file. Every size is checked against the file's before use.

use serde_json::Value;
use tokenmill_core::{Bytes, Error, Result, ensure, error};

use super::blocks;
use crate::{
    checkpoint::tensors::{OverlapGuard, Tensors},
    files::read::check_json_size,
};

const HEADER_BYTES: usize = 64;
const MAX_METADATA_BYTES: usize = 64 << 20;
const MAX_TENSORS: usize = 1 << 16;

/// How much of the file is resident at a time while its checksum is taken.
const CHECKED_BYTES: usize = 4 << 20;

// Bits of the header's flags.
const ROW_MAJOR: usize = 0x400;
const QUANTIZED: usize = 0x20;

/// Flags for what is not supported. The others change nothing for a reader.
const REFUSED: [(usize, &str); 5] = [
    (0x1, "compressed with LZ4"),
    (0x2, "compressed with zstd"),
    (0x4, "encrypted"),
    (0x10, "one shard of a model"),
    (0x800, "column-major"),
];

pub(super) struct Container {
    file: Bytes,
    pub metadata: Value,
}

fn damaged(problem: &str) -> Error {
    error!(Model, "the file is damaged: {problem}; download or import it again")
}

/// The little-endian number in some bytes, saturated to `usize::MAX`.
fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0u64, |number, &byte| number << 8 | u64::from(byte)).try_into().unwrap_or(usize::MAX)
}

impl Container {
    pub fn read(file: Bytes) -> Result<Self> {
        let remedy = "import the model again without that option, or use its GGUF or safetensors release";
        ensure!(
            !file.starts_with(b"APRN"),
            Model,
            "it is APR version 1, which holds no language models; give version 2"
        );
        let header = file.get(..HEADER_BYTES).ok_or_else(|| damaged("it is truncated inside its header"))?;
        ensure!(header[4] == 2, Model, "APR version {} is not supported; use a file of version 2", header[4]);
        if crc32fast::hash(&[&header[..40], &header[44..]].concat()) as usize != number(&header[40..44]) {
            return Err(damaged("its header fails its checksum"));
        }
        let flags = number(&header[6..8]);
        if let Some((_, what)) = REFUSED.iter().find(|(flag, _)| flags & flag != 0) {
            return Err(error!(Model, "it is {what}, which is not supported; {remedy}"));
        }
        // `--preserve-q4k` writes GGML's order of dimensions and its type numbers. These flags are the only sign of
        // that.
        ensure!(
            flags & (QUANTIZED | ROW_MAJOR) != QUANTIZED,
            Model,
            "it was written with --preserve-q4k, in another layout; {remedy}"
        );

        let len = number(&header[20..24]);
        ensure!(len <= MAX_METADATA_BYTES, Model, "its metadata takes {len} bytes, over the limit of 64 MiB");
        let text =
            file.slice(number(&header[12..20]), len).ok_or_else(|| damaged("it is truncated inside its metadata"))?;
        check_json_size(&text).map_err(|problem| damaged(&format!("its metadata {problem}")))?;
        let padding = text.iter().rev().take_while(|&&byte| byte == 0).count();
        let metadata = serde_json::from_slice(&text[..len - padding]).ok().filter(Value::is_object);
        Ok(Self { metadata: metadata.ok_or_else(|| damaged("its metadata is not a JSON object"))?, file })
    }

    pub fn tensors(&self) -> Result<Tensors> {
        let file = &self.file;
        let count = number(&file[8..12]);
        ensure!(count <= MAX_TENSORS, Model, "it has {count} tensors, over the limit of {MAX_TENSORS}");
        let mut index = file.get(number(&file[24..32])..).unwrap_or_default();
        ensure!(
            !index.starts_with(b"[{") && !index.starts_with(b"{\""),
            Model,
            "it keeps its tensors as JSON, which is not supported; import the model again with `apr import`"
        );
        let mut take = |len: usize| index.split_off(..len).ok_or_else(|| damaged("it is truncated inside its index"));
        let data_start = number(&file[32..40]);
        let mut tensors = Tensors::new();
        let mut overlap_guard = OverlapGuard::new(file);
        for _ in 0..count {
            let name_len = number(take(2)?);
            let name = String::from_utf8_lossy(take(name_len)?).into_owned();
            let kind = take(1)?[0];
            let rank = take(1)?[0];
            let shape: Vec<usize> = take(8 * usize::from(rank))?.chunks(8).map(number).collect();
            let offset = number(take(8)?);
            let len = number(take(8)?);
            let bytes = file.slice(data_start.saturating_add(offset), len);
            let bytes = bytes.ok_or_else(|| damaged(&format!("it is truncated before the end of tensor `{name}`")))?;
            // The output matrix of a tied model may be listed, and empty.
            if bytes.is_empty() && name == "lm_head.weight" {
                continue;
            }
            overlap_guard.add(&name, &bytes)?;
            let tensor = blocks::tensor(kind, shape, bytes);
            let tensor =
                tensor.ok_or_else(|| damaged(&format!("the size of tensor `{name}` does not fit its shape")))?;
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(damaged(&format!("tensor `{name}` appears twice")));
            }
        }
        self.verify_checksum()?;
        Ok(tensors)
    }

    fn verify_checksum(&self) -> Result<()> {
        let end = self.file.len() - 4;
        let mut hasher = crc32fast::Hasher::new();
        for piece in
            (0..end).step_by(CHECKED_BYTES).filter_map(|start| self.file.slice(start, CHECKED_BYTES.min(end - start)))
        {
            hasher.update(&piece);
            piece.release();
        }
        if hasher.finalize() as usize == number(&self.file[end..]) {
            Ok(())
        } else {
            Err(damaged("it fails its checksum"))
        }
    }
}
