//! Where weights come from.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Result, WithContext, error, sys};

/// Bytes that can be read again, in any pieces, for as long as a model lives.
pub trait Source: Send + Sync {
    /// Fills `bytes` from `offset` on. The range lies within the source.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}

impl<T: AsRef<[u8]> + Send + Sync> Source for T {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.as_ref()[offset..][..bytes.len()]);
        Ok(())
    }
}

/// Part of an open file. It is read by system call: pages read through a mapping would stay resident beside the
/// packed copy, and a file cut short would end the process instead of giving an error.
pub struct FileRange {
    /// The file, and its name for messages.
    pub file: Arc<(File, PathBuf)>,
    /// The offset in the file at which the range starts.
    pub start: u64,
}

impl Source for FileRange {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (file, path) = &*self.file;
        match sys::read_at(file, self.start + offset as u64, bytes) {
            Err(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => {
                Err(error!(Io, "{}: the file has been cut short since it was opened", path.display()))
            }
            result => result.context(|| path.display()),
        }
    }
}
