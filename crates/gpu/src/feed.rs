//! What is sent to the GPU for a step: the batch as `common.wgsl` declares it, and the other sources.

use tokenmill_core::{Batch, CacheKind, Limits, PAGE_SIZE, Result, Rows, Span, ValueShape};

use crate::{
    blueprint::{Source, counted},
    pack::{Layout, Run},
    shader::Kernel,
};

/// A step with no more rows than this is limited by memory, and has kernels of its own. Drafts do not count, so that they
/// never change the kernels, and so never a result.
pub(crate) const FEW_ROWS: usize = 8;

const HEADER_WORDS: usize = 5;
const SPAN_WORDS: usize = 7;
const ROW_WORDS: usize = 4;

/// All that decides the commands of a step. The rest is in the batch's buffer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    counts: [usize; 3],
    pub speculative: usize,
    pub spans: usize,
    /// The most rows in a span, and the most pages.
    pub longest: usize,
    pub pages: usize,
}

impl Shape {
    pub fn of(batch: &Batch) -> Self {
        let spans = || batch.spans().iter();
        Self {
            counts: [Rows::All, Rows::Output, Rows::InputEmbeds].map(|rows| batch.count(rows)),
            speculative: spans().map(|span| span.speculative).sum(),
            spans: spans().len(),
            longest: spans().map(|span| span.rows.len()).max().unwrap_or(0),
            pages: spans().map(|span| span.end().div_ceil(PAGE_SIZE)).max().unwrap_or(0),
        }
    }

    /// That of a step which plays some rows of one span again.
    pub fn of_replay() -> Self {
        Self { spans: 1, ..Self::default() }
    }

    pub fn largest(limits: &Limits) -> Self {
        Self {
            counts: [Rows::All, Rows::Output, Rows::InputEmbeds].map(|rows| limits.capacity(rows)),
            speculative: limits.speculative_rows,
            spans: limits.sequences,
            longest: limits.rows,
            pages: limits.context.div_ceil(PAGE_SIZE),
        }
    }

    pub fn count(&self, rows: Rows) -> usize {
        self.counts[counted(rows)]
    }

    pub fn bytes(&self, value: ValueShape) -> usize {
        4 * self.count(value.rows) * value.width
    }

    pub fn is_few(&self, rows: Rows) -> bool {
        self.count(rows).saturating_sub(self.speculative) <= FEW_ROWS
    }
}

/// The length of each of the batch's arrays: spans, rows, given rows, wanted rows and tentative rows.
fn lengths(limits: &Limits) -> [usize; 5] {
    [limits.sequences, limits.rows, limits.input_embed_rows, limits.output_rows, limits.speculative_rows]
        .map(|len| len.max(1))
}

/// Where each of those starts, and then the page tables.
fn starts(limits: &Limits) -> [usize; 6] {
    let (lengths, mut starts) = (lengths(limits), [HEADER_WORDS; 6]);
    for (index, words) in [SPAN_WORDS, ROW_WORDS, ROW_WORDS, 1, 1].into_iter().enumerate() {
        starts[index + 1] = starts[index] + lengths[index] * words;
    }
    starts
}

pub(crate) fn describe_batch(kernel: Kernel, limits: &Limits) -> Kernel {
    let names = ["most_spans", "most_rows", "most_given", "most_wanted", "most_tentative"];
    names.into_iter().zip(lengths(limits)).fold(kernel, |kernel, (name, len)| kernel.set(name, len))
}

impl Source {
    pub fn bytes(&self, shape: &Shape, limits: &Limits) -> usize {
        match self {
            Self::Batch => 4 * (starts(limits)[5] + 1 + 2 * shape.spans * shape.pages),
            Self::Input(value) => shape.bytes(*value),
            Self::InputEmbeds => 4 * shape.count(Rows::InputEmbeds) * limits.input_embed_width,
            Self::Embeddings(table) => shape.count(Rows::All) * Layout::of(table).row_bytes(),
            Self::Angles(rope_config) => 8 * shape.count(Rows::All) * rope_config.frequencies.len(),
        }
    }
}

/// The memory in which sources are put together.
#[derive(Default)]
pub(crate) struct Feed {
    words: Vec<u32>,
    packed: Vec<u8>,
    scratch: Vec<u8>,
}

impl Feed {
    pub fn bytes<'a>(
        &'a mut self,
        source: &Source,
        batch: &'a Batch,
        input: &'a [f32],
        limits: &Limits,
    ) -> Result<&'a [u8]> {
        self.words.clear();
        match source {
            Source::Batch => self.describe(batch, limits),
            Source::Input(_) => return Ok(bytemuck::cast_slice(input)),
            Source::InputEmbeds => {
                let all = batch.input_embeds(0, batch.count(Rows::InputEmbeds) * limits.input_embed_width);
                return Ok(bytemuck::cast_slice(all.unwrap_or_default()));
            }
            Source::Embeddings(table) => {
                self.packed.clear();
                let mut run = Run { weights: vec![table], rows: 0..0 };
                for &token in batch.tokens() {
                    run.rows = token as usize..token as usize + 1;
                    run.pack(&mut self.packed, &mut self.scratch)?;
                }
                return Ok(&self.packed);
            }
            Source::Angles(rope_config) => {
                for (span, position) in
                    batch.spans().iter().flat_map(|span| (span.start..span.end()).map(move |at| (span, at)))
                {
                    let turns = rope_config
                        .frequencies(span.longrope)
                        .iter()
                        .map(|frequency| (position as f32 * frequency).sin_cos());
                    self.words
                        .extend(turns.flat_map(|(sin, cos)| [cos, sin].map(|x| (rope_config.gain * x).to_bits())));
                }
            }
        }
        Ok(bytemuck::cast_slice(&self.words))
    }

    /// A batch of one span, whose rows are some of those that were tentative. Any start but 0 leaves the slot as it is.
    pub fn replay(&mut self, slot: u32, first: usize, rows: usize) -> &[u8] {
        self.words.clear();
        self.put(HEADER_WORDS, [1, first, rows, rows, slot as usize]);
        bytemuck::cast_slice(&self.words)
    }

    fn put(&mut self, at: usize, numbers: impl IntoIterator<Item = usize>) {
        for (at, number) in (at..).zip(numbers) {
            self.words.resize(self.words.len().max(at + 1), 0);
            self.words[at] = number as u32;
        }
    }

    fn describe(&mut self, batch: &Batch, limits: &Limits) {
        let ([spans, rows, given, wanted, speculative, tables], shape) = (starts(limits), Shape::of(batch));
        self.put(
            0,
            shape.counts.into_iter().chain([shape.speculative, if shape.is_few(Rows::All) { shape.pages } else { 0 }]),
        );
        self.put(wanted, batch.output_rows().iter().copied());
        self.put(speculative, batch.spans().iter().flat_map(|span| span.committed_and_speculative()[1].clone()));
        for (index, span) in batch.spans().iter().enumerate() {
            let &Span { start, slot, .. } = span;
            let places = [2 * index, 2 * index + 1].map(|table| table * shape.pages);
            let len = span.rows.len();
            self.put(
                spans + index * SPAN_WORDS,
                [start, span.rows.start, len, len - span.speculative, slot as usize, places[0], places[1]],
            );
            let own = [CacheKind::Pages, CacheKind::Windows].map(|store| batch.table(span, store));
            for (place, table) in places.into_iter().zip(own) {
                self.put(tables + place, table.iter().take(shape.pages).map(|&page| page as usize));
            }
            for (position, row) in (start..).zip(span.rows.clone()) {
                let [page, window] = own.map(|table| table.get(position / PAGE_SIZE).map_or(0, |&page| page as usize));
                self.put(
                    rows + row * ROW_WORDS,
                    [position, page, window, span.input_embed_row(row).unwrap_or(usize::MAX)],
                );
            }
            for (position, row) in span.input_embeds.clone().enumerate() {
                self.put(given + row * ROW_WORDS, [position, slot as usize]);
            }
        }
    }
}
