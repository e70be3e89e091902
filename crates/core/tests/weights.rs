//! Checks which of a file's bytes a weight says are its own.

use std::{ops::Range, sync::Arc};

use tokenmill_core::{
    DType, Weight,
    transcode::{StoredRows, Transcode},
};

#[derive(Debug)]
struct WithHeader;

impl Transcode for WithHeader {
    fn convert(&self, _: &StoredRows, _: Range<usize>, _: &mut [u8]) {}

    fn header_len(&self) -> usize {
        4
    }
}

#[test]
fn stored_bytes_share_out_the_header_and_those_around_rows_skip_it() {
    let bytes = Vec::from_iter(0..4 + 6 * 32u8);
    let whole = Weight::transcoded(DType::Q8_0, 6, 32, bytes.clone().into(), Arc::new(WithHeader)).unwrap();
    assert_eq!(*whole.stored(0..6), bytes[..]);
    for (rows, stored, covering_bytes) in [(0..2, 0..64, 4..68), (2..4, 64..128, 68..132), (4..6, 128..196, 132..196)] {
        let part = whole.slice(rows);
        assert_eq!(*part.stored(0..2), bytes[stored]);
        assert_eq!(*part.covering_bytes(0..2), bytes[covering_bytes]);
    }
}
