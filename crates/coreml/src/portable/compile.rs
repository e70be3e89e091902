//! Turns functions into steps over numbered registers, and gathers the weights that are to be packed.

use std::{collections::HashMap, sync::Arc};

use half::f16;
use smallvec::SmallVec;
use tokenmill_core::{DType, Result, Weight, WeightId, ensure, error};

use super::{
    constant::{Constant, UNPACKING_OPS, unpack},
    ops::{Kernel, Key, Operand, kernel},
};
use crate::program::{Argument, Content, Function, Literal, Op, Port, Scalar, Type};

/// A constant with at most this many elements is a setting, such as an axis. Equal settings are shared between ops.
const SETTING_LEN: usize = 8;

pub(super) enum Action {
    Compute(Kernel),
    /// `Reshape` and `Slice` run like `Compute`, unless the call is [narrowed](super::narrow).
    Reshape(Kernel),
    Slice(Kernel),
    Read(Box<Port>),
    Write(Box<Port>),
    /// A `slice_update`. It names the state, if any, that its result overwrites before that state is read again. The
    /// update can then be done in place.
    Update(Option<String>),
}

/// One op of a compiled function.
///
/// Streaming the weights evicts everything else from the CPU's caches between calls. So a step keeps its data inline,
/// where it is prefetched, or shares it with many other steps.
pub(super) struct Step {
    /// The step's name in error messages.
    pub label: Box<str>,
    pub action: Action,
    /// A parameter that takes several values has an entry for each.
    pub arguments: SmallVec<[(Key, Operand); 4]>,
    pub outputs: SmallVec<[(usize, Arc<Type>); 1]>,
    /// The registers that no later step reads.
    pub last_uses: SmallVec<[usize; 2]>,
}

impl Step {
    pub fn register(&self, name: &str) -> Option<usize> {
        self.arguments.iter().find(|(own, _)| *own == Key::of(name))?.1.register()
    }
}

/// A function as steps over registers. Its inputs are in the first registers.
pub(super) struct CompiledFunction {
    pub inputs: Vec<Port>,
    pub steps: Vec<Step>,
    pub outputs: Vec<(Operand, Scalar)>,
    pub registers: usize,
}

pub(super) fn is_supported(kind: &str) -> bool {
    ["const", "read_state", "write_state", "slice_update"].contains(&kind)
        || UNPACKING_OPS.contains(&kind)
        || kernel(kind).is_some()
}

/// What the functions of one model share.
#[derive(Default)]
pub(super) struct Compiler<'a> {
    pub weights: Vec<Weight>,
    weight_indices: HashMap<WeightId, usize>,
    /// The results of unpacking ops, by the addresses of their arguments.
    unpacked: HashMap<(Vec<usize>, Vec<Option<usize>>), Constant<'a>>,
    /// The weights that were built from constants, by the address of the constant. The constant is kept too, so that
    /// its address is not reused.
    expanded: HashMap<usize, (Constant<'a>, Weight)>,
    /// The shared settings, by their `Debug` text.
    settings: HashMap<String, Operand>,
    types: HashMap<Vec<Option<usize>>, Arc<Type>>,
}

#[derive(Clone)]
enum Value<'a> {
    Register(usize),
    Constant(Constant<'a>),
}

struct Scope<'a> {
    values: HashMap<&'a str, Value<'a>>,
    registers: usize,
}

impl<'a> Scope<'a> {
    fn define(&mut self, port: &'a Port) -> usize {
        self.values.insert(&port.name, Value::Register(self.registers));
        self.registers += 1;
        self.registers - 1
    }

    fn named(&self, name: &str) -> Result<Value<'a>> {
        self.values.get(name).cloned().ok_or_else(|| error!(Model, "`{name}` is used before it is defined"))
    }

    fn value(&self, argument: &'a Argument) -> Result<Value<'a>> {
        match argument {
            Argument::Name(name) => self.named(name),
            Argument::Literal(literal) => Ok(Value::Constant(Constant::Literal(literal))),
        }
    }

    fn constant(&self, op: &'a Op, name: &str) -> Result<Constant<'a>> {
        match op.argument(name).map(|argument| self.value(argument)).transpose()? {
            Some(Value::Constant(constant)) => Ok(constant),
            _ => Err(error!(Model, "`{name}` must be a constant")),
        }
    }

    /// Whether the parameter `name` is a weight matrix, whose rows the op multiplies its input by.
    fn multiplies_by(&self, op: &'a Op, name: &str, shape: &[usize]) -> bool {
        let setting = |name: &str, default: i32| match op.argument(name) {
            Some(_) => self.constant(op, name).and_then(|constant| constant.int()).ok(),
            None => Some(default),
        };
        shape.len() >= 2
            && !shape.contains(&0)
            && match (op.kind.as_str(), name) {
                ("linear", "weight") => true,
                ("conv", "weight") => setting("groups", 1) == Some(1),
                ("matmul", "y") => shape.len() == 2 && setting("transpose_y", 0) == Some(1),
                _ => false,
            }
    }
}

impl<'a> Compiler<'a> {
    pub fn compile(&mut self, function: &'a Function) -> Result<CompiledFunction> {
        let mut scope = Scope { values: HashMap::new(), registers: 0 };
        for port in &function.inputs {
            scope.define(port);
        }
        let mut steps = Vec::new();
        for op in &function.ops {
            let name = op.outputs.first().map_or("", |port| &port.name);
            let step = self.step(function, op, &mut scope);
            steps.extend(
                step.map_err(|cause| error!(Model, "the {} `{name}` of `{}`: {cause}", op.kind, function.name))?,
            );
        }
        let output = |port: &Port| Ok((plain(scope.named(&port.name)?)?, port.kind.scalar));
        let mut outputs = function.outputs.iter().map(output).collect::<Result<Vec<_>>>()?;
        analyze_liveness(&mut steps, &outputs, scope.registers);
        let registers = reuse_registers(&mut steps, &mut outputs, function.inputs.len(), scope.registers);
        Ok(CompiledFunction { inputs: function.inputs.clone(), steps, outputs, registers })
    }

    fn step(&mut self, function: &Function, op: &'a Op, scope: &mut Scope<'a>) -> Result<Option<Step>> {
        let state = || {
            let port = function.states.iter().find(|port| Some(&*port.name) == op.variable("input"));
            port.filter(|port| port.kind.fixed().is_some())
                .cloned()
                .ok_or_else(|| error!(Model, "`input` is no state of a fixed shape"))
        };
        let action = match (op.kind.as_str(), &op.outputs[..]) {
            (kind, [port]) if kind == "const" || UNPACKING_OPS.contains(&kind) => {
                let constant = if kind == "const" { scope.constant(op, "val")? } else { self.unpack(op, port, scope)? };
                scope.values.insert(&port.name, Value::Constant(constant));
                return Ok(None);
            }
            ("read_state", _) => Action::Read(state()?.into()),
            ("write_state", _) => Action::Write(state()?.into()),
            ("slice_update", _) => Action::Update(None),
            (kind, _) => {
                let kernel = kernel(kind).ok_or_else(|| error!(Model, "it is not supported"))?;
                match kind {
                    "reshape" => Action::Reshape(kernel),
                    "slice_by_index" => Action::Slice(kernel),
                    _ => Action::Compute(kernel),
                }
            }
        };
        let has_state = matches!(action, Action::Read(_) | Action::Write(_));
        let mut arguments = SmallVec::new();
        for (name, values) in op.arguments.iter().filter(|(name, _)| !(has_state && name == "input")) {
            for argument in values {
                arguments.push((Key::of(name), self.operand(op, name, scope.value(argument)?, scope)?));
            }
        }
        let mut shared =
            |kind: &Type| self.types.entry(kind.shape.clone()).or_insert_with(|| kind.clone().into()).clone();
        let outputs = op.outputs.iter().map(|port| (scope.define(port), shared(&port.kind))).collect();
        let label = format!("the {} `{}`", op.kind, op.outputs.first().map_or("", |port| &port.name)).into();
        Ok(Some(Step { label, action, arguments, outputs, last_uses: SmallVec::new() }))
    }

    fn unpack(&mut self, op: &'a Op, result: &Port, scope: &Scope<'a>) -> Result<Constant<'a>> {
        let arguments = op.arguments.iter().map(|(name, _)| Ok((name.as_str(), scope.constant(op, name)?)));
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        let addresses: Option<Vec<_>> = arguments.iter().map(|(_, constant)| constant.address()).collect();
        let key = addresses.map(|addresses| (addresses, result.kind.shape.clone()));
        if let Some(known) = key.as_ref().and_then(|key| self.unpacked.get(key)) {
            return Ok(known.clone());
        }
        let constant = unpack(&op.kind, &arguments, result.kind.scalar)?;
        ensure!(result.kind.allows(constant.shape()), Model, "it gives {:?}, not {}", constant.shape(), result.kind);
        if let Some(key) = key {
            self.unpacked.insert(key, constant.clone());
        }
        Ok(constant)
    }

    fn operand(&mut self, op: &'a Op, name: &str, value: Value<'a>, scope: &Scope<'a>) -> Result<Operand> {
        let Value::Constant(constant) = &value else { return plain(value) };
        let is_weight = scope.multiplies_by(op, name, constant.shape());
        match constant {
            Constant::Palette(palette)
                if palette.matrix().is_some() && (is_weight || (op.kind == "gather" && name == "x")) =>
            {
                Ok(Operand::Palette(palette.clone()))
            }
            _ if is_weight => {
                let weight = self.weight(constant)?;
                let index = *self.weight_indices.entry(weight.identity()).or_insert_with(|| {
                    self.weights.push(weight);
                    self.weights.len() - 1
                });
                Ok(Operand::Packed(index, Arc::new(constant.shape().into())))
            }
            Constant::Literal(literal) if literal.shape.iter().product::<usize>() <= SETTING_LEN => {
                let spelling = match &literal.content {
                    Content::Bytes(bytes) => format!("{literal:?} {:?}", &bytes[..]),
                    _ => format!("{literal:?}"),
                };
                let known = self.settings.get(&spelling).cloned().map_or_else(|| plain(value), Ok)?;
                Ok(self.settings.entry(spelling).or_insert(known).clone())
            }
            _ => plain(value),
        }
    }

    fn weight(&mut self, constant: &Constant<'a>) -> Result<Weight> {
        let rows = constant.shape()[0];
        let columns = constant.shape()[1..].iter().product();
        let address = match constant {
            Constant::Literal(Literal {
                scalar: scalar @ (Scalar::F16 | Scalar::F32),
                content: Content::Bytes(bytes),
                ..
            }) => {
                let dtype = if *scalar == Scalar::F16 { DType::F16 } else { DType::F32 };
                return Weight::new(dtype, rows, columns, bytes.clone());
            }
            Constant::Literal(literal) => std::ptr::from_ref(*literal).addr(),
            Constant::Palette(palette) => Arc::as_ptr(palette).addr(),
            Constant::Expanded(tensor) => tensor.address(),
        };
        if let Some((_, weight)) = self.expanded.get(&address) {
            return Ok(weight.clone());
        }
        let tensor = constant.tensor()?;
        let (dtype, bytes) = match tensor.storage::<f16>() {
            Some(_) => (DType::F16, bytemuck::cast_slice(&tensor.values::<f16>()?).to_vec()),
            None => (DType::F32, bytemuck::cast_slice(&tensor.values::<f32>()?).to_vec()),
        };
        let weight = Weight::new(dtype, rows, columns, bytes.into())?;
        self.expanded.insert(address, (constant.clone(), weight.clone()));
        Ok(weight)
    }
}

fn plain(value: Value) -> Result<Operand> {
    match value {
        Value::Register(register) => Ok(Operand::Register(register)),
        Value::Constant(Constant::Literal(Literal { content: Content::Text(text), .. })) => {
            Ok(Operand::Text(Arc::new(text.clone())))
        }
        Value::Constant(constant) => Ok(Operand::Tensor(Arc::new(constant.tensor()?))),
    }
}

/// Finds each register's last use, and the updates that may change a state in place.
fn analyze_liveness(steps: &mut [Step], outputs: &[(Operand, Scalar)], registers: usize) {
    let mut is_live = vec![false; registers];
    for register in outputs.iter().filter_map(|(operand, _)| operand.register()) {
        is_live[register] = true;
    }
    // For each state, the register that is next written to it, directly or through further updates.
    let mut incoming: HashMap<String, usize> = HashMap::new();
    for step in steps.iter_mut().rev() {
        let updated = step.register("x");
        let written = step.register("data");
        match &mut step.action {
            Action::Read(state) => drop(incoming.remove(&state.name)),
            Action::Write(state) => drop(incoming.insert(state.name.clone(), written.unwrap_or(usize::MAX))),
            Action::Update(replaced) => {
                let found = incoming.iter_mut().find(|(_, source)| step.outputs.iter().any(|(own, _)| own == *source));
                if let Some(((state, source), updated)) = found.zip(updated) {
                    *replaced = Some(state.clone());
                    *source = updated;
                }
            }
            _ => {}
        }
        let read = step.arguments.iter().filter_map(|(_, operand)| operand.register());
        let touched = read.chain(step.outputs.iter().map(|&(register, _)| register));
        step.last_uses = touched.filter(|&register| !std::mem::replace(&mut is_live[register], true)).collect();
    }
}

/// Renumbers the registers so that dead ones are reused. Returns how many are then needed.
fn reuse_registers(steps: &mut [Step], outputs: &mut [(Operand, Scalar)], inputs: usize, registers: usize) -> usize {
    let mut numbers = Vec::from_iter(0..registers);
    let mut free = Vec::new();
    let mut count = inputs;
    let renumber = |operand: &mut Operand, numbers: &[usize]| {
        if let Operand::Register(register) = operand {
            *register = numbers[*register];
        }
    };
    for step in steps {
        for (_, operand) in &mut step.arguments {
            renumber(operand, &numbers);
        }
        for (register, _) in &mut step.outputs {
            numbers[*register] = free.pop().unwrap_or(count);
            *register = numbers[*register];
            count = count.max(*register + 1);
        }
        for register in &mut step.last_uses {
            *register = numbers[*register];
        }
        free.extend(&step.last_uses);
    }
    for (operand, _) in outputs {
        renumber(operand, &numbers);
    }
    count
}
