//! What a fragment (`moof`) of an MP4 says about one track.

use super::{
    mp4_boxes::{BAD_INDEX, all, find},
    mp4_chunks::PacketRun,
};
use crate::{error::AudioResult, input::be};

/// The size of a track's packets where a fragment gives none.
pub(super) struct DefaultSize {
    pub track: u64,
    pub size: u64,
}

#[derive(Default)]
pub(super) struct Fragment {
    /// Its number among the fragments of all tracks.
    pub sequence: u64,
    /// The decode time of its first packet, in the track's ticks.
    pub ticks: Option<u64>,
    pub runs: Vec<PacketRun>,
    /// The sizes of the packets in those runs that list them.
    pub sizes: Vec<u32>,
}

impl Fragment {
    /// The box is at `start`. Absolute offsets in it count from `origin`.
    pub(super) fn parse(
        moof: &[u8],
        start: u64,
        origin: u64,
        wanted: u64,
        defaults: &[DefaultSize],
    ) -> AudioResult<Self> {
        let mut this = Self { sequence: be(find(moof, "mfhd")?, 4, 4)?, ..Self::default() };
        let mut position = start;
        for traf in all(moof, "traf") {
            let tfhd = find(traf, "tfhd")?;
            let flags = be(tfhd, 1, 3)?;
            let track = be(tfhd, 4, 4)?;
            let base = match flags {
                _ if flags & 1 != 0 => origin.saturating_add(be(tfhd, 8, 8)?),
                _ if flags & 0x2_0000 != 0 => start,
                _ => position,
            };
            let default = match flags & 0x10 {
                0 => defaults.iter().find(|default| default.track == track).map_or(0, |default| default.size),
                _ => be(tfhd, 8 + 8 * (flags & 1) as usize + 4 * (flags & 0xA).count_ones() as usize, 4)?,
            };
            if let Some(tfdt) = all(traf, "tfdt").next().filter(|_| track == wanted) {
                this.ticks.get_or_insert(be(tfdt, 4, if be(tfdt, 0, 1)? == 1 { 8 } else { 4 })?);
            }
            position = base;
            for trun in all(traf, "trun") {
                let flags = be(trun, 1, 3)?;
                let count = be(trun, 4, 4)?;
                if flags & 1 != 0 {
                    position = base.saturating_add_signed((be(trun, 8, 4)? as i32).into());
                }
                let words = |mask: u64| 4 * (flags & mask).count_ones() as usize;
                let size = (flags & 0x200 == 0).then_some(default);
                if track == wanted && count > 0 {
                    this.runs.push(PacketRun { position, count, size });
                }
                if size.is_some() {
                    position = position.saturating_add(count * default);
                    continue;
                }
                for row in 0..count as usize {
                    let size = be(trun, 8 + words(5) + row * words(0xF00) + words(0x100), 4)?;
                    if track == wanted && size > super::MAX_PACKET as u64 {
                        return Err(BAD_INDEX);
                    }
                    position = position.saturating_add(size);
                    if track == wanted {
                        this.sizes.push(size as u32);
                    }
                }
            }
        }
        Ok(this)
    }
}
