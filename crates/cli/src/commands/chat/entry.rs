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
    open: Option<Block>,
}

/// The text after triple quotes that have not been closed yet.
struct Block {
    /// Whether it is for the system prompt, and not a message.
    is_system: bool,
    text: String,
    /// How many triple quotes the text has.
    quotes: usize,
}

impl Block {
    /// Pasted Python has triple quotes of its own. They come in pairs, and are indented where they stand alone.
    fn is_closed(&self) -> bool {
        let last_line = self.text.rsplit('\n').next().unwrap_or_default().trim_end();
        match last_line.strip_suffix(QUOTES) {
            Some("") => true,
            Some(before) => !before.trim().is_empty() && self.quotes % 2 == 1,
            None => false,
        }
    }
}

impl EntryReader {
    pub fn is_inside_quotes(&self) -> bool {
        self.open.is_some()
    }

    /// Takes a line, and returns the entry that it completes.
    pub fn push(&mut self, line: &str) -> Option<Entry> {
        let line = unix_lines(line);
        let line = line.strip_suffix('\n').unwrap_or(&line);
        let (mut block, added) = match self.open.take() {
            Some(mut block) => {
                block.text.push('\n');
                (block, line)
            }
            None => match opening(line) {
                Some(opened) => opened,
                None => return single_line(line.trim_end()),
            },
        };
        block.text += added;
        block.quotes += added.matches(QUOTES).count();
        if !block.is_closed() {
            self.open = Some(block);
            return None;
        }
        let text = block.text.trim_end().strip_suffix(QUOTES)?;
        let text = text.trim_start_matches('\n').trim_end().to_owned();
        if !block.is_system {
            (!text.is_empty()).then_some(Entry::Message(text))
        } else {
            Some(Entry::Command("/system".into(), text))
        }
    }
}

/// If a line opens triple quotes, their block and the text after them. They open at its start, after a command for the
/// system prompt, or at its end. Quotes that close before the end of the line are ordinary text.
fn opening(line: &str) -> Option<(Block, &str)> {
    let (before, text) = line.split_once(QUOTES)?;
    let before = before.trim();
    let is_system = matches!(before, "/system" | "/set system");
    let closes_early = text.split_once(QUOTES).is_some_and(|(_, after)| !after.trim().is_empty());
    let opens =
        if is_system || before.is_empty() { !closes_early } else { text.trim().is_empty() && !before.starts_with('/') };
    let lead = if is_system { "" } else { before };
    opens.then(|| (Block { is_system, text: lead.to_owned(), quotes: 0 }, text.trim_end()))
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
