//! Parses MP4 boxes that are in memory, and the codec configuration in them.

use crate::{
    codec::CodecConfig,
    error::{AudioError, AudioResult},
    input::{be, field},
    pcm::{Encoding, Pcm},
};

pub(super) const BAD_INDEX: AudioError = AudioError::Damaged("its index is not valid");

/// This keeps the PCM frames that are read at once within the size limit of a packet.
const MAX_CHANNELS: u64 = 256;

/// The name and body of each box.
fn boxes(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (size, header) = match be(bytes, 0, 4).ok()? {
            0 => (bytes.len() as u64, 8),
            1 => (be(bytes, 8, 8).ok()?, 16),
            size => (size, 8),
        };
        let whole = bytes.split_off(..usize::try_from(size).ok()?)?;
        Some((whole.get(4..8)?, whole.get(header..)?))
    })
}

pub(super) fn all<'a>(bytes: &'a [u8], name: &str) -> impl Iterator<Item = &'a [u8]> {
    boxes(bytes).filter(move |found| found.0 == name.as_bytes()).map(|found| found.1)
}

/// The body of the first box at a path such as `mdia/hdlr`.
pub(super) fn find<'a>(bytes: &'a [u8], path: &str) -> AudioResult<&'a [u8]> {
    path.split('/').try_fold(bytes, |bytes, name| all(bytes, name).next()).ok_or(BAD_INDEX)
}

/// All the rows of a table whose count is at `at`.
pub(super) fn table(body: &[u8], at: usize, width: usize) -> AudioResult<&[u8]> {
    field(body, at + 4, (be(body, at, 4)? as usize).saturating_mul(width))
}

pub(super) fn rows(body: &[u8], at: usize, width: usize) -> AudioResult<std::slice::ChunksExact<'_, u8>> {
    Ok(table(body, at, width)?.chunks_exact(width))
}

/// The field after the two dates in `mvhd`, `mdhd` or `tkhd`: a time scale, or the track's number.
pub(super) fn after_dates(header: &[u8]) -> AudioResult<u64> {
    be(header, if be(header, 0, 1)? == 1 { 20 } else { 12 }, 4)
}

/// The codec of the first entry in an `stsd`.
pub(super) fn setup(stsd: &[u8]) -> AudioResult<CodecConfig> {
    let (name, entry) = boxes(stsd.get(8..).unwrap_or_default()).next().ok_or(BAD_INDEX)?;
    // QuickTime's versions are longer, and may wrap their boxes in another.
    let fixed = match be(entry, 8, 2)? {
        1 => 44,
        2 => 64,
        _ => 28,
    };
    let inner = entry.get(fixed..).unwrap_or_default();
    let inner = find(inner, "wave").unwrap_or(inner);
    match name {
        b"mp4a" => elementary_stream(find(inner, "esds")?),
        b"alac" => Ok(CodecConfig::Alac(field(find(inner, "alac")?, 4, 24)?.to_vec())),
        b"fLaC" => Ok(CodecConfig::Flac(field(find(inner, "dfLa")?, 8, 34)?.to_vec())),
        b".mp3" => Ok(CodecConfig::Mp3),
        b"Opus" => {
            // This is an OpusHead with no magic and big-endian fields.
            let mut head = [b"OpusHead", find(inner, "dOps")?].concat();
            for field in [10..12, 12..16, 16..18] {
                head.get_mut(field).ok_or(BAD_INDEX)?.reverse();
            }
            Ok(CodecConfig::Opus(head))
        }
        b"samr" | b"sawb" => Err(AudioError::codec(b"AMR")),
        b"enca" | b"drms" => Err(AudioError::Unsupported("encryption".into())),
        _ => pcm(name, entry, inner).map(CodecConfig::Pcm),
    }
}

/// Reads a PCM sample entry. QuickTime has a name for each sample format, and two names that leave the details to
/// flags. ISO adds two more.
fn pcm(name: &[u8], entry: &[u8], inner: &[u8]) -> AudioResult<Pcm> {
    let (channels, bits, rate) = match be(entry, 8, 2)? {
        2 => (be(entry, 40, 4)?, be(entry, 48, 4)?, f64::from_bits(be(entry, 32, 8)?) as u32),
        _ => (be(entry, 16, 2)?, be(entry, 18, 2)?, be(entry, 24, 2)? as u32),
    };
    let is_big = !find(inner, "enda").is_ok_and(|flag| flag.starts_with(&[0, 1]));
    let number = |is_float: bool| if is_float { Encoding::Float } else { Encoding::Signed };
    let (encoding, bits, is_big_endian) = match name {
        b"sowt" | b"twos" => (Encoding::Signed, bits, name == b"twos"),
        b"in24" | b"in32" | b"fl32" | b"fl64" => {
            (number(name[0] == b'f'), u64::from(10 * (name[2] - b'0') + name[3] - b'0'), is_big)
        }
        b"lpcm" => (number(be(entry, 52, 4)? & 1 != 0), bits, be(entry, 52, 4)? & 2 != 0),
        b"ipcm" | b"fpcm" => {
            let config = find(inner, "pcmC")?;
            (number(name == b"fpcm"), be(config, 5, 1)?, be(config, 4, 1)? & 1 == 0)
        }
        b"ulaw" => (Encoding::MuLaw, 8, false),
        b"alaw" => (Encoding::ALaw, 8, false),
        _ => return Err(AudioError::codec(name)),
    };
    let widths: &[u64] = if encoding == Encoding::Float { &[32, 64] } else { &[8, 16, 24, 32] };
    let pcm = Pcm { encoding, width: bits as usize / 8, is_big_endian, channels: channels as usize, rate };
    if channels > MAX_CHANNELS {
        return Err(AudioError::Unsupported(format!("PCM of {channels} channels (the limit is {MAX_CHANNELS})")));
    }
    if widths.contains(&bits) && channels > 0 { Ok(pcm) } else { Err(BAD_INDEX) }
}

pub(super) fn elementary_stream(esds: &[u8]) -> AudioResult<CodecConfig> {
    let stream = descriptor(esds, 4, 3)?;
    let flags = be(stream, 2, 1)? as usize;
    let mut at = 3 + (flags >> 7) * 2;
    if flags & 0x40 != 0 {
        at += 1 + be(stream, at, 1)? as usize;
    }
    let config = descriptor(stream, at + (flags >> 5 & 1) * 2, 4)?;
    match be(config, 0, 1)? {
        0x40 | 0x66..=0x68 => Ok(CodecConfig::Aac(descriptor(config, 13, 5)?.to_vec())),
        0x69 | 0x6B => Ok(CodecConfig::Mp3),
        other => Err(AudioError::Unsupported(format!("the MP4 codec {other:#04x}"))),
    }
}

/// What follows the tag and the length of the descriptor at `at`.
fn descriptor(bytes: &[u8], at: usize, tag: u8) -> AudioResult<&[u8]> {
    let rest = bytes.get(at..).and_then(|rest| rest.strip_prefix(&[tag])).ok_or(BAD_INDEX)?;
    Ok(&rest[rest.iter().position(|&byte| byte < 128).ok_or(BAD_INDEX)? + 1..])
}
