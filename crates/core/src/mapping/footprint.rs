//! How much memory a process holds on macOS, where its resident size says too much.

/// This process's physical footprint, as Activity Monitor shows it.
///
/// macOS keeps the [released](super::Bytes::release) pages of a mapped file in the resident size until it needs them. That
/// would count each weight twice: in its file and in its packed copy. The footprint leaves out such clean pages.
#[cfg(target_os = "macos")]
pub fn physical_footprint() -> Option<u64> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage_info_v2>::zeroed();
    // SAFETY: the buffer has the type that this flavor writes, and it is all integers, so zeros are valid too.
    unsafe {
        let status = libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V2, usage.as_mut_ptr().cast());
        (status == 0).then(|| usage.assume_init().ri_phys_footprint)
    }
}

/// Other systems have no such figure, and need none.
#[cfg(not(target_os = "macos"))]
pub fn physical_footprint() -> Option<u64> {
    None
}
