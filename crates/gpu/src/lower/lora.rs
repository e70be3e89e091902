//! Lowers the LoRA updates of a matmul. One dispatch shrinks the input with each A, and the matmul's epilogue expands that
//! with B.

use std::collections::BTreeMap;

use half::f16;
use tokenmill_core::{LinearWeights, Lora, Rows};

use super::{Lowering, matmul::MatMulInput};
use crate::{
    graph::{BufferId, BufferInit},
    pack::BLOCK,
    shader::Kernel,
};

/// The F16 values in one 16-byte unit. Ranks are padded to whole units.
const UNIT: usize = 8;

/// Where each adapter's part lies in a row of B, and among the shrunk inputs of one matrix. All the matrices of a matmul
/// have the same layout.
struct RankLayout {
    /// Each adapter's first rank.
    starts: BTreeMap<usize, usize>,
    /// The adapter of each unit.
    unit_adapters: Vec<u32>,
}

impl RankLayout {
    fn new<'a>(loras: impl Iterator<Item = &'a Lora>) -> Self {
        let mut ranks = BTreeMap::new();
        for lora in loras {
            let rank = ranks.entry(lora.adapter).or_insert(0);
            *rank = lora.rank.max(*rank);
        }
        let mut layout = Self { starts: BTreeMap::new(), unit_adapters: Vec::new() };
        for (adapter, rank) in ranks {
            layout.starts.insert(adapter, layout.len());
            layout.unit_adapters.extend((0..rank.div_ceil(UNIT)).map(|_| adapter as u32));
        }
        layout
    }

    fn len(&self) -> usize {
        self.unit_adapters.len() * UNIT
    }
}

impl Lowering<'_> {
    /// Adds the dispatch that shrinks a matmul's input, and binds its result to the matmul's `kernel`. `stack` is as in
    /// [`Self::matmul`]. Without any update, the kernel stays as it is.
    pub(super) fn bind_loras(&mut self, kernel: Kernel, tokens: MatMulInput, stack: &[Vec<&LinearWeights>]) -> Kernel {
        let matrices = Vec::from_iter(stack.iter().flatten().copied());
        let layout = RankLayout::new(matrices.iter().flat_map(|linear| &linear.loras));
        if layout.starts.is_empty() {
            return kernel;
        }
        let columns = matrices[0].weight.columns();
        let rows = tokens.input.shape.rows;
        let shrunk_width = matrices.len() * layout.len();
        let shrunk = self.temporary(4 * self.limits.capacity(rows) * shrunk_width);
        let adapters = self.buffer(BufferInit::Words(layout.unit_adapters.clone()));
        let describe = |kernel: Kernel| {
            kernel
                .sizes([("lora_units", layout.unit_adapters.len()), ("shrunk_width", shrunk_width)])
                .set("takes_output_rows", rows == Rows::Output)
        };

        let (a, scales) = pack_a(&matrices, &layout, columns.next_multiple_of(BLOCK));
        let (a, scales) = (self.halves(&a), self.constants(&scales));
        let shrink = describe(tokens.bind(self.kernel("lora_shrink"), columns))
            .reads("lora_a", "vec4<u32>", a)
            .reads("scales", "f32", scales)
            .reads("unit_adapters", "u32", adapters)
            .writes("shrunk", "f32", shrunk);
        self.push_without_weights(shrink, move |step| {
            [shrunk_width / UNIT, if step.has_adapters { step.count(rows) } else { 0 }, 1]
        });

        let b = self.halves(&pack_b(stack, &layout));
        describe(kernel).set("unit_adapters", layout.unit_adapters.clone()).reads("lora_b", "vec4<u32>", b).reads(
            "shrunk",
            "vec4<f32>",
            shrunk,
        )
    }

    fn halves(&mut self, values: &[f16]) -> BufferId {
        self.buffer(BufferInit::Words(bytemuck::pod_collect_to_vec(values)))
    }
}

/// The rows of every A, padded to `row_len`, and the scale of each.
fn pack_a(matrices: &[&LinearWeights], layout: &RankLayout, row_len: usize) -> (Vec<f16>, Vec<f32>) {
    let mut scales = vec![0.0; matrices.len() * layout.len()];
    let mut packed = vec![f16::ZERO; scales.len() * row_len];
    for (index, linear) in matrices.iter().enumerate() {
        for lora in &linear.loras {
            let first = index * layout.len() + layout.starts[&lora.adapter];
            for (row, values) in (first..).zip(lora.a.chunks(lora.columns())) {
                packed[row * row_len..][..values.len()].copy_from_slice(values);
                scales[row] = lora.scale;
            }
        }
    }
    (packed, scales)
}

/// The rows of every B, in the order of the packed weights' rows.
fn pack_b(stack: &[Vec<&LinearWeights>], layout: &RankLayout) -> Vec<f16> {
    let mut packed = Vec::new();
    for interleaved in stack {
        for row in 0..interleaved[0].weight.rows() {
            for linear in interleaved {
                let start = packed.len();
                packed.resize(start + layout.len(), f16::ZERO);
                for Lora { adapter, rank, b, .. } in &linear.loras {
                    packed[start + layout.starts[adapter]..][..*rank].copy_from_slice(&b[row * rank..][..*rank]);
                }
            }
        }
    }
    packed
}
