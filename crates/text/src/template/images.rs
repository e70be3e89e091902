//! Carries a chat's images through its template.
//!
//! Each image becomes a random mark in the text of its message, so it stays in place however the messages are adapted,
//! and no message can forge it. The rendered prompt has the marks too.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};
use tokenmill_image::Image;
use tokenmill_models::ImageMarkup;

use crate::chat::{Message, PARTS, Part, join_parts};

/// How a template is told of an image.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ImageForm {
    /// As a part of type `image`, as in Transformers. The template writes the model's image token for it.
    Parts,
    /// As text. That is for a template, or a role, that takes no such parts.
    Inline,
}

/// A piece of a text with marks.
pub(crate) enum Piece<'a> {
    Text(&'a str),
    Image(&'a Image),
}

/// The images of one chat.
#[derive(Clone)]
pub(crate) struct ImageMarks {
    /// A mark is an image's index between two of these.
    delimiter: String,
    images: Vec<Image>,
}

impl ImageMarks {
    pub fn new() -> Self {
        Self { delimiter: format!("{:020}", RandomState::new().hash_one(())), images: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.images.is_empty()
    }

    fn mark(&self, index: usize) -> String {
        format!("{0}i{index}i{0}", self.delimiter)
    }

    /// A message's JSON, in which each image is a text part with its mark.
    pub(super) fn with_marks(&mut self, message: &Message) -> Value {
        let mut json = message.0.clone();
        if message.has_images() {
            let mut as_text = |part| match part {
                Part::Text(text) => text.to_owned(),
                Part::Image(image) => {
                    self.images.push(image.clone());
                    self.mark(self.images.len() - 1)
                }
            };
            let parts = Vec::from_iter(message.parts().into_iter().map(&mut as_text));
            json["content"] = join_parts(&parts).into();
            json[PARTS] = parts.into();
        }
        json
    }

    /// Splits a text into the indices of its marks, each with the text before it, and the text after the last.
    fn split<'a>(&self, text: &'a str) -> (Vec<(&'a str, usize)>, &'a str) {
        let [opening, closing] = [format!("{}i", self.delimiter), format!("i{}", self.delimiter)];
        let mut marks = Vec::new();
        let mut rest = text;
        while let Some((before, inside)) = rest.split_once(&opening)
            && let Some((index, after)) = inside.split_once(&closing)
            && let Some(index) = index.parse().ok().filter(|&index| index < self.images.len())
        {
            marks.push((before, index));
            rest = after;
        }
        (marks, rest)
    }

    /// The texts and images of a rendered prompt.
    pub fn pieces<'a>(&'a self, text: &'a str) -> Vec<Piece<'a>> {
        let (marks, rest) = if self.is_empty() { (Vec::new(), text) } else { self.split(text) };
        let pieces = marks.into_iter().flat_map(|(text, index)| [Piece::Text(text), Piece::Image(&self.images[index])]);
        pieces.chain([Piece::Text(rest)]).collect()
    }

    /// Gives the messages' images their final form. Returns the indices of the images, in the order of the messages.
    pub(super) fn adapt(&self, messages: &mut [Value], form: ImageForm) -> Vec<usize> {
        let mut order = Vec::new();
        for message in messages.iter_mut().filter(|_| !self.is_empty()) {
            let images_before = order.len();
            let mut parts = Vec::new();
            match &message["content"] {
                Value::String(text) => self.add_parts(text, form, &mut parts, &mut order),
                content => {
                    for part in content.as_array().into_iter().flatten() {
                        match part["text"].as_str() {
                            Some(text) => self.add_parts(text, form, &mut parts, &mut order),
                            None => parts.push(part.clone()),
                        }
                    }
                }
            }
            if order.len() > images_before {
                let stays_text = form == ImageForm::Inline && message["content"].is_string();
                let texts = parts.iter().filter_map(|part| part["text"].as_str());
                message["content"] = if stays_text { String::from_iter(texts).into() } else { parts.into() };
            }
        }
        order
    }

    /// Splits one text into parts. The line feeds that joined a mark to its neighbours are taken out again.
    fn add_parts(&self, text: &str, form: ImageForm, parts: &mut Vec<Value>, order: &mut Vec<usize>) {
        let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        let (marks, rest) = self.split(text);
        let mut follows_mark = false;
        let after_mark = |text, follows_mark: bool| match follows_mark {
            true => str::strip_prefix(text, '\n').unwrap_or(text),
            false => text,
        };
        for (before, index) in marks {
            let before = after_mark(before, follows_mark);
            parts.extend(text_part(before.strip_suffix('\n').unwrap_or(before)));
            parts.extend(match form {
                ImageForm::Parts => Some(json!({"type": "image"})),
                ImageForm::Inline => text_part(&self.mark(index)),
            });
            order.push(index);
            follows_mark = true;
        }
        parts.extend(text_part(after_mark(rest, follows_mark)));
    }

    /// Makes a rendered prompt have a mark in place of each image token. It is `None` unless the template has written
    /// each image once.
    pub(super) fn restore(&self, text: &str, form: ImageForm, order: &[usize], markup: &ImageMarkup) -> Option<String> {
        let [opening, closing] = markup.template_affixes;
        let mut restored = String::new();
        match form {
            ImageForm::Parts => {
                let mut texts = text.split(markup.template_token);
                for &index in order {
                    restored.extend([texts.next()?, &self.mark(index)]);
                }
                restored += texts.next().filter(|_| texts.next().is_none())?;
            }
            ImageForm::Inline => {
                let (marks, rest) = self.split(text);
                for (before, index) in marks {
                    restored.extend([before, opening, &self.mark(index), closing]);
                }
                restored += rest;
            }
        }
        let mut shown = Vec::from_iter(self.split(&restored).0.into_iter().map(|(_, index)| index));
        shown.sort_unstable();
        shown.into_iter().eq(0..self.images.len()).then_some(restored)
    }
}
