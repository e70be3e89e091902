//! Measures the memory bandwidth, which limits decoding.

use std::{hint::black_box, thread, time::Instant};

/// The bytes a second at which plain loops read `memory` once.
pub fn read_rate(threads: usize, memory: &[u64]) -> f64 {
    // One word of each cache line, from four places at once, is the least work that still brings in every byte.
    let read = |part: &[u64]| {
        (0..part.len() / 4).step_by(8).map(|i| (0..4).map(|j| part[j * (part.len() / 4) + i]).sum::<u64>()).sum::<u64>()
    };
    let start = Instant::now();
    thread::scope(|scope| {
        for part in memory.chunks(memory.len().div_ceil(threads)) {
            scope.spawn(move || black_box(read(part)));
        }
    });
    size_of_val(memory) as f64 / start.elapsed().as_secs_f64()
}
