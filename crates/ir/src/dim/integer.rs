//! A model's integer arithmetic as size expressions, with the results that tensors give: it wraps, and takes any value.
//!
//! The other methods of [`Dim`] assume that nothing overflows, as is true of the sizes of tensors. Here an element of a
//! tensor is a `Dim` that may differ from its value by a multiple of 2^32 or 2^64. Sums and products keep that form, and
//! every other function first hides an operand that may have overflowed in an opaque [`Kind::Wrap`].
//! [`Dim::as_size`] opens those again, under a check, so that shapes still simplify.

use std::collections::HashMap;

use tenstow_core::DType;
use tenstow_core::primitive::{Binary, Unary};

use super::atom::LARGEST_SIZE;
use super::{Atom, Dim, Kind, Real};

/// The highest power that an expression computes. Higher ones are left to tensors.
const HIGHEST_POWER: i64 = 64;

impl Dim {
    /// The function of an element of `dtype`, if an expression can say it. `dtype` is `int64`, `int32` or `bool`.
    pub fn unary(&self, op: Unary, dtype: DType) -> Option<Self> {
        match op {
            Unary::Not if dtype == DType::Bool => Some(Self::ONE - self),
            Unary::Neg => Some(-self),
            Unary::Abs => self.binary(Binary::Max, &-self, dtype),
            _ => None,
        }
    }

    /// The function of two elements of `dtype`, if an expression can say it.
    pub fn binary(&self, op: Binary, other: &Self, dtype: DType) -> Option<Self> {
        let is_flag = dtype == DType::Bool;
        let of_values = |function: fn(&Self, &Self) -> Self| function(&self.wrapped(dtype), &other.wrapped(dtype));
        Some(match op {
            Binary::Add => self + other,
            Binary::Sub => self - other,
            Binary::Mul => self * other,
            Binary::Div => of_values(truncating_div),
            Binary::Rem => of_values(|a, b| a - truncating_div(a, b) * b),
            Binary::Mod => of_values(|a, b| a - a.floor_div(b) * b),
            Binary::Pow => {
                let power = other.wrapped(dtype).fixed().filter(|power| (0..=HIGHEST_POWER).contains(power))?;
                (0..power).fold(Self::ONE, |product, _| product * self)
            }
            Binary::Min => of_values(Self::at_most),
            Binary::Max => of_values(Self::at_least),
            Binary::And if is_flag => self.at_most(other),
            Binary::Or if is_flag => self.at_least(other),
            Binary::Equal => of_values(|a, b| Self::ONE - less(a, b) - less(b, a)),
            Binary::Less => of_values(less),
            Binary::LessOrEqual => of_values(|a, b| Self::ONE - less(b, a)),
            _ => return None,
        })
    }

    /// An element of the type `from` as one of `to`. Both are `int64`, `int32` or `bool`.
    pub fn cast(&self, from: DType, to: DType) -> Self {
        match to {
            DType::Bool if from != to => is_nonzero(&self.wrapped(from)),
            DType::I64 if from != to => self.wrapped(from),
            _ => self.clone(),
        }
    }

    /// The value of an element of `dtype`, in a form that no simplification can get wrong.
    pub fn wrapped(&self, dtype: DType) -> Self {
        let unused_bits = match dtype {
            DType::I64 => 0,
            DType::I32 => 32,
            _ => return self.clone(),
        };
        if let Some(value) = self.fixed() {
            return Self::of(value << unused_bits >> unused_bits);
        }
        let (low, high) = self.bounds();
        let fits = i128::from(i64::MIN >> unused_bits) <= low && high <= i128::from(i64::MAX >> unused_bits);
        match fits && (self.is_small() || self.as_atom().is_some()) {
            true => self.clone(),
            false => Atom::new(Kind::Wrap(self.clone(), dtype)).into(),
        }
    }

    /// The value of an element of `dtype`, simplified as if arithmetic that looks like that of shapes did not overflow.
    /// The sizes that this adds to `overflows` are all zero if it does not.
    pub fn as_size(&self, dtype: DType, overflows: &mut Vec<Self>) -> Self {
        self.wrapped(dtype).unwrapped(overflows, &mut HashMap::new())
    }

    /// A [size](Dim::as_size) brought within ±2^61, so that sums and differences of a few cannot overflow. As a bound
    /// or a count, such as the end of a slice, it means what it did.
    pub fn saturated(&self) -> Self {
        match self.fixed() {
            Some(value) => Self::of(value.clamp(-LARGEST_SIZE, LARGEST_SIZE)),
            None if self.usual_magnitude() <= LARGEST_SIZE.into() => self.clone(),
            None => Atom::new(Kind::Saturate(self.clone())).into(),
        }
    }

    fn unwrapped(&self, overflows: &mut Vec<Self>, known: &mut HashMap<Atom, Self>) -> Self {
        if !self.atoms().any(Atom::may_wrap) {
            return self.clone();
        }
        self.map_atoms(|atom| {
            if let Some(known) = known.get(atom) {
                return known.clone();
            }
            let mut result = match atom.may_wrap() {
                true => atom.rebuild(|argument| argument.unwrapped(overflows, known)),
                false => atom.clone().into(),
            };
            if let Some(Kind::Wrap(inner, dtype)) = result.as_atom().map(Atom::kind)
                && inner.usual_magnitude() <= if *dtype == DType::I32 { i32::MAX.into() } else { LARGEST_SIZE.into() }
            {
                overflows.extend((!inner.is_small()).then(|| inner.excess()));
                overflows.extend((*dtype == DType::I32).then(|| &result - inner));
                result = inner.clone();
            }
            known.insert(atom.clone(), result.clone());
            result
        })
    }

    /// Zero if the magnitudes of the size's terms add up to less than 2^61. It is computed in floats, which do not wrap.
    fn excess(&self) -> Self {
        let real = |integer: Self| Real::FromInteger.of_one(&integer);
        let magnitudes = self.all_terms().map(|term| {
            let factors = term.factors.iter().map(|atom| match real(atom.clone().into()) {
                factor if atom.bounds().0 >= 0 => factor,
                factor => Real::Max.of(&factor, &Real::Sub.of(&real(Self::ZERO), &factor)),
            });
            let share = (term.coefficient as f64 / LARGEST_SIZE as f64).abs();
            factors.fold(Self::of(share.to_bits() as i64), |product, factor| Real::Mul.of(&product, &factor))
        });
        Real::ToInteger.of_one(&magnitudes.reduce(|a, b| Real::Add.of(&a, &b)).unwrap_or_default())
    }

    /// Whether every sum of some of the size's terms is provably within ±2^61.
    pub(super) fn is_small(&self) -> bool {
        self.magnitude(Atom::magnitude) <= LARGEST_SIZE.into()
    }

    /// How far from zero the size can be while axes are of a usual length. This guides choices, and proves nothing.
    pub(super) fn usual_magnitude(&self) -> i128 {
        self.magnitude(Atom::usual_magnitude)
    }

    fn magnitude(&self, of_atom: fn(&Atom) -> i128) -> i128 {
        let terms = self.terms().iter().map(|term| {
            term.factors.iter().map(of_atom).fold(i128::from(term.coefficient).abs(), i128::saturating_mul)
        });
        terms.fold(i128::from(self.constant).abs(), i128::saturating_add)
    }
}

/// 1 unless `value` is zero.
fn is_nonzero(value: &Dim) -> Dim {
    let sign = value.at_least(&Dim::of(-1)).at_most(&Dim::ONE);
    sign.at_least(&-&sign).at_least(&Dim::ZERO)
}

/// 1 where `a` is less than `b`, however far apart they are.
fn less(a: &Dim, b: &Dim) -> Dim {
    let is_decided = a.bounds().1 < b.bounds().0 || a.bounds().0 >= b.bounds().1;
    if is_decided || a.is_small() && b.is_small() {
        return a.less_than(b);
    }
    // This difference may wrap, but never to zero.
    is_nonzero(&(a.at_least(b) - a).wrapped(DType::I64))
}

/// The quotient, rounded towards zero.
fn truncating_div(a: &Dim, b: &Dim) -> Dim {
    if a.is_small() && b.is_small() {
        let (sign, size) = (Dim::ONE - b.less_than(&Dim::ZERO) * 2, b.at_least(&-b));
        return sign * (a.at_least(&Dim::ZERO).floor_div(&size) - (-a).at_least(&Dim::ZERO).floor_div(&size));
    }
    // The lowest integer has no negative, so this corrects the quotient that is rounded down.
    let floor = a.floor_div(b);
    let is_inexact = is_nonzero(&(a - &floor * b).wrapped(DType::I64));
    let is_negative = less(&floor.wrapped(DType::I64), &Dim::ZERO);
    floor + is_inexact.at_most(&is_negative)
}
