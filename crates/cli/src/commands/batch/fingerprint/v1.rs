//! The fingerprint in outputs of version 1. It is only compared with stored records, and must not change.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use tokenmill::{Error, LoadOptions, ModelInfo, Result};

use super::{Fingerprint, of_parts, spell_options};

/// A file of weights is identified by this many samples of this many bytes.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: u64 = 1024;

/// It covers samples of all the weights in a model's folder, and none of its other files.
pub fn of_model(info: &ModelInfo, options: &LoadOptions) -> Result<Fingerprint> {
    let weights = sample(&info.path).map_err(|cause| Error::io("read", &info.path, &cause))?;
    // Loading the model drains a pipe, so version 1 hashed a piped template as empty.
    let template_file = options.chat_template.as_deref().filter(|path| path.is_file());
    let template = template_file.map(tokenmill_models::read_text).transpose()?;
    let summary = format!("{} {} {}", info.family, info.parameters, spell_options(options)?);
    Ok(of_parts(&[summary.as_bytes(), &weights, template.unwrap_or_default().as_bytes()]))
}

/// Samples from all over a file, or from all the weights in a folder.
fn sample(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if !path.is_dir() {
        return sample_file(path, &mut bytes).map(|()| bytes);
    }
    let holds_weights = |entry: &PathBuf| {
        let name = entry.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = name.strip_suffix(".zip").unwrap_or(&name);
        [".safetensors", ".mlmodelc", ".mlpackage"].iter().any(|kind| name.ends_with(kind))
    };
    let mut pending = Vec::from_iter(entries(path)?.into_iter().filter(holds_weights).rev());
    while let Some(entry) = pending.pop() {
        if entry.is_file() {
            sample_file(&entry, &mut bytes)?;
        } else if entry.is_dir() {
            // Skip links to folders, which could form a loop, and hidden files, which file managers create and delete.
            let is_kept = |inner: &PathBuf| {
                let is_hidden = inner.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
                !is_hidden && (inner.is_file() || !inner.is_symlink())
            };
            pending.extend(entries(&entry)?.into_iter().filter(is_kept).rev());
        }
    }
    Ok(bytes)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn sample_file(path: &Path, bytes: &mut Vec<u8>) -> io::Result<()> {
    let mut file = File::open(path)?;
    let step = file.metadata()?.len() / SAMPLES;
    for piece in 0..SAMPLES {
        file.seek(SeekFrom::Start(piece * step))?;
        (&file).take(SAMPLE_BYTES).read_to_end(bytes)?;
    }
    Ok(())
}
