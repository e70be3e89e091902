//! Keeps the process alive when a mapped file is shortened, or its disk fails, in the middle of a read.
//!
//! The system reports such a read with SIGBUS. The handler here puts zeros in place of that whole mapping and marks it as
//! lost, so the read finishes. [`MappedFile::check_unchanged`](super::MappedFile::check_unchanged) fails from then on,
//! and so nothing that was computed from the zeros is used.

use std::sync::{
    Mutex, OnceLock, PoisonError,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

/// An entry in the list of mappings. A signal handler may not take a lock, so entries are reused and never freed.
struct Entry {
    start: AtomicUsize,
    /// The length of the mapping, or 0 while the entry is unused.
    len: AtomicUsize,
    is_lost: AtomicBool,
    next: OnceLock<&'static Entry>,
}

impl Entry {
    const fn new() -> Self {
        Self {
            start: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
            is_lost: AtomicBool::new(false),
            next: OnceLock::new(),
        }
    }
}

static FIRST: Entry = Entry::new();

/// A mapping's place in the list. It must be dropped before the mapping.
pub(super) struct Registration(&'static Entry);

impl Registration {
    pub fn new(mapping: &[u8]) -> Self {
        static CLAIMING: Mutex<()> = Mutex::new(());
        let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);
        let mut entry = &FIRST;
        while entry.len.load(SeqCst) > 0 {
            entry = entry.next.get_or_init(|| Box::leak(Box::new(Entry::new())));
        }
        entry.is_lost.store(false, SeqCst);
        entry.start.store(mapping.as_ptr().addr(), SeqCst);
        entry.len.store(mapping.len(), SeqCst);
        Self(entry)
    }

    /// Whether the mapping now holds zeros.
    pub fn is_lost(&self) -> bool {
        self.0.is_lost.load(SeqCst)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
    }
}

/// Installs the handler. Signals belong to the program, so the library leaves this call to the command line.
///
/// Windows needs none, since it does not let a mapped file be shortened.
pub fn handle_sigbus() {
    #[cfg(unix)]
    handler::install();
}

#[cfg(unix)]
mod handler {
    use std::{
        ffi::{c_int, c_void},
        iter, mem, ptr,
    };

    use super::*;

    /// The handler that was there before, which gets the faults that are not ours.
    static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

    pub fn install() {
        // SAFETY: all zeros is a valid `sigaction`, and `on_sigbus` has the signature that `SA_SIGINFO` calls for.
        PREVIOUS.get_or_init(|| unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            let mut previous: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_sigbus as *const () as libc::sighandler_t;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &action, &mut previous);
            previous
        });
    }

    extern "C" fn on_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
        // SAFETY: the system passes a valid `siginfo_t`, which for this signal has an address.
        let address = unsafe { (*info).si_addr() }.addr();
        let mut entries = iter::successors(Some(&FIRST), |entry| entry.next.get().copied());
        if !entries.any(|entry| zero_if_holds(entry, address))
            && let Some(previous) = PREVIOUS.get()
        {
            // SAFETY: this is an action that the system gave us. The read is tried again on return, and reaches it.
            unsafe { libc::sigaction(libc::SIGBUS, previous, ptr::null_mut()) };
        }
    }

    /// If `address` is in the entry's mapping, replaces the mapping with zeros. Returns whether it did.
    fn zero_if_holds(entry: &Entry, address: usize) -> bool {
        let start = entry.start.load(SeqCst);
        let len = entry.len.load(SeqCst);
        // Another thread may have reused the entry between those two loads.
        if entry.start.load(SeqCst) != start || !(start..start + len).contains(&address) {
            return false;
        }
        entry.is_lost.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the range is exactly one of our read-only mappings, which the interrupted read keeps alive. It stays
        // readable throughout, and its owner unmaps it as before.
        let mapped = unsafe { libc::mmap(ptr::without_provenance_mut(start), len, libc::PROT_READ, flags, -1, 0) };
        mapped != libc::MAP_FAILED
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{fs, hint::black_box};

    use crate::Bytes;

    #[test]
    fn a_read_past_the_end_of_a_shortened_file_loses_only_that_mapping() {
        super::handle_sigbus();
        let folder = tempfile::tempdir().unwrap();
        let [path, other] = ["shortened", "other"].map(|name| folder.path().join(name));
        let [bytes, other] = [&path, &other].map(|path| {
            fs::write(path, vec![7; 1 << 20]).unwrap();
            Bytes::map(path).unwrap()
        });
        let modified = path.metadata().unwrap().modified().unwrap();
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.set_len(100).unwrap();
        assert_eq!(black_box(&bytes)[900_000], 0);
        // The file looks as it did, which is also how a failing disk leaves it.
        file.set_len(1 << 20).unwrap();
        file.set_modified(modified).unwrap();
        assert!(
            bytes.file().unwrap().check_unchanged().unwrap_err().to_string().contains("shortened could not be read")
        );
        assert!(other[900_000] == 7 && other.file().unwrap().check_unchanged().is_ok());
    }
}
