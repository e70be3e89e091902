//! GGUF models, whole or split over several files.

mod generation;
pub(crate) mod header;
pub(crate) mod mmproj;
mod nemotron;
pub(crate) mod ollama;
mod sampling;
mod scales;
pub(crate) mod text;

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use crate::{
    checkpoint::{
        Checkpoint,
        config::{Config, Format},
        tensors::{Tensor, check_tail, merge_shard},
    },
    files::safe_paths::check_file,
    metadata::sidecars::not_a_model,
};
use header::Header;

/// Parses a name such as `model-00002-of-00003.gguf` into what precedes the numbers, the numbers, and what follows.
pub fn split_name(name: &str) -> Option<(&str, usize, usize, &str)> {
    let middle = name.to_ascii_lowercase().rfind("-of-")?;
    let number = |digits: &str| digits.bytes().all(|b| b.is_ascii_digit()).then(|| digits.parse().ok())?;
    let start = middle.checked_sub(5)?;
    let part = number(name.get(start..middle)?)?;
    let count = number(name.get(middle + 4..middle + 9)?)?;
    Some((&name[..start], part, count, &name[middle + 9..]))
}

/// A GGUF model. The first part holds the metadata; the others are opened only when the weights are needed.
pub(crate) struct Gguf {
    pub first: Header,
    pub parts: Vec<PathBuf>,
}

impl Gguf {
    /// Opens the model that `path` is any part of.
    pub fn open(path: &Path) -> Result<Self> {
        let mut header = Header::read(path)?;
        if header.is_adapter() {
            return Err(not_a_model(&format!("{} is", path.display())));
        }
        let count = header.values["split.count"].as_u64().unwrap_or(1) as usize;
        if count <= 1 {
            ollama::translate_header(&mut header);
            return Ok(Self { first: header, parts: vec![path.to_owned()] });
        }
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let (stem, ..) = split_name(name).filter(|&(_, _, named, _)| named == count).ok_or_else(|| {
            let problem = format!("is one of {count} parts, but its name does not lead to the others");
            error!(Model, "{} {problem}; name them like model-00001-of-{count:05}.gguf", path.display())
        })?;
        let rest = &name[stem.len() + 5..];
        let parts: Vec<_> = (1..=count).map(|part| path.with_file_name(format!("{stem}{part:05}{rest}"))).collect();
        let mut first = read_part(&parts, 0)?;
        ollama::translate_header(&mut first);
        Ok(Self { first, parts })
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let path = &self.parts[0];
        let mut tensors = self.first.tensors().map_err(|error| error.in_file(path))?;
        check_tail(&self.first.file, &tensors, Tensor::bytes, path)?;
        for (index, path) in self.parts.iter().enumerate().skip(1) {
            let part = read_part(&self.parts, index)?;
            let more = part.tensors().map_err(|error| error.in_file(path))?;
            check_tail(&part.file, &more, Tensor::bytes, path)?;
            merge_shard(&mut tensors, more, path)?;
        }
        let Value::String(architecture) = &self.first.values["general.architecture"] else {
            return Err(error!(Model, "`general.architecture` is missing; download the model again").in_file(path));
        };
        // Such a file's weights were rotated before they were quantized, and its activations would have to be too.
        ensure!(
            self.first.values["prism.hadamard.version"].is_null(),
            Model,
            "{} has `prism.hadamard.version`, which is not supported; use a release of the model without that setting",
            path.display()
        );
        scales::attach(architecture, &mut tensors).map_err(|error| error.in_file(path))?;
        let mut values = self.first.settings().map_err(|error| error.in_file(path))?;
        ollama::translate_checkpoint(architecture, &mut tensors, &mut values);
        nemotron::repair(architecture, &tensors, &mut values);
        let mut checkpoint = Checkpoint::new(Config::new(Format::Gguf, architecture, values), Format::Gguf, tensors);
        ollama::skip_other_parts(&mut checkpoint);
        Ok(checkpoint)
    }
}

fn read_part(parts: &[PathBuf], index: usize) -> Result<Header> {
    let path = parts[index].display();
    let number = index + 1;
    let count = parts.len();
    ensure!(parts[index].exists(), Io, "part {number} of {count} is missing: download {path} too");
    check_file(&parts[index])?;
    let header = Header::read(&parts[index])?;
    ensure!(
        header.values["split.no"] == index && header.values["split.count"] == count,
        Model,
        "{path} is not part {number} of {count}, as its name says; download it again"
    );
    Ok(header)
}
