//! Writes the grammar rules for a value that follows a schema.
//!
//! llguidance's own JSON rules allow one order of keys, and one way to write most strings and numbers. A model that
//! prefers another would be steered into a different value.

use std::{
    collections::{HashMap, HashSet},
    mem, ptr,
};

use serde_json::Value;

use super::{
    keys::KeyTrie,
    lark::{LarkWriter, fixed_text, quoted, repeated},
    members::{Member, Members, Punctuation},
    normal_form::{Clause, Document, Expander, Term, are_equal},
    number::NumberConstraints,
    string::{Escapes, PatternCache, StringConstraints},
};
use crate::{
    bnf::Grammar,
    schema::{GRAMMAR_KEYWORD, SchemaFault, allowed_types},
    tools::{BareString, python_args::LITERALS},
};

/// Lark counts repetitions in 32 bits, and no context holds this many items or characters.
pub(super) const MAX_REPEATS: u64 = 1 << 30;

/// The most values that may have a rule of their own in one schema.
const MAX_RULES: usize = 100_000;

/// The most keys and alternatives that may be open at one position in a value. The parser's work there is quadratic in
/// their number.
const MAX_FANOUT: usize = 16_384;

/// The greatest nesting depth of rules. They are written and compiled by recursion.
const MAX_DEPTH: usize = 10_000;
const TOO_DEEP: &str = "its values, optional items and optional properties lead to each other in too long a chain";

/// The most constants among which `uniqueItems` is enforced.
const MAX_UNIQUE_ITEMS: usize = 1024;

/// A key of Gemma 4's that the schema does not declare, with its colon.
const BARE_KEY: &str = r#"/[^\s:,{}<"][^:,{}<\n]*:/"#;

/// The name of a Python argument that the schema does not declare, with its equals sign.
const KEYWORD: &str = "/[A-Za-z0-9_.-]+=/";

/// How a value is written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation<'a> {
    /// JSON with its keys in the schema's order, and its integers as digits alone.
    Answer,
    /// JSON in any order and spelling.
    Arguments,
    /// Gemma 4's notation, with this marker around its strings.
    Gemma4(&'a str),
    /// The keyword arguments of a Python call. Their values are JSON, or Python's own spelling of it.
    Python,
}

/// Returns the rule for a schema that has been prepared and checked.
pub(super) fn write(writer: &mut LarkWriter, schema: Value, notation: Notation) -> Result<String, SchemaFault> {
    let prefixes = if notation == Notation::Answer { KeyTrie::of(&schema) } else { KeyTrie::default() };
    let document = Document::new(schema)?;
    let (root, expander) = document.open()?;
    let mut compiler = ValueCompiler {
        parts_before: writer.parts(),
        writer,
        notation,
        root,
        expander,
        prefixes,
        rules: HashMap::new(),
        patterns: PatternCache::default(),
        fanout: 0,
        depth: 0,
    };
    let rule = compiler.value(vec![Term::Schema(root)])?.ok_or("no value fits it")?;
    if writer.max_depth() > MAX_DEPTH { Err(TOO_DEEP.into()) } else { Ok(rule) }
}

struct ValueCompiler<'a> {
    writer: &'a mut LarkWriter,
    notation: Notation<'a>,
    root: &'a Value,
    expander: Expander<'a>,
    prefixes: KeyTrie,
    rules: HashMap<RuleKey, RuleState>,
    patterns: PatternCache,
    /// The most keys and alternatives that are open at once, in what has been written of the current rule.
    fanout: usize,
    /// How many properties and alternatives the writer had counted before this schema.
    parts_before: usize,
    /// How many rules are being written, each inside the last.
    depth: usize,
}

/// The terms that a rule is for, and the type that it is limited to, if any.
type RuleKey = (Vec<*const Value>, Option<&'static str>);

enum RuleState {
    /// The rule is being written. It has a name if it has turned out to refer to itself.
    InProgress(Option<String>),
    /// There is no rule if no value fits.
    Done { rule: Option<String>, fanout: usize },
}

/// A set of strings: some that are listed, and all that meet any of some constraints.
#[derive(Default)]
struct Strings<'a> {
    constants: Vec<&'a str>,
    described: Vec<StringConstraints>,
}

impl Strings<'_> {
    fn contains(&self, text: &str, patterns: &mut PatternCache) -> Result<bool, SchemaFault> {
        for strings in &self.described {
            if strings.contains(text, patterns)? {
                return Ok(true);
            }
        }
        Ok(self.constants.contains(&text))
    }
}

/// Whether a clause allows a type. `number` stands for integers too.
fn allows(clause: &Clause, kind: &str) -> bool {
    let has_kind = |value: &Value| match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(_) => kind == "number",
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    };
    let lists_kind = |schema| {
        let kinds = allowed_types(schema).unwrap_or_default();
        kinds.contains(&kind) || (kind == "number" && kinds.contains(&"integer"))
    };
    clause.constant().is_none_or(has_kind) && clause.schemas().all(lists_kind)
}

/// The schemas of an array's `prefixItems`, and that of its other items. Older drafts use different keywords.
fn item_schemas(schema: &Value) -> (&[Value], Option<&Value>) {
    match schema["items"].as_array() {
        Some(first) => (first, schema.get("additionalItems")),
        None => (schema["prefixItems"].as_array().map_or(&[], Vec::as_slice), schema.get("items")),
    }
}

impl<'a> ValueCompiler<'a> {
    /// The rule for a value for which all the terms hold, unless there is no such value.
    fn value(&mut self, terms: Vec<Term<'a>>) -> Result<Option<String>, SchemaFault> {
        let terms = Vec::from_iter(terms.into_iter().filter_map(|term| self.expander.resolve(term)));
        self.memoized((terms.iter().map(Term::address).collect(), None), |compiler| compiler.alternatives(terms))
    }

    /// Memoizes a rule: `write` gives its body, and is called only the first time that `key` is seen.
    fn memoized(
        &mut self,
        key: RuleKey,
        write: impl FnOnce(&mut Self) -> Result<Option<String>, SchemaFault>,
    ) -> Result<Option<String>, SchemaFault> {
        match self.rules.get_mut(&key) {
            Some(RuleState::InProgress(name)) => {
                return Ok(Some(name.get_or_insert_with(|| self.writer.name()).clone()));
            }
            Some(RuleState::Done { rule, fanout }) => {
                self.fanout = self.fanout.max(*fanout);
                return Ok(rule.clone());
            }
            None => {}
        }
        if self.rules.len() >= MAX_RULES {
            return Err("it describes too many values".into());
        }
        if self.depth >= MAX_DEPTH {
            return Err(TOO_DEEP.into());
        }
        self.rules.insert(key.clone(), RuleState::InProgress(None));
        let outer_fanout = mem::replace(&mut self.fanout, 1);
        self.depth += 1;
        let body = write(self)?;
        self.depth -= 1;
        let fanout = self.fanout;
        self.fanout = fanout.max(outer_fanout);

        let rule = match self.rules.remove(&key) {
            Some(RuleState::InProgress(Some(name))) => {
                self.writer.define(&name, body.as_deref().unwrap_or("never"));
                body.map(|_| name)
            }
            _ => body.map(|body| self.writer.rule(&body)),
        };
        self.rules.insert(key, RuleState::Done { rule: rule.clone(), fanout });
        Ok(rule)
    }

    /// The body of the rule for a value.
    fn alternatives(&mut self, terms: Vec<Term<'a>>) -> Result<Option<String>, SchemaFault> {
        // A shared enum keeps a rule of its own. If it were merged with the other branch, each use would repeat it.
        if let Some([one, other]) = self.expander.split_shared_enum(&terms) {
            let rules = [self.value(vec![Term::Schema(one)])?, self.value(vec![Term::Schema(other)])?];
            return Ok(rules.into_iter().flatten().reduce(|one, other| format!("{one} | {other}")));
        }
        let clauses = self.expander.all_of(terms)?;
        let scalars = self.scalars(&clauses)?;
        let mut rules = Vec::from_iter(scalars.iter().map(|body| self.writer.rule(body)));
        let mut fanout = rules.len();
        for clause in &clauses {
            for kind in ["array", "object"].into_iter().filter(|kind| allows(clause, kind)) {
                let write = if kind == "array" { Self::array } else { Self::object };
                let key = (clause.0.iter().map(Term::address).collect(), Some(kind));
                self.fanout = 0;
                rules.extend(self.memoized(key, |compiler| write(compiler, clause))?);
                fanout += self.fanout;
            }
        }
        self.writer.count_parts(rules.len().saturating_sub(1))?;
        // Alternatives may lead to the same rules, which are then open only once.
        self.fanout = fanout.min(self.writer.parts() - self.parts_before);
        if self.fanout > MAX_FANOUT {
            return Err(format!("over {MAX_FANOUT} properties and alternatives can come at one place in it").into());
        }
        Ok((!rules.is_empty()).then(|| rules.join(" | ")))
    }

    /// The bodies of rules for all the clauses' values that are neither arrays nor objects.
    fn scalars(&mut self, clauses: &[Clause<'a>]) -> Result<Vec<String>, SchemaFault> {
        let mut bodies = Vec::new();
        for word in [Value::Null, Value::Bool(true), Value::Bool(false)] {
            let kind = if word.is_null() { "null" } else { "boolean" };
            if clauses.iter().any(|clause| allows(clause, kind) && clause.constant().is_none_or(|value| *value == word))
            {
                let json = word.to_string();
                let python = LITERALS.iter().find(|(_, own)| *own == json && self.notation == Notation::Python);
                bodies.push(quoted(&json));
                bodies.extend(python.map(|(python, _)| quoted(python)));
            }
        }
        let numbers = clauses.iter().filter(|clause| allows(clause, "number"));
        let numbers = Vec::from_iter(
            numbers.filter_map(|clause| NumberConstraints::of(clause, self.notation == Notation::Answer)),
        );
        bodies.extend(self.writer.numbers(&numbers)?);

        let (by_grammar, others): (Vec<_>, Vec<_>) =
            clauses.iter().partition(|clause| clause.values(GRAMMAR_KEYWORD).next().is_some());
        for clause in by_grammar.into_iter().filter(|clause| allows(clause, "string")) {
            bodies.push(self.string_by_grammar(clause)?);
        }
        let Strings { constants, described } = self.strings_of(others)?;
        if let Notation::Gemma4(quote) = self.notation {
            if !constants.is_empty() || !described.is_empty() {
                let texts = Vec::from_iter(described.iter().map(StringConstraints::as_bare_text));
                let exact = constants.iter().map(|text| format!("{text}{quote}"));
                bodies.push(fixed_text(quote) + &self.writer.bare_text(&texts, exact, quote)?);
            }
            return Ok(bodies);
        }
        for &escapes in self.quotings() {
            let mut rests = Vec::new();
            if !constants.is_empty() {
                rests.push(self.writer.prefix_tree(constants.clone(), escapes));
            }
            for strings in &described {
                rests.push(self.writer.strings(strings, escapes)?);
            }
            bodies.extend(rests.iter().map(|rest| self.writer.terminal(&format!("{} {rest}", escapes.quote()))));
        }
        Ok(bodies)
    }

    /// The strings that any of the clauses allows.
    fn strings_of<'c>(&mut self, clauses: impl IntoIterator<Item = &'c Clause<'a>>) -> Result<Strings<'a>, SchemaFault>
    where
        'a: 'c,
    {
        let mut found = Strings::default();
        for clause in clauses.into_iter().filter(|clause| allows(clause, "string")) {
            let strings = StringConstraints::of(clause);
            match clause.constant().and_then(Value::as_str) {
                Some(text) if strings.contains(text, &mut self.patterns)? => found.constants.push(text),
                None if !strings.is_empty() => found.described.push(strings),
                _ => {}
            }
        }
        Ok(found)
    }

    /// The rule for a string that follows a grammar.
    fn string_by_grammar(&mut self, clause: &Clause<'a>) -> Result<String, SchemaFault> {
        let is_alone = clause.constant().is_none() && StringConstraints::of(clause) == StringConstraints::default();
        let (&[grammar], true) = (&Vec::from_iter(clause.values(GRAMMAR_KEYWORD))[..], is_alone) else {
            return Err(format!("`{GRAMMAR_KEYWORD}` stands beside other constraints on a string").into());
        };
        let grammar = Grammar::from_json(grammar).map_err(|cause| cause.to_string())?;
        let mut rules = vec![self.writer.user_grammar(&grammar, "\"", Escapes::All)];
        if self.notation == Notation::Python {
            rules.push(self.writer.user_grammar(&grammar, "'", Escapes::SingleQuoted));
        }
        Ok(rules.join(" | "))
    }

    /// The escapes of each way to quote a string.
    fn quotings(&self) -> &'static [Escapes] {
        match self.notation {
            Notation::Answer => &[Escapes::Usual],
            Notation::Python => &[Escapes::All, Escapes::SingleQuoted],
            _ => &[Escapes::All],
        }
    }

    /// Whether an object is written as the keyword arguments of a Python call.
    fn is_call(&self, clause: &Clause) -> bool {
        self.notation == Notation::Python && clause.schemas().any(|schema| ptr::eq(schema, self.root))
    }

    fn object_punctuation(&mut self, clause: &Clause) -> Punctuation {
        let patterns = match self.notation {
            _ if self.is_call(clause) => ["(_", "_,_", "_)", "(_)"],
            Notation::Gemma4(_) | Notation::Python => ["{_", "_,_", "_}", "{_}"],
            // A key's opening quote is a lexeme by itself, so that the parser does not open every key after each white
            // space.
            _ => ["{_\"", "_,_\"", "_}", "{_}"],
        };
        let [first, next, last, empty] = patterns.map(|pattern| self.punctuation(pattern));
        Punctuation { first, next, last, empty }
    }

    /// The rule for a pattern of JSON punctuation, in which `_` stands for the white space that the notation allows.
    fn punctuation(&mut self, pattern: &str) -> String {
        let space = if matches!(self.notation, Notation::Gemma4(_)) { "" } else { "space " };
        self.writer.rule(&Vec::from_iter(pattern.split('_').map(fixed_text)).join(space))
    }

    fn array(&mut self, clause: &Clause<'a>) -> Result<Option<String>, SchemaFault> {
        let constant = clause.constant().and_then(Value::as_array);
        let len = constant.map(|items| items.len() as u64);
        let min_count = clause.lower_limit("minItems").max(len.unwrap_or(0));
        let upper_limits = [clause.upper_limit("maxItems"), len];
        let mut max_count = upper_limits.into_iter().flatten().min().filter(|&max_count| max_count < MAX_REPEATS);

        // Each of the first items has a rule, and the last of those rules also serves for all later items.
        let prefixes = clause.schemas().map(|schema| item_schemas(schema).0.len());
        let distinct = prefixes.chain(constant.map(Vec::len)).max().unwrap_or(0) + 1;
        self.writer.count_parts(distinct - 1)?;
        if clause.values("uniqueItems").any(|is_unique| *is_unique == true) && max_count.is_none_or(|count| count > 1) {
            match self.listed_items(clause)?.filter(|_| distinct == 1 && constant.is_none()) {
                Some(items) => return self.array_of_distinct(items, min_count, max_count),
                None => self.writer.unenforced.add("uniqueItems"),
            }
        }
        let mut items = Vec::new();
        for index in (0..distinct).take(max_count.map_or(usize::MAX, |max_count| max_count as usize)) {
            let schemas = clause.schemas().map(item_schemas).filter_map(|(first, rest)| first.get(index).or(rest));
            let constant_item = constant.and_then(|items| items.get(index)).map(Term::Const);
            match self.value(schemas.map(Term::Schema).chain(constant_item).collect())? {
                Some(rule) => items.push(rule),
                None => {
                    max_count = Some(index as u64);
                    break;
                }
            }
        }
        if max_count.is_some_and(|max_count| max_count < min_count) {
            return Ok(None);
        }

        let open = self.punctuation("[_");
        let comma = self.punctuation("_,_");
        let close = self.punctuation("_]");
        let empty = self.punctuation("[_]");
        let Some(last) = items.last() else { return Ok(Some(empty)) };
        let written = items.len() as u64;
        let mut rest = repeated(
            &format!("{comma} {last}"),
            min_count.saturating_sub(written),
            max_count.map(|max_count| max_count - written),
        );
        let (required, optional) = items.split_at(min_count.clamp(1, written) as usize);
        for item in optional.iter().rev() {
            rest = self.writer.rule(&format!(r#""" | {comma} {item} {rest}"#));
        }
        let filled = format!("{open} {} {rest} {close}", required.join(&format!(" {comma} ")));
        Ok(Some(if min_count == 0 { format!("{empty} | {filled}") } else { filled }))
    }

    /// A rule for each value that an array's items may have, if they are few constants.
    fn listed_items(&mut self, clause: &Clause<'a>) -> Result<Option<Vec<String>>, SchemaFault> {
        let terms = Vec::from_iter(clause.schemas().filter_map(|schema| item_schemas(schema).1).map(Term::Schema));
        let clauses = self.expander.all_of(terms.clone())?;
        let constants: Option<Vec<_>> = clauses.iter().map(Clause::constant).collect();
        let Some(constants) = constants.filter(|constants| constants.len() <= MAX_UNIQUE_ITEMS) else {
            return Ok(None);
        };
        let mut rules = Vec::new();
        for (index, &constant) in constants.iter().enumerate() {
            if !constants[..index].iter().any(|earlier| are_equal(earlier, constant)) {
                rules.extend(self.value([&terms[..], &[Term::Const(constant)]].concat())?);
            }
        }
        Ok(Some(rules))
    }

    /// The rule for an array that has each of the items at most once, in any order. That is what an object does with its
    /// keys.
    fn array_of_distinct(
        &mut self,
        items: Vec<String>,
        min_count: u64,
        max_count: Option<u64>,
    ) -> Result<Option<String>, SchemaFault> {
        self.writer.count_parts(items.len())?;
        self.fanout = self.fanout.max(items.len());
        let [first, next, last, empty] = ["[_", "_,_", "_]", "[_]"].map(|pattern| self.punctuation(pattern));
        let members = Members {
            declared: items.into_iter().map(|value| Member { key: Vec::new(), value, is_required: false }).collect(),
            additional: None,
            min_count,
            max_count,
            punctuation: Punctuation { first, next, last, empty },
        };
        members.is_satisfiable().then(|| members.in_any_order(self.writer)).transpose()
    }

    /// The keys that `propertyNames` allows, if the clause has that keyword.
    fn property_names(&mut self, clause: &Clause<'a>) -> Result<Option<Strings<'a>>, SchemaFault> {
        let terms = Vec::from_iter(clause.values("propertyNames").map(Term::Schema));
        if terms.is_empty() {
            return Ok(None);
        }
        let clauses = self.expander.all_of(terms)?;
        self.strings_of(&clauses).map(Some)
    }

    fn object(&mut self, clause: &Clause<'a>) -> Result<Option<String>, SchemaFault> {
        let constant = clause.constant().and_then(Value::as_object);
        let constant_keys = constant.into_iter().flat_map(|fields| fields.keys()).map(String::as_str);
        let required = clause.values("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        let required = Vec::from_iter(constant_keys.chain(required));
        let declared = clause.values("properties").filter_map(Value::as_object).flat_map(|declared| declared.keys());
        let mut seen = HashSet::new();
        let names = self.property_names(clause)?;
        let listed = names.iter().flat_map(|names| names.constants.iter().copied());
        let keys = declared.map(String::as_str).chain(listed).chain(required.iter().copied());
        let keys = Vec::from_iter(keys.filter(|&key| seen.insert(key)));
        let required = HashSet::<&str>::from_iter(required);

        self.writer.count_parts(keys.len())?;

        let punctuation = self.object_punctuation(clause);
        let mut members = Members {
            min_count: clause.lower_limit("minProperties"),
            max_count: clause.upper_limit("maxProperties").filter(|&max_count| max_count < MAX_REPEATS),
            punctuation,
            ..Members::default()
        };
        for &key in &keys {
            let is_required = required.contains(key);
            let is_allowed = names.as_ref().map_or(Ok(true), |names| names.contains(key, &mut self.patterns))?;
            match self.property(clause, key)?.filter(|_| is_allowed) {
                Some(value) => members.declared.push(self.declared_member(clause, key, value, is_required)),
                None if is_required => return Ok(None),
                None => {}
            }
        }
        if constant.is_none() && names.as_ref().is_none_or(|names| !names.described.is_empty()) {
            let described = names.as_ref().map_or(&[][..], |names| &names.described);
            members.additional = self.additional_member(clause, &keys, described)?;
        }
        if !members.is_satisfiable() {
            return Ok(None);
        }

        if self.notation != Notation::Answer {
            self.fanout = self.fanout.max(members.declared.len());
            return members.in_any_order(self.writer).map(Some);
        }
        let runs = members.declared.split(|member| member.is_required).map(<[Member]>::len);
        // Keys that are split into lexemes share their rules, so fewer are open at once.
        let keys_per_rule = if self.prefixes.is_empty() { 1 } else { 4 };
        self.fanout = self.fanout.max(runs.max().unwrap_or(0) / keys_per_rule);
        Ok(Some(members.in_order(self.writer)))
    }

    /// The rule for the value of a key that the clause names.
    fn property(&mut self, clause: &Clause<'a>, key: &str) -> Result<Option<String>, SchemaFault> {
        let mut terms = Vec::new();
        if let Some(constant) = clause.constant() {
            let Some(value) = constant.get(key) else { return Ok(None) };
            terms.push(Term::Const(value));
        }
        for schema in clause.schemas() {
            let mut matching = Vec::from_iter(schema["properties"].get(key));
            for (pattern, inner) in schema["patternProperties"].as_object().into_iter().flatten() {
                if self.patterns.is_match(pattern, key)? {
                    matching.push(inner);
                }
            }
            if matching.is_empty() {
                matching.extend(schema.get("additionalProperties"));
            }
            terms.extend(matching.into_iter().map(Term::Schema));
        }
        self.value(terms)
    }

    /// The member with this key and the rule `value`.
    fn declared_member(&mut self, clause: &Clause, key: &str, value: String, is_required: bool) -> Member {
        if let Notation::Gemma4(_) = self.notation {
            return Member { key: vec![self.writer.lexeme(&quoted(&format!("{key}:")))], value, is_required };
        }
        if self.is_call(clause) {
            return Member { key: vec![self.writer.lexeme(&quoted(&format!("{key}=")))], value, is_required };
        }
        let key = match *self.quotings() {
            [escapes] => self.prefixes.declared(self.writer, key, escapes),
            ref quotings => {
                let spell = |&escapes: &Escapes| {
                    format!("{} {}", escapes.quote(), self.prefixes.declared(self.writer, key, escapes).join(" "))
                };
                let spellings = Vec::from_iter(quotings.iter().map(spell));
                vec![self.writer.rule(&spellings.join(" | "))]
            }
        };
        Member { key, value: format!("{} {value}", self.punctuation("_:_")), is_required }
    }

    /// The rule for a member whose key is none of `declared`, if there can be one. If there are any `names`, the key
    /// must be one of those.
    fn additional_member(
        &mut self,
        clause: &Clause<'a>,
        declared: &[&str],
        names: &[StringConstraints],
    ) -> Result<Option<String>, SchemaFault> {
        let patterns = clause.values("patternProperties").filter_map(Value::as_object).flat_map(|named| named.keys());
        let mut patterns = Vec::from_iter(patterns.map(String::as_str));
        patterns.sort_unstable();
        patterns.dedup();

        // The patterns are disjoint, so a key matches one of them or none.
        let mut bodies = Vec::new();
        for pattern in patterns.iter().copied().map(Some).chain([None]) {
            let schemas = clause.schemas().filter_map(|schema| {
                let matched = pattern.and_then(|pattern| schema["patternProperties"].get(pattern));
                matched.or(schema.get("additionalProperties"))
            });
            let Some(value) = self.value(schemas.map(Term::Schema).collect())? else { continue };
            let key = match self.notation {
                // This notation is not used for an object that has both declared keys and others.
                Notation::Gemma4(quote) => {
                    let text = self.writer.bare_text(&[BareString::Counted(0, None)], std::iter::empty(), quote)?;
                    self.writer.rule(&format!(r#"{BARE_KEY} | {}{text} ":""#, fixed_text(quote)))
                }
                _ if self.is_call(clause) => {
                    let others = declared.iter().map(|key| format!(" & ~{}", quoted(&format!("{key}="))));
                    self.writer.lexeme(&format!("{KEYWORD}{}", String::from_iter(others)))
                }
                _ => {
                    let mut keys = Vec::new();
                    for &escapes in self.quotings() {
                        let quote = if self.notation == Notation::Python { escapes.quote() } else { String::new() };
                        keys.push(format!(
                            "{quote} {}",
                            self.additional_key(pattern, &patterns, declared, names, escapes)?
                        ));
                    }
                    format!("({}) {}", keys.join(" | "), self.punctuation("_:_"))
                }
            };
            bodies.push(format!("{key} {value}"));
        }
        Ok((!bodies.is_empty()).then(|| self.writer.rule(&bodies.join(" | "))))
    }

    /// The rule for a key that is not `declared`, and matches `pattern` or else none of the `patterns`.
    fn additional_key(
        &mut self,
        pattern: Option<&str>,
        patterns: &[&str],
        declared: &[&str],
        names: &[StringConstraints],
        escapes: Escapes,
    ) -> Result<String, SchemaFault> {
        let mut key = self.writer.strings(&StringConstraints::matching(pattern), escapes)?;
        let names = names.iter().map(|names| self.writer.strings(names, escapes)).collect::<Result<Vec<_>, _>>()?;
        if !names.is_empty() {
            key += &format!(" & ({})", names.join(" | "));
        }
        if pattern.is_none() {
            for &other in patterns {
                key += &format!(
                    " & ~{}",
                    self.writer.strings(&StringConstraints::matching(Some(other)), escapes.widest())?
                );
            }
        }
        Ok(self.prefixes.additional(self.writer, &key, declared, escapes.widest()))
    }
}
