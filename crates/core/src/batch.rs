//! The work of one step: runs of tokens from several sequences, and the pages that hold their keys and values.

use std::ops::Range;

use crate::{Cache, Result, Rows, ensure};

/// The number of positions in a page of keys and values.
pub const PAGE_SIZE: usize = 64;

/// A kind of numbered memory for the state of sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Store {
    /// Pages of the caches that see every position.
    Pages,
    /// Pages of the caches that have a window. A sequence needs only its latest.
    Windows,
    /// The state of recurrent layers, or the keys and values of audio, of which a sequence has one. It cannot be wound back.
    Slots,
}

impl Store {
    /// Every kind, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Pages, Self::Windows, Self::Slots];
}

/// The most that a runner is asked to do. Its buffers are sized from this when it is compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step.
    pub rows: usize,
    /// Tokens in a step whose logits are wanted.
    pub wanted_rows: usize,
    /// Tokens in a step that are [tentative](Batch::make_tentative).
    pub tentative_rows: usize,
    /// Rows of numbers that a step may be [given](Batch::give).
    pub given_rows: usize,
    /// The length of those.
    pub given_width: usize,
    /// Sequences in a step.
    pub sequences: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages, shared by all sequences.
    pub pages: usize,
    /// Token ids.
    pub vocabulary: usize,
    /// Whether each sequence must go through in one step, because its tokens see those that follow them.
    pub whole_sequences: bool,
    /// The widest window of any cache, or 0.
    pub window: usize,
    /// Whether sequences have slots, as they do with recurrent layers.
    pub is_recurrent: bool,
    /// How many sequences, running or remembered, can have their windows and their slot at once.
    pub seats: usize,
    /// The length past which a sequence is [long](Seat::is_long), if that changes anything.
    pub short_context: Option<usize>,
    /// It is set if the runner has no pages, and holds only the sequence that it ran last. While that is no longer than
    /// this, it can go on from any of its positions, and after that only from its end.
    pub sole_state: Option<usize>,
}

impl Limits {
    /// The most window pages that a sequence needs in a step.
    pub fn seat_pages(&self) -> usize {
        if self.window == 0 { 0 } else { (self.window + self.rows).min(self.context).div_ceil(PAGE_SIZE) + 1 }
    }

    /// The index of the first window page that a sequence needs to go on from `position`.
    pub fn first_window_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.max(1)) / PAGE_SIZE
    }

    /// How many pages or slots a store has.
    pub fn count(&self, store: Store) -> usize {
        match store {
            Store::Pages => self.pages,
            Store::Windows => self.seats * self.seat_pages(),
            Store::Slots => self.seats.max(1),
        }
    }

    /// The most rows that a value can have.
    pub fn capacity(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.rows,
            Rows::Wanted => self.wanted_rows,
            Rows::Given => self.given_rows,
        }
    }
}

/// What a sequence has beside its pages, in the models that need it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Seat<'a> {
    /// The table of its window pages. Entries before [`Limits::first_window_page`] are never followed.
    pub windows: &'a [u32],
    /// Its slot, which counts as zeros at position 0.
    pub slot: u32,
    /// Whether the whole sequence is longer than [`Limits::short_context`]. It must be so for all its spans or none.
    pub is_long: bool,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The position of the first token. Earlier positions are already in the pages.
    pub start: usize,
    /// Its rows of the batch.
    pub rows: Range<usize>,
    /// See [`Seat::slot`].
    pub slot: u32,
    /// See [`Seat::is_long`].
    pub is_long: bool,
    /// How many of its last rows are [tentative](Batch::make_tentative).
    pub tentative: usize,
    /// Its share of the batch's given rows.
    pub given: Range<usize>,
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
    pub fn stand_in(&self, row: usize) -> Option<usize> {
        self.given.clone().nth(self.position(row).checked_sub(self.replaced?)?)
    }

    /// Each row that it stores in a cache, after its position there.
    pub fn stored(&self, cache: Cache) -> impl Iterator<Item = (usize, usize)> + use<> {
        if cache.given.is_some() { (0..).zip(self.given.clone()) } else { (self.start..).zip(self.rows.clone()) }
    }

    /// Its rows that move its slot on, and those that are tentative.
    pub fn firm_and_tentative(&self) -> [Range<usize>; 2] {
        let border = self.rows.end - self.tentative;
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
    wanted: Vec<usize>,
    given: Vec<f32>,
}

impl Batch {
    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.pages.clear();
        self.wanted.clear();
        self.given.clear();
    }

    /// Adds `tokens` at position `start` of the sequence that lives in `pages`, wanting logits for the last `wanted`.
    pub fn push(&mut self, start: usize, tokens: &[u32], pages: &[u32], wanted: usize) {
        self.push_seated(start, tokens, pages, wanted, Seat::default());
    }

    /// As [`Self::push`], for any model.
    pub fn push_seated(&mut self, start: usize, tokens: &[u32], pages: &[u32], wanted: usize, seat: Seat) {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.wanted.extend(rows.end - wanted.min(tokens.len())..rows.end);
        self.tokens.extend_from_slice(tokens);
        let [pages, windows] = [pages, seat.windows].map(|table| {
            self.pages.extend_from_slice(table);
            self.pages.len() - table.len()..self.pages.len()
        });
        let given = self.count(Rows::Given)..self.count(Rows::Given);
        self.spans.push(Span {
            start,
            rows,
            slot: seat.slot,
            is_long: seat.is_long,
            tentative: 0,
            given,
            replaced: None,
            pages,
            windows,
        });
    }

    /// Keeps the last `rows` of the last span out of its slot, until some are [kept](crate::StateEdit::Keep). Pages need
    /// no such care, since what lies past a sequence's end is never seen.
    pub fn make_tentative(&mut self, rows: usize) {
        if let Some(span) = self.spans.last_mut() {
            span.tentative = rows.min(span.rows.len());
        }
    }

    /// Gives the last span rows of `width` numbers, once. From the position `replaced` on, they stand in for the
    /// embeddings of its tokens.
    pub fn give(&mut self, rows: &[f32], width: usize, replaced: Option<usize>) {
        if let Some(span) = self.spans.last_mut() {
            (span.given.end, span.replaced) = (span.given.start + rows.len() / width, replaced);
            self.given.extend_from_slice(rows);
        }
    }

    /// One of the given rows, if there is such a row of this width.
    pub fn given(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.given.get(row * width..(row + 1) * width)
    }

    /// The given row that stands in for the embedding of a token.
    pub fn replacement(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.given(self.span_of(row).stand_in(row)?, width)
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
    pub fn table<'a>(&'a self, span: &'a Span, store: Store) -> &'a [u32] {
        match store {
            Store::Pages => &self.pages[span.pages.clone()],
            Store::Windows => &self.pages[span.windows.clone()],
            Store::Slots => std::slice::from_ref(&span.slot),
        }
    }

    /// The rows whose logits are wanted, ascending.
    pub fn wanted(&self) -> &[usize] {
        &self.wanted
    }

    /// The slot of each span, and where its tentative rows are among those of all.
    pub fn tentative(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.spans.iter().scan(0, |next, span| {
            *next += span.tentative;
            Some((span.slot, *next - span.tentative..*next))
        })
    }

    /// The highest page or slot that any span has of a store.
    pub fn highest(&self, store: Store) -> Option<u32> {
        self.spans.iter().flat_map(|span| self.table(span, store)).copied().max()
    }

    /// The number of rows that a value has in this step.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.tokens.len(),
            Rows::Wanted => self.wanted.len(),
            Rows::Given => self.spans.last().map_or(0, |span| span.given.end),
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
                && span.start < if limits.whole_sequences { 1 } else { limits.context }
                && span.end() <= limits.context.min(span.pages.len() * PAGE_SIZE)
                && (limits.window == 0 || span.end() <= span.windows.len() * PAGE_SIZE)
                && Store::ALL
                    .iter()
                    .all(|&store| self.table(span, store).iter().all(|&id| (id as usize) < limits.count(store)))
                && !(limits.is_recurrent && self.spans.iter().filter(|other| other.slot == span.slot).count() > 1)
        };
        ensure!(
            self.tokens.len() <= limits.rows
                && self.wanted.len() <= limits.wanted_rows
                && self.spans.iter().map(|span| span.tentative).sum::<usize>() <= limits.tentative_rows
                && self.count(Rows::Given) <= limits.given_rows
                && self.count(Rows::Given) * limits.given_width == self.given.len()
                && self.spans.len() <= limits.sequences
                && self.spans.iter().all(fits)
                && self.tokens.iter().all(|&token| (token as usize) < limits.vocabulary),
            Runtime,
            "a batch exceeds the limits that the model was compiled for"
        );
        Ok(())
    }
}
