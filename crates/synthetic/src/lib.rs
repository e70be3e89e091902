//! Synthetic workloads, which need no file: random weights of every type, and small plans with every op. The devices'
//! tests and `tokenmill doctor` compare them with the reference device.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.
#![allow(missing_docs)]

mod bandwidth;
mod plans;
mod weights;

pub use bandwidth::read_rate;
pub use plans::{LIMITS, TestPlan, VOCABULARY, WINDOW, hybrid_model, linear_weights, model, rope_config, tokens};
pub use weights::{dtypes, f32_weight, floats, gptq_weight, scale_fields, weight};
