//! Quantised tensors, and the products of them.

use super::{Binary, Epilogue, Op, Program, Unary, Window};
use crate::{DType, Operand};

/// How the bytes of a tensor stand for floats, which are `(byte - zero) * scale`.
///
/// A result that is quantised is divided by the scale, rounded to the nearest integer with ties to even, added to the zero
/// point and held to the range of its type. A back end may fold the division into other factors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantization {
    /// The value of one step.
    pub scale: f32,
    /// The byte that stands for 0.
    pub zero: i32,
}

impl Quantization {
    /// Bytes that stand for their own values.
    pub const IDENTITY: Self = Self { scale: 1.0, zero: 0 };

    /// Whether `dtype` is a byte that holds the zero point, and the scale is one that other factors can absorb.
    pub fn suits(self, dtype: DType) -> bool {
        byte_range(dtype).is_some_and(|[low, high]| (low..=high).contains(&self.zero))
            && (1e-15..1e15).contains(&self.scale)
    }
}

/// The least and the greatest value of `int8` or `uint8`.
pub fn byte_range(dtype: DType) -> Option<[i32; 2]> {
    match dtype {
        DType::I8 => Some([-128, 127]),
        DType::U8 => Some([0, 255]),
        _ => None,
    }
}

/// The bytes of a depthwise convolution or a pooling, which works on the floats that they stand for. It has no residual, and
/// no activation but a clamp.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Requantization {
    pub input: Quantization,
    pub output: Quantization,
}

impl Program {
    /// If `step` is a byte that is `round(steps) + zero` held to its range, the steps of those two `float32`s.
    pub fn quantization_at(&self, step: usize) -> Option<[usize; 2]> {
        let (op, [low, high]) = (|step: usize| self.steps[step].op, byte_range(self.steps[step].dtype)?);
        let is = |step, bound: i32| op(step) == Op::Constant(f64::from(bound).into());
        if let Op::Cast(held) = op(step)
            && let Op::Binary(Binary::Min, raised, most) = op(held)
            && let Op::Binary(Binary::Max, shifted, least) = op(raised)
            && let Op::Binary(Binary::Add, rounded, zero) = op(shifted)
            && let Op::Unary(Unary::Round, steps) = op(rounded)
        {
            return (is(least, low) && is(most, high) && self.steps[held].dtype == DType::F32).then_some([steps, zero]);
        }
        None
    }

    /// Whether all that the program does is dequantise its first input.
    pub fn is_dequantization(&self) -> bool {
        self.dequantization_at(self.steps.len() - 1).is_some_and(|[byte, ..]| self.steps[byte].op == Op::Input(0))
    }

    /// If `step` is the `float32` that is `(byte - zero) * scale`, the steps of those three.
    pub fn dequantization_at(&self, step: usize) -> Option<[usize; 3]> {
        if let Op::Binary(Binary::Mul, centered, scale) = self.steps[step].op
            && let Op::Binary(Binary::Sub, value, zero) = self.steps[centered].op
            && let Op::Cast(byte) = self.steps[value].op
        {
            let is_typed = self.steps[step].dtype == DType::F32 && byte_range(self.steps[byte].dtype).is_some();
            return is_typed.then_some([byte, zero, scale]);
        }
        None
    }
}

/// The settings of [`Primitive::IntegerGemm`](super::Primitive::IntegerGemm).
///
/// After the factors and the epilogue's inputs come the zero point of each factor, in that factor's type, and then the
/// scales. The left zero point is one element. The others broadcast to `[G, M]`, which for a matmul is `[1, N]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IntegerGemm {
    /// The window of a convolution, whose padding holds the left zero point.
    pub window: Option<Window>,
    /// How many `float32` factors scale the sums. With none, the output is `int32` and there is no epilogue.
    pub scales: usize,
    /// What follows the scaling.
    pub epilogue: Epilogue,
    /// How the results become bytes, if they do. There is then no activation but a clamp.
    pub output: Option<Quantization>,
    /// How the bytes of the residual stand for floats. Any residual is quantised if the output is, and only then.
    pub residual: Option<Quantization>,
}

impl IntegerGemm {
    /// The most scales that a product takes.
    pub const MAX_SCALES: usize = 2;
}

/// How the weights of a [`Primitive::BlockQuantMatMul`](super::Primitive::BlockQuantMatMul) are coded.
///
/// The weights are `[ceil(K * bits / 8), N]` bytes, each with the values of neighbouring rows from its lowest bits up.
/// Only whole bytes may be signed. After the epilogue's inputs come the scales and the zero points, which broadcast to
/// `[ceil(K / rows), N]`. Zero points are floats, or else bytes that hold them as the weights hold their rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockQuant {
    /// The bits of one value: 2, 4 or 8.
    pub bits: usize,
    /// The rows that share a scale and a zero point. They fill whole bytes.
    pub rows: usize,
    /// Whether a back end may quantise the LHS to 8 bits, with a scale for each block, and multiply integers.
    pub int8_lhs: bool,
}

impl BlockQuant {
    /// The number of quantised values in a byte.
    pub fn per_byte(self) -> usize {
        8 / self.bits
    }

    /// The number of zero points in each element of their operand.
    pub fn zeros_per_element(self, zeros: &Operand) -> usize {
        if zeros.dtype.is_float() { 1 } else { self.per_byte() }
    }
}
