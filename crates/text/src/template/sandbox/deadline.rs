//! Limits the CPU time of a rendering. Time in which the process is suspended, or waits for a core, does not count.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use cpu_time::ThreadTime;

/// A limit on the CPU time of the thread that created it. It must be polled on that thread.
pub(super) struct Deadline {
    limit: Duration,
    started: Instant,
    /// The thread's CPU time at the start, if the system can tell.
    cpu_at_start: Option<Duration>,
    /// Reading the CPU time is a system call, so it is put off until the limit could have been reached.
    earliest_end: Mutex<Instant>,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        let started = Instant::now();
        Self { limit, started, cpu_at_start: thread_cpu_time(), earliest_end: Mutex::new(started + limit) }
    }

    pub fn has_passed(&self) -> bool {
        let now = Instant::now();
        let mut earliest_end = self.earliest_end.lock().unwrap_or_else(PoisonError::into_inner);
        if now < *earliest_end {
            return false;
        }
        let left = self.limit.saturating_sub(self.used());
        *earliest_end = now + left;
        left.is_zero()
    }

    /// On a system with no CPU clock for threads, wall time still stops a runaway template.
    fn used(&self) -> Duration {
        match (self.cpu_at_start, thread_cpu_time()) {
            (Some(start), Some(now)) => now.saturating_sub(start),
            _ => self.started.elapsed(),
        }
    }
}

fn thread_cpu_time() -> Option<Duration> {
    ThreadTime::try_now().ok().map(|time| time.as_duration())
}
