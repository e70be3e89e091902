//! The input is a `weight.bin`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tokenmill_coreml::fuzzing::weights(input));
