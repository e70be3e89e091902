//! The ids of requests and responses: a prefix and 32 hex digits.

use std::hash::{BuildHasher, RandomState};

use serde_json::Value;

pub fn new_id(prefix: &str) -> String {
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    format!("{prefix}{high:016x}{low:016x}")
}

/// Replaces the random part of an id from [`new_id`] with `number`.
pub fn renumber(id: &mut Value, number: u128) {
    if let Some(prefix) = id.as_str().and_then(|id| id.get(..id.len().checked_sub(32)?)) {
        *id = format!("{prefix}{number:032x}").into();
    }
}
