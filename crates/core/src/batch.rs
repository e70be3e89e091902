//! The input of one forward pass under continuous batching, and the limits that a runner is compiled for.
//!
//! A batch holds tokens from several sequences, and each sequence's block table for the paged KV cache. A "page" is
//! what vLLM calls a block, and a "row" is one token of the batch.

use std::ops::Range;

use crate::{AdapterSet, KvCacheShape, Result, RopePosition, Rows, TreeShape, ensure};

/// The number of positions in one page of the KV cache (vLLM's block size).
pub const PAGE_SIZE: usize = 64;

/// The kinds of per-sequence cache memory. Each kind has its own pool and its own ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheKind {
    /// KV pages of the full-attention layers.
    Pages,
    /// KV pages of the sliding-window layers. A sequence needs only its most recent pages.
    Windows,
    /// One slot per sequence, for the state of recurrent layers or the cross-attention KV cache of an audio clip.
    /// Unlike pages, a slot cannot be rolled back to an earlier position.
    Slots,
}

impl CacheKind {
    /// Every kind, in the order of the discriminants.
    pub const ALL: [Self; 3] = [Self::Pages, Self::Windows, Self::Slots];
}

/// The upper bounds on what a runner accepts. Its buffers are sized from these when it is compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in a step (vLLM's `max_num_batched_tokens`).
    pub rows: usize,
    /// Tokens in a step whose logits are computed.
    pub output_rows: usize,
    /// [Speculative](Batch::mark_speculative) tokens in a step.
    pub speculative_rows: usize,
    /// [Input embeddings](Batch::add_input_embeds) in a step.
    pub input_embed_rows: usize,
    /// The number of values in one input embedding.
    pub input_embed_width: usize,
    /// Sequences in a step (vLLM's `max_num_seqs`).
    pub sequences: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages in the KV cache, shared by all sequences.
    pub pages: usize,
    /// The size of the vocabulary.
    pub vocabulary: usize,
    /// Whether attention is bidirectional. Each sequence must then run in a single step, without chunked prefill.
    pub non_causal: bool,
    /// The widest sliding window of any layer, or 0 if there is none.
    pub window: usize,
    /// Whether each sequence needs a [slot](CacheKind::Slots) of its own, as it does with recurrent layers.
    pub is_recurrent: bool,
    /// How many [`SeqState`]s (window pages and a slot) can exist at once, for running and cached sequences together.
    pub seq_states: usize,
    /// The sequence length above which [LongRoPE's long frequencies](SeqState::longrope) apply, if the model has them.
    pub longrope_threshold: Option<usize>,
    /// Set if the runner has no paged KV cache, and holds only the sequence that it ran last. A sequence of up to this
    /// length can be resumed from any position. A longer one can be resumed only from its end.
    pub unpaged: Option<usize>,
}

impl Limits {
    /// The limits of an encoder that takes input embeddings, in sequences of up to `context` rows, and outputs every row.
    pub fn of_encoder(rows: usize, context: usize, input_embed_width: usize) -> Self {
        let sequences = rows.div_ceil(context);
        Self {
            rows,
            output_rows: rows,
            input_embed_rows: rows,
            input_embed_width,
            sequences,
            context,
            pages: sequences * context.div_ceil(PAGE_SIZE),
            vocabulary: 1,
            non_causal: true,
            ..Self::default()
        }
    }

    /// The most window pages that a sequence needs in a step.
    pub fn window_pages_per_sequence(&self) -> usize {
        if self.window == 0 { 0 } else { (self.window + self.rows).min(self.context).div_ceil(PAGE_SIZE) + 1 }
    }

    /// The index of the first window page that a sequence needs in order to continue from `position`.
    pub fn first_window_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window.max(1)) / PAGE_SIZE
    }

    /// The number of pages or slots in the pool of `kind`.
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

/// The per-sequence state that some models need in addition to the block table.
#[derive(Clone, Copy, Debug, Default)]
pub struct SeqState<'a> {
    /// The block table of the sliding-window layers. Entries before [`Limits::first_window_page`] are never read.
    pub windows: &'a [u32],
    /// The sequence's [slot](CacheKind::Slots). Its contents are treated as zeros when a span starts at position 0.
    pub slot: u32,
    /// Whether to use LongRoPE's long frequencies, because the whole sequence is longer than [`Limits::longrope_threshold`].
    /// All spans of a sequence must agree on this.
    pub longrope: bool,
}

/// The positions that RoPE sees for the rows of a span. With M-RoPE, they are not the positions in the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RopePositions {
    /// On every axis, each is this much less than the position in the KV cache.
    Lagging(usize),
    /// They are in `Batch::rope_positions`, from this index on.
    Listed(usize),
}

/// Consecutive rows whose token embeddings are replaced by consecutive input embeddings.
#[derive(Clone, Debug)]
struct Replacement {
    rows: Range<usize>,
    first_embed: usize,
}

/// The consecutive tokens that one sequence contributes to a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The position of the first token. Earlier positions are already in the KV cache.
    pub start: usize,
    /// The rows of the batch that hold these tokens.
    pub rows: Range<usize>,
    /// The indices in [`Batch::output_rows`] of the rows that get logits, which are its last tokens.
    pub outputs: Range<usize>,
    /// See [`SeqState::slot`].
    pub slot: u32,
    /// See [`SeqState::longrope`].
    pub longrope: bool,
    /// How many of the last rows are [speculative](Batch::mark_speculative).
    pub speculative: usize,
    /// The shape of those rows, if they [branch](Batch::mark_tree).
    pub tree: Option<TreeShape>,
    /// The batch's input embeddings that belong to this span.
    pub input_embeds: Range<usize>,
    /// Whether its tokens are those of one image, and [attend to each other](crate::AttentionMask::CausalOutsideImages).
    pub is_image: bool,
    /// If the sequence is a pair of texts, the position at which the second starts.
    pub second_text: Option<usize>,
    /// The LoRA adapters that are applied to its rows.
    pub adapters: AdapterSet,
    rope_positions: RopePositions,
    /// Where the block table is in `Batch::block_tables`.
    pages: Range<usize>,
    /// Where the block table of the sliding-window layers is in `Batch::block_tables`.
    windows: Range<usize>,
}

impl Span {
    /// The position in the sequence of the token in batch row `row`.
    pub fn position(&self, row: usize) -> usize {
        match self.in_tree(row) {
            Some((tree, index)) => self.tree_start() + tree.depth(index) - 1,
            None => self.start + row - self.rows.start,
        }
    }

    /// Whether the token in `row` does not follow the one in the row before it, but an earlier one.
    pub fn starts_branch(&self, row: usize) -> bool {
        self.in_tree(row).is_some_and(|(tree, index)| tree.starts_branch(index))
    }

    /// Of the token in `row` and its ancestors, those whose keys and values are not stored at their own positions. Each
    /// comes as `(position, stored_at)`, the deepest first. There are none outside a tree.
    pub fn displaced(&self, row: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let first = self.tree_start();
        let path = self.in_tree(row).into_iter().flat_map(move |(tree, index)| {
            tree.path_from(index).map(move |index| (first + tree.depth(index) - 1, first + index))
        });
        path.take_while(|(position, stored_at)| position != stored_at)
    }

    /// The tree that has `row`, and the row's index in it.
    fn in_tree(&self, row: usize) -> Option<(TreeShape, usize)> {
        Some((self.tree?, row.checked_sub(self.rows.end - self.speculative)?))
    }

    /// The position of the first speculative row.
    fn tree_start(&self) -> usize {
        self.end() - self.speculative
    }

    /// The `(position, row)` of each key and value that this span writes to `cache`. A cross-attention cache is filled
    /// from the input embeddings, and any other from the tokens. The rows of a tree are stored like those of a chain.
    pub fn kv_writes(&self, cache: KvCacheShape) -> impl Iterator<Item = (usize, usize)> + use<> {
        if cache.encoder_rows.is_some() {
            (0..).zip(self.input_embeds.clone())
        } else {
            (self.start..).zip(self.rows.clone())
        }
    }

    /// The committed rows, which advance the slot's state, and the speculative rows, which do not.
    pub fn committed_and_speculative(&self) -> [Range<usize>; 2] {
        let border = self.rows.end - self.speculative;
        [self.rows.start..border, border..self.rows.end]
    }

    /// The position after the last token that it writes to the KV cache.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }
}

/// A ragged batch. Prefill and decode are not told apart: a prefill chunk is a span of many rows, and a decode step is
/// a span of one.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    spans: Vec<Span>,
    /// The block tables of all spans, concatenated.
    block_tables: Vec<u32>,
    output_rows: Vec<usize>,
    input_embeds: Vec<f32>,
    /// In the order of their rows.
    replacements: Vec<Replacement>,
    rope_positions: Vec<RopePosition>,
}

impl Batch {
    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.spans.clear();
        self.block_tables.clear();
        self.output_rows.clear();
        self.input_embeds.clear();
        self.replacements.clear();
        self.rope_positions.clear();
    }

    /// Adds a span of `tokens` that starts at position `start`. `pages` is the sequence's block table. Logits are
    /// computed for the last `output_rows` tokens.
    pub fn push(&mut self, start: usize, tokens: &[u32], pages: &[u32], output_rows: usize) {
        self.push_with_state(start, tokens, pages, output_rows, SeqState::default());
    }

    /// Like [`Self::push`], for models that also need a [`SeqState`].
    pub fn push_with_state(
        &mut self,
        start: usize,
        tokens: &[u32],
        pages: &[u32],
        output_rows: usize,
        seq_state: SeqState,
    ) {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        let first_output = self.output_rows.len();
        self.output_rows.extend(rows.end - output_rows.min(tokens.len())..rows.end);
        self.tokens.extend_from_slice(tokens);
        let pages = self.push_block_table(pages);
        let windows = self.push_block_table(seq_state.windows);
        let first_embed = self.count(Rows::InputEmbeds);
        self.spans.push(Span {
            start,
            rows,
            outputs: first_output..self.output_rows.len(),
            slot: seq_state.slot,
            longrope: seq_state.longrope,
            speculative: 0,
            tree: None,
            input_embeds: first_embed..first_embed,
            is_image: false,
            second_text: None,
            adapters: AdapterSet::default(),
            rope_positions: RopePositions::Lagging(0),
            pages,
            windows,
        });
    }

    fn push_block_table(&mut self, table: &[u32]) -> Range<usize> {
        let start = self.block_tables.len();
        self.block_tables.extend_from_slice(table);
        start..self.block_tables.len()
    }

    /// Marks the last `rows` of the last span as draft tokens for speculative decoding.
    ///
    /// They do not advance the span's slot until they are [accepted](crate::StateEdit::Accept). KV pages need no
    /// rollback, because attention never reads past the end of a sequence.
    pub fn mark_speculative(&mut self, rows: usize) {
        if let Some(span) = self.spans.last_mut() {
            span.speculative = rows.min(span.rows.len());
        }
    }

    /// Like [`Self::mark_speculative`], for draft tokens that may branch. They may do so only on a runner that
    /// [verifies trees](crate::Runner::verifies_trees).
    pub fn mark_tree(&mut self, shape: TreeShape) {
        self.mark_speculative(shape.tokens());
        if let Some(span) = self.spans.last_mut() {
            span.tree = Some(shape).filter(|shape| !shape.is_chain());
        }
    }

    /// Whether the draft tokens of any span branch.
    pub fn has_tree(&self) -> bool {
        self.spans.iter().any(|span| span.tree.is_some())
    }

    /// Checks that the batch has no tree, unless the runner can verify one.
    pub fn check_trees(&self, verifies_trees: bool) -> Result<()> {
        ensure!(verifies_trees || !self.has_tree(), Runtime, "this model or device cannot verify a tree of drafts");
        Ok(())
    }

    /// Marks the last span as the tokens of one image, or as the rest of them.
    pub fn mark_image(&mut self) {
        if let Some(span) = self.spans.last_mut() {
            span.is_image = true;
        }
    }

    /// Marks the last span as a pair of texts, of which the second starts at `position`.
    pub fn mark_second_text(&mut self, position: usize) {
        if let Some(span) = self.spans.last_mut() {
            span.second_text = Some(position);
        }
    }

    /// Applies LoRA adapters to the last span.
    pub fn set_adapters(&mut self, adapters: AdapterSet) {
        if let Some(span) = self.spans.last_mut() {
            span.adapters = adapters;
        }
    }

    /// The adapters that any span uses.
    pub fn adapters(&self) -> AdapterSet {
        self.spans.iter().fold(AdapterSet::default(), |all, span| all.union(span.adapters))
    }

    /// The adapters of each row of a value that has these rows.
    pub fn adapters_by_row(&self, rows: Rows) -> impl Iterator<Item = AdapterSet> {
        self.spans.iter().flat_map(move |span| {
            let own = match rows {
                Rows::All => &span.rows,
                Rows::Output => &span.outputs,
                Rows::InputEmbeds => &span.input_embeds,
            };
            own.clone().map(|_| span.adapters)
        })
    }

    /// Whether the token in `row` belongs to the second text of a pair.
    pub fn is_in_second_text(&self, row: usize) -> bool {
        let span = self.span_of(row);
        span.second_text.is_some_and(|start| span.position(row) >= start)
    }

    /// Has RoPE see each row of the last span `lag` positions earlier. That is how M-RoPE goes on after an image.
    pub fn lag_rope_positions(&mut self, lag: usize) {
        if let Some(span) = self.spans.last_mut() {
            span.rope_positions = RopePositions::Lagging(lag);
        }
    }

    /// Gives RoPE a position for each row of the last span. `position_of` gets the row's position in its sequence.
    pub fn set_rope_positions(&mut self, position_of: impl FnMut(usize) -> RopePosition) {
        if let Some(span) = self.spans.last_mut() {
            span.rope_positions = RopePositions::Listed(self.rope_positions.len());
            self.rope_positions.extend((span.start..span.end()).map(position_of));
        }
    }

    /// The position that RoPE sees for the token in `row`.
    pub fn rope_position(&self, row: usize) -> RopePosition {
        let span = self.span_of(row);
        match span.rope_positions {
            RopePositions::Lagging(lag) => [span.position(row).saturating_sub(lag); 3],
            RopePositions::Listed(first) => self.rope_positions[first + row - span.rows.start],
        }
    }

    /// Attaches input embeddings, such as an encoder's output, to the last span.
    ///
    /// `rows` holds embeddings of `width` values each. If `replaced` is set, they [stand for](crate::Op::MergeEmbeds)
    /// the tokens from that position on. Several calls for one span must come in the order of their positions.
    pub fn add_input_embeds(&mut self, rows: &[f32], width: usize, replaced: Option<usize>) {
        let Some(span) = self.spans.last_mut() else { return };
        let count = rows.len() / width;
        if let Some(position) = replaced {
            let first_row = span.rows.start + position.saturating_sub(span.start);
            let rows = first_row..span.rows.end.min(first_row + count);
            self.replacements.push(Replacement { rows, first_embed: span.input_embeds.end });
        }
        span.input_embeds.end += count;
        self.input_embeds.extend_from_slice(rows);
    }

    /// The index of the input embedding that stands for the token of `row`, if any.
    pub fn input_embed_row(&self, row: usize) -> Option<usize> {
        let next = self.replacements.get(self.replacements.partition_point(|replaced| replaced.rows.end <= row))?;
        Some(next.first_embed + row.checked_sub(next.rows.start)?)
    }

    /// The input embedding at index `row`, where each has `width` values, or `None` past the end.
    pub fn input_embeds(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.input_embeds.get(row * width..(row + 1) * width)
    }

    /// The input embedding that stands for the token of `row`, if any.
    pub fn input_embed_for(&self, row: usize, width: usize) -> Option<&[f32]> {
        self.input_embeds(self.input_embed_row(row)?, width)
    }

    /// The token of each row.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The spans, in the order of their rows.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The span that contains `row`.
    pub fn span_of(&self, row: usize) -> &Span {
        &self.spans[self.spans.partition_point(|span| span.rows.end <= row)]
    }

    /// A span's block table for `kind`, or its one slot. Position `p` is in the page at index `p / PAGE_SIZE`.
    pub fn block_table<'a>(&'a self, span: &'a Span, kind: CacheKind) -> &'a [u32] {
        match kind {
            CacheKind::Pages => &self.block_tables[span.pages.clone()],
            CacheKind::Windows => &self.block_tables[span.windows.clone()],
            CacheKind::Slots => std::slice::from_ref(&span.slot),
        }
    }

    /// The rows whose logits are computed, in ascending order (vLLM's `logits_indices`).
    pub fn output_rows(&self) -> &[usize] {
        &self.output_rows
    }

    /// For each span, its slot and the range of its speculative rows among all the speculative rows of the batch.
    pub fn speculative(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        self.spans.iter().scan(0, |next, span| {
            *next += span.speculative;
            Some((span.slot, *next - span.speculative..*next))
        })
    }

    /// The highest page or slot id of `kind` that any span uses.
    pub fn highest(&self, kind: CacheKind) -> Option<u32> {
        self.spans.iter().flat_map(|span| self.block_table(span, kind)).copied().max()
    }

    /// The number of rows that a value has in this step.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.tokens.len(),
            Rows::Output => self.output_rows.len(),
            Rows::InputEmbeds => self.spans.last().map_or(0, |span| span.input_embeds.end),
        }
    }

    /// Checks that no span starts at position 0, because a [draft step](crate::Runner::draft) needs an earlier
    /// position.
    pub fn check_draft(&self) -> Result<()> {
        ensure!(self.spans.iter().all(|span| span.start > 0), Runtime, "nothing can be drafted at position 0");
        Ok(())
    }

    /// Checks that the batch is within the limits, and that every position has a page.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        let speculative_rows: usize = self.spans.iter().map(|span| span.speculative).sum();
        let input_embed_rows = self.count(Rows::InputEmbeds);
        ensure!(
            self.tokens.len() <= limits.rows
                && self.output_rows.len() <= limits.output_rows
                && speculative_rows <= limits.speculative_rows
                && input_embed_rows <= limits.input_embed_rows
                && input_embed_rows * limits.input_embed_width == self.input_embeds.len()
                && self.spans.len() <= limits.sequences
                && self.spans.iter().all(|span| self.span_fits(span, limits))
                && self.tokens.iter().all(|&token| (token as usize) < limits.vocabulary),
            Runtime,
            "a batch exceeds the limits that the model was compiled for"
        );
        Ok(())
    }

    fn span_fits(&self, span: &Span, limits: &Limits) -> bool {
        let may_start_here = if limits.non_causal { span.start == 0 } else { span.start < limits.context };
        let ids_exist = |kind| self.block_table(span, kind).iter().all(|&id| (id as usize) < limits.count(kind));
        let shares_slot = || self.spans.iter().filter(|other| other.slot == span.slot).count() > 1;
        !span.rows.is_empty()
            && span.tree.is_none_or(|tree| tree.tokens() == span.speculative)
            && may_start_here
            && span.end() <= limits.context
            && span.end() <= span.pages.len() * PAGE_SIZE
            && (limits.window == 0 || span.end() <= span.windows.len() * PAGE_SIZE)
            && CacheKind::ALL.into_iter().all(ids_exist)
            && !(limits.is_recurrent && shares_slot())
    }
}
