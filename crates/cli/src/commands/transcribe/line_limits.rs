//! Breaks a segment into the lines and cues of subtitles, between its words.

use tokenmill_models::gap_before;

#[derive(Clone, Copy)]
pub struct LineLimits {
    /// The most characters in a line. A longer word is never broken, and gets a line of its own.
    pub width: usize,
    /// The most lines in a cue.
    pub lines: usize,
}

#[derive(Debug, PartialEq)]
pub struct Cue {
    pub times: [f64; 2],
    pub lines: Vec<String>,
}

impl LineLimits {
    /// Each word has any space that comes before it, and its start and end.
    pub fn cues<'a>(self, words: impl Iterator<Item = (&'a str, [f64; 2])>) -> Vec<Cue> {
        let mut words = Vec::from_iter(words.map(|(text, times)| (text.to_owned(), times)));
        // A part such as "-five" has times of its own, but no line may start with it.
        words.dedup_by(|(next, [_, next_end]), (word, [_, end])| {
            let is_attached = !next.starts_with(' ') && gap_before(next) == " ";
            if is_attached {
                word.push_str(next);
                *end = *next_end;
            }
            is_attached
        });

        let mut lines: Vec<(String, [f64; 2])> = Vec::new();
        for (word, times) in words {
            match lines.last_mut().filter(|(line, _)| line.chars().chain(word.chars()).count() <= self.width) {
                Some((line, [_, end])) => {
                    line.push_str(&word);
                    *end = times[1];
                }
                None => lines.push((word.trim_start().to_owned(), times)),
            }
        }
        let cue = |lines: &[(String, [f64; 2])]| Cue {
            times: [lines[0].1[0], lines[lines.len() - 1].1[1]],
            lines: lines.iter().map(|(line, _)| line.clone()).collect(),
        };
        lines.chunks(self.lines).map(cue).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_at_spaces_or_between_ideographs() {
        let words = [" It", " is", " twenty", "-five", " extraordinarily", " 水", "車", "水車水車水車水車水"];
        let timed = (0..).zip(words).map(|(index, word)| (word, [f64::from(index), f64::from(index + 1)]));
        let cue = |times, lines: &[&str]| Cue { times, lines: lines.iter().map(|&line| line.into()).collect() };
        let expected = [
            cue([0.0, 4.0], &["It is", "twenty-five"]),
            cue([4.0, 8.0], &["extraordinarily", "水車水車水車水車水車水"]),
        ];
        assert_eq!(LineLimits { width: 12, lines: 2 }.cues(timed), expected);
    }
}
