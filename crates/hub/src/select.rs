//! Chooses the files of a repository that make up a model.
//!
//! It needs only file names and index files, so it serves for both the hub's listing and the cache.

use std::path::Path;

use tokenmill_core::{OptionName, Result, ensure, error};
use tokenmill_coreml::{META, Meta, SpeechBundle};
use tokenmill_models::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, PROCESSOR_FILES, PYTORCH_FILES, QUANTIZATION_CONFIGS, conversion_command,
    shard_names,
};

use crate::{
    name::HubName,
    quants::{Quants, is_gguf},
};

/// Which of a model's files the caller needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The tokenizer and the configs.
    Text,
    /// The weights as well.
    Weights,
    /// The same, for a caller that has its own tokenizer. The model need not have one.
    WeightsWithoutTokenizer,
    /// The files of a LoRA adapter.
    Adapter,
}

impl Scope {
    pub(crate) fn has_weights(self) -> bool {
        self != Self::Text
    }
}

pub(super) const WEIGHT_FILES: [&str; 2] = ["model.safetensors", INDEX];

const INDEX: &str = "model.safetensors.index.json";

const TEXT_FILES: [&str; 14] = [
    ADAPTER_CONFIG,
    "config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer.json",
];

pub(super) struct Selection {
    /// In download order. The last one's presence shows that the others are complete, and it may
    /// [refer to more](Self::referenced_files).
    pub files: Vec<String>,
    /// What to open, within the snapshot.
    pub entry: String,
}

impl Selection {
    /// Whether the model reads settings from the files beside it. A GGUF file holds all of its own.
    pub fn has_sidecars(&self) -> bool {
        !is_gguf(&self.entry) && self.files.last().is_none_or(|last| last != ADAPTER_WEIGHTS)
    }

    /// The shards or Core ML parts that the last of [`Self::files`] names. That file must be in the snapshot already.
    ///
    /// `all` is every file that is available.
    pub fn referenced_files(&self, snapshot: &Path, all: &[String], scope: Scope) -> Result<Vec<String>> {
        match self.files.last().map(String::as_str) {
            Some(INDEX) => shard_names(&snapshot.join(INDEX), all).map(Vec::from_iter),
            Some(META) => bundle_files(&Meta::read(&snapshot.join(META))?, all, scope),
            _ => Ok(Vec::new()),
        }
    }
}

/// A bundle's repository often has each part in several forms, of which one is enough.
fn bundle_files(meta: &Meta, all: &[String], scope: Scope) -> Result<Vec<String>> {
    let folder = meta.tokenizer_folder()?;
    let mut files =
        Vec::from_iter(TEXT_FILES.iter().filter(|_| !folder.is_empty()).map(|file| format!("{folder}{file}")));
    files.retain(|file| all.contains(file) || file.ends_with("/tokenizer.json"));
    if scope.has_weights() {
        files.extend(part_files(meta.parts(|part| has_part(all, part))?, all));
    }
    Ok(files)
}

/// The files that show that a Core ML part is present: its archive, or its graph in either form.
fn part_markers(part: &str) -> [String; 3] {
    [part.to_owned(), format!("{part}/model.mil"), format!("{part}/Manifest.json")]
}

fn has_part(all: &[String], part: &str) -> bool {
    part_markers(part).iter().any(|marker| all.contains(marker))
}

/// The files of some Core ML parts. Each part's marker comes last, so that its presence shows that the part is
/// complete.
fn part_files(parts: Vec<String>, all: &[String]) -> Vec<String> {
    let mut files = Vec::new();
    for part in parts {
        let markers = part_markers(&part);
        let inside = format!("{part}/");
        files.extend(all.iter().filter(|file| file.starts_with(&inside) && !markers.contains(file)).cloned());
        files.extend(markers.into_iter().filter(|marker| all.contains(marker)));
    }
    files
}

/// Selects among a repository's `files`. The formats are tried in turn: Core ML, APR, safetensors and GGUF.
pub(super) fn select(files: &[String], name: &HubName, scope: Scope) -> Result<Selection> {
    let has = |wanted: &&str| files.iter().any(|file| file == wanted);
    let weights = WEIGHT_FILES.into_iter().find(has);
    let ggufs = Quants::gguf(files);

    if scope == Scope::Adapter && name.quant.is_none() && (has(&ADAPTER_CONFIG) || ggufs.is_empty()) {
        let files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS];
        ensure!(
            files.iter().all(has),
            Download,
            "{name} has neither {ADAPTER_CONFIG} with {ADAPTER_WEIGHTS} nor a GGUF file; choose a LoRA adapter that has"
        );
        return Ok(Selection { files: files.map(str::to_owned).into(), entry: String::new() });
    }

    if has(&META) && weights.is_none() && !ggufs.has_models() {
        ensure!(name.quant.is_none(), Download, "{} is a Core ML bundle; name it without `:`", name.repository);
        let files = TEXT_FILES.into_iter().filter(has).chain([META]).map(str::to_owned).collect();
        return Ok(Selection { files, entry: String::new() });
    }

    // Qwen3-ASR has these in place of a tokenizer.json.
    let older = ["vocab.json", "merges.txt"].into_iter().filter(|_| !has(&"tokenizer.json"));
    let texts = PROCESSOR_FILES.into_iter().chain(TEXT_FILES).chain(older).chain(QUANTIZATION_CONFIGS).filter(has);
    if weights.is_none() && name.quant.is_none() && SpeechBundle::is_among(|part| has_part(files, part)) {
        let parts =
            SpeechBundle::parts(|part| has_part(files, part)).map_err(|cause| error!(Download, "{name}: {cause}"))?;
        return Ok(Selection {
            files: texts.map(str::to_owned).chain(part_files(parts, files)).collect(),
            entry: String::new(),
        });
    }

    let aprs = Quants::apr(files);
    if weights.is_none() && !ggufs.has_models() && !aprs.is_empty() {
        let entry = aprs.choose(name)?.file.to_owned();
        let files = TEXT_FILES.into_iter().filter(has).map(str::to_owned).chain([entry.clone()]).collect();
        return Ok(Selection { files, entry });
    }

    if name.quant.is_none() && (weights.is_some() || ggufs.is_empty()) {
        // An adapter is refused when it is opened as a model, so no weights are fetched for it.
        if scope.has_weights() && has(&ADAPTER_CONFIG) {
            return Ok(Selection { files: texts.map(str::to_owned).collect(), entry: String::new() });
        }
        if let Some(file) = PYTORCH_FILES.into_iter().find(has).filter(|_| scope.has_weights() && weights.is_none()) {
            let folder = name.repository.rsplit('/').next().unwrap_or_default();
            return Err(error!(
                Download,
                "{name} has {file} and no safetensors. PyTorch's files can hold code, so they are not read; save the \
                 model to the folder {folder} with: {}",
                conversion_command(None, &name.repository, folder)
            ));
        }
        ensure!(
            scope == Scope::Text || (weights.is_some() && has(&"config.json")),
            Download,
            "{name} has neither a safetensors model nor GGUF files nor an ANEMLL bundle; choose a repository that has"
        );
        let has_tokenizer = has(&"tokenizer.json") || ["vocab.json", "merges.txt"].iter().all(has);
        if !has_tokenizer && scope != Scope::WeightsWithoutTokenizer {
            let error = error!(Download, "{name} has no tokenizer.json");
            return Err(error.remedy("use a GGUF release of the model, or give {}", &[OptionName::Tokenizer]));
        }
        let files = texts.chain(weights.filter(|_| scope.has_weights()));
        return Ok(Selection { files: files.map(str::to_owned).collect(), entry: String::new() });
    }

    if ggufs.is_empty() {
        let error = error!(Download, "{} has no GGUF files", name.repository);
        return Err(error.remedy("name it without `:`, and use {}", &[OptionName::Quant]));
    }
    let parts = ggufs.choose(name)?.parts();
    let count = if scope == Scope::Text { 1 } else { parts.len() };
    Ok(Selection { files: parts[..count].to_vec(), entry: parts[0].clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quant_picks_whole_words_and_every_part() {
        let files =
            ["m-BF16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
        let files = files.map(str::to_owned);
        let choose = |name| select(&files, &HubName::parse(name).unwrap(), Scope::Weights).map(|chosen| chosen.files);
        assert_eq!(choose("a/b").unwrap(), ["m-Q4_K_M.gguf"]);
        assert_eq!(choose("a/b:ud-q4_k_m").unwrap(), ["m-UD-Q4_K_M.gguf"]);
        assert_eq!(choose("a/b:q8_0").unwrap(), ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]);
        assert!(choose("a/b:F16").unwrap_err().to_string().ends_with("one of: Q8_0, BF16, Q4_K_M, UD-Q4_K_M"));
    }

    #[test]
    fn an_apr_file_brings_the_configs_beside_it() {
        let files = ["README.md", "m-int4.apr", "m-int8.apr", "tokenizer.json"].map(str::to_owned);
        let chosen = select(&files, &HubName::parse("a/b:int8").unwrap(), Scope::Weights).unwrap();
        assert_eq!((chosen.files, &*chosen.entry), (vec![files[3].clone(), files[2].clone()], "m-int8.apr"));
    }
}
