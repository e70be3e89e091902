//! A chat at a terminal: line editing, saved line history, and the question when the context is full.

use std::path::{Path, PathBuf};

use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use tokenmill::Error;
use tokenmill_core::error;

use super::{
    entry::{Entry, EntryReader},
    session::Session,
};
use crate::{
    failure::{Failure, Outcome},
    output::{self, note},
};

const HINT: &str = "/help lists the commands. Ctrl-C stops a reply, and Ctrl-D or /bye leaves.";

/// The lines that are kept from run to run.
const HISTORY_LINES: usize = 1000;

struct Terminal {
    editor: DefaultEditor,
    /// It is `None` if the history cannot be saved.
    history_file: Option<PathBuf>,
}

fn broken(cause: ReadlineError) -> Error {
    error!(Io, "cannot read from the terminal: {cause}")
}

pub fn converse(session: &mut Session, model: &Path) -> Outcome {
    let mut terminal = Terminal::open().map_err(broken)?;
    note!("Chatting with {}. {HINT}", model.display());
    let mut reader = EntryReader::default();
    loop {
        let line = match terminal.editor.readline(if reader.is_inside_quotes() { ". " } else { "> " }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                reader = EntryReader::default();
                note!("{HINT}");
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(cause) => return Err(broken(cause).into()),
        };
        terminal.remember(&line, session.keeps_history);
        match reader.push(&line).map(|entry| terminal.take(session, &entry)) {
            None | Some(Ok(true)) => {}
            Some(Ok(false)) => return Ok(()),
            // The user can try something else.
            Some(Err(Failure::Error(error))) => output::library_error(&error),
            Some(Err(failure)) => return Err(failure),
        }
    }
}

impl Terminal {
    fn open() -> rustyline::Result<Self> {
        // The prompt goes to the terminal even if stdout is a file. A line that starts with a space is not remembered.
        let config = Config::builder()
            .behavior(Behavior::PreferTerm)
            .history_ignore_space(true)
            .max_history_size(HISTORY_LINES)?;
        let mut editor = DefaultEditor::with_config(config.build())?;
        let history_file = tokenmill_core::user_folders::state().ok().map(|folder| folder.join("history"));
        if let Some(file) = &history_file {
            // There is none before the first chat.
            let _ = editor.load_history(file);
        }
        Ok(Self { editor, history_file })
    }

    /// Adds a line to the history. It is saved at once, since Ctrl-C may end the program.
    fn remember(&mut self, line: &str, is_wanted: bool) {
        if is_wanted
            && self.editor.add_history_entry(line).is_ok()
            && let Some(file) = &self.history_file
            && let Err(cause) = self.editor.append_history(file)
        {
            note!("warning: cannot save the line history in {}: {cause}", file.display());
            self.history_file = None;
        }
    }

    /// As [`Session::take`], but offers to drop the oldest turns if the context is full.
    fn take(&mut self, session: &mut Session, entry: &Entry) -> Outcome<bool> {
        match session.take(entry) {
            Err(Failure::Error(error)) if session.could_truncate(entry, &error) => {
                let answer = self.editor.readline("The context is full. Drop the oldest turns from now on? [Y/n] ");
                if answer.is_ok_and(|answer| matches!(answer.trim().to_lowercase().as_str(), "" | "y" | "yes")) {
                    session.switches.truncate = true;
                    return session.take(entry);
                }
                note!("The message was not sent. /save keeps the conversation, and /undo or /clear makes room.");
                Ok(true)
            }
            outcome => outcome,
        }
    }
}
