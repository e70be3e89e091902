//! The served models, and the protocol-neutral requests that are submitted to their engines.

mod defaults;
mod models;
mod request;
mod request_budget;
mod reservation;
pub mod response_budget;
mod response_store;
pub mod submit;
mod writer;

pub use defaults::RequestDefaults;
pub use models::{
    ModelKind, ServedModel, aliases, choose_model, choose_model_by_name, model_not_found, name_matches, requested_name,
    wrong_kind,
};
pub use request::{Caller, EncodeRequest, GenerateRequest, InferenceRequest, JsonRoute};
pub use reservation::{MemoryPool, Reservation, try_reserve};
pub use response_budget::ResponseBudget;
pub use response_store::{OwnResponses, ResponseStore, StoredResponse};
pub use writer::{OutputPart, ProtocolWriter, arguments_object, ended_with_tool_calls, was_cut_short};
