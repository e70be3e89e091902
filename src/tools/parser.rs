//! Reads calls out of an answer as it streams. The grammar has already made sure that they are well formed.

use std::{
    hash::{BuildHasher, RandomState},
    mem,
};

use serde_json::Value;

use super::{Arguments, CALL_ID, Calling, Forms, Keyed, ToolCall, is_name_character, terse};
use crate::{Token, text::start_of_partial};

enum State {
    /// Text, which the trigger would end.
    Text,
    /// Text in which no call can start.
    Plain,
    Name,
    /// A whole JSON object, or one keyed value.
    Json(Scanner),
    /// A whole object, and the mark around its strings.
    Terse(terse::Reader, String),
    /// Before a keyed argument, or the end of them.
    Key,
    BareString,
    /// After the arguments.
    Between,
}

pub(crate) struct Parser {
    calling: Calling,
    state: State,
    pending: String,
    /// The bytes of fixed text to pass over before `state` applies.
    skip: usize,
    calls: usize,
    /// The name of the current call, and how many keyed arguments it has had.
    name: String,
    arguments: usize,
}

impl Parser {
    pub fn new(calling: Calling) -> Self {
        Self {
            calling,
            state: State::Text,
            pending: String::new(),
            skip: 0,
            calls: 0,
            name: String::new(),
            arguments: 0,
        }
    }

    /// Takes the token's text, and leaves it what is answer and what is calls.
    pub fn push(&mut self, token: &mut Token, is_last: bool) {
        self.pending += &mem::take(&mut token.text);
        loop {
            let skipped = self.pending.floor_char_boundary(self.skip);
            self.pending.drain(..skipped);
            self.skip -= skipped;
            if self.skip > 0 || !self.advance(token, is_last) {
                return;
            }
        }
    }

    /// Whether a call has begun, and its name or arguments have not ended.
    pub fn is_inside_call(&self) -> bool {
        !matches!(self.state, State::Text | State::Plain | State::Between)
    }

    /// Returns whether to go on, as opposed to waiting for more text.
    fn advance(&mut self, token: &mut Token, is_last: bool) -> bool {
        let syntax = self.calling.syntax.clone();
        let keyed = if let Arguments::Keyed(keyed) = &syntax.arguments { Some(keyed) } else { None };
        match (&mut self.state, keyed) {
            (State::Text, _) => return self.read_text(token, is_last),
            (State::Plain, _) => {
                token.text += &mem::take(&mut self.pending);
                return false;
            }
            (State::Name, _) => {
                let Some(end) = self.pending.find(|next| !is_name_character(next)) else { return false };
                let name: String = self.pending.drain(..end).collect();
                (self.name, self.arguments) = (name.clone(), 0);
                token.tool_calls.push((self.calls, ToolCall { id: new_id(), name, arguments: String::new() }));
                self.calls += 1;
                (self.skip, self.state) = match &syntax.arguments {
                    Arguments::Json(lead) => (lead.len(), State::Json(Scanner::default())),
                    Arguments::Keyed(_) => (0, State::Key),
                    Arguments::Terse(quote) => (0, State::Terse(terse::Reader::default(), quote.clone())),
                };
            }
            (State::Terse(reader, quote), _) => {
                let (json, has_ended) = reader.read(&mut self.pending, quote);
                self.emit(token, &json);
                if !has_ended {
                    return false;
                }
                self.state = State::Between;
            }
            (State::Json(scanner), _) => {
                let end = scanner.find_end(&self.pending);
                let text: String = self.pending.drain(..end.unwrap_or(self.pending.len())).collect();
                self.emit(token, &text);
                let Some(_) = end else { return false };
                (self.skip, self.state) = keyed.map_or((0, State::Between), |keyed| (keyed.json[1].len(), State::Key));
            }
            (State::Key, Some(keyed)) => return self.read_key(keyed, token),
            (State::BareString, Some(Keyed { text: [_, mark], .. })) => {
                let end = self.pending.find(mark);
                let text: String = self.pending.drain(..end.unwrap_or(start_of_partial(&self.pending, mark))).collect();
                let quoted = Value::from(text).to_string();
                self.emit(token, &quoted[1..quoted.len() - usize::from(end.is_none())]);
                let Some(_) = end else { return false };
                (self.skip, self.state) = (mark.len(), State::Key);
            }
            _ => {
                // What comes before an id, and the id, need not be looked for.
                let mark = syntax.separator.as_ref().and_then(|mark| mark.rsplit(CALL_ID).next());
                let found = mark.and_then(|mark| Some(self.pending.find(mark)? + mark.len()));
                let Some(end) = found else { return false };
                (self.skip, self.state) = (end, State::Name);
            }
        }
        true
    }

    /// White space before a call is dropped, so it is held back along with what may be the start of the trigger.
    fn read_text(&mut self, token: &mut Token, is_last: bool) -> bool {
        let (syntax, trimmed) = (&self.calling.syntax, self.pending.trim_start());
        let trigger = syntax.trigger();
        if !self.calling.follows_text && !trimmed.starts_with(trigger) && !trigger.starts_with(trimmed) {
            self.state = State::Plain;
            return true;
        }
        if let Some(start) = self.pending.find(trigger) {
            token.text += self.pending[..start].trim_end();
            (self.skip, self.state) = (start + syntax.open.len(), State::Name);
            return true;
        }
        let sure = self.pending[..start_of_partial(&self.pending, trigger)].trim_end().len();
        token
            .text
            .extend(self.pending.drain(..if is_last && !self.calling.forced { self.pending.len() } else { sure }));
        false
    }

    fn read_key(&mut self, keyed: &Keyed, token: &mut Token) -> bool {
        let (lead, comma) = if self.arguments == 0 { (&keyed.first, "{") } else { (&keyed.next, ", ") };
        // Where strings and other values start alike, the schema tells them apart.
        let tool = self.calling.tools.iter().find(|(_, tool)| tool.name() == self.name);
        let mut may_match = false;
        for (key, schema) in
            tool.and_then(|(_, tool)| tool.parameters()["properties"].as_object()).into_iter().flatten()
        {
            let named = format!("{lead}{key}");
            let Some(rest) = self.pending.strip_prefix(&named) else {
                may_match |= named.starts_with(&self.pending);
                continue;
            };
            let forms = Forms::of(schema).unwrap_or_default();
            let (is_text, nulls) = (forms.is_text(), if forms.has_null { &keyed.nulls[..] } else { &[] });
            if let Some(null) = nulls.iter().find(|&null| rest.starts_with(null)) {
                self.emit(token, &format!("{comma}{}: null", Value::from(key.as_str())));
                (self.skip, self.arguments) = (named.len() + null.len(), self.arguments + 1);
                return true;
            }
            if nulls.iter().any(|null| null.starts_with(rest)) {
                may_match = true;
                continue;
            }
            let start = named + if is_text { &keyed.text[0] } else { &keyed.json[0] };
            if self.pending.starts_with(&start) {
                let opening = format!("{comma}{}: {}", Value::from(key.as_str()), if is_text { "\"" } else { "" });
                self.emit(token, &opening);
                (self.skip, self.arguments) = (start.len(), self.arguments + 1);
                self.state = if is_text { State::BareString } else { State::Json(Scanner::default()) };
                return true;
            }
            may_match |= start.starts_with(&self.pending);
        }
        if !may_match {
            self.emit(token, if self.arguments == 0 { "{}" } else { "}" });
            self.state = State::Between;
        }
        !may_match
    }

    fn emit(&self, token: &mut Token, arguments: &str) {
        match token.tool_calls.last_mut() {
            Some((_, call)) => call.arguments += arguments,
            None if arguments.is_empty() => {}
            None => {
                token.tool_calls.push((self.calls - 1, ToolCall { arguments: arguments.into(), ..ToolCall::default() }))
            }
        }
    }
}

/// Finds where a JSON value ends.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    in_word: bool,
}

impl Scanner {
    /// Takes the next part of the value, and returns how much of it that is, if the value ends there.
    fn find_end(&mut self, text: &str) -> Option<usize> {
        for (at, byte) in text.bytes().enumerate() {
            let is_word = byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
            match byte {
                _ if mem::take(&mut self.escaped) => {}
                _ if self.in_word && !is_word => return Some(at),
                b'\\' => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => self.in_word = is_word && self.depth == 0,
            }
            if self.depth == 0 && !self.in_string && matches!(byte, b'"' | b'}' | b']') {
                return Some(at + 1);
            }
        }
        None
    }
}

fn new_id() -> String {
    let digits = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let number = RandomState::new().hash_one(());
    (0..9).map(|place| char::from(digits[(number / 62u64.pow(place) % 62) as usize])).collect()
}
