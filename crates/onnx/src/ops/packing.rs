//! Operators on the bits of elements.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::padding::to_size;
use super::{Operator, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] =
    &[one("BitCast", bit_cast).since(26).on_host(), one("Pack", pack).since(29), one("Unpack", unpack).since(29)];

fn bit_cast(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    call.graph.reinterpret(&x, call.dtype("to", x.dtype())?)
}

/// A way to write a number: so many digits in a base, the least significant first.
#[derive(Clone, Copy)]
struct Numeral {
    base: i64,
    digits: i64,
}

impl Numeral {
    fn binary(digits: usize) -> Self {
        Self { base: 2, digits: digits as i64 }
    }

    /// A group of the node's codes, and the bits that hold it.
    fn of_codes(call: &Call<'_, '_>) -> Result<[Self; 2]> {
        let codes = match (call.int("bits", 0), call.int("radix", 0), call.int("group_size", 0)) {
            (bits @ 1..=8, 0, 0) => Self { base: 1 << bits, digits: 1 },
            (0, base @ 2..=256, digits @ 1..64) => Self { base, digits },
            _ => bail!(InvalidModel, "it needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size"),
        };
        let Some(values) = codes.base.checked_pow(codes.digits as u32) else {
            bail!(InvalidModel, "its groups overflow int64")
        };
        Ok([codes, Self::binary((values - 1).ilog2() as usize + 1)])
    }

    fn places(self, call: &mut Call<'_, '_>) -> Result<Tensor> {
        let places = (0..self.digits as u32).map(|digit| self.base.pow(digit).into());
        call.graph.literal(DType::I64, &[self.digits as usize], places)
    }

    /// The numbers whose digits lie along the last axis, which is padded with zeros.
    fn join(self, call: &mut Call<'_, '_>, digits: &Tensor) -> Result<Tensor> {
        let last = digits.rank() - 1;
        let count = digits.shape()[last].ceil_div(self.digits);
        let padded = to_size(call, digits, last, &(&count * self.digits), 0.0)?;
        let terms = padded.split_axis(last, &count, &Dim::of(self.digits)).to(DType::I64) * self.places(call)?;
        let terms = call.graph.eval(terms)?;
        Ok(call.graph.reduce(Reduction::Sum, &terms, &[last + 1])?.remove_axis(last + 1))
    }

    /// The first `count` digits of the numbers along the last axis, which has that many.
    fn split(self, call: &mut Call<'_, '_>, numbers: &Tensor, count: &Dim) -> Result<Tensor> {
        let last = numbers.rank() - 1;
        let digits =
            (numbers.insert_axis(last + 1).to(DType::I64) / self.places(call)?).combine(Binary::Rem, self.base);
        let digits = call.graph.eval(digits.to(DType::U8))?;
        Ok(call.graph.flatten_from(&digits, last)?.narrow(last, &Dim::ZERO, count))
    }
}

fn word(dtype: DType) -> Result<Numeral> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), InvalidModel, "words must be uint8 or uint32, not {dtype}");
    Ok(Numeral::binary(8 * dtype.size()))
}

fn pack(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, dtype, [codes, field]) = (call.input(0)?, call.dtype("output_type", DType::U8)?, Numeral::of_codes(call)?);
    let (axis, last) = (call.axis(-1, x.rank())?, x.rank() - 1);
    let groups = codes.join(call, &x.move_axis(axis, last))?;
    let bits = field.split(call, &groups, &(&groups.shape()[last] * field.digits))?;
    let words = word(dtype)?.join(call, &bits)?;
    call.graph.cast(&words.move_axis(last, axis), dtype)
}

fn unpack(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (x, count, [codes, field]) = (call.input(0)?, call.dim(1)?, Numeral::of_codes(call)?);
    let (axis, last, word) = (call.axis(-1, x.rank())?, x.rank() - 1, word(x.dtype())?);
    call.graph.require_at_least(&count, &Dim::ZERO, "its count is {}, which is less than {}")?;
    let used = count.ceil_div(codes.digits) * field.digits;
    call.graph.require_equal(
        &x.shape()[axis],
        &used.ceil_div(word.digits),
        "it has {} words, but its count needs {}",
    )?;
    let bits = word.split(call, &x.move_axis(axis, last), &used)?;
    let groups = field.join(call, &bits)?;
    Ok(codes.split(call, &groups, &count)?.move_axis(last, axis))
}
