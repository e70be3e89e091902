//! `store`, `previous_response_id` and item references, and the routes that get and delete a stored response.

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::{
    error::{ApiError, Result},
    inference::{Caller, OwnResponses, StoredResponse},
    json::{JsonField, MAX_BODY_BYTES, parse_json},
};

const NOT_STORED: &str = "is not stored: only the latest responses are kept, and only until the server stops";

fn not_found(field: &JsonField, code: &'static str) -> ApiError {
    field.invalid(&format!("{NOT_STORED}; send the whole conversation in `input`")).with_code(code)
}

/// The list of the items of the conversation that `previous` names, which is empty if it is not set.
pub(super) fn earlier_items(previous: &JsonField, caller: &Caller) -> Result<Value> {
    let Some(id) = previous.text()?.filter(|id| !id.is_empty()) else { return Ok(json!([])) };
    let stored = caller.responses.as_ref().and_then(|responses| responses.get(id));
    let stored = stored.ok_or_else(|| not_found(previous, "previous_response_not_found"))?;
    let output = stored.output.iter().map(|(_, item)| item.as_str());
    let input = Some(stored.input.as_str()).filter(|input| !input.is_empty());
    let items = Vec::from_iter(input.into_iter().chain(output)).join(",");
    parse_json(format!("[{items}]").as_bytes(), "the stored conversation")
}

/// The list of a request's input items, with each reference replaced by the stored item.
pub(super) fn own_items(input: &JsonField, caller: &Caller) -> Result<Value> {
    if let Value::String(text) = input.value {
        return Ok(json!([{"role": "user", "content": text}]));
    }
    if input.is_set() && !input.value.is_array() {
        return Err(input.must_be("a string or a list of items"));
    }
    let mut referenced_bytes = 0;
    let resolve = |item: JsonField| {
        let has_only_id = item.value["id"].is_string() && item.value["type"].is_null() && item.value["role"].is_null();
        if item.value["type"] != "item_reference" && !has_only_id {
            return Ok(item.value.clone());
        }
        let field = item.get("id");
        let id = field.required_text()?;
        let text = caller.responses.as_ref().and_then(|responses| responses.item(id));
        let text = text.ok_or_else(|| not_found(&field, "item_not_found"))?;
        referenced_bytes += text.len();
        if referenced_bytes > MAX_BODY_BYTES {
            return Err(input.invalid(&format!("refers to over {} MiB of items; send fewer", MAX_BODY_BYTES >> 20)));
        }
        parse_json(text.as_bytes(), "the stored item")
    };
    input.objects()?.into_iter().map(resolve).collect()
}

/// The conversation of a response that is to be stored once it is complete.
pub(super) struct PendingStore {
    responses: OwnResponses,
    input: String,
}

impl PendingStore {
    /// As at OpenAI, a response is stored unless `store` is false. `lists` hold the items before its output.
    pub fn new(store: &JsonField, lists: [Value; 2], caller: &Caller) -> Result<Option<Self>> {
        let is_wanted = store.flag()?;
        if caller.responses.is_none() && is_wanted == Some(true) {
            store.ignore();
        }
        let Some(responses) = caller.responses.clone().filter(|_| is_wanted != Some(false)) else { return Ok(None) };
        let items = lists.iter().filter_map(Value::as_array).flatten().map(Value::to_string);
        Ok(Some(Self { responses, input: Vec::from_iter(items).join(",") }))
    }

    pub fn bytes(&self) -> usize {
        self.input.len()
    }

    /// Returns whether there was room for it. `body` is the text of `response`.
    pub fn commit(self, response: &Value, body: String) -> bool {
        let id_of = |object: &Value| object["id"].as_str().unwrap_or_default().to_owned();
        let output = response["output"].as_array().into_iter().flatten().map(|item| (id_of(item), item.to_string()));
        self.responses.insert(StoredResponse { id: id_of(response), input: self.input, output: output.collect(), body })
    }
}

fn no_such_response() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format!("this response {NOT_STORED}"))
}

/// `GET /v1/responses/ID`.
pub fn stored_response(responses: &OwnResponses, id: &str) -> Result<String> {
    responses.get(id).map(|response| response.body.clone()).ok_or_else(no_such_response)
}

/// `DELETE /v1/responses/ID`.
pub fn delete_response(responses: &OwnResponses, id: &str) -> Result<String> {
    let deleted = responses.delete(id).then(|| json!({"id": id, "object": "response", "deleted": true}).to_string());
    deleted.ok_or_else(no_such_response)
}
