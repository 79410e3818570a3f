//! `OrtAllocator`: a table of functions that either side may make, and both call.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use ort_sys::{OrtAllocator, OrtKeyValuePairs, OrtMemoryInfo, OrtStatusPtr};
use tenstow::Device;

use super::memory_info::{HOST, MemoryInfo};
use crate::abi::{FromC, Out, ToC, guarded};
use crate::pairs::Pairs;
use crate::status::{Result, Status};

/// What ONNX Runtime aligns to, so programs may rely on it.
pub const ALIGNMENT: usize = 64;

/// An allocator that may be the caller's. A program built for an older API has a shorter table, so only its start is read.
#[derive(Clone, Copy)]
pub struct Allocator {
    table: *mut OrtAllocator,
    allocate: unsafe extern "system" fn(*mut OrtAllocator, usize) -> *mut c_void,
    free: unsafe extern "system" fn(*mut OrtAllocator, *mut c_void),
}

// SAFETY: the API lets any thread call an allocator.
unsafe impl Send for Allocator {}
// SAFETY: as above.
unsafe impl Sync for Allocator {}

impl FromC<*mut OrtAllocator> for Allocator {
    type Raw = *mut OrtAllocator;

    unsafe fn from_c(table: Self::Raw) -> std::result::Result<Self, &'static str> {
        NonNull::new(table).ok_or("is null")?;
        // SAFETY: every version of the table has these fields.
        unsafe {
            let (allocate, free) = (*table).Alloc.zip((*table).Free).ok_or("lacks Alloc or Free")?;
            Ok(Self { table, allocate, free })
        }
    }
}

impl FromC<*const OrtAllocator> for Allocator {
    type Raw = *mut OrtAllocator;

    unsafe fn from_c(table: Self::Raw) -> std::result::Result<Self, &'static str> {
        // SAFETY: the contract is the same.
        unsafe { <Self as FromC<*mut OrtAllocator>>::from_c(table) }
    }
}

impl ToC<*mut OrtAllocator> for Allocator {
    fn to_c(self) -> *mut OrtAllocator {
        self.table
    }
}

impl Allocator {
    /// The library's own, on C's heap.
    pub fn heap() -> Self {
        Self { table: ptr::from_ref(&DEFAULT).cast_mut().cast(), allocate, free }
    }

    /// An allocator on C's heap, whose statistics are those of `device`.
    pub fn reporting_on(device: &Device, info: MemoryInfo) -> Self {
        let own = Box::into_raw(Box::new(Own { table: DEFAULT.table, info, device: Some(device.clone()) }));
        Self { table: own.cast(), allocate, free }
    }

    /// Frees what [`Self::reporting_on`] made. Its allocations stay valid.
    pub fn release(self) {
        if self.own().is_some_and(|own| own.device.is_some()) {
            // SAFETY: only `reporting_on` makes an allocator with a device, and the caller gives it up.
            drop(unsafe { Box::from_raw(self.table.cast::<Own>()) });
        }
    }

    /// Whether it is one of the library's.
    pub fn is_own(&self) -> bool {
        self.own().is_some()
    }

    fn own(&self) -> Option<&Own> {
        // SAFETY: every table has this field, and only those at the start of an `Own` hold the library's function there.
        unsafe { ptr::fn_addr_eq((*self.table).Info?, DEFAULT.table.Info?).then(|| &*self.table.cast::<Own>()) }
    }

    /// The kind of memory that it gives.
    pub fn memory_info<'a>(self) -> Result<&'a MemoryInfo> {
        // SAFETY: every table has this field, whose function returns null or what lives as long as the allocator.
        let info = unsafe { (*self.table).Info.and_then(|info| info(self.table).cast::<MemoryInfo>().as_ref()) };
        info.ok_or_else(|| Status::invalid("the allocator has no memory info"))
    }

    /// Takes over `start`, which this allocator is to free.
    pub fn adopt(self, start: *mut c_void) -> Allocation {
        Allocation { start, allocator: self }
    }

    /// Memory with arbitrary contents. For no bytes it is null.
    pub fn allocate(self, bytes: usize) -> Result<Allocation> {
        // SAFETY: the function is this table's.
        let start = if bytes == 0 { ptr::null_mut() } else { unsafe { (self.allocate)(self.table, bytes) } };
        if start.is_null() && bytes > 0 { Err(Status::out_of_memory(bytes)) } else { Ok(self.adopt(start)) }
    }

    /// An array of `items`. They are converted only once it has been allocated, so a failure loses none.
    pub fn array<C>(self, items: impl IntoIterator<Item: ToC<C>, IntoIter: ExactSizeIterator>) -> Result<Allocation> {
        let items = items.into_iter();
        let (len, array) = (items.len(), self.allocate(items.len() * size_of::<C>())?);
        for (index, item) in items.take(len).enumerate() {
            // SAFETY: the allocation has room for `len` items.
            unsafe { array.start.cast::<C>().add(index).write_unaligned(item.to_c()) };
        }
        Ok(array)
    }

    /// A copy of `text` that ends in a NUL.
    pub fn text(self, text: &str) -> Result<Allocation> {
        self.array::<u8>([text.as_bytes(), &[0]].concat())
    }

    /// An array of copies of `texts`.
    pub fn texts<'a>(self, texts: impl IntoIterator<Item = &'a str>) -> Result<Allocation> {
        self.array::<*mut c_char>(texts.into_iter().map(|text| self.text(text)).collect::<Result<Vec<_>>>()?)
    }

    pub fn free(self, start: *mut c_void) -> Result {
        drop(self.adopt(start));
        Ok(())
    }

    pub fn statistics(self) -> Result<Pairs> {
        Ok(self.own().map(Own::statistics).unwrap_or_default())
    }
}

/// Memory from an [`Allocator`], which is freed unless it is given to C.
pub struct Allocation {
    start: *mut c_void,
    allocator: Allocator,
}

impl Allocation {
    pub fn start(&self) -> *mut c_void {
        self.start
    }
}

impl<C> ToC<*mut C> for Allocation {
    fn to_c(self) -> *mut C {
        ManuallyDrop::new(self).start.cast()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.start.is_null() {
            // SAFETY: the memory is this allocator's. The caller's outlive their memory, and ours do not read their table.
            unsafe { (self.allocator.free)(self.allocator.table, self.start) };
        }
    }
}

/// One of the library's own allocators.
#[repr(C)]
struct Own {
    table: OrtAllocator,
    info: MemoryInfo,
    device: Option<Device>,
}

impl Own {
    /// The device's memory, under ONNX Runtime's names.
    fn statistics(&self) -> Pairs {
        let Some(memory) = self.device.as_ref().map(Device::memory) else { return Pairs::default() };
        let limit = memory.limit_bytes.map_or("-1".into(), |bytes| bytes.to_string());
        let (held, peak) = (memory.reserved_bytes.to_string(), memory.peak_bytes.to_string());
        Pairs::of([("Limit", &*limit), ("InUse", &held), ("TotalAllocated", &held), ("MaxInUse", &peak)])
    }
}

static DEFAULT: Own = Own {
    table: OrtAllocator {
        version: ort_sys::ORT_API_VERSION,
        Alloc: Some(allocate),
        Free: Some(free),
        Info: Some(own_info),
        Reserve: Some(reserve),
        GetStats: Some(own_statistics),
        AllocOnStream: None,
        Shrink: None,
    },
    info: HOST,
    device: None,
};

// It is C's heap rather than Rust's because programs for ONNX Runtime often pass its names to `free`.
extern "system" fn allocate(_: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    #[cfg(windows)]
    // SAFETY: the alignment is a power of two.
    return unsafe { libc::aligned_malloc(bytes, ALIGNMENT) };
    #[cfg(unix)]
    {
        let mut start = ptr::null_mut();
        // SAFETY: the alignment is a power of two, and larger than a pointer.
        let failure = unsafe { libc::posix_memalign(&mut start, ALIGNMENT, bytes) };
        if failure == 0 { start } else { ptr::null_mut() }
    }
}

extern "system" fn reserve(table: *const OrtAllocator, bytes: usize) -> *mut c_void {
    allocate(table.cast_mut(), bytes)
}

unsafe extern "system" fn free(_: *mut OrtAllocator, start: *mut c_void) {
    #[cfg(windows)]
    use libc::aligned_free as free;
    #[cfg(unix)]
    use libc::free;
    // SAFETY: the caller promises that `start` is null or came from `allocate`.
    unsafe { free(start) }
}

unsafe extern "system" fn own_info(table: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: this function is only in the tables at the start of an `Own`.
    unsafe { &(*table.cast::<Own>()).info }.to_c()
}

unsafe extern "system" fn own_statistics(table: *const OrtAllocator, out: *mut *mut OrtKeyValuePairs) -> OrtStatusPtr {
    guarded(|| {
        // SAFETY: this function is only in the tables at the start of an `Own`, and `out` is null or is for the result.
        let (own, out) = unsafe { (&*table.cast::<Own>(), Out::from_c(out)) };
        out.map_err(|fault| Status::invalid(format_args!("argument 2 of GetStats {fault}")))?.set(own.statistics());
        Ok(OrtStatusPtr::default())
    })
}
