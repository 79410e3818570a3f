//! Turns arrays of strings into their positions among a model's strings.

use std::collections::HashMap;
use std::io::Cursor;

use tenstow::{DType, Encoding, Model, Result, TensorInfo};
use tenstow_core::{bail, text};

use crate::files::{Array, Data};

/// `array` as its input takes it. Only an input of strings takes an array of those, and it takes no other.
pub fn encode(array: Array, wanted: &[TensorInfo], model: &Model) -> Result<Array> {
    let Some(info) = wanted.iter().find(|info| info.name == array.name) else { return Ok(array) };
    let name = text::printable(&array.name);
    let width = match (array.characters, info.encoding == Some(Encoding::Strings)) {
        (None, false) => return Ok(array),
        (Some(width), true) => width,
        (None, true) => bail!(InvalidInput, "input '{name}' must be strings, but it is {}", array.dtype),
        (Some(_), false) => bail!(InvalidInput, "input '{name}' must be {}, but it is strings", info.dtype),
    };
    let table: HashMap<_, _> = model.strings().iter().zip(0i64..).collect();
    let encoded = Array::new(array.name.clone(), DType::I64, array.shape.clone(), Data::Held(Vec::new()));
    let (is_fortran_order, shape) = (array.is_fortran_order, [&array.shape[..], &[width]].concat());
    let (mut string, mut count, mut positions) = (String::new(), 0, Vec::new());
    Array { shape, ..array }.read(|piece| {
        for &code in piece.as_chunks().0 {
            string.push(char::from_u32(u32::from_le_bytes(code)).unwrap_or(char::REPLACEMENT_CHARACTER));
            count += 1;
            if count % width == 0 {
                string.truncate(string.trim_end_matches('\0').len());
                positions.extend(table.get(&string).unwrap_or(&-1).to_le_bytes());
                string.clear();
            }
        }
        Ok(())
    })?;
    Ok(Array { is_fortran_order, data: Data::Stream(Box::new(Cursor::new(positions))), ..encoded })
}
