//! Uncompressed and companded samples.

use crate::error::{AudioError, AudioResult};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Encoding {
    Unsigned,
    Signed,
    Float,
    MuLaw,
    ALaw,
}

/// Interleaved samples of `width` bytes: 1 to 4, or 4 or 8 for floats.
#[derive(Clone, Copy)]
pub(crate) struct Pcm {
    pub(crate) encoding: Encoding,
    pub(crate) width: usize,
    pub(crate) is_big_endian: bool,
    pub(crate) channels: usize,
    pub(crate) rate: u32,
}

impl Pcm {
    /// Checks what a header says. The bits are rounded up to whole bytes.
    pub(crate) fn new(
        encoding: Encoding,
        bits: u64,
        is_big_endian: bool,
        channels: u64,
        rate: u32,
    ) -> AudioResult<Self> {
        let width = bits.div_ceil(8) as usize;
        let is_known = match encoding {
            Encoding::Signed => (1..=4).contains(&width),
            Encoding::Float => matches!(width, 4 | 8),
            Encoding::Unsigned | Encoding::MuLaw | Encoding::ALaw => width == 1,
        };
        match channels {
            0 => Err(AudioError::Damaged("it declares no channels")),
            1..=0xFFFF if is_known => Ok(Self { encoding, width, is_big_endian, channels: channels as usize, rate }),
            1..=0xFFFF => Err(AudioError::Unsupported(format!("{bits}-bit samples"))),
            _ => Err(AudioError::Unsupported(format!("{channels} channels"))),
        }
    }

    pub(crate) fn samples(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.width).map(move |sample| {
            let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
            let bits = if self.is_big_endian { sample.iter().fold(0, append) } else { sample.iter().rfold(0, append) };
            match self.encoding {
                Encoding::Unsigned => (bits as f32 - 128.0) / 128.0,
                Encoding::Signed => (bits << (32 - 8 * self.width)) as i32 as f32 / 2_147_483_648.0,
                Encoding::Float if self.width == 4 => f32::from_bits(bits as u32),
                Encoding::Float => f64::from_bits(bits) as f32,
                Encoding::MuLaw => {
                    let code = !bits & 0xFF;
                    let size = (((code & 15) * 8 + 132) << (code >> 4 & 7)) - 132;
                    size as f32 / if code < 128 { 32768.0 } else { -32768.0 }
                }
                Encoding::ALaw => {
                    let code = bits ^ 0x55;
                    let size = match code >> 4 & 7 {
                        0 => (code & 15) * 16 + 8,
                        segment => ((code & 15) * 16 + 264) << (segment - 1),
                    };
                    size as f32 / if code < 128 { -32768.0 } else { 32768.0 }
                }
            }
        })
    }
}

pub(crate) fn finite(sample: f32) -> f32 {
    if sample.is_finite() { sample } else { 0.0 }
}

/// Downmixes interleaved channels to mono by averaging. If two channels cancel out, as when one has inverted polarity,
/// it takes the first alone.
pub(crate) fn mix(samples: &[f32], channels: usize) -> Vec<f32> {
    let mean = |frame: &[f32]| frame.iter().map(|&sample| f64::from(finite(sample))).sum::<f64>() / channels as f64;
    let mixed: Vec<f32> = samples.chunks_exact(channels).map(|frame| mean(frame) as f32).collect();
    let first = samples.chunks_exact(channels).map(|frame| finite(frame[0]));
    let cancels =
        channels == 2 && 100.0 * mixed.iter().map(|x| x * x).sum::<f32>() < first.clone().map(|x| x * x).sum();
    if cancels { first.collect() } else { mixed }
}
