//! The input is a `model.mil`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tokenmill_coreml::fuzzing::text(input, tokenmill_fuzz::BLOBS));
