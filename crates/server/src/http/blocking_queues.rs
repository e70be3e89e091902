//! Runs parsing, templates, tokenizing and grammars off the network thread, so that no kind of request starves another.
//!
//! Each route has a queue for each size class of body, and a request waits only for those in its own queue. A request
//! whose client disconnects while it waits is never started.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use tokio::sync::Semaphore;

use crate::error::{ApiError, Result};

struct SizeClass {
    max_bytes: usize,
    /// How many bodies of this class one route works on at once.
    concurrency: usize,
}

const SIZE_CLASSES: [SizeClass; 3] = [
    SizeClass { max_bytes: 16 << 10, concurrency: 4 },
    SizeClass { max_bytes: 256 << 10, concurrency: 2 },
    SizeClass { max_bytes: usize::MAX, concurrency: 1 },
];

/// Work on a large body takes many times its size in memory, so all routes together run only this many at once.
const LARGE_BODIES: usize = 2;

/// The queues of one route.
#[derive(Clone)]
pub struct BlockingQueues {
    own: [Arc<Semaphore>; SIZE_CLASSES.len()],
    large_bodies: Arc<Semaphore>,
}

impl BlockingQueues {
    pub fn new() -> Self {
        Self::sharing(Arc::new(Semaphore::new(LARGE_BODIES)))
    }

    /// The queues for another route, which share the limit on large bodies with these.
    pub fn sibling(&self) -> Self {
        Self::sharing(self.large_bodies.clone())
    }

    fn sharing(large_bodies: Arc<Semaphore>) -> Self {
        Self { own: SIZE_CLASSES.map(|class| Arc::new(Semaphore::new(class.concurrency))), large_bodies }
    }

    /// Does the work for a body of `size` bytes on another thread.
    pub async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let class = SIZE_CLASSES.iter().take_while(|class| size > class.max_bytes).count();
        let mut permits = vec![self.own[class].clone().acquire_owned().await];
        if class == SIZE_CLASSES.len() - 1 {
            permits.push(self.large_bodies.clone().acquire_owned().await);
        }
        // The permits go with the work, which may outlast this future.
        let running = tokio::task::spawn_blocking(move || {
            let result = work();
            drop(permits);
            result
        });
        running.await.map_err(|_| ApiError::panicked())?
    }
}

/// Sets its flag when it is dropped, which tells work on another thread that the client has left.
#[derive(Default)]
pub struct CancelOnDrop(pub Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::Barrier};

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn full_queues_hold_up_neither_other_routes_nor_other_sizes() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let busy = BlockingQueues::new();
            let release = Arc::new(Barrier::new(4));
            for size in [1 << 20, 100_000, 100_000] {
                let release = release.clone();
                assert!(busy.run(size, move || Ok(release.wait())).now_or_never().is_none());
            }
            assert!(busy.run(1 << 20, || -> Result<()> { unreachable!() }).now_or_never().is_none());
            let mut waiting = pin!(busy.run(100_000, || Ok(1)));
            assert!((&mut waiting).now_or_never().is_none());
            assert_eq!(busy.run(100, || Ok(2)).await.unwrap(), 2);
            assert_eq!(busy.sibling().run(1 << 20, || Ok(3)).await.unwrap(), 3);
            assert!((&mut waiting).now_or_never().is_none());
            release.wait();
            assert_eq!(waiting.await.unwrap(), 1);
        });
    }
}
