//! What a run is given.

use std::fmt;

use tenstow_core::{DType, Element, Result, bytes_of, ensure};
use tenstow_vm::PlannedInput;

use crate::SharedTensor;

/// One input of a run: a [`SharedTensor`], through `into`, or borrowed memory, which the CPU reads where it is.
///
/// ```
/// use tenstow::{Device, Input, SharedTensor};
///
/// let ids = [101i64, 7592, 102];
/// let tensor = SharedTensor::from_slice(&Device::cpu(), &[1i64; 3], &[1, 3])?;
/// let inputs = [("input_ids", Input::from_slice(&ids, &[1, 3])), ("attention_mask", Input::from(&tensor))];
/// # Ok::<(), tenstow::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Input<'a>(pub(crate) tenstow_vm::Input<'a>);

impl<'a> Input<'a> {
    /// An input that borrows elements in row-major order, with their shape.
    pub fn from_slice<T: Element>(values: &'a [T], shape: &'a [usize]) -> Self {
        Self(tenstow_vm::Input::Host(T::DTYPE, bytes_of(values), shape))
    }

    /// An input that borrows the bytes of elements whose type is known only at run time. The bytes must be aligned for
    /// that type, and a `Bool` must be 0 or 1.
    pub fn from_bytes(dtype: DType, bytes: &'a [u8], shape: &'a [usize]) -> Result<Self> {
        expect_elements(dtype, bytes)?;
        let is_valid = dtype != DType::Bool || are_booleans(bytes);
        ensure!(is_valid, InvalidInput, "bool data holds a byte that is neither 0 nor 1");
        Ok(Self(tenstow_vm::Input::Host(dtype, bytes, shape)))
    }

    /// A shape without data, for [`Model::plan_for`](crate::Model::plan_for) and
    /// [`Session::reserve_for`](crate::Session::reserve_for). A run refuses it.
    pub fn placeholder(shape: &'a [usize]) -> Self {
        Self(tenstow_vm::Input::Placeholder(shape))
    }

    pub(crate) fn planned(self, name: &'a str) -> PlannedInput<'a> {
        self.0.planned(name)
    }
}

/// Refuses bytes that are not whole, aligned elements of `dtype`.
pub(crate) fn expect_elements(dtype: DType, bytes: &[u8]) -> Result<()> {
    let size = dtype.size();
    let is_aligned = bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(size);
    ensure!(is_aligned, InvalidInput, "{dtype} data must be aligned to {size} bytes");
    ensure!(bytes.len().is_multiple_of(size), InvalidInput, "{} bytes are no whole number of {dtype}", bytes.len());
    Ok(())
}

/// Whether each byte is 0 or 1. Many bytes are gathered side by side, so that the check costs no more than the read.
fn are_booleans(bytes: &[u8]) -> bool {
    let ((chunks, rest), mut seen) = (bytes.as_chunks::<128>(), [0; 128]);
    for chunk in chunks {
        seen.iter_mut().zip(chunk).for_each(|(seen, byte)| *seen |= byte);
    }
    seen.iter().chain(rest).fold(0, |all, byte| all | byte) < 2
}

impl<'a> From<&'a SharedTensor> for Input<'a> {
    fn from(tensor: &'a SharedTensor) -> Self {
        Self(tenstow_vm::Input::Tensor(&tensor.0))
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Input({:?})", self.0.shape())
    }
}
