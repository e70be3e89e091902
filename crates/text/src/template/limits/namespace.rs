//! Jinja's namespaces, with a limit on their size. They are the only mutable values, and so the only ones that can grow
//! after they were measured.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use minijinja::{
    Error, ErrorKind, Value,
    value::{Object, ObjectRepr, ValueKind, ValueOrKwargs},
};

use super::{exceeded, sizes};

#[derive(Debug)]
pub(in crate::template) struct Namespace(Mutex<Contents>);

#[derive(Debug, Default)]
struct Contents {
    attributes: HashMap<String, Attribute>,
    /// The sum of the attributes' sizes.
    size: usize,
    /// Whether the namespace has been put inside another value.
    is_held: bool,
}

#[derive(Debug)]
struct Attribute {
    /// Python lists attributes in the order of their first assignment.
    position: usize,
    value: Value,
    /// 0 for an initial value, which is measured with the new namespace as a whole.
    size: usize,
}

impl Contents {
    fn insert(&mut self, name: &str, value: Value, size: usize) {
        self.size += size;
        if let Some(attribute) = self.attributes.get_mut(name) {
            self.size -= attribute.size;
            *attribute = Attribute { position: attribute.position, value, size };
        } else {
            self.attributes.insert(name.to_owned(), Attribute { position: self.attributes.len(), value, size });
        }
    }
}

impl Namespace {
    /// A namespace with the entries of a map as its attributes.
    pub fn from_map(map: &Value) -> Self {
        let mut contents = Contents::default();
        for (name, value) in map.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten() {
            if let Some(name) = name.as_str() {
                contents.insert(name, value, 0);
            }
        }
        Self(Mutex::new(contents))
    }

    pub fn to_map(&self) -> Value {
        let contents = self.contents();
        let mut attributes = Vec::from_iter(&contents.attributes);
        attributes.sort_by_key(|(_, attribute)| attribute.position);
        Value::from_pairs(attributes.into_iter().map(|(name, attribute)| (name.as_str(), attribute.value.clone())))
    }

    /// Notes that the namespace is inside another value, whose size now depends on it.
    pub fn hold(&self) {
        self.contents().is_held = true;
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for Namespace {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.contents().attributes.get(name.as_str()?).map(|attribute| attribute.value.clone())
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "<Namespace {}>", self.to_map())
    }
}

/// Jinja's `namespace` function.
pub(in crate::template) fn create(initial: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let map = match initial.map(ValueOrKwargs::into_value) {
        Some(map) if map.kind() == ValueKind::Map => map,
        Some(other) => {
            let detail = format!("expected object or keyword arguments, got {}", other.kind());
            return Err(Error::new(ErrorKind::InvalidOperation, detail));
        }
        None => Value::UNDEFINED,
    };
    Ok(Value::from_object(Namespace::from_map(&map)))
}

/// `{% set target.name = value %}`, for a value of this size.
pub(in crate::template) fn assign(target: &Value, name: &str, value: Value, size: usize) -> Result<(), Error> {
    let Some(namespace) = target.downcast_object_ref::<Namespace>() else {
        let detail = format!("can only assign to namespaces, not {}", target.kind());
        return Err(Error::new(ErrorKind::InvalidOperation, detail));
    };
    let mut contents = namespace.contents();
    if contents.is_held {
        return Err(exceeded("changes a namespace that is inside another value, which is not supported"));
    }
    contents.insert(name, value, size);
    sizes::check(contents.size)
}
