//! Grammars as users write them: GBNF, Lark, a regular expression or a list of choices.
//!
//! All are read into one form, whose terminals are characters. So a grammar matches just what its rules spell, and a
//! lexer's longest match never hides an alternative.

mod parser;
mod regex;
mod tail_recursion;

use std::{collections::BTreeMap, sync::Arc};

use regex_syntax::hir::{Class, ClassUnicode, Hir, Repetition};
use serde_json::Value;
use tokenmill_core::{Field, Result, ensure, error};

use crate::quoting::quoted;

/// The most bytes of a grammar's text, or of all its choices.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// The most parts of a grammar. Each character of a literal and each range of a class is one.
const MAX_PARTS: usize = 1 << 19;

/// The deepest that rules are nested when a grammar is turned into one regular expression.
const MAX_INLINED_DEPTH: usize = 200;

/// A grammar that constrained decoding holds an answer to. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Grammar(pub(crate) Arc<Rules>);

#[derive(Debug)]
pub(crate) struct Rules {
    pub start: Expr,
    pub named: BTreeMap<String, Expr>,
}

/// The body of a rule, or a part of one.
#[derive(Clone, Debug)]
pub(crate) enum Expr {
    Literal(String),
    /// One character of a class.
    Class(ClassUnicode),
    Rule(String),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat {
        body: Box<Expr>,
        min: u32,
        max: Option<u32>,
    },
}

impl Grammar {
    /// Reads llama.cpp's GBNF, which starts at the rule `root`, or Lark, which starts at `start`.
    pub fn new(text: &str) -> Result<Self> {
        check_len(text.len())?;
        Self::checked(parser::parse(text.trim_start_matches('\u{feff}')))
    }

    /// The answer matches this regular expression from its start to its end.
    pub fn regex(pattern: &str) -> Result<Self> {
        Self::checked(regex::parse(pattern).map(Rules::of))
    }

    /// The answer is one of these texts.
    pub fn choice(choices: &[impl AsRef<str>]) -> Result<Self> {
        check_len(choices.iter().map(|choice| choice.as_ref().len() + 1).sum())?;
        ensure!(!choices.is_empty(), InvalidInput, "there is nothing to choose from; give at least one choice");
        let literals = choices.iter().map(|choice| Expr::Literal(choice.as_ref().to_owned()));
        Self::checked(Ok(Rules::of(Expr::Choice(literals.collect()))))
    }

    /// Reads the value of the schema keyword `x-grammar`, which has the `syntax` and the `definition` of OpenAI's
    /// custom tools.
    pub(crate) fn from_json(json: &Value) -> Result<Self> {
        match (json["syntax"].as_str(), json["definition"].as_str()) {
            (Some("lark"), Some(text)) => Self::new(text),
            (Some("regex"), Some(pattern)) => Self::regex(pattern),
            _ => Err(error!(InvalidInput, "a grammar needs a `definition`, and a `syntax` of lark or regex")),
        }
    }

    fn checked(rules: Result<Rules, String>) -> Result<Self> {
        let checked = rules.and_then(|rules| rules.check_names().map(|()| Self(Arc::new(rules))));
        checked.map_err(|problem| error!(InvalidInput, "the grammar {problem}").about(Field::Grammar))
    }

    /// The grammar as one regular expression, which is faster to follow. There is none if it is recursive or too large.
    pub(crate) fn as_regex(&self) -> Option<Hir> {
        let mut parts_left = MAX_PARTS;
        self.0.inline(&self.0.start, 0, &mut parts_left)
    }
}

fn check_len(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_SOURCE_BYTES, InvalidInput, "the grammar is over the limit of 256 KiB; shorten it");
    Ok(())
}

impl Rules {
    fn of(start: Expr) -> Self {
        Self { start, named: BTreeMap::new() }
    }

    fn check_names(&self) -> Result<(), String> {
        for part in self.named.values().chain([&self.start]).flat_map(Expr::parts) {
            if let Expr::Rule(name) = part
                && !self.named.contains_key(name)
            {
                return Err(format!("has no rule `{}`; define it", quoted(name)));
            }
        }
        Ok(())
    }

    fn inline(&self, expr: &Expr, depth: usize, parts_left: &mut usize) -> Option<Hir> {
        *parts_left = parts_left.checked_sub(expr.own_size()).filter(|_| depth < MAX_INLINED_DEPTH)?;
        let mut inner = |expr: &Expr| self.inline(expr, depth + 1, parts_left);
        Some(match expr {
            Expr::Literal(text) => Hir::literal(text.as_bytes()),
            Expr::Class(class) => Hir::class(Class::Unicode(class.clone())),
            Expr::Rule(name) => inner(&self.named[name])?,
            Expr::Sequence(parts) => Hir::concat(parts.iter().map(inner).collect::<Option<_>>()?),
            Expr::Choice(parts) => Hir::alternation(parts.iter().map(inner).collect::<Option<_>>()?),
            &Expr::Repeat { ref body, min, max } => {
                Hir::repetition(Repetition { min, max, greedy: true, sub: inner(body)?.into() })
            }
        })
    }
}

impl Expr {
    fn repeated(self, min: u32, max: Option<u32>) -> Self {
        Self::Repeat { body: self.into(), min, max }
    }

    /// Itself and all that is inside it, without following rules.
    fn parts(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let part = pending.pop()?;
            match part {
                Self::Sequence(inner) | Self::Choice(inner) => pending.extend(inner),
                Self::Repeat { body, .. } => pending.push(body),
                Self::Literal(_) | Self::Class(_) | Self::Rule(_) => {}
            }
            Some(part)
        })
    }

    /// What it counts towards [`MAX_PARTS`], without what is inside it.
    fn own_size(&self) -> usize {
        1 + match self {
            Self::Literal(text) => text.len(),
            Self::Class(class) => class.ranges().len(),
            _ => 0,
        }
    }
}
