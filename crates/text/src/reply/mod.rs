//! Turns generated token ids into what a caller streams: answer text, reasoning and tool calls.

mod detokenizer;
mod filter;
mod gemma4_args;
mod harmony;
mod python_args;
mod stops;
mod token;
mod tool_parser;
mod utf8;

pub use detokenizer::Detokenizer;
pub use stops::StopRules;
pub use token::{Logprobs, Token, TokenLogprob, ends_inside_call, is_unknown};
pub(crate) use tool_parser::ToolCallParser;

/// The start of the longest suffix of `text` that is a prefix of `pattern`. It is `text.len()` if there is none.
fn start_of_partial(text: &str, pattern: &str) -> usize {
    let mut starts = text.len().saturating_sub(pattern.len())..text.len();
    starts.find(|&start| text.get(start..).is_some_and(|end| pattern.starts_with(end))).unwrap_or(text.len())
}
