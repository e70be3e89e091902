//! The layouts of three kinds of ADPCM. Each has blocks of one size, which start with the state of each channel.

use symphonia::core::{
    audio::Channels,
    codecs::audio::{AudioCodecId, AudioCodecParameters, well_known::*},
};

use crate::{
    error::{AudioError, AudioResult},
    ima4,
};

#[derive(Clone, Copy)]
pub(crate) struct Adpcm {
    codec: AudioCodecId,
    pub(crate) channels: u16,
    pub(crate) rate: u32,
    pub(crate) block_bytes: usize,
    pub(crate) block_frames: usize,
}

impl Adpcm {
    /// Microsoft's kind, or else IMA's, by its tag in a WAV file.
    pub(crate) fn of_wav(tag: u64, channels: usize, rate: u32, block_bytes: usize) -> AudioResult<Self> {
        // A channel's state has so many bytes, and gives so many samples.
        let (codec, state_bytes, state_frames) =
            if tag == 2 { (CODEC_ID_ADPCM_MS, 7, 2) } else { (CODEC_ID_ADPCM_IMA_WAV, 4, 1) };
        let channels = Self::mono_or_stereo(channels)?;
        let channel_bytes = block_bytes / usize::from(channels);
        if !(state_bytes + 1..1 << 16).contains(&channel_bytes) {
            return Err(AudioError::Damaged("its blocks have no valid size"));
        }
        Ok(Self { codec, channels, rate, block_bytes, block_frames: state_frames + 2 * (channel_bytes - state_bytes) })
    }

    /// Apple's `ima4`.
    pub(crate) fn of_quicktime(channels: usize, rate: u32) -> AudioResult<Self> {
        let block_bytes = ima4::BLOCK_BYTES * channels;
        Ok(Self {
            codec: CODEC_ID_ADPCM_IMA_QT,
            channels: Self::mono_or_stereo(channels)?,
            rate,
            block_bytes,
            block_frames: ima4::BLOCK_FRAMES,
        })
    }

    pub(crate) fn is_quicktime(&self) -> bool {
        self.codec == CODEC_ID_ADPCM_IMA_QT
    }

    fn mono_or_stereo(channels: usize) -> AudioResult<u16> {
        match channels {
            1 | 2 => Ok(channels as u16),
            _ => Err(AudioError::Unsupported("ADPCM that is neither mono nor stereo".into())),
        }
    }

    /// The parameters of a decoder that takes one block at a time.
    pub(crate) fn parameters(&self) -> AudioCodecParameters {
        let mut parameters = AudioCodecParameters::new();
        parameters
            .for_codec(self.codec)
            .with_sample_rate(self.rate)
            .with_channels(Channels::Discrete(self.channels))
            .with_frames_per_block(self.block_frames as u64)
            .with_max_frames_per_packet(self.block_frames as u64);
        parameters
    }

    /// The frames in a last block that has only this many bytes.
    pub(crate) fn frames_in(&self, bytes: usize) -> usize {
        self.block_frames.saturating_sub(2 * (self.block_bytes - bytes).div_ceil(self.channels.into()))
    }
}
