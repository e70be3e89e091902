//! Runs an untrusted template within limits on its time, memory and stack.
//!
//! MiniJinja's fuel counts instructions and bytes. But a single instruction can print or compare a list that contains
//! itself, or one that doubles at each of sixty levels. MiniJinja has no stable hook for operators, so checks are
//! inserted into the source before it is compiled, and they refuse such a value before it is used.

mod checks;
mod deadline;
mod instrument;
mod lexer;

use std::{thread, time::Duration};

use minijinja::{Environment, Error, Value, syntax::SyntaxConfig};

use super::{
    limits::{exceeded, namespace, sizes},
    python,
};
use deadline::Deadline;
use lexer::Lexed;

const NAME: &str = "template";

/// The instructions that one rendering may run, where 64 bytes of data count as one. Published templates take a few
/// hundred for each message.
const FUEL: u64 = 20_000_000;

/// Each token can add a level to the compiler's recursion.
const STACK_BYTES_PER_TOKEN: usize = 4 << 10;

/// The base stack size, for recursive macros and nested values.
const STACK_BYTES: usize = 32 << 20;

/// A template that is compiled once and rendered many times. Each rendering has its own limits.
pub(super) struct CompiledTemplate {
    /// Holds the compiled template under [`NAME`].
    environment: Environment<'static>,
    stack_bytes: usize,
}

impl CompiledTemplate {
    pub fn new(source: &str) -> Result<Self, Error> {
        let lexed = lexer::lex(source)?;
        let stack_bytes = STACK_BYTES + lexed.token_count * STACK_BYTES_PER_TOKEN;
        let environment = with_stack(stack_bytes, || compile(source, &lexed))?;
        Ok(Self { environment, stack_bytes })
    }

    /// `time_limit` is in CPU time.
    pub fn render(&self, variables: Value, time_limit: Duration) -> Result<String, Error> {
        with_stack(self.stack_bytes, || {
            // The checks hold the deadline and the size counters, so each rendering installs its own. The clone shares
            // the compiled template.
            let mut environment = self.environment.clone();
            checks::install(&mut environment, Deadline::after(time_limit));
            environment.get_template(NAME)?.render(variables.clone())
        })
    }
}

fn compile(source: &str, lexed: &Lexed) -> Result<Environment<'static>, Error> {
    let mut environment = environment()?;
    match instrument::with_checks(source, &lexed.tags) {
        Ok(checked) if !lexed.is_cut_short => environment.add_template_owned(NAME, checked)?,
        _ => return Err(syntax_error(&environment, source, lexed)),
    }
    Ok(environment)
}

/// Has MiniJinja describe the fault in a source that could not be instrumented.
fn syntax_error(environment: &Environment, source: &str, lexed: &Lexed) -> Error {
    // An open tag at the end makes sure that parsing fails, so that no unchecked constant is evaluated.
    let ending = if lexed.is_cut_short { "" } else { "{{" };
    match environment.template_from_named_str(NAME, &format!("{source}{ending}")) {
        Err(cause) if lexed.is_cut_short || cause.range().is_none_or(|range| range.end <= source.len()) => cause,
        _ => exceeded("uses syntax or a name that is not supported"),
    }
}

/// Runs `work` on a thread with a stack of this size.
fn with_stack<T: Send>(stack_bytes: usize, work: impl Fn() -> Result<T, Error> + Sync) -> Result<T, Error> {
    let builder = thread::Builder::new().stack_size(stack_bytes);
    thread::scope(|scope| match builder.spawn_scoped(scope, &work) {
        Ok(thread) => thread.join().unwrap_or_else(|_| Err(exceeded("cannot be rendered"))),
        // Where address space is short, the caller's stack is enough for any honest template.
        Err(_) => work(),
    })
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    // These print every variable.
    environment.set_debug(false);
    environment.remove_global("debug");
    // The template may not include, import or extend itself.
    environment.set_path_join_callback(|name, _| if name == NAME { "".into() } else { name.into() });
    environment.add_function("namespace", namespace::create);
    python::install(&mut environment);
    sizes::guard_filters(&mut environment);
    Ok(environment)
}

#[cfg(test)]
mod tests;
