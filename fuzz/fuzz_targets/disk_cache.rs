//! The input is a series of uses of a cache folder, and of damage to it.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tokenmill_engine::fuzzing::disk_cache(input, &tokenmill_fuzz::scratch()));
