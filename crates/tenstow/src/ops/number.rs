//! Single numbers, as the inputs of a run.

use tenstow_core::{DType, Result, Scalar, bytes_of, ensure};

/// One element of some type. It is an input of an operation rather than a setting, so a new value compiles nothing.
#[derive(Clone, Copy)]
pub(super) struct Number {
    pub dtype: DType,
    /// The element is in the lowest bytes.
    bits: u64,
}

impl Number {
    /// `value` as `dtype`. Floats round and integers wrap.
    pub fn rounded(dtype: DType, value: Scalar) -> Self {
        Self { dtype, bits: value.to_bits(dtype) }
    }

    /// `value` as `dtype`, if that can hold it. A float may be rounded, but not to zero or to infinity.
    pub fn checked(dtype: DType, value: Scalar) -> Result<Self> {
        let (number, given) = (Self::rounded(dtype, value), value.as_f64());
        let fits = match Scalar::read(dtype, number.bytes()) {
            Scalar::Float(held) => (held == 0.0, held.is_finite()) == (given == 0.0, given.is_finite()),
            Scalar::Int(held) => held == value.as_i128() && given.fract() == 0.0,
        };
        ensure!(fits, InvalidInput, "{dtype} cannot hold the number {value}");
        Ok(number)
    }

    /// A factor for tensors of `dtype`, in the type that they compute in.
    pub fn factor(dtype: DType, value: f64) -> Self {
        Self::rounded(if dtype == DType::F64 { dtype } else { DType::F32 }, value.into())
    }

    /// The element's bytes, aligned for its type.
    pub fn bytes(&self) -> &[u8] {
        &bytes_of(std::slice::from_ref(&self.bits))[..self.dtype.size()]
    }
}
