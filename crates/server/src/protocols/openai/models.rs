//! `/v1/models`. The responses also have the fields of Anthropic's list of models, which is at the same path.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::inference::ServedModel;

pub fn models(models: &[Arc<ServedModel>]) -> Value {
    let first = models.first().map(|served| &served.name);
    let last = models.last().map(|served| &served.name);
    let data: Value = models.iter().map(|served| model(served)).collect();
    json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})
}

pub fn model(served: &ServedModel) -> Value {
    json!({
        "id": served.name,
        "object": "model",
        "created": served.loaded.as_second(),
        "owned_by": "tokenmill",
        "max_model_len": served.model.info().context,
        "features": served.capabilities(),
        "type": "model",
        "display_name": served.name,
        "created_at": served.loaded.to_string(),
        "lifecycle": "active",
    })
}
