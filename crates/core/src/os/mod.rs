//! What differs between operating systems, behind functions that exist on all of them.

mod files;
mod memory;

pub use files::{READS_UNCACHED, private_file, private_folder, symlink};
pub(crate) use files::{is_cached, read_at, read_exact_at, reopen_uncached};
pub(crate) use memory::prefetch;
pub use memory::{peak_memory, prefer_huge_pages, usable_memory};

/// On Linux, every driver of a real GPU works through one of these: the kernel's own, NVIDIA's, or that of WSL.
pub fn may_have_gpu() -> bool {
    !cfg!(target_os = "linux")
        || ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"].iter().any(|node| std::path::Path::new(node).exists())
}
