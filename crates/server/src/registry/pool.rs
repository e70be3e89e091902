//! The models that have been loaded on request, and who is using them.
//!
//! A request holds a [`Lease`] on its model from before the load until its last token. Only a model without leases is
//! ever unloaded: when its `keep_alive` has passed, or to make room for another.

use std::{
    io,
    ops::Deref,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::sync::SetOnce;

use super::{Chosen, KeepAlive, ModelSpec, load};
use crate::{
    error::{ApiError, Result},
    inference::{ServedModel, name_matches},
    logger::{LogLevel, Logger},
};

type LoadResult = Arc<SetOnce<Result<Arc<ServedModel>>>>;

pub(crate) struct Pool {
    state: Mutex<State>,
    /// It is notified whenever the state changes.
    changed: Condvar,
    /// Models load one at a time, so that each sees what memory the others have left.
    pub(super) loading: Mutex<()>,
    /// It is held while models are dropped, which frees their memory.
    unloading: Mutex<()>,
    /// The replies that each model admits at once.
    pub(super) capacity: usize,
    pub(super) logger: &'static dyn Logger,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    is_closed: bool,
}

/// A model that is loaded or loading.
struct Entry {
    spec: Arc<ModelSpec>,
    /// It also tells this entry from a later one for the same model.
    result: LoadResult,
    leases: usize,
    last_used: Instant,
    keep_alive: KeepAlive,
    /// Whether its files have changed. It then only finishes the requests that it has.
    is_stale: bool,
}

impl Entry {
    fn served(&self) -> Option<&Arc<ServedModel>> {
        self.result.get()?.as_ref().ok()
    }

    fn is_idle(&self) -> bool {
        self.leases == 0 && self.served().is_some()
    }

    /// How long it stays if no further request comes. It is `None` for ever.
    fn time_left(&self) -> Option<Duration> {
        let keep_alive = if self.is_stale { Duration::ZERO } else { self.keep_alive.0? };
        Some(if self.is_idle() { keep_alive.saturating_sub(self.last_used.elapsed()) } else { keep_alive })
    }

    fn has_expired(&self) -> bool {
        self.is_idle() && self.time_left() == Some(Duration::ZERO)
    }
}

impl State {
    fn current(&mut self, name: &str) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| !entry.is_stale && name_matches(&entry.spec.name, name))
    }

    fn entry(&mut self, result: &LoadResult) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| Arc::ptr_eq(&entry.result, result))
    }
}

/// Nothing here is left half changed by a panic.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// Starts the thread that unloads the models whose time has passed.
    pub(super) fn start(capacity: usize, logger: &'static dyn Logger) -> io::Result<PoolOwner> {
        let pool = Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            loading: Mutex::default(),
            unloading: Mutex::default(),
            capacity,
            logger,
        });
        let shared = pool.clone();
        let thread = thread::Builder::new().name("tokenmill-unload".into()).spawn(move || shared.unload_in_time())?;
        Ok(PoolOwner { pool, thread: Some(thread) })
    }

    /// The loaded models, each with the time at which it will be unloaded.
    pub(super) fn loaded(&self) -> Vec<(Arc<ServedModel>, Option<Timestamp>)> {
        let with_expiry = |entry: &Entry| {
            let expires = entry.time_left().and_then(|left| Timestamp::now().checked_add(left).ok());
            Some((entry.served()?.clone(), expires))
        };
        let state = lock(&self.state);
        state.entries.iter().filter(|entry| !entry.is_stale && !entry.has_expired()).filter_map(with_expiry).collect()
    }

    pub(super) fn is_loading(&self, name: &str) -> bool {
        lock(&self.state).current(name).is_some_and(|entry| entry.served().is_none())
    }

    pub(super) fn spec_of(&self, name: &str) -> Option<Arc<ModelSpec>> {
        Some(lock(&self.state).current(name)?.spec.clone())
    }

    /// Takes a lease on a model, and starts to load it unless that has been done.
    pub(super) fn lease(self: &Arc<Self>, spec: Arc<ModelSpec>, keep_alive: Option<KeepAlive>) -> Chosen {
        let mut state = lock(&self.state);
        if let Some(entry) = state.current(&spec.name) {
            let has_changed = entry.served().is_some_and(|served| served.check_available().is_err());
            entry.is_stale = has_changed || entry.spec.files != spec.files;
        }
        let result = match state.current(&spec.name) {
            Some(entry) => {
                // As in Ollama, the last `keep_alive` that a request gave holds until the model is unloaded.
                let earlier = if entry.has_expired() { spec.keep_alive } else { entry.keep_alive };
                entry.keep_alive = keep_alive.unwrap_or(earlier);
                entry.leases += 1;
                entry.result.clone()
            }
            None => {
                let result = LoadResult::default();
                state.entries.push(Entry {
                    keep_alive: keep_alive.unwrap_or(spec.keep_alive),
                    spec: spec.clone(),
                    result: result.clone(),
                    leases: 1,
                    last_used: Instant::now(),
                    is_stale: false,
                });
                drop(state);
                self.start_loading(spec, &result);
                result
            }
        };
        let usage = Usage { pool: self.clone(), result };
        match usage.result.get() {
            Some(Ok(served)) => Chosen::Ready(Lease { served: served.clone(), _usage: Some(usage) }),
            _ => Chosen::Loading(LoadingModel(usage)),
        }
    }

    fn start_loading(self: &Arc<Self>, spec: Arc<ModelSpec>, result: &LoadResult) {
        let (pool, own_result) = (self.clone(), result.clone());
        let load = move || {
            let loaded = catch_unwind(AssertUnwindSafe(|| load::load(&pool, &spec)));
            pool.finish_loading(&own_result, loaded.unwrap_or_else(|_| Err(ApiError::panicked())).map(Arc::new));
        };
        let thread = thread::Builder::new().name("tokenmill-load".into()).stack_size(load::STACK_BYTES);
        if thread.spawn(load).is_err() {
            self.finish_loading(result, Err(ApiError::out_of_threads()));
        }
    }

    fn finish_loading(&self, result: &LoadResult, loaded: Result<Arc<ServedModel>>) {
        let mut state = lock(&self.state);
        if loaded.is_err() {
            // The next request tries again.
            state.entries.retain(|entry| !Arc::ptr_eq(&entry.result, result));
        } else if let Some(entry) = state.entry(result) {
            entry.last_used = Instant::now();
        }
        let _ = result.set(loaded);
        self.changed.notify_all();
    }

    /// Unloads a model once it has answered the requests that it has.
    pub(super) fn stop(&self, name: &str) {
        if let Some(entry) = lock(&self.state).current(name) {
            entry.keep_alive = KeepAlive::ZERO;
            self.changed.notify_all();
        }
    }

    /// The same for a model whose files are deleted. No further request is given to it.
    pub(crate) fn retire(&self, name: &str) {
        if let Some(entry) = lock(&self.state).current(name) {
            entry.is_stale = true;
            self.changed.notify_all();
        }
    }

    pub(crate) fn is_in_use(&self, name: &str) -> bool {
        lock(&self.state).current(name).is_some_and(|entry| !entry.is_idle())
    }

    /// The models that hold memory. It first waits for those that are being unloaded.
    pub(super) fn resident(&self) -> Vec<Arc<ServedModel>> {
        self.unload_expired();
        lock(&self.state).entries.iter().filter_map(Entry::served).cloned().collect()
    }

    /// Unloads the least recently used idle model, and returns whether there was one.
    pub(super) fn evict(&self, needed_by: &str) -> bool {
        let least_recent = |entries: &[Entry]| {
            let idle = entries.iter().enumerate().filter(|(_, entry)| entry.is_idle());
            idle.min_by_key(|(_, entry)| entry.last_used).map(|(index, _)| index)
        };
        self.unload(least_recent, &format!(", to make room for {needed_by}"))
    }

    /// Waits until some model is idle or none is loaded, and returns whether that came before the deadline.
    pub(super) fn wait_for_idle(&self, deadline: Instant) -> bool {
        let all_are_busy = |state: &mut State| {
            !state.entries.iter().any(Entry::is_idle) && state.entries.iter().any(|entry| entry.served().is_some())
        };
        let time = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(lock(&self.state), time, all_are_busy);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Unloads the entry that `choose` picks, and returns whether it picked one.
    fn unload(&self, choose: impl Fn(&[Entry]) -> Option<usize>, reason: &str) -> bool {
        let _unloading = lock(&self.unloading);
        let mut state = lock(&self.state);
        let Some(index) = choose(&state.entries) else { return false };
        let Entry { spec, result, .. } = state.entries.remove(index);
        self.changed.notify_all();
        drop(state);
        drop(result);
        self.logger.message(LogLevel::Info, &format!("Unloaded {}{reason}", spec.name));
        true
    }

    fn unload_expired(&self) {
        while self.unload(|entries| entries.iter().position(Entry::has_expired), "") {}
    }

    fn unload_in_time(&self) {
        loop {
            self.unload_expired();
            let state = lock(&self.state);
            if state.is_closed {
                return;
            }
            match state.entries.iter().filter(|entry| entry.is_idle()).filter_map(Entry::time_left).min() {
                Some(time) => drop(self.changed.wait_timeout(state, time)),
                None => drop(self.changed.wait(state)),
            }
        }
    }
}

/// Dropping it unloads every model, which finishes the writes to their disk caches.
pub(crate) struct PoolOwner {
    pool: Arc<Pool>,
    thread: Option<JoinHandle<()>>,
}

impl Deref for PoolOwner {
    type Target = Arc<Pool>;

    fn deref(&self) -> &Arc<Pool> {
        &self.pool
    }
}

impl Drop for PoolOwner {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        let entries = std::mem::take(&mut state.entries);
        self.changed.notify_all();
        drop(state);
        drop(entries);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

/// Counts as one of an entry's leases until it is dropped.
struct Usage {
    pool: Arc<Pool>,
    result: LoadResult,
}

impl Drop for Usage {
    fn drop(&mut self) {
        if let Some(entry) = lock(&self.pool.state).entry(&self.result) {
            entry.leases -= 1;
            entry.last_used = Instant::now();
            self.pool.changed.notify_all();
        }
    }
}

/// A model that stays loaded at least until this is dropped.
pub struct Lease {
    served: Arc<ServedModel>,
    _usage: Option<Usage>,
}

impl Lease {
    /// For a model that is never unloaded.
    pub(super) fn fixed(served: Arc<ServedModel>) -> Self {
        Self { served, _usage: None }
    }
}

impl Deref for Lease {
    type Target = ServedModel;

    fn deref(&self) -> &ServedModel {
        &self.served
    }
}

/// A lease on a model that has yet to load.
pub struct LoadingModel(Usage);

impl LoadingModel {
    pub async fn loaded(self) -> Result<Lease> {
        let served = self.0.result.wait().await.clone()?;
        Ok(Lease { served, _usage: Some(self.0) })
    }
}
