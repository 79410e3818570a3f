//! NumPy's format for one array.

use std::io::{self, Read, Write};

use tenstow_core::{DType, Result, bail};

use super::npy_header::Header;
use super::{Array, Data};

const CODES: [(DType, &str); 12] = [
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::Bool, "b1"),
];

/// The bytes of `bfloat16` that are widened at a time.
const WIDENED_BYTES: usize = 32 << 10;

/// The array in a file of at most `len` bytes.
pub fn open(mut file: impl Read + 'static, len: u64) -> Result<Array> {
    let array = describe(&mut file, len)?;
    Ok(Array { data: Data::Stream(Box::new(file)), ..array })
}

/// Reads the header of a file of at most `len` bytes, and gives its array with no data yet.
pub(super) fn describe(file: impl Read, len: u64) -> Result<Array> {
    let mut file = file.take(len);
    let Header { description, is_fortran_order, shape } = Header::read(&mut file)?;
    let code = description.strip_prefix(['<', '>', '|', '=']).unwrap_or(&description);
    let characters = code.strip_prefix('U').and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let number = CODES.iter().find(|&&(_, known)| known == code).map(|&(dtype, _)| dtype);
    let Some(dtype) = number.or(characters.map(|_| DType::U32)) else {
        bail!(
            Unsupported,
            "expected an array of numbers, booleans or str, but its type is '{}'",
            description.escape_debug()
        );
    };
    let array = Array::new(String::new(), dtype, shape, Data::Held(Vec::new()));
    array.expect_within(file.limit())?;
    Ok(Array { characters, is_big_endian: description.starts_with('>'), is_fortran_order, ..array })
}

pub fn write(mut writer: impl Write, dtype: DType, shape: &[usize], bytes: &[u8]) -> io::Result<()> {
    // NumPy has no bfloat16, and float32 holds each of its values.
    let stored = if dtype == DType::BF16 { DType::F32 } else { dtype };
    let (_, code) = CODES.iter().find(|&&(known, _)| known == stored).expect("NumPy has every other type");
    write_header(&mut writer, code, shape)?;
    if stored == dtype {
        return writer.write_all(bytes);
    }
    bytes.chunks(WIDENED_BYTES).try_for_each(|piece| {
        writer.write_all(&piece.chunks_exact(2).flat_map(|half| [0, 0, half[0], half[1]]).collect::<Vec<_>>())
    })
}

/// Writes an array of strings, each padded to the length of the longest.
pub fn write_strings(mut writer: impl Write, shape: &[usize], strings: &[&str]) -> io::Result<()> {
    let width = strings.iter().map(|string| string.chars().count()).fold(1, usize::max);
    write_header(&mut writer, &format!("U{width}"), shape)?;
    strings.iter().try_for_each(|string| {
        let characters = string.chars().chain(std::iter::repeat('\0')).take(width);
        writer.write_all(&characters.flat_map(|character| u32::from(character).to_le_bytes()).collect::<Vec<_>>())
    })
}

fn write_header(mut writer: impl Write, code: &str, shape: &[usize]) -> io::Result<()> {
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    // With its ten-byte preamble and its newline, the header fills a multiple of 64 bytes.
    let padded = (header.len() + 11).next_multiple_of(64) - 11;
    writer.write_all(b"\x93NUMPY\x01\x00")?;
    writer.write_all(&(padded as u16 + 1).to_le_bytes())?;
    writeln!(writer, "{header:padded$}")
}
