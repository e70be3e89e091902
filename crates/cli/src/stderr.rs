//! Writes raw text to stderr. Text from models and files never reaches a terminal as an escape sequence.

use std::io::{self, IsTerminal, Write};

/// Escapes the control characters that could move the cursor or begin an escape sequence.
pub fn escape_controls(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars().filter(|&character| character != '\r') {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            safe.extend(character.escape_unicode());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Writes to stderr. A failure is ignored, since there is nowhere else to report it.
pub fn eprint(text: &str) {
    let _ = io::stderr().write_all(escape_controls(text).as_bytes());
}

/// Like [`eprint()`], but dimmed on a terminal.
pub fn eprint_dim(text: &str) {
    if io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        let _ = write!(io::stderr(), "\x1b[2m{}\x1b[0m", escape_controls(text));
    } else {
        eprint(text);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(super::escape_controls("a\x1b[2J\u{9b}\x07\té\r\n"), "a\\u{1b}[2J\\u{9b}\\u{7}\té\n");
    }
}
