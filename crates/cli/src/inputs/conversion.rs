//! Converts an array to the type of a model's input, where that cannot change what it means. NumPy's default types are
//! rarely a model's.

use std::io::{self, Write};

use tenstow_core::{DType, Result, Scalar, ensure, text};

use crate::files::Array;

/// Whether an array may be converted between these types. Integers never become floats, because pixels from 0 to 255
/// nearly always need scaling too.
pub fn is_possible(from: DType, to: DType) -> bool {
    from.is_float() || !to.is_float()
}

/// Converts `array` in place, or fails if a value would change. A float may round, but may not overflow.
pub fn convert(array: &mut Array, to: DType) -> Result<()> {
    let (from, name) = (array.dtype, text::printable(&array.name));
    if from == to {
        return Ok(());
    }
    let mut bytes = Vec::with_capacity(array.bytes.len() / from.size() * to.size());
    for value in array.bytes.chunks_exact(from.size()).map(|element| Scalar::read(from, element)) {
        value.write(to, &mut bytes);
        let fits = match (value, Scalar::read(to, &bytes[bytes.len() - to.size()..])) {
            (Scalar::Float(before), Scalar::Float(after)) => before.is_finite() == after.is_finite(),
            (Scalar::Float(before), Scalar::Int(after)) => before.fract() == 0.0 && before as i128 == after,
            (before, after) => before == after,
        };
        ensure!(
            fits,
            InvalidInput,
            "input '{name}' must be {to}, but it is {from} and holds {value}, which does not fit"
        );
    }
    let _ = writeln!(io::stderr(), "note: converted input '{name}' from {from} to {to}");
    (array.dtype, array.bytes) = (to, bytes);
    Ok(())
}
