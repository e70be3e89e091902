//! Locates a track's packets from the sample tables of an MP4.

use std::sync::Arc;

use super::mp4_boxes::{BAD_INDEX, find, table};
use crate::{error::AudioResult, input::be};

/// The bytes in a row of `stsc`.
const CHANGE: usize = 12;

/// Packets that are contiguous in the file.
pub(super) struct PacketRun {
    pub position: u64,
    pub count: u64,
    pub size: Option<u64>,
}

/// An iterator over the chunks that have packets. It is lazy, since a list of all runs would take eight times the
/// memory of their table.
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
    /// Fails unless the chunks have room for all `packets`. `size` is set if every packet has the same size.
    pub(super) fn new(stbl: &[u8], packets: u64, size: Option<u64>) -> AudioResult<Self> {
        let (positions, width) = match find(stbl, "stco") {
            Ok(stco) => (stco, 4),
            Err(_) => (find(stbl, "co64")?, 8),
        };
        let positions = table(positions, 4, width)?.into();
        let changes = table(find(stbl, "stsc")?, 4, CHANGE)?.into();
        let this = Self { positions, width, changes, packets_left: packets, size, ..Self::default() };
        if this.clone().map(|run| run.count).sum::<u64>() < packets { Err(BAD_INDEX) } else { Ok(this) }
    }

    /// If the next row of `stsc` applies to the chunk that was just read, consumes it and returns its packets per
    /// chunk.
    fn due_change(&mut self) -> Option<u64> {
        let [first, count] = [0, 4].map(|at| be(&self.changes, self.changes_read * CHANGE + at, 4).ok());
        first.filter(|&first| first <= self.chunks_read as u64)?;
        self.changes_read += 1;
        count
    }
}

impl Iterator for Chunks {
    type Item = PacketRun;

    fn next(&mut self) -> Option<PacketRun> {
        while self.packets_left > 0 {
            let position = be(&self.positions, self.chunks_read * self.width, self.width).ok()?;
            self.chunks_read += 1;
            while let Some(count) = self.due_change() {
                self.per_chunk = count;
            }
            let count = self.per_chunk.min(self.packets_left);
            self.packets_left -= count;
            if count > 0 {
                return Some(PacketRun { position, count, size: self.size });
            }
        }
        None
    }
}
