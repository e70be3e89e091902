//! Limits the size of a chat before it is copied. Rendering copies it several times, at up to 400 bytes for each JSON value.

use serde_json::Value;
use tokenmill_core::{Result, ensure};

const MAX_MESSAGES: usize = 1 << 15;

/// For the messages, the tools and the template's variables together.
const MAX_VALUES: usize = 1 << 18;

/// Counts the parts of one chat.
#[derive(Default)]
pub struct ChatSize {
    values: usize,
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

    /// Counts a value and all that it holds. It stops at the limit.
    pub fn add(&mut self, value: &Value) -> Result<()> {
        self.count(1)?;
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.add(item)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, value)| match value {
                // The arguments of a call are parsed for the template.
                Value::String(json) if key == "arguments" => self.count(1 + inner_values(json)),
                _ => self.add(value),
            }),
            _ => Ok(()),
        }
    }

    fn count(&mut self, values: usize) -> Result<()> {
        self.values += values;
        ensure!(
            self.values <= MAX_VALUES,
            ContextOverflow,
            "the chat's messages, parts, calls and tools are over the limit of {MAX_VALUES} JSON values; shorten it"
        );
        Ok(())
    }
}

/// Each value but the outermost follows a comma or an opening bracket that is outside the strings.
fn inner_values(json: &str) -> usize {
    let (mut in_string, mut is_escaped) = (false, false);
    let leads_value = |&byte: &u8| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !in_string && matches!(byte, b',' | b'[' | b'{')
    };
    json.bytes().filter(leads_value).count()
}
