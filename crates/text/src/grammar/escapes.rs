//! Writes regular expressions for JSON's escapes of a set of characters.

use std::collections::BTreeMap;

/// The characters that have an escape of one letter, each with that letter as a regular expression.
const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\\', r"\\"), ('/', r"\x2f"), ('\x08', "b"), ('\x0c', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];

/// An inclusive range of code points or of UTF-16 code units.
pub(super) type CodeRange = (u32, u32);

/// The parts of `spans` that lie within `window`, counted from its start.
fn within(spans: &[CodeRange], window: CodeRange) -> Vec<CodeRange> {
    let overlapping = spans.iter().filter(|(first, last)| *first <= window.1 && *last >= window.0);
    overlapping.map(|&(first, last)| (first.max(window.0) - window.0, last.min(window.1) - window.0)).collect()
}

/// Regular expressions for what may follow a backslash to give a character in `spans`.
pub(super) fn escape_sequences(spans: &[CodeRange]) -> Vec<String> {
    let short =
        SHORT_ESCAPES.iter().filter(|(character, _)| !within(spans, (*character as u32, *character as u32)).is_empty());
    let mut sequences = Vec::from_iter(short.map(|(_, letter)| letter.to_string()));

    let mut single = within(spans, (0, 0xd7ff));
    single.extend(shifted(&within(spans, (0xe000, 0xffff)), 0xe000));
    if !single.is_empty() {
        sequences.push(format!("u{}", hex_digits(&single, 4)));
    }

    // Past U+FFFF, a high surrogate picks a block of 1,024 characters and a low one picks among them.
    let mut blocks = BTreeMap::<Vec<CodeRange>, Vec<CodeRange>>::new();
    let beyond = within(spans, (0x1_0000, char::MAX as u32));
    let (Some(first), Some(last)) = (beyond.first(), beyond.last()) else { return sequences };
    for block in first.0 / 1024..=last.1 / 1024 {
        let lows = within(&beyond, (block * 1024, block * 1024 + 1023));
        if lows.is_empty() {
            continue;
        }
        let highs = blocks.entry(lows).or_default();
        match highs.last_mut() {
            Some(last) if last.1 + 1 == block => last.1 = block,
            _ => highs.push((block, block)),
        }
    }
    for (lows, highs) in blocks {
        sequences.push(format!(
            r"u{}\\u{}",
            hex_digits(&shifted(&highs, 0xd800), 4),
            hex_digits(&shifted(&lows, 0xdc00), 4)
        ));
    }
    sequences
}

fn shifted(spans: &[CodeRange], by: u32) -> Vec<CodeRange> {
    spans.iter().map(|(first, last)| (first + by, last + by)).collect()
}

/// A regular expression for the numbers in `spans`, as `count` hexadecimal digits in either case.
fn hex_digits(spans: &[CodeRange], count: u32) -> String {
    let Some(later) = count.checked_sub(1) else { return String::new() };
    let step = 16u32.pow(later);
    // First digits that are followed by the same numbers share a branch.
    let mut branches = BTreeMap::<Vec<CodeRange>, String>::new();
    for digit in 0..16 {
        let rest = within(spans, (digit * step, (digit + 1) * step - 1));
        if !rest.is_empty() {
            *branches.entry(rest).or_default() +=
                &if digit < 10 { format!("{digit}") } else { format!("{digit:x}{digit:X}") };
        }
    }
    let branches =
        Vec::from_iter(branches.iter().map(|(rest, digits)| format!("[{digits}]{}", hex_digits(rest, later))));
    format!("({})", branches.join("|"))
}
