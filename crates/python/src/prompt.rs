//! Reads a request: its prompt, which is a text, a list of messages or a list of ids, and its keyword arguments.

use serde_json::Value;
use tokenmill::{Chat, Infill, Message, Prompt, Result, Settings, Tool, ToolChoice};

use crate::{
    error::invalid,
    options::{self, Arguments, set, take},
};

/// The keyword arguments of a request, which may be for many prompts.
pub struct Request {
    pub settings: Settings,
    /// The messages that come first, the tools, and the options for the template.
    chat: Chat,
    /// Whether any argument was given that only a chat can honour.
    needs_chat: bool,
    is_raw: bool,
    suffix: Option<String>,
}

impl Request {
    pub fn parse(json: &str) -> Result<Self> {
        let mut arguments = Arguments::parse(json)?;
        let settings = options::settings(&mut arguments)?;
        let is_raw = take!(arguments, "raw").unwrap_or(false);
        let suffix = take!(arguments, "suffix");

        let mut chat = Chat::default();
        set!(chat, arguments, think, single_tool_call, continues, variables);
        let system: Option<String> = take!(arguments, "system");
        chat.messages.extend(system.map(Message::system));
        let tools: Option<Vec<Value>> = take!(arguments, "tools");
        chat.set_tools(tools.into_iter().flatten().map(Tool::from_json).collect::<Result<_>>()?);
        let choice: Option<String> = take!(arguments, "tool_choice");
        chat.tool_choice = match choice.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.to_owned()),
        };
        let has_options = chat.think.is_some() || chat.continues || !chat.variables.is_empty() || choice.is_some();
        let needs_chat = has_options || !chat.messages.is_empty() || !chat.tools().is_empty();
        arguments.finish(Self { settings, chat, needs_chat, is_raw, suffix })
    }

    pub fn prompt(&self, json: &str) -> Result<Prompt> {
        let given = serde_json::from_str(json).map_err(|cause| invalid(format!("the prompt is not valid: {cause}")))?;
        let is_plain = self.is_raw || self.suffix.is_some();
        let prompt = match given {
            Value::String(text) => match &self.suffix {
                Some(suffix) => Prompt::Infill(Infill::new(text, suffix)),
                None if self.is_raw => Prompt::Raw(text),
                None => return Ok(self.chat_of(vec![Message::user(text)])),
            },
            Value::Array(_) if is_plain => return Err(invalid("`raw` and `suffix` are for a prompt that is a text")),
            Value::Array(messages) if messages.iter().all(Value::is_object) => {
                return Ok(self.chat_of(messages.into_iter().map(Message::from_json).collect::<Result<_>>()?));
            }
            other => Prompt::Ids(serde_json::from_value(other).map_err(|_| {
                invalid("a prompt is a text, a list of messages or a list of token ids; for many, use generate_batch")
            })?),
        };
        if self.needs_chat {
            return Err(invalid("`system`, `tools` and the template's options need a chat; drop them for this prompt"));
        }
        Ok(prompt)
    }

    fn chat_of(&self, messages: Vec<Message>) -> Prompt {
        let mut chat = self.chat.clone();
        chat.messages.extend(messages);
        chat.into()
    }
}
