//! Products with matrices. Each gets a kernel for one token, one for a few, and a tile, and a step runs the one that suits it.

use tokenmill_core::{Activation, DType, LinearWeights, Moe, Projection, Value, Weight};

use super::{Lowering, Pending, Slot};
use crate::{
    blueprint::{BufferId, Contents, Launch, counted},
    feed::{FEW_ROWS, Shape},
    pack::{BLOCK, Layout, Run},
    shader::Kernel,
};

/// The most outputs of one dispatch.
const MOST_OUTPUTS: usize = 4;

/// The tokens that share one pass over the weights, in a step of a few.
const TOKENS_TOGETHER: usize = 4;

/// The workgroup memory in which those are staged.
const STAGED_BYTES: usize = 20 << 10;

/// A product should have about this many workgroups, to keep the largest cards busy.
const ENOUGH_GROUPS: usize = 256;

/// How inputs meet weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Bytes,
    Halves,
    Floats,
}

impl Form {
    /// The 16-byte units of a block of inputs.
    fn units(self) -> usize {
        [3, 4, 8][self as usize]
    }
}

/// As many weights as one binding takes: some rows of a matrix, or some whole experts.
#[derive(Clone, Copy)]
pub(super) struct Bank {
    buffer: BufferId,
    layout: Layout,
    first_row: usize,
    rows: usize,
    first_expert: usize,
    experts: usize,
}

/// An input in the form that tiles read, with the factor of each row.
#[derive(Clone, Copy)]
pub(super) struct Prepared {
    of: (BufferId, Form),
    buffers: [BufferId; 2],
}

/// The experts that each row chose, and the choices that fell on each expert.
#[derive(Clone, Copy)]
struct Routing {
    choices: BufferId,
    lists: BufferId,
}

/// What a product multiplies. Each of the step's rows makes `per_row` tokens, and `sharing` of those read one input.
#[derive(Clone, Copy)]
struct Tokens {
    input: Slot,
    per_row: usize,
    sharing: usize,
    routing: Option<Routing>,
}

impl Tokens {
    fn count(&self, step: &Shape) -> usize {
        step.count(self.input.shape.rows) * self.per_row
    }

    /// Whether they are ever too few for tiles. The patches of a convolution never are.
    fn may_be_few(&self) -> bool {
        self.routing.is_some() || self.per_row == 1
    }

    fn are_few(&self, step: &Shape) -> bool {
        self.may_be_few() && step.is_few(self.input.shape.rows)
    }

    /// Tells `inputs.wgsl` what it reads.
    fn bind(&self, kernel: Kernel, columns: usize) -> Kernel {
        let element = if columns.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
        let kernel = kernel
            .reads("x", element, self.input.buffer)
            .sizes([("columns", columns), ("blocks", columns.div_ceil(BLOCK))]);
        match self.input.pending {
            Pending::Norm { scale, epsilon } => kernel.reads("norm", element, scale).float("epsilon", epsilon),
            _ => kernel,
        }
    }
}

/// What becomes of the sums.
#[derive(Default)]
struct Ending {
    /// It is set if the weights are pairs of a gate and its map.
    activation: Option<Activation>,
    residual: Option<BufferId>,
    /// Each buffer, and its width.
    outputs: Vec<(BufferId, usize)>,
}

impl<'a> Lowering<'a> {
    fn tokens(&self, input: Value, map: &LinearWeights) -> Tokens {
        let input = self.slots[&input];
        Tokens { input, per_row: input.shape.width / map.weight.columns(), sharing: 1, routing: None }
    }

    /// Maps of one type are stacked, so that one dispatch does them all.
    pub(super) fn linear(&mut self, input: Value, projections: &'a [Projection]) {
        let stack = |a: &Projection, b: &Projection| {
            a.map.weight.dtype() == b.map.weight.dtype() && a.residual.or(b.residual).is_none()
        };
        for stacked in projections.chunk_by(stack).flat_map(|all| all.chunks(MOST_OUTPUTS)) {
            let outputs = stacked.iter().map(|it| (self.define(it.output).buffer, it.map.weight.rows())).collect();
            let ending = Ending {
                activation: None,
                residual: stacked[0].residual.map(|value| self.slots[&value].buffer),
                outputs,
            };
            self.product(
                self.tokens(input, &stacked[0].map),
                &Vec::from_iter(stacked.iter().map(|it| vec![&it.map])),
                ending,
            );
        }
    }

    pub(super) fn gated_linear(
        &mut self,
        input: Value,
        linear_weights: [&'a LinearWeights; 2],
        activation: Activation,
        output: Value,
    ) {
        let output = self.define(output).buffer;
        self.gated(self.tokens(input, linear_weights[0]), &[linear_weights], activation, output);
    }

    fn gated(&mut self, tokens: Tokens, pairs: &[[&'a LinearWeights; 2]], activation: Activation, output: BufferId) {
        let width = pairs[0][0].weight.rows();
        if pairs.iter().all(|[gate, up]| gate.weight.dtype() == up.weight.dtype()) {
            let ending = Ending { activation: Some(activation), residual: None, outputs: vec![(output, width)] };
            return self.product(tokens, &Vec::from_iter(pairs.iter().map(|pair| pair.to_vec())), ending);
        }
        let [gate, up] = [0, 1].map(|side| self.product_apart(tokens, pairs.iter().map(|pair| pair[side])));
        self.map_into(self.gating(up, gate, activation), output, width, move |step| tokens.count(step));
    }

    fn room_for(&mut self, tokens: Tokens, width: usize) -> BufferId {
        self.temporary(4 * tokens.count(&Shape::largest(self.limits)) * width)
    }

    /// Multiplies by one map, or by one of each expert, into a buffer of its own.
    fn product_apart(&mut self, tokens: Tokens, linear_weights: impl Iterator<Item = &'a LinearWeights>) -> BufferId {
        let linear_weights = Vec::from_iter(linear_weights.map(|map| vec![map]));
        let width = linear_weights[0][0].weight.rows();
        let output = self.room_for(tokens, width);
        self.product(tokens, &linear_weights, Ending { outputs: vec![(output, width)], ..Ending::default() });
        output
    }

    pub(super) fn experts(
        &mut self,
        [input, scores]: [Value; 2],
        moe: &'a Moe,
        residual: Option<Value>,
        output: Value,
    ) {
        let (input, chosen, experts) = (self.slots[&input], moe.top_k, moe.experts.len());
        let (rows, capacity) = (input.shape.rows, self.limits.capacity(input.shape.rows));
        let routing = Routing {
            choices: self.temporary(8 * capacity * chosen),
            lists: self.temporary(4 * experts * (capacity + 1)),
        };
        let (scales, sizes) = (self.numbers(&moe.scales), [("chosen", chosen), ("experts", experts), ("threads", 256)]);
        let route = self.kernel("route").sizes(sizes).set("renormalizes", moe.norm_topk_prob);
        let route = route.reads("scores", "f32", self.slots[&scores].buffer).reads("scales", "f32", scales);
        self.push_light(route.writes("choices", "vec2<u32>", routing.choices), move |step| [step.count(rows), 1, 1]);
        let gather = self.kernel("gather").sizes(sizes).sizes([("counted", counted(rows)), ("list_len", capacity + 1)]);
        let gather = gather.reads("choices", "vec2<u32>", routing.choices).writes("lists", "u32", routing.lists);
        self.push_light(gather, move |step| [if step.is_few(rows) { 0 } else { experts }, 1, 1]);

        let tokens = Tokens { input, per_row: chosen, sharing: chosen, routing: Some(routing) };
        let hidden = self.room_for(tokens, moe.experts[0].up.weight.rows());
        self.gated(tokens, &Vec::from_iter(moe.experts.iter().map(|it| [&it.gate, &it.up])), moe.activation, hidden);
        let tokens = Tokens { input: Slot { buffer: hidden, pending: Pending::None, ..input }, sharing: 1, ..tokens };
        let results = self.product_apart(tokens, moe.experts.iter().map(|it| &it.down));
        let mix =
            self.mapping_from("mix", results).set("chosen", chosen).reads("choices", "vec2<u32>", routing.choices);
        self.map(mix.reads("residual", "f32", residual.map(|value| self.slots[&value].buffer)), output);
    }

    /// `linear_weights` has each expert, or each map of a stack. Those are single, or a gate with its map.
    fn product(&mut self, tokens: Tokens, linear_weights: &[Vec<&'a LinearWeights>], ending: Ending) {
        let bias = linear_weights.iter().flatten().any(|map| map.bias.is_some()).then(|| {
            let of = |map: &LinearWeights, row: usize| map.bias.as_ref().map_or(0.0, |bias| bias[row]);
            let rows = linear_weights.iter().flat_map(|turns| (0..turns[0].weight.rows()).map(move |row| (turns, row)));
            self.numbers(&Vec::from_iter(rows.flat_map(|(turns, row)| turns.iter().map(move |map| of(map, row)))))
        });
        let kernel = self
            .kernel("")
            .sizes([
                ("counted", counted(tokens.input.shape.rows)),
                ("per_row", tokens.per_row),
                ("sharing", tokens.sharing),
            ])
            .set("widths", Vec::from_iter(ending.outputs.iter().map(|output| output.1)))
            .set("activation", ending.activation.map(|activation| format!("{activation:?}")))
            .reads("bias", "f32", bias)
            .reads("residual", "f32", ending.residual);
        let kernel = (0..)
            .zip(&ending.outputs)
            .fold(kernel, |kernel, (n, output)| kernel.writes(&format!("y{n}"), "f32", output.0));
        for bank in self.banks(linear_weights, tokens.routing.is_some()) {
            let kernel = bank
                .layout
                .describe(kernel.clone().reads("weights", "vec4<u32>", bank.buffer))
                .sizes([("first_row", bank.first_row), ("rows", bank.rows)])
                .sizes([("first_expert", bank.first_expert), ("experts", bank.experts)]);
            let capacity = self.limits.capacity(tokens.input.shape.rows);
            if tokens.may_be_few() {
                self.vector(kernel.clone(), tokens, bank, 1);
            }
            if tokens.per_row == 1 && tokens.routing.is_none() && capacity > 1 {
                self.vector(kernel.clone(), tokens, bank, TOKENS_TOGETHER);
            }
            if !tokens.may_be_few() || capacity > FEW_ROWS {
                self.tile(kernel, tokens, bank);
            }
        }
    }

    fn banks(&mut self, linear_weights: &[Vec<&'a LinearWeights>], are_experts: bool) -> Vec<Bank> {
        let key = Vec::from_iter(
            linear_weights.iter().map(|turns| Vec::from_iter(turns.iter().map(|map| map.weight.identity()))),
        );
        if let Some(banks) = self.banks.get(&key) {
            return banks.clone();
        }
        let (room, mut shards) = (self.traits.binding_bytes, Vec::<(usize, Vec<Run>)>::new());
        for turns in linear_weights {
            let weights: Vec<&Weight> = turns.iter().map(|map| &map.weight).collect();
            let whole = Run { rows: 0..weights[0].rows(), weights };
            for run in whole.pieces(if are_experts { usize::MAX >> 1 } else { room }) {
                match shards.last_mut() {
                    Some((bytes, runs))
                        if *bytes + run.bytes() <= room && runs[0].weights[0].dtype() == run.weights[0].dtype() =>
                    {
                        *bytes += run.bytes();
                        runs.push(run);
                    }
                    _ => shards.push((run.bytes(), vec![run])),
                }
            }
        }
        let (mut first_row, mut first_expert, mut banks) = (0, 0, Vec::new());
        for (bytes, runs) in shards {
            let (layout, experts) = (Layout::of(runs[0].weights[0]), if are_experts { runs.len() } else { 1 });
            let rows = bytes / layout.row_bytes() / experts;
            banks.push(Bank {
                buffer: self.buffer(Contents::Weights(runs)),
                layout,
                first_row,
                rows,
                first_expert,
                experts,
            });
            if are_experts { first_expert += experts } else { first_row += rows }
        }
        self.banks.insert(key, banks.clone());
        banks
    }

    /// The variants for one token and for several have the same lanes, so they sum in the same order.
    fn vector(&mut self, kernel: Kernel, tokens: Tokens, bank: Bank, together: usize) {
        let Layout { dtype, columns } = bank.layout;
        let form = if self.traits.features.dot && !dtype.is_float() { Form::Bytes } else { Form::Floats };
        let (blocks, [least_subgroup, largest_subgroup]) = (columns.div_ceil(BLOCK), self.traits.subgroup_sizes);
        let lanes = blocks.next_power_of_two().min(largest_subgroup.clamp(8, 32));
        // Staging costs a workgroup as much as a few rows do, so it takes as many as still leave enough workgroups.
        let is_large = bank.rows * tokens.per_row >= ENOUGH_GROUPS * 32;
        let (threads, depth) = (if is_large { 256 } else { 128 }, if is_large && dtype != DType::F32 { 4 } else { 2 });
        let block_bytes = 16 * if form == Form::Bytes { 3 } else { 9 };
        let chunk = (STAGED_BYTES / (together * block_bytes) / lanes * lanes).min(blocks);
        let kernel = tokens
            .bind(kernel.named("vector"), columns)
            .set("form", format!("{form:?}"))
            .sizes([("tokens", together), ("threads", threads), ("lanes", lanes), ("depth", depth), ("chunk", chunk)])
            .set("least_subgroup", least_subgroup)
            .reads("choices", "vec2<u32>", tokens.routing.map(|routing| routing.choices));
        self.push(kernel, move |step| {
            let count = tokens.count(step);
            let suits = tokens.are_few(step) && (together == 1) == (count == 1 || tokens.routing.is_some());
            let across = if suits { count.div_ceil(together) } else { 0 };
            Launch { groups: [across, bank.rows.div_ceil(threads / lanes * depth), 1], bytes: bank.bytes_for(count) }
        });
    }

    fn tile(&mut self, kernel: Kernel, tokens: Tokens, bank: Bank) {
        let (features, dtype) = (self.traits.features, bank.layout.dtype);
        // Routers and whatever else was kept in F32 keep their precision.
        let form = match dtype {
            DType::F32 => Form::Floats,
            _ if features.dot && !features.matrices && !dtype.is_float() => Form::Bytes,
            _ if features.f16 => Form::Halves,
            _ => Form::Floats,
        };
        let side = self.traits.matrix_side.filter(|_| form == Form::Halves);
        let [rows, across, threads] =
            side.map_or([64, 64, 128], |side| [8 * side, 4 * side, (4 * self.traits.subgroup_sizes[1]).max(128)]);
        let most = Shape::largest(self.limits);
        let sizes = [("units", form.units()), ("capacity", tokens.count(&most) / tokens.sharing)];
        let [prepared, factors] = self.prepare(tokens, bank.layout.columns, form, sizes);
        let kernel = kernel
            .named("tile")
            .set("form", format!("{form:?}"))
            .set("f16", form == Form::Halves)
            .set("side", side)
            .sizes(sizes)
            .sizes([("tile_rows", rows), ("tile_tokens", across), ("threads", threads)])
            .set("list_len", most.count(tokens.input.shape.rows) + 1)
            .reads("prepared", "vec4<u32>", prepared)
            .reads("factors", "f32", factors)
            .reads("lists", "u32", tokens.routing.map(|routing| routing.lists));
        self.push(kernel, move |step| {
            // An expert gets each row at most once.
            let count = if tokens.routing.is_some() { step.count(tokens.input.shape.rows) } else { tokens.count(step) };
            let groups =
                [if tokens.are_few(step) { 0 } else { count.div_ceil(across) }, bank.rows.div_ceil(rows), bank.experts];
            Launch { groups, bytes: bank.bytes_for(tokens.count(step)) }
        });
    }

    fn prepare(&mut self, tokens: Tokens, columns: usize, form: Form, sizes: [(&str, usize); 2]) -> [BufferId; 2] {
        let (of, [(_, units), (_, capacity)]) = ((tokens.input.buffer, form), sizes);
        if let Some(known) = self.prepared.iter().find(|known| known.of == of) {
            return known.buffers;
        }
        let buffers = [16 * units * columns.div_ceil(BLOCK), 4].map(|row_bytes| self.temporary(capacity * row_bytes));
        let kernel = tokens
            .bind(self.kernel("prepare"), columns)
            .set("form", format!("{form:?}"))
            .sizes(sizes)
            .set("threads", 128usize);
        let kernel = kernel.writes("prepared", "vec4<u32>", buffers[0]).writes("factors", "f32", buffers[1]);
        self.push_light(kernel, move |step| {
            [if tokens.are_few(step) { 0 } else { tokens.count(step) / tokens.sharing }, 1, 1]
        });
        self.prepared.push(Prepared { of, buffers });
        buffers
    }
}

impl Bank {
    /// The most that so many tokens read of it.
    fn bytes_for(&self, tokens: usize) -> usize {
        self.rows * self.layout.row_bytes() * self.experts.min(tokens)
    }
}
