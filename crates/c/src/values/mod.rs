//! What runs take and return. Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `memory_info` | Names of kinds of memory |
//! | `allocator` | The caller's allocators, and the library's own |
//! | `memory` | Bytes on the host that C may read and write |
//! | `types` | Element types, shapes and the types of values |
//! | `tensor` | Tensors of numbers or strings, on the host or on a GPU |
//! | `value` | `OrtValue`: a tensor, a sequence or a map |
//! | `strings` | The entries for tensors of strings |
//! | `encoding` | The strings, maps and sequences for which a model's numbers stand |

pub mod allocator;
pub mod encoding;
pub mod memory;
pub mod memory_info;
pub mod strings;
pub mod tensor;
pub mod types;
pub mod value;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even after a panic, which has been reported as a status.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
