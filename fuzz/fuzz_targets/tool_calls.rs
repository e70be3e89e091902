//! The input is a choice of call syntax, and a reply.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tokenmill_text::fuzzing::tool_calls(input, &tokenmill_fuzz::fixtures()));
