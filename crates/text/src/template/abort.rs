//! Marks the minijinja errors that our own code returns to stop a template, so that they can be told from its faults.

use std::{error::Error as _, fmt};

use minijinja::{Error, ErrorKind};

/// Why rendering was stopped. It travels as the source of a minijinja error, whose detail is the text for the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Abort {
    /// The template called `raise_exception`.
    Raised,
    /// The template exceeded a limit of the sandbox.
    Exceeded,
}

impl Abort {
    pub fn into_error(self, detail: String) -> Error {
        Error::new(ErrorKind::InvalidOperation, detail).with_source(self)
    }

    pub fn of(error: &Error) -> Option<Self> {
        error.source()?.downcast_ref().copied()
    }
}

impl fmt::Display for Abort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Raised => "the template raised an exception",
            Self::Exceeded => "the template exceeded a limit",
        })
    }
}

impl std::error::Error for Abort {}
