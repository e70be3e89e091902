//! Writes the rules for a grammar that a user gave: for an answer, or for the input of a custom tool.

use std::collections::HashMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{
    lark::{LarkWriter, quoted, repeated},
    string::Escapes,
};
use crate::bnf::{Expr, Grammar};

impl LarkWriter {
    /// The rule for a text that follows the grammar, with `quote` on both sides.
    ///
    /// A regular grammar is one lexeme, if it is within the limits of a pattern. In any other,
    /// each character is a lexeme, since the lexer never backtracks.
    pub(super) fn user_grammar(&mut self, grammar: &Grammar, quote: &str, escapes: Escapes) -> String {
        let quote = quoted(quote);
        if let Some(text) = grammar.as_regex().and_then(|regex| self.whole_match(&regex, escapes).ok()) {
            return self.lexeme(&format!("{quote} {text} {quote}"));
        }
        let names = HashMap::from_iter(grammar.0.named.keys().map(|name| (name.as_str(), self.name())));
        for (name, body) in &grammar.0.named {
            let body = self.by_characters(body, &names, escapes);
            self.define(&names[name.as_str()], &body);
        }
        let start = self.by_characters(&grammar.0.start, &names, escapes);
        self.rule(&format!("{quote} {start} {quote}"))
    }

    /// The name of a rule for `expr`. `names` has our name for each of the grammar's rules.
    fn by_characters(&mut self, expr: &Expr, names: &HashMap<&str, String>, escapes: Escapes) -> String {
        let mut each =
            |parts: &[Expr]| Vec::from_iter(parts.iter().map(|part| self.by_characters(part, names, escapes)));
        let body = match expr {
            Expr::Rule(name) => return names[name.as_str()].clone(),
            Expr::Class(class) => self.class(class, escapes),
            Expr::Literal(text) => {
                let class = |character| Expr::Class(ClassUnicode::new([ClassUnicodeRange::new(character, character)]));
                each(&Vec::from_iter(text.chars().map(class))).join(" ")
            }
            Expr::Sequence(parts) => each(parts).join(" "),
            Expr::Choice(parts) => each(parts).join(" | "),
            Expr::Repeat { body, min, max } => {
                repeated(&self.by_characters(body, names, escapes), (*min).into(), max.map(u64::from))
            }
        };
        self.rule(if body.is_empty() { "\"\"" } else { &body })
    }
}
