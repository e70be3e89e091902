//! Finds and opens a model's LoRA adapters, and checks that they were trained on such a model.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tokenmill_core::{MAX_ADAPTERS, OptionName, Plan, Result, ensure, error};
use tokenmill_hub::{Files, Scope};
use tokenmill_models::{Adapter, Source};

use crate::{LoadOptions, Lora, hub, lora::LoadedAdapter};

/// The adapters of a model whose plan has yet to be built.
#[derive(Default)]
pub(crate) struct FoundAdapters {
    /// The name of each, in the order of their indices. One that is part of the model has none.
    names: Vec<Option<String>>,
    pub warnings: Vec<String>,
}

/// The folder or file of each adapter that the options give. A hub name is downloaded if it is not in the cache.
pub(super) fn paths(options: &LoadOptions) -> Result<Vec<PathBuf>> {
    let locate = |lora: &Lora| {
        hub::locate_adapter(&lora.path, options).map_err(|cause| cause.prepend("the adapter cannot be used: "))
    };
    options.lora.iter().map(locate).collect()
}

impl FoundAdapters {
    /// Has the plans of the model with this `name` take its own adapters, and then those of the options.
    pub fn attach(name: &Path, files: &mut Files, options: &LoadOptions) -> Result<Self> {
        let Files::Weights(source) = files else {
            if options.lora.is_empty() {
                return Ok(Self::default());
            }
            let error = error!(InvalidInput, "a Core ML bundle takes no adapters");
            return Err(error.remedy("drop {}, and merge the adapter before the conversion", &[OptionName::Lora]));
        };
        let count = source.own_adapters().len() + options.lora.len();
        ensure!(count <= MAX_ADAPTERS, InvalidInput, "a model can have {MAX_ADAPTERS} adapters, and not {count}");
        for (index, Lora { name, scale, .. }) in options.lora.iter().enumerate() {
            ensure!(scale.is_finite(), InvalidInput, "the scale of the adapter {name} must be a number, not {scale}");
            let is_new = !options.lora[..index].iter().any(|other| other.name.eq_ignore_ascii_case(name));
            ensure!(is_new, InvalidInput, "two adapters are called {name}; give one of them another name");
        }

        let mut found = Self::default();
        let mut adapters = Vec::new();
        for path in source.own_adapters() {
            adapters.push(Adapter::open(path, 1.0)?);
            found.names.push(None);
        }
        for (lora, path) in options.lora.iter().zip(paths(options)?) {
            let mut adapter = Adapter::open(&path, lora.scale)?;
            found.warnings.append(&mut adapter.warnings);
            if let Some(base) = &adapter.base_name {
                found.warnings.extend(other_base_warning(&lora.name, base, name));
                adapter.base_architecture = adapter.base_architecture.or_else(|| architecture_on_disk(base));
            }
            adapters.push(adapter);
            found.names.push(Some(lora.name.clone()));
        }
        source.set_adapters(adapters);
        Ok(found)
    }

    /// The names by which adapters can be chosen.
    pub fn names(&self) -> Vec<String> {
        self.names.iter().flatten().cloned().collect()
    }

    /// Hashes each adapter as the plan has it.
    pub fn loaded(&self, plan: &Plan) -> Vec<LoadedAdapter> {
        let mut hashes = vec![Sha256::new(); self.names.len()];
        let layers = plan.ops(0..plan.stages.len()).flat_map(|(_, op)| op.linear_weights());
        for (layer, linear) in (0u64..).zip(layers) {
            for lora in &linear.loras {
                let hash = &mut hashes[lora.adapter];
                hash.update(layer.to_le_bytes());
                hash.update(lora.scale.to_le_bytes());
                hash.update(bytemuck::cast_slice(&lora.a));
                hash.update(bytemuck::cast_slice(&lora.b));
            }
        }
        let loaded = self.names.iter().cloned().zip(hashes);
        loaded.map(|(name, hash)| LoadedAdapter { name, digest: hash.finalize().into() }).collect()
    }
}

/// The architecture of the model with this path or hub name, if it is on this machine.
fn architecture_on_disk(model: &str) -> Option<String> {
    let offline = LoadOptions { offline: true, ..LoadOptions::default() };
    Source::open(&hub::locate(Path::new(model), Scope::Text, &offline).ok()?).ok()?.architecture_name()
}

/// A warning if the names of the two models differ by more than their owners and their formats.
///
/// It is no refusal, since models are renamed, and an adapter often suits a fine-tune of its base too.
fn other_base_warning(adapter: &str, base: &str, model: &Path) -> Option<String> {
    /// Words that say how a model is stored, or that are only part of a path.
    const FORMAT_WORDS: [&str; 9] = ["gguf", "bnb", "unsloth", "4bit", "8bit", "awq", "gptq", "mlx", "hf"];
    let words = |name: &str| {
        let words = name.split(|it: char| !it.is_ascii_alphanumeric()).map(str::to_lowercase);
        Vec::from_iter(words.filter(|word| !word.is_empty() && !FORMAT_WORDS.contains(&word.as_str())))
    };
    let is_same_path =
        Path::new(base).canonicalize().is_ok_and(|base| model.canonicalize().is_ok_and(|it| it.starts_with(base)));
    let base_words = words(base.trim_end_matches('/').rsplit('/').next()?);
    let model_words = words(&model.to_string_lossy());
    let is_tuned = |words: &[String]| words.iter().any(|word| matches!(word.as_str(), "instruct" | "it" | "chat"));
    let is_same =
        base_words.iter().all(|word| model_words.contains(word)) && is_tuned(&base_words) == is_tuned(&model_words);
    (!is_same && !is_same_path).then(|| {
        format!(
            "the adapter {adapter} was trained on {base}; its shapes fit this model, but check that it is meant for it"
        )
    })
}
