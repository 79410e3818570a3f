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

/// Reads `array`, and gives `take` its pieces as `to`. It fails if a value would change: a float may round, but may not
/// overflow.
pub fn read_as(array: Array, to: DType, mut take: impl FnMut(&[u8])) -> Result<()> {
    let (from, name, mut converted) = (array.dtype, text::printable(&array.name), Vec::new());
    array.read(|piece| {
        // Any byte but 0 is true to NumPy, and a tensor must have 1 for it.
        if from == to && (to != DType::Bool || piece.iter().fold(0, |all, byte| all | byte) < 2) {
            take(piece);
            return Ok(());
        }
        converted.clear();
        for value in piece.chunks_exact(from.size()).map(|element| Scalar::read(from, element)) {
            value.write(to, &mut converted);
            let fits = match (value, Scalar::read(to, &converted[converted.len() - to.size()..])) {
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
        take(&converted);
        Ok(())
    })?;
    if from != to {
        let _ = writeln!(io::stderr(), "note: converted input '{name}' from {from} to {to}");
    }
    Ok(())
}
