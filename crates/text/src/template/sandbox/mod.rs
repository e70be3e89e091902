//! Runs an untrusted template within limits on its time, memory and stack.
//!
//! MiniJinja's fuel counts instructions and bytes. But a single instruction can print or compare a list that contains
//! itself, or one that doubles at each of sixty levels. So checks are inserted into the compiled bytecode, and they
//! refuse such a value before it is used.

mod deadline;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, Value,
    machinery::{self, CodeGenerator, Instruction, Instructions, Token},
    syntax::SyntaxConfig,
};
use self_cell::self_cell;

use super::{
    limits::{exceeded, namespace, sizes},
    python,
};
use deadline::Deadline;

const NAME: &str = "template";

/// The instructions that one rendering may run, where 64 bytes of data count as one. Published templates take a few
/// hundred for each message.
const FUEL: u64 = 20_000_000;

/// The most lexer tokens in a template. The longest published ones have about 5,000.
const MAX_TOKENS: usize = 1 << 15;

/// The most lexer tokens in one tag. Compiling a tag can take quadratic time.
const MAX_TAG_TOKENS: usize = 1 << 11;

/// Each token can add a level to the compiler's recursion.
const STACK_BYTES_PER_TOKEN: usize = 4 << 10;

/// The base stack size, for recursive macros and nested values.
const STACK_BYTES: usize = 32 << 20;

/// The names of the Jinja tests that are inserted as checks. A template cannot write these names. `MADE` and `STORED`
/// return whether their value is lazy.
const IN_TIME: &str = "(time)";
const MADE: &str = "(made)";
const STORED: &str = "(stored)";
const ASSIGNED: &str = "(assigned)";

/// The instructions of a template and of its named blocks, with the checks inserted.
struct Bytecode<'source> {
    main: Instructions<'source>,
    blocks: BTreeMap<&'source str, Instructions<'source>>,
}

self_cell!(
    /// Bytecode together with the source that it borrows from.
    struct OwnedBytecode {
        owner: String,
        #[covariant]
        dependent: Bytecode,
    }
);

/// A template that is compiled once and rendered many times. Each rendering has its own limits.
pub(super) struct CompiledTemplate {
    bytecode: OwnedBytecode,
    stack_bytes: usize,
}

impl CompiledTemplate {
    pub fn new(source: &str) -> Result<Self, Error> {
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let stack_bytes = STACK_BYTES + count_tokens(source, &syntax)? * STACK_BYTES_PER_TOKEN;
        let bytecode = with_stack(stack_bytes, || {
            OwnedBytecode::try_new(without_constant_products(source, &syntax), |source| compile(source, &syntax))
        })?;
        Ok(Self { bytecode, stack_bytes })
    }

    /// `time_limit` is in CPU time.
    pub fn render(&self, variables: Value, time_limit: Duration) -> Result<String, Error> {
        let Bytecode { main, blocks } = self.bytecode.borrow_dependent();
        with_stack(self.stack_bytes, || {
            // The environment holds the deadline and the size counters, so renderings cannot share one.
            let environment = environment(Deadline::after(time_limit));
            let mut text = String::new();
            let output = &mut machinery::make_string_output(&mut text);
            machinery::eval(&environment, main, variables.clone(), blocks, output, AutoEscape::None)?;
            Ok(text)
        })
    }
}

fn compile<'source>(source: &'source str, syntax: &SyntaxConfig) -> Result<Bytecode<'source>, Error> {
    let mut generator = CodeGenerator::new(NAME, source);
    generator.compile_stmt(&machinery::parse(source, NAME, syntax.clone())?);
    let (main, blocks) = generator.finish();
    Ok(Bytecode {
        main: with_checks(&main),
        blocks: blocks.iter().map(|(&name, block)| (name, with_checks(block))).collect(),
    })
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

/// Counts the lexer tokens. It stops at a syntax error, which the parser then reports.
fn count_tokens(source: &str, syntax: &SyntaxConfig) -> Result<usize, Error> {
    let mut all = 0;
    let mut in_tag = 0;
    for (token, _) in machinery::tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        all += 1;
        in_tag = if matches!(token, Token::VariableStart | Token::BlockStart) { 1 } else { in_tag + 1 };
        if all > MAX_TOKENS || in_tag > MAX_TAG_TOKENS {
            return Err(exceeded(&format!(
                "is over the limit of {MAX_TOKENS} words and signs, or {MAX_TAG_TOKENS} in a tag"
            )));
        }
    }
    Ok(all)
}

/// Prevents constant folding of products, by giving each a factor of 1 that is not a constant. The compiler would
/// otherwise evaluate `[0] * 99999999`, where no check can run.
fn without_constant_products(source: &str, syntax: &SyntaxConfig) -> String {
    let mut result = String::new();
    let mut copied = 0;
    let mut starts_argument = false;
    for (token, span) in machinery::tokenize(source, false, syntax.clone()).map_while(Result::ok) {
        if matches!(token, Token::Mul) && !starts_argument {
            result.extend([&source[copied..span.end_offset as usize], "(1|abs)*"]);
            copied = span.end_offset as usize;
        }
        starts_argument = matches!(token, Token::ParenOpen | Token::Comma);
    }
    result + &source[copied..]
}

fn environment(deadline: Deadline) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    // These print every variable.
    environment.set_debug(false);
    environment.remove_global("debug");
    python::install(&mut environment);
    sizes::guard_filters(&mut environment);

    let deadline = Arc::new(deadline);
    let timer = || {
        let deadline = deadline.clone();
        move || if deadline.has_passed() { Err(Error::from(ErrorKind::OutOfFuel)) } else { Ok(true) }
    };
    let in_time = timer();
    environment.add_test(IN_TIME, move |_: &Value| in_time());
    let in_time = timer();
    environment.add_test(MADE, move |value: &Value| in_time().and(sizes::of(value)).map(|_| sizes::is_lazy(value)));
    // An assignment tests its value and then its target.
    let stored = Arc::new(AtomicUsize::new(0));
    let size = stored.clone();
    let in_time = timer();
    environment.add_test(STORED, move |value: &Value| {
        stored.store(in_time().and(sizes::hold(value)).and_then(|()| sizes::of(value))?, Ordering::Relaxed);
        Ok::<_, Error>(sizes::is_lazy(value))
    });
    environment.add_test(ASSIGNED, move |target: &Value, attribute: &str| {
        namespace::check_assignment(target, attribute, size.load(Ordering::Relaxed)).map(|()| true)
    });
    environment.add_function("namespace", namespace::create);
    let written = AtomicUsize::new(0);
    let in_time = timer();
    environment.set_formatter(move |output, state, value| {
        // What a macro writes is written again by its caller.
        let len = sizes::of(value)?;
        sizes::check((written.fetch_add(len, Ordering::Relaxed) + len) / 2)?;
        in_time().and_then(|_| python::write(output, state, value))
    });
    environment
}

/// Expands one instruction into itself and its checks. `start` is the address of the first, so the jumps among them
/// need no relocation.
fn checked<'a>(instruction: &Instruction<'a>, start: u32) -> Vec<Instruction<'a>> {
    use Instruction::*;
    let own = instruction.clone();
    let test = |name| PerformTest(name, Some(1), !0);
    // A lazy value becomes a list, because it could hide any depth behind the items that it shows.
    let list = ApplyFilter("list", Some(1), !0);
    match *instruction {
        EmitRaw(text) => vec![LoadConst(text.into()), Emit],
        SetAttr(name) => {
            let value = [Swap, DupTop, test(STORED), JumpIfFalse(start + 5), list, Swap];
            let target = [DupTop, LoadConst(name.into()), PerformTest(ASSIGNED, Some(2), !0), DiscardTop, own];
            [&value[..], &target].concat()
        }
        CallFunction("range", _) => vec![own],
        BuildMap(_) | BuildList(_) | BuildTuple(_) | Add | Mul | StringConcat | Slice | ApplyFilter(..)
        | CallFunction(..) | CallMethod(..) | CallObject(_) => {
            vec![own, DupTop, test(MADE), JumpIfFalse(start + 5), list]
        }
        GetItem | Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) | PerformTest(..) => {
            vec![own, DupTop, test(IN_TIME), DiscardTop]
        }
        PushLoop(_) | UnpackList(_) => vec![DupTop, test(IN_TIME), DiscardTop, own],
        _ => vec![own],
    }
}

/// Inserts the checks into a program, and relocates its jumps.
fn with_checks<'a>(plain: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    let all = || (0..).map_while(|index| plain.get(index));
    let mut starts = vec![0];
    for instruction in all() {
        starts.push(starts[starts.len() - 1] + checked(instruction, 0).len() as u32);
    }
    let mut result = Instructions::new(plain.name(), plain.source());
    for (index, instruction) in all().enumerate() {
        let mut instruction = instruction.clone();
        let line = plain.get_line(index as u32).unwrap_or(1) as u16;
        if let Iterate(target)
        | Jump(target)
        | JumpIfFalse(target)
        | JumpIfFalseOrPop(target)
        | JumpIfTrueOrPop(target)
        | BuildMacro(_, target, _) = &mut instruction
        {
            *target = starts.get(*target as usize).copied().unwrap_or(*target);
        }
        for step in checked(&instruction, starts[index]) {
            result.add_with_line(step, line);
        }
    }
    result
}

#[cfg(test)]
mod tests;
