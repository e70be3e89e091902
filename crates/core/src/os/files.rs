//! Positioned reads, direct I/O, symbolic links and file permissions.

use std::{
    fs::{DirBuilder, File, OpenOptions},
    io,
    path::Path,
};

/// Whether this system has direct I/O, which bypasses the page cache.
pub const READS_UNCACHED: bool = cfg!(target_os = "linux");

/// Reads at `offset`, and returns the number of bytes read. Several threads may call it on one file at once.
pub(crate) fn read_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, buffer, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, buffer, offset);
}

pub(crate) fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < buffer.len() {
        match read_at(file, offset + done as u64, &mut buffer[done..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => done += len,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
pub(crate) fn is_cached(file: &File, offset: u64) -> bool {
    // With NOWAIT, a read succeeds only if it needs no disk access.
    let flags = rustix::io::ReadWriteFlags::NOWAIT;
    rustix::io::preadv2(file, &mut [io::IoSliceMut::new(&mut [0])], offset, flags) == Ok(1)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_cached(_: &File, _: u64) -> bool {
    false
}

/// Opens the same file again for direct I/O. It goes through the descriptor, because the path may by now name another
/// file.
#[cfg(target_os = "linux")]
pub(crate) fn reopen_uncached(file: &File) -> Option<File> {
    use std::os::fd::AsRawFd;

    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC;
    rustix::fs::open(format!("/proc/self/fd/{}", file.as_raw_fd()), flags, Mode::empty()).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn reopen_uncached(_: &File) -> Option<File> {
    None
}

/// Creates a symbolic link to the file `target`. Windows allows that only to some users.
pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    {
        // A link keeps its target as it was given, and only backslashes separate names there.
        std::os::windows::fs::symlink_file(target.components().collect::<std::path::PathBuf>(), link)?;
        // Wine reports success and makes nothing.
        link.metadata().map(drop)
    }
}

/// Options that open a file for reading and writing. If they create it, only its owner has access. On Windows the
/// folder's permissions decide that.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true);
    options
}

/// Creates a folder and any missing parents, accessible only to their owner, like [`private_file`].
pub fn private_folder(path: &Path) -> io::Result<()> {
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
    folders.recursive(true).create(path)
}
