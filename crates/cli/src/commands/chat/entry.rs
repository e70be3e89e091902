//! Tells commands from messages, and joins the lines between triple quotes.

use crate::input::unix_lines;

const QUOTES: &str = "\"\"\"";

/// What the user has entered.
pub enum Entry {
    Message(String),
    /// A command with its slash, and the text after it.
    Command(String, String),
}

#[derive(Default)]
pub struct EntryReader {
    /// While triple quotes are open: the command before them, if any, and the text so far.
    open: Option<(String, String)>,
}

impl EntryReader {
    pub fn is_inside_quotes(&self) -> bool {
        self.open.is_some()
    }

    /// Takes a line, and returns the entry that it completes.
    pub fn push(&mut self, line: &str) -> Option<Entry> {
        let line = unix_lines(line);
        let line = line.strip_suffix('\n').unwrap_or(&line);
        let (command, mut text) = match self.open.take() {
            Some((command, text)) => (command, text + "\n" + line),
            None => match opening(line) {
                Some((command, text)) => (command.to_owned(), text.to_owned()),
                None => return single_line(line.trim_end()),
            },
        };
        let Some(len) = text.trim_end().strip_suffix(QUOTES).map(str::len) else {
            self.open = Some((command, text));
            return None;
        };
        text.truncate(len);
        let text = text.trim_start_matches('\n').trim_end().to_owned();
        if command.is_empty() {
            (!text.is_empty()).then_some(Entry::Message(text))
        } else {
            Some(Entry::Command("/system".into(), text))
        }
    }
}

/// If a line opens triple quotes, the command before them and the text after them. Quotes that close before the end of
/// the line are ordinary text.
fn opening(line: &str) -> Option<(&str, &str)> {
    let (command, text) = line.split_once(QUOTES)?;
    let command = command.trim();
    let closes_early = text.split_once(QUOTES).is_some_and(|(_, after)| !after.trim().is_empty());
    (matches!(command, "" | "/system" | "/set system") && !closes_early).then_some((command, text))
}

/// A first word such as `/usr/bin` or `/no_think` is text.
fn single_line(line: &str) -> Option<Entry> {
    let (word, rest) = split_word(line);
    let is_command =
        |name: &str| name == "?" || (!name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphabetic()));
    if word.strip_prefix('/').is_some_and(is_command) {
        return Some(Entry::Command(word.to_ascii_lowercase(), rest.to_owned()));
    }
    (!word.is_empty()).then(|| Entry::Message(line.to_owned()))
}

/// The first word of a text, and the rest.
pub fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}
