//! The interface through which the server logs. Its caller decides where the lines go, and in what format.

use serde_json::Value;

/// The severity of a log line.
#[derive(Clone, Copy)]
pub enum LogLevel {
    /// A fault in the server or a model.
    Error,
    /// A rejected request, or a warning from a model.
    Warn,
    /// A finished request, or a change in the server's state.
    Info,
    /// The arrival of a request.
    Debug,
}

/// Receives the server's log. It is called on the network thread, so it must not block.
pub trait Logger: Sync {
    /// Whether lines of this level are kept. The server does not format requests for a level that is off.
    fn is_enabled(&self, level: LogLevel) -> bool;

    /// Logs a sentence.
    fn message(&self, level: LogLevel, message: &str);

    /// Logs an event: `text` is the line for a plain log, and `message` and `fields` are for a structured one.
    fn event(&self, level: LogLevel, text: String, message: &str, fields: Vec<(&str, Value)>);
}
