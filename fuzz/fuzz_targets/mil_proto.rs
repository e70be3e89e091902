//! The input is a `model.mlmodel`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tokenmill_coreml::fuzzing::proto(input, tokenmill_fuzz::BLOBS));
