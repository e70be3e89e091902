//! Turns stages of a plan into a blueprint: gives each value a buffer, and each op its dispatches.

mod attention;
mod products;
mod recurrent;
mod rowwise;

use std::{collections::HashMap, mem, ops::Range};

use tokenmill_core::{CacheKind, Identity, Limits, Op, Plan, Result, Value, ValueShape, ensure};

use crate::{
    Traits,
    blueprint::{BATCH, Blueprint, BufferId, Contents, Dispatch, Launch, Pool, Program, Source},
    feed::{Shape, describe_batch},
    shader::Kernel,
};
use products::{Bank, Prepared};

/// A value, and the buffer that holds it. An op's outputs never share a buffer with its inputs.
#[derive(Clone, Copy)]
struct Slot {
    buffer: BufferId,
    shape: ValueShape,
    pending: Pending,
}

/// An op that the readers of a value do themselves, which saves a dispatch and the wait for it.
#[derive(Clone, Copy)]
enum Pending {
    None,
    Norm { scale: BufferId, epsilon: f32 },
    Rope { angles: BufferId, pairs: usize },
}

/// It fails if the adapter could not bind the result.
pub(crate) fn lower<'a>(
    traits: &'a Traits,
    plan: &'a Plan,
    stages: Range<usize>,
    limits: &'a Limits,
) -> Result<Blueprint<'a>> {
    plan.check_segment(&stages, limits)?;
    let mut lowering = Lowering {
        traits,
        plan,
        limits,
        blueprint: Blueprint::default(),
        program: Program::default(),
        name: "",
        slots: HashMap::new(),
        readers: HashMap::new(),
        holders: HashMap::new(),
        temporaries: Vec::new(),
        prepared: Vec::new(),
        banks: HashMap::new(),
        caches: HashMap::new(),
    };
    lowering.buffer(Contents::Zeros(Source::Batch.bytes(&Shape::largest(limits), limits)));
    lowering.blueprint.replay.sources.push((Source::Batch, BATCH));
    if let Some(input) = plan.input_of(stages.start) {
        let slot = lowering.define(input);
        lowering.program.sources.push((Source::Input(slot.shape), slot.buffer));
    }
    let head = plan.draft_head_of(&stages);
    let results = Vec::from_iter([plan.stages[stages.end - 1].output].into_iter().chain(head.map(|head| head.hidden)));
    lowering.blueprint.step = lowering.program(plan.ops(stages).collect(), &results);
    lowering.blueprint.draft =
        head.map(|head| lowering.program(head.stage.ops.iter().collect(), &[head.stage.output, head.next_hidden]));
    lowering.blueprint.check(traits, limits)?;
    Ok(lowering.blueprint)
}

struct Lowering<'a> {
    traits: &'a Traits,
    plan: &'a Plan,
    limits: &'a Limits,
    blueprint: Blueprint<'a>,
    program: Program,
    /// That of the op in hand.
    name: &'static str,
    slots: HashMap<Value, Slot>,
    /// The ops that read each value. A result has none, so that nothing about it is left pending.
    readers: HashMap<Value, Vec<&'a Op>>,
    /// How many live values are in each buffer that can be used again.
    holders: HashMap<BufferId, usize>,
    /// What the op in hand has taken, and the inputs that it has prepared.
    temporaries: Vec<BufferId>,
    prepared: Vec<Prepared>,
    banks: HashMap<Vec<Vec<Identity>>, Vec<Bank>>,
    caches: HashMap<usize, Pool>,
}

impl<'a> Lowering<'a> {
    /// Each value gives up its buffer after its last use.
    fn program(&mut self, ops: Vec<&'a (&'static str, Op)>, results: &[Value]) -> Program {
        for (_, op) in &ops {
            for value in op.inputs().into_iter().filter(|value| !results.contains(value)) {
                self.readers.entry(value).or_default().push(op);
            }
        }
        self.program.sources.push((Source::Batch, BATCH));
        for (spent, (name, op)) in Op::spent_values(&ops, results).into_iter().zip(ops) {
            self.name = name;
            self.lower(op);
            self.prepared.clear();
            mem::take(&mut self.temporaries).into_iter().for_each(|buffer| self.release(buffer));
            spent.into_iter().for_each(|value| self.free(value));
        }
        self.program.results =
            results.iter().map(|value| (self.slots[value].shape, self.slots[value].buffer)).collect();
        results.iter().for_each(|&value| self.free(value));
        mem::take(&mut self.program)
    }

    fn lower(&mut self, op: &'a Op) {
        match op {
            Op::Linear { input, projections } => self.linear(*input, projections),
            Op::GatedLinear { input, gate, up, activation, output } => {
                self.gated_linear(*input, [gate, up], *activation, *output)
            }
            Op::Experts { input, scores, moe, residual, output } => {
                self.experts([*input, *scores], moe, *residual, *output)
            }
            &Op::Attention { query, stored, cache, scale, attention_mask, output } => {
                stored.into_iter().for_each(|stored| self.store("store keys and values", stored, cache));
                self.attention(query, cache, scale, attention_mask, output);
            }
            &Op::KvWrite { stored, cache } => self.store(self.name, stored, cache),
            Op::TokenShift { input, output } => self.convolve(*input, None, *output),
            Op::CausalConv1d { input, taps, output } => self.convolve(*input, Some(taps), *output),
            Op::DeltaRule { inputs, delta_net, output } => self.delta_rule(inputs, delta_net, *output),
            Op::Embed { table, output } => self.embed(table, *output),
            Op::Norm { input, scale, epsilon, residual, output } => {
                self.norm(*input, scale, None, *epsilon, *residual, *output)
            }
            Op::LayerNorm { input, scale, shift, epsilon, output } => {
                self.norm(*input, scale, Some(shift), *epsilon, None, *output)
            }
            Op::Rope { input, head_size, rope_config, output } => self.rope(*input, *head_size, rope_config, *output),
            Op::InputEmbeds { output } => self.given(*output),
            Op::Im2Col { input, conv_shape, output } => self.patches(*input, conv_shape, *output),
            Op::AddPositions { input, table, output } => self.with_numbers("positions", *input, table, *output),
            Op::Scale { input, factor, output } => self.with_numbers("scale", *input, &[*factor], *output),
            Op::SoftCap { input, cap, output } => self.with_numbers("cap", *input, &[*cap], *output),
            Op::Gelu { input, output } => self.map(self.mapping("gelu", *input), *output),
            Op::SelectRows { input, output } => self.map(self.mapping("wanted", *input), *output),
            Op::Join { inputs, output } => self.join(*inputs, *output),
            &Op::SelectColumns { input, start, output } => self.select_columns(input, start, output),
            &Op::Gate { input, gate, activation, output } => self.gate(input, gate, activation, output),
        }
    }

    fn buffer(&mut self, contents: Contents<'a>) -> BufferId {
        self.blueprint.buffers.push(contents);
        BufferId(self.blueprint.buffers.len() - 1)
    }

    fn numbers(&mut self, numbers: &[f32]) -> BufferId {
        self.buffer(Contents::Words(bytemuck::cast_slice(numbers).to_vec()))
    }

    /// A buffer that the CPU fills before each step.
    fn source(&mut self, source: Source) -> BufferId {
        let buffer = self.buffer(Contents::Zeros(source.bytes(&Shape::largest(self.limits), self.limits)));
        self.program.sources.push((source, buffer));
        buffer
    }

    fn allocate(&mut self, bytes: usize) -> BufferId {
        let fits = |(buffer, holders): &(&BufferId, &usize)| {
            **holders == 0 && self.blueprint.buffers[buffer.0].bytes() == bytes
        };
        let spare = self.holders.iter().filter(fits).map(|(&buffer, _)| buffer).min_by_key(|buffer| buffer.0);
        let buffer = spare.unwrap_or_else(|| self.buffer(Contents::Zeros(bytes)));
        self.holders.insert(buffer, 1);
        buffer
    }

    /// It lasts until the end of the op.
    fn temporary(&mut self, bytes: usize) -> BufferId {
        let buffer = self.allocate(bytes);
        self.temporaries.push(buffer);
        buffer
    }

    fn release(&mut self, buffer: BufferId) {
        self.holders.entry(buffer).and_modify(|holders| *holders -= 1);
    }

    fn define(&mut self, value: Value) -> Slot {
        let shape = self.plan.shape(value);
        let slot =
            Slot { buffer: self.allocate(Shape::largest(self.limits).bytes(shape)), shape, pending: Pending::None };
        self.slots.insert(value, slot);
        slot
    }

    /// Leaves an op to the readers of its output, if they all can do it.
    fn defer(&mut self, input: Value, output: Value, pending: Pending, can_do: impl Fn(&Op) -> bool) -> bool {
        let is_deferred = self.readers.get(&output).is_some_and(|readers| readers.iter().all(|op| can_do(op)));
        if is_deferred {
            let slot = Slot { pending, ..self.slots[&input] };
            self.holders.entry(slot.buffer).and_modify(|holders| *holders += 1);
            self.slots.insert(output, slot);
        }
        is_deferred
    }

    fn free(&mut self, value: Value) {
        self.slots.remove(&value).into_iter().for_each(|slot| self.release(slot.buffer));
    }

    fn pool(&mut self, store: CacheKind, page_bytes: usize) -> Pool {
        let page_bytes = page_bytes.max(1).next_multiple_of(16);
        let shard_pages = (self.traits.binding_bytes / page_bytes).max(1);
        let count = self.limits.count(store).div_ceil(shard_pages).clamp(1, self.traits.most_shards);
        let pool = Pool {
            store,
            page_bytes,
            shard_pages,
            shards: (0..count).map(|_| self.buffer(Contents::Zeros(0))).collect(),
        };
        self.blueprint.pools.push(pool.clone());
        pool
    }

    fn kernel(&self, template: &'static str) -> Kernel {
        describe_batch(Kernel::new(template, BATCH), self.limits).set("subgroups", self.traits.features.subgroups)
    }

    fn push(&mut self, kernel: Kernel, launch: impl Fn(&Shape) -> Launch + Send + 'static) {
        self.program.dispatches.push(Dispatch { name: self.name, kernel, launch: Box::new(launch) });
    }

    /// For a kernel that reads no weights or cache.
    fn push_light(&mut self, kernel: Kernel, groups: impl Fn(&Shape) -> [usize; 3] + Send + 'static) {
        self.push(kernel, move |shape| Launch { groups: groups(shape), bytes: 0 });
    }
}

impl Pool {
    /// Gives a kernel the pool, as an array of `element`, which has `size` bytes.
    fn bind(&self, kernel: Kernel, (element, size): (&str, usize), is_written: bool) -> Kernel {
        let kernel = kernel
            .sizes([
                ("pool_shards", self.shards.len()),
                ("shard_pages", self.shard_pages),
                ("page_len", self.page_bytes / size),
            ])
            .set("pool_type", element)
            .set("pool_is_written", is_written);
        let bind =
            |kernel: Kernel, (number, &shard)| kernel.bind(&format!("pool{number}"), element, Some(shard), !is_written);
        self.shards.iter().enumerate().fold(kernel, bind)
    }
}

impl Blueprint<'_> {
    /// Refuses what the adapter cannot bind.
    fn check(&self, traits: &Traits, limits: &Limits) -> Result<()> {
        let holds = |pool: &Pool| {
            pool.page_bytes <= traits.binding_bytes && limits.count(pool.store) <= pool.shard_pages * pool.shards.len()
        };
        ensure!(
            self.pools.iter().all(holds) && self.buffers.iter().all(|buffer| buffer.bytes() <= traits.binding_bytes),
            Runtime,
            "this needs larger buffers than the {} MiB that the GPU can bind; lower --context or --parallel, or use --device cpu",
            traits.binding_bytes >> 20
        );
        Ok(())
    }
}
