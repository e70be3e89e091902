//! Decodes known signals in every format: whole, cut and damaged.

mod common;

use std::f64::consts::TAU;

use common::{decode, drain, error_db, fixture, flac, mov, sweep, wav};
use tokenmill_audio::{Decoder, RATE};
use tokenmill_core::ErrorKind;

/// Each file, the error in decibels that its codec may add, and the encoder's delay where the file does not give it.
const FILES: [(&str, f64, f64); 36] = [
    ("mulaw.wav", -33.0, 0.0),
    ("alaw.wav", -33.0, 0.0),
    ("rf64.wav", -80.0, 0.0),
    ("ms-adpcm.wav", -18.0, 0.0),
    ("ima-adpcm.wav", -18.0, 0.0),
    ("mp3.wav", -30.0, 1105.0 / 16000.0),
    ("pcm.aiff", -80.0, 0.0),
    ("piped.aiff", -80.0, 0.0),
    ("ima4.aiff", -18.0, 0.0),
    ("pcm.caf", -80.0, 0.0),
    ("piped.caf", -33.0, 0.0),
    ("alac.caf", -80.0, 0.0),
    ("opus.caf", -20.0, 312.0 / 48000.0),
    ("stereo.flac", -80.0, 0.0),
    ("piped.flac", -80.0, 0.0),
    ("cover.mp3", -35.0, 0.0),
    ("piped.mp3", -30.0, 1105.0 / 16000.0),
    ("aac.m4a", -25.0, 0.0),
    ("faststart.m4a", -25.0, 0.0),
    ("alac.m4a", -80.0, 0.0),
    ("video.mp4", -25.0, 0.0),
    ("video.mov", -25.0, 0.0),
    ("sowt.mov", -80.0, 0.0),
    ("in24.mov", -80.0, 0.0),
    ("opus.mp4", -20.0, 0.0),
    ("piped.mp4", -25.0, 1024.0 / 48000.0),
    ("safari.mp4", -25.0, 1024.0 / 48000.0),
    ("adts.aac", -25.0, 1024.0 / 32000.0),
    ("vorbis.ogg", -30.0, 0.0),
    ("flac.ogg", -80.0, 0.0),
    ("silk.opus", -8.0, 0.0),
    ("hybrid.opus", -8.0, 0.0),
    ("celt.opus", -25.0, 0.0),
    ("piped.webm", -20.0, 0.0),
    ("video.webm", -25.0, 0.0),
    ("vorbis.webm", -30.0, 0.0),
];

#[test]
fn every_format_gives_the_signal_on_time() {
    let mut wrong = Vec::new();
    for (name, allowed, delay) in FILES {
        let (samples, message) = decode(&fixture(name));
        assert_eq!(message, "", "{name}");
        let error = error_db(&samples, |time| sweep(time - delay));
        // These files do not say how much padding the encoder added.
        let slack = match name {
            "ms-adpcm.wav" | "ima-adpcm.wav" => 4100,
            _ if delay > 0.0 || name == "vorbis.webm" => 2000,
            _ => 0,
        };
        if error > allowed || !(RATE..=RATE + slack).contains(&samples.len()) {
            wrong.push(format!("{name}: {error:.1} dB, {} samples", samples.len()));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn ima4_gives_the_very_samples_that_ffmpeg_decodes() {
    let [samples, reference] = ["ima4.aiff", "ima4-ffmpeg.flac"].map(|name| decode(&fixture(name)).0);
    assert_eq!(samples, reference);
}

#[test]
fn the_speech_modes_of_opus_match_libopus() {
    for mode in ["silk", "hybrid"] {
        let reference = decode(&fixture(&format!("{mode}-libopus.flac"))).0;
        let samples = decode(&fixture(&format!("{mode}.opus"))).0;
        let error = error_db(&samples, |time| reference[(time * RATE as f64).round() as usize].into());
        assert!(error < -70.0, "{mode}: {error}");
    }
}

#[test]
fn only_a_declared_length_is_given() {
    let seconds = |name| Decoder::from_bytes(fixture(name), name).unwrap().seconds();
    for name in ["rf64.wav", "stereo.flac", "cover.mp3", "aac.m4a", "vorbis.ogg", "silk.opus", "video.webm"] {
        assert!((seconds(name).unwrap() - 1.0).abs() < 0.02, "{name}");
    }
    for name in ["piped.flac", "piped.mp3", "adts.aac", "piped.webm"] {
        assert_eq!(seconds(name), None, "{name}");
    }
}

#[test]
fn pcm_is_exact() {
    let check = |tag, bits, channels, data: &[u8], expected: &[f32]| {
        let file = [wav(tag, bits, channels, 16000, data.len() as u32, data), b"LIST\x02\0\0\0ab".to_vec()].concat();
        assert_eq!(decode(&file), (expected.to_vec(), String::new()));
    };
    check(1, 8, 1, &[0, 192], &[-1.0, 0.5]);
    check(1, 16, 1, &[0, 128, 1, 0], &[-1.0, 1.0 / 32768.0]);
    check(1, 16, 3, &[0, 64, 0, 32, 0, 0], &[0.25]);
    check(1, 24, 1, &[0, 0, 192, 1, 0, 0], &[-0.5, 1.0 / 8_388_608.0]);
    check(1, 32, 1, &[0, 0, 0, 64], &[0.5]);
    check(3, 32, 1, [0.3, f32::NAN, f32::INFINITY].map(f32::to_le_bytes).as_flattened(), &[0.3, 0.0, 0.0]);
    check(3, 64, 1, &0.25f64.to_le_bytes(), &[0.25]);

    let mut extensible = wav(0xFFFE, 32, 1, 16000, 4, &0.75f32.to_le_bytes());
    extensible[16] = 40;
    extensible.splice(36..36, *b"\x16\0\x20\0\x04\0\0\0\x03\0\0\0\0\0\x10\0\x80\0\0\xAA\0\x38\x9B\x71");
    assert_eq!(decode(&extensible).0, [0.75]);
}

#[test]
fn a_placeholder_size_is_not_a_length() {
    for size in [0, 0xFFFF_FFFF, 0x7FFF_F000, 0x7FFF_EFFC, 0x7FFF_FFFF] {
        assert_eq!(decode(&wav(1, 16, 1, 16000, size, &[0, 64, 0, 192])), (vec![0.5, -0.5], String::new()));
    }
}

#[test]
fn samples_past_the_declared_length_are_kept() {
    // The second and third start with what could be the name of a chunk.
    for start in [&b"\0\x40\0\xC0\0\0\0\0"[..], b"LIST\0\0\0\x01", b"abcd\x02\0\0\0"] {
        let data = [&[0, 64].repeat(50), start, &[0, 192].repeat(200)].concat();
        let whole = decode(&wav(1, 16, 1, 16000, data.len() as u32, &data));
        assert_eq!(whole.0.len(), 254);
        for (declared, riff) in [(100, 0), (100, 146), (99, 145), (2, 48), (0, 46), (0, 80)] {
            let mut file = wav(1, 16, 1, 16000, declared, &data);
            file[4..8].copy_from_slice(&u32::to_le_bytes(riff));
            assert_eq!(decode(&file), whole, "{declared} {riff}");
            // The recorder was killed in the middle of a sample.
            file.push(7);
            assert!(declared == 0 || decode(&file) == whole);
        }
    }
    let mut flac = fixture("stereo.flac");
    flac[22..26].copy_from_slice(&4000u32.to_be_bytes());
    assert!(decode(&flac) == decode(&fixture("stereo.flac")));
}

#[test]
fn aiff_and_caf_keep_their_samples_whatever_their_headers_declare() {
    for (name, chunk, size_at) in [("piped.aiff", b"SSND", 4), ("pcm.caf", b"data", 8)] {
        let mut file = fixture(name);
        let at = file.windows(4).position(|own| own == chunk).unwrap() + size_at;
        file[at..at + 4].copy_from_slice(&u32::to_be_bytes(3004));
        assert!(decode(&file) == decode(&fixture(name)), "{name}");
    }
    let file = fixture("ima4.aiff");
    let [format, samples] = [b"COMM", b"SSND"].map(|name| file.windows(4).position(|own| own == name).unwrap());
    assert!(decode(&[&file[..format], &file[samples..], &file[format..samples]].concat()) == decode(&file));
    assert!(decode(&file.repeat(2)).1.contains("another file"));
}

#[test]
fn the_last_block_of_adpcm_may_be_short() {
    let mut file = fixture("ms-adpcm.wav");
    let whole = decode(&file).0;
    let at = file.windows(4).position(|name| name == b"data").unwrap() + 4;
    file.truncate(file.len() - 100);
    let size = (file.len() - at - 4) as u32;
    file[at..at + 4].copy_from_slice(&size.to_le_bytes());
    let (samples, message) = decode(&file);
    // A byte has two samples, and the rate is doubled.
    assert_eq!((samples.len(), &*message), (whole.len() - 400, ""));
    assert!(samples[..15_000] == whole[..15_000]);
}

#[test]
fn layer_1_of_mpeg_is_read() {
    // A silent frame of 384 samples, at 32 kHz and 32 kbit/s.
    let frame = [&[0xFF, 0xFF, 0x18, 0xC0][..], &[0; 44]].concat();
    assert_eq!(decode(&frame.repeat(20)), (vec![0.0; 20 * 192], String::new()));
}

#[test]
fn metadata_past_the_samples_is_not_sound() {
    let id3v1 = [&b"TAG"[..], &[b' '; 125]].concat();
    let chunks = b"LIST\x03\0\0\0abc\0cue \x04\0\0\0\0\0\0\0";
    for trailer in [&id3v1[..], b"ID3\x04\0\0\0\0\0\x02ab", chunks] {
        assert_eq!(decode(&[&wav(1, 16, 1, 16000, 2, &[0, 64]), trailer].concat()), (vec![0.5], String::new()));
        assert_eq!(decode(&[&wav(1, 8, 1, 16000, 1, &[192, 0]), trailer].concat()), (vec![0.5], String::new()));
    }
}

#[test]
fn resampling_keeps_the_band_and_removes_the_rest() {
    for rate in [1000, 8000, 11025, 15999, 16001, 22050, 44100, 44101, 48000, 96000, 383_999, 767_999, 768_000] {
        let tone = |hertz: f64| move |time: f64| 0.5 * (TAU * hertz * time).sin();
        let convert = |hertz| {
            let samples = (0..rate).map(|at| tone(hertz)(f64::from(at) / f64::from(rate)) as f32).collect();
            drain(Decoder::from_samples(samples, rate)).0
        };
        let high = 0.45 * f64::from(rate.min(16000));
        assert_eq!(convert(high).len(), RATE);
        assert!(error_db(&convert(high), tone(high)) < -80.0, "{rate}");
        assert!(rate < 22050 || error_db(&convert(8100.0), |_| 0.0) < -85.0, "{rate}");
    }
    assert_eq!(drain(Decoder::from_samples(vec![1.0], 48000)).0.len(), 1);
    assert_eq!(drain(Decoder::from_samples(vec![0.1, f32::NAN], 16000)).0, [0.1, 0.0]);
    for (samples, rate) in [(vec![], 16000), (vec![0.0], 0), (vec![0.0], 768_001)] {
        assert_eq!(Decoder::from_samples(samples, rate).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn joined_files_play_in_turn() {
    for names in [
        ["celt.opus", "vorbis.ogg"],
        ["celt.opus", "celt.opus"],
        ["cover.mp3", "cover.mp3"],
        ["rf64.wav", "mulaw.wav"],
        ["stereo.flac", "piped.flac"],
        ["piped.flac", "stereo.flac"],
        ["aac.m4a", "faststart.m4a"],
    ] {
        let (samples, message) = decode(&names.map(fixture).concat());
        assert_eq!((samples.len(), &*message), (2 * RATE, ""), "{names:?}");
        assert!(error_db(&samples[RATE..], sweep) < -25.0, "{names:?}");
    }
}

#[test]
fn a_trailing_tag_changes_nothing() {
    for name in
        ["stereo.flac", "piped.flac", "cover.mp3", "piped.mp3", "adts.aac", "celt.opus", "aac.m4a", "video.webm"]
    {
        let tagged = [&fixture(name)[..], b"TAG", &[b' '; 124], &[255]].concat();
        assert!(decode(&tagged) == decode(&fixture(name)), "{name}");
    }
}

#[test]
fn webm_needs_no_sizes() {
    let mut file = fixture("piped.webm");
    let clusters: Vec<_> = (0..file.len()).filter(|&at| file[at..].starts_with(b"\x1F\x43\xB6\x75")).collect();
    assert!(clusters.len() > 2);
    for at in clusters.into_iter().rev() {
        let length = file[at + 4].leading_zeros() as usize + 1;
        file.splice(at + 4..at + 4 + length, *b"\x01\xFF\xFF\xFF\xFF\xFF\xFF\xFF");
    }
    assert!(decode(&file) == decode(&fixture("piped.webm")));
}

#[test]
fn a_cut_file_yields_its_start_and_then_fails() {
    for (name, ..) in FILES {
        let file = fixture(name);
        let (samples, message) = decode(&file[..file.len() * 9 / 10]);
        if ["aac.m4a", "alac.m4a", "video.mp4", "opus.mp4"].contains(&name) || name.ends_with(".mov") {
            assert!(message.contains("before its index"), "{name}: {message}");
            continue;
        }
        if ["alac.caf", "opus.caf"].contains(&name) {
            assert!(message.contains("before its table"), "{name}: {message}");
            continue;
        }
        // Nothing in these tells where they should end.
        if ["piped.aiff", "piped.caf"].contains(&name) {
            assert!(message.is_empty() && samples.len() > RATE / 2, "{name}: {message}");
            continue;
        }
        let expected = format!("truncated at {:.2} s", samples.len() as f64 / RATE as f64);
        assert!(message.contains(&expected) && samples.len() > RATE / 4, "{name}: {message}");
        let kept = samples.len() - 200;
        assert!(samples[..kept] == decode(&file).0[..kept], "{name}");
    }
}

#[test]
fn damage_in_the_middle_is_passed() {
    for name in ["stereo.flac", "cover.mp3", "aac.m4a", "adts.aac", "celt.opus", "piped.webm"] {
        let mut file = fixture(name);
        let middle = file.len() * 6 / 10;
        file[middle..middle + 200].fill(0x55);
        let (samples, message) = decode(&file);
        assert!(message.is_empty() && samples.len() > RATE * 6 / 10, "{name}: {message}");
        assert!(name != "stereo.flac" || samples.len() == RATE);
    }
}

/// How many samples early the end of a damaged copy of a file comes. The damage must be told.
fn drift(name: &str, damage: impl FnOnce(&mut Vec<u8>)) -> isize {
    let whole = decode(&fixture(name)).0;
    let mut file = fixture(name);
    damage(&mut file);
    let (samples, message) = decode(&file);
    assert_eq!(message, "", "{name}");
    let mut decoder = Decoder::from_bytes(file, "clip").unwrap();
    while decoder.read(&mut Vec::new()).unwrap() {}
    assert!(decoder.first_damage().is_some(), "{name}");
    // Finds where 0.1 s from near the end fits best.
    let tail = &whole[14_000..15_600];
    let score = |&at: &usize| tail.iter().zip(&samples[at..]).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
    14_000 - (8000..=samples.len() - tail.len()).min_by(|a, b| score(a).total_cmp(&score(b))).unwrap() as isize
}

#[test]
fn times_stay_right_after_damage() {
    for fill in [0, 0x55] {
        let overwrite = |file: &mut Vec<u8>| {
            let len = file.len();
            file[len * 5 / 10..len * 6 / 10].fill(fill);
        };
        for name in ["cover.mp3", "aac.m4a", "celt.opus", "piped.webm"] {
            let drift = drift(name, overwrite);
            // Times in WebM are rounded to milliseconds. This allows five.
            assert!(drift.abs() <= 80, "{name}: {drift}");
        }
        for name in ["safari.mp4", "piped.mp4"] {
            let overwrite = |file: &mut Vec<u8>| {
                let second = (0..file.len()).filter(|&at| file[at..].starts_with(b"moof")).nth(1).unwrap();
                file[second - 500..second + 500].fill(fill);
            };
            assert_eq!(drift(name, overwrite), 0, "{name}");
        }
        // The first half of this file is its headers.
        assert_eq!(drift("vorbis.ogg", |file| file[4800..4900].fill(fill)), 0);
        // These have no count of their frames, so it is estimated, here to within one.
        for (name, frame) in [("piped.mp3", 576), ("adts.aac", 512)] {
            let mut file = fixture(name);
            let len = file.len();
            file[len * 4 / 10..len * 5 / 10].fill(fill);
            let samples = decode(&file).0;
            assert!(samples.len().abs_diff(decode(&fixture(name)).0.len()) <= frame, "{name}: {}", samples.len());
            assert!(samples.iter().all(|sample| sample.abs() < 4.0), "{name}");
        }
    }
    let mut headless = fixture("vorbis.ogg");
    headless[3900..4100].fill(0);
    assert!(decode(&headless).1.contains("no packet can be decoded"));
    // The Xing header tells how many frames are gone, whatever became of their bytes.
    assert_eq!(drift("cover.mp3", |file| drop(file.drain(file.len() / 2..file.len() * 7 / 10))), 0);
    assert_eq!(drift("cover.mp3", |file| drop(file.splice(file.len() / 2..file.len() / 2, [0x55; 3000]))), 0);
}

#[test]
fn a_broadcast_that_was_joined_late_starts_at_once() {
    let mut file = fixture("celt.opus");
    let pages = Vec::from_iter((0..file.len()).filter(|&at| file[at..].starts_with(b"OggS")));
    file.drain(pages[2]..pages[4]);
    let mut decoder = Decoder::from_bytes(file, "clip").unwrap();
    let mut samples = Vec::new();
    while decoder.read(&mut samples).unwrap() {}
    assert!(decoder.first_damage().is_none() && samples.len() < RATE * 7 / 10);
}

#[test]
fn times_stay_right_after_a_lost_fragment() {
    let file = fixture("safari.mp4");
    let starts = Vec::from_iter((4..file.len()).filter(|&at| file[at..].starts_with(b"moof")).map(|at| at - 4));
    for (fragment, &start) in starts[..2].iter().enumerate() {
        // Its header, its size, and the box of its track.
        for range in [start..start + 200, start..start + 2, start + 32..start + 40] {
            assert_eq!(drift("safari.mp4", |file| file[range].fill(0x55)), 0, "{fragment}");
        }
    }
    assert_eq!(drift("safari.mp4", |file| drop(file.drain(starts[1]..starts[2]))), 0);
}

#[test]
fn sound_that_starts_after_the_picture_keeps_its_time() {
    for name in ["late.mp4", "late.webm"] {
        let (samples, message) = decode(&fixture(name));
        let start = samples.iter().position(|sample| sample.abs() > 0.2).unwrap();
        assert!(message.is_empty() && start.abs_diff(2 * RATE) < RATE / 50, "{name}: {start} {message}");
    }
}

#[test]
fn channels_that_cancel_are_not_averaged() {
    let data = Vec::from_iter([8192i16, -8192].repeat(100).into_iter().flat_map(i16::to_le_bytes));
    assert_eq!(decode(&wav(1, 16, 2, 16000, 400, &data)).0, [0.25; 100]);
}

#[test]
fn zeros_in_the_middle_lose_only_their_own_part_and_are_told() {
    for name in ["safari.mp4", "cover.mp3"] {
        let mut file = fixture(name);
        let mut fragments = (0..file.len()).filter(|&at| file[at..].starts_with(b"moof"));
        let start = fragments.nth(1).map_or(file.len() / 2, |at| at - 4);
        file[start..start + 600].fill(0);
        let mut decoder = Decoder::from_bytes(file, "clip").unwrap();
        let mut samples = Vec::new();
        while decoder.read(&mut samples).unwrap() {}
        assert!(decoder.first_damage().is_some() && samples.len() > RATE * 6 / 10, "{name}");
    }
}

#[test]
fn damage_that_is_passed_is_told() {
    let first_damage = |file: Vec<u8>| {
        let mut decoder = Decoder::from_bytes(file, "clip").unwrap();
        while decoder.read(&mut Vec::new()).unwrap() {}
        decoder.first_damage()
    };
    for (name, ..) in FILES {
        assert_eq!(first_damage(fixture(name)), None, "{name}");
    }
    for name in ["stereo.flac", "cover.mp3", "aac.m4a", "adts.aac", "celt.opus", "piped.webm"] {
        let mut file = fixture(name);
        // Half of the FLAC file is padding.
        let middle = file.len() * if name == "stereo.flac" { 7 } else { 5 } / 10;
        file[middle..middle + 800].fill(0x55);
        assert!(first_damage(file).is_some_and(|time| (0.1..0.8).contains(&time)), "{name}");
    }
}

#[test]
fn endless_garbage_is_reported() {
    use std::io::{Cursor, Read, repeat};
    for name in ["piped.flac", "piped.mp3", "celt.opus", "piped.webm"] {
        let (_, message) = drain(Decoder::from_reader(Cursor::new(fixture(name)).chain(repeat(0x55)), "clip"));
        assert!(message.contains("damaged"), "{name}: {message}");
    }
}

#[test]
fn stray_bytes_around_frames_are_limited() {
    // A tag among the stray bytes would count as more of them.
    for frames in [fixture("piped.mp3").split_off(20), fixture("adts.aac")] {
        let between = |before: usize, after: usize| {
            decode(&[&vec![b'U'; before][..], &[0; 100], &frames, &[0; 100], &vec![b'U'; after]].concat())
        };
        let (samples, message) = decode(&frames);
        assert!(message.is_empty() && between(8 << 10, 64 << 10) == (samples.clone(), message));
        assert!(between((8 << 10) + 1, 0).1.contains("not audio"));
        let (kept, message) = between(0, (64 << 10) + 1);
        assert!(kept == samples && message.contains("damaged"), "{message}");
    }
}

#[test]
fn bad_flac_frames_in_a_row_are_limited() {
    let decoded = |bad: u8| decode(&flac(1 + bad + 1, 1..1 + bad));
    assert!(decoded(100) == ([vec![0.5; 192], vec![0.0; 100 * 192], vec![0.5; 192]].concat(), String::new()));
    let (samples, message) = decoded(101);
    assert!(samples == [0.5; 192] && message.contains("damaged"), "{message}");
}

#[test]
fn the_channels_of_pcm_in_mp4_are_limited() {
    assert_eq!(decode(&mov(256)), (vec![0.5; 2], String::new()));
    assert!(decode(&mov(257)).1.contains("257 channels"));
}

#[test]
fn an_mp4_index_must_be_within_its_limit_and_place_every_packet() {
    let index_of = |size: u32| decode(&[b"\0\0\0\x08mdat", &(8 + size).to_be_bytes()[..], b"moov"].concat()).1;
    assert!(index_of(256 << 20).contains("truncated"));
    assert!(index_of((256 << 20) + 1).contains("an index of over 256 MiB"));
    // The last row says how many packets each chunk has.
    let mut file = mov(1);
    let at = file.len() - 5;
    file[at] = 1;
    let (samples, message) = decode(&file);
    assert!(samples.is_empty() && message.contains("index is not valid"), "{message}");
}

#[test]
fn what_is_not_audio_is_named() {
    for (bytes, expected) in [
        (vec![], "is empty"),
        (wav(1, 16, 1, 16000, 0, &[]), "no samples"),
        (wav(0x11, 3, 1, 8000, 2, &[0, 0]), "3-bit ADPCM"),
        (b"\xff\xfeH\0e\0l\0l\0o\0".to_vec(), "not in a known audio format"),
        (wav(1, 16, 1, 5, 2, &[0, 0]), "5 Hz"),
        (b"hello\n".to_vec(), "is text"),
        (b"<!doctype html>".to_vec(), "HTML"),
        (b"%PDF-1.7".to_vec(), "PDF"),
        (b"\x89PNG\r\n".to_vec(), "image"),
        (fixture("mute.mp4"), "no sound"),
        (fixture("mute.webm"), "no sound"),
        (fixture("ac3.mp4"), "ac-3"),
    ] {
        let message = decode(&bytes).1;
        assert!(message.contains(expected), "{expected}: {message}");
    }
    assert!(drain(Decoder::open("no such clip".as_ref())).1.contains("cannot read"));
}

#[test]
fn random_damage_never_panics() {
    let mut state = 1u64;
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % below
    };
    for name in FILES.map(|(name, ..)| name).into_iter().chain(["second.mp4", "both.webm", "both.opus"]) {
        for round in 0..30 {
            let mut file = fixture(name);
            let length = file.len();
            for _ in 0..1 + random(12) {
                let at = [random(length), random(700), length - 1 - random(700)][round % 3];
                file[at] = [0, 255, random(256) as u8][random(3)];
            }
            file.truncate(if round % 5 == 0 { random(length) } else { length });
            drain(Decoder::from_bytes(file, "clip"));
        }
    }
}
