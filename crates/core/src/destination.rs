//! Files that are written whole or not at all.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Result, WithContext, ensure, sys};

/// The path of an output file, which is replaced atomically. Where the file system allows, the new file has no name
/// until it is complete, so a process that is interrupted or killed leaves nothing behind.
pub struct Destination(PathBuf);

impl Destination {
    /// Checks that `path` can be written, so that a bad path is refused before any work is done.
    pub fn new(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), Io, "{}: expected the name of a file to write, but this is a folder", path.display());
        if sys::is_special(path) {
            return Ok(Self(path.into()));
        }
        // Resolving links means that the file behind a link is replaced, and not the link.
        let destination = Self(path.canonicalize().unwrap_or_else(|_| path.into()));
        if sys::unnamed_file(destination.folder()).is_none() {
            let trial = destination.temporary(|path| File::create_new(path));
            trial.context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(destination)
    }

    /// Calls `contents` to write the new file, and then puts that file in place.
    pub fn write(self, contents: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        // A device or a pipe must not be replaced.
        let written = match sys::is_special(&self.0) {
            true => File::options().write(true).open(&self.0).and_then(|file| contents(&file)),
            false => self.replace(contents),
        };
        written.context(|| format!("cannot write {}", self.0.display()))
    }

    fn folder(&self) -> &Path {
        self.0.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// Calls `create` to make a file beside the target, under a temporary name that is removed on drop.
    fn temporary<F>(&self, create: impl FnMut(&Path) -> io::Result<F>) -> io::Result<NamedTempFile<F>> {
        tempfile::Builder::new().prefix(".tenstow-").make_in(self.folder(), create)
    }

    fn replace(&self, contents: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let fill = |file: &File| {
            self.0.metadata().iter().try_for_each(|existing| file.set_permissions(existing.permissions()))?;
            contents(file)
        };
        let mut whole = match sys::unnamed_file(self.folder()) {
            Some(file) => {
                fill(&file).and_then(|()| self.temporary(|path| sys::give_name(&file, path)))?.into_temp_path()
            }
            None => {
                let file = self.temporary(|path| File::create_new(path))?;
                fill(file.as_file()).map(|()| file.into_temp_path())?
            }
        };
        // Unlike `persist`, this replaces a file that is open on Windows too.
        std::fs::rename(&whole, &self.0).map(|()| whole.disable_cleanup(true))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn write(path: &Path, text: &str) {
        Destination::new(path).unwrap().write(|mut file| file.write_all(text.as_bytes())).unwrap();
    }

    #[test]
    fn an_open_file_is_replaced_and_its_reader_keeps_the_old_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write(&path, "old");
        let old = File::open(&path).unwrap();
        write(&path, "new");
        assert_eq!([io::read_to_string(old).unwrap(), std::fs::read_to_string(&path).unwrap()], ["old", "new"]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_device_is_written_and_not_replaced() {
        let null = Path::new(sys::NULL_DEVICE);
        assert!(sys::is_special(null));
        write(null, "anything");
        assert!(sys::is_special(null));
    }
}
