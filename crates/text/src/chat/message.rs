//! One message of a chat, held as the JSON object that chat templates take.

use std::path::Path;

use serde_json::{Value, json};
use tokenmill_core::{Result, ensure, error};
use tokenmill_image::{Image, data_url, image_from_url};

use crate::tools::ToolCall;

/// The field that holds the text parts of a message until it goes to the template. `content` holds their joined text.
pub(crate) const PARTS: &str = "content_parts";

/// One text from several parts, with a line feed between them.
pub(crate) fn join_parts(parts: &[String]) -> String {
    parts.join("\n")
}

/// The assistant's message for a finished reply.
pub fn reply_message(text: &str, reasoning: Option<&str>, tool_calls: &[ToolCall]) -> Message {
    let mut message = Message::assistant(text);
    if !tool_calls.is_empty() {
        let calls = tool_calls.iter().map(|ToolCall { id, name, arguments }| {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            });
        message.0["tool_calls"] = calls.collect();
        if let Some(reasoning) = reasoning {
            message.0["reasoning_content"] = reasoning.into();
        }
    }
    message
}

/// A message as the JSON that [`Message::from_json`] reads. Its text parts are joined, unless it has images.
pub fn message_json(message: &Message) -> Value {
    let fields = message.0.as_object().into_iter().flatten();
    let mut json: Value =
        fields.filter(|(key, _)| *key != PARTS).map(|(key, value)| (key.clone(), value.clone())).collect();
    if message.has_images() {
        let part = |part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image(image) => json!({"type": "image_url", "image_url": {"url": data_url(image)}}),
        };
        json["content"] = message.parts().into_iter().map(part).collect();
    }
    json
}

/// One part of a message's content.
pub(crate) enum Part<'a> {
    Text(&'a str),
    Image(&'a Image),
}

/// An image, and the number of the message's text parts that come before it.
#[derive(Clone, Debug, PartialEq)]
struct PlacedImage {
    texts_before: usize,
    image: Image,
}

/// One message of a [`Chat`](super::Chat).
#[derive(Clone, Debug, PartialEq)]
pub struct Message(pub(crate) Value, Vec<PlacedImage>);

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

    /// The result of a call, which follows the message made from the `Reply` that had it.
    pub fn tool(call: &ToolCall, content: impl Into<String>) -> Self {
        Self::unchecked(json!({"role": "tool", "content": content.into(), "tool_call_id": call.id, "name": call.name}))
    }

    /// Reads an object with `role` and `content`, as chat templates take it. Its other fields go to the template too.
    ///
    /// `content` may be a list of parts. A template that does not take such a list gets a line feed between its texts.
    /// An image is a part of type `image_url` or `image` with a `data:` URL. No address is fetched, and no path is read.
    pub fn from_json(json: Value) -> Result<Self> {
        Self::read(json, "", None)
    }

    fn new(role: &str, content: String) -> Self {
        Self::unchecked(json!({"role": role, "content": content}))
    }

    /// A message whose `content` is known to be text.
    pub(crate) fn unchecked(json: Value) -> Self {
        Self(json, Vec::new())
    }

    /// Adds an image, after any that it has and before its text. The model must be one that
    /// can see.
    pub fn with_image(mut self, image: Image) -> Self {
        let texts_before = self.1.last().map_or(0, |last| last.texts_before);
        self.1.push(PlacedImage { texts_before, image });
        self
    }

    /// Its images, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.1.iter().map(|placed| &placed.image)
    }

    pub(crate) fn has_images(&self) -> bool {
        !self.1.is_empty()
    }

    /// Its texts and images, in order.
    pub(crate) fn parts(&self) -> Vec<Part<'_>> {
        let texts: Vec<&str> = match self.0[PARTS].as_array() {
            Some(texts) => texts.iter().filter_map(Value::as_str).collect(),
            None => Vec::from_iter(Some(self.content()).filter(|text| !text.is_empty())),
        };
        let mut images = self.1.iter().peekable();
        let mut parts = Vec::new();
        for (index, text) in texts.into_iter().enumerate() {
            while let Some(placed) = images.next_if(|placed| placed.texts_before <= index) {
                parts.push(Part::Image(&placed.image));
            }
            parts.push(Part::Text(text));
        }
        parts.extend(images.map(|placed| Part::Image(&placed.image)));
        parts
    }

    /// Who speaks, such as `user`.
    pub fn role(&self) -> &str {
        self.0["role"].as_str().unwrap_or_default()
    }

    /// What is said, without any images.
    pub fn content(&self) -> &str {
        self.0["content"].as_str().unwrap_or_default()
    }

    /// Validates and normalizes a message. Errors put the prefix `place` before the names of its fields.
    ///
    /// With a `folder`, an image may be given by its path, which is relative to that.
    pub(super) fn read(mut json: Value, place: &str, folder: Option<&Path>) -> Result<Self> {
        // Templates write the role between control tokens, so it must be a plain word.
        let is_word = |role: &str| !role.is_empty() && role.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        ensure!(
            json["role"].as_str().is_some_and(is_word),
            InvalidInput,
            "`{place}role` must be a word such as system, user, assistant or tool"
        );
        json["role"] = json["role"].as_str().map(str::to_ascii_lowercase).into();
        let wrong =
            || error!(InvalidInput, "`{place}content` must be text, or a list of parts of type text or image_url");
        ensure!(
            json["images"].is_null() || json["images"].as_array().is_some_and(Vec::is_empty),
            InvalidInput,
            "`{place}images` is not supported; put each image in `content`, as a part of type image_url"
        );
        let mut parts = Vec::new();
        let mut images = Vec::new();
        match &json["content"] {
            Value::String(text) => parts.push(text.clone()),
            Value::Null if json["tool_calls"].is_array() => {}
            Value::Array(listed) => {
                for (index, part) in listed.iter().enumerate() {
                    match (part["type"].as_str(), part["text"].as_str()) {
                        (Some("text"), _) if !part["image_url"].is_null() => return Err(wrong()),
                        (Some("text"), Some("")) => {}
                        (Some("text"), Some(text)) => parts.push(text.to_owned()),
                        (Some("image_url" | "image"), _) => {
                            let image = read_image(part, folder)
                                .map_err(|error| error.prepend(&format!("`{place}content[{index}]`: ")))?;
                            images.push(PlacedImage { texts_before: parts.len(), image });
                        }
                        _ => return Err(wrong()),
                    }
                }
            }
            _ => return Err(wrong()),
        }
        // This field is ours, and a value from outside would be taken for the message's parts.
        if let Some(fields) = json.as_object_mut() {
            fields.shift_remove(PARTS);
        }
        json["content"] = join_parts(&parts).into();
        if parts.len() > 1 {
            json[PARTS] = parts.into();
        }
        let is_call = |call: &Value| call["function"]["name"].is_string();
        let has_calls = match &json["tool_calls"] {
            Value::Null => false,
            Value::Array(calls) if calls.iter().all(is_call) => !calls.is_empty(),
            _ => {
                return Err(error!(InvalidInput, "`{place}tool_calls` must be a list of objects with `function.name`"));
            }
        };
        // Templates test whether the field is there, not whether it holds anything.
        if !has_calls && let Some(fields) = json.as_object_mut() {
            fields.shift_remove("tool_calls");
        }
        Ok(Self(json, images))
    }
}

/// Reads a part of type `image_url`, as OpenAI writes it, or of type `image`, as Transformers does.
fn read_image(part: &Value, folder: Option<&Path>) -> Result<Image> {
    let sources = [&part["image_url"]["url"], &part["image_url"], &part["url"], &part["image"], &part["path"]];
    let source = sources.into_iter().find_map(Value::as_str);
    let or_path = if folder.is_some() { ", or a file in `path`" } else { "" };
    let source =
        source.ok_or_else(|| error!(InvalidInput, "it has no image; give a data: URL in `image_url.url`{or_path}"))?;
    let is_url = source.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("data:")) || source.contains("://");
    match folder {
        Some(folder) if !is_url => Image::from_file(folder.join(source)),
        _ => image_from_url(source),
    }
}
