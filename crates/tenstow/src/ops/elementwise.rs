//! Operations on each element.

use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Scalar, ensure};
use tenstow_ir::dim::Dim;

use super::call::Argument;
use super::define::operations;
use super::number::Number;
use super::operand::Operand;
use super::view::{View, expect_floats};

/// Defines functions of one element, from when they fail, and for each its primitive and an example.
macro_rules! unary {
    ($errors:literal: $(
        #[doc = $doc:literal] $name:ident, $into:ident => $op:ident, $values:tt -> $type:ident $gives:tt;
    )*) => {operations! {$(
        #[doc = $doc]
        #[errors = $errors]
        #[example(x = $values as [2]; (&x) -> $type $gives as [2])]
        fn $name, $into(call, x: impl Into<View<'a>>) {
            call.on([&x.into()], |graph, [x]| graph.unary(Unary::$op, &x))
        }
    )*}};
}

unary! {
    "`x` holds booleans":
    /// `-x`.
    neg, neg_into => Neg, [3, -4] -> i32 [-3, 4];
    /// The absolute value.
    abs, abs_into => Abs, [3, -4] -> i32 [3, 4];
    /// The sign of each element: -1, 0 or 1.
    sign, sign_into => Sign, [3, -4] -> i32 [1, -1];
}

unary! {
    "`x` holds floats":
    /// Logical negation of booleans, bitwise of integers.
    not, not_into => Not, [true, false] -> bool [false, true];
}

unary! {
    "`x` does not hold floats":
    /// Rounds down.
    floor, floor_into => Floor, [1.5f32, -1.5] -> f32 [1.0, -2.0];
    /// Rounds up.
    ceil, ceil_into => Ceil, [1.5f32, -1.5] -> f32 [2.0, -1.0];
    /// Rounds to the nearest integer, ties to even.
    round, round_into => Round, [1.5f32, 2.5] -> f32 [2.0, 2.0];
    /// The square root.
    sqrt, sqrt_into => Sqrt, [4.0f32, 9.0] -> f32 [2.0, 3.0];
    /// `e^x`.
    exp, exp_into => Exp, [0.0, f32::NEG_INFINITY] -> f32 [1.0, 0.0];
    /// The natural logarithm.
    log, log_into => Log, [1.0f32, 0.0] -> f32 [0.0, f32::NEG_INFINITY];
    /// The sine.
    sin, sin_into => Sin, [0.0, 90f64.to_radians()] -> f64 [0.0, 1.0];
    /// The cosine.
    cos, cos_into => Cos, [0.0, 180f64.to_radians()] -> f64 [1.0, -1.0];
    /// The error function.
    erf, erf_into => Erf, [0.0f64, 100.0] -> f64 [0.0, 1.0];
    /// The hyperbolic tangent.
    tanh, tanh_into => Tanh, [0.0f64, -100.0] -> f64 [0.0, -1.0];
    /// `1 / (1 + e^-x)`.
    sigmoid, sigmoid_into => Sigmoid, [0.0f64, 100.0] -> f64 [0.5, 1.0];
    /// `log(1 + e^x)`.
    softplus, softplus_into => Softplus, [-1000.0f64, 100.0] -> f64 [0.0, 100.0];
    /// The exact GELU.
    gelu, gelu_into => Gelu, [0.0f64, 100.0] -> f64 [0.0, 100.0];
    /// `x * sigmoid(x)`.
    silu, silu_into => Silu, [0.0f64, 100.0] -> f64 [0.0, 100.0];
}

/// Defines functions of two elements, from the types that they refuse, and for each its body and what it gives for
/// `[1, 2, 7]` and 2.
macro_rules! binary {
    ($refused:literal: $(
        #[doc = $doc:literal]
        $name:ident, $into:ident => |$graph:ident, $a:ident, $b:ident| $body:expr, $type:ident $gives:tt;
    )*) => {operations! {$(
        #[doc = $doc]
        #[errors = concat!(
            "the types differ", $refused, ", the shapes do not broadcast, or the type cannot hold a [number](Operand)"
        )]
        #[example(a = [1, 2, 7] as [3]; (&a, 2) -> $type $gives as [3])]
        fn $name, $into(call, a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) {
            call.run(Operand::pair(&a.into(), &b.into())?, |$graph, [$a, $b]| $body)
        }
    )*}};
}

binary! {
    " or are `bool`":
    /// `a + b`. Integers wrap.
    add, add_into => |graph, a, b| graph.binary(Binary::Add, &a, &b), i32 [3, 4, 9];
    /// `a - b`. Integers wrap.
    sub, sub_into => |graph, a, b| graph.binary(Binary::Sub, &a, &b), i32 [-1, 0, 5];
    /// `a * b`. Integers wrap.
    mul, mul_into => |graph, a, b| graph.binary(Binary::Mul, &a, &b), i32 [2, 4, 14];
    /// `a / b`. Integers round towards zero, and give zero where `b` is zero.
    div, div_into => |graph, a, b| graph.binary(Binary::Div, &a, &b), i32 [0, 1, 3];
    /// The remainder of `a / b`, with the sign of `a`.
    rem, rem_into => |graph, a, b| graph.binary(Binary::Rem, &a, &b), i32 [1, 0, 1];
    /// `a` to the power `b`.
    pow, pow_into => |graph, a, b| graph.binary(Binary::Pow, &a, &b), i32 [1, 4, 49];
}

binary! {
    " or are floats":
    /// `a & b`, on booleans or integers.
    and, and_into => |graph, a, b| graph.binary(Binary::And, &a, &b), i32 [0, 2, 2];
    /// `a | b`, on booleans or integers.
    or, or_into => |graph, a, b| graph.binary(Binary::Or, &a, &b), i32 [3, 2, 7];
    /// `a ^ b`, on booleans or integers.
    xor, xor_into => |graph, a, b| graph.binary(Binary::Xor, &a, &b), i32 [3, 0, 5];
}

binary! {
    "":
    /// The smaller of each pair, or NaN if either is.
    minimum, minimum_into => |graph, a, b| graph.binary(Binary::Min, &a, &b), i32 [1, 2, 2];
    /// The larger of each pair, or NaN if either is.
    maximum, maximum_into => |graph, a, b| graph.binary(Binary::Max, &a, &b), i32 [2, 2, 7];
    /// `a == b`, as booleans.
    equal, equal_into => |graph, a, b| graph.binary(Binary::Equal, &a, &b), bool [false, true, false];
    /// `a != b`, as booleans.
    not_equal, not_equal_into => |graph, a, b| {
        graph.binary(Binary::Equal, &a, &b).and_then(|equal| graph.unary(Unary::Not, &equal))
    }, bool [true, false, true];
    /// `a < b`, as booleans.
    less, less_into => |graph, a, b| graph.binary(Binary::Less, &a, &b), bool [true, false, false];
    /// `a <= b`, as booleans.
    less_or_equal, less_or_equal_into =>
        |graph, a, b| graph.binary(Binary::LessOrEqual, &a, &b), bool [true, true, false];
    /// `a > b`, as booleans.
    greater, greater_into => |graph, a, b| graph.binary(Binary::Less, &b, &a), bool [false, false, true];
    /// `a >= b`, as booleans.
    greater_or_equal, greater_or_equal_into =>
        |graph, a, b| graph.binary(Binary::LessOrEqual, &b, &a), bool [false, true, true];
}

operations! {
    /// `max(x, 0)`.
    #[errors = "`x` has no data"]
    #[example(x = [3.0f32, -4.0] as [2]; (&x) -> f32 [3.0, 0.0] as [2])]
    fn relu, relu_into(call, x: impl Into<View<'a>>) {
        call.on([&x.into()], |graph, [x]| graph.binary_with(Binary::Max, &x, 0))
    }

    /// `a` where `condition` is true, and `b` elsewhere.
    #[errors = "the condition is not `bool`, the types of `a` and `b` differ, the shapes do not broadcast, or the type \
                cannot hold a [number](Operand)"]
    #[example(mask = [true, false] as [2], x = [3.0f32, 4.0] as [2]; (&mask, &x, 0) -> f32 [3.0, 0.0] as [2])]
    fn choose, choose_into(call, condition: impl Into<View<'a>>, a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) {
        let (condition, a, b) = (condition.into(), a.into(), b.into());
        let [a, b] = Operand::pair(&a, &b)?;
        call.run([Argument::View(&condition), a, b], |graph, [condition, a, b]| graph.select(&condition, &a, &b))
    }

    /// The elements as another type. Floats become integers by rounding towards zero.
    #[errors = "`x` has no data"]
    #[example(x = [1.9f32, -1.9] as [2]; (&x, tenstow::DType::I32) -> i32 [1, -1] as [2])]
    fn cast, cast_into(call, x: impl Into<View<'a>>, dtype: DType) {
        call.with(&[dtype as usize]).on([&x.into()], |graph, [x]| graph.cast(&x, dtype))
    }

    /// Zeroes each element with probability `rate`, and divides the others by `1 - rate`. Which are zeroed depends only
    /// on `seed` and on their row-major positions.
    #[errors = "`x` does not hold floats, or `rate` is not from 0 to below 1"]
    #[example(x = [1.0f32; 4] as [4]; (&x, 0.5, 1) -> f32 [2.0, 2.0, 2.0, 0.0] as [4])]
    fn dropout, dropout_into(call, x: impl Into<View<'a>>, rate: f64, seed: u64) {
        let x = x.into();
        let dtype = x.tensor.dtype();
        expect_floats(dtype)?;
        ensure!((0.0..1.0).contains(&rate), InvalidInput, "expected a rate from 0 to below 1, but got {rate}");
        let word = |value: u64| Scalar::Int(value.into());
        let [seed, threshold] = [seed, (rate * 2f64.powi(64)) as u64]
            .map(|value| Argument::Number(Number::rounded(DType::U64, word(value))));
        let gain = Argument::Number(Number::factor(dtype, 1.0 / (1.0 - rate)));
        call.run([Argument::View(&x), seed, threshold, gain], |graph, [x, seed, threshold, gain]| {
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
}
