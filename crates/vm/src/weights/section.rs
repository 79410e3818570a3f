//! The bytes of the weights in a `.stow` file, which are compared with their checksums when they are first used.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tenstow_core::index::IndexVec;
use tenstow_core::memory::Allocation;
use tenstow_core::{Result, Source, WithContext, ensure, error, sys};
use tenstow_ir::bytecode::WeightId;

/// Each weight has a checksum for every so many bytes, which are a *checksum unit*.
pub(crate) const CHECKSUM_BYTES: usize = 64 << 10;

/// For each weight, its bytes if a `.stow` file has them as its device wants them. It is empty if there is no such file.
pub(crate) type Sections = IndexVec<WeightId, Option<Arc<Section>>>;

/// Whether `checksum` is the CRC-32 of `bytes`.
pub(crate) fn has_checksum(bytes: &[u8], checksum: u32) -> bool {
    // A fuzzer cannot guess checksums.
    cfg!(fuzzing) || crc32fast::hash(bytes) == checksum
}

/// The part of a `.stow` file that holds weights.
pub(crate) struct WeightFile {
    /// The bytes of the whole file.
    pub bytes: Arc<dyn Source>,
    /// The file itself, unless it is in memory.
    pub file: Option<Arc<(File, PathBuf)>>,
    /// Where the weights lie in the file.
    pub weights: Range<u64>,
    /// The checksum of each unit, and whether the unit has been seen to match it.
    pub checksums: Vec<(u32, AtomicBool)>,
}

/// The bytes of one weight in a [`WeightFile`].
pub(crate) struct Section {
    pub file: Arc<WeightFile>,
    /// Where the weight starts in the file.
    pub start: u64,
    pub bytes: usize,
    /// The position of the weight's first checksum among those of the file.
    pub first_checksum: usize,
}

impl Section {
    pub(super) fn can_be_mapped(&self) -> bool {
        self.file.file.is_some()
    }

    /// Maps `bytes` bytes of the file from the section's start on. None of them has been verified yet.
    pub(super) fn map(&self, bytes: usize) -> Result<Allocation> {
        let (file, path) = &**self.file.file.as_ref().expect("the section can be mapped");
        let is_whole = file.metadata().context(|| path.display())?.len() >= self.file.weights.end;
        ensure!(is_whole, Io, "{}: the file has been cut short since it was opened", path.display());
        let mapping =
            sys::MappedFile::part(file, self.start, bytes).context(|| format!("cannot map {}", path.display()))?;
        Ok(Allocation::new(mapping.bytes().as_ptr().expose_provenance(), bytes, mapping))
    }

    /// Verifies the checksum unit that starts at `offset`, whose contents are `bytes`.
    pub(super) fn verify(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (checksum, is_verified) = self.checksum(offset);
        if !is_verified.load(Relaxed) && !has_checksum(bytes, *checksum) {
            let at = self.start + offset as u64;
            let fault =
                error!(InvalidModel, "the file is damaged: the weights from byte {at} on do not match their checksum");
            return match &self.file.file {
                Some(file) => Err(fault).context(|| file.1.display()),
                None => Err(fault),
            };
        }
        is_verified.store(true, Relaxed);
        Ok(())
    }

    /// Each checksum unit that `range` of the weight touches.
    pub(super) fn checksum_units(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let units = range.start / CHECKSUM_BYTES..range.end.div_ceil(CHECKSUM_BYTES);
        units.map(|unit| unit * CHECKSUM_BYTES..self.bytes.min((unit + 1) * CHECKSUM_BYTES))
    }

    fn checksum(&self, offset: usize) -> &(u32, AtomicBool) {
        &self.file.checksums[self.first_checksum + offset / CHECKSUM_BYTES]
    }

    fn read_unverified(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.file.bytes.read(self.start as usize + offset, bytes)
    }
}

impl Source for Section {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_unverified(offset, bytes)?;
        for unit in self.checksum_units(offset..offset + bytes.len()).filter(|_| !bytes.is_empty()) {
            match unit.start.checked_sub(offset).and_then(|start| bytes.get(start..start + unit.len())) {
                Some(whole) => self.verify(unit.start, whole)?,
                None if self.checksum(unit.start).1.load(Relaxed) => {}
                None => {
                    let mut whole = vec![0; unit.len()];
                    self.read_unverified(unit.start, &mut whole).and_then(|()| self.verify(unit.start, &whole))?;
                }
            }
        }
        Ok(())
    }
}
