//! Reads at an offset, the system's cache of files, links and permissions.

use std::{
    fs::{DirBuilder, File, OpenOptions},
    io,
    path::Path,
};

/// Whether files can be read past the system's cache.
pub const READS_UNCACHED: bool = cfg!(target_os = "linux");

/// Returns how much it read. Several threads may do this at once.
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
    let (byte, flags) = (&mut [0], rustix::io::ReadWriteFlags::NOWAIT);
    rustix::io::preadv2(file, &mut [io::IoSliceMut::new(byte)], offset, flags) == Ok(1)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_cached(_: &File, _: u64) -> bool {
    false
}

/// The same file, for reads past the cache. Its path is not used, since by now that may lead to another.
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

/// Makes `link` lead to the file `target`. Windows allows that only to some users.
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

/// Options to read and write a file that, if they create it, is only its owner's. On Windows its folder decides that.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true);
    options
}

/// Makes a folder and any that are missing above it, for their owner alone as [`private_file`] does.
pub fn private_folder(path: &Path) -> io::Result<()> {
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
    folders.recursive(true).create(path)
}
