//! A model in Ollama's store: a manifest that names a GGUF blob, and the layers that its Modelfile added.

mod manifest;
mod parameters;
mod template;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};

use crate::{
    files::read::{check_json_size, read_json, read_member},
    metadata::text::TextConfig,
};
use manifest::Manifest;
pub(crate) use manifest::is_manifest;

/// What a manifest says beside its weights.
#[derive(Default)]
pub(crate) struct OllamaModel {
    /// The blob that holds the GGUF file.
    pub weights: PathBuf,
    /// The config blob, which names the renderer.
    config: Value,
    template: Option<String>,
    system: Option<String>,
    messages: Vec<Value>,
    parameters: Value,
    /// The blobs of the LoRA adapters that are part of the model.
    pub adapters: Vec<PathBuf>,
    /// The blob that holds an `mmproj` file, if there is such a layer. Text needs no such blob, so it may be missing.
    pub projector: Option<Result<PathBuf>>,
}

impl OllamaModel {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(&Manifest::read(path)?).map_err(|error| error.in_file(path))
    }

    fn read(manifest: &Manifest) -> Result<Self> {
        let config = manifest.config()?.map(|blob| read_json(&blob)).transpose()?.unwrap_or_default();
        ensure!(
            config["remote_host"].as_str().is_none_or(str::is_empty),
            Model,
            "it is a cloud model, whose weights are not on this machine; pull a tag that runs locally"
        );
        let mut model = Self { config, ..Self::default() };
        let mut weights = Vec::new();
        for (kind, layer) in manifest.layers() {
            let blob = || manifest.blob(layer, kind);
            match kind {
                "model" => weights.push(blob()?),
                "adapter" => model.adapters.push(blob()?),
                "template" | "prompt" => model.template = Some(read_member(&blob()?)?),
                "system" => model.system = Some(read_member(&blob()?)?).filter(|system| !system.is_empty()),
                "messages" => model.messages = read_messages(&blob()?)?,
                "params" => model.parameters = read_json(&blob()?)?,
                "projector" => model.projector = Some(blob()),
                // Ollama has no use for an `embed` layer either, and a drafter changes no result.
                "license" | "embed" | "draft" => {}
                other => return Err(unsupported_layer(other)),
            }
        }
        let [weights] = <[PathBuf; 1]>::try_from(weights).map_err(|all| {
            error!(Model, "it has {} layers of GGUF weights, and must have one; pull or create it again", all.len())
        })?;
        Ok(Self { weights, ..model })
    }

    /// Its `num_ctx`.
    pub fn context(&self) -> Option<usize> {
        parameters::context(&self.parameters)
    }

    /// Whether it says anything about prompts or sampling, which its GGUF file alone would lack.
    pub fn has_settings(&self) -> bool {
        self.template.is_some()
            || self.system.is_some()
            || !self.messages.is_empty()
            || !self.parameters.is_null()
            || self.config["renderer"].is_string()
    }

    /// Lays its settings over those of its GGUF file.
    pub fn apply(&self, text: &mut TextConfig) -> Result<()> {
        text.system_prompt = self.system.clone();
        text.first_messages = self.messages.clone();
        template::choose(self.template.as_deref(), &self.config, text);
        parameters::apply(&self.parameters, text)
    }
}

fn unsupported_layer(kind: &str) -> tokenmill_core::Error {
    match kind {
        "tensor" | "json" | "config" => error!(
            Model,
            "it keeps its weights as safetensors layers for Ollama's MLX engine, which is not supported; pull a GGUF tag \
             of the model, or use its Hugging Face repository"
        ),
        _ => error!(Model, "its layer of type {kind:?} is not supported; give the blob of its GGUF file instead"),
    }
}

/// Reads the `MESSAGE` lines of a Modelfile.
fn read_messages(path: &Path) -> Result<Vec<Value>> {
    let text = read_member(path)?;
    let message = |listed: &Value| {
        let role = listed["role"].as_str()?.to_lowercase();
        let content = listed["content"].as_str()?;
        let is_known = ["system", "user", "assistant"].contains(&role.as_str());
        let is_plain = listed["images"].is_null() && listed["tool_calls"].is_null();
        (is_known && is_plain).then(|| json!({"role": role, "content": content}))
    };
    let listed = check_json_size(text.as_bytes()).ok().and_then(|()| serde_json::from_str::<Vec<Value>>(&text).ok());
    listed.and_then(|listed| listed.iter().map(message).collect()).ok_or_else(|| {
        error!(
            Model,
            "its `messages` layer must list texts with the role system, user or assistant; create the model again"
        )
    })
}
