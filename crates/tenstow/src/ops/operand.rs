//! Operands that may be numbers.

use std::fmt;

use half::{bf16, f16};
use tenstow_core::{DType, Result, Scalar};

use super::call::Argument;
use super::number::Number;
use super::view::View;

/// A `&SharedTensor`, a [`View`] or a number, each through `into`.
///
/// A number takes the type of the tensor beside it, and a new value compiles nothing. It is an error if that type
/// cannot hold it, as `uint8` cannot hold 0.5 or 300. A float type rounds it, but not to zero or to infinity. Numbers
/// with no tensor beside them have the Rust type of the first float, or else of the first.
///
/// ```
/// use tenstow::{Device, SharedTensor, ops};
///
/// let cpu = Device::cpu();
/// let x = SharedTensor::from_slice(&cpu, &[10u8, 200], &[2])?;
/// assert_eq!(ops::sub(&cpu, 255, &x)?.read(&cpu)?.as_slice::<u8>()?, [245, 55]);
/// assert_eq!(ops::mul(&cpu, &x, 0.5).unwrap_err().to_string(), "mul: uint8 cannot hold the number 0.5");
/// # Ok::<(), tenstow::Error>(())
/// ```
#[derive(Clone)]
pub struct Operand<'a>(Kind<'a>);

#[derive(Clone)]
enum Kind<'a> {
    View(View<'a>),
    /// A number, and the type that the caller wrote it in.
    Number(Scalar, DType),
}

impl Operand<'_> {
    /// The operand as an argument, in which a number has become a `dtype`.
    #[inline]
    pub(super) fn argument(&self, dtype: DType) -> Result<Argument<'_>> {
        match &self.0 {
            Kind::View(view) => Ok(Argument::View(view)),
            Kind::Number(value, _) => Number::checked(dtype, *value).map(Argument::Number),
        }
    }

    /// The arguments for two operands that must have one type.
    #[inline]
    pub(super) fn pair<'s>(a: &'s Self, b: &'s Self) -> Result<[Argument<'s>; 2]> {
        let dtype = match (&a.0, &b.0) {
            (Kind::View(view), _) | (_, Kind::View(view)) => view.tensor.dtype(),
            (Kind::Number(_, first), Kind::Number(_, second)) => {
                *if second.is_float() && !first.is_float() { second } else { first }
            }
        };
        Ok([a.argument(dtype)?, b.argument(dtype)?])
    }
}

impl<'a, T: Into<View<'a>>> From<T> for Operand<'a> {
    fn from(view: T) -> Self {
        Self(Kind::View(view.into()))
    }
}

macro_rules! numbers {
    ($($type:ty => $dtype:ident),*: |$value:ident| $scalar:expr) => {$(
        impl From<$type> for Operand<'_> {
            fn from($value: $type) -> Self {
                Self(Kind::Number($scalar, DType::$dtype))
            }
        }
    )*};
}

numbers!(f16 => F16, bf16 => BF16, f32 => F32: |value| Scalar::Float(value.into()));
numbers!(f64 => F64: |value| Scalar::Float(value));
numbers!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, isize => I64: |value| Scalar::Int(value as i128));
numbers!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64, bool => Bool: |value| Scalar::Int(value as i128));

impl fmt::Debug for Operand<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::View(view) => write!(f, "Operand({view:?})"),
            Kind::Number(value, _) => write!(f, "Operand({value})"),
        }
    }
}
