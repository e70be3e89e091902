//! Row-wise ops, in which each output row depends on one row of each input: embeddings, norms, RoPE and activations.

use std::sync::Arc;

use tokenmill_core::{Activation, Batch, Conv2dShape, RopeConfig, Rows, Weight};

use super::context::{CpuContext, ValueBuffer};
use crate::{
    runtime::pool::MIN_TASK_FLOATS,
    weights::{pack::PackedMatrix, streaming::FirstError},
};

pub(crate) enum EmbeddingTable {
    /// Read from the file as rows are needed.
    File(Weight),
    /// Tied to the output matrix, and read back from its packed copy.
    Packed { matrix: PackedMatrix, scale: f32 },
}

impl EmbeddingTable {
    /// Writes the embedding of a token. A failed read is recorded in `first_error`.
    fn look_up(&self, token: usize, arena: &[u8], first_error: &FirstError, scratch: &mut [u8], output: &mut [f32]) {
        let scale = match self {
            Self::File(weight) => {
                let (converted, buffer) = scratch.split_at_mut(weight.row_bytes());
                if let Some(row_slice) = first_error.record(weight.read(token..token + 1, buffer)) {
                    weight.dtype().dequantize(row_slice.row(token, converted), output);
                }
                weight.scale()
            }
            Self::Packed { matrix, scale } => {
                matrix.dtype.dequantize(matrix.unpack_row(arena, token, scratch), output);
                *scale
            }
        };
        if scale != 1.0 {
            for value in output {
                *value *= scale;
            }
        }
    }
}

pub(crate) enum RowwiseOp {
    Embed(EmbeddingTable),
    InputEmbeds,
    MergeEmbeds {
        input: ValueBuffer,
        embed_width: usize,
        start: usize,
        adds: bool,
    },
    Im2Col(ValueBuffer, Conv2dShape),
    RmsNorm {
        input: ValueBuffer,
        scale: Arc<[f32]>,
        epsilon: f32,
        residual: Option<ValueBuffer>,
    },
    GroupedRmsNorm {
        input: ValueBuffer,
        scale: Arc<[f32]>,
        groups: usize,
        epsilon: f32,
    },
    LayerNorm {
        input: ValueBuffer,
        scale: Arc<[f32]>,
        shift: Arc<[f32]>,
        epsilon: f32,
    },
    AddPositions {
        input: ValueBuffer,
        table: Arc<[f32]>,
    },
    AddTokenType {
        input: ValueBuffer,
        embedding: Arc<[f32]>,
    },
    Gelu(ValueBuffer),
    GeluTanh(ValueBuffer),
    Clamp {
        input: ValueBuffer,
        min: f32,
        max: f32,
    },
    Scale(ValueBuffer, f32),
    SoftCap(ValueBuffer, f32),
    Gate {
        input: ValueBuffer,
        gate: ValueBuffer,
        activation: Activation,
    },
    /// The cosines and sines of each row's position, which all layers with this configuration share.
    RopeAngles(Arc<RopeConfig>),
    Rope {
        input: ValueBuffer,
        head_size: usize,
        angles: ValueBuffer,
    },
    SelectRows(ValueBuffer),
    SelectColumns(ValueBuffer, usize),
    /// Puts the input of a matmul in its weights' [column order](Weight::column_order).
    ReorderColumns(ValueBuffer, Arc<[u32]>),
    /// Concatenates two values head by head. A whole row may be one head.
    Join {
        inputs: [ValueBuffer; 2],
        heads: usize,
    },
    MixStreams {
        streams: ValueBuffer,
        gates: ValueBuffer,
    },
    AddToStreams {
        streams: ValueBuffer,
        input: ValueBuffer,
        gates: ValueBuffer,
    },
}

impl CpuContext {
    pub fn run_rowwise(&mut self, op: &RowwiseOp, batch: &Batch, output: &mut [f32], width: usize) {
        let kernels = self.kernels;
        let arena = &self.arena;
        let buffers = &self.buffers;
        let first_error = &self.streamer.first_error;
        let row_of =
            |value: &ValueBuffer, row: usize| &buffers[value.buffer][row * value.shape.width..][..value.shape.width];
        // A row of angles costs far more than its length suggests.
        let piece = if matches!(op, RowwiseOp::RopeAngles(_)) { MIN_TASK_FLOATS / 32 } else { MIN_TASK_FLOATS };
        self.pool.run_pieces("rows", output, piece.next_multiple_of(width), |start, output, scratch| {
            for (row, output) in (start / width..).zip(output.chunks_mut(width)) {
                match op {
                    RowwiseOp::InputEmbeds => match batch.input_embeds(row, width) {
                        Some(embeds) => output.copy_from_slice(embeds),
                        None => output.fill(0.0),
                    },
                    RowwiseOp::Im2Col(input, conv_shape) => conv_shape.im2col(row_of(input, row), output),
                    RowwiseOp::Embed(table) => {
                        let token = batch.tokens()[row] as usize;
                        table.look_up(token, arena, first_error, bytemuck::cast_slice_mut(scratch), output);
                    }
                    RowwiseOp::MergeEmbeds { input, embed_width, start, adds } => {
                        output.copy_from_slice(row_of(input, row));
                        match batch.input_embed_for(row, *embed_width).map(|embed| &embed[*start..][..width]) {
                            Some(embed) if *adds => kernels.accumulate(embed, 1.0, output),
                            Some(embed) => output.copy_from_slice(embed),
                            None => {}
                        }
                    }
                    RowwiseOp::RmsNorm { input, scale, epsilon, residual } => {
                        kernels.rms_norm(row_of(input, row), scale, *epsilon, output);
                        if let Some(residual) = residual {
                            kernels.accumulate(row_of(residual, row), 1.0, output);
                        }
                    }
                    RowwiseOp::GroupedRmsNorm { input, scale, groups, epsilon } => {
                        let len = width / groups;
                        let inputs = row_of(input, row).chunks(len).zip(scale.chunks(len));
                        for ((input, scale), output) in inputs.zip(output.chunks_mut(len)) {
                            kernels.rms_norm(input, scale, *epsilon, output);
                        }
                    }
                    RowwiseOp::LayerNorm { input, scale, shift, epsilon } => {
                        kernels.layer_norm(row_of(input, row), scale, shift, *epsilon, output)
                    }
                    RowwiseOp::AddPositions { input, table } => {
                        output.copy_from_slice(row_of(input, row));
                        kernels.accumulate(&table[batch.span_of(row).position(row) * width..], 1.0, output);
                    }
                    RowwiseOp::AddTokenType { input, embedding } => {
                        output.copy_from_slice(row_of(input, row));
                        if batch.is_in_second_text(row) {
                            kernels.accumulate(embedding, 1.0, output);
                        }
                    }
                    RowwiseOp::Gelu(input) => {
                        output.copy_from_slice(row_of(input, row));
                        kernels.gelu(output);
                    }
                    RowwiseOp::GeluTanh(input) => {
                        output.fill(1.0);
                        kernels.gate(Activation::GeluTanh, row_of(input, row), output);
                    }
                    RowwiseOp::Clamp { input, min, max } => clamp(row_of(input, row), *min, *max, output),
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
                    RowwiseOp::RopeAngles(rope_config) => {
                        let scaling = rope_config.scaling_at(batch.span_of(row).position(row));
                        for (i, angle) in rope_config.angles(batch, row).enumerate() {
                            let (sine, cosine) = libm::sincosf(angle);
                            output[i] = scaling * cosine;
                            output[width / 2 + i] = scaling * sine;
                        }
                    }
                    RowwiseOp::Rope { input, head_size, angles } => {
                        let token = if input.shape.rows == Rows::Output { batch.output_rows()[row] } else { row };
                        kernels.rope(row_of(input, row), *head_size, row_of(angles, token), output)
                    }
                    RowwiseOp::Join { inputs, heads } => {
                        let [left, right] = inputs.each_ref().map(|x| row_of(x, row).chunks(x.shape.width / heads));
                        for ((left, right), output) in left.zip(right).zip(output.chunks_mut(width / heads)) {
                            output[..left.len()].copy_from_slice(left);
                            output[left.len()..].copy_from_slice(right);
                        }
                    }
                    RowwiseOp::MixStreams { streams, gates } => {
                        let share = width as f32 / streams.shape.width as f32;
                        let gated = &mut scratch[..width];
                        output.fill(0.0);
                        for (stream, gates) in row_of(streams, row).chunks(width).zip(row_of(gates, row).chunks(width))
                        {
                            gated.copy_from_slice(stream);
                            kernels.gate(Activation::Sigmoid, gates, gated);
                            kernels.accumulate(gated, share, output);
                        }
                    }
                    RowwiseOp::AddToStreams { streams, input, gates } => {
                        output.copy_from_slice(row_of(streams, row));
                        for (stream, &gate) in output.chunks_mut(input.shape.width).zip(row_of(gates, row)) {
                            let mut factor = [2.0];
                            kernels.gate(Activation::Sigmoid, &[gate], &mut factor);
                            kernels.accumulate(row_of(input, row), factor[0], stream);
                        }
                    }
                    RowwiseOp::ReorderColumns(input, order) => reorder(row_of(input, row), order, output),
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
    for (output, x) in output.iter_mut().zip(input) {
        *output = x * factor;
    }
}

/// Unlike `f32::clamp`, it does not panic on bad limits. Like that, it passes a NaN on.
fn clamp(input: &[f32], min: f32, max: f32, output: &mut [f32]) {
    for (output, &x) in output.iter_mut().zip(input) {
        let raised = if x < min { min } else { x };
        *output = if raised > max { max } else { raised };
    }
}

/// Sets each output to the input that `order` names.
pub(super) fn reorder(input: &[f32], order: &[u32], output: &mut [f32]) {
    for (output, &column) in output.iter_mut().zip(order) {
        *output = input[column as usize];
    }
}
