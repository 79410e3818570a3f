//! Sorting, and the filtering that is made of it.

use tenstow_core::primitive::{Primitive, Reduction};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Tensor, View};

impl Builder<'_> {
    /// The positions along `axis` of the first `count` elements in sorted order. Equal ones keep their order.
    pub fn sort(&mut self, x: &Tensor, axis: usize, count: &Dim, descending: bool) -> Result<Tensor> {
        self.require_at_least(count, &Dim::ZERO, "it asks for {} elements, which is less than {}")?;
        self.require_at_least(&x.shape()[axis], count, "an axis of size {} does not have {} elements")?;
        self.bound_count(count, &x.shape()[axis]);
        let (last, rows) = (x.rank() - 1, x.move_axis(axis, x.rank() - 1));
        // Rows that lie across each other are read faster by a transposing copy than one by one.
        let rows = if rows.view.order()[last] == last { rows } else { self.copy(&rows)? };
        let view = View::dense(&[&rows.shape()[..last], std::slice::from_ref(count)].concat());
        Ok(self.compute(Primitive::Sort { descending }, vec![rows], DType::I64, view)?.move_axis(last, axis))
    }

    /// The row-major positions of the elements that are not zero. Their number is read when the model runs.
    pub fn positions_of_nonzero(&mut self, x: &Tensor) -> Result<Tensor> {
        let flags = self.cast(x, DType::Bool).and_then(|flags| self.flatten_from(&flags, 0))?;
        let count = self.cast(&flags, DType::I64).and_then(|ones| self.reduce(Reduction::Sum, &ones, &[0]))?;
        let count = self.read_size(&count)?;
        self.sort(&flags, 0, &count, true)
    }
}
