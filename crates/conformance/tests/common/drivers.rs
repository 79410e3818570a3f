//! A driver whose allocations a test controls.

use std::sync::Arc;

use tenstow_core::Result;
use tenstow_core::memory::{Allocation, Driver, Images, Limits, MemoryRange, Streams};

struct Intercepted<F>(Arc<dyn Driver>, F);

/// `driver`, with `allocate` in the place of its own allocation of buffers.
pub fn intercept(
    driver: Arc<dyn Driver>,
    allocate: impl Fn(&dyn Driver, usize) -> Result<Allocation> + Send + Sync + 'static,
) -> Arc<dyn Driver> {
    Arc::new(Intercepted(driver, allocate))
}

// SAFETY: the tests' interceptors return what the inner driver allocates, or an error.
unsafe impl<F: Fn(&dyn Driver, usize) -> Result<Allocation> + Send + Sync> Driver for Intercepted<F> {
    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        self.1(&*self.0, bytes)
    }

    fn finish_frees(&self) {
        self.0.finish_frees();
    }

    fn streams(&self) -> Option<&dyn Streams> {
        self.0.streams()
    }

    fn images(&self) -> Option<&dyn Images> {
        self.0.images()
    }

    unsafe fn fill(&self, range: MemoryRange, pattern: &[u8]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.0.fill(range, pattern) }
    }
}
