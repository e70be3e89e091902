//! Decides which weights stay in memory when they do not all fit.

use std::collections::HashSet;

use tokenmill_core::{Identity, Op, Weight};

use super::pack::PackedMatrix;

/// A matrix with over one part in this many of the dense weights, such as the output's, is too large to take its turn.
const LARGE_SHARE: usize = 8;

pub(crate) struct Residency {
    streamed: HashSet<Identity>,
    /// The share of each mixture's experts that there is room for.
    expert_share: f64,
}

impl Residency {
    /// Every token reads all the dense weights and only some experts, so the dense ones come first. Those that stay are
    /// spread evenly, which lets the disk work while they are multiplied.
    pub fn choose<'a>(ops: impl Iterator<Item = &'a Op>, mut room: usize) -> Self {
        let (mut dense, mut experts, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for op in ops {
            let list = if matches!(op, Op::Experts { .. }) { &mut experts } else { &mut dense };
            let weights =
                op.linear_weights().into_iter().map(|map| &map.weight).filter(|weight| seen.insert(weight.identity()));
            list.extend(weights.map(|weight| (weight.identity(), PackedMatrix::new(weight, 0).end())));
        }
        let total = |list: &[(Identity, usize)]| list.iter().map(|&(_, size)| size).sum::<usize>();
        let (dense_bytes, expert_bytes) = (total(&dense), total(&experts));
        if dense_bytes + expert_bytes <= room {
            return Self { streamed: HashSet::new(), expert_share: 1.0 };
        }

        let take = |size: usize, room: &mut usize| room.checked_sub(size).map(|left| *room = left).is_some();
        dense.retain(|&(_, size)| !(size > dense_bytes / LARGE_SHARE && take(size, &mut room)));
        let (share, mut credit) = (room as f64 / total(&dense).max(1) as f64, 0.0);
        dense.retain(|&(_, size)| {
            credit += share * size as f64;
            let stays = credit >= size as f64 && take(size, &mut room);
            credit -= if stays { size as f64 } else { 0.0 };
            !stays
        });
        dense.retain(|&(_, size)| !take(size, &mut room));
        let streamed = dense.into_iter().chain(experts).map(|(identity, _)| identity).collect();
        Self { streamed, expert_share: room as f64 / expert_bytes.max(1) as f64 }
    }

    pub fn is_streamed(&self, weight: &Weight) -> bool {
        self.streamed.contains(&weight.identity())
    }

    /// The memory for a mixture whose experts take so much in all.
    pub fn room_for_experts(&self, bytes: usize) -> usize {
        (bytes as f64 * self.expert_share) as usize
    }
}
