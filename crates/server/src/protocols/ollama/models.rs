//! The routes that describe the server and its models: `/api/version`, `/api/tags`, `/api/ps` and `/api/show`.

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    json::merged,
    registry::{ListedModel, ModelDetails},
};

/// The first release of Ollama with all the routes that are served here. Codex and Copilot refuse an older one.
const API_LEVEL: &str = "0.14.0";

/// For a model that stays loaded. The `ollama` command shows a time that is this far off as "Forever".
const NEVER_EXPIRES: &str = "2200-01-01T00:00:00Z";

/// `/api/version`.
pub fn version() -> Value {
    json!({"version": API_LEVEL})
}

/// Clients use a digest only to tell things apart, so it is that of a name.
pub fn digest(name: &str) -> String {
    Sha256::digest(name).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn details(model: &ListedModel) -> Value {
    let info = &model.info;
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

fn size(model: &ListedModel) -> u64 {
    model.info.weight_types.iter().map(|(_, bytes)| bytes).sum()
}

/// What `/api/tags` and `/api/ps` both say of a model.
fn entry(model: &ListedModel) -> Value {
    // Every name in Ollama has a tag.
    let name = if model.name.contains(':') { model.name.clone() } else { format!("{}:latest", model.name) };
    json!({"name": name, "model": name, "size": size(model), "digest": digest(&model.name), "details": details(model)})
}

/// `/api/tags`.
pub fn tags(models: &[ListedModel]) -> Value {
    let tagged = |model: &ListedModel| {
        merged(entry(model), json!({"modified_at": model.modified.to_string(), "capabilities": model.capabilities()}))
    };
    json!({"models": models.iter().map(tagged).collect::<Value>()})
}

/// `/api/ps`.
pub fn running(models: &[ListedModel]) -> Value {
    let running = |model: &ListedModel| {
        let info = &model.info;
        // The layers are taken to be of one size.
        let size_vram = size(model) * info.gpu_layers as u64 / info.layers.max(1) as u64;
        let expires = model.expires.map_or(NEVER_EXPIRES.into(), |time| time.to_string());
        merged(entry(model), json!({"expires_at": expires, "size_vram": size_vram, "context_length": info.context}))
    };
    json!({"models": models.iter().map(running).collect::<Value>()})
}

/// The answer to a request that only unloads a model. It suits both `/api/chat` and `/api/generate`.
pub fn unloaded(name: &str) -> Value {
    json!({
        "model": name,
        "created_at": Timestamp::now().to_string(),
        "response": "",
        "message": {"role": "assistant", "content": ""},
        "done": true,
        "done_reason": "unload",
    })
}

/// The defaults of a model's requests, as lines of a Modelfile's parameters.
fn numbers(model: &ModelDetails) -> Vec<String> {
    let own = &model.defaults.settings;
    let sampling = [
        ("temperature", own.temperature),
        ("top_k", own.top_k.map(|top_k| top_k as f32)),
        ("top_p", own.top_p),
        ("min_p", own.min_p),
        ("repeat_penalty", own.repeat_penalty),
        ("presence_penalty", own.presence_penalty),
        ("frequency_penalty", own.frequency_penalty),
    ];
    let of_files = |wanted: &str| model.listed.info.default_sampling.iter().find(|(name, _)| *name == wanted);
    let line =
        |(name, value): (&str, Option<f32>)| Some(format!("{name} {}", value.or(of_files(name).map(|it| it.1))?));
    let mut lines = Vec::from_iter(sampling.into_iter().filter_map(line));
    lines.extend(own.seed.map(|seed| format!("seed {seed}")));
    lines.extend(own.max_tokens.map(|count| format!("num_predict {}", i64::try_from(count).unwrap_or(-1))));
    lines
}

/// `/api/show`.
pub fn show(model: &ModelDetails) -> Value {
    let ModelDetails { listed, tokenizer, defaults, .. } = model;
    let ListedModel { name, info, .. } = listed;
    let sizes = [
        ("context_length", info.context),
        ("embedding_length", info.width),
        ("block_count", info.layers),
        ("vocab_size", info.vocabulary),
    ];
    let sizes = sizes.into_iter().map(|(key, size)| (format!("{}.{key}", info.family), size)).collect();
    let general = json!({"general.architecture": info.family, "general.basename": name, "general.parameter_count": info.parameters});
    let stops = info.stop_tokens.iter().map(|(_, spelling)| spelling).chain(&defaults.settings.stop);
    let parameters = Vec::from_iter(numbers(model).into_iter().chain(stops.map(|stop| format!("stop {stop:?}"))));
    let mut shown = json!({
        "modelfile": format!("FROM {name}\n"),
        "parameters": parameters.join("\n"),
        "template": tokenizer.chat_template().unwrap_or("{{ .Prompt }}"),
        "modified_at": listed.modified.to_string(),
        "details": details(listed),
        "model_info": merged(general, sizes),
        "capabilities": listed.capabilities(),
    });
    if let Some(system) = &defaults.system {
        shown["system"] = system.as_str().into();
    }
    shown
}
