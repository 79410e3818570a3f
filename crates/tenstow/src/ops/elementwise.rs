//! Operations on each element.

use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, Scalar, ensure};
use tenstow_ir::dim::Dim;

use super::View;
use super::call::{Argument, Call};
use crate::{Device, SharedTensor};

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(device: &Device, x: impl Into<View<'a>>) -> Result<SharedTensor> {
            Call::new(stringify!($name), [x.into()]).run(device, |graph, [x]| graph.unary(Unary::$op, &x))
        }
    )*};
}

unary! {
    /// `-x`.
    neg => Neg,
    /// The absolute value.
    abs => Abs,
    /// The sign of each element: -1, 0 or 1.
    sign => Sign,
    /// Logical negation of booleans, bitwise of integers.
    not => Not,
    /// Rounds down.
    floor => Floor,
    /// Rounds up.
    ceil => Ceil,
    /// Rounds to the nearest integer, ties to even.
    round => Round,
    /// The square root.
    sqrt => Sqrt,
    /// `e^x`.
    exp => Exp,
    /// The natural logarithm.
    log => Log,
    /// The sine.
    sin => Sin,
    /// The cosine.
    cos => Cos,
    /// The error function.
    erf => Erf,
    /// The hyperbolic tangent.
    tanh => Tanh,
    /// `1 / (1 + e^-x)`.
    sigmoid => Sigmoid,
    /// `log(1 + e^x)`.
    softplus => Softplus,
    /// The exact GELU.
    gelu => Gelu,
    /// `x * sigmoid(x)`.
    silu => Silu,
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident => |$graph:ident, $a:ident, $b:ident| $body:expr,)*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(device: &Device, a: impl Into<View<'a>>, b: impl Into<View<'a>>) -> Result<SharedTensor> {
            Call::new(stringify!($name), [a.into(), b.into()]).run(device, |$graph, [$a, $b]| $body)
        }
    )*};
}

binary! {
    /// `a + b`. Integers wrap.
    add => |graph, a, b| graph.binary(Binary::Add, &a, &b),
    /// `a - b`. Integers wrap.
    sub => |graph, a, b| graph.binary(Binary::Sub, &a, &b),
    /// `a * b`. Integers wrap.
    mul => |graph, a, b| graph.binary(Binary::Mul, &a, &b),
    /// `a / b`. Integers round towards zero, and give zero where `b` is zero.
    div => |graph, a, b| graph.binary(Binary::Div, &a, &b),
    /// The remainder of `a / b`, with the sign of `a`.
    rem => |graph, a, b| graph.binary(Binary::Rem, &a, &b),
    /// `a` to the power `b`.
    pow => |graph, a, b| graph.binary(Binary::Pow, &a, &b),
    /// The smaller of each pair, or NaN if either is.
    minimum => |graph, a, b| graph.binary(Binary::Min, &a, &b),
    /// The larger of each pair, or NaN if either is.
    maximum => |graph, a, b| graph.binary(Binary::Max, &a, &b),
    /// `a & b`, on booleans or integers.
    and => |graph, a, b| graph.binary(Binary::And, &a, &b),
    /// `a | b`, on booleans or integers.
    or => |graph, a, b| graph.binary(Binary::Or, &a, &b),
    /// `a ^ b`, on booleans or integers.
    xor => |graph, a, b| graph.binary(Binary::Xor, &a, &b),
    /// `a == b`, as booleans.
    equal => |graph, a, b| graph.binary(Binary::Equal, &a, &b),
    /// `a != b`, as booleans.
    not_equal => |graph, a, b| graph.binary(Binary::Equal, &a, &b).and_then(|equal| graph.unary(Unary::Not, &equal)),
    /// `a < b`, as booleans.
    less => |graph, a, b| graph.binary(Binary::Less, &a, &b),
    /// `a <= b`, as booleans.
    less_or_equal => |graph, a, b| graph.binary(Binary::LessOrEqual, &a, &b),
    /// `a > b`, as booleans.
    greater => |graph, a, b| graph.binary(Binary::Less, &b, &a),
    /// `a >= b`, as booleans.
    greater_or_equal => |graph, a, b| graph.binary(Binary::LessOrEqual, &b, &a),
}

/// `max(x, 0)`.
pub fn relu<'a>(device: &Device, x: impl Into<View<'a>>) -> Result<SharedTensor> {
    Call::new("relu", [x.into()]).run(device, |graph, [x]| graph.binary_with(Binary::Max, &x, 0))
}

/// `a` where `condition` is true, and `b` elsewhere.
pub fn choose<'a>(
    device: &Device,
    condition: impl Into<View<'a>>,
    a: impl Into<View<'a>>,
    b: impl Into<View<'a>>,
) -> Result<SharedTensor> {
    Call::new("choose", [condition.into(), a.into(), b.into()])
        .run(device, |graph, [condition, a, b]| graph.select(&condition, &a, &b))
}

/// The elements as another type. Floats become integers by rounding towards zero.
pub fn cast<'a>(device: &Device, x: impl Into<View<'a>>, dtype: DType) -> Result<SharedTensor> {
    Call::new("cast", [x.into()]).with(&[dtype as usize]).run(device, |graph, [x]| graph.cast(&x, dtype))
}

/// Zeroes each element with probability `rate`, and divides the others by `1 - rate`. Which are zeroed depends only on
/// `seed` and on their row-major positions.
pub fn dropout<'a>(device: &Device, x: impl Into<View<'a>>, rate: f64, seed: u64) -> Result<SharedTensor> {
    let x = x.into();
    let dtype = x.tensor.dtype();
    ensure!(dtype.is_float(), InvalidInput, "dropout: expected floats, but got {dtype}");
    ensure!((0.0..1.0).contains(&rate), InvalidInput, "dropout: expected a rate from 0 to below 1, but got {rate}");
    let word = |value: u64| Scalar::Int(value.into());
    let [seed, threshold] =
        [seed, (rate * 2f64.powi(64)) as u64].map(|value| Argument::number(DType::U64, word(value)));
    let arguments = [Argument::View(x), seed, threshold, Argument::factor(dtype, 1.0 / (1.0 - rate))];
    Call::of("dropout", arguments).run(device, |graph, [x, seed, threshold, gain]| {
        // Element i gets output i of the SplitMix64 generator, which can be computed from i alone.
        let positions = graph.iota(&Dim::product(x.shape()))?;
        let mut state =
            graph.reshape(&positions, x.shape()).and_then(|positions| graph.cast(&positions, DType::U64))?;
        for (op, number) in [(Binary::Add, 1), (Binary::Mul, 0x9E37_79B9_7F4A_7C15)] {
            state = graph.binary_with(op, &state, word(number))?;
        }
        state = graph.binary(Binary::Add, &state, &seed)?;
        for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)] {
            let shifted = graph.binary_with(Binary::ShiftRight, &state, shift)?;
            state = graph
                .binary(Binary::Xor, &state, &shifted)
                .and_then(|mixed| graph.binary_with(Binary::Mul, &mixed, word(factor)))?;
        }
        let (dropped, kept) = (
            graph.binary(Binary::Less, &state, &threshold)?,
            graph.widen_half(&x).and_then(|x| graph.binary(Binary::Mul, &x, &gain))?,
        );
        let zero = graph.scalar(kept.dtype(), 0)?;
        graph.select(&dropped, &zero, &kept).and_then(|result| graph.cast(&result, dtype))
    })
}
