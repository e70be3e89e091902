//! Turns audio files and streams into the mono 16 kHz samples that speech models take.
//!
//! This crate is internal. Programs should use `tokenmill`, whose API is the one that stays stable.

mod adpcm;
mod codec;
mod containers;
mod decoder;
mod error;
mod ima4;
mod input;
mod pcm;
mod resample;
mod track;

pub use decoder::Decoder;

/// The sample rate of a [`Decoder`]'s output, in Hz.
pub const RATE: usize = 16_000;

/// The power below which sound counts as silence: 80 dB under full scale, which leaves room for dither.
pub const SILENCE: f32 = 1e-8;
