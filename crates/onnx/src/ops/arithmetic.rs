//! Elementwise arithmetic, logic, comparison and conversion.

use tenstow_compiler::Tensor;
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, Scalar};

use super::{Operator, one};
use crate::call::Call;
use crate::tensors::dtype_of;

pub(super) const OPERATORS: &[Operator] = &[
    one("Abs", |call| unary(call, Unary::Abs)),
    one("Acos", |call| unary(call, Unary::Acos)),
    one("Acosh", |call| unary(call, Unary::Acosh)).since(9),
    one("Add", |call| binary(call, Binary::Add)),
    one("And", |call| binary(call, Binary::And)),
    one("Asin", |call| unary(call, Unary::Asin)),
    one("Asinh", |call| unary(call, Unary::Asinh)).since(9),
    one("Atan", |call| unary(call, Unary::Atan)),
    one("Atanh", |call| unary(call, Unary::Atanh)).since(9),
    one("BitShift", bit_shift).since(11),
    one("BitwiseAnd", |call| binary(call, Binary::And)).since(18),
    one("BitwiseNot", |call| unary(call, Unary::Not)).since(18),
    one("BitwiseOr", |call| binary(call, Binary::Or)).since(18),
    one("BitwiseXor", |call| binary(call, Binary::Xor)).since(18),
    one("Cast", |call| call.input(0).and_then(|x| call.graph.cast_exactly(&x, dtype_of(call.int("to", 0))?))),
    one("CastLike", |call| call.first().and_then(|[x, like]| call.graph.cast_exactly(&x, like.dtype()))).since(15),
    one("Ceil", |call| unary(call, Unary::Ceil)),
    one("Cos", |call| unary(call, Unary::Cos)),
    one("Cosh", |call| unary(call, Unary::Cosh)).since(9),
    one("Div", |call| binary(call, Binary::Div)),
    one("Equal", |call| binary(call, Binary::Equal)),
    one("Erf", |call| unary(call, Unary::Erf)).since(9),
    one("Exp", |call| unary(call, Unary::Exp)),
    one("Expm1", |call| unary(call, Unary::Expm1)).since(29),
    one("Floor", |call| unary(call, Unary::Floor)),
    one("Greater", |call| swapped(call, Binary::Less)),
    one("GreaterOrEqual", |call| swapped(call, Binary::LessOrEqual)).since(12),
    one("IsInf", is_inf).since(10),
    one("IsNaN", is_nan).since(9),
    one("Less", |call| binary(call, Binary::Less)),
    one("LessOrEqual", |call| binary(call, Binary::LessOrEqual)).since(12),
    one("Log", |call| unary(call, Unary::Log)),
    one("Log1p", |call| unary(call, Unary::Log1p)).since(29),
    one("Max", |call| variadic(call, Binary::Max)),
    one("Mean", mean),
    one("Min", |call| variadic(call, Binary::Min)),
    one("Mod", |call| binary(call, if call.flag("fmod") { Binary::Rem } else { Binary::Mod })).since(10),
    one("Mul", |call| binary(call, Binary::Mul)),
    one("Neg", |call| unary(call, Unary::Neg)),
    one("Not", |call| unary(call, Unary::Not)),
    one("Or", |call| binary(call, Binary::Or)),
    one("Pow", pow),
    one("Reciprocal", reciprocal),
    one("Round", |call| unary(call, Unary::Round)).since(11),
    one("Sign", |call| unary(call, Unary::Sign)).since(9),
    one("Sin", |call| unary(call, Unary::Sin)),
    one("Sinh", |call| unary(call, Unary::Sinh)).since(9),
    one("Sqrt", |call| unary(call, Unary::Sqrt)),
    one("Sub", |call| binary(call, Binary::Sub)),
    one("Sum", |call| variadic(call, Binary::Add)),
    one("Tan", |call| unary(call, Unary::Tan)),
    one("Where", |call| call.first().and_then(|[condition, a, b]| call.graph.select(&condition, &a, &b))).since(9),
    one("Xor", |call| binary(call, Binary::Xor)),
];

fn unary(call: &mut Call<'_, '_>, op: Unary) -> Result<Tensor> {
    let x = call.input(0)?;
    call.graph.unary(op, &x)
}

fn binary(call: &mut Call<'_, '_>, op: Binary) -> Result<Tensor> {
    let [a, b] = call.first()?;
    call.graph.binary(op, &a, &b)
}

fn swapped(call: &mut Call<'_, '_>, op: Binary) -> Result<Tensor> {
    let [a, b] = call.first()?;
    call.graph.binary(op, &b, &a)
}

/// The inputs combined, after each is multiplied by `share`. Half floats come out as `float32`, to be rounded only once.
fn combined(call: &mut Call<'_, '_>, op: Binary, share: f64) -> Result<Tensor> {
    let inputs = call.all()?;
    let mut term = |input: &Tensor| {
        let wide = call.graph.widen_half(input)?;
        if share == 1.0 { Ok(wide) } else { call.graph.binary_with(Binary::Mul, &wide, share) }
    };
    let terms = inputs.iter().map(&mut term).collect::<Result<Vec<_>>>()?;
    terms[1..].iter().try_fold(terms[0].clone(), |total, next| call.graph.binary(op, &total, next))
}

fn variadic(call: &mut Call<'_, '_>, op: Binary) -> Result<Tensor> {
    let result = combined(call, op, 1.0)?;
    call.graph.cast(&result, call.value(0)?.dtype())
}

fn mean(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (dtype, count) = (call.value(0)?.dtype(), call.inputs.len());
    // Scaling floats by a power of two rounds nothing, and keeps their sum from overflowing.
    let share = if dtype.is_float() { 1.0 / count.next_power_of_two() as f64 } else { 1.0 };
    let sum = combined(call, Binary::Add, share)?;
    let mean = call.graph.binary_with(Binary::Div, &sum, count as f64 * share)?;
    call.graph.cast(&mean, dtype)
}

fn bit_shift(call: &mut Call<'_, '_>) -> Result<Tensor> {
    binary(call, if call.string("direction", "") == "LEFT" { Binary::ShiftLeft } else { Binary::ShiftRight })
}

fn reciprocal(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    let one = call.graph.scalar(x.dtype(), 1.0)?;
    call.graph.binary(Binary::Div, &one, &x)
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

fn pow(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [base, exponent] = call.first()?;
    // A constant such as 2 needs no wider type, whichever it was saved in.
    let fits = |value: &Scalar| {
        let narrowed = value.cast(base.dtype());
        (narrowed.as_f64(), narrowed.as_i128()) == (value.as_f64(), value.as_i128())
    };
    let is_plain =
        base.dtype().is_float() && call.graph.values(&exponent)?.is_some_and(|values| values.iter().all(fits));
    let common = if is_plain { base.dtype() } else { power_type(base.dtype(), exponent.dtype()) };
    let (x, y) = (call.graph.cast(&base, common)?, call.graph.cast(&exponent, common)?);
    let power = call.graph.binary(Binary::Pow, &x, &y)?;
    call.graph.cast(&power, base.dtype())
}

fn is_nan(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    let is_number = call.graph.binary(Binary::Equal, &x, &x)?;
    call.graph.unary(Unary::Not, &is_number)
}

fn is_inf(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let x = call.input(0)?;
    // Nothing equals NaN, so it stands for an infinity that is not looked for.
    let sought = |name, infinity| if call.int(name, 1) == 0 { f64::NAN } else { infinity };
    let (high, low) = (sought("detect_positive", f64::INFINITY), sought("detect_negative", f64::NEG_INFINITY));
    let (high, low) =
        (call.graph.binary_with(Binary::Equal, &x, high)?, call.graph.binary_with(Binary::Equal, &x, low)?);
    call.graph.binary(Binary::Or, &high, &low)
}
