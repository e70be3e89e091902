//! Prints results on stdout, and notes, warnings and progress bars on stderr.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tokenmill::{DownloadProgress, ModelInfo};
use tokenmill_server::flags::message_with_flags;

use crate::{
    failure::{Failure, Outcome},
    log::{self, Level},
    stderr::escape_controls,
};

/// Prints a line on stderr.
macro_rules! note {
    ($($text:tt)+) => {
        $crate::log::message($crate::log::Level::Info, &format!($($text)+))
    };
}
pub(crate) use note;

/// Writes to stdout and flushes. Control characters are escaped for a terminal, but not for a pipe or a file.
pub fn print(text: &str) -> Outcome {
    let mut stdout = io::stdout().lock();
    let written = if stdout.is_terminal() {
        stdout.write_all(escape_controls(text).as_bytes())
    } else {
        stdout.write_all(text.as_bytes())
    };
    written.and_then(|()| stdout.flush()).map_err(Failure::Output)
}

pub fn print_line(line: impl Display) -> Outcome {
    print(&format!("{line}\n"))
}

pub fn warn(warnings: &[String]) {
    for warning in warnings {
        log::message(Level::Warn, warning);
    }
}

/// A model's warnings. Where one quotes the error of a GPU, that has flags in place of the library's names for options.
pub fn warnings_of(info: &ModelInfo) -> Vec<String> {
    let Some(cause) = &info.gpu_error else { return info.warnings.clone() };
    info.warnings.iter().map(|warning| warning.replace(&cause.to_string(), &message_with_flags(cause))).collect()
}

pub fn error(message: &dyn Display) {
    log::message(Level::Error, &message.to_string().replace('\n', " "));
}

/// Prints an error, with flags in place of the library's names for options.
pub fn library_error(cause: &tokenmill::Error) {
    error(&message_with_flags(cause));
}

/// Prints rows with their columns aligned.
pub fn print_table<const N: usize>(rows: &[[String; N]]) -> Outcome {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()))
            .collect();
        print_line(cells.join("  ").trim_end())?;
    }
    Ok(())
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
            (file.to_owned(), bar.with_message(escape_controls(file)).with_position(done))
        });
        bar.set_position(done);
        if done == total {
            bar.finish_and_clear();
        }
    }
}
