//! The inference engine: continuous batching, chunked prefill, a paged KV cache with prefix caching, sampling and
//! speculative decoding.
//!
//! A caller submits a [`Request`] and a [`Task`] to an [`Engine`], and reads the task's events from a [`Handle`]. The
//! engine sees only token ids and rows of logits. What they mean (text, a score, an embedding, a transcript) is the
//! task's business.
//!
//! Start with `engine_loop`, which runs each step, and `scheduler`, which decides what goes into it.

mod engine;
mod engine_loop;
mod handle;
mod job;
mod kv;
mod media;
mod outbox;
mod prefill_budget;
mod report;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod speculative;
mod step;
mod task;
mod watched;

pub use engine::{Engine, EngineConfig};
pub use engine_loop::Recovery;
pub use handle::{Canceller, Handle};
#[cfg(fuzzing)]
pub use kv::fuzzing;
pub use kv::{CacheScope, DiskCache, DiskCacheConfig, IdleCacheBudget, seq_states_for};
pub use media::{Encoding, MediaHash, MediaItem, MediaRole, MediaSource};
pub use outbox::Outbox;
pub use prefill_budget::PrefillBudget;
pub use report::{Activity, StopReason, Timings};
pub use request::Request;
pub use sampler::{LogitMask, LogitsProcessor, Sampler, SamplerStage, SamplingParams};
pub use speculative::{DraftHead, DraftModel, DraftNetwork, MAX_DRAFT, Retrieval, Speculator};
pub use task::{LogitsRow, Task, TaskUpdate};
pub use watched::WatchedRunner;

#[cfg(test)]
mod tests;
