//! Conversions between `float32` and the bytes that hold floats of 8 bits.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, Scalar};

use crate::file::tensors::Float8;
use crate::lower::node::Node;

/// The `float32` numbers that `bytes` stand for.
pub(super) fn decode(node: &mut Node<'_, '_>, bytes: &Tensor, format: Float8) -> Result<Tensor> {
    let values = node.graph.literal(DType::F32, &[256], (0..256).map(|bits| Scalar::Float(format.value(bits))))?;
    node.graph.cast(bytes, DType::I32).and_then(|indices| node.graph.gather(&values, &indices, 0))
}

/// The bytes of the floats nearest to `x`, with ties to even. What is too large becomes the largest one, unless the
/// attribute `saturate` is 0.
pub(super) fn encode(node: &mut Node<'_, '_>, x: &Tensor, format: Float8) -> Result<Tensor> {
    let (x, unit) = (node.graph.cast(x, DType::F32)?, 1 << format.mantissa_bits);
    let (is_number, largest) = (x.equals(&x), format.value(format.largest_bits()));
    let steps = is_number.choose(x.apply(Unary::Abs), 0).at_most(2.0 * largest) / format.least();
    // The logarithm may be off by one just beside a power of two, to which either exponent then rounds.
    let exponent = ((&steps / unit).at_least(1).apply(Unary::Log) * std::f64::consts::LOG2_E).to(DType::U32);
    let spacing = Formula::from(1).combine(Binary::ShiftLeft, &exponent).to(DType::F32);
    let size = exponent * unit + (steps / spacing).apply(Unary::Round).to(DType::U32);
    let size = size.at_most(format.largest_bits() + i64::from(node.int("saturate", 1) == 0));
    let is_negative = if format.has_one_zero { x.below(0) & size.above(0) } else { x.below(0) | (1.0 / &x).below(0) };
    node.graph.eval(is_number.choose(is_negative.choose(&size | 0x80, &size), format.nan_bits()).to(DType::U8))
}
