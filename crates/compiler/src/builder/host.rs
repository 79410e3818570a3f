//! Runs one primitive on the host, on bytes that no pool holds.

#![allow(unsafe_code)]

use tenstow_core::memory::MemoryRange;
use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Launch, Layout, Memory, Operand, Result, Source};

/// Bytes that are aligned for any element.
pub(super) struct Bytes {
    words: Vec<u64>,
    len: usize,
}

impl Bytes {
    pub fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(8)], len }
    }

    fn as_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    fn range(&mut self) -> MemoryRange {
        MemoryRange::of_host(std::ptr::from_mut(self.as_mut()))
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

/// Reads the part of `source` that `layout` spans, and returns it with the view of that.
pub(super) fn read(source: &dyn Source, dtype: DType, mut layout: Layout) -> Result<(Bytes, Operand)> {
    let (span, size) = (layout.span().unwrap_or_default(), dtype.size());
    let mut bytes = Bytes::zeroed(span.len() * size);
    source.read(span.start * size, bytes.as_mut())?;
    layout.offset -= span.start;
    Ok((bytes, Operand::strided(dtype, layout)))
}

/// Runs a primitive on a host's back end. Each of `outputs` is a view of one of `results`.
pub(super) fn launch(
    backend: &dyn Backend,
    primitive: &Primitive,
    inputs: Vec<(Bytes, Operand)>,
    dims: &[i64],
    outputs: &[Operand],
    results: &mut [Bytes],
) -> Result<()> {
    let (mut contents, inputs): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
    let kernel = backend.prepare(Launch { primitive, inputs: &inputs, outputs, dims })?;
    let mut scratch = Bytes::zeroed(kernel.scratch_bytes());
    let ranges: Vec<_> = contents.iter_mut().chain(results).map(Bytes::range).collect();
    // SAFETY: the back end runs on host memory, and each range is a separate, initialised, aligned buffer.
    unsafe { kernel.launch(Memory { operands: &ranges, scratch: scratch.range(), ..Memory::default() }) }
}
