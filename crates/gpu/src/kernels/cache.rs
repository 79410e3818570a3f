//! The kernels that a device has compiled, by their source. Different kernels compile at the same time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tenstow_core::{Result, lock};

use super::compiler::{Compiled, Compiler};

/// A kernel, or its place while it is compiled under this lock. A failure leaves it empty, for the next try.
type Entry = Arc<Mutex<Option<Arc<dyn Compiled>>>>;

pub struct KernelCache {
    pub compiler: Box<dyn Compiler>,
    entries: Mutex<HashMap<String, Entry>>,
}

impl KernelCache {
    pub fn new(compiler: impl Compiler + 'static) -> Self {
        Self { compiler: Box::new(compiler), entries: Mutex::default() }
    }

    /// The kernel for `source`. This waits if another thread is compiling it.
    pub fn get(&self, source: &str) -> Result<Arc<dyn Compiled>> {
        let (entry, count) = {
            let mut entries = lock(&self.entries);
            (Arc::clone(entries.entry(source.into()).or_default()), entries.len())
        };
        let mut kernel = lock(&entry);
        let build = || tracing::info_span!("build", kernel = count).in_scope(|| self.compiler.compile(source));
        let built = kernel.clone().map_or_else(build, Ok)?;
        Ok(Arc::clone(kernel.insert(built)))
    }

    /// Whether any thread has asked for `source` yet.
    pub fn knows(&self, source: &str) -> bool {
        lock(&self.entries).contains_key(source)
    }
}
