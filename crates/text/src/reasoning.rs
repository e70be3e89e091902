//! How each family marks a thought.

/// What kind of text the first token continues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyStart {
    /// Any text. Nothing is taken out of it.
    Plain,
    /// The assistant's turn, which may begin with a thought.
    AssistantTurn,
    /// A thought that the prompt began.
    Reasoning,
}

/// The texts around a thought.
#[derive(Debug)]
pub struct ReasoningTags {
    pub(crate) start: &'static str,
    /// A word after the start that is no part of the thought.
    pub(crate) label: &'static str,
    pub(crate) end: &'static str,
    /// The white space that a template writes after the start, before the end, and after the end.
    gaps: [&'static str; 3],
    /// Whether a model that has these tokens can think. Mistral's all have them, and only some of them can.
    is_known_by_token: bool,
}

/// The last is the usual one.
pub(crate) const REASONING_TAGS: [ReasoningTags; 4] = [
    ReasoningTags {
        start: "<|channel>",
        label: "thought",
        end: "<channel|>",
        gaps: ["\n", "", ""],
        is_known_by_token: true,
    },
    ReasoningTags { start: "[THINK]", label: "", end: "[/THINK]", gaps: ["", "", ""], is_known_by_token: false },
    ReasoningTags {
        start: "<seed:think>",
        label: "",
        end: "</seed:think>",
        gaps: ["", "", ""],
        is_known_by_token: true,
    },
    ReasoningTags { start: "<think>", label: "", end: "</think>", gaps: ["\n", "\n", "\n\n"], is_known_by_token: true },
];

impl ReasoningTags {
    pub(crate) const DEFAULT: &Self = &REASONING_TAGS[3];

    /// Those that a model's template writes, or else those that its vocabulary has.
    pub(crate) fn choose(is_written: impl Fn(&str) -> bool, is_token: impl Fn(&str) -> bool) -> &'static Self {
        let written = REASONING_TAGS.iter().find(|tags| is_written(tags.end));
        written
            .or_else(|| REASONING_TAGS.iter().rfind(|tags| tags.is_known_by_token && is_token(tags.start)))
            .unwrap_or(Self::DEFAULT)
    }

    /// Whether a prompt ends inside a thought that it has just opened.
    pub(crate) fn is_open(&self, prompt: &str) -> bool {
        let prompt = prompt.trim_end();
        prompt.strip_suffix(self.label).unwrap_or(prompt).ends_with(self.start)
    }

    pub(crate) fn is_closed(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.end)
    }

    pub(crate) fn open(&self, prompt: &mut String) {
        prompt.extend([self.start, self.label, self.gaps[0]]);
    }

    pub(crate) fn close(&self, prompt: &mut String) {
        prompt.extend([self.gaps[1], self.end, self.gaps[2]]);
    }
}
