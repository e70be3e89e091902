//! What a text model can be asked to do. Each module checks a request, and implements the engine's `Task` for it.

mod choices;
mod dry;
mod embed;
mod generate;
mod score;
mod token_rules;

pub use choices::PreparedRequest;
