//! The native part of the Python module, over the public API of `tokenmill`. `python/tokenmill` has what users call.
//!
//! Settings come in as JSON, results go out as JSON, and arrays as their bytes. No call holds the GIL while it works.

mod error;
mod fork;
mod model;
mod options;
mod prompt;
mod results;
mod session;
mod stream;
mod tokenizer;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `tokenmill` program, and returns its exit code.
#[pyfunction]
fn run_program(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| tokenmill_cli::run(words.into_iter()))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("DEFAULT_MODEL", tokenmill::DEFAULT_MODEL)?;
    module.add_class::<model::Model>()?;
    module.add_class::<session::Session>()?;
    module.add_class::<stream::Batch>()?;
    module.add_class::<stream::Stream>()?;
    module.add_class::<tokenizer::Tokenizer>()?;
    module.add_function(wrap_pyfunction!(run_program, module)?)
}
