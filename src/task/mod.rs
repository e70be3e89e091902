//! What a text model can be asked to do. Each module checks a request, and implements the engine's `Task` for it.

mod choices;
mod dry;
mod embed;
mod encode;
mod generate;
mod logits_hook;
mod pooling;
mod rerank;
mod score;
mod token_rules;

pub use choices::PreparedRequest;
pub use embed::{EmbedSettings, Embedding};
pub use encode::PreparedInput;
pub(crate) use logits_hook::LogitsHook;
pub use rerank::{RankedDocument, RerankSettings};
