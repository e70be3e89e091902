//! Puts a schema in disjunctive normal form, by following `$ref` and multiplying out `allOf`, `anyOf` and `enum`.

use std::collections::{HashMap, HashSet};

use referencing::{Draft, Registry, Resolver};
use serde_json::Value;

use crate::schema::{APPLICATORS, ASSERTIONS, SchemaFault};

/// The most terms that may be written for one schema. Each `anyOf` inside an `allOf` multiplies them.
const MAX_TERMS: usize = 4 << 20;

/// One constraint on a value.
#[derive(Clone, Copy)]
pub(super) enum Term<'a> {
    /// The value matches this schema. In a [`Clause`], the schema's applicators are already accounted for.
    Schema(&'a Value),
    /// The value equals this constant.
    Const(&'a Value),
}

impl Term<'_> {
    /// Terms are identified by their address in the schema.
    pub fn address(&self) -> *const Value {
        let (Self::Schema(value) | Self::Const(value)) = *self;
        value
    }
}

/// A conjunction of terms. A schema is a disjunction of such clauses.
#[derive(Clone, Default)]
pub(super) struct Clause<'a>(pub Vec<Term<'a>>);

impl<'a> Clause<'a> {
    pub fn schemas(&self) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(|term| if let Term::Schema(schema) = *term { Some(schema) } else { None })
    }

    pub fn constant(&self) -> Option<&'a Value> {
        self.0.iter().find_map(|term| if let Term::Const(value) = *term { Some(value) } else { None })
    }

    /// The values that its schemas have for a keyword.
    pub fn values(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.schemas().filter_map(move |schema| schema.get(keyword))
    }

    /// The tightest of the lower limits that a keyword such as `minItems` sets.
    pub fn lower_limit(&self, keyword: &str) -> u64 {
        self.values(keyword).filter_map(Value::as_u64).max().unwrap_or(0)
    }

    pub fn upper_limit(&self, keyword: &str) -> Option<u64> {
        self.values(keyword).filter_map(Value::as_u64).min()
    }

    /// The conjunction of two clauses, or `None` if their constants differ.
    fn and(&self, other: &Self) -> Option<Self> {
        let mut both = self.clone();
        for term in &other.0 {
            match (*term, self.constant()) {
                (Term::Const(value), Some(own)) if are_equal(value, own) => {}
                (Term::Const(_), Some(_)) => return None,
                _ if self.0.iter().any(|own| own.address() == term.address()) => {}
                _ => both.0.push(*term),
            }
        }
        Some(both)
    }
}

/// Equality as JSON Schema defines it, where 1 equals 1.0.
pub(super) fn are_equal(one: &Value, other: &Value) -> bool {
    one == other || ((one.is_f64() || other.is_f64()) && one.as_f64() == other.as_f64())
}

/// How many of a schema's keywords constrain a value.
fn count_constraints(schema: &Value) -> usize {
    let keywords = schema.as_object().into_iter().flat_map(|fields| fields.keys()).map(String::as_str);
    keywords.filter(|keyword| ASSERTIONS.contains(keyword) || APPLICATORS.contains(keyword)).count()
}

/// A schema with the index that its references are looked up in.
pub(super) struct Document {
    registry: Registry,
    uri: String,
}

impl Document {
    pub fn new(schema: Value) -> Result<Self, SchemaFault> {
        let draft = Draft::default().detect(&schema).unwrap_or_default();
        let resource = draft.create_resource(schema);
        let uri = resource.id().unwrap_or("json-schema:///").to_owned();
        let registry = Registry::options()
            .draft(draft)
            .build([(&uri, resource)])
            .map_err(|cause| SchemaFault::Foreign(cause.to_string()))?;
        Ok(Self { registry, uri })
    }

    /// Returns the root schema, and the expander for it and its subschemas.
    pub fn open(&self) -> Result<(&Value, Expander<'_>), SchemaFault> {
        let root = self.registry.try_resolver(&self.uri).and_then(|resolver| resolver.lookup(&self.uri));
        let (root, resolver, draft) = root.map_err(|cause| SchemaFault::Foreign(cause.to_string()))?.into_inner();
        let targets = find_targets(root, resolver, draft);
        Ok((root, Expander { targets, path: Vec::new(), terms: 0 }))
    }
}

/// The schema that each `$ref` leads to, by the address of the schema that has the `$ref`.
fn find_targets<'a>(root: &'a Value, resolver: Resolver<'a>, draft: Draft) -> HashMap<*const Value, &'a Value> {
    let mut targets = HashMap::new();
    let mut seen = HashSet::<*const Value>::new();
    let mut pending = vec![(root, resolver)];
    while let Some((value, resolver)) = pending.pop() {
        if !seen.insert(value) {
            continue;
        }
        if let Some(Ok(target)) = value["$ref"].as_str().map(|reference| resolver.lookup(reference)) {
            targets.insert(value as *const Value, target.contents());
            pending.push((target.contents(), target.resolver().clone()));
        }
        let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
        for inner in fields.chain(value.as_array().into_iter().flatten()) {
            let scope = resolver.in_subresource(draft.create_resource_ref(inner));
            if let Ok(scope) = scope {
                pending.push((inner, scope));
            }
        }
    }
    targets
}

/// Expands the schemas of one [`Document`] into clauses.
pub(super) struct Expander<'a> {
    /// The result of [`find_targets`].
    targets: HashMap<*const Value, &'a Value>,
    /// The schemas that are being expanded. One that leads back to itself adds no clause.
    path: Vec<*const Value>,
    /// The number of terms that have been written, which is limited to [`MAX_TERMS`].
    terms: usize,
}

impl<'a> Expander<'a> {
    /// Follows each `$ref` that stands alone, so that all the uses of a definition are one term.
    /// Returns `None` if the term allows any value.
    pub fn resolve(&self, term: Term<'a>) -> Option<Term<'a>> {
        let Term::Schema(mut schema) = term else { return Some(term) };
        // A longer chain is a cycle.
        for _ in 0..=self.targets.len() {
            let constraints = count_constraints(schema);
            match self.targets.get(&(schema as *const Value)) {
                Some(target) if constraints == 1 => schema = target,
                _ if constraints == 0 && *schema != false => return None,
                _ => break,
            }
        }
        Some(Term::Schema(schema))
    }

    /// The two branches of an `anyOf` that stands alone, if one is a `$ref` to an `enum`. That is how Pydantic writes
    /// an optional enum.
    pub fn split_shared_enum(&self, terms: &[Term<'a>]) -> Option<[&'a Value; 2]> {
        let &[Term::Schema(schema)] = terms else { return None };
        let [one, other] = &schema["anyOf"].as_array()?[..] else { return None };
        let is_shared =
            |side: &Value| self.targets.get(&(side as *const Value)).is_some_and(|target| target["enum"].is_array());
        (count_constraints(schema) == 1 && (is_shared(one) || is_shared(other))).then_some([one, other])
    }

    /// The clauses of a value for which all these terms hold.
    pub fn all_of(&mut self, terms: impl IntoIterator<Item = Term<'a>>) -> Result<Vec<Clause<'a>>, SchemaFault> {
        let mut clauses = vec![Clause::default()];
        for term in terms {
            let factor = match term {
                Term::Schema(schema) => self.expand(schema)?,
                Term::Const(_) => vec![Clause(vec![term])],
            };
            clauses = self.product(&clauses, &factor)?;
        }
        Ok(clauses)
    }

    fn expand(&mut self, schema: &'a Value) -> Result<Vec<Clause<'a>>, SchemaFault> {
        let Some(fields) = schema.as_object() else {
            return Ok(if *schema == false { Vec::new() } else { vec![Clause::default()] });
        };
        if self.path.contains(&(schema as *const Value)) {
            return Ok(Vec::new());
        }
        self.path.push(schema);
        let own = vec![Clause(vec![Term::Schema(schema)])];
        let has_assertions = fields.keys().any(|keyword| ASSERTIONS.contains(&keyword.as_str()));
        let mut clauses =
            if has_assertions && !fields.contains_key("properties") { own.clone() } else { vec![Clause::default()] };
        // Terms stay in the order of their keywords, which determines the order of an answer's properties.
        for (keyword, value) in fields {
            let factor = match keyword.as_str() {
                "properties" => own.clone(),
                keyword if APPLICATORS.contains(&keyword) => self.apply(schema, keyword, value)?,
                _ => continue,
            };
            clauses = self.product(&clauses, &factor)?;
        }
        self.path.pop();
        Ok(clauses)
    }

    /// The clauses for one applicator keyword of `schema`.
    fn apply(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<Vec<Clause<'a>>, SchemaFault> {
        let items = value.as_array().into_iter().flatten();
        match keyword {
            "const" => Ok(vec![Clause(vec![Term::Const(value)])]),
            "enum" => Ok(items.map(|item| Clause(vec![Term::Const(item)])).collect()),
            "allOf" => self.all_of(items.map(Term::Schema)),
            "$ref" => match self.targets.get(&(schema as *const Value)) {
                Some(target) => self.expand(target),
                None => Err(format!("`$ref`: {value} leads to no schema").into()),
            },
            // A `oneOf` is enforced only if its branches are disjoint, and it is then an `anyOf`.
            _ => Ok(items.map(|item| self.expand(item)).collect::<Result<Vec<_>, _>>()?.concat()),
        }
    }

    /// The conjunction of two disjunctions, multiplied out.
    fn product(&mut self, left: &[Clause<'a>], right: &[Clause<'a>]) -> Result<Vec<Clause<'a>>, SchemaFault> {
        let mut clauses = Vec::new();
        for one in left {
            for other in right {
                self.terms += 1 + one.0.len() + other.0.len();
                if self.terms > MAX_TERMS {
                    return Err("its `allOf`, `anyOf` and `enum` combine in too many ways".into());
                }
                clauses.extend(one.and(other));
            }
        }
        Ok(clauses)
    }
}
