//! One value of a table.

use serde_json::{Value, value::RawValue};

#[derive(Clone)]
pub enum Cell {
    /// A row of JSON Lines lacks the key, or an answer the property.
    Absent,
    Text(String),
    /// Any JSON value but a string, as it was written, so that a number keeps all its digits.
    Json(String),
}

impl Cell {
    pub fn of_json(value: &RawValue) -> Self {
        serde_json::from_str(value.get()).map_or_else(|_| Self::Json(value.get().to_owned()), Self::Text)
    }

    /// A value that a model wrote, without its odd spaces and exponents. A number too long for 64 bits keeps its digits.
    pub fn of_answer(value: &RawValue) -> Self {
        let has_long_number = value.get().split(|it: char| !it.is_ascii_digit()).any(|digits| digits.len() > 18);
        match serde_json::from_str::<Value>(value.get()) {
            Ok(parsed) if !parsed.is_string() && !has_long_number => Self::Json(parsed.to_string()),
            _ => Self::of_json(value),
        }
    }
}

/// A row of the input that is not empty.
pub struct Row {
    /// The line on which it starts, counted from 1.
    pub line: u64,
    /// One for each column.
    pub cells: Vec<Cell>,
}
