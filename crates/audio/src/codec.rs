//! Turns packets into mono samples at their own rate.

use std::panic::{AssertUnwindSafe, catch_unwind};

use opus_pure::OpusMSDecoder;
use symphonia::core::{
    codecs::audio::{AudioCodecId, AudioCodecParameters, AudioDecoder, AudioDecoderOptions, well_known::*},
    packet::Packet,
    units::{Duration, Timestamp},
};

use crate::{
    adpcm::Adpcm,
    error::{AudioError, AudioResult},
    ima4::Ima4,
    input::{be, le},
    pcm::{Pcm, mix},
};

pub(crate) const OPUS_RATE: u32 = 48_000;
/// The most frames in an Opus packet, which is 120 ms.
const OPUS_FRAMES: usize = 5760;
pub(crate) const AAC_RATES: [u32; 13] =
    [96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000, 7350];
/// Samples are clamped to this. Lossy codecs overshoot full scale a little, but a damaged packet can overshoot so far
/// that it drowns the speech around it.
const MAX_PEAK: f32 = 2.0;
const BAD_SETUP: AudioError = AudioError::Damaged("the codec's header is not valid");

/// A codec and the header that sets it up.
pub(crate) enum CodecConfig {
    Pcm(Pcm),
    Adpcm(Adpcm),
    /// An `OpusHead`.
    Opus(Vec<u8>),
    /// An `AudioSpecificConfig`.
    Aac(Vec<u8>),
    /// A magic cookie.
    Alac(Vec<u8>),
    /// A `STREAMINFO` block.
    Flac(Vec<u8>),
    /// The identification header, then the setup header.
    Vorbis(Vec<u8>),
    Mp1,
    Mp2,
    Mp3,
}

/// Samples in blocks of one size, which a container can cut without an index.
#[derive(Clone, Copy)]
pub(crate) enum BlockFormat {
    /// A block is one frame.
    Pcm(Pcm),
    Adpcm(Adpcm),
}

impl BlockFormat {
    pub(crate) fn setup(self) -> CodecConfig {
        match self {
            Self::Pcm(pcm) => CodecConfig::Pcm(pcm),
            Self::Adpcm(adpcm) => CodecConfig::Adpcm(adpcm),
        }
    }

    pub(crate) fn block_bytes(self) -> usize {
        match self {
            Self::Pcm(pcm) => pcm.width * pcm.channels,
            Self::Adpcm(adpcm) => adpcm.block_bytes,
        }
    }

    /// The duration of so many bytes.
    pub(crate) fn seconds(self, bytes: u64) -> f64 {
        let (block_frames, rate) = match self {
            Self::Pcm(pcm) => (1, pcm.rate),
            Self::Adpcm(adpcm) => (adpcm.block_frames, adpcm.rate),
        };
        (bytes / self.block_bytes() as u64) as f64 * block_frames as f64 / f64::from(rate)
    }

    /// The bytes to read at a time. They last about 50 ms at most, since a live stream must wait for them.
    pub(crate) fn packet_bytes(self) -> usize {
        let blocks = (0.05 / self.seconds(self.block_bytes() as u64)) as usize;
        blocks.min(8192 / self.block_bytes()).max(1) * self.block_bytes()
    }
}

impl CodecConfig {
    /// The seconds that the codec's own header says to drop from the start.
    pub(crate) fn delay(&self) -> AudioResult<f64> {
        match self {
            Self::Opus(head) => Ok(le(head, 10, 2)? as f64 / f64::from(OPUS_RATE)),
            _ => Ok(0.0),
        }
    }
}

pub(crate) enum Codec {
    Pcm(Pcm),
    Adpcm(Box<dyn AudioDecoder>, Adpcm),
    Ima4(Ima4, Adpcm),
    Opus { decoder: Box<OpusMSDecoder>, gain: f32 },
    Other(Box<dyn AudioDecoder>),
}

impl Codec {
    pub(crate) fn new(setup: CodecConfig) -> AudioResult<Self> {
        catch_unwind(|| match setup {
            CodecConfig::Pcm(pcm) => Ok(Self::Pcm(pcm)),
            CodecConfig::Adpcm(adpcm) if adpcm.is_quicktime() => {
                Ok(Self::Ima4(Ima4::new(adpcm.channels.into()), adpcm))
            }
            CodecConfig::Adpcm(adpcm) => Ok(Self::Adpcm(decoder_for(&adpcm.parameters())?, adpcm)),
            CodecConfig::Opus(head) => Self::opus(&head),
            CodecConfig::Aac(config) => Self::other(CODEC_ID_AAC, aac_core(&config)?),
            CodecConfig::Alac(cookie) => Self::other(CODEC_ID_ALAC, cookie),
            CodecConfig::Flac(info) => Self::other(CODEC_ID_FLAC, info),
            CodecConfig::Vorbis(headers) => Self::other(CODEC_ID_VORBIS, headers),
            CodecConfig::Mp1 => Self::other(CODEC_ID_MP1, Vec::new()),
            CodecConfig::Mp2 => Self::other(CODEC_ID_MP2, Vec::new()),
            CodecConfig::Mp3 => Self::other(CODEC_ID_MP3, Vec::new()),
        })
        .unwrap_or(Err(BAD_SETUP))
    }

    fn opus(head: &[u8]) -> AudioResult<Self> {
        let channels = le(head, 9, 1)?;
        let family = le(head, 18, 1)?;
        let unsupported =
            || AudioError::Unsupported(format!("Opus with {channels} channels in mapping family {family}"));
        let decoder =
            OpusMSDecoder::new(OPUS_RATE as i32, channels as usize, family as u8).map_err(|_| unsupported())?;
        // The order of the channels does not matter to their average, but their split into streams does.
        let layout = decoder.layout();
        if family != 0 && head.get(19..21) != Some(&[layout.nb_streams as u8, layout.nb_coupled_streams as u8]) {
            return Err(unsupported());
        }
        let gain = 10f32.powf(f32::from(le(head, 16, 2)? as i16) / (20.0 * 256.0));
        Ok(Self::Opus { decoder: Box::new(decoder), gain })
    }

    fn other(codec: AudioCodecId, header: Vec<u8>) -> AudioResult<Self> {
        let mut parameters = AudioCodecParameters::new();
        parameters.for_codec(codec).with_extra_data(header.into());
        decoder_for(&parameters).map(Self::Other)
    }

    /// The samples and their rate, or `None` if the packet is damaged.
    pub(crate) fn decode(&mut self, packet: Vec<u8>) -> Option<(Vec<f32>, u32)> {
        let decode = || match self {
            Self::Pcm(pcm) => Some((mix(&pcm.samples(&packet).collect::<Vec<_>>(), pcm.channels), pcm.rate)),
            Self::Opus { .. } if packet.is_empty() => None,
            Self::Opus { decoder, gain } => {
                let channels = decoder.channels();
                let mut samples = vec![0.0; OPUS_FRAMES * channels];
                let frames = decoder.decode(&packet, OPUS_FRAMES, &mut samples).ok()?;
                samples.truncate(frames * channels);
                for sample in &mut samples {
                    *sample *= *gain;
                }
                Some((mix(&samples, channels), OPUS_RATE))
            }
            Self::Adpcm(decoder, adpcm) => {
                let mut samples = Vec::new();
                for block in packet.chunks(adpcm.block_bytes) {
                    // The last block of a file may be short.
                    let mut padded = block.to_vec();
                    padded.resize(adpcm.block_bytes, 0);
                    let decoded = decode_with(&mut **decoder, padded, adpcm.block_frames)?.0;
                    samples.extend(decoded.into_iter().take(adpcm.frames_in(block.len())));
                }
                Some((samples, adpcm.rate))
            }
            Self::Ima4(decoder, adpcm) => Some((mix(&decoder.decode(&packet), adpcm.channels.into()), adpcm.rate)),
            Self::Other(decoder) => decode_with(&mut **decoder, packet, 0),
        };
        catch_unwind(AssertUnwindSafe(decode)).ok().flatten()
    }
}

fn decoder_for(parameters: &AudioCodecParameters) -> AudioResult<Box<dyn AudioDecoder>> {
    let options = AudioDecoderOptions::default();
    symphonia::default::get_codecs().make_audio_decoder(parameters, &options).map_err(|_| BAD_SETUP)
}

/// Only ADPCM has to be told the number of `frames` in a packet.
fn decode_with(decoder: &mut dyn AudioDecoder, packet: Vec<u8>, frames: usize) -> Option<(Vec<f32>, u32)> {
    let audio = decoder.decode(&Packet::new(0, Timestamp::ZERO, Duration::new(frames as u64), packet)).ok()?;
    let mut samples = Vec::<f32>::new();
    audio.copy_to_vec_interleaved(&mut samples);
    for sample in &mut samples {
        *sample = sample.clamp(-MAX_PEAK, MAX_PEAK);
    }
    Some((mix(&samples, audio.spec().channels().count().max(1)), audio.spec().rate()))
}

/// The configuration of a stream's AAC-LC core. In HE-AAC, the core has the lower half of the spectrum at half the
/// sample rate.
fn aac_core(config: &[u8]) -> AudioResult<Vec<u8>> {
    let bits = be(config, 0, 2)?;
    let mut object = bits >> 11;
    let rate = bits >> 7 & 15;
    let channels = bits >> 3 & 15;
    let mut short = bits & 4 != 0;
    if matches!(object, 5 | 29) {
        let bits = be(config, 2, 1)?;
        object = bits >> 2 & 31;
        short = bits & 2 != 0;
    }
    let what = if object != 2 {
        format!("AAC of object type {object}")
    } else if rate as usize >= AAC_RATES.len() {
        "AAC at an unusual rate".into()
    } else if !matches!(channels, 1 | 2) {
        "AAC that is neither mono nor stereo".into()
    } else if short {
        "AAC with frames of 960 samples".into()
    } else {
        return Ok(((2 << 11 | rate << 7 | channels << 3) as u16).to_be_bytes().to_vec());
    };
    Err(AudioError::Unsupported(what))
}
