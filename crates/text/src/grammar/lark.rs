//! Collects the rules and terminals of a grammar, in llguidance's dialect of Lark.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    cost::PatternBudget,
    escapes::CodeRange,
    members::Members,
    string::{Escapes, StringConstraints},
};
use crate::{
    schema::{SchemaFault, Unenforced},
    tools::BareString,
};

/// The terminals and rules that every grammar has.
///
/// `WS` is the white space between JSON's tokens: a space, or a line break and an indent. Models that favour white
/// space would otherwise never end a value.
const PRELUDE: &str = r"ANY: /(?s:.*)/
NEVER: /a/ & /b/
WS: /\x20|\n[\x20\t]{0,24}/
space: WS?
never: NEVER
";

/// The most properties, items and alternatives that the schemas of one grammar may list together.
const MAX_PARTS: usize = 65_536;

/// Builds the text of a grammar.
///
/// llguidance makes a symbol for each mention of a terminal in a rule, and has room for 65,535. So a terminal that is
/// mentioned often gets a rule, and no rule is written twice.
#[derive(Default)]
pub(super) struct LarkWriter {
    rules: String,
    /// The number of rule names that have been handed out.
    rule_count: usize,
    /// The name of each terminal, by its body.
    terminals: HashMap<String, String>,
    /// The length limits of bare strings whose terminals have been written.
    written_lengths: HashSet<(u64, Option<u64>)>,
    /// The name of each rule that has no parameter, by its body.
    names: HashMap<String, String>,
    /// The same for the lazy rules.
    lazy_names: HashMap<String, String>,
    /// The rule for each object whose members come in any order.
    pub objects: HashMap<Members, String>,
    /// The number of properties, items and alternatives so far.
    parts: usize,
    /// The nesting depth of each rule, by its name.
    depths: HashMap<String, usize>,
    max_depth: usize,
    pub pattern_budget: PatternBudget,
    /// The keywords that the rules so far do not enforce.
    pub unenforced: Unenforced,
    /// The terminal for each class of characters in a JSON string.
    pub classes: HashMap<(Vec<CodeRange>, Escapes), String>,
    /// The terminal for each kind of JSON string.
    pub described: HashMap<(StringConstraints, Escapes), String>,
}

/// Text as a Lark string literal.
pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Fixed text, as one lexeme per character. The lexer never backtracks, so a longer lexeme would hide those that are
/// its prefixes.
pub(super) fn fixed_text(text: &str) -> String {
    let spell = |character: char| {
        if character.is_ascii() {
            format!("char{} ", character as u8)
        } else {
            quoted(character.encode_utf8(&mut [0; 4])) + " "
        }
    };
    text.chars().map(spell).collect()
}

/// `body`, from `min_count` to `max_count` times.
pub(super) fn repeated(body: &str, min_count: u64, max_count: Option<u64>) -> String {
    match max_count {
        Some(0) => "\"\"".into(),
        Some(max_count) => format!("({body}){{{min_count},{max_count}}}"),
        None => format!("({body}){{{min_count},}}"),
    }
}

impl LarkWriter {
    /// Returns the text of the grammar, with `start` as the body of its start rule.
    pub fn finish(self, start: &str) -> String {
        let character = |code: u8| format!("char{code}: {}\n", quoted(&char::from(code).to_string()));
        format!("start: {start}\n{PRELUDE}{}{}", String::from_iter((0..128).map(character)), self.rules)
    }

    /// Counts properties, items or alternatives that are about to be written.
    pub fn count_parts(&mut self, count: usize) -> Result<(), SchemaFault> {
        self.parts += count;
        if self.parts > MAX_PARTS {
            return Err(
                format!("the request's schemas have over {MAX_PARTS} properties and alternatives in all").into()
            );
        }
        Ok(())
    }

    pub fn parts(&self) -> usize {
        self.parts
    }

    /// The greatest nesting depth of any rule.
    pub fn max_depth(&self) -> usize {
        self.max_depth
    }

    /// A name for a rule that is defined later.
    pub fn name(&mut self) -> String {
        self.rule_count += 1;
        format!("rule{}", self.rule_count)
    }

    /// Defines a rule or a terminal. `head` is its name, with any parameter or attributes.
    pub fn define(&mut self, head: &str, body: &str) {
        if head.starts_with("rule") {
            let words = |text| str::split(text, |next: char| !next.is_ascii_alphanumeric());
            let depth = 1 + words(body).filter_map(|word| self.depths.get(word)).max().unwrap_or(&0);
            if let Some(name) = words(head).next() {
                self.depths.insert(name.to_owned(), depth);
            }
            self.max_depth = self.max_depth.max(depth);
        }
        self.rules += &format!("{head}: {body}\n");
    }

    /// Adds a rule unless there is one with this body, and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        if let Some(name) = self.names.get(body) {
            return name.clone();
        }
        let name = self.name();
        self.define(&name, body);
        self.names.insert(body.to_owned(), name.clone());
        name
    }

    /// The rule for one lexeme, which matches the body of a terminal.
    pub fn lexeme(&mut self, body: &str) -> String {
        let terminal = self.terminal(body);
        self.rule(&terminal)
    }

    /// The rule for fixed text, which may be empty.
    pub fn marker(&mut self, text: &str) -> String {
        self.rule(&(fixed_text(text) + "\"\""))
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
        if let Some(name) = self.lazy_names.get(&terminal) {
            return name.clone();
        }
        let name = self.name();
        self.define(&format!("{name}[lazy]"), &terminal);
        self.lazy_names.insert(terminal, name.clone());
        name
    }

    /// A rule for a bare string and the marker that ends it. The string is one of `texts`, or one of `exact`, which
    /// already include the marker. They share one pattern, since the lexer never backtracks.
    pub fn bare_text(
        &mut self,
        texts: &[BareString],
        exact: impl Iterator<Item = String>,
        end: &str,
    ) -> Result<String, SchemaFault> {
        let marker = quoted(end);
        let mut patterns = Vec::new();
        for text in texts {
            patterns.push(match *text {
                BareString::Formatted(ref pattern) => format!("/{pattern}/ {marker}"),
                BareString::Counted(min_count, max_count) => self.length_limited_text(min_count, max_count, end),
                BareString::Matching(ref regex) => {
                    format!("(({} {marker}) & ~(ANY {marker} /(?s:.+)/))", self.whole_match(regex, Escapes::None)?)
                }
            });
        }
        patterns.extend(exact.map(|text| quoted(&text)));
        Ok(self.lazy(&patterns.join(" | ")))
    }

    /// A pattern for `min_count` to `max_count` characters, followed by the first occurrence of `end`. The first
    /// character of `end` must occur in it only once.
    ///
    /// A negation would state briefly that `end` must not come early, but llguidance runs out of fuel on that. So this
    /// writes a state machine, with a terminal for each pair of `read` (the characters read so far) and `matched` (how
    /// many of the last of them match the start of `end`).
    fn length_limited_text(&mut self, min_count: u64, max_count: Option<u64>, end: &str) -> String {
        let end_chars = Vec::from_iter(end.chars());
        let limit = max_count.unwrap_or(u64::MAX);
        let name = |read: u64, matched: usize| format!("TEXT_{min_count}_{limit}_{read}_{matched}");
        // The pattern for the rest of the string from a state, or `None` if the limits can no longer be met.
        let rest = |read: u64, matched: usize| {
            let upper_bound = match max_count {
                Some(max_count) => max_count.checked_sub(read).map(|remaining| remaining.to_string()),
                None => Some(String::new()),
            };
            let free = upper_bound.map(|bound| format!("/(?s:.{{0,{bound}}})/ {}", quoted(end)));
            // `start` is the length of the string if `end` has really begun.
            match read - matched as u64 {
                start if start < min_count => (read <= limit && matched < end_chars.len()).then(|| name(read, matched)),
                start if start <= limit && matched > 0 => {
                    let others = free.map_or(String::new(), |free| format!(" | {free}"));
                    Some(format!("({}{others})", quoted(&String::from_iter(&end_chars[matched..]))))
                }
                _ => free,
            }
        };
        if self.written_lengths.insert((min_count, max_count)) {
            for start in 0..min_count {
                for matched in 0..end_chars.len() {
                    let read = start + matched as u64;
                    if read > limit {
                        continue;
                    }
                    let escaped = |index: usize| format!("\\x{{{:x}}}", end_chars[index] as u32);
                    let first = escaped(0);
                    let next = escaped(matched);
                    // Each transition is a class of characters, and how much of `end` is matched after one of them.
                    let transitions = [(format!("[^{first}{next}]"), 0), (first, 1), (next, matched + 1)];
                    let mut alternatives = Vec::new();
                    for (class, matched) in transitions {
                        if let Some(rest) = rest(read + 1, matched) {
                            alternatives.push(format!("/{class}/ {rest}"));
                        }
                    }
                    self.rules += &format!("{}: {}\n", name(read, matched), alternatives.join(" | "));
                }
            }
        }
        rest(0, 0).unwrap_or_default()
    }
}
