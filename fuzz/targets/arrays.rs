//! Any bytes as a file of inputs. They are refused, or give whole arrays that survive being written and read again.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/cli/src/files/mod.rs"]
mod files;
#[path = "../../crates/cli/src/out_of_memory.rs"]
mod out_of_memory;

use std::io::Cursor;

use tenstow_core::{DType, byte_size};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for array in files::parse(Cursor::new(bytes)).into_iter().flatten() {
        assert_eq!(byte_size(array.dtype, &array.shape).unwrap(), array.bytes.len());
        let mut written = Vec::new();
        files::npy::write(&mut written, array.dtype, &array.shape, &array.bytes).unwrap();
        let again = files::npy::read(&written[..]).unwrap();
        assert_eq!(again.shape, array.shape);
        assert!(array.dtype == DType::BF16 || (again.dtype, again.bytes) == (array.dtype, array.bytes));
    }
});
