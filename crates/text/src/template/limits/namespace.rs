//! Limits the size of Jinja namespaces. They are the only mutable values, and so the only ones that can grow after they
//! were measured.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use minijinja::{
    Error, Value, functions,
    value::{Object, ObjectRepr, ValueOrKwargs},
};

use super::{exceeded, sizes};

/// The attribute that holds a namespace's [`Usage`]. A template cannot assign to this name.
const USAGE: &str = "(account)";

#[derive(Debug, Default)]
struct Usage {
    /// Whether the namespace has been put inside another value.
    is_held: AtomicBool,
    /// The size of what was last assigned to each attribute.
    sizes: Mutex<HashMap<String, usize>>,
}

impl Object for Usage {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// Jinja's `namespace`.
pub(in crate::template) fn create(defaults: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let plain = functions::namespace(defaults)?;
    let pairs = plain.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten();
    let usage = (Value::from(USAGE), Value::from_object(Usage::default()));
    functions::namespace(Some(Value::from_pairs(pairs.chain([usage])).into()))
}

fn usage_of(value: &Value) -> Option<Arc<Usage>> {
    value.get_attr(USAGE).ok()?.downcast_object()
}

/// Notes that a namespace is inside another value, whose size now depends on it.
pub(in crate::template) fn hold(namespace: &Value) {
    if let Some(usage) = usage_of(namespace) {
        usage.is_held.store(true, Ordering::Relaxed);
    }
}

/// Checks the assignment of a value of this size.
pub(in crate::template) fn check_assignment(namespace: &Value, attribute: &str, size: usize) -> Result<(), Error> {
    let Some(usage) = usage_of(namespace) else { return Ok(()) };
    if usage.is_held.load(Ordering::Relaxed) {
        return Err(exceeded("changes a namespace that is inside another value, which is not supported"));
    }
    let mut all = usage.sizes.lock().unwrap_or_else(PoisonError::into_inner);
    all.insert(attribute.to_owned(), size);
    sizes::check(all.values().sum())
}
