//! Runs a grammar's compilation on a thread with a large stack, and limits how many such threads there are.

use std::{
    panic::resume_unwind,
    sync::{Condvar, Mutex, PoisonError},
    thread,
};

use tokenmill_core::{Result, error};

use crate::cancellation::{cancellable, check_cancelled, current_flag};

/// llguidance follows references by recursion. This much stack takes the longest chain that a schema may have.
/// Little of it is ever touched, but all of it counts towards a limit on the process's data, such as `ulimit -d`.
const STACK_BYTES: usize = 256 << 20;

/// Schemas with more JSON values than this count as large. They have their own queue, so that small ones never wait for
/// them.
const LARGE_VALUES: usize = 4096;

static SMALL_SCHEMAS: Semaphore = Semaphore::new(2);
static LARGE_SCHEMAS: Semaphore = Semaphore::new(1);

/// A counting semaphore.
struct Semaphore {
    free: Mutex<usize>,
    released: Condvar,
}

struct Permit(&'static Semaphore);

impl Semaphore {
    const fn new(count: usize) -> Self {
        Self { free: Mutex::new(count), released: Condvar::new() }
    }

    fn acquire(&'static self) -> Permit {
        let free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let mut free = self.released.wait_while(free, |free| *free == 0).unwrap_or_else(PoisonError::into_inner);
        *free -= 1;
        Permit(self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        *self.0.free.lock().unwrap_or_else(PoisonError::into_inner) += 1;
        self.0.released.notify_one();
    }
}

/// Waits for a permit, and runs `compile` on a new thread. `values` is the number of JSON values in the schemas.
/// Cancelling the caller's work also cancels the compilation.
pub(super) fn run<T: Send>(values: usize, compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let _permit = if values > LARGE_VALUES { LARGE_SCHEMAS.acquire() } else { SMALL_SCHEMAS.acquire() };
    check_cancelled()?;
    let is_cancelled = current_flag();
    let compile = || cancellable(is_cancelled, compile);
    thread::scope(|scope| match thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
        Err(cause) => Err(error!(Runtime, "cannot start a thread to compile the schema: {cause}").public()),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    };

    use super::*;

    #[test]
    fn at_most_two_small_schemas_are_compiled_at_once() {
        let running = AtomicUsize::new(0);
        let compile = || {
            assert!(running.fetch_add(1, SeqCst) < 2);
            thread::sleep(std::time::Duration::from_millis(5));
            Ok(running.fetch_sub(1, SeqCst))
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| run(1, compile).unwrap());
            }
        });
    }

    #[test]
    fn a_compilation_sees_its_caller_being_cancelled() {
        let flag = Arc::new(AtomicBool::new(false));
        let compile = || {
            flag.store(true, SeqCst);
            check_cancelled()
        };
        assert!(cancellable(flag.clone(), || run(1, compile)).is_err());
    }
}
