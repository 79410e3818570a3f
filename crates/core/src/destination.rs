//! Files that are written whole or not at all.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::{Result, WithContext, ensure};

/// Where a result goes. The file there is replaced only once the new one is whole. Until then that has no name, where
/// the file system allows, so a process that is interrupted or killed leaves nothing behind.
pub struct Destination(PathBuf);

impl Destination {
    /// Refuses a path that cannot be written, before any work is done.
    pub fn new(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), Io, "{}: expected the name of a file to write, but this is a folder", path.display());
        // Resolving links means that the file behind a link is replaced, and not the link.
        let destination = Self(path.canonicalize().unwrap_or_else(|_| path.into()));
        destination.temporary().context(|| format!("cannot write {}", path.display()))?;
        Ok(destination)
    }

    /// A file beside the target; none for a target such as `/dev/null` or a pipe, which must not be replaced.
    fn temporary(&self) -> io::Result<Option<AtomicWriteFile>> {
        let is_special = self.0.metadata().is_ok_and(|metadata| !metadata.is_file());
        (!is_special).then(|| AtomicWriteFile::open(&self.0)).transpose()
    }

    /// Has `contents` write the file.
    pub fn write(self, contents: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let written = self.temporary().and_then(|temporary| match temporary {
            Some(file) => contents(file.as_file()).and_then(|()| file.commit()),
            None => File::create(&self.0).and_then(|file| contents(&file)),
        });
        written.context(|| format!("cannot write {}", self.0.display()))
    }
}
