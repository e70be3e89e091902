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
    /// In the header of a Harmony message, after `<|start|>assistant`.
    HarmonyHeader,
    /// In the text of Harmony's final channel.
    HarmonyAnswer,
}

impl ReplyStart {
    pub(crate) fn is_harmony(self) -> bool {
        matches!(self, Self::HarmonyHeader | Self::HarmonyAnswer)
    }
}

/// The tags around a reasoning block.
#[derive(Debug)]
pub struct ReasoningTags {
    pub(crate) start: &'static str,
    /// A word that follows the start tag and is not part of the reasoning.
    pub(crate) label: &'static str,
    pub(crate) end: &'static str,
    /// The tags around the answer that follows reasoning, which are not part of it.
    pub(crate) answer: Option<[&'static str; 2]>,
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
        answer: None,
        spacing: Spacing { after_start: "\n", ..Spacing::NONE },
        is_known_by_token: true,
    },
    ReasoningTags {
        start: "[THINK]",
        label: "",
        end: "[/THINK]",
        answer: None,
        spacing: Spacing::NONE,
        is_known_by_token: false,
    },
    ReasoningTags {
        start: "<seed:think>",
        label: "",
        end: "</seed:think>",
        answer: None,
        spacing: Spacing::NONE,
        is_known_by_token: true,
    },
    ReasoningTags {
        start: "<think>",
        label: "",
        end: "</think>",
        answer: None,
        spacing: Spacing { after_start: "\n", before_end: "\n", after_end: "\n\n" },
        is_known_by_token: true,
    },
];

/// Granite 3's template asks for these in so many words.
const GRANITE_TAGS: ReasoningTags = ReasoningTags {
    start: "<think>",
    label: "",
    end: "</think>",
    answer: Some(["<response>", "</response>"]),
    spacing: Spacing::NONE,
    is_known_by_token: false,
};

impl ReasoningTags {
    pub(crate) const DEFAULT: &Self = &REASONING_TAGS[3];

    /// Picks the tags that the model's template writes, or else those that its vocabulary has.
    pub(crate) fn choose(is_written: impl Fn(&str) -> bool, is_token: impl Fn(&str) -> bool) -> &'static Self {
        if is_written("<response></response>") {
            return &GRANITE_TAGS;
        }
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

    /// Removes an empty block, or an end tag alone, from the end of a prompt.
    pub(crate) fn remove_empty(&self, prompt: &mut String) {
        if let Some(rest) = prompt.trim_end().strip_suffix(self.end).map(str::trim_end) {
            let open = rest.strip_suffix(self.label).and_then(|rest| rest.strip_suffix(self.start));
            prompt.truncate(open.map_or(prompt.trim_end().len() - self.end.len(), str::len));
        }
    }

    pub(crate) fn open(&self, prompt: &mut String) {
        prompt.extend([self.start, self.label, self.spacing.after_start]);
    }

    pub(crate) fn close(&self, prompt: &mut String) {
        prompt.extend([self.spacing.before_end, self.end, self.spacing.after_end]);
    }
}
