//! Reads and writes JSON within limits on memory.

mod field;
mod field_log;
mod parse;
mod text;
mod value;

pub use field::JsonField;
pub use parse::{MAX_BODY_BYTES, parse_json, parse_json_line};
pub use text::{JsonList, JsonText, RawJson};
pub use value::{json_response, merged, short_float, with_list};
