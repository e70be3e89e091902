//! The Core ML back end: the bundles of ANEMLL and Qwen3-ASR, the runners that drive them, and two executors of their
//! ML Programs (Core ML itself on macOS, and a portable interpreter).
//!
//! A bundle is a folder of Core ML models, called its parts. Each part has functions with fixed shapes, and keeps its
//! KV cache in Core ML states.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod bundle;
#[cfg(fuzzing)]
pub mod fuzzing;
#[cfg(target_os = "macos")]
mod native;
mod portable;
mod program;
#[cfg(any(target_os = "macos", all(test, unix)))]
mod real_files;
mod runner;
mod speech;
mod strided;
mod tensor;
mod view;

use tokenmill_core::Result;
use tokenmill_cpu::CpuDevice;

pub use bundle::{Bundle, Folder, META, Meta, Summary};
use program::{Function, Part};
pub use speech::SpeechBundle;
use tensor::Tensor;

/// Whether this system has Core ML itself.
pub const HAS_NATIVE: bool = cfg!(target_os = "macos");

/// The hardware that Core ML may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CoreMlUnits {
    /// The Neural Engine, and the CPU for what that cannot do.
    #[default]
    NeuralEngine,
    /// Whatever Core ML chooses.
    All,
    /// The GPU and the CPU.
    Gpu,
    /// The CPU alone.
    Cpu,
}

/// The name of the units on the command line.
pub fn units_name(units: CoreMlUnits) -> &'static str {
    match units {
        CoreMlUnits::NeuralEngine => "ane",
        CoreMlUnits::All => "all",
        CoreMlUnits::Gpu => "gpu",
        CoreMlUnits::Cpu => "cpu",
    }
}

/// How a Core ML bundle reads a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CoreMlPrefill {
    /// The fastest way that the bundle declares safe.
    #[default]
    Auto,
    /// In whole batches, and the rest token by token.
    Batch,
    /// In batches, of which the last is padded. Where the bundle forbids padding, this is `Batch`.
    Pad,
    /// Token by token.
    Single,
}

/// What runs the programs.
#[derive(Clone)]
pub enum Target {
    /// Our own executor.
    Portable(CpuDevice),
    /// Core ML, where there [is one](HAS_NATIVE).
    Native(CoreMlUnits),
}

impl Target {
    fn executor(&self) -> Result<Box<dyn Executor>> {
        match self {
            Self::Portable(device) => Ok(Box::new(portable::Portable::new(device)?)),
            #[cfg(target_os = "macos")]
            Self::Native(units) => Ok(Box::new(native::Native::new(*units))),
            #[cfg(not(target_os = "macos"))]
            Self::Native(_) => Err(tokenmill_core::error!(InvalidInput, "Core ML itself needs macOS")),
        }
    }
}

/// Runs the functions of ML Programs. Functions are indexed in the order in which they were loaded.
trait Executor: Send {
    fn load(&mut self, part: &Part, functions: &[&Function]) -> Result<()>;

    /// Has the parts that are loaded from now on run on these units, if the executor has any.
    fn set_units(&mut self, _units: CoreMlUnits) {}

    /// Resets the state set with index `states` to zeros. `function` must declare every state of the set.
    fn renew(&mut self, states: usize, function: usize);

    /// Whether the executor supports [`Self::narrow`].
    fn can_narrow(&self) -> bool {
        false
    }

    /// Sets whether the following calls are narrowed: they pass only the last few of the token slots that their
    /// functions declare, which skips the padding.
    fn narrow(&mut self, _is_narrowed: bool) {}

    /// Inputs and outputs are in the function's order. Inputs are converted to the types that it declares.
    fn predict(&mut self, function: usize, states: usize, inputs: Vec<Tensor>) -> Result<Vec<Tensor>>;
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    /// A fixture that is in the repository.
    pub fn fixture(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/coreml").join(name)
    }

    /// A fixture that is not in the repository.
    pub fn external_fixture(name: &str) -> PathBuf {
        Path::new(&std::env::var_os("TOKENMILL_FIXTURES").expect("TOKENMILL_FIXTURES is not set")).join(name)
    }
}
