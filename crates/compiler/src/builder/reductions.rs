//! Operations that combine the elements along some axes.

use tenstow_core::primitive::{Binary, Normalization, Primitive, Reduction, Unary};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::{Arithmetic, Builder};
use crate::graph::{Contents, Tensor, View};

impl Builder<'_> {
    /// Reduces the given distinct axes, each of which stays with size 1.
    pub fn reduce(&mut self, op: Reduction, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
        Self::require_reducible(op, x)?;
        let (reduced, kept): (Vec<_>, Vec<_>) = (0..x.rank()).partition(|axis| axes.contains(axis));
        let rest = x.permute(kept.iter().copied());
        let view = self.layout_after(std::slice::from_ref(&rest), rest.shape());
        let dtype = if matches!(op, Reduction::ArgMax | Reduction::ArgMin) { DType::I64 } else { x.dtype };
        let input = x.permute(kept.into_iter().chain(reduced.iter().copied()));
        let result = self.compute(Primitive::Reduce { op, axes: reduced.len() }, vec![input], dtype, view)?;
        Ok(reduced.into_iter().fold(result, |result, axis| result.insert_axis(axis)))
    }

    /// The running total along `axis`, from its end if `reverse`.
    pub fn cumulative(
        &mut self,
        op: Reduction,
        x: &Tensor,
        axis: usize,
        exclusive: bool,
        reverse: bool,
    ) -> Result<Tensor> {
        Self::require_reducible(op, x)?;
        let output = self.buffer(Contents::Computed, x.dtype, View::dense(x.shape()))?;
        let (size, last) = (&x.shape()[axis], x.rank() - 1);
        let rows = |tensor: &Tensor| {
            let view = if reverse { tensor.view.slice(axis, &(size - 1), size, -1) } else { tensor.view.clone() };
            tensor.viewed(view).move_axis(axis, last)
        };
        self.add_writers(vec![self.node(Primitive::Cumulative { op, exclusive }, vec![rows(x)], rows(&output))])?;
        Ok(output)
    }

    /// Softmax along `axis`, or its logarithm.
    pub fn softmax(&mut self, x: &Tensor, axis: usize, log: bool) -> Result<Tensor> {
        if x.dtype != DType::F64 {
            return self.along_rows(Primitive::Softmax { log }, x, axis);
        }
        let most = self.reduce(Reduction::Max, x, &[axis])?;
        let shifted = self.binary(Binary::Sub, x, &most)?;
        let weights = self.unary(Unary::Exp, &shifted)?;
        if !log {
            let total = self.reduce(Reduction::Sum, &weights, &[axis])?;
            return self.binary(Binary::Div, &weights, &total);
        }
        // The largest weight is 1. Leaving it out of the sum keeps a small rest from being rounded away.
        let others = self.is_first_largest(x, axis).and_then(|is_best| self.eval(is_best.choose(0, weights)))?;
        let rest = self.reduce(Reduction::Sum, &others, &[axis])?;
        self.eval(shifted - rest.apply(Unary::Log1p))
    }

    /// Whether each element is the first largest one along `axis`.
    pub fn is_first_largest(&mut self, x: &Tensor, axis: usize) -> Result<Tensor> {
        // An empty axis has no largest element, so then no row is searched.
        let size = &x.shape()[axis];
        let rows = self.broadcast_to(x, &[&[size.at_most(&Dim::ONE)], x.shape()].concat())?;
        let best = self.reduce(Reduction::ArgMax, &rows, &[axis + 1])?.remove_axis(axis + 1).move_axis(0, axis);
        let (best, positions) = (self.broadcast_to(&best, x.shape())?, self.iota(size)?);
        self.eval(positions.along(axis, x.rank()).equals(best))
    }

    /// Scales to unit variance over the axes from `first_axis` on, after subtracting the mean if `center`.
    pub fn normalize(&mut self, x: &Tensor, first_axis: usize, epsilon: f32, center: bool) -> Result<Tensor> {
        if x.dtype == DType::F64 {
            let [_, centered, inverse_deviation] = self.moments(x, first_axis, epsilon, center)?;
            return self.binary(Binary::Mul, &centered, &inverse_deviation);
        }
        let rows = self.flatten_from(x, first_axis)?;
        let settings = Normalization { epsilon, center, scale: false, shift: false };
        let result = self.along_rows(Primitive::Normalize(settings), &rows, first_axis)?;
        self.reshape(&result, x.shape())
    }

    /// Over the axes from `first_axis` on: the mean, `x` less the mean if `center`, and one over its deviation.
    pub fn moments(&mut self, x: &Tensor, first_axis: usize, epsilon: f32, center: bool) -> Result<[Tensor; 3]> {
        let axes: Vec<_> = (first_axis..x.rank()).collect();
        let mean = self.reduce(Reduction::Mean, x, &axes)?;
        let centered = if center { self.binary(Binary::Sub, x, &mean)? } else { x.clone() };
        let squares = self.binary(Binary::Mul, &centered, &centered)?;
        let variance = self.reduce(Reduction::Mean, &squares, &axes)?;
        let variance = self.binary_with(Binary::Add, &variance, f64::from(epsilon))?;
        let (one, deviation) = (self.scalar(x.dtype, 1.0)?, self.unary(Unary::Sqrt, &variance)?);
        Ok([mean, centered, self.binary(Binary::Div, &one, &deviation)?])
    }

    /// `x` with the axes from `first_axis` on merged into one.
    pub fn flatten_from(&mut self, x: &Tensor, first_axis: usize) -> Result<Tensor> {
        let (outer, inner) = x.shape().split_at(first_axis);
        self.reshape(x, &[outer, &[Dim::product(inner)]].concat())
    }

    fn require_reducible(op: Reduction, x: &Tensor) -> Result<()> {
        ensure!(op.combiner(x.dtype).0.accepts(x.dtype), InvalidModel, "{op:?} is not defined on {}", x.dtype);
        Ok(())
    }

    fn along_rows(&mut self, primitive: Primitive, x: &Tensor, axis: usize) -> Result<Tensor> {
        ensure!(x.dtype.is_float(), InvalidModel, "{} is not defined on {}", primitive.name(), x.dtype);
        let last = x.rank() - 1;
        let rows = self.widen_half(&x.move_axis(axis, last))?;
        let rows = self.with_adjacent_rows(&rows)?;
        let view = View::dense(rows.shape());
        let result = self.compute(primitive, vec![rows], DType::F32, view)?;
        self.cast(&result.move_axis(last, axis), x.dtype)
    }
}
