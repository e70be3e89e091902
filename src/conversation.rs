//! A chat that remembers its turns.

use tokenmill_core::Result;
use tokenmill_text::reply_message;

use crate::{Canceller, Chat, Message, Model, Reply, Settings, Stream, Token};

/// A chat with a model. Earlier turns stay in the prefix cache, so each turn pays only for its new tokens.
#[derive(Clone, Debug)]
pub struct Conversation {
    model: Model,
    chat: Chat,
    /// The number of messages that it opened with.
    opening: usize,
}

impl Model {
    /// Starts a conversation that opens with these messages, such as a system prompt, or with none.
    pub fn conversation(&self, opening: Chat) -> Conversation {
        Conversation { model: self.clone(), opening: opening.messages.len(), chat: opening }
    }
}

impl Conversation {
    /// Adds a message from the user, and starts the answer. A turn that fails leaves the conversation as it was.
    pub fn send(&mut self, text: impl Into<String>, settings: &Settings) -> Result<Turn<'_>> {
        self.send_message(Message::user(text), settings)
    }

    /// As [`Conversation::send`], for a message that may have images.
    pub fn send_message(&mut self, question: Message, settings: &Settings) -> Result<Turn<'_>> {
        let mut chat = self.chat.clone();
        chat.messages.push(question.clone());
        Ok(Turn { stream: self.model.generate(chat, settings)?, question, messages: &mut self.chat.messages })
    }

    /// The messages so far.
    pub fn messages(&self) -> &[Message] {
        &self.chat.messages
    }

    /// Forgets every turn, and keeps the messages that the conversation opened with.
    pub fn reset(&mut self) {
        self.chat.messages.truncate(self.opening);
    }
}

/// The tokens of an answer in a [`Conversation`]. Dropping it ends the answer, and what was read becomes history.
#[derive(Debug)]
pub struct Turn<'a> {
    stream: Stream,
    question: Message,
    messages: &'a mut Vec<Message>,
}

impl Turn<'_> {
    /// Something that cancels this answer from any thread.
    pub fn canceller(&self) -> Canceller {
        self.stream.canceller()
    }

    /// Waits for the rest, and returns the whole reply.
    pub fn finish(mut self) -> Result<Reply> {
        self.stream.drain()?;
        Ok(self.stream.so_far().clone())
    }
}

impl Iterator for Turn<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        self.stream.next()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.stream.failure().is_none() {
            self.messages.extend([self.question.clone(), self.stream.so_far().into()]);
        }
    }
}

/// The assistant's message for a reply. Its reasoning is kept only if it has tool calls, since a model resumes its
/// reasoning after their results.
impl From<&Reply> for Message {
    fn from(reply: &Reply) -> Self {
        reply_message(&reply.text, reply.reasoning.as_deref(), &reply.tool_calls)
    }
}
