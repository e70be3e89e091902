//! Lowers KV cache writes and paged attention.

use tokenmill_core::{AttentionMask, AttentionOptions, CacheKind, KvCacheShape, PAGE_SIZE, Rows, Value};

use super::{Element, Lowering};
use crate::{
    graph::Launch,
    shader::Kernel,
    step_inputs::{FEW_ROWS, StepShape},
};

const THREADS: usize = 128;

/// The number of elements of a head that a thread loads at once.
const UNIT: usize = 8;

/// The most queries that one workgroup handles.
const MAX_QUERIES: usize = 32;

/// The most elements in all the queries of a workgroup together, which are held in workgroup memory.
const QUERY_ELEMENTS: usize = 4096;

/// The number of workgroups that one decode row's attention is split over (flash decoding), once it has enough pages.
const SPLIT_GROUPS: usize = 256;

/// The type as which shaders access a cache's pool. It holds one [`UNIT`].
fn pool_element(cache: &KvCacheShape) -> Element {
    if cache.is_q8 { Element::VEC2_U32 } else { Element::VEC4_U32 }
}

/// The number of pool elements that one head takes in a page: keys, values and, in 8 bits, their scales.
fn head_len(cache: &KvCacheShape) -> usize {
    let units = cache.head_size.div_ceil(UNIT);
    let scales = if cache.is_q8 { units.div_ceil(4) } else { 0 };
    PAGE_SIZE * (2 * units + scales)
}

/// The size of [`PAGE_SIZE`] positions of a cache.
fn page_bytes(cache: &KvCacheShape) -> usize {
    cache.heads * head_len(cache) * pool_element(cache).bytes
}

/// The name by which `attention.wgsl` knows a mask.
fn mask_name(mask: AttentionMask) -> &'static str {
    match mask {
        AttentionMask::Causal => "Causal",
        AttentionMask::CausalOutsideImages => "CausalOutsideImages",
        AttentionMask::Bidirectional => "Bidirectional",
        AttentionMask::SkipsFirst => "SkipsFirst",
        AttentionMask::Earlier => "Earlier",
    }
}

impl Lowering<'_> {
    /// A kernel with a KV cache bound to it, in the layout of `kv_layout.wgsl`.
    fn cache_kernel(&mut self, template: &'static str, cache_index: usize, is_written: bool) -> Kernel {
        let cache = self.plan.caches[cache_index];
        if !self.caches.contains_key(&cache_index) {
            // A cross-attention cache keeps all its pages in one slot.
            let pages = cache.encoder_rows.map_or(1, |len| len.div_ceil(PAGE_SIZE));
            let pool = self.pool(cache.kind(), pages * page_bytes(&cache));
            self.caches.insert(cache_index, pool);
        }
        let kind = match cache.kind() {
            CacheKind::Pages => "pages",
            CacheKind::Windows => "windows",
            CacheKind::Slots => "slots",
        };
        self.caches[&cache_index]
            .bind(self.kernel(template), pool_element(&cache), is_written)
            .sizes([
                ("heads", cache.heads),
                ("units", cache.head_size.div_ceil(UNIT)),
                ("head_len", head_len(&cache)),
                ("threads", THREADS),
            ])
            .set("is_q8", cache.is_q8)
            .set("cache_kind", kind)
    }

    /// Writes keys and values to a KV cache. The dispatch is profiled under `name`.
    pub(super) fn write_kv(&mut self, name: &'static str, [key, value]: [Value; 2], cache_index: usize) {
        let cache = self.plan.caches[cache_index];
        let key = self.tensors[&key];
        let op_name = std::mem::replace(&mut self.name, name);
        let kernel = key.as_heads(self.cache_kernel("kv_write", cache_index, true), cache.head_size);
        let across = (cache.heads * cache.head_size.div_ceil(UNIT)).div_ceil(THREADS);
        self.push_without_weights(kernel.reads("values", "f32", self.tensors[&value].buffer), move |step| {
            [across, step.count(key.shape.rows), 1]
        });
        self.name = op_name;
    }

    /// Adds the attention kernels, of which each step uses one variant. A decode step is split by pages and then merged
    /// (flash decoding). A step of short spans has a workgroup per row. Any other step is tiled over queries.
    pub(super) fn attention(
        &mut self,
        query: Value,
        cache_index: usize,
        scale: f32,
        attention_mask: AttentionMask,
        options: &AttentionOptions,
        output: Value,
    ) {
        let cache = self.plan.caches[cache_index];
        let query = self.tensors[&query];
        let output = self.define(output);
        let KvCacheShape { heads, head_size, window, encoder_rows, .. } = cache;
        let width = query.shape.width;
        let units = head_size.div_ceil(UNIT);
        // The number of query heads that share a KV head under GQA.
        let group = width / (heads * head_size);
        let max_queries = 1 << (QUERY_ELEMENTS / (units * UNIT)).clamp(1, MAX_QUERIES).ilog2();
        let row_queries = group.next_power_of_two().min(max_queries);
        let unit_lanes = units.next_power_of_two().min(THREADS);
        // With few queries, only some of a workgroup's threads load values, so it takes more workgroups to fill a card.
        let splits = (SPLIT_GROUPS * THREADS.div_ceil(unit_lanes * row_queries) / heads).clamp(8, 64);
        let split_rows = self.limits.rows.min(FEW_ROWS + self.limits.speculative_rows);
        let partials = self.temporary(4 * split_rows * heads * group * splits * (head_size + 2));
        let sinks = options.sinks.as_ref().map(|sinks| self.constants(sinks));
        let kernel = query
            .as_heads(self.cache_kernel("attention", cache_index, false), head_size)
            .sizes([("group", group), ("splits", splits), ("unit_lanes", unit_lanes)])
            .set("is_batch_invariant", self.capabilities.features.is_batch_invariant())
            .float("scale", scale)
            .set("has_softcap", options.softcap.is_some())
            .float("softcap", options.softcap.unwrap_or_default())
            .reads("sinks", "f32", sinks)
            .set("mask", mask_name(attention_mask))
            .set("window", window)
            .set("encoder_rows", encoder_rows)
            .writes("y", "f32", output.buffer);

        let pages = move |step: &StepShape| encoder_rows.map_or(step.pages, |len| len.div_ceil(PAGE_SIZE));
        let is_tiled = |step: &StepShape| !step.is_few(Rows::All) && step.longest_span > FEW_ROWS;
        for (queries, cell_lanes, is_tile) in [(row_queries, 64, false), (max_queries, 16, true)] {
            let kernel = kernel.clone().sizes([("queries", queries), ("cell_lanes", cell_lanes)]);
            self.push(kernel.writes("partials", "f32", (!is_tile).then_some(partials)), move |step| {
                let across = if is_tiled(step) == is_tile { (step.longest_span * group).div_ceil(queries) } else { 0 };
                let splits = if step.is_few(Rows::All) { splits.min(pages(step)) } else { 1 };
                let pages_read = pages(step).min(window.map_or(usize::MAX, |window| window.div_ceil(PAGE_SIZE) + 1));
                // The last workgroup of a span costs as much as a full one.
                let padded_queries = (step.count(Rows::All) * group + step.spans * (queries - 1)) * heads;
                Launch {
                    groups: [across, heads * splits, step.spans],
                    bytes: step.spans * pages_read * page_bytes(&cache),
                    flops: 4 * (padded_queries * head_size) as u64 * (pages_read * PAGE_SIZE) as u64,
                }
            });
        }
        let merge = self.kernel("attention_merge").sizes([
            ("width", width),
            ("head_size", head_size),
            ("splits", splits),
            ("threads", THREADS),
        ]);
        let merge = merge
            .set("encoder_rows", encoder_rows)
            .reads("sinks", "f32", sinks)
            .reads("partials", "f32", partials)
            .writes("y", "f32", output.buffer);
        self.push_without_weights(merge, move |step| {
            [width.div_ceil(THREADS), if step.is_few(Rows::All) { step.count(Rows::All) } else { 0 }, 1]
        });
    }
}
