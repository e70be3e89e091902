//! The HTTP side of the server. `routes` lists every route.
//!
//! A request passes `request_log` and `access`, is received by `body`, and is parsed on one of the `blocking_queues`.
//! `dispatch` submits it, `generation` or `embeddings` collects its output, and `streaming` frames its events.

mod access;
mod api_keys;
mod blocking_queues;
mod body;
mod describe;
mod dispatch;
mod embeddings;
mod generation;
mod listen;
mod manage;
mod metrics;
mod page;
mod request_log;
mod request_metrics;
mod routes;
mod state;
mod streaming;
mod transcription;

pub use access::AccessControl;
pub use api_keys::ApiKeys;
pub use listen::{Signal, listen};
pub use state::Server;
