//! Bytes that can be read in any order, and by several arrays: those of a file, or of a pipe that has been drained.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use tenstow_core::{FileRange, Result, Source, WithContext};

/// A reader of a source. Each clone has a position of its own.
#[derive(Clone)]
pub struct Contents {
    source: Arc<dyn Source>,
    pub len: u64,
    position: u64,
}

impl Contents {
    pub fn new(source: Arc<dyn Source>, len: u64) -> Self {
        Self { source, len, position: 0 }
    }

    pub fn of_file(file: File, path: &Path) -> Result<Self> {
        let len = file.metadata().context(|| "cannot read the file")?.len();
        Ok(Self::new(Arc::new(FileRange { file: Arc::new((file, path.into())), start: 0 }), len))
    }

    /// Another reader of the same bytes, from `position` on.
    pub fn at(&self, position: u64) -> Self {
        Self { position, ..self.clone() }
    }
}

impl From<Vec<u8>> for Contents {
    fn from(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self::new(Arc::new(bytes), len)
    }
}

impl Read for Contents {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.len.saturating_sub(self.position).min(bytes.len() as u64);
        if count > 0 {
            self.source.read(self.position as usize, &mut bytes[..count as usize]).map_err(io::Error::other)?;
        }
        self.position += count;
        Ok(count as usize)
    }
}

impl Seek for Contents {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.len.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
