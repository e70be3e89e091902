//! How a command can fail, and the exit codes.

use std::io;

/// Why a command did not succeed.
pub enum Failure {
    Error(tokenmill::Error),
    /// Writing to stdout failed.
    Output(io::Error),
    Interrupted,
    /// A program that was launched has ended with this code.
    Exit(u8),
    /// The error has already been printed.
    Reported,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<tokenmill::Error> for Failure {
    fn from(error: tokenmill::Error) -> Self {
        Self::Error(error)
    }
}

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;

pub const USAGE_ERROR: u8 = 2;
pub const INTERRUPTED: u8 = 130;
