//! Which sound tracks of a file are heard.

use std::io::Cursor;

use tokenmill_audio::Decoder;
use tokenmill_core::ErrorKind;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Decodes from memory and from a pipe, which must agree.
fn decode(file: &[u8], track: Option<usize>) -> tokenmill_core::Result<Vec<f32>> {
    let decoders =
        [Decoder::from_bytes(file.to_vec(), "clip")?, Decoder::from_reader(Cursor::new(file.to_vec()), "clip")?];
    let [whole, piped] = decoders.map(|mut decoder| {
        let mut samples = Vec::new();
        decoder.select(track)?;
        while decoder.read(&mut samples)? {}
        Ok(samples)
    });
    assert!(whole.as_ref().ok() == piped.as_ref().ok());
    whole
}

/// The frequency around 0.25 s, where the sweep is at 350 Hz and the tone at 2000.
fn hertz(samples: &[f32]) -> usize {
    5 * samples[2400..5600].windows(2).filter(|pair| pair[0] < 0.0 && pair[1] >= 0.0).count()
}

#[test]
fn a_track_can_be_named() {
    for name in ["second.mp4", "second.webm", "both.webm", "both.opus"] {
        let [tone, sweep] = [0, 1].map(|track| hertz(&decode(&fixture(name), Some(track)).unwrap()));
        assert!(tone.abs_diff(2000) <= 10 && sweep.abs_diff(350) <= 10, "{name}: {tone} and {sweep} Hz");
        let error = decode(&fixture(name), Some(2)).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("0 to 1"), "{error}");
    }
    assert!(decode(&fixture("rf64.wav"), Some(0)).is_ok() && decode(&fixture("rf64.wav"), Some(1)).is_err());
}

#[test]
fn the_default_track_is_taken_unless_it_is_silent() {
    for name in ["second.mp4", "second.webm", "silent-first.mp4"] {
        assert!(decode(&fixture(name), None).unwrap() == decode(&fixture(name), Some(1)).unwrap(), "{name}");
    }
}

#[test]
fn tracks_of_equal_rank_are_mixed() {
    let mut unflagged = fixture("second.mp4");
    let flags = unflagged.windows(4).rposition(|name| name == b"tkhd").unwrap() + 7;
    unflagged[flags] &= !1;
    for file in [fixture("both.webm"), fixture("both.opus"), fixture("both.opus").repeat(2), unflagged] {
        let [first, second] = [0, 1].map(|track| decode(&file, Some(track)).unwrap());
        let sum = Vec::from_iter(first.iter().zip(second).map(|(a, b)| a + b));
        assert!(decode(&file, None).unwrap() == sum);
    }
}

#[test]
fn a_track_that_would_go_unheard_is_an_error() {
    let mut file = fixture("second.mp4");
    let codec = file.windows(4).rposition(|name| name == b"Opus").unwrap();
    file[codec..codec + 4].copy_from_slice(b"ac-3");
    let message = decode(&file, None).unwrap_err().to_string();
    assert!(message.contains("ac-3") && message.contains("`track`"), "{message}");
    assert!(decode(&file, Some(0)).is_ok());

    let joined = [fixture("celt.opus"), fixture("both.opus")].concat();
    assert!(decode(&joined, None).unwrap_err().to_string().contains("different numbers of sound tracks"));
}
