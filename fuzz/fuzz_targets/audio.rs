//! The input is an audio file in any container.
#![no_main]

use tokenmill_audio::{Decoder, RATE};

libfuzzer_sys::fuzz_target!(
    // The decoder takes a codec's panic for damage, but libFuzzer's hook would abort first. Any other panic still aborts.
    init: drop(std::panic::take_hook()),
    |input: &[u8]| {
        let Ok(mut decoder) = Decoder::from_bytes(input.to_vec(), "input") else { return };
        let mut samples = Vec::new();
        // A small file may hold hours of silence.
        while samples.len() < 3 * RATE && decoder.read(&mut samples).is_ok_and(|more| more) {}
        assert!(samples.iter().all(|sample| sample.is_finite()));
    }
);
