//! Parses a request's JSON, with limits on its depth and its number of values.

use axum::http::StatusCode;
use serde_json::Value;

use crate::error::{ApiError, Result};

/// The largest JSON request.
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// A parsed value takes far more memory than its text, which can be two bytes, so values are limited as well as bytes.
const MAX_VALUES: usize = 1 << 20;

/// Parses a request. `subject` is what an error calls the text, such as "the body".
pub fn parse_json(bytes: &[u8], subject: &str) -> Result<Value> {
    parse(bytes, subject, false)
}

/// Parses a line of a batch file. An error gives only the column, since serde_json would call every line the first.
pub fn parse_json_line(bytes: &[u8]) -> Result<Value> {
    parse(bytes, "the line", true)
}

fn parse(bytes: &[u8], subject: &str, is_line: bool) -> Result<Value> {
    let text = tokenmill_models::strip_utf8_bom(bytes);
    if !tokenmill_models::json_fits(text, MAX_VALUES) {
        return Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{subject} has over {MAX_VALUES} values; send less"),
        ));
    }
    let repaired = str::from_utf8(text).map(tokenmill_models::replace_lone_surrogates);
    let text = repaired.as_ref().map_or(text, |repaired| repaired.as_bytes());
    let mut json = serde_json::from_slice(text).map_err(|cause| {
        // serde_json has no code for these causes, and gives no message without its position.
        let mut cause = cause.to_string();
        if is_line {
            cause = cause.replace(" at line 1 column ", " at column ");
        }
        let message = match cause {
            cause if cause.starts_with("recursion limit") => {
                format!("{subject} is nested more than 127 deep; flatten it")
            }
            cause => format!("{subject} is not valid JSON in UTF-8 ({cause})"),
        };
        ApiError::new(StatusCode::BAD_REQUEST, message)
    })?;
    tokenmill_models::keep_digits_of_calls(&mut json, &String::from_utf8_lossy(text));
    Ok(json)
}
