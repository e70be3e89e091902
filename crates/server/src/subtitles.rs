//! Writes the segments of a transcript as SRT or WebVTT cues.

use tokenmill::Segment;

/// A subtitle file format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubtitleFormat {
    /// SubRip.
    Srt,
    /// WebVTT.
    Vtt,
}

impl SubtitleFormat {
    /// What comes before the first cue.
    pub fn header(self) -> &'static str {
        if self == Self::Vtt { "WEBVTT\n\n" } else { "" }
    }

    /// The cue for a segment. `number` counts from 1.
    pub fn cue(self, number: usize, segment: &Segment) -> String {
        self.spell(number, [segment.start, segment.end], &[&segment.text])
    }

    /// A cue with these lines. They are escaped so that they can neither end it nor become markup. SRT has no escapes, so
    /// angle brackets become look-alike characters there.
    pub fn spell(self, number: usize, times: [f64; 2], lines: &[impl AsRef<str>]) -> String {
        let [start, end] = times.map(|seconds| self.timestamp(seconds));
        let lines = lines.iter().map(|line| printable(line.as_ref())).filter(|line| !line.is_empty());
        let text = Vec::from_iter(lines).join("\n");
        match self {
            Self::Srt => {
                format!("{number}\n{start} --> {end}\n{}\n\n", text.replace('<', "‹").replace('>', "›"))
            }
            Self::Vtt => format!(
                "{start} --> {end}\n{}\n\n",
                text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
            ),
        }
    }

    fn timestamp(self, seconds: f64) -> String {
        let millis = (seconds * 1000.0).round() as u64;
        let mark = if self == Self::Srt { ',' } else { '.' };
        let hours = millis / 3_600_000;
        let minutes = millis / 60_000 % 60;
        format!("{hours:02}:{minutes:02}:{:02}{mark}{:03}", millis / 1000 % 60, millis % 1000)
    }
}

/// A comment in VTT. `-->` is altered, since it would turn the comment into a cue.
pub(crate) fn vtt_note(text: &str) -> String {
    format!("NOTE {}\n\n", printable(text).replace("-->", "--›"))
}

/// The text on one line: its lines are trimmed, and joined by spaces.
pub fn join_lines(text: &str) -> String {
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
    use super::{SubtitleFormat as Format, vtt_note};

    #[test]
    fn cues_have_whole_times_and_harmless_text() {
        let spell = |format: Format| format.spell(7, [59.9996, 3723.04], &["a\n\n<b> --> c & d"]);
        assert_eq!(spell(Format::Srt), "7\n00:01:00,000 --> 01:02:03,040\na ‹b› --› c & d\n\n");
        assert_eq!(spell(Format::Vtt), "00:01:00.000 --> 01:02:03.040\na &lt;b&gt; --&gt; c &amp; d\n\n");
    }

    #[test]
    fn subtitles_have_no_control_characters() {
        let text = "\0 a\x1b[2J\x07\x7f\u{9b}\tb\x0b\x0cc\u{85}d\u{2028}\u{2029}é --\x08> \x1a";
        assert_eq!(Format::Srt.spell(1, [0.0; 2], &[text]), "1\n00:00:00,000 --> 00:00:00,000\na[2J b c d é --›\n\n");
        assert_eq!(Format::Vtt.spell(1, [0.0; 2], &[text]), "00:00:00.000 --> 00:00:00.000\na[2J b c d é --&gt;\n\n");
        assert_eq!(vtt_note(text), "NOTE a[2J b c d é --›\n\n");
    }
}
