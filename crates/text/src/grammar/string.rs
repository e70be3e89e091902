//! Writes the terminals for JSON strings. A schema constrains characters, each of which may be written literally or
//! escaped.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};
use serde_json::Value;

use super::{
    escapes::{CodeRange, escape_sequences},
    lark::{LarkWriter, quoted, repeated},
    normal_form::Clause,
    value::MAX_REPEATS,
};
use crate::{
    schema::{Lookaheads, SchemaFault, in_rust_syntax, pattern_of},
    tools::BareString,
};

/// The fuel for checking whether patterns match any string.
const PATTERN_FUEL: u64 = 100_000;

/// Which characters may be escaped where the schema dictates the text: in a key, an `enum` or a `pattern`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Escapes {
    All,
    /// All but ASCII letters and digits, `_`, `-`, `.` and the space. A model that has not seen the schema finds all
    /// the allowed tokens unlikely, so it could otherwise start a needless escape.
    Usual,
    /// All, in a Python string between single quotes. Double quotes, line feeds and tabs may stand for themselves.
    SingleQuoted,
    /// None, since the text is not in JSON.
    None,
}

impl Escapes {
    /// The quote around a string, as a Lark literal.
    pub fn quote(self) -> String {
        quoted(if self == Self::SingleQuoted { "'" } else { "\"" })
    }

    /// Every spelling between the same quotes.
    pub fn widest(self) -> Self {
        if self == Self::SingleQuoted { self } else { Self::All }
    }
}

fn is_never_escaped(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-' | '.' | ' ')
}

/// The strings that a clause describes.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct StringConstraints {
    min_length: u64,
    max_length: Option<u64>,
    /// Regular expressions, each of which must be found in the string.
    patterns: Vec<String>,
    /// Regular expressions, none of which may be found in it. They come from negative lookaheads.
    excluded: Vec<String>,
    /// A regular expression for its `format`, which is among the patterns too.
    format: Option<String>,
}

impl StringConstraints {
    pub fn of(clause: &Clause) -> Self {
        let formats = Vec::from_iter(clause.values("format").filter_map(pattern_of));
        let mut patterns = Vec::new();
        let mut excluded = Vec::new();
        for split in clause.values("pattern").filter_map(Value::as_str).map(Lookaheads::split) {
            patterns.extend(split.required);
            excluded.extend(split.excluded);
        }
        patterns.extend(formats.iter().map(|format| format!("^({format})$")));
        Self {
            min_length: clause.lower_limit("minLength").min(MAX_REPEATS),
            max_length: clause.upper_limit("maxLength").filter(|&max_length| max_length < MAX_REPEATS),
            patterns,
            excluded,
            format: formats.into_iter().next(),
        }
    }

    pub fn matching(pattern: Option<&str>) -> Self {
        Self { patterns: pattern.into_iter().map(str::to_owned).collect(), ..Self::default() }
    }

    /// The constraints that can be enforced in a notation that does not escape its strings.
    pub fn as_bare_text(&self) -> BareString {
        self.format.clone().map_or(BareString::Counted(self.min_length, self.max_length), BareString::Formatted)
    }

    pub fn contains(&self, text: &str, patterns: &mut PatternCache) -> Result<bool, SchemaFault> {
        for pattern in &self.patterns {
            if !patterns.is_match(pattern, text)? {
                return Ok(false);
            }
        }
        for pattern in &self.excluded {
            if patterns.is_match(pattern, text)? {
                return Ok(false);
            }
        }
        let len = text.chars().count() as u64;
        Ok(len >= self.min_length && self.max_length.is_none_or(|max_length| len <= max_length))
    }

    /// Whether there is known to be no such string.
    pub fn is_empty(&self) -> bool {
        if self.max_length.is_some_and(|max_length| max_length < self.min_length) {
            return true;
        }
        let excluded = self.excluded.iter().map(|pattern| RegexAst::Not(search(pattern).into()));
        let constraints =
            Vec::from_iter(self.patterns.iter().map(|pattern| search(pattern)).chain(excluded).chain(self.length()));
        constraints.len() > 1 && compile(&RegexAst::And(constraints)).is_ok_and(|mut regex| regex.always_empty())
    }

    /// A regular expression for the limits on the length, if there are any.
    fn length(&self) -> Option<RegexAst> {
        let max_length = self.max_length.map_or(String::new(), |max_length| max_length.to_string());
        self.has_length().then(|| RegexAst::Regex(format!("(?s:.{{{},{max_length}}})", self.min_length)))
    }

    fn has_length(&self) -> bool {
        self.min_length > 0 || self.max_length.is_some()
    }
}

fn search(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(in_rust_syntax(pattern))
}

/// Lowers each repetition at the start or end of a pattern to its minimum count. That changes no match, because any
/// text may come before and after an unanchored pattern.
fn trim_edge_repetitions(part: &Hir, edges: Edges) -> Hir {
    match part.kind() {
        HirKind::Capture(group) => trim_edge_repetitions(&group.sub, edges),
        HirKind::Alternation(parts) => {
            Hir::alternation(parts.iter().map(|part| trim_edge_repetitions(part, edges)).collect())
        }
        HirKind::Concat(parts) => {
            let each = parts
                .iter()
                .enumerate()
                .map(|(index, part)| trim_edge_repetitions(part, edges.of_part(index, parts.len())));
            Hir::concat(each.collect())
        }
        HirKind::Repetition(repetition) if edges.start || edges.end => {
            Hir::repetition(Repetition { max: Some(repetition.min), ..repetition.clone() })
        }
        _ => part.clone(),
    }
}

fn compile(regex: &RegexAst) -> Result<Regex, SchemaFault> {
    let mut builder = RegexBuilder::new();
    let compiled = builder.mk(regex).and_then(|regex| builder.to_regex_limited(regex, PATTERN_FUEL));
    compiled.map_err(|cause| format!("`pattern`: {cause}").into())
}

/// Patterns that have been compiled, to try them on keys and constants.
#[derive(Default)]
pub(super) struct PatternCache(HashMap<String, Regex>);

impl PatternCache {
    pub fn is_match(&mut self, pattern: &str, text: &str) -> Result<bool, SchemaFault> {
        let regex = match self.0.entry(pattern.to_owned()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(compile(&search(pattern))?),
        };
        Ok(regex.is_match(text))
    }
}

/// Whether a part of a pattern is at the pattern's start, and whether it is at its end. Any text may come there, unless
/// there is an anchor.
#[derive(Clone, Copy, Default)]
struct Edges {
    start: bool,
    end: bool,
}

impl Edges {
    const BOTH: Self = Self { start: true, end: true };

    /// The edges of one of `count` parts in a row.
    fn of_part(self, index: usize, count: usize) -> Self {
        Self { start: self.start && index == 0, end: self.end && index + 1 == count }
    }
}

impl LarkWriter {
    /// The terminal for the described strings, from after their opening quote.
    pub(super) fn strings(&mut self, strings: &StringConstraints, escapes: Escapes) -> Result<String, SchemaFault> {
        let key = (strings.clone(), escapes);
        if let Some(name) = self.described.get(&key) {
            return Ok(name.clone());
        }
        let mut contents = Vec::new();
        if strings.has_length() || strings.patterns.is_empty() {
            contents.push(repeated(&self.any_character(escapes), strings.min_length, strings.max_length));
        }
        let mut patterns = Vec::new();
        for pattern in &strings.patterns {
            let (terminal, regex) = self.search_for(pattern, escapes)?;
            contents.push(terminal);
            patterns.push(regex);
        }
        for pattern in &strings.excluded {
            let (terminal, regex) = self.search_for(pattern, escapes.widest())?;
            contents.push(format!("~{terminal}"));
            patterns.push(RegexAst::Not(regex.into()));
        }
        if contents.len() > 1 {
            self.pattern_budget.check_intersection(patterns, strings.length())?;
        }
        let name = self.terminal(&format!("({}) {}", contents.join(" & "), escapes.quote()));
        self.described.insert(key, name.clone());
        Ok(name)
    }

    /// The terminal for the texts in which a pattern is found, and the same as a regular expression over characters.
    fn search_for(&mut self, pattern: &str, escapes: Escapes) -> Result<(String, RegexAst), SchemaFault> {
        let parsed = regex_syntax::parse(&in_rust_syntax(pattern)).map_err(|cause| format!("`pattern`: {cause}"))?;
        let parsed = trim_edge_repetitions(&parsed, Edges::BOTH);
        let terminal = self.pattern(&parsed, Edges::BOTH, escapes)?;
        self.pattern_budget.check_repetitions(&parsed)?;
        Ok((terminal, RegexAst::SearchRegex(parsed.to_string())))
    }

    /// The terminal for the texts that match a regular expression from start to end.
    pub(super) fn whole_match(&mut self, regex: &Hir, escapes: Escapes) -> Result<String, SchemaFault> {
        let anchored = Hir::concat(vec![Hir::look(Look::Start), regex.clone(), Hir::look(Look::End)]);
        self.pattern_budget.check_repetitions(&anchored)?;
        self.pattern(regex, Edges::default(), escapes)
    }

    /// A terminal body for any of `texts`, which must not be empty, and a closing quote. It is written as a trie, so
    /// that the lexer does not track each text separately.
    pub(super) fn prefix_tree(&mut self, mut texts: Vec<&str>, escapes: Escapes) -> String {
        let mut shared = String::new();
        loop {
            let mut branches = BTreeMap::<Option<char>, Vec<&str>>::new();
            for text in texts {
                let mut rest = text.chars();
                branches.entry(rest.next()).or_default().push(rest.as_str());
            }
            if let (1, Some((&Some(next), rests))) = (branches.len(), branches.first_key_value()) {
                shared += &(self.character(next, escapes) + " ");
                texts = rests.clone();
                continue;
            }
            let branch = |(next, rests)| match next {
                Some(next) => format!("{} {}", self.character(next, escapes), self.prefix_tree(rests, escapes)),
                None => escapes.quote(),
            };
            let branches = Vec::from_iter(branches.into_iter().map(branch));
            return shared + &self.terminal(&branches.join(" | "));
        }
    }

    /// A terminal body for every spelling of a text.
    pub(super) fn characters(&mut self, text: &str, escapes: Escapes) -> String {
        if escapes == Escapes::None {
            return quoted(text);
        }
        text.chars().map(|character| self.character(character, escapes) + " ").collect()
    }

    fn character(&mut self, character: char, escapes: Escapes) -> String {
        if escapes == Escapes::Usual && is_never_escaped(character) {
            return format!("\"{character}\"");
        }
        self.class(&class_of([(character, character)]), escapes.widest())
    }

    fn any_character(&mut self, escapes: Escapes) -> String {
        self.class(&class_of([('\0', char::MAX)]), escapes.widest())
    }

    /// The terminal for one character of a class, in any of its spellings.
    pub(super) fn class(&mut self, class: &ClassUnicode, escapes: Escapes) -> String {
        let key = (ranges_of(class), escapes);
        if let Some(name) = self.classes.get(&key) {
            return name.clone();
        }
        let name = self.terminal(&spellings(class, escapes));
        self.classes.insert(key, name.clone());
        name
    }

    /// The terminal for the spellings of what a part of a pattern matches.
    fn pattern(&mut self, part: &Hir, edges: Edges, escapes: Escapes) -> Result<String, SchemaFault> {
        let mut open = edges;
        let body = match part.kind() {
            HirKind::Capture(group) => return self.pattern(&group.sub, edges, escapes),
            HirKind::Alternation(parts) => {
                let parts = parts.iter().map(|part| self.pattern(part, edges, escapes));
                let body = parts.collect::<Result<Vec<_>, _>>()?.join(" | ");
                return Ok(self.terminal(&body));
            }
            HirKind::Concat(parts) => {
                let mut body = String::new();
                for (index, part) in parts.iter().enumerate() {
                    body += &(self.pattern(part, edges.of_part(index, parts.len()), escapes)? + " ");
                }
                return Ok(self.terminal(&body));
            }
            // The schema's check has refused an anchor that is not at an edge.
            HirKind::Look(Look::Start) => {
                open.start = false;
                quoted("")
            }
            HirKind::Look(Look::End) => {
                open.end = false;
                quoted("")
            }
            HirKind::Look(_) => return Err("`pattern`: it looks around".into()),
            HirKind::Empty => quoted(""),
            HirKind::Literal(literal) => self.characters(&String::from_utf8_lossy(&literal.0), escapes),
            HirKind::Class(Class::Unicode(class)) => self.class(class, escapes),
            HirKind::Class(Class::Bytes(class)) => {
                self.class(&class.to_unicode_class().unwrap_or_else(ClassUnicode::empty), escapes)
            }
            HirKind::Repetition(repetition) => {
                let inner = self.pattern(&repetition.sub, Edges::default(), escapes)?;
                repeated(&inner, repetition.min.into(), repetition.max.map(u64::from))
            }
        };
        let mut padding = |is_open: bool| if is_open { self.any_character(escapes) + "*" } else { String::new() };
        let body = format!("{} {body} {}", padding(open.start), padding(open.end));
        Ok(self.terminal(&body))
    }
}

/// The body of a terminal for one character of a class.
fn spellings(class: &ClassUnicode, escapes: Escapes) -> String {
    let mut literal = class.clone();
    let mut escaped = ClassUnicode::empty();
    if escapes == Escapes::SingleQuoted {
        literal.difference(&class_of([('\0', '\x08'), ('\x0b', '\x1f'), ('\'', '\''), ('\\', '\\')]));
        escaped = class.clone();
    } else if escapes != Escapes::None {
        literal.difference(&class_of([('\0', '\x1f'), ('"', '"'), ('\\', '\\')]));
        escaped = class.clone();
    }
    if escapes == Escapes::Usual {
        escaped.difference(&class_of((' '..='z').filter(|&one| is_never_escaped(one)).map(|one| (one, one))));
    }
    let mut spellings = Vec::new();
    if !literal.ranges().is_empty() {
        let ranges = ranges_of(&literal).into_iter().map(|(first, last)| format!(r"\x{{{first:x}}}-\x{{{last:x}}}"));
        spellings.push(format!("[{}]", String::from_iter(ranges)));
    }
    if !escaped.ranges().is_empty() {
        spellings.push(format!(r"\\({})", escape_sequences(&ranges_of(&escaped)).join("|")));
    }
    if escapes == Escapes::SingleQuoted && class.iter().any(|range| (range.start()..=range.end()).contains(&'\'')) {
        spellings.push(r"\\'".into());
    }
    if spellings.is_empty() { "NEVER".into() } else { format!("/{}/", spellings.join("|")) }
}

fn ranges_of(class: &ClassUnicode) -> Vec<CodeRange> {
    class.iter().map(|range| (range.start().into(), range.end().into())).collect()
}

fn class_of(ranges: impl IntoIterator<Item = (char, char)>) -> ClassUnicode {
    ClassUnicode::new(ranges.into_iter().map(|(first, last)| ClassUnicodeRange::new(first, last)))
}
