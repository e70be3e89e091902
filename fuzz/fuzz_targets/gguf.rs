//! The input is a GGUF file. It is read as it is, and again with room for its weights after it.
#![no_main]

use std::{
    fs::File,
    io::{Seek, SeekFrom, Write},
};

use tokenmill_fuzz::{WEIGHT_BYTES, read_model, scratch};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let path = scratch().join("model.gguf");
    let mut file = File::create(&path).unwrap();
    file.write_all(input).unwrap();
    read_model(&path, false);
    // A file that ends in zeros is refused as a download that never finished.
    file.seek(SeekFrom::Current(WEIGHT_BYTES as i64)).and_then(|_| file.write_all(&[1])).unwrap();
    read_model(&path, crc32fast::hash(input).is_multiple_of(16));
});
