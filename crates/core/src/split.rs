//! Splits a plan in two, so that each part can go to a device of its own.

use std::collections::HashSet;

use crate::{Op, Plan, Rows, Stage, Value};

const NAME: &str = "between devices";

impl Plan {
    /// The stages before `at` as a plan of one stage, and the others as one whose first stage has no ops and stands for
    /// that. `at` must be a layer.
    ///
    /// All that the later stages read of the earlier travels side by side in one value. That includes the keys and values
    /// of any cache that they share, of which the second plan keeps a copy.
    pub fn split(&self, at: usize) -> [Self; 2] {
        let later = at..self.stages.len();
        let mut front: Vec<_> = self.ops(0..at).cloned().collect();
        let mut back: Vec<_> = self.borrowed_caches(at).into_iter().chain(self.ops(later).cloned()).collect();
        let read: HashSet<Value> = back.iter().flat_map(|(_, op)| op.inputs()).collect();
        let (mut unpacking, mut carried) = (Vec::new(), Vec::new());
        for (name, op) in &front {
            match op {
                Op::InputEmbeds { output } if read.contains(output) => unpacking.push((*name, op.clone())),
                _ => carried.extend(op.outputs().into_iter().filter(|value| read.contains(value))),
            }
        }

        let mut plan = Self { stages: Vec::new(), ..self.clone() };
        let join = |left: Value, right: Value| {
            let output = plan.value(Rows::All, plan.shape(left).width + plan.shape(right).width);
            front.push((NAME, Op::Join { inputs: [left, right], output }));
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

    /// The ops that fill the caches which the stages from `at` on read, and only earlier stages write.
    fn borrowed_caches(&self, at: usize) -> Vec<(&'static str, Op)> {
        let (later, mut filled) = (at..self.stages.len(), HashSet::new());
        let borrow = |(_, op): &(&str, Op)| {
            let (cache, stored) = op.cache().filter(|(cache, _)| filled.insert(*cache))?;
            let lent = self.ops(0..at).filter_map(|(_, op)| op.cache().filter(|lent| lent.0 == cache)?.1).last();
            lent.filter(|_| stored.is_none()).map(|stored| (NAME, Op::KvWrite { stored, cache }))
        };
        self.ops(later.clone()).chain(self.draft_ops(&later)).filter_map(borrow).collect()
    }
}
