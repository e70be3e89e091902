//! Prompts and chats, and their validation.

mod message;
mod size;

use std::{collections::HashSet, path::Path};

use serde_json::{Map, Value};
use tokenmill_core::{Field, Result, ensure, error};
use tokenmill_models::{keep_digits_of_calls, parse_object, read_text, replace_lone_surrogates};

pub use message::{Message, message_json, reply_message};
pub(crate) use message::{PARTS, Part, join_parts};
pub use size::ChatSize;

use crate::{
    infill::Infill,
    quoting::quoted,
    tools::{Tool, ToolChoice},
};

const MAX_TOOLS: usize = 512;

/// The template variables that are set from a chat's other fields.
pub(crate) const RESERVED_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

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
    /// A gap to fill in. The model must have FIM tokens.
    Infill(Infill),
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
        self.validate_for(AnswerFormat::Text)
    }

    fn validate_for(&self, answer: AnswerFormat) -> Result<()> {
        let is_empty = match self {
            Prompt::Chat(chat) => {
                chat.validate(answer)?;
                let is_silent = |last: &Message| last.content().trim().is_empty() && !last.has_images();
                chat.messages.last().is_none_or(|last| last.role() == "user" && is_silent(last))
            }
            Prompt::Raw(text) => text.is_empty(),
            Prompt::Ids(ids) => ids.is_empty(),
            Prompt::Infill(_) => false,
        };
        ensure!(!is_empty, InvalidInput, "the prompt is empty; give the model something to answer");
        Ok(())
    }
}

/// What form the answer to a prompt takes. It affects the prompt, since a tool call must not look like an answer in
/// JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerFormat {
    /// Free text.
    Text,
    /// A value that follows a JSON Schema, or a text that follows a grammar.
    Json,
}

impl AnswerFormat {
    /// As [`Prompt::validate`], and also checks that the prompt can be answered in this format.
    pub fn validate(self, prompt: &Prompt) -> Result<()> {
        prompt.validate_for(self)
    }
}

/// Messages, and the options for the chat template.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Chat {
    /// The messages, oldest first.
    pub messages: Vec<Message>,
    /// Whether the model should reason before it answers (`enable_thinking`). The default is the template's.
    pub think: Option<bool>,
    /// Whether the reply may or must call the tools given to [`Chat::set_tools`].
    pub tool_choice: ToolChoice,
    /// Allows at most one call in a reply.
    pub single_tool_call: bool,
    /// Continues the last message, which must be the assistant's, in place of starting a new one
    /// (`continue_final_message`).
    pub continues: bool,
    /// More variables for the template (`chat_template_kwargs`).
    pub variables: Map<String, Value>,
    pub(crate) tools: Vec<Tool>,
    /// Whether the messages and tools are those that [`Chat::from_file`] read. With a template that the user gave too,
    /// they are rendered verbatim.
    pub(crate) is_from_file: bool,
    /// The tokens of earlier turns, which the messages follow.
    pub(crate) earlier_ids: Vec<u32>,
}

/// Puts the tokens of an earlier prompt and its reply before a chat's messages, for Ollama's `context`. It is a function
/// since [`Chat`] is public API.
pub fn follow_tokens(chat: &mut Chat, earlier_ids: Vec<u32>) {
    chat.earlier_ids = earlier_ids;
}

/// The tokens that [`follow_tokens`] has put before a chat's messages.
pub fn earlier_tokens(chat: &Chat) -> &[u32] {
    &chat.earlier_ids
}

impl Chat {
    /// A chat of these messages.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Reads a JSON object with `messages` and optional `tools`, as Transformers' chat templates take them.
    ///
    /// An image is a `data:` URL, or a path that is relative to the file's folder.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path)?;
        let text = replace_lone_surrogates(&text);
        let mut json = parse_object(&text).map_err(|problem| {
            error!(InvalidInput, "{} {problem}; write it as {{\"messages\": [...]}}", path.display())
        })?;
        keep_digits_of_calls(&mut json, &text);
        Self::from_json(json, path.parent()).map_err(|error| error.in_file(path))
    }

    fn from_json(mut json: Value, folder: Option<&Path>) -> Result<Self> {
        if let Some(key) =
            json.as_object().and_then(|json| json.keys().find(|&key| key != "messages" && key != "tools"))
        {
            return Err(error!(
                InvalidInput,
                "`{}` is not read from this file; keep only `messages` and `tools`",
                quoted(key)
            ));
        }
        let Value::Array(messages) = json["messages"].take() else {
            return Err(error!(InvalidInput, "`messages` must be a list of objects with `role` and `content`"));
        };
        let tools = match json["tools"].take() {
            Value::Null => Vec::new(),
            tools => Tool::list(tools)?,
        };
        let messages = messages.into_iter().enumerate();
        let messages = messages.map(|(index, message)| Message::read(message, &format!("messages[{index}]."), folder));
        Ok(Self { messages: messages.collect::<Result<_>>()?, tools, is_from_file: true, ..Self::default() })
    }

    /// Offers these tools in place of any that it had. A template that has no syntax for them gets a built-in prompt.
    pub fn set_tools(&mut self, tools: Vec<Tool>) {
        self.tools = tools;
        self.is_from_file = false;
    }

    /// The tools on offer.
    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    fn validate(&self, answer: AnswerFormat) -> Result<()> {
        if self.tools.len() > MAX_TOOLS {
            return Err(error!(InvalidInput, "there may be at most {MAX_TOOLS} `tools`").about(Field::Tools));
        }
        ChatSize::check_messages(self.messages.len())?;
        let messages = self.messages.iter().map(|it| &it.0);
        let tools = self.tools.iter().map(|it| &it.0);
        let mut size = ChatSize::default();
        for value in messages.chain(tools).chain(self.variables.values()) {
            size.add(value)?;
        }
        let mut names = HashSet::new();
        if let Some(duplicate) = self.tools.iter().map(Tool::name).find(|&name| !names.insert(name)) {
            return Err(error!(InvalidInput, "two `tools` are named `{duplicate}`; rename one").about(Field::Tools));
        }
        if let ToolChoice::Named(name) = &self.tool_choice
            && !names.contains(&**name)
        {
            let error = error!(InvalidInput, "`tool_choice` names `{}`, which is not among the `tools`", quoted(name));
            return Err(error.about(Field::ToolChoice));
        }
        let is_forced = self.tool_choice.is_forced();
        if is_forced && names.is_empty() {
            let error = error!(InvalidInput, "`tool_choice` requires a call, but there are no `tools`");
            return Err(error.about(Field::ToolChoice));
        }
        if let Some(name) = RESERVED_VARIABLES.iter().find(|&&name| self.variables.contains_key(name)) {
            let error =
                error!(InvalidInput, "the template's variable `{name}` is made from the chat, and cannot be set");
            return Err(error.about(Field::TemplateVariables));
        }
        if self.continues {
            let last =
                self.messages.last().filter(|last| last.role() == "assistant" && last.0.get("tool_calls").is_none());
            ensure!(
                last.is_some() && self.messages.len() > 1,
                InvalidInput,
                "only an assistant's answer that ends the `messages` can be continued"
            );
            ensure!(
                !last.is_some_and(Message::has_images),
                InvalidInput,
                "an answer with an image cannot be continued"
            );
            if is_forced || answer != AnswerFormat::Text {
                let error = error!(
                    InvalidInput,
                    "an answer that is already begun cannot be held to a schema, a grammar or a `tool_choice`"
                );
                return Err(error.about(Field::ToolChoice));
            }
        }
        Ok(())
    }
}
