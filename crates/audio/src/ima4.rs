//! Apple's IMA ADPCM, `ima4`.
//!
//! A block's header has only the top nine bits of the predictor, and the rest carry over from the block before. symphonia's decoder
//! drops those, which adds a buzz at about 50 dB under full scale.

/// The step sizes of the IMA standard.
const STEPS: [i32; 89] = [
    7, 8, 9, 10, 11, 12, 13, 14, 16, 17, 19, 21, 23, 25, 28, 31, 34, 37, 41, 45, 50, 55, 60, 66, 73, 80, 88, 97, 107,
    118, 130, 143, 157, 173, 190, 209, 230, 253, 279, 307, 337, 371, 408, 449, 494, 544, 598, 658, 724, 796, 876, 963,
    1060, 1166, 1282, 1411, 1552, 1707, 1878, 2066, 2272, 2499, 2749, 3024, 3327, 3660, 4026, 4428, 4871, 5358, 5894,
    6484, 7132, 7845, 8630, 9493, 10442, 11487, 12635, 13899, 15289, 16818, 18500, 20350, 22385, 24623, 27086, 29794,
    32767,
];

/// The size of one channel's block, and the samples in it.
pub(crate) const BLOCK_BYTES: usize = 34;
pub(crate) const BLOCK_FRAMES: usize = 64;

/// The bits of a header that hold the step index.
const INDEX_MASK: i32 = 0x7f;

/// The state of one channel.
#[derive(Clone, Copy, Default)]
struct Channel {
    predictor: i32,
    step_index: usize,
}

impl Channel {
    fn start_block(&mut self, header: [u8; 2]) {
        let header = i32::from(i16::from_be_bytes(header));
        let predictor = header & !INDEX_MASK;
        let step_index = ((header & INDEX_MASK) as usize).min(STEPS.len() - 1);
        let follows_on = step_index == self.step_index && (predictor - self.predictor).abs() <= INDEX_MASK;
        if !follows_on {
            *self = Self { predictor, step_index };
        }
    }

    /// The next sample. A code has a sign and three bits of magnitude.
    fn decode(&mut self, code: u8) -> f32 {
        let step = STEPS[self.step_index];
        let magnitude = isize::from(code & 7);
        let terms = (0..3).filter(|bit| magnitude >> bit & 1 == 1).map(|bit| step >> (2 - bit));
        let difference = (step >> 3) + terms.sum::<i32>();
        let signed = if code & 8 == 0 { difference } else { -difference };
        self.predictor = (self.predictor + signed).clamp(i16::MIN.into(), i16::MAX.into());
        let index_change = if magnitude < 4 { -1 } else { 2 * (magnitude - 3) };
        self.step_index = self.step_index.saturating_add_signed(index_change).min(STEPS.len() - 1);
        self.predictor as f32 / 32768.0
    }
}

pub(crate) struct Ima4 {
    channels: Vec<Channel>,
}

impl Ima4 {
    pub(crate) fn new(channels: usize) -> Self {
        Self { channels: vec![Channel::default(); channels] }
    }

    /// The interleaved samples of a packet, in which the channels' blocks take turns.
    pub(crate) fn decode(&mut self, packet: &[u8]) -> Vec<f32> {
        let count = self.channels.len();
        let blocks = packet.as_chunks::<BLOCK_BYTES>().0;
        let mut samples = Vec::new();
        for group in blocks.chunks_exact(count) {
            let first = samples.len();
            samples.resize(first + count * BLOCK_FRAMES, 0.0);
            for (index, (channel, [high, low, codes @ ..])) in self.channels.iter_mut().zip(group).enumerate() {
                channel.start_block([*high, *low]);
                let codes = codes.iter().flat_map(|byte| [byte & 15, byte >> 4]);
                for (sample, code) in samples[first + index..].iter_mut().step_by(count).zip(codes) {
                    *sample = channel.decode(code);
                }
            }
        }
        samples
    }
}
