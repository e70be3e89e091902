//! Runs parsing, templates, tokenizing and grammars off the network's thread, so that no kind of request starves another.
//!
//! Each route has a lane for each size of body, and a request waits only for those in its own lane. A request whose client
//! leaves while it waits is never started.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{Refusal, Result};

/// For each lane, the largest body, and how many are worked on at once.
const LANES: [(usize, usize); 3] = [(16 << 10, 4), (256 << 10, 2), (usize::MAX, 1)];

/// Work on a large body takes many times its size, so all routes together take on only this many.
const LARGE_BODIES: usize = 2;

/// The lanes of one route.
#[derive(Clone)]
pub struct Lanes {
    own: [Arc<Semaphore>; LANES.len()],
    large_bodies: Arc<Semaphore>,
}

impl Lanes {
    pub fn new() -> Self {
        Self::sharing(Arc::new(Semaphore::new(LARGE_BODIES)))
    }

    /// The lanes of another route.
    pub fn sibling(&self) -> Self {
        Self::sharing(self.large_bodies.clone())
    }

    fn sharing(large_bodies: Arc<Semaphore>) -> Self {
        Self { own: LANES.map(|(_, width)| Arc::new(Semaphore::new(width))), large_bodies }
    }

    /// Does the work for a body of `size` bytes on another thread.
    pub async fn run<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lane = LANES.iter().take_while(|&&(largest, _)| size > largest).count();
        let mut permits = vec![self.own[lane].clone().acquire_owned().await];
        if lane == LANES.len() - 1 {
            permits.push(self.large_bodies.clone().acquire_owned().await);
        }
        // The permits go with the work, which may outlast this future.
        let running = tokio::task::spawn_blocking(move || {
            let result = work();
            drop(permits);
            result
        });
        running.await.map_err(|_| Refusal::fault())?
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::Barrier};

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn full_lanes_hold_up_neither_other_routes_nor_other_sizes() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let busy = Lanes::new();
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
