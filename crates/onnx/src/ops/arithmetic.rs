//! Elementwise arithmetic, logic, comparison and conversion.

use tenstow_compiler::Tensor;
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, Scalar};

use super::float8;
use crate::file::tensors::{SmallType, held_type_of};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Abs", |node| unary(node, Unary::Abs)),
    one("Acos", |node| unary(node, Unary::Acos)).since(7),
    one("Acosh", |node| unary(node, Unary::Acosh)).since(9),
    one("Add", |node| binary(node, Binary::Add)),
    one("And", |node| binary(node, Binary::And)),
    one("Asin", |node| unary(node, Unary::Asin)).since(7),
    one("Asinh", |node| unary(node, Unary::Asinh)).since(9),
    one("Atan", |node| unary(node, Unary::Atan)).since(7),
    one("Atanh", |node| unary(node, Unary::Atanh)).since(9),
    one("BitShift", bit_shift).since(11),
    one("BitwiseAnd", |node| binary(node, Binary::And)).since(18),
    one("BitwiseNot", |node| unary(node, Unary::Not)).since(18),
    one("BitwiseOr", |node| binary(node, Binary::Or)).since(18),
    one("BitwiseXor", |node| binary(node, Binary::Xor)).since(18),
    one("Cast", |node| held_type_of(node.int("to", 0)).and_then(|dtype| cast(node, dtype))),
    one("CastLike", |node| node.value(1).and_then(|like| cast(node, like.dtype()))).since(15),
    one("Ceil", |node| unary(node, Unary::Ceil)),
    one("Cos", |node| unary(node, Unary::Cos)).since(7),
    one("Cosh", |node| unary(node, Unary::Cosh)).since(9),
    one("Div", |node| binary(node, Binary::Div)),
    one("Equal", |node| binary(node, Binary::Equal)),
    one("Erf", |node| unary(node, Unary::Erf)).since(9),
    one("Exp", |node| unary(node, Unary::Exp)),
    one("Expm1", |node| unary(node, Unary::Expm1)).since(29),
    one("Floor", |node| unary(node, Unary::Floor)),
    one("Greater", |node| swapped(node, Binary::Less)),
    one("GreaterOrEqual", |node| swapped(node, Binary::LessOrEqual)).since(12),
    one("IsInf", is_inf).since(10),
    one("IsNaN", is_nan).since(9),
    one("Less", |node| binary(node, Binary::Less)),
    one("LessOrEqual", |node| binary(node, Binary::LessOrEqual)).since(12),
    one("Log", |node| unary(node, Unary::Log)),
    one("Log1p", |node| unary(node, Unary::Log1p)).since(29),
    one("Max", |node| variadic(node, Binary::Max)),
    one("Mean", mean),
    one("Min", |node| variadic(node, Binary::Min)),
    one("Mod", |node| binary(node, if node.flag("fmod") { Binary::Rem } else { Binary::Mod })).since(10),
    one("Mul", |node| binary(node, Binary::Mul)),
    one("Neg", |node| unary(node, Unary::Neg)),
    one("Not", |node| unary(node, Unary::Not)),
    one("Or", |node| binary(node, Binary::Or)),
    one("Pow", pow),
    one("Reciprocal", reciprocal),
    one("Round", |node| unary(node, Unary::Round)).since(11),
    one("Sign", |node| unary(node, Unary::Sign)).since(9),
    one("Sin", |node| unary(node, Unary::Sin)).since(7),
    one("Sinh", |node| unary(node, Unary::Sinh)).since(9),
    one("Sqrt", |node| unary(node, Unary::Sqrt)),
    one("Sub", |node| binary(node, Binary::Sub)),
    one("Sum", |node| variadic(node, Binary::Add)),
    one("Tan", |node| unary(node, Unary::Tan)).since(7),
    one("Where", |node| node.first().and_then(|[condition, a, b]| node.graph.select(&condition, &a, &b))).since(9),
    one("Xor", |node| binary(node, Binary::Xor)),
];

/// Casts the first input to `dtype`, or to the small type that this holds.
fn cast(node: &mut Node<'_, '_>, dtype: DType) -> Result<Tensor> {
    let (mut x, from, to) = (node.input(0)?, node.small.first_input, node.small.output);
    if let Some(SmallType::Float(format)) = from.filter(|_| from != to) {
        x = float8::decode(node, &x, format)?;
    }
    match to.filter(|_| from != to) {
        Some(SmallType::Integer(kind)) => node.graph.cast_to_sub_byte(&x, kind),
        Some(SmallType::Float(format)) => float8::encode(node, &x, format),
        None => node.graph.cast_exactly(&x, dtype),
    }
}

fn unary(node: &mut Node<'_, '_>, op: Unary) -> Result<Tensor> {
    let x = node.input(0)?;
    node.graph.unary(op, &x)
}

fn binary(node: &mut Node<'_, '_>, op: Binary) -> Result<Tensor> {
    let [a, b] = node.first()?;
    node.graph.binary(op, &a, &b)
}

/// Applies `op` to the two inputs in reverse order.
fn swapped(node: &mut Node<'_, '_>, op: Binary) -> Result<Tensor> {
    let [a, b] = node.first()?;
    node.graph.binary(op, &b, &a)
}

/// Multiplies each input by `share`, and folds them with `op`. Half floats come out as `float32`, so that they are
/// rounded only once.
fn combined(node: &mut Node<'_, '_>, op: Binary, share: f64) -> Result<Tensor> {
    let inputs = node.all()?;
    let mut term = |input: &Tensor| {
        let wide = node.graph.widen_half(input)?;
        if share == 1.0 { Ok(wide) } else { node.graph.binary_with(Binary::Mul, &wide, share) }
    };
    let terms = inputs.iter().map(&mut term).collect::<Result<Vec<_>>>()?;
    terms[1..].iter().try_fold(terms[0].clone(), |total, next| node.graph.binary(op, &total, next))
}

fn variadic(node: &mut Node<'_, '_>, op: Binary) -> Result<Tensor> {
    let result = combined(node, op, 1.0)?;
    node.graph.cast(&result, node.value(0)?.dtype())
}

fn mean(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (dtype, count) = (node.value(0)?.dtype(), node.inputs.len());
    // Scaling floats by a power of two rounds nothing, and keeps their sum from overflowing.
    let share = if dtype.is_float() { 1.0 / count.next_power_of_two() as f64 } else { 1.0 };
    let sum = combined(node, Binary::Add, share)?;
    let mean = node.graph.binary_with(Binary::Div, &sum, count as f64 * share)?;
    node.graph.cast(&mean, dtype)
}

fn bit_shift(node: &mut Node<'_, '_>) -> Result<Tensor> {
    binary(node, if node.string("direction", "") == "LEFT" { Binary::ShiftLeft } else { Binary::ShiftRight })
}

fn reciprocal(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let one = node.graph.scalar(x.dtype(), 1.0)?;
    node.graph.binary(Binary::Div, &one, &x)
}

/// A type that holds both operands of a power.
fn power_type(base: DType, exponent: DType) -> DType {
    match (base.is_float(), exponent.is_float()) {
        _ if base == exponent => base,
        (false, false) if base == DType::U64 => base,
        (false, false) => DType::I64,
        (true, _) if base != DType::F64 && (exponent == DType::F32 || exponent.size() <= 2) => DType::F32,
        _ => DType::F64,
    }
}

fn pow(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [base, exponent] = node.first()?;
    // A constant such as 2 needs no wider type, whichever it was saved in.
    let fits = |value: &Scalar| {
        let narrowed = value.cast(base.dtype());
        (narrowed.as_f64(), narrowed.as_i128()) == (value.as_f64(), value.as_i128())
    };
    let is_plain =
        base.dtype().is_float() && node.graph.values(&exponent)?.is_some_and(|values| values.iter().all(fits));
    let common = if is_plain { base.dtype() } else { power_type(base.dtype(), exponent.dtype()) };
    let (x, y) = (node.graph.cast(&base, common)?, node.graph.cast(&exponent, common)?);
    let power = node.graph.binary(Binary::Pow, &x, &y)?;
    node.graph.cast(&power, base.dtype())
}

fn is_nan(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let is_number = node.graph.binary(Binary::Equal, &x, &x)?;
    node.graph.unary(Unary::Not, &is_number)
}

fn is_inf(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    // Nothing equals NaN, so it stands for an infinity that is not looked for.
    let sought = |name, infinity| if node.int(name, 1) == 0 { f64::NAN } else { infinity };
    let (high, low) = (sought("detect_positive", f64::INFINITY), sought("detect_negative", f64::NEG_INFINITY));
    let (high, low) =
        (node.graph.binary_with(Binary::Equal, &x, high)?, node.graph.binary_with(Binary::Equal, &x, low)?);
    node.graph.binary(Binary::Or, &high, &low)
}
