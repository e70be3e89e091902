//! The attention of a text encoder: splits it into tasks by text, head and run of queries. It uses no KV cache.

use tokenmill_core::{Batch, VarlenAttention};

use crate::{
    kernels::{HeadRows, Kernels, MAX_QUERIES, SharedSlice, TILE_QUERIES, VarlenHead},
    runtime::pool::ThreadPool,
};

/// The parameters of one layer's attention.
pub(crate) struct PackedVarlen {
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    scale: f32,
    radius: usize,
    /// The kernel's table for each head. There is one for all heads if they differ in nothing, or none if all is zero.
    biases: Vec<Vec<f32>>,
}

impl PackedVarlen {
    pub fn new(varlen: &VarlenAttention, [heads, kv_heads, head_size]: [usize; 3], scale: f32, context: usize) -> Self {
        let reach = (context + TILE_QUERIES) as isize;
        let tables = if varlen.relative_bias.is_some() { heads } else { usize::from(!varlen.is_plain()) };
        let table = |head: usize| (-reach..reach).map(|distance| varlen.bias(head, -distance)).collect();
        let radius = varlen.radius.unwrap_or(usize::MAX);
        Self { heads, kv_heads, head_size, scale, radius, biases: (0..tables).map(table).collect() }
    }

    pub fn run(
        &self,
        kernels: &dyn Kernels,
        pool: &mut ThreadPool,
        batch: &Batch,
        [queries, keys, values]: [&[f32]; 3],
        output: &mut [f32],
    ) {
        let &Self { heads, kv_heads, head_size, scale, radius, .. } = self;
        let runs = || {
            let spans = batch.spans().iter();
            spans.flat_map(|span| (0..span.rows.len()).step_by(MAX_QUERIES).map(move |first| (span, first)))
        };
        let output = SharedSlice::new(output);
        pool.run("heads", heads * runs().count(), |task, scratch| {
            let Some((span, first)) = runs().nth(task / heads) else { return };
            let head = task % heads;
            let kv_head = head / (heads / kv_heads);
            let start = |head: usize, heads: usize| (span.rows.start * heads + head) * head_size;
            let work = VarlenHead {
                queries: HeadRows { values: &queries[start(head, heads)..], stride: heads * head_size },
                keys: HeadRows { values: &keys[start(kv_head, kv_heads)..], stride: kv_heads * head_size },
                values: HeadRows { values: &values[start(kv_head, kv_heads)..], stride: kv_heads * head_size },
                head_size,
                len: span.rows.len(),
                positions: first..span.rows.len().min(first + MAX_QUERIES),
                scale,
                radius,
                bias: self.biases.get(head).or(self.biases.first()).map(Vec::as_slice),
            };
            kernels.attend_varlen(&work, scratch, &mut |position, result| {
                let start = start(head, heads) + position * heads * head_size;
                // SAFETY: each query of each head belongs to one task.
                unsafe { output.part(start..start + head_size) }.copy_from_slice(result);
            });
        });
    }
}
