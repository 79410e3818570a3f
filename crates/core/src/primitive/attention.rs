//! The settings of attention, and the form in which a KV cache holds its rows.

use crate::DType;

/// Which scores of a [`Primitive::Attention`](super::Primitive::Attention) are hidden, and what becomes of them.
///
/// Query `i` is at position `i + offset` among the keys. The offset is an operand if `offsets` says so, and otherwise
/// the launch's dimension value, or zero if it has none. A key is hidden from a query if it lies outside the query's
/// band, or if its flag is false.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Masking {
    /// How many positions before its own a query sees, if there is a bound. That is a sliding window.
    pub before: Option<usize>,
    /// How many positions after its own a query sees, if there is a bound. A causal mask has zero.
    pub after: Option<usize>,
    /// Whether there is an operand of `bool` flags, `[.., L, S]`.
    pub flags: bool,
    /// Whether there is an operand of `int64` offsets, `[.., 1, 1]`.
    pub offsets: bool,
    /// Whether there is an operand of `int64` lengths, `[.., 1, 1]`. The keys and values from that length on do not
    /// exist: whatever they hold, and whatever `fill` is, they reach no output.
    pub lengths: bool,
    /// The number that is added to a hidden score. Exporters write finite ones, which matter in a row that is all hidden.
    pub fill: f32,
    /// Whether `fill` replaces a hidden score instead of being added to it.
    pub replaces: bool,
}

impl Default for Masking {
    /// Hides nothing.
    fn default() -> Self {
        let (before, after, flags, offsets, lengths, replaces) = Default::default();
        Self { before, after, flags, offsets, lengths, fill: f32::NEG_INFINITY, replaces }
    }
}

/// Where the optional operands of attention are among its inputs. They follow the values, in the order of these fields.
#[derive(Clone, Copy, Debug)]
pub struct MaskInputs {
    /// The position of the `float32` bias.
    pub bias: Option<usize>,
    /// The position of the flags.
    pub flags: Option<usize>,
    /// The position of the offsets.
    pub offsets: Option<usize>,
    /// The position of the lengths.
    pub lengths: Option<usize>,
}

/// A bias or a fill below this outweighs any score: no score is taken to be as much as half its size.
pub const MASKED: f32 = -1e30;

impl Masking {
    /// A number that no hidden score exceeds, unless that depends on the score.
    pub fn ceiling(&self) -> Option<f32> {
        if self.replaces { Some(self.fill) } else { (self.fill < MASKED).then_some(self.fill / 2.0) }
    }

    /// The positions of the optional operands in a launch with `count` inputs, if that count is possible.
    pub fn inputs(&self, count: usize) -> Option<MaskInputs> {
        let announced = [self.flags, self.offsets, self.lengths].into_iter().filter(|&is_there| is_there).count();
        let biases = count.checked_sub(3 + announced).filter(|&biases| biases < 2)?;
        let mut free = 3..;
        let [bias, flags, offsets, lengths] =
            [biases == 1, self.flags, self.offsets, self.lengths].map(|is_there| is_there.then(|| free.next())?);
        Some(MaskInputs { bias, flags, offsets, lengths })
    }
}

/// The bytes of the little-endian `float32` scale with which an `int8` row of a KV cache ends.
pub const KV_SCALE_BYTES: usize = 4;

/// The features in a row of keys or values that is `width` elements of `dtype` long, if a KV cache can hold such rows.
///
/// A row is `float32`, `float16`, or `int8` values followed by the scale that they are to be multiplied by. Appending
/// saturates a `float16` at ±65,504. It makes the scale the row's largest absolute value over 127, so a NaN or an
/// infinity turns a whole `int8` row into NaN.
pub fn kv_features(dtype: DType, width: usize) -> Option<usize> {
    match dtype {
        DType::F32 | DType::F16 => Some(width),
        DType::I8 => width.checked_sub(KV_SCALE_BYTES),
        _ => None,
    }
}
