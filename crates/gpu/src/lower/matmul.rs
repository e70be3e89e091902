//! Lowers matrix multiplications: linear layers, gated MLPs and MoE layers.
//!
//! Each matmul gets up to three kernels: a GEMV for one token, a GEMV for a few tokens, and a tiled GEMM. A step
//! launches only the one that suits its size. Unless the `f16` kernels are on, all three give the same bits.

use tokenmill_core::{Activation, DType, LinearWeights, Moe, Projection, Value, Weight};

use super::{FusedOp, Lowering, Tensor};
use crate::{
    graph::{BufferId, BufferInit, Launch, count_index},
    pack::{BLOCK, PackedLayout, WeightRows},
    shader::Kernel,
    step_inputs::{FEW_ROWS, StepShape},
};

/// The most outputs of one dispatch.
const MAX_OUTPUTS: usize = 4;

/// The number of tokens that share one pass over the weights in the GEMV for a few tokens.
const GEMV_TOKENS: usize = 4;

/// The workgroup memory in which a GEMV stages its inputs.
const STAGED_BYTES: usize = 20 << 10;

/// A matmul should have about this many workgroups, to keep the largest cards busy.
const ENOUGH_GROUPS: usize = 256;

/// The format that activations are converted to before they are multiplied. The shaders match on the names of the
/// variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum InputFormat {
    /// 8-bit integers with a scale per block, for integer dot products.
    Int8,
    F16,
    F32,
}

impl InputFormat {
    /// The number of 16-byte units in a block of activations.
    fn units(self) -> usize {
        match self {
            Self::Int8 => 3,
            Self::F16 => 4,
            Self::F32 => 8,
        }
    }
}

/// The part of a matmul's weights that fits in one binding: some rows of a matrix, or some whole experts.
#[derive(Clone, Copy)]
pub(super) struct WeightShard {
    buffer: BufferId,
    layout: PackedLayout,
    first_row: usize,
    rows: usize,
    first_expert: usize,
    experts: usize,
}

/// An input that has been converted for the GEMM kernel.
#[derive(Clone, Copy)]
pub(super) struct PreparedInput {
    original: BufferId,
    format: InputFormat,
    converted: BufferId,
    /// For each row, the factor to multiply its results by.
    factors: BufferId,
}

/// The result of MoE routing.
#[derive(Clone, Copy)]
struct Routing {
    /// For each row, its `top_k` pairs of an expert and a routing weight.
    choices: BufferId,
    /// For each expert, a count followed by the indices of the choices that picked it.
    lists: BufferId,
}

/// The activations of a matmul. A "token" here is one input vector that is multiplied by one matrix.
#[derive(Clone, Copy)]
pub(super) struct MatMulInput {
    pub input: Tensor,
    /// The number of tokens that each row of the step yields: `top_k` for MoE, the patches for a convolution, else 1.
    tokens_per_row: usize,
    /// The number of consecutive tokens that read the same input vector, as the experts of one row do.
    tokens_per_input: usize,
    routing: Option<Routing>,
}

impl MatMulInput {
    fn count(&self, step: &StepShape) -> usize {
        step.count(self.input.shape.rows) * self.tokens_per_row
    }

    /// Whether a step can ever have few enough tokens for the GEMV. The patches of a convolution are always too many.
    fn may_be_few(&self) -> bool {
        self.routing.is_some() || self.tokens_per_row == 1
    }

    fn are_few(&self, step: &StepShape) -> bool {
        self.may_be_few() && step.is_few(self.input.shape.rows)
    }

    /// Binds the activations as the input of `matmul_input.wgsl`, with any fused norm.
    pub fn bind(&self, kernel: Kernel, columns: usize) -> Kernel {
        let element = if columns.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
        let kernel = kernel
            .reads("x", element, self.input.buffer)
            .sizes([("columns", columns), ("blocks", columns.div_ceil(BLOCK))]);
        match self.input.fused {
            FusedOp::Norm { scale, epsilon } => kernel.reads("norm", element, scale).float("epsilon", epsilon),
            _ => kernel,
        }
    }
}

/// What a matmul kernel does with its sums before it writes them.
#[derive(Default)]
struct Epilogue {
    /// Set if the weights are interleaved gate and up rows. The output is then `activation(gate) × up`.
    activation: Option<Activation>,
    residual: Option<BufferId>,
    /// Each output buffer, with its width.
    outputs: Vec<(BufferId, usize)>,
}

impl<'a> Lowering<'a> {
    fn matmul_input(&self, input: Value, linear: &LinearWeights) -> MatMulInput {
        let input = self.tensors[&input];
        MatMulInput {
            input,
            tokens_per_row: input.shape.width / linear.weight.columns(),
            tokens_per_input: 1,
            routing: None,
        }
    }

    /// Projections with the same weight type and no residual, such as Q, K and V, are stacked into one dispatch.
    pub(super) fn linear(&mut self, input: Value, projections: &'a [Projection]) {
        let stack = |a: &Projection, b: &Projection| {
            a.weights.weight.dtype() == b.weights.weight.dtype() && a.residual.or(b.residual).is_none()
        };
        for stacked in projections.chunk_by(stack).flat_map(|all| all.chunks(MAX_OUTPUTS)) {
            let mut epilogue = Epilogue::default();
            let mut weights = Vec::new();
            for projection in stacked {
                epilogue.outputs.push((self.define(projection.output).buffer, projection.weights.weight.rows()));
                weights.push(vec![&projection.weights]);
            }
            epilogue.residual = stacked[0].residual.map(|value| self.tensors[&value].buffer);
            self.matmul(self.matmul_input(input, &stacked[0].weights), &weights, epilogue);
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
        self.gated(self.matmul_input(input, linear_weights[0]), &[linear_weights], activation, output);
    }

    /// Computes `activation(gate) × up` with one `[gate, up]` pair, or one per expert. That is one dispatch if both
    /// have the same type, and three otherwise.
    fn gated(
        &mut self,
        tokens: MatMulInput,
        pairs: &[[&'a LinearWeights; 2]],
        activation: Activation,
        output: BufferId,
    ) {
        let width = pairs[0][0].weight.rows();
        if pairs.iter().all(|[gate, up]| gate.weight.dtype() == up.weight.dtype()) {
            let epilogue = Epilogue { activation: Some(activation), residual: None, outputs: vec![(output, width)] };
            return self.matmul(tokens, &Vec::from_iter(pairs.iter().map(|pair| pair.to_vec())), epilogue);
        }
        let [gate, up] = [0, 1].map(|index| self.matmul_to_scratch(tokens, pairs.iter().map(|pair| pair[index])));
        self.map_into(self.gate_kernel(up, gate, activation), output, width, move |step| tokens.count(step));
    }

    fn scratch_for(&mut self, tokens: MatMulInput, width: usize) -> BufferId {
        self.temporary(4 * tokens.count(&StepShape::largest(self.limits)) * width)
    }

    /// Multiplies by one matrix, or by one matrix per expert, into a scratch buffer.
    fn matmul_to_scratch(
        &mut self,
        tokens: MatMulInput,
        linear_weights: impl Iterator<Item = &'a LinearWeights>,
    ) -> BufferId {
        let linear_weights = Vec::from_iter(linear_weights.map(|linear| vec![linear]));
        let width = linear_weights[0][0].weight.rows();
        let output = self.scratch_for(tokens, width);
        self.matmul(tokens, &linear_weights, Epilogue { outputs: vec![(output, width)], ..Epilogue::default() });
        output
    }

    /// An MoE layer: routes the rows, groups them by expert, runs the experts, and sums their weighted outputs.
    pub(super) fn experts(
        &mut self,
        input: Value,
        scores: Value,
        moe: &'a Moe,
        residual: Option<Value>,
        output: Value,
    ) {
        let input = self.tensors[&input];
        let top_k = moe.top_k;
        let experts = moe.experts.len();
        let rows = input.shape.rows;
        let capacity = self.limits.capacity(rows);
        let routing = Routing {
            choices: self.temporary(8 * capacity * top_k),
            lists: self.temporary(4 * experts * (capacity + 1)),
        };
        let scales = self.constants(&moe.scales);
        let sizes = [("top_k", top_k), ("experts", experts), ("threads", 256)];
        let route = self.kernel("moe_route").sizes(sizes).set("norm_topk_prob", moe.norm_topk_prob);
        let sigmoid = moe.sigmoid_routing.as_ref();
        let biases = sigmoid.map(|routing| self.constants(&routing.biases));
        let route =
            route.reads("biases", "f32", biases).float("epsilon", sigmoid.map_or(0.0, |routing| routing.epsilon));
        let route = route.reads("scores", "f32", self.tensors[&scores].buffer).reads("scales", "f32", scales);
        self.push_without_weights(route.writes("choices", "vec2<u32>", routing.choices), move |step| {
            [step.count(rows), 1, 1]
        });

        // Only the GEMM needs the tokens grouped by expert.
        let group = self
            .kernel("moe_group")
            .sizes(sizes)
            .sizes([("count_index", count_index(rows)), ("list_len", capacity + 1)]);
        let group = group.reads("choices", "vec2<u32>", routing.choices).writes("lists", "u32", routing.lists);
        self.push_without_weights(group, move |step| [if step.is_few(rows) { 0 } else { experts }, 1, 1]);

        let tokens = MatMulInput { input, tokens_per_row: top_k, tokens_per_input: top_k, routing: Some(routing) };
        let hidden = self.scratch_for(tokens, moe.experts[0].up.weight.rows());
        self.gated(
            tokens,
            &Vec::from_iter(moe.experts.iter().filter_map(|expert| Some([expert.gate.as_ref()?, &expert.up]))),
            moe.activation,
            hidden,
        );
        let tokens = MatMulInput {
            input: Tensor { buffer: hidden, fused: FusedOp::None, ..input },
            tokens_per_input: 1,
            ..tokens
        };
        let results = self.matmul_to_scratch(tokens, moe.experts.iter().map(|expert| &expert.down));
        let moe_sum =
            self.map_kernel_on("moe_sum", results).set("top_k", top_k).reads("choices", "vec2<u32>", routing.choices);
        self.map(moe_sum.reads("residual", "f32", residual.map(|value| self.tensors[&value].buffer)), output);
    }

    /// Adds the kernels of one matmul. `linear_weights` has an entry for each expert, or for each projection of a
    /// stack. An entry is one matrix, or a gate and an up matrix whose rows are interleaved.
    fn matmul(&mut self, tokens: MatMulInput, linear_weights: &[Vec<&'a LinearWeights>], epilogue: Epilogue) {
        let bias = self.bias(linear_weights);
        // The settings that all three kernels share. Each picks its own template.
        let mut kernel = self
            .kernel("")
            .sizes([
                ("count_index", count_index(tokens.input.shape.rows)),
                ("tokens_per_row", tokens.tokens_per_row),
                ("tokens_per_input", tokens.tokens_per_input),
            ])
            .set("widths", Vec::from_iter(epilogue.outputs.iter().map(|&(_, width)| width)))
            .activation(epilogue.activation)
            .reads("bias", "f32", bias)
            .reads("residual", "f32", epilogue.residual);
        for (n, &(buffer, _)) in epilogue.outputs.iter().enumerate() {
            kernel = kernel.writes(&format!("y{n}"), "f32", buffer);
        }
        let kernel = self.bind_loras(kernel, tokens, linear_weights);
        for shard in self.weight_shards(linear_weights, tokens.routing.is_some()) {
            let kernel = shard
                .layout
                .describe(kernel.clone().reads("weights", "vec4<u32>", shard.buffer))
                .sizes([("first_row", shard.first_row), ("rows", shard.rows)])
                .sizes([("first_expert", shard.first_expert), ("experts", shard.experts)]);
            let capacity = self.limits.capacity(tokens.input.shape.rows);
            if tokens.may_be_few() {
                self.gemv(kernel.clone(), tokens, shard, 1);
            }
            if tokens.tokens_per_row == 1 && tokens.routing.is_none() && capacity > 1 {
                self.gemv(kernel.clone(), tokens, shard, GEMV_TOKENS);
            }
            if !tokens.may_be_few() || capacity > FEW_ROWS {
                self.gemm(kernel, tokens, shard);
            }
        }
    }

    /// The biases in the order of the packed rows, with zeros for a matrix that has none. `None` if no matrix has any.
    fn bias(&mut self, linear_weights: &[Vec<&LinearWeights>]) -> Option<BufferId> {
        if linear_weights.iter().flatten().all(|linear| linear.bias.is_none()) {
            return None;
        }
        let mut biases = Vec::new();
        for interleaved in linear_weights {
            for row in 0..interleaved[0].weight.rows() {
                biases.extend(interleaved.iter().map(|linear| linear.bias.as_ref().map_or(0.0, |bias| bias[row])));
            }
        }
        Some(self.constants(&biases))
    }

    /// Assigns weights to buffers that the adapter can bind. An expert is never split, and a buffer has only one type.
    fn weight_shards(&mut self, linear_weights: &[Vec<&'a LinearWeights>], are_experts: bool) -> Vec<WeightShard> {
        let key: Vec<Vec<_>> = linear_weights
            .iter()
            .map(|interleaved| interleaved.iter().map(|linear| linear.weight.identity()).collect())
            .collect();
        if let Some(shards) = self.weight_shards.get(&key) {
            return shards.clone();
        }

        let max_bytes = self.capabilities.binding_bytes;
        // The size and the contents of each buffer.
        let mut buffers: Vec<(usize, Vec<WeightRows>)> = Vec::new();
        for interleaved in linear_weights {
            let weights: Vec<&Weight> = interleaved.iter().map(|linear| &linear.weight).collect();
            let dtype = weights[0].dtype();
            let whole = WeightRows { rows: 0..weights[0].rows(), weights };
            for piece in whole.pieces(if are_experts { usize::MAX >> 1 } else { max_bytes }) {
                match buffers.last_mut() {
                    Some((bytes, pieces))
                        if *bytes + piece.bytes() <= max_bytes && pieces[0].weights[0].dtype() == dtype =>
                    {
                        *bytes += piece.bytes();
                        pieces.push(piece);
                    }
                    _ => buffers.push((piece.bytes(), vec![piece])),
                }
            }
        }

        let mut shards = Vec::new();
        let mut first_row = 0;
        let mut first_expert = 0;
        for (bytes, pieces) in buffers {
            let layout = PackedLayout::of(pieces[0].weights[0]);
            let experts = if are_experts { pieces.len() } else { 1 };
            let rows = bytes / layout.row_bytes() / experts;
            let buffer = self.buffer(BufferInit::Weights(pieces));
            shards.push(WeightShard { buffer, layout, first_row, rows, first_expert, experts });
            if are_experts {
                first_expert += experts;
            } else {
                first_row += rows;
            }
        }
        self.weight_shards.insert(key, shards.clone());
        shards
    }

    /// The number of threads among which a GEMV divides the blocks of a row. It fixes the order of the row's sum.
    fn lanes(&self, columns: usize) -> usize {
        columns.div_ceil(BLOCK).next_power_of_two().min(self.capabilities.max_subgroup_size.clamp(8, 32))
    }

    /// Adds a GEMV kernel, for one token or for several.
    fn gemv(&mut self, kernel: Kernel, tokens: MatMulInput, shard: WeightShard, tokens_per_group: usize) {
        let PackedLayout { dtype, columns } = shard.layout;
        let input_format =
            if self.capabilities.features.dot && !dtype.is_float() { InputFormat::Int8 } else { InputFormat::F32 };
        let blocks = columns.div_ceil(BLOCK);
        let lanes = self.lanes(columns);
        // Staging the inputs costs a workgroup as much as a few rows do, so a workgroup takes as many rows as it can
        // while there are still enough workgroups.
        let is_large = shard.rows * tokens.tokens_per_row >= ENOUGH_GROUPS * 32;
        let threads = if is_large { 256 } else { 128 };
        let rows_per_thread = if is_large && dtype != DType::F32 { 4 } else { 2 };
        let block_bytes = 16 * if input_format == InputFormat::Int8 { 3 } else { 9 };
        let chunk = (STAGED_BYTES / (tokens_per_group * block_bytes) / lanes * lanes).min(blocks);
        let kernel = tokens
            .bind(kernel.named("gemv"), columns)
            .set("input_format", format!("{input_format:?}"))
            .sizes([
                ("tokens", tokens_per_group),
                ("threads", threads),
                ("lanes", lanes),
                ("rows_per_thread", rows_per_thread),
                ("chunk", chunk),
            ])
            .reads("choices", "vec2<u32>", tokens.routing.map(|routing| routing.choices));
        self.push(kernel, move |step| {
            let count = tokens.count(step);
            let is_chosen = tokens.are_few(step) && (tokens_per_group == 1) == (count == 1 || tokens.routing.is_some());
            let across = if is_chosen { count.div_ceil(tokens_per_group) } else { 0 };
            Launch {
                groups: [across, shard.rows.div_ceil(threads / lanes * rows_per_thread), 1],
                bytes: shard.bytes_for(count),
                flops: shard.flops_for(across * tokens_per_group),
            }
        });
    }

    /// Adds a tiled GEMM kernel, and the kernel that converts its input.
    fn gemm(&mut self, kernel: Kernel, tokens: MatMulInput, shard: WeightShard) {
        let features = self.capabilities.features;
        let dtype = shard.layout.dtype;
        // Routers and whatever else was kept in F32 keep their precision.
        let input_format = match dtype {
            DType::F32 => InputFormat::F32,
            _ if features.dot && !features.matrices && !dtype.is_float() => InputFormat::Int8,
            _ if features.f16 => InputFormat::F16,
            _ => InputFormat::F32,
        };
        let matrix_side = self.capabilities.matrix_side.filter(|_| input_format == InputFormat::F16);
        let (tile_rows, tile_tokens, threads) = match matrix_side {
            Some(matrix_side) => (8 * matrix_side, 4 * matrix_side, (4 * self.capabilities.max_subgroup_size).max(128)),
            None => (64, 64, 128),
        };
        let lanes = if features.is_batch_invariant() { self.lanes(shard.layout.columns) } else { 1 };
        let largest_step = StepShape::largest(self.limits);
        let capacity = tokens.count(&largest_step) / tokens.tokens_per_input;
        let prepared = self.prepare(tokens, shard.layout.columns, input_format, capacity);
        let kernel = kernel
            .named("gemm")
            .set("input_format", format!("{input_format:?}"))
            .set("f16", input_format == InputFormat::F16)
            .set("matrix_side", matrix_side)
            .sizes([("units", input_format.units()), ("capacity", capacity), ("lanes", lanes)])
            .sizes([("tile_rows", tile_rows), ("tile_tokens", tile_tokens), ("threads", threads)])
            .set("list_len", largest_step.count(tokens.input.shape.rows) + 1)
            .reads("prepared", "vec4<u32>", prepared.converted)
            .reads("factors", "f32", prepared.factors)
            .reads("lists", "u32", tokens.routing.map(|routing| routing.lists));
        self.push(kernel, move |step| {
            // An expert gets each row at most once.
            let count = if tokens.routing.is_some() { step.count(tokens.input.shape.rows) } else { tokens.count(step) };
            let token_tiles = if tokens.are_few(step) { 0 } else { count.div_ceil(tile_tokens) };
            let groups = [token_tiles, shard.rows.div_ceil(tile_rows), shard.experts];
            // The last tile of each expert costs as much as a full one.
            let padded =
                (tokens.count(step) + shard.experts * tile_tokens).min(shard.experts * token_tiles * tile_tokens);
            Launch { groups, bytes: shard.bytes_for(tokens.count(step)), flops: shard.flops_for(padded) }
        });
    }

    /// Converts up to `capacity` input vectors for the GEMM, unless the current op has already done so.
    fn prepare(
        &mut self,
        tokens: MatMulInput,
        columns: usize,
        input_format: InputFormat,
        capacity: usize,
    ) -> PreparedInput {
        let original = tokens.input.buffer;
        if let Some(&known) =
            self.prepared.iter().find(|known| known.original == original && known.format == input_format)
        {
            return known;
        }
        let converted = self.temporary(capacity * 16 * input_format.units() * columns.div_ceil(BLOCK));
        let factors = self.temporary(capacity * 4);
        let kernel = tokens
            .bind(self.kernel("gemm_prepare"), columns)
            .set("input_format", format!("{input_format:?}"))
            .sizes([("units", input_format.units()), ("capacity", capacity), ("threads", 128)])
            .set("lanes", self.lanes(columns))
            .writes("prepared", "vec4<u32>", converted)
            .writes("factors", "f32", factors);
        self.push_without_weights(kernel, move |step| {
            let rows = if tokens.are_few(step) { 0 } else { tokens.count(step) / tokens.tokens_per_input };
            [rows, 1, 1]
        });
        let prepared = PreparedInput { original, format: input_format, converted, factors };
        self.prepared.push(prepared);
        prepared
    }
}

impl WeightShard {
    /// The most bytes of the shard that this many tokens read.
    fn bytes_for(&self, tokens: usize) -> usize {
        self.rows * self.layout.row_bytes() * self.experts.min(tokens)
    }

    fn flops_for(&self, tokens: usize) -> u64 {
        2 * (self.rows * self.layout.columns) as u64 * tokens as u64
    }
}
