//! The kernel of sparse attention's indexer, which scores blocks of positions by their keys.

use super::pointwise::{WAYS, load, store};
use crate::simd::Simd;

/// The keys of this many blocks are stored side by side, one to a lane.
pub(crate) const INDEX_LANES: usize = WAYS;

/// One element of [`INDEX_LANES`] keys, or the scores of their blocks.
pub(crate) type IndexLanes = [f32; INDEX_LANES];

/// The sum of `relu(query · key)` over the query heads, for each key. `keys` has an entry for each element of a head.
#[inline(always)]
pub(super) fn score_blocks<S: Simd>(simd: S, queries: &[f32], keys: &[IndexLanes], scores: &mut IndexLanes) {
    /// The heads that share each load of the keys.
    const HEADS: usize = 8;
    let size = keys.len();
    let zero = simd.splat(0.0);
    for lane in (0..INDEX_LANES).step_by(S::LANES) {
        let mut total = zero;
        for queries in queries.chunks(HEADS * size) {
            // A short last run repeats its last head, whose further results are dropped.
            let count = queries.len() / size;
            let heads: [&[f32]; HEADS] = std::array::from_fn(|head| &queries[head.min(count - 1) * size..][..size]);
            let mut dots = [zero; HEADS];
            for (element, keys) in keys.iter().enumerate() {
                let keys = load(simd, &keys[lane..]);
                for head in 0..HEADS {
                    dots[head] = simd.mul_add(simd.splat(heads[head][element]), keys, dots[head]);
                }
            }
            for dot in &dots[..count] {
                total = simd.add(total, simd.max(zero, *dot));
            }
        }
        store(simd, &mut scores[lane..], total);
    }
}
