//! The parts of a size that polynomial arithmetic cannot look into.

use std::cmp::Ordering;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use tenstow_core::DType;

use super::{Dim, Range, Real, Symbol};

/// No axis is longer than this, which lets `min(n, i64::MAX)` fold to `n`.
pub(crate) const LONGEST_AXIS: i128 = 1 << 48;
/// The magnitude at which a number that is used as a size saturates.
pub(crate) const LARGEST_SIZE: i64 = 1 << 61;
const TYPICAL_AXIS: i64 = 211;
/// Arithmetic that would overflow on axes of this length is taken to be meant to wrap, as in a hash.
const USUAL_AXIS: i128 = 1 << 12;

#[derive(Debug, Hash)]
pub(crate) enum Kind {
    Symbol(Symbol),
    FloorDiv(Dim, Dim),
    Min(Dim, Dim),
    Max(Dim, Dim),
    Product(Dim, Dim),
    /// Some terms of a long sum.
    Sum(Dim),
    Real(Real, Dim, Dim),
    /// Whichever member is not 1, or else 1.
    Broadcast(Vec<Dim>),
    /// The value after it has wrapped into `int64` or `int32`.
    Wrap(Dim, DType),
    /// The value, brought within `LARGEST_SIZE` of zero.
    Saturate(Dim),
}

#[derive(Debug)]
struct Facts {
    kind: Kind,
    /// The nesting depth, then a 128-bit hash of the structure. Atoms share their parts, so comparing structures
    /// directly could take exponential time.
    identity: (usize, [u64; 2]),
    bounds: (i128, i128),
    typical: i64,
    usual_magnitude: i128,
    may_wrap: bool,
    known_from: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Atom(Arc<Facts>);

impl Atom {
    pub fn new(kind: Kind) -> Self {
        let hash = [0u8, 1].map(|salt| {
            let mut hasher = DefaultHasher::new();
            (salt, &kind).hash(&mut hasher);
            hasher.finish()
        });
        let inner = || kind.arguments().into_iter().flat_map(Dim::atoms);
        let depth = inner().map(|atom| atom.depth() + 1).max().unwrap_or(0);
        let may_wrap = match kind {
            Kind::Wrap(..) => true,
            Kind::Saturate(_) => false,
            _ => inner().any(Atom::may_wrap),
        };
        let known_from = match kind {
            Kind::Symbol(symbol) => symbol.known_from,
            _ => kind.arguments().into_iter().map(Dim::known_from).max().unwrap_or(0),
        };
        let (bounds, typical) = (kind.bounds(), kind.typical());
        let usual_magnitude = kind.usual_magnitude().min(magnitude(bounds));
        Self(Arc::new(Facts { identity: (depth, hash), bounds, typical, usual_magnitude, may_wrap, known_from, kind }))
    }

    /// An atom whose two arguments may be swapped.
    pub fn symmetric(kind: fn(Dim, Dim) -> Kind, a: &Dim, b: &Dim) -> Dim {
        Self::new(kind(a.min(b).clone(), a.max(b).clone())).into()
    }

    pub fn kind(&self) -> &Kind {
        &self.0.kind
    }

    /// The nesting depth, which is greater than that of any atom inside.
    pub fn depth(&self) -> usize {
        self.0.identity.0
    }

    pub fn bounds(&self) -> (i128, i128) {
        self.0.bounds
    }

    pub fn typical(&self) -> i64 {
        self.0.typical
    }

    /// How far from zero the atom can be.
    pub fn magnitude(&self) -> i128 {
        magnitude(self.0.bounds)
    }

    pub fn usual_magnitude(&self) -> i128 {
        self.0.usual_magnitude
    }

    /// Whether the atom holds a [`Kind::Wrap`] that [`Dim::as_size`] may open.
    pub fn may_wrap(&self) -> bool {
        self.0.may_wrap
    }

    pub fn known_from(&self) -> usize {
        self.0.known_from
    }

    /// The same function of rewritten arguments, simplified.
    pub fn rebuild(&self, mut rewrite: impl FnMut(&Dim) -> Dim) -> Dim {
        match self.kind() {
            Kind::Symbol(_) => self.clone().into(),
            Kind::FloorDiv(a, b) => rewrite(a).floor_div(&rewrite(b)),
            Kind::Min(a, b) => rewrite(a).at_most(&rewrite(b)),
            Kind::Max(a, b) => rewrite(a).at_least(&rewrite(b)),
            Kind::Product(a, b) => rewrite(a) * rewrite(b),
            Kind::Sum(a) => rewrite(a).kept_whole(),
            Kind::Real(function, a, b) => function.of(&rewrite(a), &rewrite(b)),
            Kind::Wrap(a, dtype) => rewrite(a).wrapped(*dtype),
            Kind::Saturate(a) => rewrite(a).saturated(),
            Kind::Broadcast(members) => members.iter().fold(Dim::ONE, |size, member| size.broadcast(&rewrite(member))),
        }
    }
}

impl Kind {
    fn arguments(&self) -> Vec<&Dim> {
        match self {
            Self::Symbol(_) => Vec::new(),
            Self::FloorDiv(a, b) | Self::Min(a, b) | Self::Max(a, b) | Self::Product(a, b) => vec![a, b],
            Self::Real(_, a, b) => vec![a, b],
            Self::Sum(a) | Self::Wrap(a, _) | Self::Saturate(a) => vec![a],
            Self::Broadcast(members) => members.iter().collect(),
        }
    }

    fn bounds(&self) -> (i128, i128) {
        match (self, &self.arguments().into_iter().map(Dim::bounds).collect::<Vec<_>>()[..]) {
            (Self::Min(..), &[a, b]) => (a.0.min(b.0), a.1.min(b.1)),
            (Self::Max(..), &[a, b]) => (a.0.max(b.0), a.1.max(b.1)),
            (Self::Sum(_), &[a]) => a,
            (Self::Product(..), &[a, b]) => multiply_bounds(a, b),
            (Self::FloorDiv(..), &[a, b]) if b.0 == b.1 && b.0 > 0 => (a.0.div_euclid(b.0), a.1.div_euclid(b.0)),
            (Self::FloorDiv(..), &[a, b]) if b.0 >= 0 => (a.0.min(0), a.1.max(0)),
            (Self::Wrap(_, DType::I32), _) => Range::Int32.bounds(),
            (Self::FloorDiv(..) | Self::Real(..) | Self::Wrap(..), _) => Range::Any.bounds(),
            (Self::Saturate(_), &[(low, high)]) => {
                [low, high].map(|bound| bound.clamp((-LARGEST_SIZE).into(), LARGEST_SIZE.into())).into()
            }
            (Self::Symbol(symbol), _) => symbol.range.bounds(),
            _ => (0, LONGEST_AXIS),
        }
    }

    fn typical(&self) -> i64 {
        match self {
            Self::Symbol(symbol) => symbol.range.bounds().1.min(TYPICAL_AXIS.into()) as i64,
            Self::FloorDiv(a, b) => floor_div(a.typical(), b.typical()),
            Self::Min(a, b) => a.typical().min(b.typical()),
            Self::Max(a, b) => a.typical().max(b.typical()),
            Self::Product(a, b) => a.typical().saturating_mul(b.typical()),
            Self::Real(function, a, b) => function.evaluate(a.typical(), b.typical()),
            Self::Broadcast(members) => members.iter().map(Dim::typical).max().unwrap_or(1),
            Self::Sum(a) | Self::Wrap(a, _) | Self::Saturate(a) => a.typical(),
        }
    }

    fn usual_magnitude(&self) -> i128 {
        match self {
            Self::Symbol(Symbol { range: Range::Size, .. }) | Self::Saturate(_) | Self::Real(..) => USUAL_AXIS,
            Self::Symbol(_) | Self::Wrap(..) => i128::MAX,
            Self::FloorDiv(a, _) => a.usual_magnitude(),
            Self::Product(a, b) => a.usual_magnitude().saturating_mul(b.usual_magnitude()),
            _ => self.arguments().into_iter().map(Dim::usual_magnitude).max().unwrap_or(0),
        }
    }
}

fn magnitude((low, high): (i128, i128)) -> i128 {
    low.saturating_abs().max(high.saturating_abs())
}

pub(crate) fn floor_div(a: i64, b: i64) -> i64 {
    match b {
        0 => 0,
        _ => a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)),
    }
}

pub(super) fn multiply_bounds(a: (i128, i128), b: (i128, i128)) -> (i128, i128) {
    let corners = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)].map(|(a, b)| a.saturating_mul(b));
    corners.into_iter().fold((i128::MAX, i128::MIN), |(low, high), corner| (low.min(corner), high.max(corner)))
}

impl PartialEq for Atom {
    fn eq(&self, other: &Self) -> bool {
        self.0.identity == other.0.identity
    }
}

impl Eq for Atom {}

impl PartialOrd for Atom {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Atom {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.identity.cmp(&other.0.identity)
    }
}

impl Hash for Atom {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.identity.hash(hasher);
    }
}
