//! Parses tool calls out of a streaming answer. The grammar has already made sure that they are well formed.

use std::{
    hash::{BuildHasher, RandomState},
    mem,
};

use serde_json::Value;

use super::{Token, gemma4_args, python_args, start_of_partial};
use crate::tools::{
    ArgumentKinds, Arguments, Delimiters, Keyed, Marker, MarkerMatch, ToolCall, ToolCallFormat, is_name_character,
};

enum State {
    /// Answer text, which ends at a trigger.
    Text,
    /// Text in which no call can start.
    Plain,
    /// At the marker that opens the first call.
    Open,
    Name,
    /// Between a name and its JSON arguments, whichever comes first.
    Lead(Marker),
    /// A whole JSON object, or one keyed value.
    Json(JsonScanner),
    /// Gemma 4's arguments, and the marker that quotes their strings.
    Gemma4(gemma4_args::Reader, String),
    /// The arguments of a Python call.
    Python(python_args::Reader),
    /// Before a keyed argument, or the end of them.
    Key,
    BareString,
    /// After the arguments.
    Between,
}

pub(crate) struct ToolCallParser {
    call_format: ToolCallFormat,
    triggers: Vec<Marker>,
    /// The markers that open the first call, and those that open a later one. In each list, the second marker is for a
    /// call whose arguments come before its name.
    openings: Vec<Marker>,
    separators: Vec<Marker>,
    state: State,
    pending: String,
    /// The bytes of fixed text to pass over before `state` applies.
    skip: usize,
    /// How many calls have begun.
    calls: usize,
    /// The name of the current call.
    name: String,
    /// How many keyed arguments the current call has had.
    arguments: usize,
    /// Arguments that wait for their call's name.
    early_arguments: Option<String>,
}

impl ToolCallParser {
    pub fn new(call_format: ToolCallFormat) -> Self {
        let syntax = &call_format.syntax;
        let mut openings = vec![syntax.open_marker(&syntax.open)];
        let mut separators = Vec::from_iter(syntax.separator.as_deref().map(Marker::new));
        if let Some(reversed) = syntax.reversed() {
            openings.push(syntax.open_marker(&reversed.open));
            separators.extend(reversed.separator.as_deref().map(Marker::new));
        }
        Self {
            triggers: call_format.answer_triggers().into_iter().map(|trigger| trigger.marker).collect(),
            openings,
            separators,
            call_format,
            state: State::Text,
            pending: String::new(),
            skip: 0,
            calls: 0,
            name: String::new(),
            arguments: 0,
            early_arguments: None,
        }
    }

    /// Whether a call has begun, which ends the answer's text.
    pub fn has_begun(&self) -> bool {
        !matches!(self.state, State::Text | State::Plain)
    }

    /// Consumes the token's text, and puts back the part that is answer. The rest goes into its `tool_calls`.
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

    /// Runs one step of the state machine. It returns `false` when it needs more text.
    fn advance(&mut self, token: &mut Token, is_last: bool) -> bool {
        let syntax = self.call_format.syntax.clone();
        let keyed = if let Arguments::Keyed(keyed) = &syntax.arguments { Some(keyed) } else { None };
        match (&mut self.state, keyed) {
            (State::Text, _) => return self.read_text(token, is_last),
            (State::Plain, _) => {
                token.text += &mem::take(&mut self.pending);
                return false;
            }
            (State::Name, _) => return self.read_name(token),
            (State::Lead(marker), _) => {
                let Some(MarkerMatch { end: Some(end), .. }) =
                    Marker::find(std::slice::from_ref(marker), &self.pending)
                else {
                    return false;
                };
                self.skip = end;
                self.state =
                    if self.early_arguments.is_some() { State::Name } else { State::Json(JsonScanner::default()) };
            }
            (State::Gemma4(reader, quote), _) => {
                let (json, has_ended) = reader.read(&mut self.pending, quote);
                return self.emit_converted(token, &json, has_ended);
            }
            (State::Python(reader), _) => {
                let (json, has_ended) = reader.read(&mut self.pending);
                return self.emit_converted(token, &json, has_ended);
            }
            (State::Json(scanner), _) => {
                if scanner.is_at_start() {
                    self.pending = self.pending.trim_start().to_owned();
                }
                let end = scanner.find_end(&self.pending);
                let text: String = self.pending.drain(..end.unwrap_or(self.pending.len())).collect();
                match &mut self.early_arguments {
                    Some(arguments) => *arguments += &text,
                    None => self.emit(token, &text),
                }
                if end.is_none() {
                    return false;
                }
                self.skip = keyed.map_or(0, |keyed| keyed.json.end.len());
                self.state = match syntax.reversed().filter(|_| self.early_arguments.is_some()) {
                    Some(reversed) => State::Lead(Marker::new(&reversed.name_lead)),
                    None if keyed.is_some() => State::Key,
                    None => State::Between,
                };
            }
            (State::Key, Some(keyed)) => return self.read_key(keyed, token),
            (State::BareString, Some(Keyed { text: Delimiters { end: marker, .. }, .. })) => {
                let end = self.pending.find(marker);
                let text: String =
                    self.pending.drain(..end.unwrap_or(start_of_partial(&self.pending, marker))).collect();
                let quoted = Value::from(text).to_string();
                self.emit(token, &quoted[1..quoted.len() - usize::from(end.is_none())]);
                if end.is_none() {
                    return false;
                }
                self.skip = marker.len();
                self.state = State::Key;
            }
            (state, _) => {
                let markers = if matches!(state, State::Open) { &self.openings } else { &self.separators };
                let Some(MarkerMatch { index, end: Some(end), .. }) = Marker::find(markers, &self.pending) else {
                    return false;
                };
                let arguments_come_first = index > 0;
                self.skip = end;
                self.early_arguments = arguments_come_first.then(String::new);
                self.state = if arguments_come_first { State::Json(JsonScanner::default()) } else { State::Name };
            }
        }
        true
    }

    /// White space before a call is dropped, so it is held back along with what may be the start of a trigger.
    fn read_text(&mut self, token: &mut Token, is_last: bool) -> bool {
        if !self.call_format.follows_text && Marker::at_start(&self.triggers, self.pending.trim_start()).is_none() {
            self.state = State::Plain;
            return true;
        }
        let found = Marker::find(&self.triggers, &self.pending);
        let has_begun = found.is_some_and(|found| found.end.is_some());
        let final_len = match found {
            _ if is_last && !has_begun && !self.call_format.forced => self.pending.len(),
            Some(found) => self.pending[..found.start].trim_end().len(),
            None => self.pending.trim_end().len(),
        };
        token.text.extend(self.pending.drain(..final_len));
        if has_begun {
            self.state = State::Open;
        }
        has_begun
    }

    fn read_name(&mut self, token: &mut Token) -> bool {
        self.pending = self.pending.trim_start().to_owned();
        let Some(end) = self.pending.find(|next| !is_name_character(next)) else { return false };
        self.name = self.pending.drain(..end).collect();
        self.arguments = 0;
        self.state = match &self.call_format.syntax.arguments {
            _ if self.early_arguments.is_some() => State::Between,
            Arguments::Json(lead) => State::Lead(Marker::new(lead)),
            Arguments::Keyed(_) => State::Key,
            Arguments::Gemma4(quote) => State::Gemma4(gemma4_args::Reader::default(), quote.clone()),
            Arguments::Python => State::Python(python_args::Reader::default()),
        };
        let arguments = self.early_arguments.take().unwrap_or_default();
        token.tool_calls.push((self.calls, ToolCall { id: new_id(), name: self.name.clone(), arguments }));
        self.calls += 1;
        true
    }

    /// Reads the next key of keyed arguments, or else their end, and emits it as JSON.
    fn read_key(&mut self, keyed: &Keyed, token: &mut Token) -> bool {
        let (lead, comma) = if self.arguments == 0 { (&keyed.first, "{") } else { (&keyed.next, ", ") };
        // Where strings and other values start alike, the schema tells them apart.
        let tool = self.call_format.tools.iter().find(|(_, tool)| tool.name() == self.name);
        let mut may_match = false;
        let properties = tool.and_then(|(_, tool)| tool.parameters()["properties"].as_object());
        for (key, schema) in properties.into_iter().flatten() {
            let named = format!("{lead}{key}");
            let Some(rest) = self.pending.strip_prefix(&named) else {
                may_match |= named.starts_with(&self.pending);
                continue;
            };
            let forms = ArgumentKinds::of(schema).unwrap_or_default();
            let is_text = forms.is_text();
            let literals = keyed.literals(&forms);
            if let Some(literal) = literals.iter().find(|literal| rest.starts_with(&literal.written)) {
                self.emit(token, &format!("{comma}{}: {}", Value::from(key.as_str()), literal.json));
                self.skip = named.len() + literal.written.len();
                self.arguments += 1;
                return true;
            }
            if literals.iter().any(|literal| literal.written.starts_with(rest)) {
                may_match = true;
                continue;
            }
            let start = named + if is_text { &keyed.text.start } else { &keyed.json.start };
            if self.pending.starts_with(&start) {
                let opening = format!("{comma}{}: {}", Value::from(key.as_str()), if is_text { "\"" } else { "" });
                self.emit(token, &opening);
                self.skip = start.len();
                self.arguments += 1;
                self.state = if is_text { State::BareString } else { State::Json(JsonScanner::default()) };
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

    /// Emits arguments that were converted from another notation. Returns whether they have ended.
    fn emit_converted(&mut self, token: &mut Token, json: &str, has_ended: bool) -> bool {
        self.emit(token, json);
        if has_ended {
            self.state = State::Between;
        }
        has_ended
    }

    /// Appends JSON text to the arguments of the current call.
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
pub(super) struct JsonScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    in_word: bool,
}

impl JsonScanner {
    pub fn is_at_start(&self) -> bool {
        self.depth == 0 && !self.in_string && !self.in_word
    }

    /// Scans the next piece of the value. If the value ends in it, returns the byte offset of that end.
    pub fn find_end(&mut self, text: &str) -> Option<usize> {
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

/// Nine random letters and digits.
pub(super) fn new_id() -> String {
    let digits = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let number = RandomState::new().hash_one(());
    (0..9).map(|place| char::from(digits[(number / 62u64.pow(place) % 62) as usize])).collect()
}
