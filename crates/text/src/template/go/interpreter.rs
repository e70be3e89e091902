//! Runs a Go template, within limits on its time and memory.

use super::{
    Outcome, functions,
    parser::{Branch, Node, Operand, Pipeline, Program, Term},
    value::Value,
};

/// The work that one rendering may do, in bytes that are written or compared. It bounds its memory too.
const MAX_BYTES: usize = 256 << 20;

/// What evaluating a node or an operand counts as. Published templates take under 200 such steps for each message.
const STEP_BYTES: usize = 16;

/// What is left of [`MAX_BYTES`].
pub(super) struct Budget(usize);

impl Budget {
    pub fn spend(&mut self, bytes: usize) -> Outcome<()> {
        self.0 = self.0.checked_sub(bytes).ok_or("runs for too long, or writes too much")?;
        Ok(())
    }

    pub fn append(&mut self, text: &mut String, more: &str) -> Outcome<()> {
        self.spend(more.len())?;
        text.push_str(more);
        Ok(())
    }
}

/// How a block ended.
#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
    /// The place of the model's reply has been reached.
    Stop,
}

pub(super) struct Interpreter<'a> {
    program: &'a Program,
    pub output: String,
    budget: Budget,
    /// The variables in scope, innermost last.
    variables: Vec<(&'a str, Value)>,
    stops_at_response: bool,
}

impl<'a> Interpreter<'a> {
    pub fn new(program: &'a Program) -> Self {
        let budget = Budget(MAX_BYTES);
        Self { program, output: String::new(), budget, variables: Vec::new(), stops_at_response: false }
    }

    /// Adds a run of the template to the output. With `stops_at_response`, it ends after printing `.Response`.
    pub fn run(&mut self, data: &Value, stops_at_response: bool) -> Outcome<()> {
        self.variables = vec![("$", data.clone())];
        self.stops_at_response = stops_at_response;
        self.block(&self.program.nodes, data).map(drop)
    }

    fn block(&mut self, nodes: &'a [Node], dot: &Value) -> Outcome<Flow> {
        for node in nodes {
            self.budget.spend(STEP_BYTES)?;
            let scope = self.variables.len();
            let flow = match node {
                Node::Text(text) => self.budget.append(&mut self.output, text).map(|()| Flow::Next)?,
                Node::Action(pipeline) => self.action(pipeline, dot)?,
                Node::Choice { branches, otherwise } => self.choice(branches, otherwise, dot)?,
                Node::Range { pipeline, body, otherwise } => self.range(pipeline, body, otherwise, dot)?,
                Node::Break => Flow::Break,
                Node::Continue => Flow::Continue,
                Node::AfterResponse if self.stops_at_response => Flow::Stop,
                Node::AfterResponse => Flow::Next,
            };
            if !matches!(node, Node::Action(_)) {
                self.variables.truncate(scope);
            }
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn action(&mut self, pipeline: &'a Pipeline, dot: &Value) -> Outcome<Flow> {
        let value = self.pipeline(pipeline, dot)?;
        if pipeline.variables.is_empty() {
            let text = if let Value::Nil = value { "<no value>".to_owned() } else { value.to_string() };
            self.budget.append(&mut self.output, &text)?;
        }
        Ok(Flow::Next)
    }

    fn choice(&mut self, branches: &'a [Branch], otherwise: &'a [Node], dot: &Value) -> Outcome<Flow> {
        for Branch { condition, sets_dot, body } in branches {
            let value = self.pipeline(condition, dot)?;
            if value.is_true() {
                return self.block(body, if *sets_dot { &value } else { dot });
            }
        }
        self.block(otherwise, dot)
    }

    fn range(&mut self, pipeline: &'a Pipeline, body: &'a [Node], otherwise: &'a [Node], dot: &Value) -> Outcome<Flow> {
        let whole = self.commands(pipeline, dot)?;
        if !whole.is_true() {
            return self.block(otherwise, dot);
        }
        let entries: Box<dyn Iterator<Item = (Value, Value)>> = match whole.plain() {
            Value::List(..) => Box::new((0..).map(Value::Int).zip(whole.items().iter().cloned())),
            Value::Map(entries) => Box::new(entries.iter().map(|(key, item)| (Value::Text(key.clone()), item.clone()))),
            &Value::Int(count) => Box::new((0..count).map(|number| (Value::Int(number), Value::Int(number)))),
            _ => return Err("ranges over a value that is neither a list nor a map".into()),
        };
        let scope = self.variables.len();
        for (key, item) in entries {
            self.budget.spend(STEP_BYTES)?;
            self.variables.truncate(scope);
            // A single variable gets the item.
            for (name, value) in pipeline.variables.iter().rev().zip([item.clone(), key]) {
                self.set(name, value, pipeline.declares)?;
            }
            match self.block(body, &item)? {
                Flow::Break => break,
                Flow::Stop => return Ok(Flow::Stop),
                Flow::Next | Flow::Continue => {}
            }
        }
        Ok(Flow::Next)
    }

    fn pipeline(&mut self, pipeline: &'a Pipeline, dot: &Value) -> Outcome<Value> {
        let value = self.commands(pipeline, dot)?;
        for name in &pipeline.variables {
            self.set(name, value.clone(), pipeline.declares)?;
        }
        Ok(value)
    }

    fn commands(&mut self, pipeline: &'a Pipeline, dot: &Value) -> Outcome<Value> {
        let mut piped = None;
        for command in &pipeline.commands {
            piped = Some(match &command[..] {
                [Operand { term: Term::Function(name), .. }, arguments @ ..] => {
                    self.call(name, arguments, piped, dot)?
                }
                [operand] if piped.is_none() => self.operand(operand, dot)?,
                _ => return Err("gives arguments to what is not a function".into()),
            });
        }
        Ok(piped.unwrap_or(Value::Nil))
    }

    fn call(&mut self, name: &str, arguments: &'a [Operand], piped: Option<Value>, dot: &Value) -> Outcome<Value> {
        self.budget.spend(STEP_BYTES)?;
        // `and` returns its first false argument and `or` its first true one, or else the last.
        let decisive = matches!(name, "and" | "or").then_some(name == "or");
        let mut values = Vec::new();
        for argument in arguments {
            let value = self.operand(argument, dot)?;
            if decisive == Some(value.is_true()) {
                return Ok(value);
            }
            values.push(value);
        }
        values.extend(piped);
        match values.last() {
            Some(last) if decisive.is_some() => Ok(last.clone()),
            _ => functions::call(name, &values, &mut self.budget),
        }
    }

    fn operand(&mut self, Operand { term, fields }: &'a Operand, dot: &Value) -> Outcome<Value> {
        self.budget.spend(STEP_BYTES * (1 + fields.len()))?;
        let value = match term {
            Term::Dot => dot.clone(),
            Term::Variable(name) => self.variable(name)?.clone(),
            Term::Function(name) => self.call(name, &[], None, dot)?,
            Term::Nil => Value::Nil,
            Term::Bool(flag) => Value::Bool(*flag),
            Term::Int(number) => Value::Int(*number),
            Term::Text(text) => self.budget.spend(text.len()).map(|()| text.as_str().into())?,
            Term::Parentheses(pipeline) => self.pipeline(pipeline, dot)?,
        };
        fields.iter().try_fold(value, |value, name| value.field(name))
    }

    fn variable(&mut self, name: &str) -> Outcome<&mut Value> {
        self.budget.spend(self.variables.len() + name.len())?;
        let found = self.variables.iter_mut().rfind(|(own, _)| *own == name);
        found.map(|(_, value)| value).ok_or_else(|| format!("uses `{name}` without declaring it"))
    }

    fn set(&mut self, name: &'a str, value: Value, declares: bool) -> Outcome<()> {
        if declares {
            self.variables.push((name, value));
        } else {
            *self.variable(name)? = value;
        }
        Ok(())
    }
}
