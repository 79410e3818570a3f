//! Where weights come from.

use std::fs::File;
use std::hash::{Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DType, Result, WithContext, error, sys};

/// Bytes that can be read again, in any pieces, for as long as a model lives.
pub trait Source: Send + Sync {
    /// Fills `bytes` from `offset` on. The range lies within the source.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Adds to `identity` what decides the source's bytes. By default a source is the same only as itself.
    fn identify(&self, identity: &mut Identity) {
        identity.add(("address", std::ptr::from_ref(self).addr()));
    }
}

/// A description of how some bytes are made. Two live sources with equal identities have equal bytes, so the variants of a
/// model can share a weight without reading it.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Identity(Vec<u8>);

impl Identity {
    /// Adds `facts`. Those of a source start with a word that no other kind of source uses.
    pub fn add(&mut self, facts: impl Hash) {
        facts.hash(self);
    }

    /// Adds `facts`, and then the identity of the `source` that they apply to.
    pub fn add_source(&mut self, facts: impl Hash, source: &Arc<dyn Source>) {
        self.add(facts);
        source.identify(self);
    }
}

impl Hasher for Identity {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("identities are compared whole")
    }
}

impl<T: AsRef<[u8]> + Send + Sync> Source for T {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.as_ref()[offset..][..bytes.len()]);
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add(("bytes", self.as_ref()));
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

    fn identify(&self, identity: &mut Identity) {
        identity.add(("file", Arc::as_ptr(&self.file), self.start));
    }
}

/// A source of floats, as one of another type: half floats as `float32`, or `float32` rounded to half floats.
pub struct Converted {
    /// The floats as they are stored.
    pub source: Arc<dyn Source>,
    /// Their type.
    pub from: DType,
    /// The type that is read.
    pub to: DType,
}

impl Source for Converted {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        /// The elements that are converted at a time, on the stack.
        const PIECE: usize = 8192;
        let (mut floats, mut halves) = ([0f32; PIECE], [0u16; PIECE]);
        let (size, end) = (self.to.size(), offset + bytes.len());
        for first in (offset / size..end.div_ceil(size)).step_by(PIECE) {
            let count = PIECE.min(end.div_ceil(size) - first);
            let (floats, halves) = (&mut floats[..count], &mut halves[..count]);
            let stored = if self.from == DType::F32 { cast_slice_mut(floats) } else { cast_slice_mut(halves) };
            self.source.read(first * self.from.size(), stored)?;
            match (self.from, self.to) {
                (DType::F16, DType::F32) => cast_slice::<_, f16>(halves).convert_to_f32_slice(floats),
                (DType::BF16, DType::F32) => cast_slice::<_, bf16>(halves).convert_to_f32_slice(floats),
                (DType::F32, DType::F16) => cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(floats),
                (DType::F32, DType::BF16) => cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(floats),
                (from, to) => unreachable!("{from} is not read as {to}"),
            }
            let converted = if self.to == DType::F32 { cast_slice(floats) } else { cast_slice(halves) };
            let (start, stop) = (offset.max(first * size), end.min((first + count) * size));
            bytes[start - offset..stop - offset].copy_from_slice(&converted[start - first * size..stop - first * size]);
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add_source(("converted", self.from, self.to), &self.source);
    }
}
