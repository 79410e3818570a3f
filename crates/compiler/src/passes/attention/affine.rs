//! The integers that masks are made from: positions of queries and keys, and limits on the distance between them.

use std::collections::BTreeSet;

use tenstow_ir::dim::Dim;

use crate::graph::{Tensor, View};

/// Positions stay below this, so that their arithmetic wraps in no integer type that is followed.
const MAX_POSITION: u64 = 1 << 30;

/// An integer that depends on the query and the key only through multiples of their indices.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Affine {
    /// The factors on the index of the query and on that of the key.
    pub factors: [i64; 2],
    pub size: Dim,
    /// Further terms: tensors that are the same for all queries and keys, each with its factor.
    pub tensors: Vec<(Tensor, i64)>,
    /// For the query and the key, sizes of 0 or 1. Where one is 0, an axis has turned out to have a single element that
    /// is broadcast, and the index that the integer depends on stays 0.
    pub advances: [BTreeSet<Dim>; 2],
}

/// The greatest distance, which is a key's index less its query's, at which a flag holds. It does not depend on the key.
/// A flag that holds up to some key, whatever the query, has a limit that falls by one with each query.
pub(super) type Limit = Affine;

impl From<Dim> for Affine {
    fn from(size: Dim) -> Self {
        Self { size, ..Self::default() }
    }
}

impl Affine {
    /// The place in its buffer of each element of `view`.
    pub fn of_view(view: &View) -> Option<Self> {
        let (batch, strides) = view.strides.split_last_chunk::<2>()?;
        batch.iter().all(|stride| stride.is(0)).then_some(())?;
        let mut place = Self::from(view.offset.clone());
        for (axis, stride) in strides.iter().enumerate().filter(|(_, stride)| !stride.is(0)) {
            place.factors[axis] = stride.typical();
            let flag = stride.divide_exactly(&Dim::of(stride.typical())).filter(Dim::is_flag)?;
            let is_long = Dim::ONE.less_than(&view.shape[batch.len() + axis]);
            place.advances[axis].extend([flag, is_long].into_iter().filter(|flag| !flag.is(1)));
        }
        Some(place)
    }

    /// `self + other * factor`, unless that may be too large for a position.
    pub fn plus(mut self, other: &Self, factor: i64) -> Option<Self> {
        let small = |number: i64| Some(number).filter(|number| number.unsigned_abs() < MAX_POSITION);
        let add = |a: i64, b: i64| small(a.checked_add(b.checked_mul(factor)?)?);
        for axis in 0..2 {
            self.factors[axis] = add(self.factors[axis], other.factors[axis])?;
            self.advances[axis].extend(other.advances[axis].iter().cloned());
        }
        add(self.size.typical(), other.size.typical())?;
        self.size = self.size + &other.size * factor;
        for (tensor, times) in &other.tensors {
            let known = self.tensors.iter().position(|(known, _)| known == tensor);
            let earlier = known.map_or(0, |known| self.tensors.remove(known).1);
            self.tensors.extend(Some((tensor.clone(), add(earlier, *times)?)).filter(|term| term.1 != 0));
        }
        Some(self)
    }

    pub fn fixed(&self) -> Option<i64> {
        self.size.fixed().filter(|_| self.factors == [0; 2] && self.tensors.is_empty())
    }

    /// The least by which this limit lies beyond `other`, if that is a size.
    pub fn beyond(&self, other: &Self) -> Option<Dim> {
        (self.tensors == other.tensors && self.factors[0] >= other.factors[0]).then(|| &self.size - &other.size)
    }
}
