//! The forms in which segments of a transcript are written, one at a time.

use clap::ValueEnum;
use tokenmill::Segment;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Srt,
    Vtt,
}

impl Format {
    pub fn opening(self) -> &'static str {
        if self == Self::Vtt { "WEBVTT\n\n" } else { "" }
    }

    /// Segments count from 1. JSON is written whole, so it has nothing for one.
    pub fn entry(self, number: usize, segment: &Segment) -> String {
        self.spell(number, [segment.start, segment.end], &segment.text)
    }

    /// Text can neither end its cue nor become markup in it. SRT has no escapes, so its brackets become look-alikes.
    fn spell(self, number: usize, times: [f64; 2], text: &str) -> String {
        let [start, end] = times.map(|seconds| {
            let (all, mark) = ((seconds * 1000.0).round() as u64, if self == Self::Srt { ',' } else { '.' });
            format!("{:02}:{:02}:{:02}{mark}{:03}", all / 3_600_000, all / 60_000 % 60, all / 1000 % 60, all % 1000)
        });
        match self {
            Self::Text => format!("{}\n", join_lines(text)),
            Self::Json => String::new(),
            Self::Srt => {
                format!("{number}\n{start} --> {end}\n{}\n\n", printable(text).replace('<', "‹").replace('>', "›"))
            }
            Self::Vtt => format!(
                "{start} --> {end}\n{}\n\n",
                printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
            ),
        }
    }
}

/// A comment in VTT. An arrow would turn it into a cue.
pub fn vtt_note(text: &str) -> String {
    format!("NOTE {}\n\n", printable(text).replace("-->", "--›"))
}

fn join_lines(text: &str) -> String {
    Vec::from_iter(text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty())).join(" ")
}

/// One line without control characters. Those that separate words, such as tabs, become a space.
fn printable(text: &str) -> String {
    let clean = |character: char| match character {
        '\t'..='\r' | '\u{1c}'..='\u{1f}' | '\u{85}' | '\u{2028}' | '\u{2029}' => Some('\n'),
        _ => Some(character).filter(|character| !character.is_control()),
    };
    join_lines(&text.chars().filter_map(clean).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::{Format, vtt_note};

    #[test]
    fn cues_have_whole_times_and_harmless_text() {
        let spell = |format: Format| format.spell(7, [59.9996, 3723.04], "a\n\n<b> --> c & d");
        assert_eq!(spell(Format::Srt), "7\n00:01:00,000 --> 01:02:03,040\na ‹b› --› c & d\n\n");
        assert_eq!(spell(Format::Vtt), "00:01:00.000 --> 01:02:03.040\na &lt;b&gt; --&gt; c &amp; d\n\n");
    }

    #[test]
    fn subtitles_have_no_control_characters() {
        let text = "\0 a\x1b[2J\x07\x7f\u{9b}\tb\x0b\x0cc\u{85}d\u{2028}\u{2029}é --\x08> \x1a";
        assert_eq!(Format::Srt.spell(1, [0.0; 2], text), "1\n00:00:00,000 --> 00:00:00,000\na[2J b c d é --›\n\n");
        assert_eq!(Format::Vtt.spell(1, [0.0; 2], text), "00:00:00.000 --> 00:00:00.000\na[2J b c d é --&gt;\n\n");
        assert_eq!(vtt_note(text), "NOTE a[2J b c d é --›\n\n");
    }
}
