//! Converts Gemma 4's tool call arguments to JSON as they stream.

use serde_json::Value;

use super::start_of_partial;

/// Turns one object into JSON as it streams.
#[derive(Default)]
pub(super) struct Reader {
    /// For each container that is open, whether it is an object.
    open: Vec<bool>,
    awaits_key: bool,
    in_string: bool,
}

impl Reader {
    /// Consumes the part of `pending` that later text cannot change. Returns it as JSON, and whether the object has
    /// ended.
    pub fn read(&mut self, pending: &mut String, quote: &str) -> (String, bool) {
        let mut json = String::new();
        let mut rest = pending.as_str();
        let mut has_ended = false;
        while let Some(next) = rest.chars().next().filter(|_| !has_ended) {
            if let Some(after) = rest.strip_prefix(quote) {
                json.push('"');
                self.in_string = !self.in_string;
                self.awaits_key = false;
                rest = after;
            } else if quote.starts_with(rest) {
                break;
            } else if self.in_string {
                let text;
                (text, rest) = rest.split_at(rest.find(quote).unwrap_or_else(|| start_of_partial(rest, quote)));
                let quoted = Value::from(text).to_string();
                json += &quoted[1..quoted.len() - 1];
            } else if self.awaits_key && next != '}' {
                let Some(len) = rest.find(':') else { break };
                json += &Value::from(&rest[..len]).to_string();
                self.awaits_key = false;
                rest = &rest[len..];
            } else {
                match next {
                    '{' | '[' => self.open.push(next == '{'),
                    '}' | ']' => has_ended = self.open.pop().is_none() || self.open.is_empty(),
                    _ => {}
                }
                json.push(next);
                if matches!(next, ':' | ',') {
                    json.push(' ');
                }
                self.awaits_key = matches!(next, '{' | ',') && self.open.last() == Some(&true);
                rest = &rest[next.len_utf8()..];
            }
        }
        *pending = rest.to_owned();
        (json, has_ended)
    }
}
