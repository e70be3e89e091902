//! The worker threads that all models share, and the work stealing by which they share a parallel region.
//!
//! A forward pass has hundreds of short regions. Each thread gets a run of consecutive tasks, so that it streams
//! through consecutive memory, and steals from the others when its own are done. A region waits only for tasks that
//! were begun, so a sleeping or descheduled worker delays nothing that it has not claimed. Idle workers spin briefly,
//! then park.
//!
//! A region costs O(threads) transfers of cache lines. Tasks are numbered on from region to region, so starting one
//! resets no queue and writes a single line. Each thread counts its finished tasks in a line of its own. Only the
//! caller looks at every queue, and a worker gives up stealing after a few empty ones.

use std::{
    cell::UnsafeCell,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokenmill_core::{Result, error};

/// How long a worker stays awake without work. It is long enough to cover the sampling between two steps.
const AWAKE_FOR: Duration = Duration::from_millis(2);

/// Spins between calls to `yield_now`. Yielding matters when threads outnumber cores.
const SPINS: u32 = 64;

/// A worker stops stealing once it has found this many queues in a row empty.
const MAX_FAILED_STEALS: usize = 4;

/// The stack of a thread that samples, as workers do. A grammar's logit mask may recurse deeply. Only the part that is
/// used becomes resident.
pub const STACK_BYTES: usize = 16 << 20;

/// Runs one task, given its index in the region and the index of the thread. The caller is thread 0.
pub(crate) type TaskFn<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// The current parallel region, whose tasks have the numbers `start..end`.
#[derive(Default)]
struct Region {
    start: AtomicU64,
    end: AtomicU64,
    task: UnsafeCell<Option<*const TaskFn<'static>>>,
}

#[derive(Default)]
struct ThreadState {
    /// One past the last task that was claimed from this thread's queue.
    claimed: CachePadded<AtomicU64>,
    /// How many tasks this thread has finished, in all regions.
    finished: CachePadded<AtomicU64>,
    is_parked: AtomicBool,
}

struct Shared {
    region: CachePadded<Region>,
    threads: Box<[ThreadState]>,
    /// The distance from one queue that a thread steals from to the next.
    steal_stride: usize,
    parked_count: AtomicUsize,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

// SAFETY: `Region::task` is written only while no task is unfinished, and read only by a thread that holds an
// unfinished task. The closure that it points to is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above; nothing in it belongs to one thread.
unsafe impl Send for Shared {}

/// The threads on which segments and samplers run.
pub(crate) struct Workers {
    shared: Arc<Shared>,
    /// The threads that have been started. The caller of a region holds this lock, so regions run one at a time.
    ///
    /// The standard library's mutex would let a busy model take it again and again. This one hands it to a waiting
    /// model about every millisecond.
    handles: Mutex<Vec<JoinHandle<()>>>,
}

impl Workers {
    /// `threads` counts the caller. None is started yet.
    pub fn new(threads: usize) -> Self {
        let shared = Shared {
            region: CachePadded::default(),
            threads: (0..threads).map(|_| ThreadState::default()).collect(),
            steal_stride: steal_stride(threads),
            parked_count: AtomicUsize::new(0),
            has_panicked: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        };
        Self { shared: Arc::new(shared), handles: Mutex::default() }
    }

    /// The process's pool of this size. Two busy models take turns on it, where pools of their own would fight over the
    /// cores.
    pub fn shared(threads: usize) -> Arc<Self> {
        static POOLS: Mutex<Vec<Weak<Workers>>> = Mutex::new(Vec::new());
        let mut pools = POOLS.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.iter().filter_map(Weak::upgrade).find(|pool| pool.threads() == threads).unwrap_or_else(|| {
            let pool = Arc::new(Self::new(threads));
            pools.push(Arc::downgrade(&pool));
            pool
        })
    }

    pub fn threads(&self) -> usize {
        self.shared.threads.len()
    }

    /// Starts the threads, unless they are running. Until then, the caller runs every task itself.
    pub fn start(&self) -> Result<()> {
        let threads = self.threads();
        let mut handles = self.handles.lock();
        for index in handles.len() + 1..threads {
            let shared = self.shared.clone();
            let handle = thread::Builder::new()
                .name(format!("tokenmill-{index}"))
                .stack_size(STACK_BYTES)
                .spawn(move || shared.serve(index))
                .map_err(|cause| error!(Runtime, "cannot start {threads} threads ({cause}); use fewer").public())?;
            handles.push(handle);
        }
        Ok(())
    }

    /// Calls `task` once for each index below `count`, and returns when all are done. Two calls that run at once never
    /// have the same thread index. A task must not start another region.
    pub fn run(&self, count: usize, task: &TaskFn) {
        if count <= 1 || self.threads() == 1 {
            for index in 0..count {
                task(index, 0);
            }
            return;
        }
        let handles = self.handles.lock();
        let shared = &*self.shared;
        let region = &shared.region.0;
        let start = region.end.load(Ordering::Relaxed);
        let tasks = start..start + count as u64;
        // SAFETY: only the lifetime changes. This function does not return or unwind before every task has finished.
        let task = unsafe { std::mem::transmute::<*const TaskFn<'_>, *const TaskFn<'static>>(task) };
        // SAFETY: the last region has finished, and the lock keeps out any other, so nobody reads the pointer.
        unsafe { *region.task.get() = Some(task) };
        region.start.store(tasks.start, Ordering::Relaxed);
        region.end.store(tasks.end, Ordering::Release);

        // Pairs with the fence in `wait`: either a worker sees the region, or we see that it has parked.
        fence(Ordering::SeqCst);
        if shared.parked_count.load(Ordering::Acquire) > 0 {
            for (state, handle) in shared.threads[1..].iter().zip(&*handles) {
                if state.is_parked.swap(false, Ordering::Relaxed) {
                    handle.thread().unpark();
                }
            }
        }

        shared.work(0, &tasks, usize::MAX);
        while !spin_until(|| shared.finished() == tasks.end) {}
        let has_panicked = shared.has_panicked.load(Ordering::Relaxed);
        if has_panicked {
            shared.has_panicked.store(false, Ordering::Relaxed);
        }
        drop(handles);
        assert!(!has_panicked, "a kernel panicked");
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Release);
        for handle in self.handles.lock().drain(..) {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }
}

impl Shared {
    /// The tasks that have finished, in all regions.
    fn finished(&self) -> u64 {
        self.threads.iter().map(|state| state.finished.0.load(Ordering::Acquire)).sum()
    }

    /// The tasks of a region that are in one thread's queue.
    fn queue_of(&self, thread: usize, tasks: &Range<u64>) -> Range<u64> {
        let start_of = |thread: usize| (thread as u64 * (tasks.end - tasks.start)).div_ceil(self.threads.len() as u64);
        tasks.start + start_of(thread)..tasks.start + start_of(thread + 1)
    }

    /// The loop of a worker thread.
    fn serve(&self, thread: usize) {
        let region = &self.region.0;
        while !self.is_closed.load(Ordering::Acquire) {
            let end = region.end.load(Ordering::Acquire);
            // If a later region has begun in between, this is its start, and the range is empty.
            let tasks = region.start.load(Ordering::Relaxed)..end;
            if !tasks.is_empty() && !self.queue_of(thread, &tasks).is_empty() {
                self.work(thread, &tasks, MAX_FAILED_STEALS);
            }
            self.wait(thread, end);
        }
    }

    /// Waits for a region after the one that ends at `end`. It may return sooner.
    fn wait(&self, thread: usize, end: u64) {
        let is_needed = || self.region.0.end.load(Ordering::Relaxed) != end || self.is_closed.load(Ordering::Acquire);
        let mut idle_since = None;
        while !spin_until(is_needed) {
            if idle_since.get_or_insert_with(Instant::now).elapsed() > AWAKE_FOR {
                let is_parked = &self.threads[thread].is_parked;
                is_parked.store(true, Ordering::Relaxed);
                self.parked_count.fetch_add(1, Ordering::Release);
                fence(Ordering::SeqCst);
                if !is_needed() {
                    thread::park();
                }
                self.parked_count.fetch_sub(1, Ordering::Relaxed);
                is_parked.store(false, Ordering::Relaxed);
                return;
            }
        }
    }

    /// Runs this thread's tasks, then steals others, until it has seen every queue or too many empty ones in a row.
    fn work(&self, thread: usize, tasks: &Range<u64>, max_failed_steals: usize) {
        let mut done = 0;
        let mut failed_steals = 0;
        let mut victim = thread;
        for _ in 0..self.threads.len() {
            let queue = self.queue_of(victim, tasks);
            let done_before = done;
            while let Some(number) = self.claim(victim, &queue) {
                // SAFETY: the claim makes us the holder of an unfinished task, so the region stays as `run` wrote it
                // before it published that task, and its closure stays alive, until we report below.
                let task = unsafe { (*self.region.0.task.get()).map(|task| &*task) };
                let index = (number - tasks.start) as usize;
                if catch_unwind(AssertUnwindSafe(|| task.map(|task| task(index, thread)))).is_err() {
                    self.has_panicked.store(true, Ordering::Relaxed);
                }
                done += 1;
            }
            failed_steals = if done > done_before { 0 } else { failed_steals + 1 };
            if failed_steals >= max_failed_steals {
                break;
            }
            victim = (victim + self.steal_stride) % self.threads.len();
        }
        if done > 0 {
            self.threads[thread].finished.0.fetch_add(done, Ordering::Release);
        }
    }

    /// Claims the next task of a thread's queue. If the region is over, all its numbers have been claimed.
    fn claim(&self, thread: usize, queue: &Range<u64>) -> Option<u64> {
        if queue.is_empty() {
            return None;
        }
        let advance = |claimed: u64| (claimed < queue.end).then(|| claimed.max(queue.start) + 1);
        let claimed = self.threads[thread].claimed.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance);
        claimed.ok().map(|claimed| claimed.max(queue.start))
    }
}

/// A stride that visits every queue, and whose first few steps land far apart. Neighbouring queues tend to be equally
/// full, since their tasks are alike and their cores are of one kind.
fn steal_stride(threads: usize) -> usize {
    let is_coprime = |stride: &usize| (2..=*stride).all(|n| !stride.is_multiple_of(n) || !threads.is_multiple_of(n));
    ((3 * threads / 8).max(1)..).find(is_coprime).unwrap_or(1)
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
    use std::sync::Barrier;

    use super::*;

    fn started(threads: usize) -> Workers {
        let workers = Workers::new(threads);
        workers.start().unwrap();
        workers
    }

    fn assert_each_task_runs_once(workers: &Workers, count: usize) {
        let runs = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
        let is_busy = Vec::from_iter((0..workers.threads()).map(|_| AtomicBool::new(false)));
        workers.run(count, &|task, thread| {
            assert!(!is_busy[thread].swap(true, Ordering::Relaxed));
            runs[task].fetch_add(1, Ordering::Relaxed);
            is_busy[thread].store(false, Ordering::Relaxed);
        });
        assert!(runs.iter().all(|runs| runs.load(Ordering::Relaxed) == 1));
    }

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 3, 8, 12, 64] {
            for workers in [Workers::new(threads), started(threads)] {
                for round in 0..2000 {
                    assert_each_task_runs_once(&workers, round % 137);
                }
            }
        }
    }

    #[test]
    fn callers_on_several_threads_take_turns() {
        let workers = started(3);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..500).for_each(|round| assert_each_task_runs_once(&workers, round % 9)));
            }
        });
    }

    #[test]
    fn a_pool_is_shared_while_it_is_in_use() {
        let pool = Workers::shared(37);
        assert!(Arc::ptr_eq(&pool, &Workers::shared(37)));
        assert_eq!(Workers::shared(38).threads(), 38);
        assert_eq!(Arc::strong_count(&pool), 1);
    }

    #[test]
    fn idle_workers_park_and_are_woken() {
        let workers = started(64);
        while workers.shared.parked_count.load(Ordering::Relaxed) < 63 {
            thread::sleep(AWAKE_FOR);
        }
        // The barrier opens only if every thread holds a task at once.
        let barrier = Barrier::new(64);
        workers.run(64, &|_, _| _ = barrier.wait());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_workers() {
        let workers = started(2);
        assert!(catch_unwind(AssertUnwindSafe(|| workers.run(8, &|task, _| assert_ne!(task, 7)))).is_err());
        assert_each_task_runs_once(&workers, 9);
    }
}
