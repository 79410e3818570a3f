//! Sizes as polynomials over symbols, in a canonical form, so that equal forms prove equal values.

mod atom;
mod equalities;
mod integer;
mod real;
mod symbol;

use std::collections::HashMap;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

pub(crate) use atom::{Atom, Kind, LARGEST_SIZE, floor_div};
pub use equalities::Equalities;
pub use real::Real;
use smallvec::SmallVec;
pub use symbol::{Range, Symbol, SymbolId};

/// Products with more terms or factors than this are kept whole rather than multiplied out.
const MAX_EXPANDED: usize = 64;

/// This many terms of a [running total](Dim::running_total) become one.
const MAX_SUMMED: usize = 16;

type Factors = SmallVec<[Atom; 2]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Term {
    /// The term's factors, which are sorted, and never empty in a `Dim`.
    pub factors: Factors,
    pub coefficient: i64,
}

/// An integer that is known once its symbols are.
///
/// Sums and products wrap, but bounds, comparisons and quotients assume that they have not, as is true of the sizes of
/// tensors. [`Dim::binary`] is for a model's own integers, which may.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim {
    terms: Option<Arc<[Term]>>,
    pub(crate) constant: i64,
}

impl Dim {
    /// The fixed size 0.
    pub const ZERO: Self = Self::of(0);
    /// The fixed size 1.
    pub const ONE: Self = Self::of(1);

    /// A fixed value.
    pub const fn of(value: i64) -> Self {
        Self { terms: None, constant: value }
    }

    /// The size of the dynamic input axis with this number.
    pub fn symbol(index: impl Into<SymbolId>) -> Self {
        Symbol { index: index.into(), known_from: 0, range: Range::Size }.into()
    }

    /// The latest [`Symbol::known_from`] among the size's symbols.
    pub fn known_from(&self) -> usize {
        self.atoms().map(Atom::known_from).max().unwrap_or(0)
    }

    /// How deeply the operations that do not simplify nest in the size.
    pub fn depth(&self) -> usize {
        self.atoms().map(Atom::depth).max().unwrap_or(0)
    }

    /// The value, if it depends on no symbol.
    pub fn fixed(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// Whether the size is the fixed `value`.
    pub fn is(&self, value: i64) -> bool {
        self.fixed() == Some(value)
    }

    /// Values that the size cannot fall below or rise above.
    pub fn bounds(&self) -> (i128, i128) {
        let constant = i128::from(self.constant);
        self.terms().iter().fold((constant, constant), |sum, term| {
            let coefficient = i128::from(term.coefficient);
            let factors = term.factors.iter().map(Atom::bounds);
            let (low, high) = factors.fold((coefficient, coefficient), atom::multiply_bounds);
            (sum.0.saturating_add(low), sum.1.saturating_add(high))
        })
    }

    /// Whether the size is provably zero or more.
    pub fn is_nonnegative(&self) -> bool {
        self.bounds().0 >= 0
    }

    /// Whether the size is provably 0 or 1.
    pub fn is_flag(&self) -> bool {
        matches!(self.bounds(), (0.., ..=1))
    }

    /// The size's value for inputs of an ordinary size. It guides choices, and proves nothing.
    pub fn typical(&self) -> i64 {
        let product = |term: &Term| term.factors.iter().map(Atom::typical).fold(term.coefficient, i64::saturating_mul);
        self.terms().iter().map(product).fold(self.constant, i64::saturating_add)
    }

    /// The values of `dims` where each symbol has the one that `value_of` gives it.
    pub fn sample<'a>(dims: impl IntoIterator<Item = &'a Self>, value_of: fn(Symbol) -> i64) -> Vec<i64> {
        fn substitute(dim: &Dim, value_of: fn(Symbol) -> i64, known: &mut HashMap<Atom, Dim>) -> Dim {
            dim.map_atoms(|atom| match (atom.kind(), known.get(atom)) {
                (Kind::Symbol(symbol), _) => Dim::of(value_of(*symbol)),
                (_, Some(value)) => value.clone(),
                _ => {
                    let value = atom.rebuild(|argument| substitute(argument, value_of, known));
                    known.insert(atom.clone(), value.clone());
                    value
                }
            })
        }
        let mut known = HashMap::new();
        dims.into_iter().map(|dim| substitute(dim, value_of, &mut known).constant).collect()
    }

    /// Whether a term has a factor that is at most 1, as after a choice between two sizes.
    pub fn has_condition(&self) -> bool {
        self.atoms().any(|atom| atom.magnitude() <= 1)
    }

    /// The product of all of `dims`.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter().fold(Self::ONE, |product, dim| product * dim)
    }

    /// `self + next`, for a total of many sizes of which each step is kept. Terms that nest equally deeply are gathered
    /// into atoms, so the length and the depth of the total grow only with the logarithm of their number.
    pub fn running_total(&self, next: &Self) -> Self {
        let (total, depth) = (self + next, |term: &Term| term.factors.iter().map(Atom::depth).max());
        let is_crowded = |level: &_| total.terms().iter().filter(|term| depth(term) == *level).count() >= MAX_SUMMED;
        let Some(level) = total.terms().iter().map(depth).find(is_crowded) else { return total };
        let (gathered, rest) = total.terms().iter().cloned().partition(|term| depth(term) == level);
        Self::sum_of(gathered).kept_whole() + Self::sum_of(rest) + total.constant
    }

    /// The smaller of two sizes.
    pub fn at_most(&self, other: &Self) -> Self {
        self.ordered(other).map_or_else(|| Atom::symmetric(Kind::Min, self, other), |(low, _)| low.clone())
    }

    /// The larger of two sizes.
    pub fn at_least(&self, other: &Self) -> Self {
        self.ordered(other).map_or_else(|| Atom::symmetric(Kind::Max, self, other), |(_, high)| high.clone())
    }

    /// 1 where `self` is less than `other`, else 0.
    pub fn less_than(&self, other: &Self) -> Self {
        // The bounds go first, since the difference from an extreme constant would wrap.
        match (self.bounds(), other.bounds()) {
            ((_, high), (low, _)) if high < low => Self::ONE,
            ((low, _), (_, high)) if low >= high => Self::ZERO,
            _ => (other - self).at_least(&Self::ZERO).at_most(&Self::ONE),
        }
    }

    /// 1 where `self` equals `other`, else 0.
    pub fn equals(&self, other: &Self) -> Self {
        Self::ONE - self.less_than(other) - other.less_than(self)
    }

    /// The size that two sizes broadcast to, provided that they can.
    pub fn broadcast(&self, other: &Self) -> Self {
        if let Some(fixed) = [self, other].into_iter().find(|dim| dim.fixed().is_some_and(|size| size != 1)) {
            return fixed.clone();
        }
        // A set, so that broadcasting a size against one that already covers it changes nothing. A large one stays whole,
        // or else adding up many inputs would take quadratic time.
        let mut members = Vec::new();
        for dim in [self, other].into_iter().filter(|dim| !dim.is(1)) {
            match dim.as_atom().map(Atom::kind) {
                Some(Kind::Broadcast(inner)) if inner.len() < MAX_EXPANDED => members.extend_from_slice(inner),
                _ => members.push(dim.clone()),
            }
        }
        members.sort();
        members.dedup();
        if members.len() < 2 { members.pop().unwrap_or(Self::ONE) } else { Atom::new(Kind::Broadcast(members)).into() }
    }

    /// The quotient, if `divisor` is one term that divides every term of `self`.
    pub fn divide_exactly(&self, divisor: &Self) -> Option<Self> {
        if self == divisor && !self.is(0) {
            return Some(Self::ONE);
        }
        let [divisor] = &divisor.all_terms().collect::<Vec<_>>()[..] else { return None };
        let divide = |mut term: Term| {
            for factor in &divisor.factors {
                term.factors.remove(term.factors.iter().position(|candidate| candidate == factor)?);
            }
            let coefficient = term.coefficient.checked_div(divisor.coefficient)?;
            (term.coefficient % divisor.coefficient == 0).then_some(Term { coefficient, ..term })
        };
        self.all_terms().map(divide).collect::<Option<Vec<_>>>().map(Self::sum_of)
    }

    /// The quotient, if `divisor` divides `self` as one polynomial divides another.
    pub fn quotient(&self, divisor: &Self) -> Option<Self> {
        // Multiplying by a term keeps this order, so each step of the long division leaves only lesser terms.
        let leading = |dim: &Self| {
            let term = dim.all_terms().max_by_key(|term| (term.factors.len(), term.factors.clone()))?;
            Some(Self::sum_of(vec![term]))
        };
        let (by, mut rest, mut quotient) = (leading(divisor)?, self.clone(), Self::ZERO);
        for _ in 0..MAX_EXPANDED {
            let Some(first) = leading(&rest) else { return Some(quotient) };
            let term = first.divide_exactly(&by)?;
            (rest, quotient) = (rest - &term * divisor, quotient + term);
        }
        None
    }

    /// The quotient, rounded down. Dividing by zero gives zero, unless the divisor cancels.
    pub fn floor_div(&self, divisor: &Self) -> Self {
        if let (Some(a), Some(b)) = (self.fixed(), divisor.fixed()) {
            return Self::of(atom::floor_div(a, b));
        }
        if let Some(quotient) = self.divide_exactly(divisor) {
            return quotient;
        }
        let Some(by) = divisor.fixed().filter(|by| (1..=LARGEST_SIZE).contains(by)) else {
            return Atom::new(Kind::FloorDiv(self.clone(), divisor.clone())).into();
        };
        let (whole, mut rest): (Vec<_>, Vec<_>) =
            self.terms().iter().cloned().partition(|term| term.coefficient % by == 0);
        let whole =
            Self::sum_of(whole.into_iter().map(|term| Term { coefficient: term.coefficient / by, ..term }).collect());
        let (whole, mut constant) = (whole + self.constant.div_euclid(by), self.constant.rem_euclid(by));
        if rest.is_empty() {
            return whole;
        }
        let common = rest.iter().fold(by, |common, term| gcd(common, term.coefficient));
        rest.iter_mut().for_each(|term| term.coefficient /= common);
        constant /= common;
        let (rest, by) = (Self::sum_of(rest), by / common);
        if let Some(Kind::FloorDiv(inner, first)) = rest.as_atom().map(Atom::kind)
            && let Some(both) = first.fixed().filter(|&first| first > 0).and_then(|first| first.checked_mul(by))
            && both <= LARGEST_SIZE
            && (constant == 0 || inner.usual_magnitude() <= LARGEST_SIZE.into())
        {
            return whole + (inner + first * constant).floor_div(&Self::of(both));
        }
        whole + Self::from(Atom::new(Kind::FloorDiv(rest + constant, Self::of(by))))
    }

    /// The quotient by a positive number, rounded up.
    pub fn ceil_div(&self, divisor: i64) -> Self {
        (self + (divisor - 1)).floor_div(&Self::of(divisor))
    }

    pub(crate) fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms().iter().flat_map(|term| &term.factors)
    }

    /// The same polynomial in other sizes.
    fn map_atoms(&self, mut replace: impl FnMut(&Atom) -> Self) -> Self {
        let (mut terms, mut constant) = (Vec::new(), self.constant);
        for term in self.terms() {
            let product = term.factors.iter().fold(Self::of(term.coefficient), |product, atom| product * replace(atom));
            terms.extend_from_slice(product.terms());
            constant = constant.wrapping_add(product.constant);
        }
        Self::sum_of(terms) + constant
    }

    /// The size as one atom, unless it is short.
    fn kept_whole(self) -> Self {
        if self.terms().len() < MAX_SUMMED { self } else { Atom::new(Kind::Sum(self)).into() }
    }

    /// The terms, and the constant as a term without factors.
    fn all_terms(&self) -> impl Iterator<Item = Term> {
        let constant = (self.constant != 0).then(|| Term { factors: Factors::new(), coefficient: self.constant });
        self.terms().iter().cloned().chain(constant)
    }

    fn as_atom(&self) -> Option<&Atom> {
        match self.terms() {
            [Term { factors, coefficient: 1 }] if factors.len() == 1 && self.constant == 0 => Some(&factors[0]),
            _ => None,
        }
    }

    /// Two sizes as (lower, higher), if their order is provable.
    fn ordered<'a>(&'a self, other: &'a Self) -> Option<(&'a Self, &'a Self)> {
        let small = |dim: &Self| dim.constant.unsigned_abs() < 1 << 62;
        let below =
            |a: &Self, b: &Self| a.bounds().1 <= b.bounds().0 || small(a) && small(b) && (b - a).is_nonnegative();
        [(self, other), (other, self)].into_iter().find(|(a, b)| below(a, b))
    }

    fn sum_of(mut terms: Vec<Term>) -> Self {
        terms.sort();
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            kept.coefficient = kept.coefficient.wrapping_add(if alike { next.coefficient } else { 0 });
            alike
        });
        let constant = terms.first().filter(|term| term.factors.is_empty()).map_or(0, |term| term.coefficient);
        terms.retain(|term| term.coefficient != 0 && !term.factors.is_empty());
        Self { terms: (!terms.is_empty()).then(|| terms.into()), constant }
    }

    fn plus(&self, other: &Self) -> Self {
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => {
                Self { terms: terms.clone(), constant: self.constant.wrapping_add(other.constant) }
            }
            _ => Self::sum_of(self.all_terms().chain(other.all_terms()).collect()),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        self.plus(&-other)
    }

    fn times(&self, other: &Self) -> Self {
        let weight = |dim: &Self| dim.terms().iter().map(|term| term.factors.len()).sum::<usize>();
        match (self.fixed(), other.fixed()) {
            (Some(a), Some(b)) => return Self::of(a.wrapping_mul(b)),
            (Some(1), _) => return other.clone(),
            (_, Some(1)) => return self.clone(),
            _ if weight(self) * weight(other) > MAX_EXPANDED => return Atom::symmetric(Kind::Product, self, other),
            _ => {}
        }
        let products = self.all_terms().flat_map(|a| {
            other.all_terms().map(move |mut b| {
                b.factors.extend(a.factors.iter().cloned());
                b.factors.sort();
                Term { factors: b.factors, coefficient: a.coefficient.wrapping_mul(b.coefficient) }
            })
        });
        Self::sum_of(products.collect())
    }
}

/// The greatest common divisor of a positive number and any other.
fn gcd(positive: i64, other: i64) -> i64 {
    match other.rem_euclid(positive) {
        0 => positive,
        rest => gcd(rest, positive),
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        Self { terms: Some(Arc::new([Term { factors: [atom].into_iter().collect(), coefficient: 1 }])), constant: 0 }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::of(size as i64)
    }
}

impl Neg for &Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self.times(&Dim::of(-1))
    }
}

macro_rules! operator {
    ($operator:ident, $method:ident, $implementation:ident) => {
        operator!(@for $operator, $method, $implementation, Dim);
        operator!(@for $operator, $method, $implementation, &Dim);
    };
    (@for $operator:ident, $method:ident, $implementation:ident, $left:ty) => {
        operator!(@one $operator, $method, $left, Dim, |a, b| a.$implementation(&b));
        operator!(@one $operator, $method, $left, &Dim, |a, b| a.$implementation(b));
        operator!(@one $operator, $method, $left, i64, |a, b| a.$implementation(&Dim::of(b)));
    };
    (@one $operator:ident, $method:ident, $left:ty, $right:ty, |$a:ident, $b:ident| $body:expr) => {
        impl $operator<$right> for $left {
            type Output = Dim;

            fn $method(self, $b: $right) -> Dim {
                let $a = self;
                $body
            }
        }
    };
}
operator!(Add, add, plus);
operator!(Sub, sub, minus);
operator!(Mul, mul, times);

/// Prints a fixed size, and `?` for any other.
impl std::fmt::Display for Dim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.fixed() {
            Some(value) => write!(f, "{value}"),
            None => f.write_str("?"),
        }
    }
}

#[cfg(test)]
mod tests;
