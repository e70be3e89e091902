//! [`ThreadPool`]: one segment's use of the device's [`Workers`], with its own scratch memory for each thread.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokenmill_core::{RegionTime, Result};

use super::{buffer::Buffer, workers::Workers};
use crate::kernels::SharedSlice;

/// Elementwise ops give each task at least this many floats, since less is not worth handing to another thread.
pub(crate) const MIN_TASK_FLOATS: usize = 8192;

/// Where work can be cut finely, it is cut into this many tasks for each thread, so that they all end at about the same
/// time.
const TASKS_PER_THREAD: usize = 4;

pub(crate) struct ThreadPool {
    workers: Arc<Workers>,
    /// The number of threads that work is cut for. While profiling, it may be more than there are workers.
    threads: usize,
    /// One buffer for each worker.
    scratch: Vec<Buffer<f32>>,
    /// While profiling, the regions that have run since [`Self::report_regions`].
    regions: Option<Vec<RegionTime>>,
}

impl ThreadPool {
    /// Starts the workers. Each gets `scratch` floats.
    pub fn new(workers: Arc<Workers>, scratch: usize) -> Result<Self> {
        workers.start()?;
        let threads = workers.threads();
        let scratch = (0..threads).map(|_| Buffer::new(scratch)).collect::<Result<_>>()?;
        Ok(Self { workers, threads, scratch, regions: None })
    }

    /// Times every task, and has work cut as it would be for this many threads.
    pub fn profile_for(&mut self, threads: usize) {
        self.threads = threads;
        self.regions = Some(Vec::new());
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Into how many parts each of these tasks should be cut, to keep every thread busy.
    pub fn parts_wanted(&self, tasks: usize) -> usize {
        if self.threads == 1 { 1 } else { (TASKS_PER_THREAD * self.threads).div_ceil(tasks.max(1)) }
    }

    /// Runs a parallel region: calls `task` once for each index below `count`, with the thread's scratch memory. `name`
    /// is for the profile.
    pub fn run(&mut self, name: &'static str, count: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let scratch = SharedSlice::new(&mut self.scratch);
        // SAFETY: tasks that run at once have different thread indices.
        let task = |index, thread| task(index, &mut unsafe { scratch.part(thread..thread + 1) }[0]);
        match &mut self.regions {
            Some(regions) if count > 0 => regions.push(time_region(&self.workers, name, count, self.threads, &task)),
            _ => self.workers.run(count, &task),
        }
    }

    /// Cuts `output` into pieces of `len` items, and calls `task` with each piece's start, the piece, and scratch
    /// memory.
    pub fn run_pieces<T: Send>(
        &mut self,
        name: &'static str,
        output: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T], &mut [f32]) + Sync,
    ) {
        let total = output.len();
        let output = SharedSlice::new(output);
        self.run(name, total.div_ceil(len), |piece, scratch| {
            // SAFETY: each task has a different piece.
            task(piece * len, unsafe { output.part(piece * len..total.min((piece + 1) * len)) }, scratch);
        });
    }

    /// Adds the regions that were timed since the last call to the totals of their names.
    pub fn report_regions(&mut self, totals: &mut Vec<RegionTime>) {
        for region in self.regions.iter_mut().flat_map(|regions| regions.drain(..)) {
            let index = totals.iter().position(|total| total.name == region.name).unwrap_or_else(|| {
                totals.push(RegionTime::new(region.name));
                totals.len() - 1
            });
            let total = &mut totals[index];
            total.regions += region.regions;
            total.tasks += region.tasks;
            total.elapsed += region.elapsed;
            total.work += region.work;
            total.longest_task += region.longest_task;
            total.least_time += region.least_time;
        }
    }
}

/// Runs a region while timing each task, and works out the least time that it could take on `threads` threads.
#[cold]
fn time_region(
    workers: &Workers,
    name: &'static str,
    count: usize,
    threads: usize,
    task: &(dyn Fn(usize, usize) + Sync),
) -> RegionTime {
    let started = Instant::now();
    let times = Vec::from_iter((0..count).map(|_| Mutex::new(Duration::ZERO)));
    workers.run(count, &|index, thread| {
        let started = Instant::now();
        task(index, thread);
        *times[index].lock().unwrap_or_else(PoisonError::into_inner) = started.elapsed();
    });
    let times = times.into_iter().map(|time| time.into_inner().unwrap_or_else(PoisonError::into_inner));
    let mut region = describe_region(name, &mut Vec::from_iter(times), threads);
    region.elapsed = started.elapsed();
    region
}

fn describe_region(name: &'static str, times: &mut [Duration], threads: usize) -> RegionTime {
    times.sort_unstable();
    let mut region = RegionTime::new(name);
    region.regions = 1;
    region.tasks = times.len() as u64;
    region.work = times.iter().sum();
    region.longest_task = times.last().copied().unwrap_or_default();
    // Some thread runs at least this many tasks, and at best they are the shortest.
    let busiest_thread = times[..times.len().div_ceil(threads)].iter().sum();
    region.least_time = (region.work / threads as u32).max(region.longest_task).max(busiest_thread);
    region
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_time_is_set_by_the_work_the_longest_task_or_the_rounds() {
        let least = |millis: &[u64], threads| {
            let mut times = Vec::from_iter(millis.iter().copied().map(Duration::from_millis));
            describe_region("test", &mut times, threads).least_time.as_millis()
        };
        assert_eq!(least(&[1, 3, 3, 1], 2), 4);
        assert_eq!(least(&[1, 9, 1, 1], 2), 9);
        assert_eq!(least(&[5; 5], 4), 10);
    }
}
