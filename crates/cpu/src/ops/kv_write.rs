//! Quantizes a step's new keys and values, and writes them to the KV cache.

use tokenmill_core::{Batch, PAGE_SIZE};

use crate::{
    kernels::{HeadRole, Kernels},
    runtime::{
        kv_cache::{KvPlacement, PagedCache, QuantizedHead},
        pool::ThreadPool,
    },
};

/// Tasks share out a page in runs of this many positions, whose keys fill whole cache lines. A Q8 cache takes twice
/// as many.
const RUN: usize = 16;

/// One layer's write to the KV cache, for one batch.
pub(crate) struct KvWriteStep<'a> {
    pub kernels: &'static dyn Kernels,
    pub batch: &'a Batch,
    pub cache: &'a mut PagedCache,
    pub placement: &'a KvPlacement,
}

impl KvWriteStep<'_> {
    pub fn run(self, pool: &mut ThreadPool, keys: &[f32], values: &[f32]) {
        if keys.is_empty() {
            return;
        }
        let Self { kernels, batch, cache, placement } = self;
        let shape = placement.shape;
        let padded_size = placement.padded_size();
        let rows = keys.len() / (shape.heads * shape.head_size);
        let key_role = if shape.latent_size.is_some() { HeadRole::Latent } else { HeadRole::Key };
        let run = if shape.is_q8 { 2 * RUN } else { RUN };
        // A power of two, so that a position's part depends only on its place in the page.
        let parts = pool.parts_wanted(shape.heads).min(rows.div_ceil(run)).min(PAGE_SIZE / run).next_power_of_two();
        pool.run("KV write", shape.heads * parts, |task, scratch| {
            let head = task / parts;
            let is_own = |&(position, _): &(usize, usize)| (position / run) & (parts - 1) == task % parts;
            let (shorts, spare) = scratch.split_at_mut(padded_size);
            let (key_shorts, value_shorts) = bytemuck::cast_slice_mut(shorts).split_at_mut(padded_size);
            for span in batch.spans() {
                for (position, row) in span.kv_writes(shape).filter(is_own) {
                    let start = (row * shape.heads + head) * shape.head_size;
                    let own = start..start + shape.head_size;
                    let scale = quantize_head(kernels, placement, key_role, &keys[own.clone()], key_shorts, spare);
                    let key = QuantizedHead { elements: key_shorts, scale };
                    let value = if key_role == HeadRole::Latent {
                        key
                    } else {
                        let role = HeadRole::Value;
                        let scale = quantize_head(kernels, placement, role, &values[own], value_shorts, spare);
                        QuantizedHead { elements: value_shorts, scale }
                    };
                    let block_table = batch.block_table(span, shape.kind());
                    // SAFETY: each task has a different head or different runs of each page, and this step borrows
                    // the cache mutably.
                    unsafe { cache.store(placement, block_table, head, position, key, value) };
                }
            }
        });
    }
}

/// Quantizes one head's query, key or value into `shorts`, and returns its scale.
///
/// For a Q8 cache, keys first go through a [Hadamard transform](Kernels::hadamard) into `spare`. So do the queries
/// that they are multiplied with, which then keep 16 bits.
pub(super) fn quantize_head(
    kernels: &dyn Kernels,
    placement: &KvPlacement,
    role: HeadRole,
    head: &[f32],
    shorts: &mut [i16],
    spare: &mut [f32],
) -> f32 {
    let rotated = &mut spare[..placement.padded_size()];
    if !placement.shape.is_q8 || role == HeadRole::Value {
        return kernels.quantize_head(role, placement.shape.is_q8, head, shorts);
    }
    kernels.hadamard(head, rotated);
    kernels.quantize_head(role, role != HeadRole::Query, rotated, shorts)
}
