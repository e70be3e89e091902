//! Keeps an output from being read by anyone who may not read its input. On Windows, a file's folder decides that.

#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::{
    fs::{self, File, Metadata, OpenOptions},
    io,
    path::Path,
};

use tempfile::{Builder, NamedTempFile};

/// Who may read a file.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(unix), allow(dead_code))]
pub enum Readers {
    Anyone,
    /// The owner, and the group with this id.
    Group(u32),
    Owner,
}

impl Readers {
    /// The intersection of two sets of readers.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Anyone, narrower) | (narrower, Self::Anyone) => narrower,
            _ if self == other => self,
            _ => Self::Owner,
        }
    }

    /// A new file in a folder that has no other readers, to be renamed once it is written.
    pub fn temporary_file(self, name: &Builder, folder: &Path) -> io::Result<NamedTempFile> {
        let file = name.make_in(folder, |path| self.file_options().write(true).create_new(true).open(path))?;
        self.restrict(file.as_file())?;
        Ok(file)
    }

    /// Has `write` fill such a file, which takes the place of `path` only once it is whole and synced.
    pub fn write_atomically(
        self,
        path: &Path,
        write: impl FnOnce(&mut NamedTempFile) -> io::Result<()>,
    ) -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new(""));
        let mut file = self.temporary_file(Builder::new().prefix(".tokenmill-"), folder)?;
        write(&mut file)?;
        file.as_file().sync_all()?;
        fs::rename(file.path(), path)
    }
}

#[cfg(unix)]
impl Readers {
    pub fn of(metadata: &Metadata) -> Self {
        if metadata.mode() & 0o004 != 0 {
            Self::Anyone
        } else if metadata.mode() & 0o040 != 0 {
            Self::Group(metadata.gid())
        } else {
            Self::Owner
        }
    }

    /// Options that create a file for no other readers, and still obey the umask. The file's group is known only once
    /// it exists, so call [`Self::restrict`] before writing.
    pub fn file_options(self) -> OpenOptions {
        let mut options = File::options();
        options.mode(match self {
            Self::Anyone => 0o666,
            Self::Group(_) => 0o660,
            Self::Owner => 0o600,
        });
        options
    }

    /// Takes every other reader's permissions away from a file. It never adds any.
    pub fn restrict(self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let denied = match self {
            Self::Anyone => 0,
            Self::Group(group) if group == metadata.gid() => 0o007,
            Self::Group(_) | Self::Owner => 0o077,
        };
        if metadata.mode() & denied & 0o444 == 0 {
            return Ok(());
        }
        file.set_permissions(PermissionsExt::from_mode(metadata.mode() & !denied))?;
        // Some mounts accept the change and ignore it.
        if file.metadata()?.mode() & denied & 0o444 != 0 {
            return Err(io::Error::other("its file system ignores permissions"));
        }
        Ok(())
    }
}

#[cfg(not(unix))]
impl Readers {
    pub fn of(_: &Metadata) -> Self {
        Self::Anyone
    }

    pub fn file_options(self) -> OpenOptions {
        File::options()
    }

    pub fn restrict(self, _: &File) -> io::Result<()> {
        Ok(())
    }
}

/// Gives an empty private file the permissions of the file that it will replace.
pub fn inherit(copy: &File, original: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    if std::os::unix::fs::fchown(copy, None, Some(original.gid())).is_err() && Readers::of(original) != Readers::Anyone
    {
        // The original's permissions would let another group in.
        return Ok(());
    }
    copy.set_permissions(original.permissions())
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_group_keeps_its_permissions_only_if_it_is_the_inputs() {
        let file = tempfile::tempfile().unwrap();
        let own = file.metadata().unwrap().gid();
        for (readers, expected) in [(Readers::Group(own), 0o660), (Readers::Group(own + 1), 0o600)] {
            file.set_permissions(PermissionsExt::from_mode(0o664)).unwrap();
            readers.restrict(&file).unwrap();
            assert_eq!(file.metadata().unwrap().mode() & 0o777, expected);
        }
    }
}
