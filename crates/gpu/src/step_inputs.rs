//! Builds the inputs that are uploaded for a step: the batch in the layout that `common.wgsl` declares, the token
//! embeddings, and the RoPE angles.

use tokenmill_core::{Batch, CacheKind, Limits, PAGE_SIZE, Result, RopeConfig, Rows, Span, ValueShape};

use crate::{
    graph::{InputSource, count_index},
    pack::{PackedLayout, WeightRows},
    shader::Kernel,
};

/// A step with at most this many rows is memory-bound, and uses the decode kernels (GEMV and split attention).
/// Speculative rows are not counted, so that they change no result even where the kernels are not batch-invariant.
pub(crate) const FEW_ROWS: usize = 8;

// The sizes in 32-bit words of the start of `Batch`, of `Span` and of `Row` in `common.wgsl`.
const HEADER_WORDS: usize = 5;
const SPAN_WORDS: usize = 8;
const ROW_WORDS: usize = 6;

/// The sizes that determine a step's commands. The shaders read everything else from the batch buffer, so steps of
/// equal shape can run the same commands.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct StepShape {
    /// The number of rows of each kind, by [`count_index`].
    counts: [usize; 3],
    pub speculative: usize,
    pub spans: usize,
    /// The most rows in any span.
    pub longest_span: usize,
    /// The most pages that any span reaches.
    pub pages: usize,
    /// Whether any span uses a LoRA adapter.
    pub has_adapters: bool,
}

impl StepShape {
    pub fn of(batch: &Batch) -> Self {
        let spans = || batch.spans().iter();
        Self {
            counts: [Rows::All, Rows::Output, Rows::InputEmbeds].map(|rows| batch.count(rows)),
            speculative: spans().map(|span| span.speculative).sum(),
            spans: spans().len(),
            longest_span: spans().map(|span| span.rows.len()).max().unwrap_or(0),
            pages: spans().map(|span| span.end().div_ceil(PAGE_SIZE)).max().unwrap_or(0),
            has_adapters: !batch.adapters().is_empty(),
        }
    }

    /// The shape of a step that replays the accepted speculative rows of one span.
    pub fn of_replay() -> Self {
        Self { spans: 1, ..Self::default() }
    }

    pub fn largest(limits: &Limits) -> Self {
        Self {
            counts: [Rows::All, Rows::Output, Rows::InputEmbeds].map(|rows| limits.capacity(rows)),
            speculative: limits.speculative_rows,
            spans: limits.sequences,
            longest_span: limits.rows,
            pages: limits.context.div_ceil(PAGE_SIZE),
            has_adapters: true,
        }
    }

    pub fn count(&self, rows: Rows) -> usize {
        self.counts[count_index(rows)]
    }

    pub fn bytes(&self, value: ValueShape) -> usize {
        4 * self.count(value.rows) * value.width
    }

    /// Whether a value with these rows has few enough of them for the decode kernels.
    pub fn is_few(&self, rows: Rows) -> bool {
        self.count(rows).saturating_sub(self.speculative) <= FEW_ROWS
    }
}

/// The capacity of each array in the shaders' `Batch`. WGSL has no empty arrays, so each is at least 1.
struct BatchCapacities {
    spans: usize,
    rows: usize,
    input_embeds: usize,
    output_rows: usize,
    speculative_rows: usize,
}

impl BatchCapacities {
    fn new(limits: &Limits) -> Self {
        Self {
            spans: limits.sequences.max(1),
            rows: limits.rows.max(1),
            input_embeds: limits.input_embed_rows.max(1),
            output_rows: limits.output_rows.max(1),
            speculative_rows: limits.speculative_rows.max(1),
        }
    }
}

/// The offset in words of each array in the shaders' `Batch`.
struct BatchOffsets {
    spans: usize,
    rows: usize,
    input_embeds: usize,
    output_rows: usize,
    speculative_rows: usize,
    block_tables: usize,
}

impl BatchOffsets {
    fn new(limits: &Limits) -> Self {
        let capacities = BatchCapacities::new(limits);
        let spans = HEADER_WORDS;
        let rows = spans + capacities.spans * SPAN_WORDS;
        let input_embeds = rows + capacities.rows * ROW_WORDS;
        let output_rows = input_embeds + capacities.input_embeds * ROW_WORDS;
        let speculative_rows = output_rows + capacities.output_rows;
        let block_tables = speculative_rows + capacities.speculative_rows;
        Self { spans, rows, input_embeds, output_rows, speculative_rows, block_tables }
    }
}

/// Sets the template variables with which `common.wgsl` declares the batch.
pub(crate) fn describe_batch(kernel: Kernel, limits: &Limits) -> Kernel {
    let capacities = BatchCapacities::new(limits);
    kernel
        .set("max_spans", capacities.spans)
        .set("max_rows", capacities.rows)
        .set("max_input_embeds", capacities.input_embeds)
        .set("max_output_rows", capacities.output_rows)
        .set("max_speculative_rows", capacities.speculative_rows)
}

impl InputSource {
    /// The size of this input in a step.
    pub fn bytes(&self, shape: &StepShape, limits: &Limits) -> usize {
        match self {
            Self::Batch => 4 * (BatchOffsets::new(limits).block_tables + 1 + 2 * shape.spans * shape.pages),
            Self::Input(value) => shape.bytes(*value),
            Self::InputEmbeds => 4 * shape.count(Rows::InputEmbeds) * limits.input_embed_width,
            Self::Embeddings(table) => shape.count(Rows::All) * PackedLayout::of(table).row_bytes(),
            Self::Angles(rope_config) => 8 * shape.count(Rows::All) * rope_config.frequencies.len(),
        }
    }
}

/// Reusable CPU buffers in which a step's inputs are assembled.
#[derive(Default)]
pub(crate) struct StepInputs {
    words: Vec<u32>,
    packed: Vec<u8>,
    scratch: Vec<u8>,
}

impl StepInputs {
    /// The bytes to upload for one input. `input` is the previous segment's output.
    pub fn bytes<'a>(
        &'a mut self,
        source: &InputSource,
        batch: &'a Batch,
        input: &'a [f32],
        limits: &Limits,
    ) -> Result<&'a [u8]> {
        self.words.clear();
        match source {
            InputSource::Batch => self.write_batch(batch, limits),
            InputSource::Input(_) => return Ok(bytemuck::cast_slice(input)),
            InputSource::InputEmbeds => {
                let all = batch.input_embeds(0, batch.count(Rows::InputEmbeds) * limits.input_embed_width);
                return Ok(bytemuck::cast_slice(all.unwrap_or_default()));
            }
            InputSource::Embeddings(table) => {
                self.packed.clear();
                let mut row = WeightRows { weights: vec![table], rows: 0..0 };
                for &token in batch.tokens() {
                    row.rows = token as usize..token as usize + 1;
                    row.pack(&mut self.packed, &mut self.scratch)?;
                }
                return Ok(&self.packed);
            }
            InputSource::Angles(rope_config) => self.write_angles(batch, rope_config),
        }
        Ok(bytemuck::cast_slice(&self.words))
    }

    /// The batch that replays `rows` speculative rows into a slot, beginning with the speculative row `first`.
    pub fn replay(&mut self, slot: u32, first: usize, rows: usize) -> &[u8] {
        self.words.clear();
        // Any start but 0 makes the kernels continue from the slot's state instead of from zeros.
        let start = 1;
        self.put(HEADER_WORDS, [start, first, rows, rows, slot as usize]);
        bytemuck::cast_slice(&self.words)
    }

    /// Writes words from the offset `at` on, and grows the buffer as needed.
    fn put(&mut self, at: usize, numbers: impl IntoIterator<Item = usize>) {
        for (at, number) in (at..).zip(numbers) {
            self.words.resize(self.words.len().max(at + 1), 0);
            self.words[at] = number as u32;
        }
    }

    fn write_angles(&mut self, batch: &Batch, rope_config: &RopeConfig) {
        for span in batch.spans() {
            for row in span.rows.clone() {
                let scaling = rope_config.scaling_at(span.position(row));
                for angle in rope_config.angles(batch, row) {
                    let (sin, cos) = angle.sin_cos();
                    self.words.extend([cos, sin].map(|x| (scaling * x).to_bits()));
                }
            }
        }
    }

    fn write_batch(&mut self, batch: &Batch, limits: &Limits) {
        let offsets = BatchOffsets::new(limits);
        let shape = StepShape::of(batch);
        let split_pages = if shape.is_few(Rows::All) { shape.pages } else { 0 };
        self.put(0, shape.counts.into_iter().chain([shape.speculative, split_pages]));
        self.put(offsets.output_rows, batch.output_rows().iter().copied());
        let speculative_rows = batch.spans().iter().flat_map(|span| {
            let [_, speculative] = span.committed_and_speculative();
            speculative
        });
        self.put(offsets.speculative_rows, speculative_rows);

        for (index, span) in batch.spans().iter().enumerate() {
            let &Span { start, slot, .. } = span;
            let len = span.rows.len();
            let committed = len - span.speculative;

            // Each span has two block tables of `shape.pages` entries: for full attention, and for sliding windows.
            let pages = batch.block_table(span, CacheKind::Pages);
            let windows = batch.block_table(span, CacheKind::Windows);
            let pages_at = 2 * index * shape.pages;
            let windows_at = pages_at + shape.pages;
            self.put(
                offsets.spans + index * SPAN_WORDS,
                [start, span.rows.start, len, committed, slot as usize, pages_at, windows_at, span.is_image.into()],
            );
            for (at, table) in [(pages_at, pages), (windows_at, windows)] {
                self.put(offsets.block_tables + at, table.iter().take(shape.pages).map(|&page| page as usize));
            }

            let adapters = [0, 32].map(|shift| (span.adapters.bits() >> shift) as u32 as usize);
            for (position, row) in (start..).zip(span.rows.clone()) {
                let page_in = |table: &[u32]| table.get(position / PAGE_SIZE).map_or(0, |&page| page as usize);
                let input_embed = batch.input_embed_row(row).unwrap_or(usize::MAX);
                let words = [position, page_in(pages), page_in(windows), input_embed];
                self.put(offsets.rows + row * ROW_WORDS, words.into_iter().chain(adapters));
            }
            for (position, row) in span.input_embeds.clone().enumerate() {
                self.put(offsets.input_embeds + row * ROW_WORDS, [position, slot as usize]);
            }
        }
    }
}
