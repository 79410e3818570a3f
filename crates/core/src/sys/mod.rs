//! Every system call that the standard library does not make portable, and every name that depends on the system.
//!
//! | Module | Job |
//! |---|---|
//! | `unix`, `windows` | The calls that differ. Both have the same functions, and one of them is compiled, as `os` |
//! | `pages` | Mapped memory and mapped files |
//! | `files` | Files without a name, devices, and the cache folder |
//! | `stamp` | Whether a file has changed |
//! | `cgroups`, `machine` | How much memory there is |
//! | [`libraries`] | The names and the folders of the GPUs' libraries, and loading them |

#![allow(unsafe_code)]

mod cgroups;
mod files;
pub mod libraries;
mod machine;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod pages;
mod stamp;

pub use self::files::{NULL_DEVICE, cache_folder, give_name, is_special, unnamed_file};
pub use self::machine::{available_memory, physical_memory};
pub use self::os::{lockable_memory, processor_name, read_at};
pub use self::pages::{MappedFile, Pages, trim_heap};
pub use self::stamp::FileStamp;

unsafe extern "C" {
    /// Ends the process. Unlike `exit`, it runs no handlers, which might allocate or wait for other threads.
    #[link_name = "_exit"]
    pub safe fn exit_at_once(status: std::ffi::c_int) -> !;
}
