//! One module for each command, with its arguments.

pub mod batch;
pub mod bench;
pub mod chat;
pub mod completions;
pub mod hub;
pub mod inspect;
pub mod models;
pub mod perplexity;
pub mod reply;
pub mod run;
pub mod serve;
pub mod tokenize;
pub mod transcribe;
