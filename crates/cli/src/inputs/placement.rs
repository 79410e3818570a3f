//! Reads an array straight into its place, in row-major order and in the model's type.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use tenstow::{DType, Device, Raw, Result, SharedTensor};
use tenstow_core::{WithContext, byte_size};

use super::conversion;
use crate::files::Array;

/// Reads `array` into a new tensor on the CPU `host`. Its memory is not cleared first, so a file that turns out shorter
/// than its header says has cost only what it had.
pub fn into_tensor(array: Array, dtype: DType, host: &Device) -> Result<SharedTensor> {
    assert_eq!(host.name(), "cpu", "only a CPU's memory has an address");
    let mut tensor = SharedTensor::new(dtype, &array.shape);
    let mut guard = tensor.write_only(host).context(|| format!("input '{}'", array.name))?;
    let write = |Raw { memory, offset, bytes, .. }| {
        let room = match bytes {
            0 => &mut [],
            // SAFETY: these bytes are the tensor's, in host memory, and the guard has the sole use of them.
            _ => unsafe { std::slice::from_raw_parts_mut(memory.cast::<MaybeUninit<u8>>().add(offset), bytes) },
        };
        place(array, dtype, |offset, elements| _ = room[offset..][..elements.len()].write_copy_of_slice(elements))
    };
    // SAFETY: `write` reads nothing, and keeps no handle. It has succeeded only if `place` has given it every byte.
    unsafe {
        guard.with_raw(write)??;
        guard.assume_init();
    }
    Ok(tensor)
}

/// Reads `array` into memory that is outside the limit.
pub fn into_bytes(array: Array, dtype: DType) -> Result<Vec<u8>> {
    let mut bytes = vec![0; byte_size(dtype, &array.shape)?];
    place(array, dtype, |offset, elements| bytes[offset..][..elements.len()].copy_from_slice(elements))?;
    Ok(bytes)
}

/// Gives `put` the elements as `dtype`, each with its offset in a dense tensor. If this succeeds, it has given them all.
fn place(array: Array, dtype: DType, mut put: impl FnMut(usize, &[u8])) -> Result<()> {
    let (size, total, mut done) = (dtype.size(), byte_size(dtype, &array.shape)?, 0);
    let mut columns = (array.is_fortran_order && total > 0).then(|| ColumnMajor::new(&array.shape, size));
    conversion::read_as(array, dtype, |piece| {
        match &mut columns {
            Some(columns) => piece.chunks_exact(size).for_each(|element| put(columns.advance(), element)),
            None => put(done, piece),
        }
        done += piece.len();
    })?;
    assert_eq!(done, total, "an array gives all its elements or fails");
    Ok(())
}

/// Walks a row-major tensor that is not empty, with its first axis changing fastest.
struct ColumnMajor {
    axes: Vec<Axis>,
    offset: usize,
}

struct Axis {
    size: usize,
    stride: usize,
    index: usize,
}

impl ColumnMajor {
    fn new(shape: &[usize], element_bytes: usize) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() * element_bytes;
        let axes = shape.iter().enumerate().map(|(axis, &size)| Axis { size, stride: stride(axis), index: 0 });
        Self { axes: axes.filter(|axis| axis.size > 1).collect(), offset: 0 }
    }

    /// The offset of the next element.
    fn advance(&mut self) -> usize {
        let offset = self.offset;
        for axis in &mut self.axes {
            (axis.index, self.offset) = (axis.index + 1, self.offset + axis.stride);
            if axis.index < axis.size {
                break;
            }
            (axis.index, self.offset) = (0, self.offset - axis.size * axis.stride);
        }
        offset
    }
}
