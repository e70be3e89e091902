//! The control tokens of Harmony, the chat format of gpt-oss.
//!
//! A reply is a series of messages, each with a header that names its channel and perhaps a recipient:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>Reasoning<|end|>
//! <|start|>assistant<|channel|>commentary<|message|>A preamble for the user<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port": "Brest"}<|call|>
//! <|start|>assistant<|channel|>final<|message|>The answer<|return|>
//! ```

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
/// Ends a message, but not the reply.
pub(crate) const END: &str = "<|end|>";

/// The tokens that end a reply.
pub(crate) const STOP_TOKENS: [&str; 2] = ["<|return|>", "<|call|>"];

/// The tokens that give a reply its structure. Text that only spells one of them has no such effect.
pub(crate) const MARKERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];

/// What comes before a tool's name in a recipient.
pub(crate) const TOOL_NAMESPACE: &str = "functions.";

/// The values of `reasoning_effort` that the model was trained on.
pub(crate) const EFFORTS: [&str; 3] = ["low", "medium", "high"];

/// After a prompt, this starts the answer.
pub(crate) const FINAL_HEADER: &str = "<|channel|>final<|message|>";

/// After a prompt, this skips the reasoning and leaves the model free to answer or to call a tool.
pub(crate) const EMPTY_ANALYSIS: &str = "<|channel|>analysis<|message|><|end|><|start|>assistant";

/// What comes before the text that an earlier call came with.
pub(crate) const PREAMBLE_HEADER: &str = "<|start|>assistant<|channel|>commentary<|message|>";

/// Whether a model speaks Harmony. It must have the tokens, and a template that writes them if it has any.
pub(crate) fn is_used(is_control: impl Fn(&str) -> bool, template: Option<&str>) -> bool {
    MARKERS.into_iter().chain(STOP_TOKENS).all(is_control) && template.is_none_or(|source| source.contains(CHANNEL))
}
