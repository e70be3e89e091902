//! Limits the size of a chat before it is copied. Rendering copies it several times, at up to 400 bytes for each JSON
//! value.

use serde_json::Value;
use tokenmill_core::{Result, ensure};

const MAX_MESSAGES: usize = 1 << 15;

/// The most JSON values in the messages, the tools and the template variables together.
const MAX_VALUES: usize = 1 << 18;

/// The limit on the sum of the depths of those values. Some templates indent each value by its depth, which can turn 2
/// bytes into 900.
const MAX_DEPTHS: usize = 1 << 21;

/// Counts the JSON values of one chat against the limits.
#[derive(Default)]
pub struct ChatSize {
    values: usize,
    depths: usize,
}

impl ChatSize {
    /// Checks the number of messages.
    pub fn check_messages(count: usize) -> Result<()> {
        ensure!(
            count <= MAX_MESSAGES,
            ContextOverflow,
            "the chat has {count} messages, which is over the limit of {MAX_MESSAGES}; shorten it"
        );
        Ok(())
    }

    /// Counts a value and everything inside it. It fails as soon as a limit is exceeded.
    pub fn add(&mut self, value: &Value) -> Result<()> {
        self.add_at(value, 0)
    }

    fn add_at(&mut self, value: &Value, depth: usize) -> Result<()> {
        self.count(depth)?;
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.add_at(item, depth + 1)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, value)| match value {
                Value::String(json) if key == "arguments" => self.add_arguments(json, depth + 1),
                _ => self.add_at(value, depth + 1),
            }),
            _ => Ok(()),
        }
    }

    /// Counts the arguments of a call that are given as text, which will be parsed for the template.
    fn add_arguments(&mut self, json: &str, mut depth: usize) -> Result<()> {
        self.count(depth)?;
        let mut in_string = false;
        let mut is_escaped = false;
        for byte in json.bytes() {
            in_string ^= byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
            // Each value but the outermost follows a comma or an opening bracket.
            match byte {
                _ if in_string => {}
                b',' => self.count(depth)?,
                b'[' | b'{' => {
                    depth += 1;
                    self.count(depth)?;
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
        }
        Ok(())
    }

    fn count(&mut self, depth: usize) -> Result<()> {
        self.values += 1;
        self.depths += depth;
        ensure!(
            self.values <= MAX_VALUES,
            ContextOverflow,
            "the chat's messages, parts, calls and tools are over the limit of {MAX_VALUES} JSON values; shorten it"
        );
        ensure!(
            self.depths <= MAX_DEPTHS,
            ContextOverflow,
            "the depths of the chat's JSON values add up to over {MAX_DEPTHS}; flatten its tools and calls"
        );
        Ok(())
    }
}
