//! Any bytes as a file of inputs. They are refused, or give whole arrays that survive being written and read again.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/cli/src/files/mod.rs"]
mod files;
#[path = "../../crates/cli/src/out_of_memory.rs"]
mod out_of_memory;

use files::Array;
use tenstow_core::{DType, Result, byte_size};

fn arrays(file: &[u8]) -> impl Iterator<Item = Array> + use<> {
    files::parse(file.to_vec().into()).into_iter().flatten().filter_map(|entry| entry.array.ok())
}

fn elements(array: Array) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    array.read(|piece| Ok(bytes.extend(piece))).map(|()| bytes)
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    for array in arrays(file) {
        let (dtype, shape) = (array.dtype, array.shape.clone());
        let Ok(bytes) = elements(array) else { continue };
        assert_eq!(byte_size(dtype, &shape).unwrap(), bytes.len());
        let mut written = Vec::new();
        files::npy::write(&mut written, dtype, &shape, &bytes).unwrap();
        let again = arrays(&written).next().unwrap();
        assert_eq!(again.shape, shape);
        assert!(dtype == DType::BF16 || (again.dtype, elements(again).unwrap()) == (dtype, bytes));
    }
});
