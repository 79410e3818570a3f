//! Look-ups by index.

use std::cmp::Ordering;

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Contents, Tensor, View};

impl Builder<'_> {
    /// The slices of `table` at `indices` along `axis`, which the axes of `indices` replace.
    pub fn gather(&mut self, table: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
        Self::require_indices(indices)?;
        if indices.rank() == 0
            && let Some(values) = self.values(indices)?
        {
            let (index, size) = (values[0].as_i128() as i64, &table.shape()[axis]);
            let least = Dim::of(if index < 0 { index.saturating_neg() } else { index.saturating_add(1) });
            let message = format!("index {index} is out of range for an axis of size {{}}");
            self.require_zero(&size.less_than(&least), &message, std::slice::from_ref(size))?;
            let start = if index < 0 { size + index } else { Dim::of(index) };
            return Ok(table.narrow(axis, &start, &Dim::ONE).remove_axis(axis));
        }
        let shape = [&table.shape()[..axis], indices.shape(), &table.shape()[axis + 1..]].concat();
        let picked = axis..axis + indices.rank();
        // The layout of an image carries through, as it does through elementwise nodes.
        let follows = table.rank() > 2 && self.graph.source(table).is_none();
        let order = if follows { table.view.order() } else { (0..table.rank()).collect() };
        let order = order.into_iter().flat_map(|other| match other.cmp(&axis) {
            Ordering::Less => other..other + 1,
            Ordering::Equal => picked.clone(),
            Ordering::Greater => other + indices.rank() - 1..other + indices.rank(),
        });
        let view = View::dense_in_order(&shape, &order.collect::<Vec<_>>());
        let output = self.buffer(Contents::Computed, table.dtype, view)?;
        let indexed_first = output.permute(picked.clone().chain(0..axis).chain(picked.end..shape.len()));
        let inputs = vec![table.move_axis(axis, 0), indices.insert_axis(indices.rank())];
        self.add_writers(vec![self.node(Primitive::Gather { batch_axes: 0 }, inputs, indexed_first)])?;
        Ok(output)
    }

    /// Whether `tensor` is known only at run time, and repeats itself along no axis.
    pub fn is_data(&self, tensor: &Tensor) -> bool {
        self.graph.source(tensor).is_none() && tensor.without_repeats().shape() == tensor.shape()
    }

    /// The slices of `table` that the rows of `indices` address, after `batch_axes` axes that the two share.
    pub fn gather_tuples(&mut self, table: &Tensor, indices: &Tensor, batch_axes: usize) -> Result<Tensor> {
        let view = View::dense(&self.gathered_shape(table, indices, batch_axes)?);
        self.compute(Primitive::Gather { batch_axes }, vec![table.clone(), indices.clone()], table.dtype, view)
    }

    /// The shape that [`Builder::gather_tuples`] gives.
    pub(super) fn gathered_shape(&mut self, table: &Tensor, indices: &Tensor, batch_axes: usize) -> Result<Vec<Dim>> {
        Self::require_indices(indices)?;
        ensure!(batch_axes < indices.rank(), InvalidModel, "the indices need more than {batch_axes} axes");
        let (tuple, outer) = indices.shape().split_last().expect("the rank was checked");
        let Some(inner) = self.fixed_size(tuple)?.map(|tuple| batch_axes + tuple as usize) else {
            tenstow_core::bail!(
                Unsupported,
                "the last axis of the indices must have a fixed size, or one that a variant was compiled for"
            );
        };
        ensure!(
            inner <= table.rank(),
            InvalidModel,
            "the indices address {inner} axes, but the data has {}",
            table.rank()
        );
        for (size, other) in table.shape().iter().zip(outer).take(batch_axes) {
            self.require_equal(size, other, "the data has a batch axis of size {}, but the indices of {}")?;
        }
        Ok([outer, &table.shape()[inner..]].concat())
    }

    /// For each of `indices`, the element of `table` at the same position, except for that index along `axis`.
    pub fn gather_elements(&mut self, table: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
        self.require_within(table, indices, axis)?;
        let others = indices.shape().iter().enumerate().filter(|&(other, _)| other != axis);
        let table = others.fold(table.clone(), |table, (other, size)| table.narrow(other, &Dim::ZERO, size));
        let (order, batch_axes, lookups) = as_lookups(&table, indices, axis);
        let [indices, table] = [indices, &table].map(|tensor| tensor.permute(order.iter().copied()));
        let shape = self.gathered_shape(&table, &lookups, batch_axes)?;
        let (view, dtype) = (self.layout_after(&[indices, table.clone()], &shape), table.dtype);
        Ok(self.compute(Primitive::Gather { batch_axes }, vec![table, lookups], dtype, view)?.unpermute(&order))
    }

    /// Requires that `indices` reach no further than `table` along any axis but `axis`.
    pub(super) fn require_within(&mut self, table: &Tensor, indices: &Tensor, axis: usize) -> Result<()> {
        Self::require_indices(indices)?;
        let rank = table.rank();
        ensure!(rank == indices.rank(), InvalidModel, "the data has rank {rank}, but the indices {}", indices.rank());
        let message = "the data has an axis of size {}, but the indices of {}";
        (0..rank)
            .filter(|&other| other != axis)
            .try_for_each(|other| self.require_at_least(&table.shape()[other], &indices.shape()[other], message))
    }

    fn require_indices(indices: &Tensor) -> Result<()> {
        let dtype = indices.dtype;
        ensure!(matches!(dtype, DType::I64 | DType::I32), InvalidModel, "indices must be int64 or int32, not {dtype}");
        Ok(())
    }
}

/// Turns one index for each element into look-ups of slices. Gives the order of axes for the table, the number of batch
/// axes, and the look-ups. Axes along which the indices only repeat go into the slices.
pub(super) fn as_lookups(table: &Tensor, indices: &Tensor, axis: usize) -> (Vec<usize>, usize, Tensor) {
    let repeats = |&other: &usize| {
        other > axis && indices.view.strides[other].is(0) && indices.shape()[other] == table.shape()[other]
    };
    let (sliced, batch): (Vec<_>, Vec<_>) = (0..table.rank()).filter(|&other| other != axis).partition(repeats);
    let outer = [&batch[..], &[axis]].concat();
    let lookups = indices.permute(outer.iter().copied()).insert_axis(outer.len());
    ([outer, sliced].concat(), batch.len(), lookups)
}
