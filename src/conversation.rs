//! A chat that remembers its turns.

use tokenmill_core::{Result, ensure};
use tokenmill_text::reply_message;

use crate::{Canceller, Chat, Message, Model, Reply, Settings, Stream, Token, ToolCall};

/// A chat with a model. Earlier turns stay in the prefix cache, so each turn pays only for its new tokens.
#[derive(Clone, Debug)]
pub struct Conversation {
    model: Model,
    chat: Chat,
    /// The number of messages that it opened with.
    opening: usize,
    pending_calls: Vec<ToolCall>,
}

impl Model {
    /// Starts a conversation that opens with these messages, such as a system prompt, or with none. The chat's tools and
    /// options hold for every turn.
    pub fn conversation(&self, opening: Chat) -> Conversation {
        Conversation { model: self.clone(), opening: opening.messages.len(), chat: opening, pending_calls: Vec::new() }
    }
}

impl Conversation {
    /// Adds a message from the user, and starts the answer. A turn that fails leaves the conversation as it was.
    pub fn send(&mut self, text: impl Into<String>, settings: &Settings) -> Result<Turn<'_>> {
        self.send_message(Message::user(text), settings)
    }

    /// As [`Conversation::send`], for a message that may have images.
    pub fn send_message(&mut self, question: Message, settings: &Settings) -> Result<Turn<'_>> {
        self.start_turn(vec![question], settings)
    }

    /// The tool calls of the latest answer, until their results are sent.
    pub fn pending_calls(&self) -> &[ToolCall] {
        &self.pending_calls
    }

    /// Adds the result of each [pending call](Conversation::pending_calls), in their order, and starts the next answer.
    pub fn send_tool_results(&mut self, results: &[impl AsRef<str>], settings: &Settings) -> Result<Turn<'_>> {
        let calls = self.pending_calls.len();
        ensure!(calls > 0, InvalidInput, "the latest answer called no tool, so there is nothing to give a result for");
        ensure!(
            results.len() == calls,
            InvalidInput,
            "the latest answer made {calls} calls, and there are {} results; give one for each",
            results.len()
        );
        let results = self.pending_calls.iter().zip(results).map(|(call, result)| Message::tool(call, result.as_ref()));
        self.start_turn(results.collect(), settings)
    }

    fn start_turn(&mut self, added: Vec<Message>, settings: &Settings) -> Result<Turn<'_>> {
        let mut chat = self.chat.clone();
        chat.messages.extend_from_slice(&added);
        Ok(Turn { stream: self.model.generate(chat, settings)?, added, conversation: self })
    }

    /// The messages so far.
    pub fn messages(&self) -> &[Message] {
        &self.chat.messages
    }

    /// Forgets every turn, and keeps the messages that the conversation opened with.
    pub fn reset(&mut self) {
        self.chat.messages.truncate(self.opening);
        self.pending_calls.clear();
    }
}

/// The tokens of an answer in a [`Conversation`]. Dropping it ends the answer, and what was read becomes history.
#[derive(Debug)]
pub struct Turn<'a> {
    stream: Stream,
    /// The messages that it answers.
    added: Vec<Message>,
    conversation: &'a mut Conversation,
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
            let reply = self.stream.so_far();
            self.conversation.chat.messages.extend(self.added.drain(..).chain([reply.into()]));
            self.conversation.pending_calls.clone_from(&reply.tool_calls);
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
