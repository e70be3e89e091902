//! Parses GBNF and Lark. They differ in little but how a rule is introduced and how characters are written.
//!
//! Line breaks count as white space: a rule ends where the next one begins.

use std::collections::BTreeMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{Expr, MAX_PARTS, Rules, regex, tail_recursion::replace_by_repetition};
use crate::quoting::{brief, quoted};

/// The deepest that groups may be nested in one rule.
const MAX_NESTING: usize = 64;

/// The most marks of repetition in a row, as in `x{2}?`.
const MAX_REPEAT_MARKS: usize = 2;

/// The rule for all that Lark's `%ignore` allows between terminals. No name in a grammar can be spelled like this.
const IGNORED: &str = "%ignore";

/// An error completes the sentence "the grammar ...".
type Parsed<T> = Result<T, String>;

struct Parser<'a> {
    rest: &'a str,
    is_gbnf: bool,
    named: BTreeMap<String, Expr>,
    ignored: Vec<Expr>,
    /// The size of the regular expressions so far.
    parts: usize,
}

fn range(first: char, last: char) -> Parsed<ClassUnicodeRange> {
    let range = (first <= last).then(|| ClassUnicodeRange::new(first, last));
    range.ok_or_else(|| format!("has a range from {first:?} down to {last:?}; swap its ends"))
}

pub(super) fn parse(text: &str) -> Parsed<Rules> {
    let mut parser = Parser { rest: text, is_gbnf: true, named: BTreeMap::new(), ignored: Vec::new(), parts: 0 };
    parser.is_gbnf = parser.rule_head().is_some();
    while !parser.peek().is_empty() {
        parser.statement().map_err(|problem| {
            let line = 1 + text[..text.len() - parser.rest.len()].matches('\n').count();
            format!("{problem} (line {line})")
        })?;
    }
    let start = Expr::Rule(if parser.is_gbnf { "root" } else { "start" }.into());
    let mut rules = Rules { start, named: parser.named };
    if !parser.ignored.is_empty() {
        allow_ignored(&mut rules, parser.ignored);
    }
    for (name, body) in &mut rules.named {
        replace_by_repetition(name, body);
    }
    Ok(rules)
}

/// Splits a name off the start of a text. It is empty if there is none.
fn split_name(text: &str) -> (&str, &str) {
    let is_in_name = |&(at, character): &(usize, char)| {
        character.is_ascii_alphanumeric() || character == '_' || (character == '-' && !text[at..].starts_with("->"))
    };
    text.split_at(text.char_indices().take_while(is_in_name).count())
}

impl<'a> Parser<'a> {
    /// Skips white space and comments, and returns what follows.
    fn peek(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        // In Lark, a backslash at the end of a line continues it.
        while ["#", "//", "\\\n", "\\\r"].iter().any(|start| self.rest.starts_with(start)) {
            self.rest = self.rest.trim_start_matches(|character| !matches!(character, '\r' | '\n')).trim_start();
        }
        self.rest
    }

    fn take(&mut self, text: &str) -> bool {
        self.peek();
        self.take_adjacent(text)
    }

    /// As [`Self::take`], where white space counts.
    fn take_adjacent(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).inspect(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.take(text) { Ok(()) } else { Err(self.unexpected(&format!("`{text}`"))) }
    }

    fn unexpected(&mut self, wanted: &str) -> String {
        match String::from_iter(self.peek().chars().take(20)) {
            found if found.is_empty() => format!("ends where it needs {wanted}"),
            found => format!("has `{}` where it needs {wanted}", brief(&found)),
        }
    }

    fn name(&mut self) -> Parsed<&'a str> {
        let (name, rest) = split_name(self.peek());
        self.rest = rest;
        if name.is_empty() { Err(self.unexpected("a name")) } else { Ok(name) }
    }

    /// If a rule begins here, its name and the text after the `::=` or `:`.
    fn rule_head(&mut self) -> Option<(&'a str, &'a str)> {
        // Lark's marks and priorities shape its parse tree, and not what the grammar matches.
        let marks: &[char] = if self.is_gbnf { &[] } else { &['?', '!'] };
        let (name, rest) = split_name(self.peek().trim_start_matches(marks));
        let body = if self.is_gbnf {
            rest.trim_start().strip_prefix("::=")
        } else {
            rest.strip_prefix('.').map_or(rest, |priority| split_name(priority).1).trim_start().strip_prefix(':')
        };
        body.filter(|_| !name.is_empty()).map(|body| (name, body))
    }

    fn statement(&mut self) -> Parsed<()> {
        if let Some((name, body)) = self.rule_head() {
            self.rest = body;
            let body = self.alternatives(0)?;
            self.define(name, body)
        } else if !self.is_gbnf && self.take("%ignore") {
            let ignored = self.alternatives(0)?;
            self.ignored.push(ignored);
            Ok(())
        } else if !self.is_gbnf && self.take("%import") {
            self.import()
        } else if !self.is_gbnf && self.take("%") {
            Err(format!("has the directive `%{}`, which is not supported; remove it", quoted(self.name()?)))
        } else {
            Err(self.unexpected(if self.is_gbnf {
                "a rule, as in `name ::= ...`"
            } else {
                "a rule, as in `name: ...`"
            }))
        }
    }

    fn define(&mut self, name: &str, body: Expr) -> Parsed<()> {
        match self.named.insert(name.to_owned(), body) {
            None => Ok(()),
            Some(_) => Err(format!("defines `{}` twice; keep one", quoted(name))),
        }
    }

    /// `common.NAME`, with an optional `-> ALIAS`, or `common (NAME, NAME)`.
    fn import(&mut self) -> Parsed<()> {
        self.expect("common")?;
        let is_list = !self.take(".");
        if is_list {
            self.expect("(")?;
        }
        loop {
            let name = self.name()?;
            let pattern = regex::common_terminal(name)
                .ok_or_else(|| format!("imports `{}`, which `common` lacks; define it", quoted(name)))?;
            let alias = if self.take("->") { self.name()? } else { name };
            self.define(alias, regex::parse(&pattern)?)?;
            if !is_list || self.take(")") {
                return Ok(());
            }
            self.expect(",")?;
        }
    }

    fn alternatives(&mut self, depth: usize) -> Parsed<Expr> {
        let mut alternatives = vec![self.sequence(depth)?];
        while self.take("|") {
            alternatives.push(self.sequence(depth)?);
        }
        Ok(if alternatives.len() == 1 { alternatives.remove(0) } else { Expr::Choice(alternatives) })
    }

    fn sequence(&mut self, depth: usize) -> Parsed<Expr> {
        let mut parts = Vec::new();
        while !self.peek().is_empty() && !self.rest.starts_with(['|', ')', ']', '%']) && self.rule_head().is_none() {
            if !self.is_gbnf && self.take("->") {
                self.name()?;
            } else {
                parts.push(self.repeated_atom(depth)?);
            }
        }
        Ok(if parts.len() == 1 { parts.remove(0) } else { Expr::Sequence(parts) })
    }

    fn repeated_atom(&mut self, depth: usize) -> Parsed<Expr> {
        if depth > MAX_NESTING {
            return Err(format!("is nested more than {MAX_NESTING} deep; split the rule"));
        }
        let mut atom = self.atom(depth)?;
        for _ in 0..MAX_REPEAT_MARKS {
            match self.repetition()? {
                Some((min, Some(max))) if max < min => {
                    return Err(format!("repeats from {min} to {max} times; swap them"));
                }
                Some((min, max)) => atom = atom.repeated(min, max),
                None => break,
            }
        }
        Ok(atom)
    }

    /// The least and the most repetitions that the next mark allows, if there is such a mark.
    fn repetition(&mut self) -> Parsed<Option<(u32, Option<u32>)>> {
        let counts = if self.rule_head().is_some() {
            return Ok(None);
        } else if self.take("*") {
            (0, None)
        } else if self.take("+") {
            (1, None)
        } else if self.take("?") {
            (0, Some(1))
        } else if self.take("{") {
            let min = if self.peek().starts_with(',') { 0 } else { self.count()? };
            let is_range = self.take(",");
            let max = if !is_range {
                Some(min)
            } else if self.peek().starts_with('}') {
                None
            } else {
                Some(self.count()?)
            };
            self.expect("}")?;
            (min, max)
        } else if !self.is_gbnf && self.take("~") {
            let min = self.count()?;
            (min, Some(if self.take("..") { self.count()? } else { min }))
        } else {
            return Ok(None);
        };
        Ok(Some(counts))
    }

    fn count(&mut self) -> Parsed<u32> {
        let text = self.peek();
        let rest = text.trim_start_matches(|character: char| character.is_ascii_digit());
        let count: u16 = text[..text.len() - rest.len()].parse().map_err(|_| self.unexpected("a count up to 65535"))?;
        self.rest = rest;
        Ok(count.into())
    }

    fn atom(&mut self, depth: usize) -> Parsed<Expr> {
        if self.take("(") {
            let group = self.alternatives(depth + 1)?;
            self.expect(")").map(|()| group)
        } else if self.take("\"") {
            self.literal("\"")
        } else if !self.is_gbnf && self.take("'") {
            self.literal("'")
        } else if self.is_gbnf && self.take("[") {
            self.class()
        } else if self.is_gbnf && self.take(".") {
            Ok(Expr::Class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])))
        } else if self.take("[") {
            let optional = self.alternatives(depth + 1)?;
            self.expect("]").map(|()| optional.repeated(0, Some(1)))
        } else if !self.is_gbnf && self.take("/") {
            self.slashed_regex()
        } else if self.rest.starts_with('<') || self.rest.starts_with("!<") {
            Err("names a token in angle brackets, which is not supported; write its text in quotes".into())
        } else {
            self.name().map(|name| Expr::Rule(name.to_owned()))
        }
    }

    /// From after the opening quote. In Lark it may ignore case, or start a range such as `"a".."z"`.
    fn literal(&mut self, quote: &str) -> Parsed<Expr> {
        let text = self.text_to_quote(quote)?;
        if self.is_gbnf {
            Ok(Expr::Literal(text))
        } else if split_name(self.rest).0 == "i" && self.take_adjacent("i") {
            self.regex(&format!("(?i){}", regex_syntax::escape(&text)))
        } else if self.take("..") {
            self.expect(quote)?;
            match (text.parse(), self.text_to_quote(quote)?.parse()) {
                (Ok(first), Ok(last)) => Ok(Expr::Class(ClassUnicode::new([range(first, last)?]))),
                _ => Err("has a range whose ends are not single characters; correct it".into()),
            }
        } else {
            Ok(Expr::Literal(text))
        }
    }

    fn text_to_quote(&mut self, quote: &str) -> Parsed<String> {
        let mut text = String::new();
        while !self.take_adjacent(quote) {
            text.push(self.character()?);
        }
        Ok(text)
    }

    /// GBNF's class of characters, from after its opening bracket.
    fn class(&mut self) -> Parsed<Expr> {
        let is_negated = self.take_adjacent("^");
        let mut ranges = Vec::new();
        while !self.take_adjacent("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.take_adjacent("-");
            ranges.push(range(first, if is_range { self.character()? } else { first })?);
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        Ok(Expr::Class(class))
    }

    /// One character of a literal or a class, which may be escaped.
    fn character(&mut self) -> Parsed<char> {
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or("ends inside quotes or brackets; close them")?;
        let after_first = characters.as_str();
        self.rest = after_first;
        if first != '\\' {
            return Ok(first);
        }
        let escaped = characters.next();
        self.rest = characters.as_str();
        match escaped {
            Some('n') => Ok('\n'),
            Some('r') => Ok('\r'),
            Some('t') => Ok('\t'),
            Some('f') => Ok('\x0c'),
            Some('x') => self.code_point(2),
            Some('u') => self.code_point(4),
            Some('U') => self.code_point(8),
            Some(plain @ ('\\' | '"' | '\'')) => Ok(plain),
            Some(plain) if self.is_gbnf && plain.is_ascii_punctuation() => Ok(plain),
            // As in Python, the backslash of an unknown escape stands for itself.
            _ if !self.is_gbnf => {
                self.rest = after_first;
                Ok(first)
            }
            _ => Err(r"has an unknown escape; write a class such as `\d` as `[0-9]`".into()),
        }
    }

    fn code_point(&mut self, digits: usize) -> Parsed<char> {
        let parse = |(hex, rest)| Some((char::from_u32(u32::from_str_radix(hex, 16).ok()?)?, rest));
        let found = self.rest.split_at_checked(digits).and_then(parse);
        let (character, rest) =
            found.ok_or_else(|| self.unexpected(&format!("the {digits} hex digits of a character")))?;
        self.rest = rest;
        Ok(character)
    }

    /// Lark's regular expression and its flags, from after the opening slash.
    fn slashed_regex(&mut self) -> Parsed<Expr> {
        let mut is_escaped = false;
        let end = self.rest.find(|character| {
            let is_end = character == '/' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_end
        });
        let (pattern, rest) = self.rest.split_at(end.ok_or("ends inside a regular expression; close it with `/`")?);
        self.rest = rest[1..].trim_start_matches(['i', 'm', 's', 'u', 'x']);
        match &rest[1..rest.len() - self.rest.len()] {
            "" => self.regex(pattern),
            flags => self.regex(&format!("(?{flags}){pattern}")),
        }
    }

    /// A regular expression becomes a terminal with a name of its own, so that `%ignore` does not apply inside it.
    fn regex(&mut self, pattern: &str) -> Parsed<Expr> {
        let parsed = regex::parse_terminal(pattern)?;
        self.parts += parsed.parts().map(Expr::own_size).sum::<usize>();
        if self.parts > MAX_PARTS {
            return Err("has too many large classes of characters; name and reuse them".into());
        }
        let name = format!("REGEX/{}", self.named.len());
        self.named.insert(name.clone(), parsed);
        Ok(Expr::Rule(name))
    }
}

/// In Lark, a name in capitals is a terminal.
fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

/// Allows any number of the `ignored` terminals before each terminal of a rule, and at the end.
fn allow_ignored(rules: &mut Rules, ignored: Vec<Expr>) {
    for (_, body) in rules.named.iter_mut().filter(|(name, _)| !is_terminal(name)) {
        prefix_terminals(body);
    }
    rules.named.insert(IGNORED.into(), Expr::Choice(ignored).repeated(0, None));
    rules.start = Expr::Sequence(vec![rules.start.clone(), Expr::Rule(IGNORED.into())]);
}

fn prefix_terminals(expr: &mut Expr) {
    match expr {
        Expr::Sequence(parts) | Expr::Choice(parts) => parts.iter_mut().for_each(prefix_terminals),
        Expr::Repeat { body, .. } => prefix_terminals(body),
        Expr::Rule(name) if !is_terminal(name) => {}
        terminal => *terminal = Expr::Sequence(vec![Expr::Rule(IGNORED.into()), terminal.clone()]),
    }
}
