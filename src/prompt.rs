//! What a model can be asked to continue.

use std::path::Path;

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::{parse_object, read_text};

/// The start of a text. A string converts to a chat with that one message from the user.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Messages for the model's chat template. Nothing that they spell becomes a control token.
    Chat(Chat),
    /// Text to continue as it is. Control tokens in it are honoured, and BOS is added if the model expects it.
    Raw(String),
    /// Token ids, fed exactly as given.
    Ids(Vec<u32>),
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Chat::new(vec![Message::user(text)]).into()
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

impl Prompt {
    /// Checks that there is something to continue. Generating does this too; call it to fail before a model is loaded.
    pub fn validate(&self) -> Result<()> {
        let is_empty = match self {
            Prompt::Chat(chat) => {
                chat.messages.last().is_none_or(|last| last.role() == "user" && last.content().trim().is_empty())
            }
            Prompt::Raw(text) => text.is_empty(),
            Prompt::Ids(ids) => ids.is_empty(),
        };
        ensure!(!is_empty, InvalidInput, "the prompt is empty; give the model something to answer");
        Ok(())
    }
}

/// Messages, and how the template should frame them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The messages, oldest first.
    pub messages: Vec<Message>,
    /// Whether the model should think before it answers. The default is the template's.
    pub think: Option<bool>,
    pub(crate) tools: Vec<Value>,
}

impl Chat {
    /// A chat of these messages.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Reads a JSON object with `messages` and optional `tools`, as Transformers' chat templates take them.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let json = parse_object(&read_text(path)?).map_err(|problem| {
            error!(InvalidInput, "{} {problem}; write it as {{\"messages\": [...]}}", path.display())
        })?;
        Self::from_json(json).map_err(|error| error.in_file(path))
    }

    fn from_json(mut json: Value) -> Result<Self> {
        if let Some(key) =
            json.as_object().and_then(|json| json.keys().find(|&key| key != "messages" && key != "tools"))
        {
            return Err(error!(InvalidInput, "`{key}` is not read from this file; keep only `messages` and `tools`"));
        }
        let Value::Array(messages) = json["messages"].take() else {
            return Err(error!(InvalidInput, "`messages` must be a list of objects with `role` and `content`"));
        };
        let tools = match json["tools"].take() {
            Value::Null => Vec::new(),
            Value::Array(tools) if tools.iter().all(Value::is_object) => tools,
            _ => return Err(error!(InvalidInput, "`tools` must be a list of objects")),
        };
        let messages = messages.into_iter().enumerate().map(|(index, message)| Message::from_json(message, index));
        Ok(Self { messages: messages.collect::<Result<_>>()?, think: None, tools })
    }
}

/// One message of a [`Chat`].
#[derive(Clone, Debug, PartialEq)]
pub struct Message(pub(crate) Value);

impl Message {
    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// A message from the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// An earlier answer of the model.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    fn new(role: &str, content: String) -> Self {
        Self(json!({"role": role, "content": content}))
    }

    /// Who speaks, such as `user`.
    pub fn role(&self) -> &str {
        self.0["role"].as_str().unwrap_or_default()
    }

    /// What is said.
    pub fn content(&self) -> &str {
        self.0["content"].as_str().unwrap_or_default()
    }

    fn from_json(mut json: Value, index: usize) -> Result<Self> {
        // Templates write the role between control tokens, so it must be a plain word.
        let is_word = |role: &str| !role.is_empty() && role.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        ensure!(
            json["role"].as_str().is_some_and(is_word),
            InvalidInput,
            "`messages[{index}].role` must be a word such as system, user, assistant or tool"
        );
        json["role"] = json["role"].as_str().map(str::to_ascii_lowercase).into();
        let content = match &json["content"] {
            Value::String(text) => Some(text.clone()),
            Value::Null if json["tool_calls"].is_array() => Some(String::new()),
            Value::Array(parts) => {
                parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text")).collect()
            }
            _ => None,
        };
        let wrong =
            || error!(InvalidInput, "`messages[{index}].content` must be text, or a list of parts of type text");
        json["content"] = content.ok_or_else(wrong)?.into();
        Ok(Self(json))
    }
}
