//! Operators on the bits of elements.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::padding::to_size;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] =
    &[one("BitCast", bit_cast).since(26).on_host(), one("Pack", pack).since(29), one("Unpack", unpack).since(29)];

fn bit_cast(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    node.graph.reinterpret(&x, node.dtype("to", x.dtype())?)
}

/// A positional notation with a fixed number of digits, the least significant first.
#[derive(Clone, Copy)]
struct Numeral {
    base: i64,
    digits: i64,
}

impl Numeral {
    fn binary(digits: usize) -> Self {
        Self { base: 2, digits: digits as i64 }
    }

    /// The two notations of one group of the node's codes: with the codes as digits, and in binary.
    fn of_codes(node: &Node<'_, '_>) -> Result<[Self; 2]> {
        let codes = match (node.int("bits", 0), node.int("radix", 0), node.int("group_size", 0)) {
            (bits @ 1..=8, 0, 0) => Self { base: 1 << bits, digits: 1 },
            (0, base @ 2..=256, digits @ 1..64) => Self { base, digits },
            _ => bail!(InvalidModel, "it needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size"),
        };
        let Some(values) = codes.base.checked_pow(codes.digits as u32) else {
            bail!(InvalidModel, "its groups overflow int64")
        };
        Ok([codes, Self::binary((values - 1).ilog2() as usize + 1)])
    }

    /// The place value of each digit, as a constant.
    fn places(self, node: &mut Node<'_, '_>) -> Result<Tensor> {
        let places = (0..self.digits as u32).map(|digit| self.base.pow(digit).into());
        node.graph.literal(DType::I64, &[self.digits as usize], places)
    }

    /// Combines the digits along the last axis into numbers. The axis is first padded with zeros to whole numbers.
    fn join(self, node: &mut Node<'_, '_>, digits: &Tensor) -> Result<Tensor> {
        let last = digits.rank() - 1;
        let count = digits.shape()[last].ceil_div(self.digits);
        let padded = to_size(node, digits, last, &(&count * self.digits), 0.0)?;
        let terms = padded.split_axis(last, &count, &Dim::of(self.digits)).to(DType::I64) * self.places(node)?;
        let terms = node.graph.eval(terms)?;
        Ok(node.graph.reduce(Reduction::Sum, &terms, &[last + 1])?.remove_axis(last + 1))
    }

    /// Expands the numbers along the last axis into their digits, and keeps the first `count` of those.
    fn split(self, node: &mut Node<'_, '_>, numbers: &Tensor, count: &Dim) -> Result<Tensor> {
        let last = numbers.rank() - 1;
        let digits =
            (numbers.insert_axis(last + 1).to(DType::I64) / self.places(node)?).combine(Binary::Rem, self.base);
        let digits = node.graph.eval(digits.to(DType::U8))?;
        Ok(node.graph.flatten_from(&digits, last)?.narrow(last, &Dim::ZERO, count))
    }
}

fn word(dtype: DType) -> Result<Numeral> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), InvalidModel, "words must be uint8 or uint32, not {dtype}");
    Ok(Numeral::binary(8 * dtype.size()))
}

fn pack(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, dtype, [codes, field]) = (node.input(0)?, node.dtype("output_type", DType::U8)?, Numeral::of_codes(node)?);
    let (axis, last) = (node.axis(-1, x.rank())?, x.rank() - 1);
    let groups = codes.join(node, &x.move_axis(axis, last))?;
    let bits = field.split(node, &groups, &(&groups.shape()[last] * field.digits))?;
    let words = word(dtype)?.join(node, &bits)?;
    node.graph.cast(&words.move_axis(last, axis), dtype)
}

fn unpack(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (x, count, [codes, field]) = (node.input(0)?, node.dim(1)?, Numeral::of_codes(node)?);
    let (axis, last, word) = (node.axis(-1, x.rank())?, x.rank() - 1, word(x.dtype())?);
    node.graph.require_at_least(&count, &Dim::ZERO, "its count is {}, which is less than {}")?;
    let used = count.ceil_div(codes.digits) * field.digits;
    node.graph.require_equal(
        &x.shape()[axis],
        &used.ceil_div(word.digits),
        "it has {} words, but its count needs {}",
    )?;
    let bits = word.split(node, &x.move_axis(axis, last), &used)?;
    let groups = field.join(node, &bits)?;
    Ok(codes.split(node, &groups, &count)?.move_axis(last, axis))
}
