//! Converts the keyword arguments of a Python call to JSON as they stream.

use std::mem;

use serde_json::Value;

use crate::tools::python_args::LITERALS;

/// Turns one list of arguments, with its parentheses, into a JSON object.
#[derive(Default)]
pub(super) struct Reader {
    /// How many lists and dictionaries are open.
    depth: usize,
    awaits_key: bool,
    /// The quote of the string that is open.
    quote: Option<char>,
    is_escaped: bool,
}

impl Reader {
    /// Consumes the part of `pending` that later text cannot change. Returns it as JSON, and whether the arguments have
    /// ended.
    pub fn read(&mut self, pending: &mut String) -> (String, bool) {
        let mut json = String::new();
        let mut rest = pending.as_str();
        let mut has_ended = false;
        while let Some(next) = rest.chars().next().filter(|_| !has_ended) {
            let mut len = next.len_utf8();
            if self.quote.is_some() {
                self.read_in_string(next, &mut json);
            } else if self.awaits_key && next != ')' && !next.is_whitespace() {
                let Some((key, _)) = rest.split_once('=') else { break };
                json += &format!("{}: ", Value::from(key));
                self.awaits_key = false;
                len = key.len() + 1;
            } else if let Some((python, literal)) = LITERALS.iter().find(|(python, _)| rest.starts_with(python)) {
                json += literal;
                len = python.len();
            } else if LITERALS.iter().any(|(python, _)| python.starts_with(rest)) {
                break;
            } else {
                json.push(self.read_punctuation(next));
                has_ended = next == ')';
            }
            rest = &rest[len..];
        }
        *pending = rest.to_owned();
        (json, has_ended)
    }

    /// Takes a character outside strings and keys, and returns what JSON has in its place.
    fn read_punctuation(&mut self, character: char) -> char {
        match character {
            '(' | ',' if self.depth == 0 => self.awaits_key = true,
            '[' | '{' => self.depth += 1,
            ']' | '}' => self.depth = self.depth.saturating_sub(1),
            '"' | '\'' => self.quote = Some(character),
            _ => {}
        }
        match character {
            '(' => '{',
            ')' => '}',
            '\'' => '"',
            other => other,
        }
    }

    fn read_in_string(&mut self, character: char, json: &mut String) {
        let is_escaped = mem::take(&mut self.is_escaped);
        match character {
            '\'' if is_escaped => json.push(character),
            _ if is_escaped => json.extend(['\\', character]),
            '\\' => self.is_escaped = true,
            _ if self.quote == Some(character) => {
                self.quote = None;
                json.push('"');
            }
            '"' => *json += "\\\"",
            '\n' => *json += "\\n",
            '\t' => *json += "\\t",
            _ => json.push(character),
        }
    }
}
