//! The drivers of host memory, pageable and pinned.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use super::{Allocation, Driver, Limits};
use crate::{Result, error, sys, text};

fn allocation(pages: sys::Pages, bytes: usize) -> Allocation {
    Allocation::new(pages.as_ptr().expose_provenance(), bytes, pages)
}

/// Ordinary memory, straight from the kernel, so that what is freed stops being resident at once.
pub struct HostDriver;

// SAFETY: each allocation is a new mapping of whole pages, which it owns.
unsafe impl Driver for HostDriver {
    fn limits(&self) -> Limits {
        static TOTAL: LazyLock<usize> = LazyLock::new(|| sys::physical_memory().unwrap_or(isize::MAX as usize));
        Limits { total_bytes: *TOTAL, largest_allocation: *TOTAL, alignment: 64, shares_pages: true }
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        sys::Pages::map(bytes).map(|pages| allocation(pages, bytes)).map_err(|cause| error!(DeviceFull, "{cause}"))
    }
}

/// The CPU's pinned memory: pages that are locked into RAM.
pub struct LockedDriver;

// SAFETY: each allocation is a new mapping of whole pages, which it owns.
unsafe impl Driver for LockedDriver {
    fn limits(&self) -> Limits {
        HostDriver.limits()
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        sys::Pages::locked(bytes).map(|pages| allocation(pages, bytes)).map_err(|cause| match sys::lockable_memory() {
            Some(limit) => {
                error!(
                    DeviceFull,
                    "{cause}; the process may lock {} (RLIMIT_MEMLOCK, `ulimit -l`)",
                    text::exact_size(limit)
                )
            }
            None => error!(DeviceFull, "{cause}"),
        })
    }
}
