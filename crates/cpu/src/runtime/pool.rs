//! A work-stealing thread pool for the hundreds of short parallel regions in one forward pass.
//!
//! Each thread gets a run of consecutive tasks, so that it streams through consecutive memory, and steals from the
//! others when its own are done. A region waits only for tasks that were begun, so a sleeping or descheduled worker
//! delays nothing that it has not claimed. Idle workers spin briefly, then park.

use std::{
    cell::UnsafeCell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering, fence},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tokenmill_core::{Result, error};

use super::buffer::Buffer;
use crate::kernels::SharedSlice;

/// Elementwise ops give each task at least this many floats, since less is not worth handing to another thread.
pub(crate) const MIN_TASK_FLOATS: usize = 8192;

/// How long a worker stays awake without work. It is long enough to cover the sampling between two steps.
const AWAKE_FOR: Duration = Duration::from_millis(2);

/// Spins between calls to `yield_now`. Yielding matters when threads outnumber cores.
const SPINS: u32 = 64;

/// Runs one task, given its number and the thread's scratch memory.
type TaskFn<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

/// One parallel region: a function, and the number of tasks to call it for.
#[derive(Clone, Copy)]
struct Region {
    task: *const TaskFn<'static>,
    count: usize,
}

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

#[derive(Default)]
struct WorkerQueue {
    /// The tasks of this thread's run that nobody has claimed. Failed claims take it below zero.
    unclaimed: AtomicIsize,
    parked: AtomicBool,
}

struct PoolState {
    region: UnsafeCell<Option<Region>>,
    queues: Box<[CachePadded<WorkerQueue>]>,
    unfinished: CachePadded<AtomicUsize>,
    panicked: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `region` is written only while no task is unfinished, and read only by a thread that holds an unfinished
// task. The closure that it points to is `Sync`.
unsafe impl Sync for PoolState {}
// SAFETY: as above; nothing in the state belongs to one thread.
unsafe impl Send for PoolState {}

pub(crate) struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    scratch: Buffer<f32>,
}

impl ThreadPool {
    /// `threads` counts the caller. Each thread gets `scratch` floats.
    pub fn new(threads: usize, scratch: usize) -> Result<Self> {
        let state = Arc::new(PoolState {
            region: UnsafeCell::new(None),
            queues: (0..threads).map(|_| CachePadded::default()).collect(),
            unfinished: CachePadded::default(),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { state, workers: Vec::new(), scratch: Buffer::new(scratch)? };
        for queue in 1..threads {
            let state = pool.state.clone();
            let mut scratch = Buffer::new(scratch)?;
            let worker = thread::Builder::new()
                .name(format!("tokenmill-{queue}"))
                .spawn(move || state.serve(queue, &mut scratch))
                .map_err(|cause| error!(Runtime, "cannot start {threads} threads ({cause}); use fewer").public())?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.state.queues.len()
    }

    /// Calls `task` once for each number below `count`, and returns when all are done.
    pub fn run(&mut self, count: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        if count <= 1 || self.workers.is_empty() {
            for index in 0..count {
                task(index, &mut self.scratch);
            }
            return;
        }
        let state = &*self.state;
        // SAFETY: only the lifetime changes. This function does not return or unwind before every task has finished.
        let task = unsafe { std::mem::transmute::<*const TaskFn<'_>, *const TaskFn<'static>>(&task) };
        // SAFETY: the last region has finished, and `&mut self` keeps out any other, so nobody reads `region`.
        unsafe { *state.region.get() = Some(Region { task, count }) };
        state.unfinished.0.store(count, Ordering::Relaxed);
        for (index, queue) in state.queues.iter().enumerate() {
            let len = state.run_start(index + 1, count) - state.run_start(index, count);
            queue.0.unclaimed.store(len as isize, Ordering::Release);
        }
        // Pairs with the fence in `serve`: either a worker sees its tasks, or we see that it has parked.
        fence(Ordering::SeqCst);
        for (queue, worker) in state.queues[1..].iter().zip(&self.workers) {
            if queue.0.parked.load(Ordering::Relaxed) && queue.0.parked.swap(false, Ordering::Relaxed) {
                worker.thread().unpark();
            }
        }
        state.work(0, &mut self.scratch);
        while !spin_until(|| state.unfinished.0.load(Ordering::Acquire) == 0) {}
        assert!(!state.panicked.swap(false, Ordering::Relaxed), "a kernel panicked");
    }

    /// Cuts `output` into pieces of `len` items, and calls `task` with each piece's start, the piece, and scratch
    /// memory.
    pub fn run_pieces<T: Send>(
        &mut self,
        output: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T], &mut [f32]) + Sync,
    ) {
        let total = output.len();
        let output = SharedSlice::new(output);
        self.run(total.div_ceil(len), |piece, scratch| {
            // SAFETY: each task has a different piece.
            task(piece * len, unsafe { output.part(piece * len..total.min((piece + 1) * len)) }, scratch);
        });
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.closed.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl PoolState {
    /// The first of the `count` tasks that goes to a queue.
    fn run_start(&self, queue: usize, count: usize) -> usize {
        (queue * count).div_ceil(self.queues.len())
    }

    /// The loop of a worker thread.
    fn serve(&self, index: usize, scratch: &mut [f32]) {
        let queue = &self.queues[index].0;
        let is_needed = || queue.unclaimed.load(Ordering::Relaxed) > 0 || self.closed.load(Ordering::Acquire);
        while !self.closed.load(Ordering::Acquire) {
            self.work(index, scratch);
            let mut idle_since = None;
            while !spin_until(is_needed) {
                if idle_since.get_or_insert_with(Instant::now).elapsed() > AWAKE_FOR {
                    queue.parked.store(true, Ordering::Relaxed);
                    fence(Ordering::SeqCst);
                    if !is_needed() {
                        thread::park();
                    }
                    queue.parked.store(false, Ordering::Relaxed);
                    break;
                }
            }
        }
    }

    /// Runs this thread's tasks, then steals any that others have not claimed.
    fn work(&self, home: usize, scratch: &mut [f32]) {
        let mut done = 0;
        for index in (home..self.queues.len()).chain(0..home) {
            let unclaimed = &self.queues[index].0.unclaimed;
            while unclaimed.load(Ordering::Relaxed) > 0 {
                let Ok(left @ 1..) = usize::try_from(unclaimed.fetch_sub(1, Ordering::Acquire)) else { break };
                // SAFETY: the claim makes us the holder of an unfinished task, so the region stays as `run` wrote it
                // before queueing that task, and its closure stays alive, until we report below.
                let region = unsafe { (*self.region.get()).map(|region| (&*region.task, region.count)) };
                if let Some((task, count)) = region {
                    let number = self.run_start(index + 1, count) - left;
                    if catch_unwind(AssertUnwindSafe(|| task(number, scratch))).is_err() {
                        self.panicked.store(true, Ordering::Relaxed);
                    }
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Ordering::Release);
        }
    }
}

/// Spins for a moment. If the condition still fails, yields to another thread and returns false.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if condition() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 3, 8] {
            let mut pool = ThreadPool::new(threads, 0).unwrap();
            for round in 0..2000 {
                let counts: Vec<_> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
                pool.run(counts.len(), |task, _| _ = counts[task].fetch_add(1, Ordering::Relaxed));
                assert!(counts.iter().all(|count| count.load(Ordering::Relaxed) == 1));
            }
        }
    }

    #[test]
    fn idle_workers_park_and_are_woken() {
        let mut pool = ThreadPool::new(3, 0).unwrap();
        while !pool.state.queues[1..].iter().all(|queue| queue.0.parked.load(Ordering::Relaxed)) {
            thread::sleep(AWAKE_FOR);
        }
        // The barrier opens only if three threads hold a task at once.
        let barrier = std::sync::Barrier::new(3);
        pool.run(3, |_, _| _ = barrier.wait());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let mut pool = ThreadPool::new(2, 0).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |task, _| assert_ne!(task, 7)))).is_err());
        let mut values = [0; 9];
        pool.run_pieces(&mut values, 4, |start, piece, _| piece.fill(start));
        assert_eq!(values, [0, 0, 0, 0, 4, 4, 4, 4, 8]);
    }
}
