//! Bytes on the host that C may read and write between calls.

#![allow(unsafe_code)]

use std::alloc::{Layout, alloc_zeroed};
use std::any::Any;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;

use tenstow::{DType, Device, SharedTensor};

use super::allocator::{ALIGNMENT, Allocation, Allocator};
use crate::status::{Result, Status};

pub struct Memory {
    start: *mut u8,
    len: usize,
    _owner: Option<Box<dyn Any>>,
}

// SAFETY: the owners are allocations and tensors, which any thread may drop. As with ONNX Runtime, the caller does not
// change a value's bytes while a run uses them.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// The caller's own memory, which it promises to keep for as long as the value lives.
    pub fn borrowing(start: *mut c_void, len: usize) -> Self {
        Self { start: start.cast(), len, _owner: None }
    }

    /// The first `len` bytes of an allocation that the caller has filled.
    pub fn owning(allocation: Allocation, len: usize) -> Self {
        Self { start: allocation.start().cast(), len, _owner: Some(Box::new(allocation)) }
    }

    pub fn zeroed(allocator: Allocator, len: usize) -> Result<Self> {
        if allocator.is_own() {
            return Self::untouched_zeros(len).ok_or_else(|| Status::out_of_memory(len));
        }
        let memory = Self::owning(allocator.allocate(len)?, len);
        // SAFETY: it has just been allocated with this length.
        unsafe { memory.address().write_bytes(0, len) };
        Ok(memory)
    }

    /// Zeros whose pages are not resident until they are written. The heap gives those only if it need not align them.
    fn untouched_zeros(len: usize) -> Option<Self> {
        let layout = Layout::array::<u8>(len.checked_add(ALIGNMENT)?).ok()?;
        // SAFETY: the layout is not empty, and is that of a vector with this capacity.
        let mut owner = unsafe { Vec::from_raw_parts(NonNull::new(alloc_zeroed(layout))?.as_ptr(), 0, layout.size()) };
        let start = owner.as_mut_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT));
        Some(Self { start, len, _owner: Some(Box::new(owner)) })
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let memory = Self::owning(Allocator::heap().allocate(bytes.len())?, bytes.len());
        // SAFETY: it has just been allocated with this length.
        unsafe { memory.address().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(memory)
    }

    /// Takes over `tensor`, and the memory that it has on `host`. After an error the tensor is as it was.
    pub fn taking(tensor: &mut SharedTensor, host: &Device) -> Result<Self> {
        // That leaves no other copy current, so the bytes are C's to change.
        tensor.read_write(host)?;
        let bytes = tensor.read(host)?.as_bytes()?;
        let (start, len) = (ptr::with_exposed_provenance_mut(bytes.as_ptr().expose_provenance()), bytes.len());
        let empty = SharedTensor::new(tensor.dtype(), &[0]);
        Ok(Self { start, len, _owner: Some(Box::new(std::mem::replace(tensor, empty))) })
    }

    /// The address that C is given, which is null if there are no bytes.
    pub fn start(&self) -> *mut c_void {
        if self.len == 0 { ptr::null_mut() } else { self.start.cast() }
    }

    /// Whether Rust may take the bytes as numbers of `dtype`.
    pub fn is_aligned_for(&self, dtype: DType) -> bool {
        self.address().addr().is_multiple_of(dtype.size())
    }

    /// The address for a slice, which is never null.
    fn address(&self) -> *mut u8 {
        if self.len == 0 { ptr::dangling_mut::<u64>().cast() } else { self.start }
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes live as long as `self`, and a run writes only memory that overlaps none of its others.
        unsafe { slice::from_raw_parts(self.address(), self.len) }
    }

    /// The bytes of an output, for its run to write.
    ///
    /// # Safety
    /// While they are borrowed, no slice is made of any memory that overlaps them.
    #[allow(clippy::mut_from_ref)]
    unsafe fn bytes_mut(&self) -> &mut [u8] {
        // SAFETY: by the contract.
        unsafe { slice::from_raw_parts_mut(self.address(), self.len) }
    }

    /// Overwrites the bytes with those of `source`, which has as many.
    pub fn overwrite(&self, source: &Self) {
        assert_eq!(self.len, source.len);
        // SAFETY: both have that length, and this copy allows them to overlap.
        unsafe { self.address().copy_from(source.address(), self.len) };
    }

    /// Calls `run` with the bytes of each of `outputs` that overlaps no other and none of `inputs`, which are all that it
    /// may read meanwhile.
    pub fn lend<T>(inputs: &[&Self], outputs: &[Option<&Self>], run: impl FnOnce(Vec<Option<&mut [u8]>>) -> T) -> T {
        let all = outputs.iter().copied().chain(inputs.iter().copied().map(Some));
        let span = |(position, memory): (usize, Option<&Self>)| {
            memory.map(|memory| (memory.start.addr(), memory.len, position))
        };
        let mut spans: Vec<_> = all.enumerate().filter_map(span).filter(|&(_, len, _)| len > 0).collect();
        spans.sort_unstable();
        // A span that overlaps any other starts before an earlier one ends, or ends after the next one starts.
        let (mut overlaps, mut reached) = (vec![false; outputs.len() + inputs.len()], 0);
        for (index, &(start, len, position)) in spans.iter().enumerate() {
            let end = start.saturating_add(len);
            overlaps[position] = start < reached || spans.get(index + 1).is_some_and(|&(next, ..)| next < end);
            reached = reached.max(end);
        }
        let apart = outputs.iter().zip(overlaps).map(|(output, overlaps)| output.filter(|_| !overlaps));
        // SAFETY: it overlaps nothing else that is in use.
        run(apart.map(|output| output.map(|output| unsafe { output.bytes_mut() })).collect())
    }
}
