//! Fingerprints a model, so that one model never resumes the output of another. Outputs store these fingerprints, so
//! their values must never change.
//!
//! This is version 2. A record does not name its version: its fingerprint is compared with that of each version in turn.

mod v1;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    time::SystemTime,
};

use serde_json::Value;
use tokenmill::{Error, Kv, LoadOptions, Model, Quant, Result};
use tokenmill_core::{ensure, error};
use tokenmill_hub::{ModelFiles, SettingsFile};
use tokenmill_models::{PROCESSOR_FILES, parse_object, read_member};
use xxhash_rust::xxh3::Xxh3;

use super::request::digest;
pub use v1::of_model as of_version_1;

/// A digest of the models and options that a record depends on.
pub type Fingerprint = u64;

/// Keys of a config file that only say where it was saved, and by what.
const PROVENANCE_KEYS: [&str; 4] = ["_name_or_path", "name_or_path", "_from_model_config", "transformers_version"];

/// Files that are hashed byte by byte, since they are too large to parse a second time.
const VOCABULARIES: [&str; 3] = ["tokenizer.json", "vocab.json", "merges.txt"];

const READ_BYTES: usize = 256 << 10;

/// A model's files, with their sizes and modification times from before it was loaded.
pub struct Snapshot {
    pub files: ModelFiles,
    stamps: Vec<Option<Stamp>>,
}

#[derive(PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        Some(Self { len: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl Snapshot {
    pub fn take(files: ModelFiles) -> Self {
        let stamps = files.loaded().map(|path| Stamp::of(path)).collect();
        Self { files, stamps }
    }

    /// The fingerprint of the model with one of its adapters, given that of the model alone.
    pub fn adapter_fingerprint(&self, base: Fingerprint, index: usize, options: &LoadOptions) -> Result<Fingerprint> {
        let mut parts = vec![format!("{base} with an adapter of scale {:08x}", options.lora[index].scale.to_bits())];
        parts.extend(hash_files(&self.files.adapters[index])?);
        self.check_unchanged().map(|()| of_parts(&parts))
    }

    /// The fingerprint of the model that was loaded from these files. It does not depend on the model's name, its path or
    /// the machine, so a job can be resumed elsewhere.
    pub fn fingerprint(&self, model: &Model, options: &LoadOptions) -> Result<Fingerprint> {
        let mut parts = vec![format!("version 2 {}", spell_options(options)?)];
        parts.extend(hash_files(&self.files)?);
        // The pooling is taken from the model, since `modules.json` may put its config in a folder of any name.
        parts.extend(model.info().pooling.map(|pooling| format!("pooling {pooling}")));
        if options.chat_template.is_some() {
            // The file is not read again, since it may be a pipe.
            parts.extend(model.tokenizer().chat_template().map(|source| format!("--chat-template {source}")));
        }
        self.check_unchanged().map(|()| of_parts(&parts))
    }

    fn check_unchanged(&self) -> Result<()> {
        for (path, before) in self.files.loaded().zip(&self.stamps) {
            let is_unchanged = Stamp::of(path) == *before;
            ensure!(is_unchanged, Io, "{} changed while it was loaded; run the same command again", path.display());
        }
        Ok(())
    }
}

/// A part of a fingerprint for each file of weights or settings.
fn hash_files(files: &ModelFiles) -> Result<Vec<String>> {
    let mut parts = Vec::new();
    for path in &files.weights {
        parts.push(format!("weights {:032x}", hash_file(path)?));
    }
    for file in files.settings.iter().filter(|file| file.path.is_file()) {
        parts.extend(hash_settings(file)?.map(|hash| format!("{} {hash:032x}", file.name)));
    }
    Ok(parts)
}

/// The fingerprint of what decides only the answers to requests with images.
pub fn of_vision(model: &Model, options: &LoadOptions) -> Result<Fingerprint> {
    let mut parts = Vec::from_iter(options.image_tokens.map(|tokens| format!("--image-tokens {tokens}")));
    if let Some(path) = model.mmproj() {
        parts.push(format!("mmproj {:032x}", hash_file(path)?));
    }
    for name in PROCESSOR_FILES {
        let file = SettingsFile { name: name.into(), path: model.info().path.join(name) };
        if file.path.is_file() {
            parts.extend(hash_settings(&file)?.map(|hash| format!("{name} {hash:032x}")));
        }
    }
    Ok(of_parts(&parts))
}

pub fn of_parts(parts: &[impl AsRef<[u8]>]) -> Fingerprint {
    let parts: Vec<&[u8]> = parts.iter().map(AsRef::as_ref).collect();
    u128::from_be_bytes(digest(&parts)) as Fingerprint
}

/// `--quant` and `--kv`. These strings are hashed into stored records, so they must not follow the names in the code.
fn spell_options(options: &LoadOptions) -> Result<String> {
    let unknown = |option: &str| error!(InvalidInput, "`batch` cannot record this {option} in its output; use another");
    let quant = match options.quant {
        None => "None",
        Some(Quant::Q8) => "Some(Q8)",
        Some(Quant::Q4) => "Some(Q4)",
        Some(Quant::Q4K) => "Some(Q4K)",
        Some(Quant::Q5K) => "Some(Q5K)",
        Some(Quant::Q6K) => "Some(Q6K)",
        Some(_) => return Err(unknown("--quant")),
    };
    let kv = match options.kv {
        Kv::F16 => "F16",
        Kv::Q8 => "Q8",
        _ => return Err(unknown("--kv")),
    };
    Ok(format!("{quant} {kv}"))
}

/// Every byte counts, since a fine-tune may differ from its base in one small tensor.
fn hash_file(path: &Path) -> Result<u128> {
    File::open(path).and_then(hash_all).map_err(|cause| Error::io("read", path, &cause))
}

pub fn hash_all(mut reader: impl Read) -> io::Result<u128> {
    let mut hasher = Xxh3::new();
    let mut buffer = vec![0; READ_BYTES];
    loop {
        match reader.read(&mut buffer) {
            Ok(0) => return Ok(hasher.digest128()),
            Ok(len) => hasher.update(&buffer[..len]),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
}

/// Hashes a config or a template by its content, whatever its encoding and line endings. A config that sets nothing
/// gets no hash, as if it were absent.
fn hash_settings(SettingsFile { name, path }: &SettingsFile) -> Result<Option<u128>> {
    let is_vocabulary = VOCABULARIES.iter().any(|vocabulary| name.ends_with(vocabulary));
    let text = if is_vocabulary { None } else { read_member(path).ok() };
    let Some(text) = text else { return hash_file(path).map(Some) };
    let mut hasher = Xxh3::new();
    match parse_object(&text) {
        Ok(Value::Object(mut fields)) if name.ends_with(".json") => {
            fields.retain(|key, _| !PROVENANCE_KEYS.contains(&key.as_str()));
            if fields.is_empty() {
                return Ok(None);
            }
            hash_json(&Value::Object(fields), &mut hasher);
        }
        _ => hasher.update(text.replace("\r\n", "\n").as_bytes()),
    }
    Ok(Some(hasher.digest128()))
}

/// Hashes JSON so that the order of keys and the formatting of numbers make no difference.
fn hash_json(value: &Value, hasher: &mut Xxh3) {
    match value {
        Value::Object(fields) => {
            let mut fields = Vec::from_iter(fields);
            fields.sort_by_key(|&(key, _)| key);
            hasher.update(b"{");
            for (key, field) in fields {
                hash_json(&key.as_str().into(), hasher);
                hash_json(field, hasher);
            }
            hasher.update(b"}");
        }
        Value::Array(items) => {
            hasher.update(b"[");
            for item in items {
                hash_json(item, hasher);
            }
            hasher.update(b"]");
        }
        Value::Number(number) => {
            hasher.update(b"#");
            hasher.update(&number.as_f64().unwrap_or(f64::INFINITY).to_le_bytes());
        }
        Value::Null | Value::Bool(_) | Value::String(_) => hasher.update(value.to_string().as_bytes()),
    }
}
