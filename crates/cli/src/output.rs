//! Writes to stdout and stderr. Text from models and files never reaches a terminal as an escape sequence.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tokenmill::DownloadProgress;

use crate::{
    Failure, Outcome,
    log::{self, Level},
};

/// Prints a line on stderr.
macro_rules! note {
    ($($text:tt)+) => {
        $crate::log::message($crate::log::Level::Info, &format!($($text)+))
    };
}
pub(crate) use note;

/// Spells out the control characters that could move the cursor or begin an escape sequence.
pub fn harmless(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars().filter(|&character| character != '\r') {
        match character.is_control() && !matches!(character, '\n' | '\t') {
            true => safe.extend(character.escape_unicode()),
            false => safe.push(character),
        }
    }
    safe
}

/// Writes to stdout at once. A pipe or a file gets the text exactly.
pub fn print(text: &str) -> Outcome {
    let mut stdout = io::stdout().lock();
    let written = if stdout.is_terminal() {
        stdout.write_all(harmless(text).as_bytes())
    } else {
        stdout.write_all(text.as_bytes())
    };
    written.and_then(|()| stdout.flush()).map_err(Failure::Output)
}

pub fn print_line(line: impl Display) -> Outcome {
    print(&format!("{line}\n"))
}

/// Writes to stderr. If that is closed, there is nobody to tell.
pub fn aside(text: &str) {
    let _ = io::stderr().write_all(harmless(text).as_bytes());
}

/// As [`aside`], but faint on a terminal.
pub fn faint(text: &str) {
    if io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        let _ = write!(io::stderr(), "\x1b[2m{}\x1b[0m", harmless(text));
    } else {
        aside(text);
    }
}

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| log::message(Level::Warn, warning));
}

pub fn error(message: &dyn Display) {
    log::message(Level::Error, &message.to_string().replace('\n', " "));
}

/// Prints rows with their columns aligned.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Outcome {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()))
            .collect();
        print_line(cells.join("  ").trim_end())
    })
}

/// A bar on stderr, which is hidden unless that is a terminal.
pub fn bar(len: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(len).with_style(style.progress_chars("=> "))
}

/// Shows a bar for each file, or without a terminal, a line for each large one.
pub fn download_progress() -> impl Fn(DownloadProgress<'_>) + Send + Sync {
    let current: Mutex<Option<(String, ProgressBar)>> = Mutex::default();
    move |DownloadProgress { file, done, total, .. }| {
        let mut current = current.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|(shown, _)| shown != file);
        let (_, bar) = current.get_or_insert_with(|| {
            let bar = bar(total, "Downloading {msg} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
            if bar.is_hidden() && total >= 10 << 20 {
                note!("Downloading {file} ({} to go)", HumanBytes(total - done));
            }
            (file.to_owned(), bar.with_message(harmless(file)).with_position(done))
        });
        bar.set_position(done);
        if done == total {
            bar.finish_and_clear();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(super::harmless("a\x1b[2J\u{9b}\x07\té\r\n"), "a\\u{1b}[2J\\u{9b}\\u{7}\té\n");
    }
}
