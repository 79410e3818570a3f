//! Products whose factors are quantised.

use super::{Epilogue, Window};
use crate::Operand;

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
