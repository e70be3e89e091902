//! Finds when each token is spoken, by dynamic time warping (DTW) over the cross-attention of Whisper's alignment heads.
//!
//! The steps, and the way in which ties are broken, are those that give Transformers' `return_token_timestamps`.

use std::sync::{Mutex, PoisonError};

use tokenmill_core::{AudioShape, Batch, Device, Limits, PAGE_SIZE, Result, Segment};
use tokenmill_cpu::{CpuDevice, logits};
use tokenmill_models::AlignmentHeads;

use super::mel::HOP;

pub(super) struct Aligner {
    heads: AlignmentHeads,
    shape: AudioShape,
    cpu: CpuDevice,
    /// It is compiled when it is first needed.
    key_projection: Mutex<Option<Box<dyn Segment>>>,
}

impl Aligner {
    pub fn new(heads: AlignmentHeads, shape: AudioShape, cpu: CpuDevice) -> Self {
        Self { heads, shape, cpu, key_projection: Mutex::default() }
    }

    /// For each row of `queries`, the sample at which the attention moves on to it. That is where its input token ends.
    ///
    /// `samples` is the length of the audio, without its padding.
    pub fn token_times(&self, encoder_output: &[f32], queries: &[f32], samples: usize) -> Result<Vec<usize>> {
        let AlignmentHeads { count, head_size, median_filter_width, .. } = self.heads;
        let width = count * head_size;
        if queries.is_empty() {
            return Ok(Vec::new());
        }
        let keys = self.keys(encoder_output)?;
        let frames = (samples.div_ceil(HOP) / self.shape.stride).clamp(1, keys.len() / width);

        let mut mean_weights = vec![0.0; queries.len() / width * frames];
        for head in 0..count {
            let columns = head * head_size..(head + 1) * head_size;
            let key_columns = Vec::from_iter(columns.clone().flat_map(|at| keys[at..].iter().step_by(width).copied()));
            let attend = |query: &[f32]| attention(&query[columns.clone()], &key_columns, frames);
            let mut weights = Vec::from_iter(queries.chunks(width).flat_map(attend));
            standardize_columns(&mut weights, frames);
            let smoothed = weights.chunks(frames).flat_map(|row| median_filter(row, median_filter_width));
            for (mean, weight) in mean_weights.iter_mut().zip(smoothed) {
                *mean += weight / count as f32;
            }
        }
        Ok(first_frames(&mean_weights, frames).into_iter().map(|frame| frame * self.shape.stride * HOP).collect())
    }

    fn keys(&self, encoder_output: &[f32]) -> Result<Vec<f32>> {
        let rows = encoder_output.len() / self.shape.width;
        let mut compiled = self.key_projection.lock().unwrap_or_else(PoisonError::into_inner);
        let projection = match &mut *compiled {
            Some(projection) => projection,
            None => {
                let limits = Limits::of_encoder(rows, rows, self.shape.width);
                compiled.insert(self.cpu.compile(&self.heads.key_projection, 0..1, &limits)?)
            }
        };
        let mut batch = Batch::default();
        batch.push(0, &vec![0; rows], &Vec::from_iter(0..rows.div_ceil(PAGE_SIZE) as u32), rows);
        batch.add_input_embeds(encoder_output, self.shape.width, None);
        Ok(projection.run(&batch, &[])?.to_vec())
    }
}

/// The first `frames` weights of one query. The softmax covers the padding too. `key_columns` is the transpose of the keys.
fn attention(query: &[f32], key_columns: &[f32], frames: usize) -> Vec<f32> {
    let scale = (query.len() as f32).sqrt().recip();
    let mut scores = vec![0.0; key_columns.len() / query.len()];
    for (element, column) in query.iter().zip(key_columns.chunks(scores.len())) {
        let factor = scale * element;
        // Fixed chunks let the compiler use vectors.
        let (whole, rest) = scores.as_chunks_mut::<8>();
        let (whole_keys, rest_keys) = column.as_chunks::<8>();
        for (scores, keys) in whole.iter_mut().zip(whole_keys) {
            *scores = std::array::from_fn(|lane| scores[lane] + factor * keys[lane]);
        }
        for (score, key) in rest.iter_mut().zip(rest_keys) {
            *score += factor * key;
        }
    }
    let largest = logits::largest(&scores);
    let log_total = logits::log_total(&scores, largest);
    scores[..frames].iter().map(|score| libm::expf(score - largest - log_total)).collect()
}

/// Gives each column a mean of 0 and a standard deviation of 1.
fn standardize_columns(matrix: &mut [f32], columns: usize) {
    let rows = (matrix.len() / columns) as f64;
    for column in 0..columns {
        let values = || matrix[column..].iter().step_by(columns).map(|&value| f64::from(value));
        let mean = values().sum::<f64>() / rows;
        let deviation = (values().map(|value| (value - mean).powi(2)).sum::<f64>() / rows).sqrt();
        for value in matrix[column..].iter_mut().step_by(columns) {
            *value = if deviation > 0.0 { ((f64::from(*value) - mean) / deviation) as f32 } else { 0.0 };
        }
    }
}

/// The median of the `width` values around each. The ends are mirrors.
fn median_filter(row: &[f32], width: usize) -> Vec<f32> {
    let reach = width / 2;
    if row.len() <= reach {
        return row.to_vec();
    }
    let last = row.len() - 1;
    let padded = Vec::from_iter((0..row.len() + 2 * reach).map(|at| row[last - at.abs_diff(reach).abs_diff(last)]));
    let mut sorted = Vec::new();
    let median = |window: &[f32]| {
        window.clone_into(&mut sorted);
        *sorted.select_nth_unstable_by(reach, f32::total_cmp).1
    };
    padded.windows(2 * reach + 1).map(median).collect()
}

/// Finds the path of greatest weight from the first token and frame to the last of both, which never goes back in either.
/// Returns the frame at which it reaches each token.
fn first_frames(weights: &[f32], frames: usize) -> Vec<usize> {
    let tokens = weights.len() / frames;
    // The best total up to each cell, after a row and a column that only the start can be entered from.
    let stride = frames + 1;
    let mut totals = vec![f32::NEG_INFINITY; (tokens + 1) * stride];
    totals[0] = 0.0;
    let best_before = |totals: &[f32], cell: usize| {
        let [both, token, frame] = [cell - stride - 1, cell - stride, cell - 1];
        let beats = |own: usize, others: [usize; 2]| others.iter().all(|&other| totals[own] > totals[other]);
        if beats(both, [token, frame]) {
            both
        } else if beats(token, [both, frame]) {
            token
        } else {
            frame
        }
    };
    for (index, weight) in weights.iter().enumerate() {
        let cell = (index / frames + 1) * stride + index % frames + 1;
        totals[cell] = weight + totals[best_before(&totals, cell)];
    }

    let mut first = vec![0; tokens];
    let mut cell = totals.len() - 1;
    while cell > stride && !cell.is_multiple_of(stride) {
        first[cell / stride - 1] = cell % stride - 1;
        cell = best_before(&totals, cell);
    }
    first
}
