//! Splits a reply in the [Harmony format](crate::harmony) into answer text, reasoning and a tool call.

use std::mem;

use super::{
    Token,
    tool_parser::{JsonScanner, new_id},
    utf8::Utf8Decoder,
};
use crate::{
    harmony::{CHANNEL, END, MESSAGE, START, TOOL_NAMESPACE},
    tools::{ToolCall, ToolCallFormat},
};

/// What comes before the recipient in a header.
const RECIPIENT_KEY: &str = "to=";

const OTHER_ROLES: [&str; 3] = ["system", "developer", "user"];

/// What joins the texts of two messages.
const MESSAGE_GAP: &str = "\n\n";

enum State {
    /// At the start of the reply, with what may be the start of a recipient.
    Start(String),
    /// In a header, with its words so far. Each marker is a word.
    Header(String),
    Reasoning,
    Answer,
    Arguments(JsonScanner),
    AfterArguments,
}

/// The text of all the messages of one kind.
#[derive(Default)]
struct JoinedText {
    has_text: bool,
    needs_gap: bool,
}

impl JoinedText {
    fn start_message(&mut self) {
        self.needs_gap = self.has_text;
    }

    /// Returns what a piece of a message adds to the text.
    fn push(&mut self, text: String) -> String {
        if text.is_empty() {
            return text;
        }
        self.has_text = true;
        if mem::take(&mut self.needs_gap) { format!("{MESSAGE_GAP}{text}") } else { text }
    }
}

/// It accepts any tokens, since a reply without tools or a schema follows no grammar.
pub(super) struct HarmonyParser {
    state: State,
    decoder: Utf8Decoder,
    call_format: Option<ToolCallFormat>,
    reasoning: JoinedText,
    answer: JoinedText,
}

impl HarmonyParser {
    /// For a prompt that ends with `<|start|>assistant`.
    pub fn in_header() -> Self {
        Self {
            state: State::Start(String::new()),
            decoder: Utf8Decoder::default(),
            call_format: None,
            reasoning: JoinedText::default(),
            answer: JoinedText::default(),
        }
    }

    /// For a prompt that has opened the final channel.
    pub fn in_answer() -> Self {
        Self { state: State::Answer, ..Self::in_header() }
    }

    /// Reads a message to one of these tools as a call.
    pub fn parse_calls(&mut self, call_format: ToolCallFormat) {
        self.call_format = Some(call_format);
    }

    /// Takes the bytes of a token that is not a marker.
    pub fn push_text(&mut self, bytes: &[u8], is_last: bool) -> Token {
        let text = self.decoder.push(bytes, is_last);
        let mut token = Token::default();
        match &mut self.state {
            State::Start(start) => {
                *start += &text;
                let word = start.trim_start();
                // A model that writes no header at all is answering.
                if !word.starts_with(RECIPIENT_KEY) && !RECIPIENT_KEY.starts_with(word) {
                    token.text = self.answer.push(mem::take(start));
                    self.state = State::Answer;
                }
            }
            State::Header(header) => *header += &text,
            State::Reasoning => token.reasoning = self.reasoning.push(text),
            State::Answer => token.text = self.answer.push(text),
            State::Arguments(scanner) => {
                let text = if scanner.is_at_start() { text.trim_start() } else { &text };
                let end = scanner.find_end(text);
                let arguments = text[..end.unwrap_or(text.len())].to_owned();
                if !arguments.is_empty() {
                    token.tool_calls.push((0, ToolCall { arguments, ..ToolCall::default() }));
                }
                if end.is_some() {
                    self.state = State::AfterArguments;
                }
            }
            State::AfterArguments => {}
        }
        token
    }

    /// Takes one of the [markers](crate::harmony::MARKERS).
    pub fn push_marker(&mut self, marker: &str) -> Token {
        // No character continues past a marker.
        let mut token = self.push_text(&[], true);
        match (&mut self.state, marker) {
            (State::Arguments(_) | State::AfterArguments, _) => {}
            (_, START | END) => self.state = State::Header(String::new()),
            (State::Start(header) | State::Header(header), MESSAGE) => {
                let header = mem::take(header);
                self.start_message(&header, &mut token);
            }
            (State::Start(header) | State::Header(header), _) => {
                self.state = State::Header(format!("{header} {marker} "));
            }
            // The model has left out the end of its message.
            (_, CHANNEL) => self.state = State::Header(format!("{marker} ")),
            _ => {}
        }
        token
    }

    fn start_message(&mut self, header: &str, token: &mut Token) {
        // The model sometimes names two channels, and means the last.
        let channel = header.rsplit_once(CHANNEL).and_then(|(_, rest)| rest.split_whitespace().next());
        let mut recipients = header.split_whitespace().filter_map(|word| word.strip_prefix(RECIPIENT_KEY));
        let recipient = recipients.rfind(|&recipient| recipient != "assistant");
        let author = header.split_whitespace().next().unwrap_or_default();
        let is_from_another = OTHER_ROLES.contains(&author) || author.starts_with(TOOL_NAMESPACE);
        if let Some(name) = recipient.and_then(|recipient| self.tool_named_by(recipient)) {
            token.tool_calls.push((0, ToolCall { id: new_id(), name: name.to_owned(), arguments: String::new() }));
            self.state = State::Arguments(JsonScanner::default());
        } else if is_from_another || channel == Some("analysis") || (recipient.is_some() && channel != Some("final")) {
            // A message to a tool that was not offered, such as `python`, is not meant for the user. Nor is one that
            // the model writes in another's name.
            self.reasoning.start_message();
            self.state = State::Reasoning;
        } else {
            self.answer.start_message();
            self.state = State::Answer;
        }
    }

    fn tool_named_by<'a>(&self, recipient: &'a str) -> Option<&'a str> {
        let name = recipient.strip_prefix(TOOL_NAMESPACE)?;
        self.call_format.as_ref()?.tools.iter().any(|(_, tool)| tool.name() == name).then_some(name)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    pub fn is_answering(&self) -> bool {
        matches!(self.state, State::Answer)
    }

    pub fn is_inside_call(&self) -> bool {
        matches!(self.state, State::Arguments(_))
    }

    pub fn has_call(&self) -> bool {
        matches!(self.state, State::Arguments(_) | State::AfterArguments)
    }
}
