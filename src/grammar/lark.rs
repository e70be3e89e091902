//! Collects the rules and terminals of a grammar in llguidance's Lark.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{escapes::Span, string::Escapes};
use crate::tools::Text;

/// The terminals that every grammar has.
///
/// `WS` is the white space between JSON's tokens: a space, or a line break and an indent. Models that favour white space
/// would otherwise never end a value.
const PRELUDE: &str = r"ANY: /(?s:.*)/
NEVER: /a/ & /b/
WS: /\x20|\n[\x20\t]{0,24}/
";

#[derive(Default)]
pub(super) struct Writer {
    rules: String,
    count: usize,
    /// The name of each terminal, by its body.
    terminals: HashMap<String, String>,
    /// The limits on a bare string's length that have their terminals.
    counted: HashSet<(u64, Option<u64>)>,
    /// The rules that differ between grammars, each with its bodies.
    variants: Vec<(String, Vec<String>)>,
    /// The terminal for each class of characters in a JSON string.
    pub classes: HashMap<(Vec<Span>, Escapes), String>,
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Fixed text, a character at a time. The lexer never backs up, so longer pieces would hide the ones that they start with.
pub(super) fn fixed(text: &str) -> String {
    text.chars().map(|character| quoted(character.encode_utf8(&mut [0; 4])) + " ").collect()
}

/// `body`, from `fewest` to `most` times.
pub(super) fn repeated(body: &str, fewest: u64, most: Option<u64>) -> String {
    match most {
        Some(0) => "\"\"".into(),
        Some(most) => format!("({body}){{{fewest},{most}}}"),
        None => format!("({body}){{{fewest},}}"),
    }
}

impl Writer {
    /// The grammars for which `start` is the whole text. A reply must follow all of them; there is usually one.
    pub fn finish(self, start: &str) -> Vec<String> {
        let count = self.variants.iter().map(|(_, bodies)| bodies.len()).max().unwrap_or(1);
        let grammar = |index: usize| {
            let mut grammar = format!("start: {start}\n{PRELUDE}{}", self.rules);
            for (name, bodies) in &self.variants {
                grammar += &format!("{name}: {}\n", bodies[index % bodies.len()]);
            }
            grammar
        };
        (0..count).map(grammar).collect()
    }

    /// A name for a rule that is defined later.
    pub fn name(&mut self) -> String {
        self.count += 1;
        format!("rule{}", self.count)
    }

    /// `head` is a rule's name, with any parameter or attributes.
    pub fn define(&mut self, head: &str, body: &str) {
        self.rules += &format!("{head}: {body}\n");
    }

    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    /// Adds a rule for text that matches each of `bodies`. No grammar can say that, so each body goes into another one.
    pub fn intersection(&mut self, bodies: Vec<String>) -> String {
        let name = self.name();
        self.variants.push((name.clone(), bodies));
        name
    }

    /// Adds a terminal unless there is one with this body, and returns its name.
    pub fn terminal(&mut self, body: &str) -> String {
        if let Some(name) = self.terminals.get(body) {
            return name.clone();
        }
        let name = format!("PATTERN{}", self.terminals.len());
        self.define(&name, body);
        self.terminals.insert(body.to_owned(), name.clone());
        name
    }

    /// A rule for the shortest text that matches.
    pub fn lazy(&mut self, pattern: &str) -> String {
        let terminal = self.terminal(pattern);
        let name = self.name();
        self.define(&format!("{name}[lazy]"), &terminal);
        name
    }

    /// A rule for a string as it is and the mark that ends it. It is one of `texts`, or else one of `exact`, which have
    /// their marks. They share one pattern, since the lexer never backs up.
    pub fn bare_text(&mut self, texts: &[Text], exact: impl Iterator<Item = String>, end: &str) -> String {
        let pattern = |text: &Text| match *text {
            Text::Formatted(ref pattern) => format!("/{pattern}/ {}", quoted(end)),
            Text::Counted(fewest, most) => self.counted(fewest, most, end),
        };
        let patterns = Vec::from_iter(texts.iter().map(pattern).chain(exact.map(|text| quoted(&text))));
        self.lazy(&patterns.join(" | "))
    }

    /// A pattern for some characters and the first `end`, whose own first character it has only once. Negation would
    /// say briefly that `end` must not come early, but llguidance runs out of fuel on that. So there is a terminal for
    /// each count of characters that are read, and of those among them that may be the start of `end`.
    fn counted(&mut self, fewest: u64, most: Option<u64>, end: &str) -> String {
        let (letters, limit) = (Vec::from_iter(end.chars()), most.unwrap_or(u64::MAX));
        let name = |read: u64, begun: usize| format!("TEXT_{fewest}_{limit}_{read}_{begun}");
        let rest = |read: u64, begun: usize| {
            let room = most.map_or(Some(String::new()), |most| Some(most.checked_sub(read)?.to_string()));
            let free = room.map(|room| format!("/(?s:.{{0,{room}}})/ {}", quoted(end)));
            match read - begun as u64 {
                start if start < fewest => (read <= limit && begun < letters.len()).then(|| name(read, begun)),
                start if start <= limit && begun > 0 => {
                    let others = free.map_or(String::new(), |free| format!(" | {free}"));
                    Some(format!("({}{others})", quoted(&String::from_iter(&letters[begun..]))))
                }
                _ => free,
            }
        };
        if self.counted.insert((fewest, most)) {
            for (start, begun) in (0..fewest).flat_map(|start| (0..letters.len()).map(move |begun| (start, begun))) {
                let (read, [first, next]) =
                    (start + begun as u64, [0, begun].map(|at| format!("\\x{{{:x}}}", letters[at] as u32)));
                let steps = [(format!("[^{first}{next}]"), 0), (first, 1), (next, begun + 1)];
                let steps =
                    steps.iter().filter_map(|(step, begun)| Some(format!("/{step}/ {}", rest(read + 1, *begun)?)));
                if read <= limit {
                    self.rules += &format!("{}: {}\n", name(read, begun), Vec::from_iter(steps).join(" | "));
                }
            }
        }
        rest(0, 0).unwrap_or_default()
    }
}
