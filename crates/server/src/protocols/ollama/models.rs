//! The routes that describe the server and its models: `/api/version`, `/api/tags`, `/api/ps`, `/api/show` and `/api/pull`.

use std::sync::Arc;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    error::Result,
    inference::{Caller, InferenceRequest, ServedModel},
    json::{JsonField, merged},
};

/// The first release of Ollama with all the routes that are served here. Codex and Copilot refuse an older one.
const API_LEVEL: &str = "0.14.0";

/// Models stay loaded. The `ollama` command shows a time that is this far off as "Forever".
const NEVER_EXPIRES: &str = "2200-01-01T00:00:00Z";

/// `/api/version`.
pub fn version() -> Value {
    json!({"version": API_LEVEL})
}

fn details(served: &ServedModel) -> Value {
    let info = served.model.info();
    let millions = info.parameters as f64 / 1e6;
    json!({
        "parent_model": "",
        "format": info.format,
        "family": info.family,
        "families": [info.family],
        "parameter_size": if millions < 1e3 { format!("{millions:.2}M") } else { format!("{:.1}B", millions / 1e3) },
        "quantization_level": info.weight_types.first().map(|(name, _)| name),
        "context_length": info.context,
        "embedding_length": info.width,
    })
}

fn size(served: &ServedModel) -> u64 {
    served.model.info().weight_types.iter().map(|(_, bytes)| bytes).sum()
}

/// What `/api/tags` and `/api/ps` both say of a model.
fn entry(served: &ServedModel) -> Value {
    // Every name in Ollama has a tag.
    let name = if served.name.contains(':') { served.name.clone() } else { format!("{}:latest", served.name) };
    json!({
        "name": name,
        "model": name,
        "size": size(served),
        // Clients use it only to tell models apart, so it is that of the name.
        "digest": Sha256::digest(&served.name).iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
        "details": details(served),
    })
}

/// `/api/tags`.
pub fn tags(models: &[Arc<ServedModel>]) -> Value {
    let tagged = |served: &Arc<ServedModel>| {
        merged(entry(served), json!({"modified_at": served.loaded.to_string(), "capabilities": served.capabilities()}))
    };
    json!({"models": models.iter().map(tagged).collect::<Value>()})
}

/// `/api/ps`.
pub fn running(models: &[Arc<ServedModel>]) -> Value {
    let running = |served: &Arc<ServedModel>| {
        let info = served.model.info();
        // The layers are taken to be of one size.
        let size_vram = size(served) * info.gpu_layers as u64 / info.layers.max(1) as u64;
        merged(
            entry(served),
            json!({"expires_at": NEVER_EXPIRES, "size_vram": size_vram, "context_length": info.context}),
        )
    };
    json!({"models": models.iter().map(running).collect::<Value>()})
}

/// `/api/pull`. Clients call it to make sure of a model, so it succeeds for one that is served. Nothing is downloaded.
pub fn pull(_body: &JsonField, _served: &ServedModel, _caller: &Caller) -> Result<InferenceRequest> {
    Ok(InferenceRequest::ready_line(&json!({"status": "success"})))
}

/// `/api/show`.
pub fn show(_body: &JsonField, served: &ServedModel, _caller: &Caller) -> Result<InferenceRequest> {
    let info = served.model.info();
    let sizes = [
        ("context_length", info.context),
        ("embedding_length", info.width),
        ("block_count", info.layers),
        ("vocab_size", info.vocabulary),
    ];
    let sizes = sizes.into_iter().map(|(key, size)| (format!("{}.{key}", info.family), size)).collect();
    let general = json!({"general.architecture": info.family, "general.basename": served.name, "general.parameter_count": info.parameters});
    let stops = Vec::from_iter(info.stop_tokens.iter().map(|(_, spelling)| format!("stop {spelling:?}")));
    Ok(InferenceRequest::ready(&json!({
        "modelfile": format!("FROM {}\n", served.name),
        "parameters": stops.join("\n"),
        "template": served.model.tokenizer().chat_template().unwrap_or("{{ .Prompt }}"),
        "modified_at": served.loaded.to_string(),
        "details": details(served),
        "model_info": merged(general, sizes),
        "capabilities": served.capabilities(),
    })))
}
