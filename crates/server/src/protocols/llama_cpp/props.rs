//! `/props`, from which front ends learn the context length and the chat template.

use serde_json::{Value, json};

use crate::registry::{ModelDetails, Status};

pub fn props(model: &ModelDetails) -> Value {
    let ModelDetails { listed, tokenizer, .. } = model;
    let info = &listed.info;
    json!({
        "default_generation_settings": {"n_ctx": info.context, "params": {"n_predict": -1}},
        "total_slots": model.parallel,
        "model_alias": listed.name,
        // Clients are not told the server's paths.
        "model_path": listed.name,
        "modalities": {"vision": info.can_see, "video": false, "audio": false},
        "chat_template": tokenizer.chat_template().unwrap_or_default(),
        "bos_token": tokenizer.bos().and_then(|id| tokenizer.spelling(id)).unwrap_or_default(),
        "eos_token": info.stop_tokens.last().map_or("", |(_, spelling)| spelling),
        "endpoint_slots": false,
        "endpoint_props": false,
        "endpoint_metrics": true,
        "is_sleeping": listed.status != Status::Loaded,
        "build_info": concat!("tokenmill-", env!("CARGO_PKG_VERSION")),
        "disk_cache": model.has_disk_cache,
    })
}
