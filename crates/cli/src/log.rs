//! Writes messages to stderr. For `serve` a background thread does the writing, so a slow reader blocks no request.

use std::{
    fs::File,
    io::Write,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Sender, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use jiff::Timestamp;
use serde_json::{Map, Value};
use tokenmill_server::{LogLevel, Logger};

use crate::stderr::{eprint, escape_controls};

/// Lines are dropped while this many wait to be written.
const BACKLOG: usize = 4096;

/// The longest wait for the lines to be written.
const FLUSH_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
}

impl From<LogLevel> for Level {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Error => Self::Error,
            LogLevel::Warn => Self::Warn,
            LogLevel::Info => Self::Info,
            LogLevel::Debug => Self::Debug,
        }
    }
}

impl Level {
    fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warn => "warn",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }

    /// What starts a message in the text format.
    fn prefix(self) -> &'static str {
        match self {
            Self::Error => "error: ",
            Self::Warn => "warning: ",
            Self::Info | Self::Debug => "",
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

enum Entry {
    Line(String),
    /// The writing thread drops the sender when it gets here, which tells the receiver that earlier lines are written.
    Flush(Sender<()>),
}

struct Log {
    format: Format,
    level: Level,
    entries: SyncSender<Entry>,
    /// The lines that were dropped and have not been reported.
    dropped: AtomicU64,
}

static LOG: OnceLock<Log> = OnceLock::new();

impl Log {
    /// `print` runs on a thread of its own, and may block.
    fn start(format: Format, level: Level, mut print: impl FnMut(String) + Send + 'static) -> Self {
        let (entries, backlog) = mpsc::sync_channel(BACKLOG);
        let write = move || {
            for entry in backlog {
                match entry {
                    Entry::Line(line) => print(line),
                    Entry::Flush(done) => drop(done),
                }
            }
        };
        let _ = thread::Builder::new().name("tokenmill-log".into()).spawn(write);
        Self { format, level, entries, dropped: AtomicU64::new(0) }
    }

    fn line(&self, level: Level, text: String, message: &str, fields: Vec<(&str, Value)>) -> Entry {
        let Format::Json = self.format else { return Entry::Line(text) };
        let time = format!("{:.3}", Timestamp::now());
        let head = [("time", time.into()), ("level", level.name().into()), ("message", message.into())];
        // JSON allows some control characters unescaped. Escaping them after serializing would make the JSON invalid.
        let safe = |value: Value| value.as_str().map(escape_controls).map_or(value, Value::from);
        let object = Map::from_iter(head.into_iter().chain(fields).map(|(name, value)| (name.into(), safe(value))));
        Entry::Line(Value::from(object).to_string())
    }

    fn write(&self, level: Level, text: String, message: &str, fields: Vec<(&str, Value)>) {
        if level > self.level {
            return;
        }
        let dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 {
            let notice = format!("{dropped} lines of this log were dropped, because it was read too slowly");
            let line = self.line(Level::Warn, format!("{}{notice}", Level::Warn.prefix()), &notice, Vec::new());
            if self.entries.try_send(line).is_err() {
                self.dropped.fetch_add(dropped, Ordering::Relaxed);
            }
        }
        if self.entries.try_send(self.line(level, text, message, fields)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIME;
        let (done, written) = mpsc::channel();
        while self.entries.try_send(Entry::Flush(done.clone())).is_err() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        drop(done);
        let _ = written.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

/// From now on, all that the program says on stderr goes through the log.
pub fn start(format: Format, level: Level) {
    LOG.get_or_init(|| Log::start(format, level, |line| eprint(&(line + "\n"))));
}

/// As [`start`], but the lines go to a file, since another program has the terminal.
pub fn start_in_file(mut file: File) {
    LOG.get_or_init(|| {
        Log::start(Format::Text, Level::Info, move |line| drop(writeln!(file, "{}", escape_controls(&line))))
    });
}

pub fn is_started() -> bool {
    LOG.get().is_some()
}

/// Writes a sentence. Without a log, it goes straight to stderr.
pub fn message(level: Level, message: &str) {
    let text = format!("{}{message}", level.prefix());
    match LOG.get() {
        Some(log) => log.write(level, text, message, Vec::new()),
        None => eprint(&(text + "\n")),
    }
}

/// The server's view of this log.
pub struct ServerLogger;

impl Logger for ServerLogger {
    fn is_enabled(&self, level: LogLevel) -> bool {
        LOG.get().is_some_and(|log| Level::from(level) <= log.level)
    }

    fn message(&self, level: LogLevel, text: &str) {
        message(level.into(), text);
    }

    fn event(&self, level: LogLevel, text: String, message: &str, fields: Vec<(&str, Value)>) {
        if let Some(log) = LOG.get() {
            log.write(level.into(), text, message, fields);
        }
    }
}

/// Waits until the lines so far have been written, or for [`FLUSH_TIME`] at most.
pub fn flush() {
    if let Some(log) = LOG.get() {
        log.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stalled_reader_costs_lines_and_blocks_nobody() {
        let (printed, seen) = mpsc::channel();
        let (stall, stalled) = mpsc::channel::<()>();
        let log = Log::start(Format::Text, Level::Info, move |line| {
            printed.send(line).unwrap();
            stalled.recv().unwrap_err();
        });
        let write = |text: &str| log.write(Level::Info, text.into(), "", Vec::new());
        write("first");
        assert_eq!(seen.recv().unwrap(), "first");
        (1..=4099).for_each(|number| write(&number.to_string()));
        drop(stall);
        assert!(seen.iter().take(4096).eq((1..=4096).map(|number| number.to_string())));
        write("last");
        assert!(seen.recv().unwrap().starts_with("warning: 3 lines"));
        assert_eq!(seen.recv().unwrap(), "last");
    }
}
