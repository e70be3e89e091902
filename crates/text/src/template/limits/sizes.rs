//! Limits the size of a template's values. A call whose result can be far larger than its arguments is checked before
//! it runs.

use std::sync::LazyLock;

use minijinja::{
    Environment, Error, State, Value,
    value::{Rest, Tuple, ValueKind, ValueOrKwargs},
};

use super::{exceeded, namespace::Namespace};

/// The largest value, counted as if nothing in it were shared. It is four times the longest prompt.
const MAX_BYTES: usize = 64 << 20;

/// The deepest nesting of a value, which is twice that allowed in JSON input.
const MAX_DEPTH: usize = 256;

/// The bytes that each value counts for, besides its text and its items.
pub(in crate::template) const ITEM_BYTES: usize = 32;

/// MiniJinja's types whose contents cannot be measured. They are private and any release may rename them, so their
/// names are taken from a value of each. If that fails, every type counts as one.
static OPAQUE_TYPES: LazyLock<Option<Vec<&str>>> = LazyLock::new(opaque_types);

pub(in crate::template) fn check(bytes: usize) -> Result<(), Error> {
    if bytes <= MAX_BYTES { Ok(()) } else { Err(exceeded("builds a text or list over the limit of 64 MiB")) }
}

/// The size of a value, unless it is over a limit.
pub(in crate::template) fn of(value: &Value) -> Result<usize, Error> {
    fn add(value: &Value, depth: usize, total: &mut usize) -> Result<(), Error> {
        *total += ITEM_BYTES + value.as_bytes().map_or(0, <[u8]>::len);
        check(*total)?;
        let Some(object) = value.as_object() else { return Ok(()) };
        if let Some(namespace) = object.downcast_ref::<Namespace>() {
            return add(&namespace.to_map(), depth, total);
        }
        if depth == MAX_DEPTH {
            return Err(exceeded(&format!("nests a value over the limit of {MAX_DEPTH} levels")));
        }
        let mut inner = |item: Value| hold(&item).and_then(|()| add(&item, depth + 1, total));
        match value.kind() {
            ValueKind::Map => {
                object.try_iter_pairs().into_iter().flatten().flat_map(<[_; 2]>::from).try_for_each(inner)
            }
            _ => object.try_iter().into_iter().flatten().try_for_each(&mut inner),
        }
    }
    let mut total = 0;
    add(value, 0, &mut total).map(|()| total)
}

/// Records that a value is put inside another, and refuses the types that cannot be measured.
pub(in crate::template) fn hold(value: &Value) -> Result<(), Error> {
    let Some(object) = value.as_object() else { return Ok(()) };
    if let Some(namespace) = object.downcast_ref::<Namespace>() {
        namespace.hold();
    } else if OPAQUE_TYPES.as_ref().is_none_or(|names| names.contains(&object.type_name())) {
        return Err(exceeded("keeps a loop, a cycler or a chain inside another value, which is not supported"));
    }
    Ok(())
}

fn opaque_types() -> Option<Vec<&'static str>> {
    let mut environment = Environment::new();
    environment.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("note", |state: &mut State, value: &Value| {
        let names = state.get_or_insert_extension(Vec::<&'static str>::new());
        names.extend(value.as_object().map(|object| object.type_name()));
    });
    let source = "{% for _ in [0] %}{{ [note(loop), note(cycler(0)), note({} | chain({}))] }}{% endfor %}";
    let rendered = environment.template_from_str(source).ok()?.render_captured(()).ok()?;
    rendered.state().get_extension().cloned()
}

/// Whether a value computes its items from another value, as a slice does.
pub(in crate::template) fn is_lazy(value: &Value) -> bool {
    let is_stored = || {
        value.downcast_object_ref::<Vec<Value>>().is_some()
            || value.downcast_object_ref::<Tuple>().is_some()
            || value.get_attr("grouper").is_ok_and(|key| !key.is_undefined())
    };
    value.kind() == ValueKind::Iterable || (value.kind() == ValueKind::Seq && !is_stored())
}

pub(in crate::template) fn check_method(value: &Value, method: &str, arguments: &[Value]) -> Result<(), Error> {
    let Some(text) = value.as_str() else { return Ok(()) };
    let first = arguments.first();
    check(match method {
        "join" => first.map_or(0, |items| joined(items, text)),
        "replace" => replaced(text, arguments),
        "format" => formatted(text, '{', arguments)?,
        "splitlines" => text.matches(['\n', '\r']).count() * ITEM_BYTES,
        "strip" | "lstrip" | "rstrip" => stripped(text, first),
        _ => 0,
    })
}

/// Puts the same checks before MiniJinja's own filters.
pub(in crate::template) fn guard_filters(environment: &mut Environment) {
    static PLAIN: LazyLock<Environment> = LazyLock::new(Environment::new);
    for name in ["join", "replace", "format", "trim", "pprint"] {
        environment.add_filter(name, move |value: &Value, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            let text = || value.to_string();
            check(match name {
                "join" => texts(&arguments).iter().map(|separator| joined(value, separator)).max().unwrap_or(0),
                "replace" => replaced(&text(), &arguments),
                "format" => formatted(&text(), '%', &arguments)?,
                "trim" if arguments.is_empty() => 0,
                "trim" => stripped(&text(), arguments.first()),
                // Each item gets a line, indented by its depth.
                _ => of(value)?.saturating_mul(16),
            })?;
            PLAIN.empty_state().apply_filter(name, &[std::slice::from_ref(value), &arguments].concat())
        });
    }
}

/// The arguments as text, those given by name last.
fn texts(arguments: &[Value]) -> Vec<String> {
    let spread = |argument: &Value| match argument.as_object().filter(|_| argument.is_kwargs()) {
        Some(named) => named.try_iter_pairs().into_iter().flatten().map(|(_, value)| value.to_string()).collect(),
        None => vec![argument.to_string()],
    };
    arguments.iter().flat_map(spread).collect()
}

fn joined(items: &Value, separator: &str) -> usize {
    items.len().unwrap_or(0).saturating_sub(1).saturating_mul(separator.len())
}

/// Arguments that are given by name come in any order, so each is tried as the text that is replaced.
fn replaced(text: &str, arguments: &[Value]) -> usize {
    let is_ordered = arguments.first().is_some_and(|first| !first.is_kwargs());
    let texts = texts(arguments);
    let longest = texts.iter().map(String::len).max().unwrap_or(0);
    let growth = |old: &String| text.matches(old.as_str()).count().saturating_mul(longest - old.len());
    texts.iter().take(if is_ordered { 1 } else { 3 }).map(growth).max().unwrap_or(0)
}

/// An upper bound on the size of a formatted string. Each field starts with `opening`, may take the largest argument,
/// and may be padded to any number written in it.
fn formatted(text: &str, opening: char, arguments: &[Value]) -> Result<usize, Error> {
    let largest = arguments.iter().try_fold(0, |largest, argument| of(argument).map(|size| size.max(largest)))?;
    let size = |field: &str| {
        let field = match opening {
            '{' => field.split('}').next(),
            _ => field
                .split_once(')')
                .filter(|_| field.starts_with('('))
                .map_or(field, |(_, rest)| rest)
                .split(char::is_alphabetic)
                .next(),
        };
        let numbers = field.unwrap_or_default().split(|it: char| !it.is_ascii_digit()).filter(|it| !it.is_empty());
        numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).fold(largest, usize::saturating_add)
    };
    Ok(text.split(opening).skip(1).map(size).fold(0, usize::saturating_add))
}

/// The cost of stripping, in which each character of the text may be compared with each character to strip. 64
/// comparisons count as one byte.
fn stripped(text: &str, characters: Option<&Value>) -> usize {
    characters.map_or(0, |characters| text.len().saturating_mul(characters.to_string().len()) / 64)
}
