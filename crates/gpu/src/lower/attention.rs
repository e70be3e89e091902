//! Caches, and attention over them.

use tokenmill_core::{AttentionMask, Cache, CacheKind, PAGE_SIZE, Rows, Value};

use super::Lowering;
use crate::{
    blueprint::Launch,
    feed::{FEW_ROWS, Shape},
    shader::Kernel,
};

const THREADS: usize = 128;

/// The elements of a head that are read at once.
const UNIT: usize = 8;

/// The most queries of a workgroup, and the most elements in all of them.
const MOST_QUERIES: usize = 32;
const QUERY_ELEMENTS: usize = 4096;

/// The workgroups that a lone row's attention is spread over, once it has enough pages.
const SPLIT_GROUPS: usize = 256;

/// The element of a cache's pool, with its size, and how many of them a head has in a page.
fn cells(cache: &Cache) -> ((&'static str, usize), usize) {
    let units = cache.head_size.div_ceil(UNIT);
    match cache.is_q8 {
        true => (("vec2<u32>", 8), PAGE_SIZE * (2 * units + units.div_ceil(4))),
        false => (("vec4<u32>", 16), PAGE_SIZE * 2 * units),
    }
}

/// The size of 64 positions.
fn page_bytes(cache: &Cache) -> usize {
    let ((_, size), head_len) = cells(cache);
    cache.heads * head_len * size
}

impl Lowering<'_> {
    /// A kernel that has the cache, as `cells.wgsl` lays it out.
    fn on_cache(&mut self, template: &'static str, number: usize, is_written: bool) -> Kernel {
        let cache = self.plan.caches[number];
        if !self.caches.contains_key(&number) {
            let pool = self
                .pool(cache.kind(), cache.encoder_rows.map_or(1, |len| len.div_ceil(PAGE_SIZE)) * page_bytes(&cache));
            self.caches.insert(number, pool);
        }
        let (element, head_len) = cells(&cache);
        let store = match cache.kind() {
            CacheKind::Pages => "pages",
            CacheKind::Windows => "windows",
            CacheKind::Slots => "slots",
        };
        self.caches[&number]
            .bind(self.kernel(template), element, is_written)
            .sizes([
                ("heads", cache.heads),
                ("units", cache.head_size.div_ceil(UNIT)),
                ("head_len", head_len),
                ("threads", THREADS),
            ])
            .set("is_narrow", cache.is_q8)
            .set("store", store)
    }

    pub(super) fn store(&mut self, name: &'static str, [key, value]: [Value; 2], number: usize) {
        let (cache, key, own_name) =
            (self.plan.caches[number], self.slots[&key], std::mem::replace(&mut self.name, name));
        let kernel = key.as_heads(self.on_cache("store", number, true), cache.head_size);
        let across = (cache.heads * cache.head_size.div_ceil(UNIT)).div_ceil(THREADS);
        self.push_light(kernel.reads("values", "f32", self.slots[&value].buffer), move |step| {
            [across, step.count(key.shape.rows), 1]
        });
        self.name = own_name;
    }

    /// A step of few rows is split by pages, one of short spans has a workgroup for each row, and any other is tiled.
    pub(super) fn attention(
        &mut self,
        query: Value,
        number: usize,
        scale: f32,
        attention_mask: AttentionMask,
        output: Value,
    ) {
        let (cache, query, output) = (self.plan.caches[number], self.slots[&query], self.define(output));
        let Cache { heads, head_size, window, encoder_rows: given, .. } = cache;
        let (width, units) = (query.shape.width, head_size.div_ceil(UNIT));
        let (group, splits) = (width / (heads * head_size), (SPLIT_GROUPS / heads).clamp(8, 64));
        let most_queries = 1 << (QUERY_ELEMENTS / (units * UNIT)).clamp(1, MOST_QUERIES).ilog2();
        let split_rows = self.limits.rows.min(FEW_ROWS + self.limits.speculative_rows);
        let partials = self.temporary(4 * split_rows * heads * group * splits * (head_size + 2));
        let kernel = query
            .as_heads(self.on_cache("attend", number, false), head_size)
            .sizes([("group", group), ("splits", splits), ("unit_lanes", units.next_power_of_two().min(THREADS))])
            .float("scale", scale)
            .set("sight", format!("{attention_mask:?}"))
            .set("window", window)
            .set("given_len", given)
            .writes("y", "f32", output.buffer);

        let pages = move |step: &Shape| given.map_or(step.pages, |len| len.div_ceil(PAGE_SIZE));
        let is_tiled = |step: &Shape| !step.is_few(Rows::All) && step.longest > FEW_ROWS;
        for (queries, cell_lanes, is_tile) in
            [(group.next_power_of_two().min(most_queries), 64, false), (most_queries, 16, true)]
        {
            let kernel = kernel.clone().sizes([("queries", queries), ("cell_lanes", cell_lanes)]);
            self.push(kernel.writes("partials", "f32", (!is_tile).then_some(partials)), move |step| {
                let across = if is_tiled(step) == is_tile { (step.longest * group).div_ceil(queries) } else { 0 };
                let splits = if step.is_few(Rows::All) { splits.min(pages(step)) } else { 1 };
                let seen = pages(step).min(window.map_or(usize::MAX, |window| window.div_ceil(PAGE_SIZE) + 1));
                Launch { groups: [across, heads * splits, step.spans], bytes: step.spans * seen * page_bytes(&cache) }
            });
        }
        let merge = self.kernel("merge").sizes([
            ("width", width),
            ("head_size", head_size),
            ("splits", splits),
            ("threads", THREADS),
        ]);
        let merge = merge.set("given_len", given).reads("partials", "f32", partials).writes("y", "f32", output.buffer);
        self.push_light(merge, move |step| {
            [width.div_ceil(THREADS), if step.is_few(Rows::All) { step.count(Rows::All) } else { 0 }, 1]
        });
    }
}
