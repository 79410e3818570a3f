//! Ends the command with a message and status 1 when the heap is exhausted, where Rust would abort.
//!
//! Tensors are mapped by the host's driver, which reports its own failures. This covers all else, other crates' vectors too.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;

use tenstow_core::{lock, sys, text};

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

/// The start of the out-of-memory message. It is `None` where the command is not running, as in a Python program.
static SUBJECT: Mutex<Option<String>> = Mutex::new(None);

/// Does `work`, and blames `subject` if memory runs out meanwhile.
pub fn blame<T>(subject: impl Display, work: impl FnOnce() -> T) -> T {
    let subject = text::printable(&subject.to_string());
    let outer = lock(&SUBJECT).replace(subject);
    let result = work();
    *lock(&SUBJECT) = outer;
    result
}

/// Returns `block`, or ends the command if it is null. This allocates nothing, and nothing allocates while it holds the
/// lock on [`SUBJECT`].
fn checked(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null()
        && let Some(subject) = &*lock(&SUBJECT)
    {
        let _ = writeln!(io::stderr(), "error: {subject}: out of memory: the system has no room for {bytes} bytes");
        sys::exit_at_once(1);
    }
    block
}

struct Reporting;

// SAFETY: every call is passed on to the system's allocator, and none unwinds.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        checked(unsafe { System.realloc(block, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}
