//! The content of a message: texts and images, as each protocol writes them.
//!
//! An image must come with the request. The server never fetches an address or reads a path for a client.

use serde_json::{Value, json};
use tokenmill::Image;
use tokenmill_image::{data_url, image_from_base64, image_from_url};

use crate::{error::Result, json::JsonField};

pub enum ContentPart {
    Text(String),
    Image(Image),
}

impl ContentPart {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Text(text) if text.is_empty())
    }

    pub fn into_json(self) -> Value {
        match self {
            Self::Text(text) => json!({"type": "text", "text": text}),
            Self::Image(image) => json!({"type": "image_url", "image_url": {"url": data_url(&image)}}),
        }
    }
}

/// A message's content as templates take it: one text, or a list of parts.
pub fn content(parts: Vec<ContentPart>) -> Value {
    match &parts[..] {
        [] => "".into(),
        [ContentPart::Text(text)] => text.as_str().into(),
        _ => parts.into_iter().map(ContentPart::into_json).collect(),
    }
}

/// Reads a string, or a list of OpenAI's images and of text parts of these kinds.
pub fn openai_parts(field: &JsonField, text_kinds: &[&str]) -> Result<Vec<ContentPart>> {
    if !field.value.is_array() {
        return Ok(field.parts(text_kinds)?.into_iter().map(ContentPart::Text).collect());
    }
    let read = |part: &JsonField| match part.get("type").required_text()? {
        "image_url" | "input_image" => openai_image(part).map(ContentPart::Image),
        _ => part.part_text(text_kinds).map(ContentPart::Text),
    };
    field.objects()?.iter().map(read).collect()
}

/// Chat completions put the URL and its `detail` in an object, and responses beside the type.
fn openai_image(part: &JsonField) -> Result<Image> {
    part.unsupported(&["file_id"], "send the image itself, as a data: URL in `image_url`")?;
    let field = part.get("image_url");
    let (url, detail) =
        if field.value.is_object() { (field.get("url"), field.get("detail")) } else { (field, part.get("detail")) };
    // Every image gets all the detail that the model and the server's options allow.
    if detail.text()? == Some("low") {
        detail.ignore();
    }
    image_from_url(url.required_text()?).map_err(|error| part.wrap_error(error))
}

/// Reads one of Anthropic's `image` blocks.
pub fn anthropic_image(block: &JsonField) -> Result<ContentPart> {
    let source = block.object("source")?;
    let image = match source.get("type").required_word(&["base64", "url"])? {
        "base64" => image_from_base64(source.get("data").required_text()?),
        _ => image_from_url(source.get("url").required_text()?),
    };
    image.map(ContentPart::Image).map_err(|error| block.wrap_error(error))
}

/// Reads Ollama's `images`, which are in Base64. Some clients send `data:` URLs there.
pub fn ollama_images(list: &JsonField) -> Result<Vec<Image>> {
    let read = |item: JsonField| {
        let text = item.required_text()?;
        let image = if text.contains(':') { image_from_url(text) } else { image_from_base64(text) };
        image.map_err(|error| item.wrap_error(error))
    };
    list.items()?.map(read).collect()
}
