//! What differs between operating systems, behind functions that exist on all of them.

mod files;
mod memory;

pub use files::{READS_UNCACHED, private_file, private_folder, symlink};
pub(crate) use files::{is_cached, read_at, read_exact_at, reopen_uncached};
pub(crate) use memory::prefetch;
pub use memory::{peak_memory, prefer_huge_pages, usable_memory};

/// Whether the machine may have a real GPU. On Linux, every GPU driver needs one of three device nodes: the kernel's
/// DRI, NVIDIA's, or WSL's.
pub fn may_have_gpu() -> bool {
    !cfg!(target_os = "linux")
        || ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"].iter().any(|node| std::path::Path::new(node).exists())
}

/// What to do about a failure, if its cause is that the process or the system has too many open files.
pub fn remedy_for_open_files(cause: &std::io::Error) -> Option<&'static str> {
    // ENFILE and EMFILE have these numbers on every Unix, and no `io::ErrorKind`.
    (cfg!(unix) && matches!(cause.raw_os_error(), Some(23 | 24))).then_some("raise the limit on open files (ulimit -n)")
}
