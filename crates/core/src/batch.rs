//! The work of one step: runs of tokens from several sequences, and the pages that hold their keys and values.

use std::ops::Range;

use crate::{Cache, Result, Rows, ensure};

/// The number of positions in a page of keys and values.
pub const PAGE_SIZE: usize = 64;

/// A kind of numbered memory for the state of sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// Pages of the caches that see every position.
    Pages,
    /// Pages of the caches that have a window. A sequence needs only its latest.
    Windows,
    /// The state of recurrent layers, or the keys and values of audio, of which a sequence has one. It cannot be wound back.
    Slots,
}

impl CacheKind {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Pages, Self::Windows, Self::Slots];
}

/// The most that a runner is asked to do. Its buffers are sized from this when it is compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step.
    pub rows: usize,
    /// Tokens in a step whose logits are wanted.
    pub output_rows: usize,
    /// Tokens in a step that are [tentative](Batch::mark_speculative).
    pub speculative_rows: usize,
    /// Rows of numbers that a step may be [given](Batch::add_input_embeds).
    pub input_embed_rows: usize,
    /// The length of those.
    pub input_embed_width: usize,
    /// Sequences in a step.
    pub sequences: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages, shared by all sequences.
    pub pages: usize,
    /// Token ids.
    pub vocabulary: usize,
    /// Whether each sequence must go through in one step, because its tokens see those that follow them.
    pub non_causal: bool,
    /// The widest window of any cache, or 0.
    pub window: usize,
    /// Whether sequences have slots, as they do with recurrent layers.
    pub is_recurrent: bool,
    /// How many sequences, running or remembered, can have their windows and their slot at once.
    pub seq_states: usize,
    /// The length past which a sequence is [long](SeqState::longrope), if that changes anything.
    pub short_context: Option<usize>,
    /// It is set if the runner has no pages, and holds only the sequence that it ran last. While that is no longer than
    /// this, it can go on from any of its positions, and after that only from its end.
    pub unpaged: Option<usize>,
}

impl Limits {
    /// The most window pages that a sequence needs in a step.
    pub fn window_pages_per_sequence(&self) -> usize {
        if self.window == 0 { 0 } else { (self.window + self.rows).min(self.context).div_ceil(PAGE_SIZE) + 1 }
    }

    /// The index of the first window page that a sequence needs to go on from `position`.
    pub fn first_window_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.max(1)) / PAGE_SIZE
    }

    /// How many pages or slots a store has.
    pub fn count(&self, kind: CacheKind) -> usize {
        match kind {
            CacheKind::Pages => self.pages,
            CacheKind::Windows => self.seq_states * self.window_pages_per_sequence(),
            CacheKind::Slots => self.seq_states.max(1),
        }
    }

    /// The most rows that a value can have.
    pub fn capacity(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.rows,
            Rows::Output => self.output_rows,
            Rows::InputEmbeds => self.input_embed_rows,
        }
    }
}

/// What a sequence has beside its pages, in the models that need it.
#[derive(Clone, Copy, Debug, Default)]
pub struct SeqState<'a> {
    /// The table of its window pages. Entries before [`Limits::first_window_page`] are never followed.
    pub windows: &'a [u32],
    /// Its slot, which counts as zeros at position 0.
    pub slot: u32,
    /// Whether the whole sequence is longer than [`Limits::short_context`]. It must be so for all its spans or none.
    pub longrope: bool,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The position of the first token. Earlier positions are already in the pages.
    pub start: usize,
    /// Its rows of the batch.
    pub rows: Range<usize>,
    /// See [`SeqState::slot`].
    pub slot: u32,
    /// See [`SeqState::longrope`].
    pub longrope: bool,
    /// How many of its last rows are [tentative](Batch::mark_speculative).
    pub speculative: usize,
    /// Its share of the batch's given rows.
    pub input_embeds: Range<usize>,
    /// The position from which those stand in for its tokens, if they do.
    replaced: Option<usize>,
    pages: Range<usize>,
    windows: Range<usize>,
}

impl Span {
    /// The position of one of its rows.
    pub fn position(&self, row: usize) -> usize {
        self.start + row - self.rows.start
    }

    /// The given row that stands in for the embedding of one of its rows.
    pub fn input_embed_row(&self, row: usize) -> Option<usize> {
        self.input_embeds.clone().nth(self.position(row).checked_sub(self.replaced?)?)
    }

    /// Each row that it stores in a cache, after its position there.
    pub fn stored(&self, cache: Cache) -> impl Iterator<Item = (usize, usize)> + use<> {
        if cache.encoder_rows.is_some() {
            (0..).zip(self.input_embeds.clone())
        } else {
            (self.start..).zip(self.rows.clone())
        }
    }

    /// Its rows that move its slot on, and those that are tentative.
    pub fn committed_and_speculative(&self) -> [Range<usize>; 2] {
        let border = self.rows.end - self.speculative;
        [self.rows.start..border, border..self.rows.end]
    }

    /// The position after its last token.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }
}

/// A ragged batch. Prefill and decode are the same thing here: spans of many rows, or of one.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    spans: Vec<Span>,
    pages: Vec<u32>,
    output_rows: Vec<usize>,
    input_embeds: Vec<f32>,
}

impl Batch {
    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.pages.clear();
        self.output_rows.clear();
        self.input_embeds.clear();
    }

    /// Adds `tokens` at position `start` of the sequence that lives in `pages`, wanting logits for the last `output_rows`.
    pub fn push(&mut self, start: usize, tokens: &[u32], pages: &[u32], output_rows: usize) {
        self.push_with_state(start, tokens, pages, output_rows, SeqState::default());
    }

    /// As [`Self::push`], for any model.
    pub fn push_with_state(
        &mut self,
        start: usize,
        tokens: &[u32],
        pages: &[u32],
        output_rows: usize,
        seq_state: SeqState,
    ) {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.output_rows.extend(rows.end - output_rows.min(tokens.len())..rows.end);
        self.tokens.extend_from_slice(tokens);
        let [pages, windows] = [pages, seq_state.windows].map(|table| {
            self.pages.extend_from_slice(table);
            self.pages.len() - table.len()..self.pages.len()
        });
        let input_embeds = self.count(Rows::InputEmbeds)..self.count(Rows::InputEmbeds);
        self.spans.push(Span {
            start,
            rows,
            slot: seq_state.slot,
            longrope: seq_state.longrope,
            speculative: 0,
            input_embeds,
            replaced: None,
            pages,
            windows,
        });
    }

    /// Keeps the last `rows` of the last span out of its slot, until some are [kept](crate::StateEdit::Keep). Pages need
    /// no such care, since what lies past a sequence's end is never seen.
    pub fn mark_speculative(&mut self, rows: usize) {
        if let Some(span) = self.spans.last_mut() {
            span.speculative = rows.min(span.rows.len());
        }
    }

    /// Gives the last span rows of `width` numbers, once. From the position `replaced` on, they stand in for the
    /// embeddings of its tokens.
    pub fn add_input_embeds(&mut self, rows: &[f32], width: usize, replaced: Option<usize>) {
        if let Some(span) = self.spans.last_mut() {
            (span.input_embeds.end, span.replaced) = (span.input_embeds.start + rows.len() / width, replaced);
            self.input_embeds.extend_from_slice(rows);
        }
    }

    /// One of the given rows, if there is such a row of this width.
    pub fn input_embeds(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.input_embeds.get(row * width..(row + 1) * width)
    }

    /// The given row that stands in for the embedding of a token.
    pub fn replacement(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.input_embeds(self.span_of(row).input_embed_row(row)?, width)
    }

    /// The token of each row.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The spans, in the order of their rows.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The span that has a row.
    pub fn span_of(&self, row: usize) -> &Span {
        &self.spans[self.spans.partition_point(|span| span.rows.end <= row)]
    }

    /// What a span has of a store. Position `p` is in the page at index `p / PAGE_SIZE`.
    pub fn table<'a>(&'a self, span: &'a Span, kind: CacheKind) -> &'a [u32] {
        match kind {
            CacheKind::Pages => &self.pages[span.pages.clone()],
            CacheKind::Windows => &self.pages[span.windows.clone()],
            CacheKind::Slots => std::slice::from_ref(&span.slot),
        }
    }

    /// The rows whose logits are wanted, ascending.
    pub fn output_rows(&self) -> &[usize] {
        &self.output_rows
    }

    /// The slot of each span, and where its tentative rows are among those of all.
    pub fn speculative(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.spans.iter().scan(0, |next, span| {
            *next += span.speculative;
            Some((span.slot, *next - span.speculative..*next))
        })
    }

    /// The highest page or slot that any span has of a store.
    pub fn highest(&self, kind: CacheKind) -> Option<u32> {
        self.spans.iter().flat_map(|span| self.table(span, kind)).copied().max()
    }

    /// The number of rows that a value has in this step.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.tokens.len(),
            Rows::Output => self.output_rows.len(),
            Rows::InputEmbeds => self.spans.last().map_or(0, |span| span.input_embeds.end),
        }
    }

    /// Checks that each span has a position before it, as a [draft](crate::Runner::draft) needs.
    pub fn check_draft(&self) -> Result<()> {
        ensure!(self.spans.iter().all(|span| span.start > 0), Runtime, "nothing can be drafted at position 0");
        Ok(())
    }

    /// Checks that the batch is within the limits, and that every position has a page.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        let fits = |span: &Span| {
            !span.rows.is_empty()
                && span.start < if limits.non_causal { 1 } else { limits.context }
                && span.end() <= limits.context.min(span.pages.len() * PAGE_SIZE)
                && (limits.window == 0 || span.end() <= span.windows.len() * PAGE_SIZE)
                && CacheKind::ALL
                    .iter()
                    .all(|&kind| self.table(span, kind).iter().all(|&id| (id as usize) < limits.count(kind)))
                && !(limits.is_recurrent && self.spans.iter().filter(|other| other.slot == span.slot).count() > 1)
        };
        ensure!(
            self.tokens.len() <= limits.rows
                && self.output_rows.len() <= limits.output_rows
                && self.spans.iter().map(|span| span.speculative).sum::<usize>() <= limits.speculative_rows
                && self.count(Rows::InputEmbeds) <= limits.input_embed_rows
                && self.count(Rows::InputEmbeds) * limits.input_embed_width == self.input_embeds.len()
                && self.spans.len() <= limits.sequences
                && self.spans.iter().all(fits)
                && self.tokens.iter().all(|&token| (token as usize) < limits.vocabulary),
            Runtime,
            "a batch exceeds the limits that the model was compiled for"
        );
        Ok(())
    }
}
