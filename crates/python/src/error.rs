//! Turns the library's errors into the exceptions of `tokenmill.errors`.

use pyo3::{PyErr, import_exception};
use tokenmill::{Error, ErrorKind};

import_exception!(tokenmill.errors, ContextOverflowError);
import_exception!(tokenmill.errors, DownloadError);
import_exception!(tokenmill.errors, EngineError);
import_exception!(tokenmill.errors, FileError);
import_exception!(tokenmill.errors, ForkError);
import_exception!(tokenmill.errors, InvalidInputError);
import_exception!(tokenmill.errors, ModelError);

/// An exception. It is a type of this crate, so that `?` can make one from the library's errors.
pub struct Exception(PyErr);

pub type Result<T> = std::result::Result<T, Exception>;

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        Self(match error.kind() {
            ErrorKind::InvalidInput => InvalidInputError::new_err(message),
            ErrorKind::ContextOverflow => ContextOverflowError::new_err(message),
            ErrorKind::Model => ModelError::new_err(message),
            ErrorKind::Io => FileError::new_err(message),
            ErrorKind::Download => DownloadError::new_err(message),
            _ => EngineError::new_err(message),
        })
    }
}

impl From<PyErr> for Exception {
    fn from(exception: PyErr) -> Self {
        Self(exception)
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
