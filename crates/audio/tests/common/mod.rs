//! The known signal, small files, and ways to feed and drain a decoder.

use std::{
    f64::consts::TAU,
    io::{self, Cursor, Read},
    ops::Range,
};

use symphonia::core::{
    checksum::{Crc8Ccitt, Crc16Ansi},
    io::Monitor,
};
use tokenmill_audio::{Decoder, RATE};
use tokenmill_core::{ErrorKind, Result};

/// What `tools/make_audio_fixtures.py` encodes for one second.
pub fn sweep(time: f64) -> f64 {
    0.5 * (TAU * (200.0 * time + 300.0 * time * time)).sin()
}

/// The error in decibels against `signal`, leaving out the first and last 0.1 s of a second.
pub fn error_db(samples: &[f32], signal: impl Fn(f64) -> f64) -> f64 {
    let squares = (1600..14400).map(|at| (f64::from(samples[at]) - signal(at as f64 / RATE as f64)).powi(2));
    10.0 * (squares.sum::<f64>() / 12800.0 / 0.125).log10()
}

pub fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A pipe that delivers a few bytes at a time.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(1 + self.0.position() as usize % 397);
        self.0.read(&mut buffer[..length])
    }
}

/// All the samples, and the message of the error that ended them, or an empty one.
pub fn drain(decoder: Result<Decoder>) -> (Vec<f32>, String) {
    let mut samples = Vec::new();
    let result = decoder.and_then(|mut decoder| {
        while decoder.read(&mut samples)? {}
        Ok(())
    });
    assert!(samples.iter().all(|sample| sample.is_finite()));
    let Err(error) = result else { return (samples, String::new()) };
    let message = error.to_string();
    assert!(error.kind() == ErrorKind::Io && message.contains("clip") && !message.contains('\n'), "{message}");
    (samples, message)
}

/// Decodes from memory and from a pipe, which must agree.
pub fn decode(bytes: &[u8]) -> (Vec<f32>, String) {
    let whole = drain(Decoder::from_bytes(bytes.to_vec(), "clip"));
    let piped = drain(Decoder::from_reader(Trickle(Cursor::new(bytes.to_vec())), "clip"));
    assert!(whole == piped, "{:?} and {:?}", whole.1, piped.1);
    whole
}

/// A WAV with an odd chunk before its data, which declares `size` bytes.
pub fn wav(tag: u16, bits: u16, channels: u16, rate: u32, size: u32, data: &[u8]) -> Vec<u8> {
    let block = channels * bits / 8;
    let [tag, channels, align, bits] = [tag, channels, block, bits].map(u16::to_le_bytes);
    let [rate, speed, size] = [rate, rate * u32::from(block), size].map(u32::to_le_bytes);
    let format = [&tag[..], &channels, &rate, &speed, &align, &bits].concat();
    [b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0", &format[..], b"note\x01\0\0\0x\0data", &size, data].concat()
}

/// A FLAC of up to 128 frames, each with 192 samples of 0.5. The `bad` ones fail their checksum.
pub fn flac(frames: u8, bad: Range<u8>) -> Vec<u8> {
    let format = (16_000u64 << 44 | 15 << 36).to_be_bytes();
    let mut file = [&b"fLaC\x80\0\0\x22\0\xC0\0\xC0"[..], &[0; 6], &format, &[0; 16]].concat();
    for number in 0..frames {
        let mut short = Crc8Ccitt::new(0);
        let mut long = Crc16Ansi::new(0);
        let mut frame = vec![0xFF, 0xF8, 0x15, 0x08, number];
        short.process_buf_bytes(&frame);
        frame.extend([short.crc(), 0, 0x40, 0]);
        long.process_buf_bytes(&frame);
        frame.extend((long.crc() ^ u16::from(bad.contains(&number))).to_be_bytes());
        file.extend(frame);
    }
    file
}

/// A QuickTime file with two samples of 0.5 in each channel.
pub fn mov(channels: u32) -> Vec<u8> {
    let atom = |name: &str, body: &[u8]| [&(8 + body.len() as u32).to_be_bytes()[..], name.as_bytes(), body].concat();
    let words = |name, words: &[u32]| atom(name, &Vec::from_iter(words.iter().flat_map(|word| word.to_be_bytes())));
    let entry = words("sowt", &[0, 0, 0, 0, channels << 16 | 16, 0, 16_000 << 16]);
    let tables = [
        atom("stsd", &[&1u64.to_be_bytes()[..], &entry].concat()),
        words("stts", &[0, 1, 2, 1]),
        words("stsz", &[0, 2 * channels, 2]),
        words("stco", &[0, 1, 8]),
        words("stsc", &[0, 1, 1, 2, 1]),
    ];
    let media = [
        words("hdlr", &[0, 0, u32::from_be_bytes(*b"soun")]),
        words("mdhd", &[0, 0, 0, 16_000]),
        atom("minf", &atom("stbl", &tables.concat())),
    ];
    let track = [words("tkhd", &[0, 0, 0, 1]), atom("mdia", &media.concat())];
    [atom("mdat", &[0, 0x40].repeat(2 * channels as usize)), atom("moov", &atom("trak", &track.concat()))].concat()
}
