//! The functions that an instrumented template calls, and the limits of one rendering that they enforce.
//!
//! A check that passes a value on returns it in a tuple of one item. MiniJinja charges fuel for the length of a string
//! or list that a function returns, so a bare value would be paid for twice.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use minijinja::{
    Environment, Error, ErrorKind, State, Value, filters,
    value::{Tuple, ValueKind},
};

use super::deadline::Deadline;
use crate::template::{
    limits::{namespace, sizes},
    python,
};

/// What all inserted names start with. A template may not use it.
pub(super) const PREFIX: &str = "__sandbox_";

/// Checks the time, and passes its argument on.
pub(super) const TIMED: &str = "__sandbox_timed";

/// Checks the time and the size of a new value, and passes the value on.
pub(super) const SIZED: &str = "__sandbox_sized";

/// Like [`SIZED`], but leaves a range lazy. MiniJinja limits its length.
pub(super) const RANGE: &str = "__sandbox_range";

/// Assigns to an attribute of a namespace.
pub(super) const ASSIGN: &str = "__sandbox_assign";

/// Counts bytes of literal text, which MiniJinja writes without calling the formatter.
pub(super) const WROTE: &str = "__sandbox_wrote";

/// Adds the checks to an environment that serves one rendering.
pub(super) fn install(environment: &mut Environment, deadline: Deadline) {
    let shared = Arc::new(Budget { deadline, written: AtomicUsize::new(0) });

    let budget = shared.clone();
    environment.add_function(TIMED, move |value: &Value| budget.check_time().map(|()| in_tuple(value.clone())));

    let budget = shared.clone();
    environment.add_function(SIZED, move |state: &State, value: &Value| budget.admit(state, value).map(in_tuple));

    let budget = shared.clone();
    environment.add_filter(SIZED, move |state: &State, value: &Value| budget.admit(state, value));

    let budget = shared.clone();
    environment.add_function(RANGE, move |state: &State, value: &Value| {
        // A template can give the name `range` to another function.
        let is_range = value.kind() == ValueKind::Iterable;
        if is_range { Ok(in_tuple(value.clone())) } else { budget.admit(state, value).map(in_tuple) }
    });

    let budget = shared.clone();
    environment.add_function(ASSIGN, move |state: &State, target: &Value, attribute: &str, value: &Value| {
        budget.check_time()?;
        sizes::hold(value)?;
        let size = sizes::of(value)?;
        namespace::assign(target, attribute, materialized(state, value)?, size)
    });

    let budget = shared.clone();
    environment.add_function(WROTE, move |bytes: usize| budget.count_output(sizes::ITEM_BYTES + bytes));

    environment.set_formatter(move |output, state, value| {
        shared.count_output(sizes::of(value)?)?;
        python::write(output, state, value)
    });
}

struct Budget {
    deadline: Deadline,
    /// The bytes of output so far, including what blocks and macros have captured.
    written: AtomicUsize,
}

impl Budget {
    fn check_time(&self) -> Result<(), Error> {
        if self.deadline.has_passed() { Err(ErrorKind::OutOfFuel.into()) } else { Ok(()) }
    }

    /// Checks a value that an operation has made, and returns what the template gets in its place.
    fn admit(&self, state: &State, value: &Value) -> Result<Value, Error> {
        self.check_time()?;
        sizes::of(value)?;
        materialized(state, value)
    }

    fn count_output(&self, bytes: usize) -> Result<(), Error> {
        let written = self.written.fetch_add(bytes, Ordering::Relaxed) + bytes;
        // What a macro writes is written again by its caller.
        sizes::check(written / 2)?;
        self.check_time()
    }
}

/// Turns a lazy value into a list, because it could hide any depth behind the items that it shows.
fn materialized(state: &State, value: &Value) -> Result<Value, Error> {
    if sizes::is_lazy(value) { filters::list(state, value.clone()) } else { Ok(value.clone()) }
}

fn in_tuple(value: Value) -> Value {
    Tuple::from([value]).into()
}
