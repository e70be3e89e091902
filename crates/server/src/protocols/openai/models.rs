//! `/v1/models`. The responses also have the fields of Anthropic's list of models, which is at the same path.

use serde_json::{Value, json};

use crate::registry::{ListedModel, Status};

pub fn models(models: &[ListedModel]) -> Value {
    let first = models.first().map(|model| &model.name);
    let last = models.last().map(|model| &model.name);
    let data: Value = models.iter().map(model).collect();
    json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})
}

pub fn model(model: &ListedModel) -> Value {
    let status = match model.status {
        Status::Loaded => "loaded",
        Status::Loading => "loading",
        Status::Unloaded => "unloaded",
    };
    json!({
        "id": model.name,
        "object": "model",
        "created": model.modified.as_second(),
        "owned_by": "tokenmill",
        "max_model_len": model.info.context,
        "parent": model.parent,
        "features": model.capabilities(),
        // As in llama.cpp's router.
        "status": {"value": status},
        "type": "model",
        "display_name": model.name,
        "created_at": model.modified.to_string(),
        "lifecycle": "active",
    })
}
