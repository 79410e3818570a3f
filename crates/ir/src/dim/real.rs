//! Floating-point arithmetic on sizes, as in `ceil(height / 2.0)`. A real number is carried as the bits of an `f64`, and
//! is computed when shapes are bound, with the rounding that a tensor would get.

use super::{Atom, Dim, Kind};

/// A function in a size expression whose arguments or result are real. Those of one argument ignore the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Real {
    FromInteger,
    /// Rounds towards zero.
    ToInteger,
    /// Rounds to the nearest `f32`.
    Single,
    Floor,
    Ceil,
    Sqrt,
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
}

impl Real {
    pub(crate) fn evaluate(self, first: i64, second: i64) -> i64 {
        let (a, b) = (f64::from_bits(first as u64), f64::from_bits(second as u64));
        let result = match self {
            Self::FromInteger => first as f64,
            Self::ToInteger => return a as i64,
            Self::Single => f64::from(a as f32),
            Self::Floor => a.floor(),
            Self::Ceil => a.ceil(),
            Self::Sqrt => a.sqrt(),
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
            Self::Min | Self::Max if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
        };
        result.to_bits() as i64
    }

    /// The function of two arguments.
    pub fn of(self, a: &Dim, b: &Dim) -> Dim {
        match (a.fixed(), b.fixed()) {
            (Some(a), Some(b)) => Dim::of(self.evaluate(a, b)),
            _ => Atom::new(Kind::Real(self, a.clone(), b.clone())).into(),
        }
    }

    /// The function of one argument.
    pub fn of_one(self, a: &Dim) -> Dim {
        self.of(a, &Dim::ZERO)
    }
}
