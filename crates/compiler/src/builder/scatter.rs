//! Updates by index.

use tenstow_core::primitive::{Binary, Primitive};
use tenstow_core::{Result, ensure};

use super::Builder;
use super::indexing::as_lookups;
use crate::graph::{Contents, Tensor};

impl Builder<'_> {
    /// `table` with `updates` in the slices that [`Builder::gather_tuples`] would read.
    pub fn scatter_tuples(
        &mut self,
        [table, indices, updates]: [&Tensor; 3],
        batch_axes: usize,
        combine: Option<Binary>,
    ) -> Result<Tensor> {
        // The ranks tell how many axes a look-up addresses, even where the indices' shape does not.
        let addressed = (table.rank() + indices.rank()).saturating_sub(updates.rank() + batch_axes + 1);
        let mut indices = indices.clone();
        if let Some(tuple) = indices.view.shape.last_mut() {
            *tuple =
                self.require_equal(tuple, &addressed.into(), "the indices address {} axes, but the updates imply {}")?;
        }
        let indices = &indices;
        let shape = self.gathered_shape(table, indices, batch_axes)?;
        self.require_shape("the updates", updates, &shape)?;
        self.scatter([table, indices, updates], batch_axes, combine)
    }

    /// `table` with `updates` in the elements that [`Builder::gather_elements`] would read.
    pub fn scatter_elements(
        &mut self,
        [table, indices, updates]: [&Tensor; 3],
        axis: usize,
        combine: Option<Binary>,
    ) -> Result<Tensor> {
        self.require_within(table, indices, axis)?;
        self.require_shape("the updates", updates, indices.shape())?;
        let (order, batch_axes, lookups) = as_lookups(table, indices, axis);
        let [table, updates] = [table, updates].map(|tensor| tensor.permute(order.iter().copied()));
        Ok(self.scatter([&table, &lookups, &updates], batch_axes, combine)?.unpermute(&order))
    }

    fn scatter(&mut self, inputs: [&Tensor; 3], batch_axes: usize, combine: Option<Binary>) -> Result<Tensor> {
        let [table, indices, updates] = inputs;
        Self::require_same_type(table, updates)?;
        // Half floats would be rounded after every update.
        if table.dtype.is_half() && matches!(combine, Some(Binary::Add | Binary::Mul)) {
            let (wide, updates) = (self.widen_half(table)?, self.widen_half(updates)?);
            return self
                .scatter([&wide, indices, &updates], batch_axes, combine)
                .and_then(|result| self.cast(&result, table.dtype));
        }
        if let Some(op) = combine {
            ensure!(op.accepts(table.dtype), InvalidModel, "{op:?} is not defined on {}", table.dtype);
        }
        let view = self.layout_after(std::slice::from_ref(table), table.shape());
        let output = self.buffer(Contents::Computed, table.dtype, view)?;
        let primitive = Primitive::Scatter { batch_axes, combine };
        self.add_writers(vec![self.node(primitive, inputs.map(Tensor::clone).into(), output.clone())])?;
        Ok(output)
    }
}
