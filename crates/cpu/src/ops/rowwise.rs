//! The ops that write one value, each row of which depends on one row of their inputs.

use std::sync::Arc;

use tokenmill_core::{Activation, Batch, Conv2dShape, RopeConfig, Weight};

use super::context::{CpuContext, ValueBuffer};
use crate::{runtime::pool::MIN_TASK_FLOATS, weights::pack::PackedMatrix};

pub(crate) enum EmbeddingTable {
    /// Read from the file as rows are needed.
    File(Weight),
    /// Shared with the output matrix.
    Packed(PackedMatrix),
}

/// `Angles` are the cosines and sines of each row's position, which the layers share.
pub(crate) enum RowwiseOp {
    Embed(EmbeddingTable),
    InputEmbeds,
    Im2Col(ValueBuffer, Conv2dShape),
    Norm { input: ValueBuffer, scale: Arc<[f32]>, epsilon: f32, residual: Option<ValueBuffer> },
    LayerNorm { input: ValueBuffer, scale: Arc<[f32]>, shift: Arc<[f32]>, epsilon: f32 },
    AddPositions { input: ValueBuffer, table: Arc<[f32]> },
    Gelu(ValueBuffer),
    Scale(ValueBuffer, f32),
    SoftCap(ValueBuffer, f32),
    Gate { input: ValueBuffer, gate: ValueBuffer, activation: Activation },
    Angles(Arc<RopeConfig>),
    Rope { input: ValueBuffer, head_size: usize, angles: ValueBuffer },
    SelectRows(ValueBuffer),
    SelectColumns(ValueBuffer, usize),
    Join([ValueBuffer; 2]),
}

impl CpuContext {
    pub fn run_rowwise(&mut self, op: &RowwiseOp, batch: &Batch, output: &mut [f32], width: usize) {
        let (kernels, arena, buffers) = (self.kernels, &self.arena, &self.buffers);
        let first_error = &self.streamer.first_error;
        let row_of =
            |slot: &ValueBuffer, row: usize| &buffers[slot.buffer][row * slot.shape.width..][..slot.shape.width];
        // A row of angles costs far more than its length suggests.
        let piece = if matches!(op, RowwiseOp::Angles(_)) { MIN_TASK_FLOATS / 32 } else { MIN_TASK_FLOATS };
        self.pool.run_pieces(output, piece.next_multiple_of(width), |start, output, scratch| {
            for (row, output) in (start / width..).zip(output.chunks_mut(width)) {
                match op {
                    RowwiseOp::InputEmbeds => match batch.input_embeds(row, width) {
                        Some(given) => output.copy_from_slice(given),
                        None => output.fill(0.0),
                    },
                    RowwiseOp::Im2Col(input, conv_shape) => conv_shape.im2col(row_of(input, row), output),
                    RowwiseOp::Embed(table) => {
                        if let Some(given) = batch.replacement(row, width) {
                            output.copy_from_slice(given);
                            continue;
                        }
                        let (token, scratch) =
                            (batch.tokens()[row] as usize, bytemuck::cast_slice_mut::<_, u8>(scratch));
                        match table {
                            EmbeddingTable::File(weight) => {
                                let (converted, buffer) = scratch.split_at_mut(weight.row_bytes());
                                if let Some(row_slice) = first_error.note(weight.read(token..token + 1, buffer)) {
                                    weight.dtype().dequantize(row_slice.row(token, converted), output);
                                }
                            }
                            EmbeddingTable::Packed(matrix) => {
                                matrix.dtype.dequantize(matrix.unpack_row(arena, token, scratch), output)
                            }
                        }
                    }
                    RowwiseOp::Norm { input, scale, epsilon, residual } => {
                        kernels.rms_norm(row_of(input, row), scale, *epsilon, output);
                        residual.iter().for_each(|residual| kernels.accumulate(row_of(residual, row), 1.0, output));
                    }
                    RowwiseOp::LayerNorm { input, scale, shift, epsilon } => {
                        kernels.layer_norm(row_of(input, row), [scale, shift], *epsilon, output)
                    }
                    RowwiseOp::AddPositions { input, table } => {
                        output.copy_from_slice(row_of(input, row));
                        kernels.accumulate(&table[batch.span_of(row).position(row) * width..], 1.0, output);
                    }
                    RowwiseOp::Gelu(input) => kernels.gelu(row_of(input, row), output),
                    RowwiseOp::Scale(input, factor) => scale(row_of(input, row), *factor, output),
                    RowwiseOp::SoftCap(input, cap) => kernels.soft_cap(row_of(input, row), *cap, output),
                    RowwiseOp::Gate { input, gate, activation } if gate.shape.width == 1 => {
                        let mut factor = [1.0];
                        kernels.gate(*activation, row_of(gate, row), &mut factor);
                        scale(row_of(input, row), factor[0], output);
                    }
                    RowwiseOp::Gate { input, gate, activation } => {
                        output.copy_from_slice(row_of(input, row));
                        kernels.gate(*activation, row_of(gate, row), output);
                    }
                    RowwiseOp::Angles(rope_config) => {
                        let span = batch.span_of(row);
                        for (i, frequency) in rope_config.frequencies(span.longrope).iter().enumerate() {
                            let (sine, cosine) = (span.position(row) as f32 * frequency).sin_cos();
                            (output[i], output[width / 2 + i]) = (rope_config.gain * cosine, rope_config.gain * sine);
                        }
                    }
                    RowwiseOp::Rope { input, head_size, angles } => {
                        kernels.rope(row_of(input, row), *head_size, row_of(angles, row), output)
                    }
                    RowwiseOp::Join([left, right]) => {
                        output[..left.shape.width].copy_from_slice(row_of(left, row));
                        output[left.shape.width..].copy_from_slice(row_of(right, row));
                    }
                    RowwiseOp::SelectRows(input) => output.copy_from_slice(row_of(input, batch.output_rows()[row])),
                    RowwiseOp::SelectColumns(input, start) => {
                        output.copy_from_slice(&row_of(input, row)[*start..][..width])
                    }
                }
            }
        });
    }
}

fn scale(input: &[f32], factor: f32, output: &mut [f32]) {
    output.iter_mut().zip(input).for_each(|(output, x)| *output = x * factor);
}
