//! Parsers for the parts of a request that several APIs write alike.

mod content;
mod inputs;
mod messages;
mod sampling;
mod structure;
mod tools;
mod truncation;
mod unread;

pub use content::{ContentPart, anthropic_image, content, ollama_images, openai_parts};
pub use inputs::{MAX_INPUTS, check_can_infill, embedding_inputs, texts, token_id, token_ids};
pub use messages::{
    chat, check_chat_size, history_tool_call, history_tool_calls, read_template_variables, role, set_thinking,
};
pub use sampling::{SamplingFields, max_tokens, read_extensions, sampling, top_logprobs_wanted};
pub use structure::{AnswerSchema, read_structure};
pub use tools::{OfferedTools, custom_arguments, custom_input, ignore_hosted};
pub use truncation::{is_wanted as wants_truncation, mark_truncated, truncate_prompts, truncate_to};
pub use unread::check_unread_fields;
