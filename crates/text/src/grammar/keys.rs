//! Writes the rules for the keys of JSON objects, from after their opening quote.
//!
//! If a schema has many keys, each is split into several lexemes, so that the parser chooses among a few at a time. The
//! lexer never backtracks, so all keys are split at the same prefixes, even those that the schema does not list.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{lark::LarkWriter, string::Escapes};
use crate::schema::all_within;

/// The keys of a schema with at most this many are not split.
const MAX_WHOLE: usize = 128;

/// The most keys that may share the prefix before their last piece.
const MAX_BRANCHES: usize = 16;

/// A radix tree of the prefixes at which keys are cut.
#[derive(Default)]
pub(super) struct Prefixes {
    /// Each prefix and those that go on from it, by its first character.
    branches: BTreeMap<char, (String, Prefixes)>,
    /// The rule for any key from here on, once it is written.
    any_key: Option<String>,
}

impl Prefixes {
    /// A pattern cannot be cut, so there are none for a schema with `patternProperties`.
    pub fn of(schema: &Value) -> Self {
        let listed = all_within(schema).filter_map(|value| value["properties"].as_object());
        let keys = BTreeSet::from_iter(listed.flat_map(|listed| listed.keys()));
        if keys.len() <= MAX_WHOLE || all_within(schema).any(|value| value.get("patternProperties").is_some()) {
            return Self::default();
        }
        Self::among(&Vec::from_iter(keys.into_iter().map(String::as_str)))
    }

    /// The keys are sorted.
    fn among(keys: &[&str]) -> Self {
        let mut tree = Self::default();
        if keys.len() <= MAX_BRANCHES {
            return tree;
        }
        for alike in keys.chunk_by(|one, other| one.chars().next() == other.chars().next()) {
            let [first, .., last] = alike else { continue };
            let shared = first.chars().zip(last.chars()).take_while(|(one, other)| one == other);
            let prefix = String::from_iter(shared.map(|(character, _)| character));
            let rests = Self::among(&Vec::from_iter(alike.iter().map(|key| &key[prefix.len()..])));
            tree.branches.extend(prefix.chars().next().map(|first| (first, (prefix.clone(), rests))));
        }
        tree
    }

    pub fn is_empty(&self) -> bool {
        self.branches.is_empty()
    }

    /// The branch that a key takes, and what is left of the key after it.
    fn step<'a>(&self, key: &'a str) -> Option<(char, &'a str)> {
        let first = key.chars().next()?;
        Some((first, key.strip_prefix(&self.branches.get(&first)?.0)?))
    }

    /// The rules for the pieces of a key. The last has the closing quote.
    pub fn listed(&self, writer: &mut LarkWriter, mut key: &str, escapes: Escapes) -> Vec<String> {
        let mut pieces = Vec::new();
        let mut tree = self;
        while let Some((first, rest)) = tree.step(key) {
            let (prefix, inner) = &tree.branches[&first];
            let characters = writer.characters(prefix, escapes);
            pieces.push(writer.lexeme(&characters));
            tree = inner;
            key = rest;
        }
        let rest = writer.prefix_tree(vec![key], escapes);
        pieces.push(writer.lexeme(&rest));
        pieces
    }

    /// The rule for a key that matches the terminal `any` and is none of `listed`.
    /// If there are prefixes, `any` must match every key.
    pub fn unlisted(&mut self, writer: &mut LarkWriter, any: &str, listed: &[&str]) -> String {
        let is_any_key = listed.is_empty() && !self.is_empty();
        if let Some(rule) = self.any_key.as_ref().filter(|_| is_any_key) {
            return rule.clone();
        }
        let mut whole = Vec::new();
        let mut rests = BTreeMap::<char, Vec<&str>>::new();
        for &key in listed {
            match self.step(key) {
                Some((first, rest)) => rests.entry(first).or_default().push(rest),
                None => whole.push(key),
            }
        }
        let mut bodies = Vec::new();
        let mut prefixes = Vec::new();
        for (first, (prefix, inner)) in &mut self.branches {
            let characters = writer.characters(prefix, Escapes::All);
            let rest = inner.unlisted(writer, any, &rests.remove(first).unwrap_or_default());
            bodies.push(format!("{} {rest}", writer.lexeme(&characters)));
            prefixes.push(characters);
        }
        let mut other = any.to_owned();
        if !prefixes.is_empty() {
            other += &format!(" & ~(({}) {any})", prefixes.join(" | "));
        }
        if !whole.is_empty() {
            other += &format!(" & ~({})", writer.prefix_tree(whole, Escapes::All));
        }
        bodies.push(writer.lexeme(&other));
        let rule = writer.rule(&bodies.join(" | "));
        if is_any_key {
            self.any_key = Some(rule.clone());
        }
        rule
    }
}
