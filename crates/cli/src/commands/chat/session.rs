//! The state of a conversation, and its turns.

use std::time::Duration;

use tokenmill::{Chat, Dropped, Error, ErrorKind, Image, Message, Model, Prompt, Settings};
use tokenmill_server::cutoff::RequiredOutput;
use tokenmill_text::shorten;

use super::{Switches, entry::Entry, slash};
use crate::{
    commands::{profile::show_profile, reply},
    failure::Outcome,
    output::{self, note},
};

/// The most characters that are shown of a turn that was dropped.
const MAX_QUOTED: usize = 60;

pub struct Session {
    pub model: Model,
    /// All that was said, including the turns that no longer fit in the context.
    pub chat: Chat,
    pub settings: Settings,
    pub switches: Switches,
    /// Whether timings are shown after each reply.
    pub is_verbose: bool,
    /// Whether typed lines are saved for later runs.
    pub keeps_history: bool,
    /// The images for the next message.
    pub images: Vec<Image>,
    /// What the user has been told is left out of the prompt.
    dropped: Dropped,
    load_time: Duration,
    computed_tokens: usize,
}

impl Session {
    pub fn new(model: Model, chat: Chat, settings: Settings, switches: Switches, load_time: Duration) -> Self {
        Self {
            model,
            chat,
            settings,
            switches,
            is_verbose: true,
            keeps_history: true,
            images: Vec::new(),
            dropped: Dropped::default(),
            load_time,
            computed_tokens: 0,
        }
    }

    /// Runs a command or answers a message, and returns whether the chat continues.
    pub fn take(&mut self, entry: &Entry) -> Outcome<bool> {
        match entry {
            Entry::Command(name, rest) => slash::run(self, name, rest),
            Entry::Message(text) => self.answer(text).map(|()| true),
        }
    }

    /// Whether `entry` failed by overflowing the context, and would fit without the oldest turns.
    pub fn could_truncate(&self, entry: &Entry, error: &Error) -> bool {
        let Entry::Message(text) = entry else { return false };
        error.kind() == ErrorKind::ContextOverflow
            && !self.switches.truncate
            && self.truncate(&mut self.prompt(text)).is_ok_and(|dropped| dropped.is_some())
    }

    fn truncate(&self, prompt: &mut Prompt) -> tokenmill::Result<Option<Dropped>> {
        self.model.truncate(prompt, self.model.info().context, &self.settings)
    }

    fn message(&self, text: &str) -> Message {
        self.images.iter().cloned().fold(Message::user(text), Message::with_image)
    }

    fn prompt(&self, text: &str) -> Prompt {
        let mut chat = self.chat.clone();
        chat.messages.push(self.message(text));
        if self.switches.raw { Prompt::Raw(chat.messages.iter().map(Message::content).collect()) } else { chat.into() }
    }

    /// A turn that fails leaves the conversation as it was.
    fn answer(&mut self, text: &str) -> Outcome {
        let mut prompt = self.prompt(text);
        if self.switches.truncate {
            let dropped = self.truncate(&mut prompt)?;
            self.report(dropped.unwrap_or_default());
        }
        let Switches { json, show_tokens, profile, .. } = self.switches;
        let mut tokens = self.model.generate(prompt, &self.settings)?;
        if show_tokens {
            reply::show_tokens("prompt", &tokens.so_far().prompt_ids, self.model.tokenizer());
        }
        let arrivals = reply::stream(&mut tokens, json)?.arrivals;
        let reply = tokens.finish()?;
        self.chat.messages.extend([self.message(text), Message::from(&reply)]);
        self.images.clear();

        if self.is_verbose || json {
            reply::print_summary(&reply, self.model.info(), self.load_time, json)?;
        } else {
            output::warn(&reply.warnings);
        }
        if show_tokens {
            reply::show_tokens("reply", &reply.output_ids, self.model.tokenizer());
        }
        self.computed_tokens += reply.timings.prefill_tokens + reply.timings.decode_tokens;
        if profile {
            show_profile(&self.model, Some(self.computed_tokens), &arrivals);
        }
        reply::check_ending(&reply, RequiredOutput::by_settings(&self.settings), self.model.info(), json)
    }

    /// Says which turns have left the prompt since the last one.
    fn report(&mut self, dropped: Dropped) {
        let newly_dropped = dropped.messages.get(self.dropped.messages.len()..).unwrap_or_default();
        if !newly_dropped.is_empty() {
            note!("The context is full, so these oldest turns were dropped:");
            for message in newly_dropped.iter().filter(|message| message.role() == "user") {
                note!("  {:?}", shorten(message.content(), MAX_QUOTED));
            }
        } else if dropped.tokens > self.dropped.tokens {
            note!("The context is full, so the first {} tokens were dropped.", dropped.tokens);
        }
        self.dropped = dropped;
    }
}
