//! Drops the oldest part of a prompt that the context cannot hold.
//!
//! Cuts fall only at fixed distances from the start of a text. As a chat grows, its cut therefore stays in one place for
//! many turns, and those turns find their prefix in the cache.

use tokenmill_core::{ErrorKind, Result};
use tokenmill_text::{Infill, check_cancelled, earlier_tokens, follow_tokens};

use crate::{Chat, Message, Model, Prompt, Settings};

/// What [`Model::truncate`] took out of a prompt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Dropped {
    /// The messages of a chat, oldest first.
    pub messages: Vec<Message>,
    /// The number of tokens that another kind of prompt has lost.
    pub tokens: usize,
}

impl Model {
    /// Shortens a prompt if it leaves too little of `context` tokens for a reply: less than a quarter, and less than
    /// `max_tokens`. Returns what was dropped, if anything was.
    ///
    /// A chat loses its oldest turns, but never its system messages or the user's last one. Raw text loses its start. An
    /// [`Infill`] loses its other files, and then what is furthest from the gap. A prompt that cannot be made to fit is
    /// left as it is.
    pub fn truncate(&self, prompt: &mut Prompt, context: usize, settings: &Settings) -> Result<Option<Dropped>> {
        let context = context.min(self.info().context);
        let room = settings.max_tokens.unwrap_or(usize::MAX).min(context.div_ceil(4));
        let truncation = Truncation { model: self, settings, context, target: context - room };
        if truncation.fits(prompt, truncation.target)? {
            return Ok(None);
        }
        let shortened = match &*prompt {
            Prompt::Chat(chat) if !earlier_tokens(chat).is_empty() => truncation.shorten_earlier_tokens(chat)?,
            Prompt::Chat(chat) => truncation.shorten_chat(chat)?,
            Prompt::Infill(infill) => truncation.shorten_infill(infill)?,
            raw => truncation.shorten_ids(self.tokenizer().encode_prompt(raw)?),
        };
        Ok(shortened.map(|(shorter, dropped)| {
            *prompt = shorter;
            dropped
        }))
    }
}

struct Truncation<'a> {
    model: &'a Model,
    settings: &'a Settings,
    context: usize,
    /// The most tokens that the prompt should have.
    target: usize,
}

type Shortened = Option<(Prompt, Dropped)>;

fn is_instruction(message: &Message) -> bool {
    matches!(message.role(), "system" | "developer")
}

impl Truncation<'_> {
    fn fits(&self, prompt: &Prompt, max_tokens: usize) -> Result<bool> {
        check_cancelled()?;
        match self.model.encode_prompt(prompt, self.settings) {
            Ok(ids) => Ok(ids.len() <= max_tokens),
            Err(error) if error.kind() == ErrorKind::ContextOverflow => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Bisects for the first of `count` ever shorter prompts that meets the target. If none does, the last is taken as long
    /// as it leaves room for a token.
    fn first_that_fits(&self, count: usize, shorten: impl Fn(usize) -> Prompt) -> Result<Option<usize>> {
        let mut range = 0..count;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            range = if self.fits(&shorten(middle), self.target)? { range.start..middle } else { middle + 1..range.end };
        }
        match count.checked_sub(1) {
            Some(last) if range.start == count => Ok(self.fits(&shorten(last), self.context - 1)?.then_some(last)),
            last => Ok(last.map(|_| range.start)),
        }
    }

    fn shorten_chat(&self, chat: &Chat) -> Result<Shortened> {
        let task = chat.messages.iter().rposition(|message| message.role() == "user").unwrap_or(0);
        let cuts = self.cuts(chat, task)?;
        let split = |cut: usize| -> (Vec<_>, Vec<_>) {
            let indexed = chat.messages.iter().enumerate();
            indexed.partition(|&(index, message)| index >= cut || index == task || is_instruction(message))
        };
        let copy =
            |messages: Vec<(usize, &Message)>| messages.into_iter().map(|(_, message)| message.clone()).collect();
        let shorten = |index: usize| {
            let mut shorter = chat.clone();
            shorter.messages = copy(split(cuts[index]).0);
            Prompt::Chat(shorter)
        };
        let found = self.first_that_fits(cuts.len(), shorten)?;
        Ok(found.map(|index| (shorten(index), Dropped { messages: copy(split(cuts[index]).1), tokens: 0 })))
    }

    /// The indices of the messages before which a chat may be cut. `task` is that of the user's last message.
    ///
    /// A cut comes before a message from the user. After the last of those, an agent's calls and results may go on for
    /// long, so there it comes before an answer. No result is ever parted from its call.
    fn cuts(&self, chat: &Chat, task: usize) -> Result<Vec<usize>> {
        let text = self.model.text();
        let size = |message: &Message| text.estimate_tokens(message, self.context);
        let opening: usize = chat.messages.iter().take_while(|message| is_instruction(message)).map(size).sum();
        let tool_size = |tool| text.count_tokens(&tokenmill_text::tool_json(tool).to_string(), self.context);
        let tools: usize = chat.tools().iter().map(tool_size).sum();
        let step = (self.target.saturating_sub(opening + tools) / 2).max(1);

        let mut cuts = Vec::new();
        let mut last_possible = None;
        let mut tokens_before = 0;
        let mut next_step = step;
        let mut previous_role = "";
        for (index, message) in chat.messages.iter().enumerate().filter(|(_, message)| !is_instruction(message)) {
            check_cancelled()?;
            let may_cut = match message.role() {
                "user" => tokens_before > 0,
                "assistant" => index > task && previous_role == "tool",
                _ => false,
            };
            if may_cut {
                last_possible = Some(index);
                if tokens_before >= next_step {
                    cuts.push(index);
                    next_step = (tokens_before / step + 1) * step;
                }
            }
            tokens_before += size(message);
            previous_role = message.role();
        }
        cuts.extend(last_possible.filter(|last| cuts.last() != Some(last)));
        Ok(cuts)
    }

    /// Shortens the tokens that a chat follows. Their first turn stays, since it has any system prompt. The others go in
    /// pairs, so that the roles still alternate.
    fn shorten_earlier_tokens(&self, chat: &Chat) -> Result<Shortened> {
        let earlier = earlier_tokens(chat);
        let is_stop = |id: u32| self.model.info().stop_tokens.iter().any(|&(stop, _)| stop == id);
        let turn_ends = Vec::from_iter((1..=earlier.len()).filter(|&end| is_stop(earlier[end - 1])));
        let head = turn_ends.first().copied().filter(|&end| end < self.target / 2).unwrap_or(0);
        let step = ((self.target - head) / 2).max(1);
        let mut cuts = Vec::from_iter(turn_ends.iter().copied().step_by(2));
        cuts.dedup_by_key(|cut| *cut / step);
        cuts.push(earlier.len());
        let shorten = |index: usize| {
            let mut shorter = chat.clone();
            follow_tokens(&mut shorter, [&earlier[..head], &earlier[cuts[index]..]].concat());
            Prompt::Chat(shorter)
        };
        let found = self.first_that_fits(cuts.len(), shorten)?.filter(|&index| cuts[index] > head);
        Ok(found.map(|index| (shorten(index), Dropped { messages: Vec::new(), tokens: cuts[index] - head })))
    }

    fn shorten_ids(&self, mut ids: Vec<u32>) -> Shortened {
        let bos = usize::from(ids.first().copied() == self.model.tokenizer().bos());
        let step = self.target.checked_sub(bos).filter(|&room| room > 0)?.div_ceil(4);
        let tokens = (ids.len() - self.target).next_multiple_of(step);
        ids.drain(bos..bos + tokens);
        Some((Prompt::Ids(ids), Dropped { messages: Vec::new(), tokens }))
    }

    /// Drops the other files one by one. Then each step keeps three quarters as much text on either side of the gap, so
    /// the shorter side stays whole for longest.
    fn shorten_infill(&self, infill: &Infill) -> Result<Shortened> {
        const MAX_QUARTERINGS: usize = 60;
        let Infill { prefix, suffix, files, .. } = infill;
        let shorten = |index: usize| {
            let dropped_files = files.len().min(index + 1);
            let reach = (dropped_files..=index).fold(prefix.len().max(suffix.len()), |len, _| len * 3 / 4);
            let kept = |text: &str| text.len().min(reach);
            let start = prefix.ceil_char_boundary(prefix.len() - kept(prefix));
            let mut shorter = Infill::new(&prefix[start..], &suffix[..suffix.floor_char_boundary(kept(suffix))]);
            shorter.files = files[dropped_files..].to_vec();
            Prompt::Infill(shorter)
        };
        let Some(index) = self.first_that_fits(files.len() + MAX_QUARTERINGS, shorten)? else { return Ok(None) };
        let shorter = shorten(index);
        let len = |prompt: &Prompt| self.model.tokenizer().encode_prompt(prompt).map(|ids| ids.len());
        let tokens = len(&Prompt::Infill(infill.clone()))?.saturating_sub(len(&shorter)?);
        Ok(Some((shorter, Dropped { messages: Vec::new(), tokens })))
    }
}
