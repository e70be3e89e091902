//! Reads standard input.

use std::io::{self, BufRead, IsTerminal, Read};

use encoding_rs::{Encoding, UTF_8};
use tokenmill::Result;
use tokenmill_core::{ensure, error};
use tokenmill_models::decode_text;

const MAX_BYTES: u64 = 16 << 20;

fn read(fill: impl FnOnce(&mut dyn BufRead, &mut Vec<u8>) -> io::Result<usize>) -> Result<String> {
    let mut bytes = Vec::new();
    fill(&mut io::stdin().lock().take(MAX_BYTES + 1), &mut bytes)
        .map_err(|cause| error!(Io, "cannot read stdin: {cause}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, Io, "stdin is over the limit of 16 MiB; pipe in less");
    decode_text(&bytes).ok_or_else(|| error!(Io, "stdin is not UTF-8 text; convert it first, for example with iconv"))
}

/// All that is piped in, without any byte order mark. It is `None` if stdin is a terminal.
pub fn piped() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    read(|stdin, bytes| stdin.read_to_end(bytes)).map(Some)
}

/// The lines that are piped in, each as soon as it has come.
pub fn lines() -> Result<Box<dyn Iterator<Item = Result<String>>>> {
    // UTF-16 cannot be cut at newline bytes, so it is read whole. A decoding reader would replace malformed UTF-16, and
    // would hold back a first line of under three bytes while it waits for a byte order mark.
    let bom = io::stdin().lock().fill_buf().ok().and_then(Encoding::for_bom);
    if bom.is_some_and(|(encoding, _)| encoding != UTF_8) {
        let lines: Vec<_> = piped()?.unwrap_or_default().lines().map(|line| Ok(line.to_owned())).collect();
        return Ok(Box::new(lines.into_iter()));
    }
    let next = || match read(|stdin, bytes| stdin.read_until(b'\n', bytes)) {
        Ok(line) if line.is_empty() => None,
        line => Some(line),
    };
    Ok(Box::new(std::iter::from_fn(next)))
}

/// Converts CRLF and CR line endings to LF.
pub fn unix_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
