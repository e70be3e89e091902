//! Turns reasoning on or off: through a variable of the template, or else by prefilling the start of the reply.

use serde_json::{Map, Value};
use tokenmill_core::{Result, ensure};

use super::Template;
use crate::{
    harmony::{EMPTY_ANALYSIS, FINAL_HEADER},
    reasoning::{ReasoningTags, ReplyStart},
};

/// The variable that most templates read, and that clients set for any model.
pub(super) const ENABLE_THINKING: &str = "enable_thinking";

/// The variable of DeepSeek V3.1 and Granite 3.
const THINKING: &str = "thinking";

/// The variable that switches a template's reasoning. Mentioning one is not enough: Nemotron Nano v2's template sets
/// its own `enable_thinking`, and others read `thinking` from a message.
///
/// `variables` are those of a short chat.
pub(super) fn find_switch(template: &Template, variables: impl Fn() -> Map<String, Value>) -> Option<&'static str> {
    [ENABLE_THINKING, THINKING].into_iter().filter(|name| template.reads(name)).find(|&name| {
        let render = |is_on: bool| {
            let mut variables = variables();
            variables.insert(name.into(), is_on.into());
            template.render(&variables).ok()
        };
        render(true) != render(false)
    })
}

/// How a model's reasoning is delimited and switched.
pub(super) struct ThinkingMode<'a> {
    pub template: &'a Template,
    pub tags: &'a ReasoningTags,
    pub switch: Option<&'static str>,
    pub can_think: bool,
}

impl ThinkingMode<'_> {
    /// Opens or closes the reasoning block at the end of a prompt, unless the template's own switch has seen to that.
    pub fn force(&self, prompt: &mut String, think: bool) -> Result<()> {
        let tags = self.tags;
        if self.switch == Some(ENABLE_THINKING) {
            return Ok(());
        }
        if think {
            tags.remove_empty(prompt);
            if !tags.is_open(prompt) {
                ensure!(self.can_think, InvalidInput, "this model has no thinking mode; drop the request to think");
                tags.open(prompt);
            }
        } else if tags.is_open(prompt) {
            self.close(prompt);
        } else if self.can_think && self.switch.is_none() && !tags.is_closed(prompt) {
            tags.open(prompt);
            self.close(prompt);
        }
        Ok(())
    }

    /// Closes an empty block, without white space if the template writes it that way.
    fn close(&self, prompt: &mut String) {
        let ReasoningTags { start, end, .. } = self.tags;
        if self.template.contains(&format!("{start}{end}")) {
            prompt.truncate(prompt.trim_end().len());
            prompt.push_str(end);
        } else {
            self.tags.close(prompt);
        }
    }
}

/// Starts a Harmony reply after a prompt that ends with `<|start|>assistant`. The model reasons unless the prompt has
/// gone past that.
///
/// `only_answers` is whether the reply is to go straight to the final channel once there is no reasoning.
pub(super) fn start_harmony_reply(prompt: &mut String, think: bool, only_answers: bool) -> ReplyStart {
    if think {
        ReplyStart::HarmonyHeader
    } else if only_answers {
        prompt.push_str(FINAL_HEADER);
        ReplyStart::HarmonyAnswer
    } else {
        prompt.push_str(EMPTY_ANALYSIS);
        ReplyStart::HarmonyHeader
    }
}
