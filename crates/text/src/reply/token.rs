//! What a caller receives for each generated token.

use crate::tools::ToolCall;

/// One generated token, and the text that it made final.
///
/// Text is held back while it may be part of a character, a stop string or a tag, so both strings can be
/// empty. Joined, they equal those of the `Reply`. What is being held back when a reply is cancelled is dropped.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The token's id.
    pub id: u32,
    /// More of the answer.
    pub text: String,
    /// More of the model's reasoning.
    pub reasoning: String,
    /// More of some calls, each with its index in the reply. Only the first part of a call has its id and name.
    pub tool_calls: Vec<(usize, ToolCall)>,
    /// How likely it was, if `Settings::log_probabilities` is set and it is part of
    /// the answer: not of reasoning, a call or a stop string, and not a stop token.
    pub logprobs: Option<Logprobs>,
    /// Whether the reply is now inside the name or the arguments of a call.
    pub(crate) ends_inside_call: bool,
    /// Whether the tokenizer lacks its id.
    pub(crate) is_unknown: bool,
}

// `Token` is public API, so what only the other crates need of it is in functions.

/// Whether the reply is inside the name or the arguments of a call after this token.
pub fn ends_inside_call(token: &Token) -> bool {
    token.ends_inside_call
}

/// Whether the tokenizer lacks the token's id.
pub fn is_unknown(token: &Token) -> bool {
    token.is_unknown
}

/// The model's own probabilities at one position, from before any bias, penalty, schema or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that was picked.
    pub chosen: TokenLogprob,
    /// The likeliest tokens, in order.
    pub top_logprobs: Vec<TokenLogprob>,
}

/// A token that could have come at some position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// Its id.
    pub id: u32,
    /// Its text, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub log_probability: f32,
}
