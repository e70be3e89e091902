//! Parses the header of an MP3, MP2, MP1 or ADTS frame, and the Xing or VBRI header that the first frame may hold.

use crate::{codec::AAC_RATES, input::be};

#[derive(Clone, Copy)]
pub(super) struct Frame {
    /// 0 for AAC.
    pub layer: u8,
    pub rate: u32,
    pub channels: u8,
    /// The first two bytes of AAC's configuration.
    pub config: u16,
    pub samples: u64,
    pub size: usize,
    /// Where AAC's payload or MP3's Xing header starts.
    pub body: usize,
}

/// A Xing or VBRI header. A count that it leaves out is zero.
pub(super) struct VbrHeader {
    pub frames: u64,
    pub bytes: u64,
    pub gaps: Option<Gaps>,
}

/// The samples that the encoder added at each end, for gapless playback.
#[derive(Clone, Copy)]
pub(super) struct Gaps {
    pub delay: u64,
    pub padding: u64,
}

impl Frame {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let &[0xFF, b @ 0xE0..=0xFF, c, d, ..] = bytes else { return None };
        if b & 0xF6 == 0xF0 {
            let index = c >> 2 & 15;
            let channels = (c & 1) << 2 | d >> 6;
            let size = (be(bytes, 3, 3).ok()? >> 5 & 0x1FFF) as usize;
            let body = if b & 1 == 1 { 7 } else { 9 };
            let config = u16::from((c >> 6) + 1) << 11 | u16::from(index) << 7 | u16::from(channels) << 3;
            let rate = *AAC_RATES.get(usize::from(index))?;
            return (size > body).then_some(Self { layer: 0, rate, channels, config, samples: 1024, size, body });
        }
        let version = b >> 3 & 3;
        let layer = 4 - (b >> 1 & 3);
        let channels = if d >> 6 == 3 { 1 } else { 2 };
        let rate = [44100, 48000, 32000].get(usize::from(c >> 2 & 3))? / [4, 1, 2, 1][usize::from(version)];
        let kilobits: [u32; 14] = match (version, layer) {
            (3, 3) => [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
            (3, 2) => [32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
            (3, 1) => [32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448],
            (2, 1) => [32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256],
            (0 | 2, 2 | 3) => [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
            _ => return None,
        };
        // A frame is a whole number of slots, and may be padded with one more.
        let (samples, slot_bytes) = match (layer, version) {
            (1, _) => (384, 4),
            (3, 0 | 2) => (576, 1),
            _ => (1152, 1),
        };
        let bytes = samples * 125 * kilobits.get(usize::from(c >> 4).checked_sub(1)?)? / rate;
        let size = (bytes / slot_bytes + u32::from(c >> 1 & 1)) * slot_bytes;
        let body = match (version, channels) {
            (3, 2) => 36,
            (3, _) | (_, 2) => 21,
            _ => 13,
        };
        Some(Self { layer, rate, channels, config: 0, samples: samples.into(), size: size as usize, body })
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (self.layer, self.rate, self.channels, self.config) == (other.layer, other.rate, other.channels, other.config)
    }
}

/// Parses a frame that holds a VBR header instead of audio.
pub(super) fn vbr_header(frame: &Frame, data: &[u8]) -> Option<VbrHeader> {
    if frame.layer != 3 {
        return None;
    }
    if data.get(36..40) == Some(b"VBRI") {
        return Some(VbrHeader { frames: be(data, 50, 4).ok()?, bytes: be(data, 46, 4).ok()?, gaps: None });
    }
    let (b"Xing" | b"Info", mut rest) = data.get(frame.body..)?.split_at_checked(4)? else { return None };
    let flags = be(rest.split_off(..4)?, 0, 4).ok()?;
    let mut values = [0; 4];
    for (index, size) in [4, 4, 100, 4].into_iter().enumerate().filter(|(index, _)| flags >> index & 1 == 1) {
        values[index] = be(rest.split_off(..size)?, 0, 4).ok()?;
    }
    let gaps = be(rest, 21, 3).ok().filter(|_| rest.starts_with(b"LAME") || rest.starts_with(b"Lav"));
    Some(VbrHeader {
        frames: values[0],
        bytes: values[1],
        gaps: gaps.map(|gaps| Gaps { delay: gaps >> 12, padding: gaps & 0xFFF }),
    })
}
