//! Writes the rules for a value that follows a schema.
//!
//! llguidance's own rules for JSON have one order of keys and one spelling of most strings and numbers. A model that wants
//! another is steered into a different value.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{
    lark::{Writer, fixed, quoted, repeated},
    members::{Member, Members, Punctuation},
    normal::{Document, Expander, Form, Term},
    number::Numbers,
    string::{Escapes, Patterns, Strings},
};
use crate::tools::{Text, terse::kinds};

/// Lark counts repetitions in 32 bits, and no context holds this many items or characters.
pub(super) const MAX_REPEATS: u64 = 1 << 30;

/// The most values that may have a rule of their own in one schema.
const MAX_RULES: usize = 100_000;

/// A key of Gemma 4's that the schema does not list, with its colon.
const BARE_KEY: &str = r#"/[^\s:,{}<"][^:,{}<\n]*:/"#;

/// How a value is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation<'a> {
    /// JSON with its keys in the schema's order, and its integers as digits alone.
    Answer,
    /// JSON in any order and spelling.
    Arguments,
    /// Gemma 4's notation, with this mark around its strings.
    Terse(&'a str),
}

/// Returns the rule for a schema that has been prepared and checked.
pub(super) fn write(writer: &mut Writer, schema: Value, notation: Notation) -> Result<String, String> {
    let document = Document::new(schema)?;
    let (root, expander) = document.open()?;
    let mut compiler = Compiler { writer, notation, expander, rules: HashMap::new(), patterns: Patterns::default() };
    compiler.value(vec![Term::Schema(root)])?.ok_or_else(|| "no value fits it".into())
}

struct Compiler<'a> {
    writer: &'a mut Writer,
    notation: Notation<'a>,
    expander: Expander<'a>,
    /// The rule for each list of forms, or none if no value fits them.
    rules: HashMap<Vec<Vec<*const Value>>, Option<String>>,
    patterns: Patterns,
}

/// Whether a form allows a type. `number` stands for integers too.
fn allows(form: &Form, kind: &str) -> bool {
    let has_kind = |value: &Value| match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(_) => kind == "number",
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    };
    let lists_kind = |schema| {
        let kinds = kinds(schema).unwrap_or_default();
        kinds.contains(&kind) || (kind == "number" && kinds.contains(&"integer"))
    };
    form.constant().is_none_or(has_kind) && form.schemas().all(lists_kind)
}

/// The schemas of an array's first items, and the schema of the others. Older drafts name them otherwise.
fn item_schemas(schema: &Value) -> (&[Value], Option<&Value>) {
    match schema["items"].as_array() {
        Some(first) => (first, schema.get("additionalItems")),
        None => (schema["prefixItems"].as_array().map_or(&[], Vec::as_slice), schema.get("items")),
    }
}

impl<'a> Compiler<'a> {
    /// The rule for a value for which all the terms hold, unless there is no such value.
    fn value(&mut self, terms: Vec<Term<'a>>) -> Result<Option<String>, String> {
        let forms = self.expander.all_of(terms)?;
        let key = Vec::from_iter(forms.iter().map(|form| form.0.iter().map(Term::address).collect()));
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        if self.rules.len() >= MAX_RULES {
            return Err("it describes too many values".into());
        }
        // The name comes first, since a schema may refer to itself.
        let name = self.writer.name();
        self.rules.insert(key.clone(), Some(name.clone()));
        let mut bodies = self.scalars(&forms)?;
        for form in &forms {
            if allows(form, "array") {
                bodies.extend(self.array(form)?);
            }
            if allows(form, "object") {
                bodies.extend(self.object(form)?);
            }
        }
        if bodies.is_empty() {
            self.writer.define(&name, "NEVER");
            self.rules.insert(key, None);
            return Ok(None);
        }
        self.writer.define(&name, &bodies.join(" | "));
        Ok(Some(name))
    }

    /// The bodies of rules for all the forms' values that are neither arrays nor objects.
    fn scalars(&mut self, forms: &[Form<'a>]) -> Result<Vec<String>, String> {
        let mut bodies = Vec::new();
        for word in [Value::Null, Value::Bool(true), Value::Bool(false)] {
            let kind = if word.is_null() { "null" } else { "boolean" };
            if forms.iter().any(|form| allows(form, kind) && form.constant().is_none_or(|value| *value == word)) {
                bodies.push(quoted(&word.to_string()));
            }
        }
        let numbers = forms.iter().filter(|form| allows(form, "number"));
        let numbers = Vec::from_iter(numbers.filter_map(|form| Numbers::of(form, self.notation == Notation::Answer)));
        bodies.extend(self.writer.numbers(&numbers));

        let mut constants = Vec::new();
        let mut described = Vec::new();
        for form in forms.iter().filter(|form| allows(form, "string")) {
            let strings = Strings::of(form);
            match form.constant().and_then(Value::as_str) {
                Some(text) if strings.contains(text, &mut self.patterns)? => constants.push(text),
                None if !strings.is_empty() => described.push(strings),
                _ => {}
            }
        }
        if let Notation::Terse(quote) = self.notation {
            if !constants.is_empty() || !described.is_empty() {
                let texts = Vec::from_iter(described.iter().map(Strings::as_bare_text));
                let exact = constants.iter().map(|text| format!("{text}{quote}"));
                bodies.push(fixed(quote) + &self.writer.bare_text(&texts, exact, quote));
            }
            return Ok(bodies);
        }
        if !constants.is_empty() {
            bodies.push(self.writer.string_among(constants, self.escapes()));
        }
        for strings in &described {
            bodies.push(self.writer.strings(strings, self.escapes())?);
        }
        Ok(bodies)
    }

    fn escapes(&self) -> Escapes {
        if self.notation == Notation::Answer { Escapes::Usual } else { Escapes::All }
    }

    /// What may stand between two tokens.
    fn space(&self) -> &'static str {
        if matches!(self.notation, Notation::Terse(_)) { "" } else { "WS?" }
    }

    fn array(&mut self, form: &Form<'a>) -> Result<Option<String>, String> {
        let constant = form.constant().and_then(Value::as_array);
        let len = constant.map(|items| items.len() as u64);
        let fewest = form.fewest("minItems").max(len.unwrap_or(0));
        let mut most = form.most("maxItems").into_iter().chain(len).min().filter(|&most| most < MAX_REPEATS);

        // Each of the first items has a rule, and the last of those rules also serves for all later items.
        let prefixes = form.schemas().map(|schema| item_schemas(schema).0.len());
        let distinct = prefixes.chain(constant.map(Vec::len)).max().unwrap_or(0) + 1;
        let mut items = Vec::new();
        for index in (0..distinct).take(most.map_or(usize::MAX, |most| most as usize)) {
            let schemas = form.schemas().map(item_schemas).filter_map(|(first, rest)| first.get(index).or(rest));
            let own = constant.and_then(|items| items.get(index)).map(Term::Const);
            match self.value(schemas.map(Term::Schema).chain(own).collect())? {
                Some(rule) => items.push(rule),
                None => {
                    most = Some(index as u64);
                    break;
                }
            }
        }
        if most.is_some_and(|most| most < fewest) {
            return Ok(None);
        }

        let space = self.space();
        let comma = format!(r#"{space} "," {space}"#);
        let empty = format!(r#""[" {space} "]""#);
        let Some(last) = items.last() else { return Ok(Some(empty)) };
        let written = items.len() as u64;
        let mut rest =
            repeated(&format!("{comma} {last}"), fewest.saturating_sub(written), most.map(|most| most - written));
        for (index, item) in items.iter().enumerate().skip(1).rev() {
            let optional = if index as u64 >= fewest { "?" } else { "" };
            rest = self.writer.rule(&format!("{comma} {item} {rest}")) + optional;
        }
        let filled = format!(r#""[" {space} {} {rest} {space} "]""#, items[0]);
        Ok(Some(if fewest == 0 { format!("{empty} | {filled}") } else { filled }))
    }

    fn object(&mut self, form: &Form<'a>) -> Result<Option<String>, String> {
        let constant = form.constant().and_then(Value::as_object);
        let constant_keys = constant.into_iter().flat_map(|fields| fields.keys()).map(String::as_str);
        let required = form.values("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let required = Vec::from_iter(constant_keys.chain(required));
        let listed = form.values("properties").filter_map(Value::as_object).flat_map(|listed| listed.keys());
        let mut seen = HashSet::new();
        let keys = listed.map(String::as_str).chain(required.iter().copied());
        let keys = Vec::from_iter(keys.filter(|&key| seen.insert(key)));
        let required = HashSet::<&str>::from_iter(required);

        let mut members =
            Members { fewest: form.fewest("minProperties"), most: form.most("maxProperties"), ..Members::default() };
        for &key in &keys {
            let is_required = required.contains(key);
            match self.property(form, key)? {
                Some(value) => {
                    let key = self.listed_key(key);
                    members.listed.push(Member { rule: self.writer.rule(&format!("{key} {value}")), is_required });
                }
                None if is_required => return Ok(None),
                None => {}
            }
        }
        if constant.is_none() {
            members.unlisted = self.unlisted_member(form, keys)?;
        }
        if !members.is_satisfiable() {
            return Ok(None);
        }

        let space = self.space();
        let close = format!(r#"{space} "}}""#);
        let punctuation = Punctuation {
            first: space.into(),
            next: format!(r#"{space} "," {space}"#),
            last: close.clone(),
            empty: close,
        };
        let members = match self.notation {
            Notation::Answer => members.in_order(self.writer, &punctuation),
            _ => members.in_any_order(self.writer, &punctuation)?,
        };
        Ok(Some(format!(r#""{{" {members}"#)))
    }

    /// The rule for the value of a key that the form names.
    fn property(&mut self, form: &Form<'a>, key: &str) -> Result<Option<String>, String> {
        let mut terms = Vec::new();
        if let Some(constant) = form.constant() {
            let Some(value) = constant.get(key) else { return Ok(None) };
            terms.push(Term::Const(value));
        }
        for schema in form.schemas() {
            let mut own = Vec::from_iter(schema["properties"].get(key));
            for (pattern, inner) in schema["patternProperties"].as_object().into_iter().flatten() {
                if self.patterns.is_found(pattern, key)? {
                    own.push(inner);
                }
            }
            if own.is_empty() {
                own.extend(schema.get("additionalProperties"));
            }
            terms.extend(own.into_iter().map(Term::Schema));
        }
        self.value(terms)
    }

    /// A key with its colon.
    fn listed_key(&mut self, key: &str) -> String {
        match self.notation {
            Notation::Terse(_) => quoted(&format!("{key}:")),
            _ => format!(r#"{} WS? ":" WS?"#, self.writer.string_among(vec![key], self.escapes())),
        }
    }

    /// The rule for a member whose key is none of `listed`, if there can be one.
    fn unlisted_member(&mut self, form: &Form<'a>, listed: Vec<&str>) -> Result<Option<String>, String> {
        let patterns = form.values("patternProperties").filter_map(Value::as_object).flat_map(|named| named.keys());
        let mut patterns = Vec::from_iter(patterns.map(String::as_str));
        patterns.sort_unstable();
        patterns.dedup();

        // The patterns are disjoint, so a key matches one of them or none.
        let mut bodies = Vec::new();
        for pattern in patterns.iter().copied().map(Some).chain([None]) {
            let schemas = form.schemas().filter_map(|schema| {
                let matched = pattern.and_then(|pattern| schema["patternProperties"].get(pattern));
                matched.or(schema.get("additionalProperties"))
            });
            let Some(value) = self.value(schemas.map(Term::Schema).collect())? else { continue };
            let key = match self.notation {
                // This notation is not used for an object that has both listed keys and others.
                Notation::Terse(quote) => {
                    let text = self.writer.bare_text(&[Text::Counted(0, None)], std::iter::empty(), quote);
                    format!(r#"({BARE_KEY} | {}{text} ":")"#, fixed(quote))
                }
                _ => format!(r#"{} WS? ":" WS?"#, self.unlisted_key(pattern, &patterns, &listed)?),
            };
            bodies.push(format!("{key} {value}"));
        }
        Ok((!bodies.is_empty()).then(|| self.writer.rule(&bodies.join(" | "))))
    }

    /// The terminal for a key that is not `listed`, and matches `pattern` or else none of the `patterns`.
    fn unlisted_key(&mut self, pattern: Option<&str>, patterns: &[&str], listed: &[&str]) -> Result<String, String> {
        let mut key = self.writer.strings(&Strings::matching(pattern), self.escapes())?;
        if !listed.is_empty() {
            key += &format!(" & ~{}", self.writer.string_among(listed.to_vec(), Escapes::All));
        }
        if pattern.is_none() {
            for &other in patterns {
                key += &format!(" & ~{}", self.writer.strings(&Strings::matching(Some(other)), Escapes::All)?);
            }
        }
        Ok(self.writer.terminal(&key))
    }
}
