//! Parsers for the parts of a request that several APIs write alike.

mod inputs;
mod messages;
mod sampling;

pub use inputs::{embedding_inputs, texts, token_ids};
pub use messages::{chat, check_chat_size, content, history_tool_call, history_tool_calls, set_thinking, tools};
pub use sampling::{read_extensions, sampling, top_logprobs_wanted};
