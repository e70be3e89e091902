//! The ops that write one value, each row of which depends on one row of their inputs.

use std::sync::Arc;

use tokenmill_core::{Activation, Batch, Conv2dShape, RopeConfig, Weight};

use crate::{
    pack::Matrix,
    segment::{Machine, Slot},
};

/// Such ops give a thread at least this many floats, since less is not worth a hand-off.
pub(crate) const PIECE: usize = 8192;

pub(crate) enum Table {
    /// Read from the file as rows are needed.
    File(Weight),
    /// Shared with the output matrix.
    Packed(Matrix),
}

/// `Angles` are the cosines and sines of each row's position, which the layers share.
pub(crate) enum Simple {
    Embed(Table),
    InputEmbeds,
    Im2Col(Slot, Conv2dShape),
    Norm { input: Slot, scale: Arc<[f32]>, epsilon: f32, residual: Option<Slot> },
    LayerNorm { input: Slot, scale: Arc<[f32]>, shift: Arc<[f32]>, epsilon: f32 },
    AddPositions { input: Slot, table: Arc<[f32]> },
    Gelu(Slot),
    Scale(Slot, f32),
    SoftCap(Slot, f32),
    Gate { input: Slot, gate: Slot, activation: Activation },
    Angles(Arc<RopeConfig>),
    Rope { input: Slot, head_size: usize, angles: Slot },
    SelectRows(Slot),
    SelectColumns(Slot, usize),
    Join([Slot; 2]),
}

impl Machine {
    pub fn run_simple(&mut self, op: &Simple, batch: &Batch, output: &mut [f32], width: usize) {
        let (kernels, arena, buffers) = (self.kernels, &self.arena, &self.buffers);
        let failure = &self.streamer.failure;
        let row_of = |slot: &Slot, row: usize| &buffers[slot.buffer][row * slot.shape.width..][..slot.shape.width];
        // A row of angles costs far more than its length suggests.
        let piece = if matches!(op, Simple::Angles(_)) { PIECE / 32 } else { PIECE };
        self.pool.run_pieces(output, piece.next_multiple_of(width), |start, output, scratch| {
            for (row, output) in (start / width..).zip(output.chunks_mut(width)) {
                match op {
                    Simple::InputEmbeds => match batch.input_embeds(row, width) {
                        Some(given) => output.copy_from_slice(given),
                        None => output.fill(0.0),
                    },
                    Simple::Im2Col(input, conv_shape) => conv_shape.im2col(row_of(input, row), output),
                    Simple::Embed(table) => {
                        if let Some(given) = batch.replacement(row, width) {
                            output.copy_from_slice(given);
                            continue;
                        }
                        let (token, scratch) =
                            (batch.tokens()[row] as usize, bytemuck::cast_slice_mut::<_, u8>(scratch));
                        match table {
                            Table::File(weight) => {
                                let (converted, buffer) = scratch.split_at_mut(weight.row_bytes());
                                if let Some(row_slice) = failure.note(weight.read(token..token + 1, buffer)) {
                                    weight.dtype().dequantize(row_slice.row(token, converted), output);
                                }
                            }
                            Table::Packed(matrix) => {
                                matrix.dtype.dequantize(matrix.unpack_row(arena, token, scratch), output)
                            }
                        }
                    }
                    Simple::Norm { input, scale, epsilon, residual } => {
                        kernels.norm(row_of(input, row), scale, *epsilon, output);
                        residual.iter().for_each(|residual| kernels.accumulate(row_of(residual, row), 1.0, output));
                    }
                    Simple::LayerNorm { input, scale, shift, epsilon } => {
                        kernels.layer_norm(row_of(input, row), [scale, shift], *epsilon, output)
                    }
                    Simple::AddPositions { input, table } => {
                        output.copy_from_slice(row_of(input, row));
                        kernels.accumulate(&table[batch.span_of(row).position(row) * width..], 1.0, output);
                    }
                    Simple::Gelu(input) => kernels.gelu(row_of(input, row), output),
                    Simple::Scale(input, factor) => scale(row_of(input, row), *factor, output),
                    Simple::SoftCap(input, cap) => kernels.soft_cap(row_of(input, row), *cap, output),
                    Simple::Gate { input, gate, activation } if gate.shape.width == 1 => {
                        let mut factor = [1.0];
                        kernels.gate(*activation, row_of(gate, row), &mut factor);
                        scale(row_of(input, row), factor[0], output);
                    }
                    Simple::Gate { input, gate, activation } => {
                        output.copy_from_slice(row_of(input, row));
                        kernels.gate(*activation, row_of(gate, row), output);
                    }
                    Simple::Angles(rope_config) => {
                        let span = batch.span_of(row);
                        for (i, frequency) in rope_config.frequencies(span.longrope).iter().enumerate() {
                            let (sine, cosine) = (span.position(row) as f32 * frequency).sin_cos();
                            (output[i], output[width / 2 + i]) = (rope_config.gain * cosine, rope_config.gain * sine);
                        }
                    }
                    Simple::Rope { input, head_size, angles } => {
                        kernels.rope(row_of(input, row), *head_size, row_of(angles, row), output)
                    }
                    Simple::Join([left, right]) => {
                        output[..left.shape.width].copy_from_slice(row_of(left, row));
                        output[left.shape.width..].copy_from_slice(row_of(right, row));
                    }
                    Simple::SelectRows(input) => output.copy_from_slice(row_of(input, batch.output_rows()[row])),
                    Simple::SelectColumns(input, start) => {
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
