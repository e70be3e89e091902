//! Compiles the two plans of a vision tower, and runs one tile through them in slices of time.

use std::{sync::Arc, time::Instant};

use tokenmill_core::{Batch, Device, Limits, Op, OpTime, PAGE_SIZE, Plan, Progress, Result, Segment};
use tokenmill_models::{AveragePool, ImageLayout, ImageProcessor, VisionTower};

/// A tower for images of any size is compiled for at least this many tokens, which is about one megapixel.
const MIN_CAPACITY: usize = 1024;

pub(super) struct CompiledTower {
    plans: Arc<VisionTower>,
    encoder: Box<dyn Segment>,
    projector: Box<dyn Segment>,
    /// The most tokens in a tile.
    capacity: usize,
    patches_per_token: usize,
}

/// The width of the input embeddings that a plan starts with.
pub(super) fn input_width(plan: &Plan) -> usize {
    match plan.ops(0..1).next() {
        Some((_, Op::InputEmbeds { output })) => plan.shape(*output).width,
        _ => 0,
    }
}

/// A batch of one sequence, which has yet to get an input embedding for each of its rows.
pub(super) fn start_batch(rows: usize) -> Batch {
    let mut batch = Batch::default();
    batch.push(0, &vec![0; rows], &Vec::from_iter(0..rows.div_ceil(PAGE_SIZE) as u32), rows);
    batch
}

impl CompiledTower {
    /// The number of tokens to compile for. Where it follows the image, a large one does not hold its memory for good.
    pub fn capacity_for(processor: &ImageProcessor, layout: &ImageLayout) -> usize {
        let for_image = layout.tokens.area().next_power_of_two().max(MIN_CAPACITY);
        processor.max_tile_tokens().unwrap_or(for_image)
    }

    pub fn new(
        plans: Arc<VisionTower>,
        processor: &ImageProcessor,
        capacity: usize,
        device: &dyn Device,
    ) -> Result<Self> {
        let patches_per_token = processor.merge_size.pow(2);
        let compile = |plan: &Plan, rows: usize| {
            device.compile(plan, 0..plan.stages.len(), &Limits::of_encoder(rows, rows, input_width(plan)))
        };
        let encoder = compile(&plans.encoder, capacity * patches_per_token)?;
        let projector = compile(&plans.projector, capacity)?;
        Ok(Self { plans, encoder, projector, capacity, patches_per_token })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn profile(&self) -> Vec<OpTime> {
        [self.encoder.profile(), self.projector.profile()].concat()
    }
}

/// One tile on its way through a tower.
pub(super) struct TowerPass {
    tower: CompiledTower,
    /// The input of the encoder, and then that of the projector.
    batch: Batch,
    is_projecting: bool,
    /// Where the current plan has paused.
    paused_at: usize,
}

impl TowerPass {
    pub fn new(tower: CompiledTower, patches: Batch) -> Self {
        Self { tower, batch: patches, is_projecting: false, paused_at: 0 }
    }

    pub fn into_tower(self) -> CompiledTower {
        self.tower
    }

    /// Runs ops until the `deadline`. Returns a row for each token once it is done.
    pub fn advance(&mut self, deadline: Instant) -> Result<Option<Arc<[f32]>>> {
        let CompiledTower { plans, encoder, projector, patches_per_token, .. } = &mut self.tower;
        loop {
            let segment = if self.is_projecting { &mut *projector } else { &mut *encoder };
            match segment.run_until(&self.batch, self.paused_at, deadline)? {
                Progress::Paused(point) => {
                    self.paused_at = point;
                    return Ok(None);
                }
                Progress::Done(rows) if self.is_projecting => return Ok(Some(rows.into())),
                Progress::Done(patches) => {
                    self.batch =
                        merge_patches(patches, self.batch.tokens().len() / *patches_per_token, plans.pool.as_ref());
                    self.is_projecting = true;
                    self.paused_at = 0;
                }
            }
        }
    }
}

/// Makes one row of the patches of each token.
fn merge_patches(patches: &[f32], tokens: usize, pool: Option<&AveragePool>) -> Batch {
    let mut batch = start_batch(tokens);
    for token in patches.chunks(patches.len() / tokens) {
        let Some(AveragePool { scale, shift }) = pool else {
            batch.add_input_embeds(token, token.len(), None);
            continue;
        };
        let width = scale.len();
        let mean = |column: usize| token[column..].iter().step_by(width).sum::<f32>() / (token.len() / width) as f32;
        let row = Vec::from_iter((0..width).map(|column| mean(column) * scale[column] + shift[column]));
        batch.add_input_embeds(&row, width, None);
    }
    batch
}
