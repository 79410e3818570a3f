//! The element types that ONNX has and the compiler does not. Each element of one is held in a byte.

use std::fmt;

use tenstow_compiler::SubByte;
use tenstow_core::DType;

/// An element type of at most 8 bits that is no [`DType`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SmallType {
    /// Integers of 2 or 4 bits, which are held as their values.
    Integer(SubByte),
    /// Floats of 8 bits, which are held as their bits.
    Float(Float8),
}

/// A format of floats whose byte is a sign, an exponent and a mantissa.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Float8 {
    pub mantissa_bits: i64,
    /// Whether the format is an "fnuz" one, in which the bits of a negative zero are the only NaN.
    pub has_one_zero: bool,
}

impl SmallType {
    /// The small type that ONNX's `TensorProto.DataType` `code` stands for, if any.
    pub fn of(code: i64) -> Option<Self> {
        let integer = |dtype, bits| Some(Self::Integer(SubByte { dtype, bits }));
        match code {
            17..=20 => {
                Some(Self::Float(Float8 { mantissa_bits: if code < 19 { 3 } else { 2 }, has_one_zero: code % 2 == 0 }))
            }
            21 => integer(DType::U8, 4),
            22 => integer(DType::I8, 4),
            25 => integer(DType::U8, 2),
            26 => integer(DType::I8, 2),
            _ => None,
        }
    }

    /// The type in which the graph holds the elements.
    pub fn held_as(self) -> DType {
        self.sub_byte().map_or(DType::U8, |kind| kind.dtype)
    }

    /// The type itself, if a file packs several of its elements into a byte.
    pub fn sub_byte(self) -> Option<SubByte> {
        if let Self::Integer(kind) = self { Some(kind) } else { None }
    }
}

impl fmt::Display for SmallType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(kind) => kind.fmt(f),
            Self::Float(format @ Float8 { mantissa_bits, has_one_zero }) => {
                let (finite, zero) =
                    (if format.has_infinity() { "" } else { "fn" }, if has_one_zero { "uz" } else { "" });
                write!(f, "float8e{}m{mantissa_bits}{finite}{zero}", 7 - mantissa_bits)
            }
        }
    }
}

impl Float8 {
    fn has_infinity(self) -> bool {
        self.mantissa_bits == 2 && !self.has_one_zero
    }

    /// The least positive number, which is also the distance between the subnormal ones.
    pub fn least(self) -> f64 {
        let bias = (1 << (6 - self.mantissa_bits)) - i64::from(!self.has_one_zero);
        1.0 / (1 << (bias + self.mantissa_bits - 1)) as f64
    }

    /// The bits of the largest finite number. The next ones are infinity if there is one, and otherwise NaN.
    pub fn largest_bits(self) -> i64 {
        if self.has_infinity() { 0x7b } else { 0x7e + i64::from(self.has_one_zero) }
    }

    /// The bits of a NaN.
    pub fn nan_bits(self) -> i64 {
        0x7f + i64::from(self.has_one_zero)
    }

    /// The number that the byte `bits` stands for.
    pub fn value(self, bits: i64) -> f64 {
        let (size, unit) = (bits & 0x7f, 1 << self.mantissa_bits);
        let magnitude = match size - self.largest_bits() {
            _ if bits == self.nan_bits() => f64::NAN,
            1 if self.has_infinity() => f64::INFINITY,
            1.. => f64::NAN,
            _ if size < unit => size as f64 * self.least(),
            _ => ((unit + size % unit) << (size / unit - 1)) as f64 * self.least(),
        };
        if bits < 0x80 { magnitude } else { -magnitude }
    }
}
