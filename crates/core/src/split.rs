//! Splits a plan in two at a layer, so that each half can run on a different device, as in partial GPU offload.

use std::collections::HashSet;

use crate::{Op, Plan, Rows, Stage, Value};

/// The profile name of the ops that carry values from one half to the other.
const NAME: &str = "between devices";

impl Plan {
    /// Splits the plan before stage `at`, which must be a layer. The first plan has the earlier stages, merged into
    /// one. The second has the rest, after an empty first stage whose output is the first plan's output.
    ///
    /// Everything that the later stages read from the earlier ones is concatenated into that one value. This includes
    /// the keys and values of any KV cache that both halves use, of which the second plan keeps its own copy.
    pub fn split(&self, at: usize) -> [Self; 2] {
        let later = at..self.stages.len();
        let mut front: Vec<_> = self.ops(0..at).cloned().collect();
        let mut back: Vec<_> = self.shared_kv_writes(at).into_iter().chain(self.ops(later).cloned()).collect();
        let read: HashSet<Value> = back.iter().flat_map(|(_, op)| op.inputs()).collect();
        let mut unpacking = Vec::new();
        let mut carried = Vec::new();
        for (name, op) in &front {
            match op {
                // Both devices get the batch, so its input embeddings need not be carried across.
                Op::InputEmbeds { output } if read.contains(output) => unpacking.push((*name, op.clone())),
                _ => carried.extend(op.outputs().into_iter().filter(|value| read.contains(value))),
            }
        }

        let mut plan = Self { stages: Vec::new(), ..self.clone() };
        let join = |left: Value, right: Value| {
            let output = plan.value(Rows::All, plan.shape(left).width + plan.shape(right).width);
            front.push((NAME, Op::Concat { inputs: [left, right], output }));
            output
        };
        let joined = carried.iter().copied().reduce(join).unwrap_or(self.stages[at - 1].output);
        let mut start = 0;
        for &output in carried.iter().filter(|&&value| value != joined) {
            unpacking.push((NAME, Op::SelectColumns { input: joined, start, output }));
            start += self.shape(output).width;
        }
        back.splice(..0, unpacking);
        let output = self.stages[self.stages.len() - 1].output;
        [
            Self { stages: vec![Stage { ops: front, output: joined }], draft_head: None, ..plan.clone() },
            Self { stages: vec![Stage { ops: Vec::new(), output: joined }, Stage { ops: back, output }], ..plan },
        ]
    }

    /// The ops that fill the second half's copy of each KV cache that the stages from `at` on read, but that only
    /// earlier stages write.
    fn shared_kv_writes(&self, at: usize) -> Vec<(&'static str, Op)> {
        let later = at..self.stages.len();
        let mut seen = HashSet::new();
        let mut writes = Vec::new();
        for (_, op) in self.ops(later.clone()).chain(self.draft_ops(&later)) {
            let Some((cache, new_kv)) = op.cache() else { continue };
            let is_first_use = seen.insert(cache);
            if !is_first_use || new_kv.is_some() {
                continue;
            }
            let earlier_uses = self.ops(0..at).filter_map(|(_, op)| op.cache()).filter(|&(index, _)| index == cache);
            if let Some(new_kv) = earlier_uses.filter_map(|(_, new_kv)| new_kv).last() {
                writes.push((NAME, Op::KvWrite { new_kv, cache }));
            }
        }
        writes
    }
}
