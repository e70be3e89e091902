//! Decides which weights stay in memory when they do not all fit.

use std::collections::HashSet;

use tokenmill_core::{Op, Weight, WeightId};

use super::pack::{IntegerGemms, PackedMatrix};

/// A matrix with more than `1 / LARGE_SHARE` of the dense weights, such as the LM head, is too large to be spread
/// evenly among the others. It is kept first, if it fits.
const LARGE_SHARE: usize = 8;

pub(crate) struct Residency {
    streamed: HashSet<WeightId>,
    /// The fraction of each MoE layer's experts that fits in memory.
    expert_share: f64,
}

/// A weight and its packed size.
struct Candidate {
    identity: WeightId,
    bytes: usize,
}

fn total_bytes(weights: &[Candidate]) -> usize {
    weights.iter().map(|weight| weight.bytes).sum()
}

/// Takes `bytes` from the budget if they fit, and says whether they did.
fn try_take(budget: &mut usize, bytes: usize) -> bool {
    let fits = bytes <= *budget;
    if fits {
        *budget -= bytes;
    }
    fits
}

impl Residency {
    /// Chooses the weights to keep within `budget` bytes.
    ///
    /// Every token reads all the dense weights but only some experts, so the dense ones have priority. The resident
    /// ones are spread evenly through the model, so that the disk can read ahead while they are multiplied.
    pub fn choose<'a>(ops: impl Iterator<Item = &'a Op>, gemms: IntegerGemms, mut budget: usize) -> Self {
        let mut dense = Vec::new();
        let mut experts = Vec::new();
        let mut seen = HashSet::new();
        for op in ops {
            let list = if matches!(op, Op::Moe { .. }) { &mut experts } else { &mut dense };
            for linear in op.linear_weights() {
                let identity = linear.weight.identity();
                if seen.insert(linear.weight.identity()) {
                    let bytes = PackedMatrix::of_op(op, &linear.weight, gemms).end();
                    list.push(Candidate { identity, bytes });
                }
            }
        }
        let dense_bytes = total_bytes(&dense);
        let expert_bytes = total_bytes(&experts);
        if dense_bytes + expert_bytes <= budget {
            return Self { streamed: HashSet::new(), expert_share: 1.0 };
        }

        // Each pass removes from `dense` the weights that it makes resident. The large matrices go first.
        dense.retain(|weight| !(weight.bytes > dense_bytes / LARGE_SHARE && try_take(&mut budget, weight.bytes)));

        // Then an even share of the rest: each weight earns credit, and stays if there is enough to pay for it.
        let share = budget as f64 / total_bytes(&dense).max(1) as f64;
        let mut credit = 0.0;
        dense.retain(|weight| {
            let cost = weight.bytes as f64;
            credit += share * cost;
            let is_resident = credit >= cost && try_take(&mut budget, weight.bytes);
            if is_resident {
                credit -= cost;
            }
            !is_resident
        });

        // Then whatever still fits.
        dense.retain(|weight| !try_take(&mut budget, weight.bytes));

        let streamed = dense.into_iter().chain(experts).map(|weight| weight.identity).collect();
        Self { streamed, expert_share: budget as f64 / expert_bytes.max(1) as f64 }
    }

    pub fn is_streamed(&self, weight: &Weight) -> bool {
        self.streamed.contains(&weight.identity())
    }

    /// The size of the expert cache for a MoE layer whose experts take `bytes` in all.
    pub fn budget_for_experts(&self, bytes: usize) -> usize {
        (bytes as f64 * self.expert_share) as usize
    }
}
