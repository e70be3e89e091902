//! The input is a `config.json`, a zero byte, and a safetensors file, which may hold quantized weights.
#![no_main]

use std::fs;

use tokenmill_fuzz::{read_model, scratch};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(end) = input.iter().position(|&byte| byte == 0) else { return };
    let folder = scratch();
    fs::write(folder.join("config.json"), &input[..end]).unwrap();
    fs::write(folder.join("model.safetensors"), &input[end + 1..]).unwrap();
    read_model(&folder, false);
});
