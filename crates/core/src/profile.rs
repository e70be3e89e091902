//! What a runner measures about its ops.

use std::time::Duration;

/// The name of the profile entry for a GPU's overhead. It counts the submissions, the bytes uploaded and read back, and
/// the time that belongs to no op.
pub const TRANSFERS: &str = "to the GPU and back";

/// The time spent in all the ops of one name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpTime {
    /// The name, such as `attention`.
    pub name: &'static str,
    /// How often such an op ran.
    pub calls: u64,
    /// Their total time.
    pub time: Duration,
    /// How many of the calls were dispatches on a GPU.
    pub dispatches: u64,
    /// On a GPU, the bytes of weights and KV cache that the ops read, or the bytes uploaded and read back. On other
    /// devices it is 0.
    pub bytes: u64,
    /// On the CPU, the parallel regions of these ops, if the model was loaded for profiling.
    pub regions: Vec<RegionTime>,
}

impl OpTime {
    /// An entry with no calls yet.
    pub fn new(name: &'static str) -> Self {
        Self { name, calls: 0, time: Duration::ZERO, dispatches: 0, bytes: 0, regions: Vec::new() }
    }
}

/// The parallel regions of one name within an op on the CPU, such as its GEMM. Each figure is a sum over the regions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionTime {
    /// The name, such as `GEMM`.
    pub name: &'static str,
    /// How many regions ran.
    pub regions: u64,
    /// How many tasks they were cut into.
    pub tasks: u64,
    /// The time that passed while they ran. The rest of the op's time is serial.
    pub elapsed: Duration,
    /// The time of all their tasks.
    pub work: Duration,
    /// The time of each region's longest task.
    pub longest_task: Duration,
    /// The least time in which the model's number of threads could run these tasks, each on a core of its own.
    pub least_time: Duration,
}

impl RegionTime {
    /// An entry with no regions yet.
    pub fn new(name: &'static str) -> Self {
        let zero = Duration::ZERO;
        Self { name, regions: 0, tasks: 0, elapsed: zero, work: zero, longest_task: zero, least_time: zero }
    }
}

/// Sums the entries that have the same name.
pub fn merge_profiles(ops: impl IntoIterator<Item = OpTime>) -> Vec<OpTime> {
    let mut sums: Vec<OpTime> = Vec::new();
    for op in ops {
        match sums.iter_mut().find(|sum| sum.name == op.name) {
            Some(sum) => {
                sum.calls += op.calls;
                sum.time += op.time;
                sum.dispatches += op.dispatches;
                sum.bytes += op.bytes;
            }
            None => sums.push(op),
        }
    }
    sums
}
