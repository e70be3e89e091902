//! The media items of one sequence: which are encoded, where they let a step end, and what they add to a batch.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{Batch, RopePosition};

use super::{MediaItem, MediaRole};

pub(crate) struct PromptMedia {
    /// In the order of their positions. The choices of one request share them.
    items: Arc<[MediaItem]>,
    /// The rows of each item, from when it is encoded until its tokens are computed.
    rows: Vec<Option<Arc<[f32]>>>,
    /// The width of a row, once any item is encoded.
    width: usize,
    /// For each item, and for the end of the prompt: how far RoPE's positions are behind those of the KV cache there.
    rope_lags: Vec<usize>,
}

impl MediaItem {
    /// With M-RoPE, a grid takes up only as many positions as its longer side has.
    fn saved_positions(&self) -> usize {
        let len = self.placeholders.len();
        self.mrope_columns.map_or(0, |columns| len - columns.max(len / columns))
    }
}

impl PromptMedia {
    pub fn new(items: Arc<[MediaItem]>) -> Self {
        let mut rope_lags = vec![0];
        for item in items.iter() {
            rope_lags.push(rope_lags[rope_lags.len() - 1] + item.saved_positions());
        }
        Self { rows: vec![None; items.len()], width: 0, rope_lags, items }
    }

    pub fn items(&self) -> &Arc<[MediaItem]> {
        &self.items
    }

    /// The number of tokens before the first item, or `usize::MAX` if there is none.
    pub fn text_prefix_len(&self) -> usize {
        self.items.first().map_or(usize::MAX, |item| item.placeholders.start)
    }

    /// The indices of the items that have a token among these positions.
    fn overlapping(&self, positions: Range<usize>) -> Range<usize> {
        let first = self.items.partition_point(|item| item.placeholders.end <= positions.start);
        first..self.items.partition_point(|item| item.placeholders.start < positions.end)
    }

    /// The index of the first item among these positions that has yet to be encoded.
    pub fn first_unencoded(&self, positions: Range<usize>) -> Option<usize> {
        self.overlapping(positions).find(|&index| self.rows[index].is_none())
    }

    pub fn set_rows(&mut self, index: usize, rows: Arc<[f32]>, width: usize) {
        self.width = width;
        self.rows[index] = Some(rows);
    }

    /// Frees the rows of the items that end before `position`.
    pub fn release_before(&mut self, position: usize) {
        let done = self.overlapping(position..position).start;
        self.rows[..done].fill(None);
    }

    /// Where a step that would compute these positions has to end. It is `None` if that is past `max_end`.
    ///
    /// An item whose tokens attend to each other is a span of its own, which is never cut.
    pub fn span_end(&self, positions: Range<usize>, max_end: usize) -> Option<usize> {
        let mut items = self.items[self.overlapping(positions.clone())].iter();
        let Some(item) = items.find(|item| item.role == MediaRole::Bidirectional) else { return Some(positions.end) };
        let Range { start, end } = item.placeholders;
        if start > positions.start { Some(start) } else { (end <= max_end).then_some(end) }
    }

    /// How many input embeddings a step over these positions takes. Their items must be encoded.
    pub fn count_rows(&self, positions: Range<usize>) -> usize {
        self.overlapping(positions.clone()).map(|index| self.rows_for(index, &positions).len() / self.width).sum()
    }

    /// The part of an item's rows that goes into a step over these positions.
    fn rows_for(&self, index: usize, positions: &Range<usize>) -> &[f32] {
        let MediaItem { placeholders, role, .. } = &self.items[index];
        let rows = self.rows[index].as_deref().expect("an item is encoded before it is scheduled");
        if *role == MediaRole::CrossAttention {
            return rows;
        }
        let start = positions.start.max(placeholders.start) - placeholders.start;
        let end = positions.end.min(placeholders.end) - placeholders.start;
        &rows[start * self.width..end * self.width]
    }

    /// Adds the items' part to the last span of a batch, which has these positions. They must be encoded.
    pub fn add_to_batch(&self, batch: &mut Batch, positions: Range<usize>) {
        let indices = self.overlapping(positions.clone());
        if self.items[indices.clone()].iter().any(|item| item.mrope_columns.is_some()) {
            batch.set_rope_positions(|position| self.rope_position(position));
        } else {
            batch.lag_rope_positions(self.rope_lags[indices.start]);
        }
        for index in indices {
            let item = &self.items[index];
            let replaced =
                (item.role != MediaRole::CrossAttention).then(|| positions.start.max(item.placeholders.start));
            batch.add_input_embeds(self.rows_for(index, &positions), self.width, replaced);
            if item.role == MediaRole::Bidirectional {
                batch.mark_image();
            }
        }
    }

    /// Text counts up on all three axes. A token of a grid has the grid's first position, plus its row on the second
    /// axis and plus its column on the third.
    fn rope_position(&self, position: usize) -> RopePosition {
        let index = self.overlapping(position..position).start;
        let lag = self.rope_lags[index];
        if let Some(item) = self.items.get(index)
            && let Some(offset) = position.checked_sub(item.placeholders.start)
            && let Some(columns) = item.mrope_columns
        {
            let first = item.placeholders.start - lag;
            return [first, first + offset / columns, first + offset % columns];
        }
        [position - lag; 3]
    }
}
