//! What chat templates expect of Python and of Transformers, beyond Jinja itself.

mod json;
mod methods;
mod percent;

use std::{fmt, sync::Arc};

use minijinja::{
    Environment, Error, ErrorKind, Output, State, Value, filters,
    value::{Kwargs, Object, ObjectRepr, Rest, ValueKind},
};

use super::{
    abort::Abort,
    limits::{namespace::Namespace, sizes},
};
pub(super) use percent::with_percent_filters;

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 256;
const MAX_WIDTH: usize = 4096;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        sizes::check_method(value, method, arguments)?;
        let ours = methods::call(value, method, arguments)?;
        ours.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments), Ok)
    });
    let is_container = |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    };
    environment.add_test("iterable", is_container);
    environment.add_test("sequence", is_container);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_filter("length", |value: &Value| {
        let len = if value.is_undefined() { Some(0) } else { value.len() };
        len.ok_or_else(|| invalid(format!("a value of type {} has no length", value.kind())))
    });
    environment.add_filter("indent", indent);
    environment.add_filter("tojson", json::to_json);
    environment.add_filter("truncate", truncate);
    environment.add_filter("striptags", minijinja_contrib::filters::striptags);
    environment.add_filter("center", |text: String, width: Option<usize>| {
        methods::pad(&text, "center", width.unwrap_or(80), " ")
    });
    environment.add_filter("wordcount", |text: String| {
        text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty()).count()
    });
    environment.add_filter(percent::FILTER, |state: &mut State, text: Value, values: Value| {
        let values = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values] };
        state.apply_filter("format", &[vec![text], values].concat())
    });
    // Jinja gives 0 for what is not a number.
    environment.add_filter(
        "int",
        |state: &State, value: &Value, default: Option<Value>, base: Option<u32>, options: Kwargs| {
            filters::int(state, value, default.or((!options.has("default")).then(|| 0.into())), base, options)
        },
    );
    for name in ["e", "escape"] {
        environment.add_filter(name, |text: String| {
            let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
            entities.into_iter().fold(text, |text, (character, entity)| text.replace(character, entity))
        });
    }
    environment.add_filter("string", |state: &State, value: &Value| {
        filters::string(state, with_python_floats(value, 0).as_ref().unwrap_or(value))
    });
    environment.add_function("cycler", |items: Rest<Value>| {
        sizes::of(&items.0.clone().into()).and_then(|_| minijinja_contrib::globals::cycler(items.0))
    });
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment.add_function("raise_exception", |reason: String| Err::<Value, _>(Abort::Raised.into_error(reason)));
    environment.add_function("strftime_now", |format: &str| {
        // A directive of five bytes can be padded to 255.
        sizes::check(format.len().saturating_mul(64))?;
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(|cause| invalid(cause.to_string()))
    });
}

/// Writes a value as Python prints it.
pub(super) fn write(output: &mut Output, state: &mut State, value: &Value) -> Result<(), Error> {
    minijinja::escape_formatter(output, state, with_python_floats(value, 0).as_ref().unwrap_or(value))
}

fn invalid(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.into())
}

/// Makes the floats in a value print as in Python, or returns `None` if none would change. MiniJinja omits the exponent
/// or does not pad it.
fn with_python_floats(value: &Value, depth: usize) -> Option<Value> {
    #[derive(Clone)]
    struct Float(String);
    impl fmt::Debug for Float {
        fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str(&self.0)
        }
    }
    impl Object for Float {
        fn repr(self: &Arc<Self>) -> ObjectRepr {
            ObjectRepr::Plain
        }
    }
    let inner = |value: Value| with_python_floats(&value, depth + 1).ok_or(value);
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            let text = json::float(value.clone().try_into().ok()?);
            text.contains('e').then(|| Value::from_object(Float(text)))
        }
        ValueKind::Seq if depth < MAX_DEPTH => {
            let items: Vec<_> = value.try_iter().ok()?.map(inner).collect();
            items
                .iter()
                .any(Result::is_ok)
                .then(|| items.into_iter().map(|item| item.unwrap_or_else(|same| same)).collect())
        }
        ValueKind::Map if depth < MAX_DEPTH => {
            let pairs: Vec<_> = value.as_object()?.try_iter_pairs()?.map(|(key, item)| (key, inner(item))).collect();
            let has_changed = pairs.iter().any(|(_, item)| item.is_ok());
            has_changed.then(|| {
                Value::from_pairs(pairs.into_iter().map(|(key, item)| (key, item.unwrap_or_else(|same| same))))
            })
        }
        ValueKind::Plain => {
            let attributes = with_python_floats(&value.downcast_object_ref::<Namespace>()?.to_map(), depth)?;
            Some(Value::from_object(Namespace::from_map(&attributes)))
        }
        _ => None,
    }
}

/// Jinja's `truncate` filter, which also takes positional arguments.
fn truncate(state: &mut State, text: &Value, arguments: Rest<Value>, options: Kwargs) -> Result<Value, Error> {
    let named = ["length", "killwords", "end", "leeway"].into_iter().enumerate();
    let named =
        named.filter_map(|(index, name)| Some((name, arguments.get(index).cloned().or(options.get(name).ok()?)?)));
    minijinja_contrib::filters::truncate(state, text, named.collect())
}

/// Jinja's filter, which unlike MiniJinja's keeps a final line break.
fn indent(text: String, width: Option<Value>, first: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let width = options.get::<Option<Value>>("width")?.or(width).unwrap_or(4.into());
    let spaces =
        width.as_str().map_or_else(|| " ".repeat(width.as_usize().unwrap_or(0).min(MAX_INDENT)), str::to_owned);
    let first = options.get::<Option<bool>>("first")?.or(first).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    sizes::check(text.matches('\n').count().saturating_mul(spaces.len()))?;
    let lines = text.split('\n').enumerate().flat_map(|(index, line)| {
        let indented = if index == 0 { first } else { blank || !line.is_empty() };
        [if index == 0 { "" } else { "\n" }, if indented { &spaces } else { "" }, line]
    });
    Ok(lines.collect())
}
