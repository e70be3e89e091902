//! The portable executor: an interpreter of ML Programs for any CPU.
//!
//! Values between ops are f32, whatever the graph declares, since sums in real models exceed the range of f16. Only
//! casts, states and a function's outputs are rounded to their declared type.

mod compile;
mod constant;
mod narrow;
mod ops;
mod palette;

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use half::f16;
use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_cpu::{CpuDevice, Packed, TensorOps};

use crate::{
    Executor,
    program::{Function, Part, Port, Scalar, Type},
    tensor::{Tensor, zeros},
};
use compile::{Action, CompiledFunction, Compiler, Step, is_supported};
use ops::{Call, Kernel, Outputs};

/// A state that is absent is all zeros.
type States = HashMap<String, Tensor>;

pub(crate) struct Portable {
    tensor_ops: RefCell<TensorOps>,
    compiled_functions: Vec<(CompiledFunction, Arc<Packed>)>,
    states: HashMap<usize, States>,
    is_narrowed: bool,
}

/// Fails if these functions use ops that this executor lacks. The error names each such op and its file.
pub(crate) fn check_ops<'a>(parts: impl Iterator<Item = (&'a Part, Vec<&'a Function>)>) -> Result<()> {
    let mut unsupported = Vec::new();
    for (part, functions) in parts {
        let mut kinds =
            BTreeSet::from_iter(functions.iter().flat_map(|function| &function.ops).map(|op| op.kind.as_str()));
        kinds.retain(|kind| !is_supported(kind));
        if !kinds.is_empty() {
            unsupported.push(format!("{} in {}", Vec::from_iter(kinds).join(", "), part.path.display()));
        }
    }
    let remedy = "run the bundle with Core ML on a Mac";
    ensure!(
        unsupported.is_empty(),
        Model,
        "the portable executor does not support these ops: {}; {remedy}",
        unsupported.join("; ")
    );
    Ok(())
}

impl Portable {
    pub fn new(device: &CpuDevice) -> Result<Self> {
        Ok(Self {
            tensor_ops: TensorOps::new(device)?.into(),
            compiled_functions: Vec::new(),
            states: HashMap::new(),
            is_narrowed: false,
        })
    }
}

impl Executor for Portable {
    fn load(&mut self, _: &Part, functions: &[&Function]) -> Result<()> {
        let mut compiler = Compiler::default();
        let compiled_functions =
            functions.iter().map(|function| compiler.compile(function)).collect::<Result<Vec<_>>>()?;
        let packed = Arc::new(self.tensor_ops.get_mut().pack(&compiler.weights)?);
        self.compiled_functions.extend(compiled_functions.into_iter().map(|compiled| (compiled, packed.clone())));
        Ok(())
    }

    fn renew(&mut self, states: usize, _: usize) {
        self.states.remove(&states);
    }

    fn can_narrow(&self) -> bool {
        true
    }

    fn narrow(&mut self, is_narrowed: bool) {
        self.is_narrowed = is_narrowed;
    }

    fn predict(&mut self, function: usize, states: usize, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (compiled, packed) = &self.compiled_functions[function];
        let states = self.states.entry(states).or_default();
        let mut registers = Vec::with_capacity(compiled.registers);
        for (port, input) in compiled.inputs.iter().zip(inputs) {
            if !self.is_narrowed {
                check(&port.kind, &input)?;
            }
            registers.push(Some(if port.kind.scalar.is_float() {
                input.typed::<f32>()?
            } else {
                input.typed::<i32>()?
            }));
        }
        registers.resize(compiled.registers, None);
        let declared = self.is_narrowed.then(|| compiled.inputs.iter().map(|port| &port.kind).enumerate().collect());
        let mut frame = Frame { tensor_ops: &self.tensor_ops, packed, registers, states, declared };
        for step in &compiled.steps {
            frame.run(step).map_err(|cause| Error::new(cause.kind(), format!("{}: {cause}", step.label)))?;
        }
        compiled.outputs.iter().map(|(operand, scalar)| rounded(operand.tensor(&frame.registers)?, *scalar)).collect()
    }
}

fn check(kind: &Type, tensor: &Tensor) -> Result<()> {
    ensure!(kind.allows(tensor.shape()), Model, "a value is {:?}, but the graph declares {kind}", tensor.shape());
    Ok(())
}

fn rounded(tensor: &Tensor, scalar: Scalar) -> Result<Tensor> {
    match scalar {
        Scalar::F16 => tensor.typed::<f16>(),
        _ if scalar.is_float() => tensor.typed::<f32>(),
        _ => tensor.typed::<i32>(),
    }
}

/// One call of a function.
struct Frame<'a> {
    tensor_ops: &'a RefCell<TensorOps>,
    packed: &'a Packed,
    registers: Vec<Option<Tensor>>,
    states: &'a mut States,
    /// Set if the call is narrowed. It has the type that each register's value would have in a call of full size.
    declared: Option<HashMap<usize, &'a Type>>,
}

impl<'f> Frame<'f> {
    fn call<'a>(&'a self, step: &'a Step) -> Call<'a> {
        Call {
            tensor_ops: self.tensor_ops,
            packed: self.packed,
            registers: &self.registers,
            arguments: &step.arguments,
        }
    }

    /// The result of a step that works differently in a narrowed call, or `None` for any other step.
    fn adapted(&self, step: &Step) -> Option<Result<Tensor>> {
        let declared_types = self.declared.as_ref()?;
        let register = step.register("x")?;
        let x = self.registers[register].as_ref()?;
        let declared = declared_types.get(&register)?;
        match step.action {
            Action::Reshape(_) => narrow::reshape(x, declared, &step.outputs.first()?.1),
            Action::Slice(_) => narrow::slice(&self.call(step), x, declared),
            _ => None,
        }
    }

    fn run(&mut self, step: &'f Step) -> Result<()> {
        let mut results = Outputs::from_iter(self.adapted(step).transpose()?);
        match &step.action {
            _ if !results.is_empty() => {}
            Action::Compute(kernel) | Action::Reshape(kernel) | Action::Slice(kernel) => match kernel {
                Kernel::One(kernel) => results.push(kernel(&self.call(step))?),
                Kernel::Many(kernel) => results = kernel(&self.call(step))?,
            },
            Action::Read(state) => results.push(self.read(state)?),
            Action::Write(state) => {
                let value = rounded(self.call(step).tensor("data")?, state.kind.scalar)?;
                check(&state.kind, &value)?;
                self.states.insert(state.name.clone(), value);
            }
            Action::Update(replaced) => results.push(self.update(step, replaced.as_deref())?),
        }
        ensure!(
            results.len() == step.outputs.len(),
            Model,
            "it gives {} values, not {}",
            results.len(),
            step.outputs.len()
        );
        for ((register, kind), result) in step.outputs.iter().zip(results) {
            match &mut self.declared {
                Some(declared) => drop(declared.insert(*register, kind)),
                None => check(kind, &result)?,
            }
            self.registers[*register] = Some(result);
        }
        for &register in &step.last_uses {
            self.registers[register] = None;
        }
        Ok(())
    }

    fn read(&mut self, state: &Port) -> Result<Tensor> {
        if !self.states.contains_key(&state.name) {
            let shape = state.kind.fixed().ok_or_else(|| error!(Model, "the state has no fixed shape"))?;
            let zeros = match state.kind.scalar {
                Scalar::F16 => Tensor::new::<f16>(&shape, zeros(&shape)?),
                scalar => rounded(&Tensor::new::<f32>(&shape, zeros(&shape)?), scalar)?,
            };
            self.states.insert(state.name.clone(), zeros);
        }
        Ok(self.states[&state.name].clone())
    }

    /// Updates a slice in place, unless the old value is still needed. Copying the whole KV cache for each key, as the
    /// graph literally says, would move gigabytes per token.
    fn update(&mut self, step: &Step, replaced: Option<&str>) -> Result<Tensor> {
        let call = self.call(step);
        let mut target = call.tensor("x")?.clone();
        let mut values = call.tensor("update")?.clone();
        let slice = ops::Slice::of(&call, target.shape())?;
        if values.shares_storage(&target) {
            values = values.copied()?;
        }
        for &register in &step.last_uses {
            self.registers[register] = None;
        }
        match replaced {
            Some(state) => {
                self.states.remove(state);
                // Slices that are still in use are cheaper to copy than the state.
                let others = if target.is_shared() { &mut self.registers[..] } else { &mut [] };
                for other in others.iter_mut().flatten() {
                    if other.shares_storage(&target) && other.count() < target.count() {
                        *other = other.copied()?;
                    }
                }
            }
            None if !target.is_int() => target = target.typed::<f32>()?,
            None => {}
        }
        target.update(|view| slice.apply(view), &values)?;
        Ok(target)
    }
}

#[cfg(test)]
mod tests;
