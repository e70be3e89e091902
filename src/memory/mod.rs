//! Decides how much memory each part of a model gets.

mod budget;
mod layout;
mod system;

pub(crate) use budget::{Budget, Fit, beside_gpu};
pub(crate) use layout::{Layout, Part};
#[cfg(feature = "gpu")]
pub(crate) use {
    budget::{USUAL_CONTEXT, largest},
    system::available,
};
