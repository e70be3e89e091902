//! One request's share of a pool of memory that all the requests of a model draw on.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, Result};

/// The first bytes of a reservation take nothing from the pool, so large requests cannot crowd out ordinary ones.
pub(super) const FREE_BYTES: usize = 256 << 10;

/// A number of bytes, with one permit for each.
#[derive(Clone)]
pub struct MemoryPool {
    permits: Arc<Semaphore>,
    bytes: usize,
    /// What a client is told when the pool is used up.
    message: &'static str,
}

impl MemoryPool {
    pub fn new(bytes: usize, message: &'static str) -> Self {
        Self { permits: Arc::new(Semaphore::new(bytes)), bytes, message }
    }

    /// An empty reservation.
    pub fn reservation(&self) -> Reservation {
        Reservation { pool: Some(self.clone()), taken: None }
    }
}

/// It is given back when it is dropped. The default has no pool, and always grows. That is for the offline path, whose
/// caller limits the number of requests in flight.
#[derive(Default)]
pub struct Reservation {
    pool: Option<MemoryPool>,
    taken: Option<OwnedSemaphorePermit>,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.taken.as_ref().map_or(0, |taken| FREE_BYTES + taken.num_permits())
    }

    /// One that is larger than the pool takes all of it.
    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        let missing = bytes.min(pool.bytes + FREE_BYTES).saturating_sub(self.bytes().max(FREE_BYTES));
        if missing == 0 || try_reserve(&pool.permits, missing, &mut self.taken) {
            return Ok(());
        }
        Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, pool.message).with_code("rate_limit_exceeded"))
    }
}

/// Adds `bytes` of the budget to `held`, and returns whether the budget had that many.
pub fn try_reserve(budget: &Arc<Semaphore>, bytes: usize, held: &mut Option<OwnedSemaphorePermit>) -> bool {
    let Ok(permit) = budget.clone().try_acquire_many_owned(bytes as u32) else { return false };
    match held {
        Some(earlier) => earlier.merge(permit),
        None => *held = Some(permit),
    }
    true
}
