//! Writes regular expressions for JSON's escapes of a set of characters.

use std::collections::BTreeMap;

/// The characters that have an escape of one letter, each with that letter as a regular expression.
const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\\', r"\\"), ('/', r"\x2f"), ('\x08', "b"), ('\x0c', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];

/// An inclusive range of code points or of UTF-16 code units.
pub(super) type CodeRange = (u32, u32);

/// The parts of `ranges` that lie within `window`, as offsets from its start.
fn within(ranges: &[CodeRange], window: CodeRange) -> Vec<CodeRange> {
    let overlapping = ranges.iter().filter(|(first, last)| *first <= window.1 && *last >= window.0);
    overlapping.map(|&(first, last)| (first.max(window.0) - window.0, last.min(window.1) - window.0)).collect()
}

/// Regular expressions for what may follow a backslash to give a character in `ranges`.
pub(super) fn escape_sequences(ranges: &[CodeRange]) -> Vec<String> {
    let mut sequences = Vec::new();
    for (character, letter) in SHORT_ESCAPES {
        let code = character as u32;
        if !within(ranges, (code, code)).is_empty() {
            sequences.push(letter.to_owned());
        }
    }

    // A character up to U+FFFF is one `\u` escape. The surrogates are not characters.
    let mut basic = within(ranges, (0, 0xd7ff));
    basic.extend(shifted(&within(ranges, (0xe000, 0xffff)), 0xe000));
    if !basic.is_empty() {
        sequences.push(format!("u{}", hex_digits(&basic, 4)));
    }

    // Past U+FFFF, a high surrogate picks a block of 1,024 characters and a low one picks among them.
    let mut blocks = BTreeMap::<Vec<CodeRange>, Vec<CodeRange>>::new();
    let supplementary = within(ranges, (0x1_0000, char::MAX as u32));
    let (Some(first), Some(last)) = (supplementary.first(), supplementary.last()) else { return sequences };
    for block in first.0 / 1024..=last.1 / 1024 {
        let lows = within(&supplementary, (block * 1024, block * 1024 + 1023));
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
        let high = hex_digits(&shifted(&highs, 0xd800), 4);
        let low = hex_digits(&shifted(&lows, 0xdc00), 4);
        sequences.push(format!(r"u{high}\\u{low}"));
    }
    sequences
}

fn shifted(ranges: &[CodeRange], by: u32) -> Vec<CodeRange> {
    ranges.iter().map(|(first, last)| (first + by, last + by)).collect()
}

/// A regular expression for the numbers in `ranges`, as `count` hexadecimal digits in either case.
fn hex_digits(ranges: &[CodeRange], count: u32) -> String {
    let Some(remaining_digits) = count.checked_sub(1) else { return String::new() };
    let step = 16u32.pow(remaining_digits);
    // First digits that are followed by the same numbers share a branch.
    let mut branches = BTreeMap::<Vec<CodeRange>, String>::new();
    for digit in 0..16 {
        let rest = within(ranges, (digit * step, (digit + 1) * step - 1));
        if !rest.is_empty() {
            let spellings = if digit < 10 { format!("{digit}") } else { format!("{digit:x}{digit:X}") };
            branches.entry(rest).or_default().push_str(&spellings);
        }
    }
    let branches = Vec::from_iter(
        branches.iter().map(|(rest, digits)| format!("[{digits}]{}", hex_digits(rest, remaining_digits))),
    );
    format!("({})", branches.join("|"))
}
