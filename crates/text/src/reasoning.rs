//! The tags with which each model family delimits its reasoning, such as `<think>` and `</think>`.

/// Where a prompt leaves its reply, and so how the reply is parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyStart {
    /// In plain text, which is not searched for reasoning.
    Plain,
    /// At the start of the assistant's turn, which may begin with reasoning.
    AssistantTurn,
    /// Inside a reasoning block that the prompt opened.
    Reasoning,
}

/// The tags around a reasoning block.
#[derive(Debug)]
pub struct ReasoningTags {
    pub(crate) start: &'static str,
    /// A word that follows the start tag and is not part of the reasoning.
    pub(crate) label: &'static str,
    pub(crate) end: &'static str,
    /// The white space that a template writes around the tags.
    spacing: Spacing,
    /// Whether having these tokens shows that a model can reason. All of Mistral's models have them, but only some
    /// reason.
    is_known_by_token: bool,
}

#[derive(Debug)]
struct Spacing {
    after_start: &'static str,
    before_end: &'static str,
    after_end: &'static str,
}

impl Spacing {
    const NONE: Self = Self { after_start: "", before_end: "", after_end: "" };
}

/// The last entry is the default.
pub(crate) const REASONING_TAGS: [ReasoningTags; 4] = [
    ReasoningTags {
        start: "<|channel>",
        label: "thought",
        end: "<channel|>",
        spacing: Spacing { after_start: "\n", ..Spacing::NONE },
        is_known_by_token: true,
    },
    ReasoningTags { start: "[THINK]", label: "", end: "[/THINK]", spacing: Spacing::NONE, is_known_by_token: false },
    ReasoningTags {
        start: "<seed:think>",
        label: "",
        end: "</seed:think>",
        spacing: Spacing::NONE,
        is_known_by_token: true,
    },
    ReasoningTags {
        start: "<think>",
        label: "",
        end: "</think>",
        spacing: Spacing { after_start: "\n", before_end: "\n", after_end: "\n\n" },
        is_known_by_token: true,
    },
];

impl ReasoningTags {
    pub(crate) const DEFAULT: &Self = &REASONING_TAGS[3];

    /// Picks the tags that the model's template writes, or else those that its vocabulary has.
    pub(crate) fn choose(is_written: impl Fn(&str) -> bool, is_token: impl Fn(&str) -> bool) -> &'static Self {
        let written = REASONING_TAGS.iter().find(|tags| is_written(tags.end));
        written
            .or_else(|| REASONING_TAGS.iter().rfind(|tags| tags.is_known_by_token && is_token(tags.start)))
            .unwrap_or(Self::DEFAULT)
    }

    /// Whether a prompt ends just after the start tag.
    pub(crate) fn is_open(&self, prompt: &str) -> bool {
        let prompt = prompt.trim_end();
        prompt.strip_suffix(self.label).unwrap_or(prompt).ends_with(self.start)
    }

    pub(crate) fn is_closed(&self, prompt: &str) -> bool {
        prompt.trim_end().ends_with(self.end)
    }

    pub(crate) fn open(&self, prompt: &mut String) {
        prompt.extend([self.start, self.label, self.spacing.after_start]);
    }

    pub(crate) fn close(&self, prompt: &mut String) {
        prompt.extend([self.spacing.before_end, self.end, self.spacing.after_end]);
    }
}
