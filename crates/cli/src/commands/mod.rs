//! One module for each command, with its arguments. `models`, `profile`, `reply` and `texts` hold what several commands share.

pub mod batch;
pub mod bench;
pub mod chat;
pub mod completions;
pub mod doctor;
pub mod embed;
pub mod hub;
pub mod inspect;
pub mod launch;
mod models;
pub mod perplexity;
mod profile;
pub mod quantize;
mod reply;
pub mod rerank;
pub mod run;
pub mod running;
pub mod serve;
mod serve_config;
mod texts;
pub mod tokenize;
pub mod transcribe;
