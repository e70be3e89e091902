//! Where the index of an MP4 says that a track's packets lie.

use std::sync::Arc;

use super::mp4_boxes::{BAD_INDEX, find, table};
use crate::{fault::Outcome, input::be};

/// The bytes in a row of `stsc`.
const CHANGE: usize = 12;

/// Packets that lie end to end.
pub(super) struct Run {
    pub position: u64,
    pub count: u64,
    pub size: Option<u64>,
}

/// A run for each chunk that has packets. They are made one at a time, since together they take eight times their table.
#[derive(Clone, Default)]
pub(super) struct Chunks {
    /// Where each chunk starts, in `width` bytes.
    positions: Arc<[u8]>,
    width: usize,
    /// The chunks at which `per_chunk` changes, and to what.
    changes: Arc<[u8]>,
    per_chunk: u64,
    /// How many rows of the two tables have been read.
    chunks_read: usize,
    changes_read: usize,
    packets_left: u64,
    size: Option<u64>,
}

impl Chunks {
    /// The chunks must have room for all `packets`, which have one `size` or else are listed.
    pub(super) fn new(stbl: &[u8], packets: u64, size: Option<u64>) -> Outcome<Self> {
        let (positions, width) = match find(stbl, "stco") {
            Ok(stco) => (stco, 4),
            Err(_) => (find(stbl, "co64")?, 8),
        };
        let (positions, changes) = (table(positions, 4, width)?.into(), table(find(stbl, "stsc")?, 4, CHANGE)?.into());
        let this = Self { positions, width, changes, packets_left: packets, size, ..Self::default() };
        if this.clone().map(|run| run.count).sum::<u64>() < packets { Err(BAD_INDEX) } else { Ok(this) }
    }

    /// Moves past the next change if it holds for the chunk that was just read, and gives its count.
    fn due_change(&mut self) -> Option<u64> {
        let [first, count] = [0, 4].map(|at| be(&self.changes, self.changes_read * CHANGE + at, 4).ok());
        first.filter(|&first| first <= self.chunks_read as u64)?;
        self.changes_read += 1;
        count
    }
}

impl Iterator for Chunks {
    type Item = Run;

    fn next(&mut self) -> Option<Run> {
        while self.packets_left > 0 {
            let position = be(&self.positions, self.chunks_read * self.width, self.width).ok()?;
            self.chunks_read += 1;
            while let Some(count) = self.due_change() {
                self.per_chunk = count;
            }
            let count = self.per_chunk.min(self.packets_left);
            self.packets_left -= count;
            if count > 0 {
                return Some(Run { position, count, size: self.size });
            }
        }
        None
    }
}
