//! Tensors whose elements are a list of numbers, such as `int32_data`. They are decoded as they are read.

use std::sync::Arc;

use tenstow_core::{DType, Identity, Result, Source, error};

use crate::file::proto::{Encoding, Run};

/// A source of the dense elements that the runs of a list stand for.
pub(super) struct List {
    parts: Box<[Part]>,
    dtype: DType,
}

/// One [`Run`], which no longer keeps its file mapped.
struct Part {
    source: Arc<dyn Source>,
    len: usize,
    /// The position in the list after its last number.
    end: usize,
    encoding: Encoding,
    has_keys: bool,
}

impl List {
    /// The list of `runs`, each of which comes with the source of its bytes.
    pub fn new<'a>(dtype: DType, runs: impl Iterator<Item = (&'a Run, Arc<dyn Source>)>) -> Self {
        let mut end = 0;
        let part = |(run, source): (&Run, _)| {
            end += run.count;
            Part { source, len: run.bytes.len(), end, encoding: run.encoding, has_keys: run.has_keys }
        };
        Self { parts: runs.map(part).collect(), dtype }
    }

    /// Fills `elements` with those from position `first` on.
    fn read_elements(&self, mut first: usize, mut elements: &mut [u8]) -> Result<()> {
        let (size, mut index) = (self.dtype.size(), self.parts.partition_point(|part| part.end <= first));
        while !elements.is_empty() {
            let (part, start) = (&self.parts[index], index.checked_sub(1).map_or(0, |before| self.parts[before].end));
            let (filled, rest) = elements.split_at_mut(elements.len().min((part.end - first) * size));
            part.read(self.dtype, first - start, filled)?;
            (first, index, elements) = (part.end, index + 1, rest);
        }
        Ok(())
    }
}

impl Source for List {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let size = self.dtype.size();
        if offset.is_multiple_of(size) && bytes.len().is_multiple_of(size) {
            return self.read_elements(offset / size, bytes);
        }
        let mut whole = vec![0; (offset % size + bytes.len()).next_multiple_of(size)];
        self.read_elements(offset / size, &mut whole)?;
        whole.read(offset % size, bytes)
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add(("list", self.dtype, self.parts.len()));
        self.parts.iter().for_each(|part| identity.add_source(part.len, &part.source));
    }
}

impl Part {
    fn read(&self, dtype: DType, skipped: usize, elements: &mut [u8]) -> Result<()> {
        if let Some(width) = self.encoding.width().filter(|_| !self.has_keys) {
            return self.source.read(skipped * width, elements);
        }
        let mut encoded = vec![0; self.len];
        self.source.read(0, &mut encoded)?;
        let keys = usize::from(self.has_keys);
        let start = match self.encoding.width() {
            Some(width) => skipped * (width + keys),
            // A key is a varint too.
            None => after_varints(&encoded, skipped * (1 + keys)),
        };
        let decoded = match dtype.size() {
            _ if dtype == DType::Bool => {
                self.decode::<1>(&encoded[start..], elements, |bits| (bits as u32 != 0).into())
            }
            1 => self.decode::<1>(&encoded[start..], elements, |bits| bits),
            2 => self.decode::<2>(&encoded[start..], elements, |bits| bits),
            4 => self.decode::<4>(&encoded[start..], elements, |bits| bits),
            _ => self.decode::<8>(&encoded[start..], elements, |bits| bits),
        };
        decoded.ok_or_else(|| error!(Io, "the model's file has changed since it was opened"))
    }

    /// An element is the lowest bytes of its number. That holds for half floats too, which are listed as their bits.
    fn decode<const SIZE: usize>(
        &self,
        mut encoded: &[u8],
        elements: &mut [u8],
        value: impl Fn(u64) -> u64,
    ) -> Option<()> {
        for element in elements.as_chunks_mut::<SIZE>().0 {
            element.copy_from_slice(&value(self.encoding.take(&mut encoded)?).to_le_bytes()[..SIZE]);
            encoded = encoded.get(usize::from(self.has_keys)..).unwrap_or_default();
        }
        Some(())
    }
}

/// The position after the first `count` varints of `bytes`, each of which ends with a byte whose highest bit is clear.
fn after_varints(bytes: &[u8], mut count: usize) -> usize {
    let mut position = 0;
    for word in bytes.as_chunks::<8>().0 {
        let ends = (!u64::from_le_bytes(*word) & 0x8080_8080_8080_8080).count_ones() as usize;
        if ends >= count {
            break;
        }
        (position, count) = (position + 8, count - ends);
    }
    while count > 0 && position < bytes.len() {
        (position, count) = (position + 1, count - usize::from(bytes[position] < 0x80));
    }
    position
}
