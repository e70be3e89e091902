//! Everything between text and token ids: tokenizers, chat templates, tool calls, grammars and the detokenizer.
//!
//! A request passes through three types:
//!
//! 1. [`TextProcessor::prepare`] applies the chat template to a [`Prompt`] and tokenizes it.
//! 2. If there is a JSON Schema, a grammar or a tool, a [`GrammarMatcher`] masks the logits of each step (constrained decoding).
//! 3. A [`Detokenizer`] turns the sampled ids into streamed answer text, reasoning and tool calls.
//!
//! Each folder imports only from those listed above it:
//!
//! | Folder | Holds |
//! | --- | --- |
//! | `schema` | JSON Schema: its keywords, traversal and normalization |
//! | `bnf` | Grammars as users write them: GBNF, Lark and regular expressions |
//! | `tokenizer` | Text to ids and ids to bytes, from `tokenizer.json` or GGUF |
//! | `tools` | Tool definitions, and each model's syntax for calls |
//! | `chat` | Prompts, chats and messages |
//! | `template` | Jinja and Go chat templates, and their sandbox |
//! | `reply` | The detokenizer, and the parsers of reasoning and tool calls |
//! | `grammar` | Constrained decoding with llguidance |

mod bnf;
mod cancellation;
mod chat;
#[cfg(fuzzing)]
pub mod fuzzing;
mod grammar;
mod harmony;
mod images;
mod infill;
mod processor;
mod quoting;
mod reasoning;
mod reply;
mod schema;
mod template;
mod tokenizer;
mod tools;

pub use bnf::Grammar;
pub use cancellation::{cancellable, check_cancelled};
pub use chat::{
    AnswerFormat, Chat, ChatSize, Message, Prompt, earlier_tokens, follow_tokens, message_json, reply_message,
};
pub use grammar::{GrammarCompiler, GrammarMatcher, ReplyConstraints};
pub use images::{ImageSupport, PromptImage, cannot_see};
pub use infill::Infill;
pub use processor::{PreparedPrompt, TextProcessor};
pub use quoting::shorten;
pub use reasoning::{ReasoningTags, ReplyStart};
pub use reply::{Detokenizer, Logprobs, StopRules, Token, TokenLogprob, ends_inside_call, is_unknown};
pub use tokenizer::{PairTemplate, check_gguf_tokenizer, is_reading_tokenizer};
pub use tools::{Tool, ToolCall, ToolCallFormat, ToolChoice, tool_json};
