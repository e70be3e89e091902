//! The input is an APR file. It is read as it is, and again with room for its weights and with both checksums right.
#![no_main]

use std::fs;

use tokenmill_fuzz::{WEIGHT_BYTES, read_model, scratch};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let path = scratch().join("model.apr");
    fs::write(&path, input).unwrap();
    read_model(&path, false);
    let mut file = [input, &vec![0; WEIGHT_BYTES]].concat();
    let header = crc32fast::hash(&[&file[..40], &file[44..64]].concat());
    file[40..44].copy_from_slice(&header.to_le_bytes());
    file.extend(crc32fast::hash(&file).to_le_bytes());
    fs::write(&path, file).unwrap();
    read_model(&path, crc32fast::hash(input).is_multiple_of(16));
});
