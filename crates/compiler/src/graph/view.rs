//! Strided views whose sizes are symbolic.

use std::cmp::Reverse;

use tenstow_core::Layout;
use tenstow_core::primitive::OutputRule;
use tenstow_ir::dim::Dim;

/// Where a tensor's elements lie in its buffer. An axis of fixed size 1 has stride 0, so equal views compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub shape: Vec<Dim>,
    pub strides: Vec<Dim>,
    pub offset: Dim,
    /// Whether a slice has reversed an axis. The sign of a symbolic stride cannot always be told.
    is_reversed: bool,
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

impl View {
    pub fn new(shape: Vec<Dim>, mut strides: Vec<Dim>, offset: Dim) -> Self {
        strides.iter_mut().zip(&shape).filter(|(_, size)| size.is(1)).for_each(|(stride, _)| *stride = Dim::ZERO);
        Self { shape, strides, offset, is_reversed: false }
    }

    pub fn dense(shape: &[Dim]) -> Self {
        let mut strides = vec![Dim::ONE; shape.len()];
        (1..shape.len()).rev().for_each(|axis| strides[axis - 1] = &strides[axis] * &shape[axis]);
        Self::new(shape.to_vec(), strides, Dim::ZERO)
    }

    /// A view without gaps whose axes lie in memory in `order`, outermost first.
    pub fn dense_in_order(shape: &[Dim], order: &[usize]) -> Self {
        Self::dense(&order.iter().map(|&axis| shape[axis].clone()).collect::<Vec<_>>()).select(inverse(order))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The given axes in the given order, at index 0 of any others.
    pub fn select(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        let (shape, strides) =
            axes.into_iter().map(|axis| (self.shape[axis].clone(), self.strides[axis].clone())).unzip();
        Self { shape, strides, offset: self.offset.clone(), is_reversed: self.is_reversed }
    }

    /// `count` elements along `axis`, from `start` on, `step` apart.
    pub fn slice(&self, axis: usize, start: &Dim, count: &Dim, step: i64) -> Self {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        (shape[axis], strides[axis]) = (count.clone(), &self.strides[axis] * step);
        let offset = &self.offset + start * &self.strides[axis];
        Self { is_reversed: self.is_reversed || step < 0, ..Self::new(shape, strides, offset) }
    }

    /// The view broadcast to `shape`, which the caller has made sure of being possible.
    pub fn expand(&self, shape: &[Dim]) -> Self {
        let added = shape.len() - self.rank();
        let strides = self.shape.iter().zip(&self.strides).zip(&shape[added..]).map(|((size, stride), target)| {
            // An axis that turns out to have size 1 must repeat its element.
            if size == target { stride.clone() } else { stride * Dim::ONE.less_than(size) }
        });
        Self::new(shape.to_vec(), std::iter::repeat_n(Dim::ZERO, added).chain(strides).collect(), self.offset.clone())
    }

    /// The same elements in the same row-major order as `shape`, which has as many, if strides can provably do that.
    pub fn reshape(&self, shape: &[Dim]) -> Option<Self> {
        if self.shape == shape {
            return Some(self.clone());
        }
        // Runs of evenly spaced elements, as (length, stride), outermost first.
        let mut runs: Vec<(Dim, Dim)> = Vec::new();
        for (size, stride) in self.shape.iter().zip(&self.strides).filter(|(size, _)| !size.is(1)) {
            match runs.last_mut() {
                Some(run) if run.1 == stride * size => *run = (&run.0 * size, stride.clone()),
                _ => runs.push((size.clone(), stride.clone())),
            }
        }
        let (mut strides, mut taken) = (vec![Dim::ZERO; shape.len()], Dim::ONE);
        for (axis, size) in shape.iter().enumerate().rev() {
            let (length, stride) = runs.last().cloned().unwrap_or((Dim::ONE, Dim::ONE));
            strides[axis] = stride * &taken;
            taken = taken * size;
            if taken == length && runs.len() > 1 {
                runs.pop();
                taken = Dim::ONE;
            }
        }
        (runs.len() <= 1).then(|| Self::new(shape.to_vec(), strides, self.offset.clone()))
    }

    /// The axes as they probably lie in memory, outermost first. Axes that repeat an element keep their positions.
    pub fn order(&self) -> Vec<usize> {
        let moves = |axis: &usize| !self.strides[*axis].is(0);
        let mut sorted: Vec<usize> = (0..self.rank()).filter(moves).collect();
        sorted.sort_by_cached_key(|&axis| Reverse(self.strides[axis].typical().unsigned_abs()));
        let mut sorted = sorted.into_iter();
        (0..self.rank()).map(|axis| if moves(&axis) { sorted.next().unwrap_or(axis) } else { axis }).collect()
    }

    /// Whether the view provably reaches each of the first `len` elements of its buffer once.
    pub fn covers(&self, len: &Dim) -> bool {
        self.len() == *len && *self == Self::dense_in_order(&self.shape, &self.order())
    }

    /// `self` and `to` cover one buffer, and `other` pairs an element with each of `self`'s. This is the view that
    /// pairs the same elements with `to`'s.
    pub fn carry(&self, other: &Self, to: &Self) -> Option<Self> {
        if self == to {
            return Some(other.clone());
        }
        let order = to.order();
        let in_memory_order = other.select(self.order()).reshape(&to.select(order.iter().copied()).shape)?;
        Some(in_memory_order.select(inverse(&order)))
    }

    /// As [`View::carry`], for a view `to` that need not cover the buffer: each of its axes repeats an element, or runs
    /// along part of an axis of `self`.
    pub fn follow(&self, other: &Self, to: &Self) -> Option<Self> {
        let axes: Vec<usize> = self.order().into_iter().filter(|&axis| !self.strides[axis].is(0)).collect();
        let in_steps = |distance: &Dim, is_wanted: fn(&Dim) -> bool| {
            let steps = |depth: usize| Some((depth, distance.quotient(&self.strides[axes[depth]]).filter(is_wanted)?));
            (0..axes.len()).find_map(steps)
        };
        let (mut strides, mut counts) = (vec![Dim::ZERO; to.rank()], vec![None; axes.len()]);
        for (axis, stride) in to.strides.iter().enumerate().filter(|(_, stride)| !stride.is(0)) {
            // The step is 0 where an axis turns out to be broadcast.
            let (depth, step) = in_steps(stride, Dim::is_flag)?;
            strides[axis] = step * &other.strides[axes[depth]];
            counts[depth].replace(&to.shape[axis]).is_none().then_some(())?;
        }
        let (mut offset, mut starts) = (other.offset.clone(), vec![Dim::ZERO; axes.len()]);
        if !to.offset.is(0) {
            let (depth, start) = in_steps(&to.offset, |_| true)?;
            (offset, starts[depth]) = (offset + &start * &other.strides[axes[depth]], start);
        }
        // No index may run over into the next axis out. The rows of a view never overlap, so it cannot if it starts at 0
        // and `to` has that axis too.
        let stays_inside = |depth: usize| {
            let room = &self.shape[axes[depth]] - &starts[depth] - counts[depth].map_or(Dim::ONE, Dim::clone);
            starts[depth].is(0) && (counts[depth].is_none() || counts[depth - 1].is_some())
                || starts[depth].is_nonnegative() && room.is_nonnegative()
        };
        ((1..axes.len()).all(stays_inside) && !to.runs_backwards())
            .then(|| Self::new(to.shape.clone(), strides, offset))
    }

    pub fn has_adjacent_rows(&self) -> bool {
        self.shape.last().is_some_and(|size| size.is(1)) || self.strides.last().is_some_and(|stride| stride.is(1))
    }

    pub fn obeys(&self, rule: OutputRule) -> bool {
        match rule {
            OutputRule::Any => true,
            OutputRule::AdjacentRows => self.has_adjacent_rows(),
            OutputRule::Matrix => {
                let rows = self.select(0..self.rank() - 1);
                self.has_adjacent_rows() && rows.reshape(&[rows.len()]).is_some()
            }
            OutputRule::Dense => self.strides == Self::dense(&self.shape).strides,
        }
    }

    pub fn runs_backwards(&self) -> bool {
        self.is_reversed || self.strides.iter().any(|stride| stride.fixed().is_some_and(|stride| stride < 0))
    }

    /// The layout, if it depends on no symbol.
    pub fn fixed(&self) -> Option<Layout> {
        let size = |dim: &Dim| usize::try_from(dim.fixed()?).ok();
        let shape: tenstow_core::Shape = self.shape.iter().map(size).collect::<Option<_>>()?;
        tenstow_core::byte_size(tenstow_core::DType::U8, &shape).ok()?;
        let offset = if shape.contains(&0) { 0 } else { size(&self.offset)? };
        let strides = self.strides.iter().map(|stride| Some(stride.fixed()? as isize)).collect::<Option<_>>()?;
        Some(Layout { shape, strides, offset })
    }

    pub fn map_dims(&self, mut rewrite: impl FnMut(&Dim) -> Dim) -> Self {
        let shape = self.shape.iter().map(&mut rewrite).collect();
        let strides = self.strides.iter().map(&mut rewrite).collect();
        Self { is_reversed: self.is_reversed, ..Self::new(shape, strides, rewrite(&self.offset)) }
    }
}
