//! Writes the rules for the keys of JSON objects, from after their opening quote.
//!
//! If a schema has many keys, each is split into several lexemes, so that the parser chooses among a few at a time. The
//! lexer never backtracks, so all keys are split at the same prefixes, even those that the schema does not declare.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{lark::LarkWriter, string::Escapes};
use crate::schema::all_within;

/// Keys are split only if a schema has more than this many.
const MAX_UNSPLIT_KEYS: usize = 128;

/// The most keys that may share the prefix before their last lexeme.
const MAX_BRANCHES: usize = 16;

/// A radix tree of the prefixes at which keys are split.
#[derive(Default)]
pub(super) struct KeyTrie {
    /// Each edge's prefix and subtree, by the first character of the prefix.
    branches: BTreeMap<char, (String, KeyTrie)>,
    /// The rule for any key from here on, once it is written.
    any_key: Option<String>,
}

impl KeyTrie {
    /// The tree for a schema's keys. It is empty if the schema has `patternProperties` or `propertyNames`, since a
    /// pattern cannot be split.
    pub fn of(schema: &Value) -> Self {
        let declared = all_within(schema).filter_map(|value| value["properties"].as_object());
        let keys = BTreeSet::from_iter(declared.flat_map(|declared| declared.keys()));
        let has_patterns =
            |value: &Value| ["patternProperties", "propertyNames"].iter().any(|&key| value.get(key).is_some());
        if keys.len() <= MAX_UNSPLIT_KEYS || all_within(schema).any(has_patterns) {
            return Self::default();
        }
        Self::from_sorted(&Vec::from_iter(keys.into_iter().map(String::as_str)))
    }

    /// Builds the tree from sorted keys.
    fn from_sorted(keys: &[&str]) -> Self {
        let mut tree = Self::default();
        if keys.len() <= MAX_BRANCHES {
            return tree;
        }
        for group in keys.chunk_by(|one, other| one.chars().next() == other.chars().next()) {
            let [first, .., last] = group else { continue };
            let shared = first.chars().zip(last.chars()).take_while(|(one, other)| one == other);
            let prefix = String::from_iter(shared.map(|(character, _)| character));
            let subtree = Self::from_sorted(&Vec::from_iter(group.iter().map(|key| &key[prefix.len()..])));
            if let Some(first) = prefix.chars().next() {
                tree.branches.insert(first, (prefix, subtree));
            }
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

    /// The rules for the lexemes of a declared key. The last has the closing quote.
    pub fn declared(&self, writer: &mut LarkWriter, mut key: &str, escapes: Escapes) -> Vec<String> {
        let mut lexemes = Vec::new();
        let mut tree = self;
        while let Some((first, rest)) = tree.step(key) {
            let (prefix, inner) = &tree.branches[&first];
            let characters = writer.characters(prefix, escapes);
            lexemes.push(writer.lexeme(&characters));
            tree = inner;
            key = rest;
        }
        let rest = writer.prefix_tree(vec![key], escapes);
        lexemes.push(writer.lexeme(&rest));
        lexemes
    }

    /// The rule for a key that matches the terminal `any` and is none of `declared`.
    /// Unless the tree is empty, `any` must match every key.
    pub fn additional(&mut self, writer: &mut LarkWriter, any: &str, declared: &[&str], escapes: Escapes) -> String {
        let is_any_key = declared.is_empty() && !self.is_empty();
        if let Some(rule) = self.any_key.as_ref().filter(|_| is_any_key) {
            return rule.clone();
        }
        let mut unsplit = Vec::new();
        let mut rests = BTreeMap::<char, Vec<&str>>::new();
        for &key in declared {
            match self.step(key) {
                Some((first, rest)) => rests.entry(first).or_default().push(rest),
                None => unsplit.push(key),
            }
        }
        let mut bodies = Vec::new();
        let mut prefixes = Vec::new();
        for (first, (prefix, inner)) in &mut self.branches {
            let characters = writer.characters(prefix, escapes);
            let rest = inner.additional(writer, any, &rests.remove(first).unwrap_or_default(), escapes);
            bodies.push(format!("{} {rest}", writer.lexeme(&characters)));
            prefixes.push(characters);
        }
        let mut other = any.to_owned();
        if !prefixes.is_empty() {
            other += &format!(" & ~(({}) {any})", prefixes.join(" | "));
        }
        if !unsplit.is_empty() {
            other += &format!(" & ~({})", writer.prefix_tree(unsplit, escapes));
        }
        bodies.push(writer.lexeme(&other));
        let rule = writer.rule(&bodies.join(" | "));
        if is_any_key {
            self.any_key = Some(rule.clone());
        }
        rule
    }
}
