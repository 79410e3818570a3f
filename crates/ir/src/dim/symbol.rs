//! The unknowns of size expressions.

use tenstow_core::{DType, Scalar};

use super::atom::{LARGEST_SIZE, LONGEST_AXIS};
use super::{Atom, Dim, Kind};

tenstow_core::index_types! {
    /// The position of a symbol among those of a program.
    pub struct SymbolId;
}

/// The values that a [`Symbol`] can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Range {
    /// 0 or 1.
    Flag,
    /// The size of an axis.
    Size,
    /// Any value of `int32`.
    Int32,
    /// Any value of `int64`, or the bits of a [real](super::Real) number.
    Any,
}

impl Range {
    /// The range of the elements of a tensor of `dtype`.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Flag,
            DType::I32 | DType::I16 | DType::I8 | DType::U16 | DType::U8 => Self::Int32,
            _ => Self::Any,
        }
    }

    pub(super) fn bounds(self) -> (i128, i128) {
        match self {
            Self::Flag => (0, 1),
            Self::Size => (0, LONGEST_AXIS),
            Self::Int32 => (i32::MIN.into(), i32::MAX.into()),
            Self::Any => (i64::MIN.into(), i64::MAX.into()),
        }
    }
}

/// A number that a run supplies: the size of an input's axis, an element of a tensor, or what control flow decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol {
    /// The symbol's position among the program's symbols.
    pub index: SymbolId,
    /// When the symbol gets its value, in any numbering that follows the program's order. Zero is the start.
    pub known_from: usize,
    /// The values that the symbol can take.
    pub range: Range,
}

impl Symbol {
    /// The value that a symbol gets from an element of a tensor. Unless it `is_exact`, an integer saturates at ±2^61.
    pub fn value_of(element: Scalar, is_exact: bool) -> i64 {
        let (low, high) = if is_exact { (i64::MIN, i64::MAX) } else { (-LARGEST_SIZE, LARGEST_SIZE) };
        match element {
            Scalar::Float(value) => value.to_bits() as i64,
            Scalar::Int(value) => value.clamp(low.into(), high.into()) as i64,
        }
    }
}

/// An element of a tensor; a float becomes a [real](super::Real) size.
impl From<Scalar> for Dim {
    fn from(element: Scalar) -> Self {
        Self::of(Symbol::value_of(element, true))
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Atom::new(Kind::Symbol(symbol)).into()
    }
}
