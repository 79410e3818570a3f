//! Element types, and single values of them.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// `bfloat16`, which is the upper half of an `f32`.
    BF16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// A boolean, stored as one byte that is 0 or 1.
    Bool,
}

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is `F16` or `BF16`.
    #[doc(hidden)]
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is an integer type, which `Bool` is not.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }
}

/// Prints NumPy's name for the type, such as `float32`.
impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::Bool => "bool",
        })
    }
}

mod sealed {
    /// Keeps `Element` closed, and `bytemuck` out of its public bounds.
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The [`DType`] of a tensor that holds this Rust type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, bool => Bool);

/// The bytes of `values`.
pub fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

/// One element of any type, widened to `f64` or `i128`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// Any floating-point value.
    Float(f64),
    /// Any integer or boolean value.
    Int(i128),
}

impl Scalar {
    /// Decodes one element of `dtype` from exactly its bytes.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        use bytemuck::pod_read_unaligned as read;
        match dtype {
            DType::F16 => Self::Float(read::<f16>(bytes).into()),
            DType::BF16 => Self::Float(read::<bf16>(bytes).into()),
            DType::F32 => Self::Float(read::<f32>(bytes).into()),
            DType::F64 => Self::Float(read(bytes)),
            DType::I8 => Self::Int(read::<i8>(bytes).into()),
            DType::I16 => Self::Int(read::<i16>(bytes).into()),
            DType::I32 => Self::Int(read::<i32>(bytes).into()),
            DType::I64 => Self::Int(read::<i64>(bytes).into()),
            DType::U8 => Self::Int(bytes[0].into()),
            DType::U16 => Self::Int(read::<u16>(bytes).into()),
            DType::U32 => Self::Int(read::<u32>(bytes).into()),
            DType::U64 => Self::Int(read::<u64>(bytes).into()),
            DType::Bool => Self::Int((bytes[0] != 0).into()),
        }
    }

    /// The value as one element of `dtype`, in the lowest bytes. Floats round and integers wrap.
    #[inline]
    pub fn to_bits(self, dtype: DType) -> u64 {
        match dtype {
            DType::F16 => f16::from_f64(self.as_f64()).to_bits().into(),
            DType::BF16 => bf16::from_f64(self.as_f64()).to_bits().into(),
            DType::F32 => (self.as_f64() as f32).to_bits().into(),
            DType::F64 => self.as_f64().to_bits(),
            DType::Bool => (self.as_f64() != 0.0).into(),
            _ => self.as_i128() as u64,
        }
    }

    /// Appends the value as [one element](Self::to_bits) of `dtype`.
    pub fn write(self, dtype: DType, bytes: &mut Vec<u8>) {
        bytes.extend(&self.to_bits(dtype).to_le_bytes()[..dtype.size()]);
    }

    /// The value after it has been stored as `dtype` and read back.
    pub fn cast(self, dtype: DType) -> Self {
        Self::read(dtype, &self.to_bits(dtype).to_le_bytes()[..dtype.size()])
    }

    /// The `f64` that is nearest to the value.
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Int(value) => value as f64,
        }
    }

    /// The value as an integer, with any fraction dropped.
    pub fn as_i128(self) -> i128 {
        match self {
            Self::Float(value) => value as i128,
            Self::Int(value) => value,
        }
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Float(value) if f64::from(value as f32) == value => write!(f, "{:?}", value as f32),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Int(value) => write!(f, "{value}"),
        }
    }
}
