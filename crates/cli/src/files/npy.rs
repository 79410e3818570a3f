//! NumPy's format for one array.

use std::io::{self, Read, Write};

use tenstow_core::{DType, Layout, Result, WithContext, bail, byte_size, ensure, text};

use super::Array;
use super::npy_header::Header;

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

pub fn read(mut reader: impl Read) -> Result<Array> {
    let Header { description, is_fortran_order, shape } = Header::read(&mut reader)?;
    let code = description.strip_prefix(['<', '>', '|', '=']).unwrap_or(&description);
    let Some(&(dtype, _)) = CODES.iter().find(|&&(_, known)| known == code) else {
        bail!(
            Unsupported,
            "expected an array of numbers or booleans, but its type is '{}'",
            description.escape_debug()
        );
    };
    let (wanted, size) = (byte_size(dtype, &shape)?, dtype.size());

    let mut bytes = Vec::new();
    let found =
        reader.take((wanted as u64).saturating_add(1)).read_to_end(&mut bytes).context(|| "cannot read the array")?;
    ensure!(
        found >= wanted,
        InvalidInput,
        "the array is truncated: {dtype} {} takes {wanted} bytes, but it has {found}",
        text::shape(&shape)
    );
    bytes.truncate(wanted);
    if description.starts_with('>') {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    if is_fortran_order {
        let stored =
            Layout::dense(&shape.iter().rev().copied().collect::<Vec<_>>()).select_axes((0..shape.len()).rev());
        bytes = (0..stored.len()).flat_map(|index| &bytes[stored.position(index) * size..][..size]).copied().collect();
    }
    Ok(Array { name: String::new(), dtype, shape, bytes })
}

pub fn write(mut writer: impl Write, dtype: DType, shape: &[usize], bytes: &[u8]) -> io::Result<()> {
    let Some((_, code)) = CODES.iter().find(|&&(known, _)| known == dtype) else {
        // NumPy has no bfloat16, and float32 holds each of its values.
        let widened: Vec<u8> = bytes.chunks_exact(2).flat_map(|half| [0, 0, half[0], half[1]]).collect();
        return write(writer, DType::F32, shape, &widened);
    };
    let sizes: String = shape.iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    // With its ten-byte preamble and its newline, the header fills a multiple of 64 bytes.
    let padded = (header.len() + 11).next_multiple_of(64) - 11;
    writer.write_all(b"\x93NUMPY\x01\x00")?;
    writer.write_all(&(padded as u16 + 1).to_le_bytes())?;
    writeln!(writer, "{header:padded$}")?;
    writer.write_all(bytes)
}
