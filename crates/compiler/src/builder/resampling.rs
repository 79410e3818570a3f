//! What interpolation is made of. Results are laid out as their input is, so channels stay last.

use tenstow_core::primitive::{Primitive, Reduction};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::{Arithmetic, Builder};
use crate::graph::{Tensor, View};

impl Builder<'_> {
    /// `[.., J, I]`, each row of which is a weighted sum of rows of the floats `[.., K, I]`. `indices` and `weights`
    /// broadcast to `[.., J, T]`, and an index outside the table adds nothing.
    pub fn blend(&mut self, table: &Tensor, indices: &Tensor, weights: &Tensor) -> Result<Tensor> {
        ensure!(table.dtype.is_float(), InvalidModel, "it needs floats, not {}", table.dtype);
        let (batch, [rows, width]) = table.shape().split_last_chunk().expect("a table has two axes");
        let sums =
            self.broadcast_shapes([&[batch, &[Dim::ONE, Dim::ONE]].concat(), indices.shape(), weights.shape()])?;
        let (outer, last) = (&sums[..sums.len() - 2], sums.len() - 1);
        let mut wide = self.widen_half(table)?;
        // Rows are read many times, and whole vectors of them only if they are adjacent.
        if width.typical() >= 8 {
            wide = self.with_adjacent_rows(&wide)?;
        }
        let wide = self.broadcast_to(&wide, &[outer, &[rows.clone(), width.clone()]].concat())?;
        let (indices, weights) = (self.cast(indices, DType::I32)?, self.cast(weights, wide.dtype)?);
        let (indices, weights) = (self.broadcast_to(&indices, &sums)?, self.broadcast_to(&weights, &sums)?);
        if wide.dtype == DType::F32 {
            let view = View::dense(&[&sums[..last], std::slice::from_ref(width)].concat());
            let result = self.compute(Primitive::Blend, vec![wide, indices, weights], DType::F32, view)?;
            return self.cast(&result, table.dtype);
        }
        let (indices, weights) = (indices.insert_axis(last + 1), weights.insert_axis(last + 1));
        let inside = indices.within(0, rows - 1);
        let safe = self.eval(inside.choose(&indices, 0))?;
        let picked = self.gather_tuples(&wide, &safe, outer.len())?;
        let terms = self.eval(inside.choose(picked * weights, 0))?;
        Ok(self.reduce(Reduction::Sum, &terms, &[last])?.remove_axis(last))
    }

    /// [Blends](Builder::blend) the slices of `x` along `axis`, with indices and weights `[J, T]`.
    pub fn resample(&mut self, x: &Tensor, axis: usize, indices: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let order = x.view.order();
        let position = order.iter().position(|&other| other == axis).expect("the axis exists");
        let stored = x.permute(order.iter().copied());
        let table = self.flatten_from(&stored, position + 1)?;
        let (result, mut shape) = (self.blend(&table, indices, weights)?, stored.shape().to_vec());
        shape[position] = result.shape()[position].clone();
        Ok(self.reshape(&result, &shape)?.unpermute(&order))
    }

    /// `x` with each element repeated so many times along each axis.
    pub fn repeat_elements(&mut self, x: &Tensor, times: &[Dim]) -> Result<Tensor> {
        let order = x.view.order();
        let spread = (0..x.rank()).fold(x.permute(order.iter().copied()), |x, axis| x.insert_axis(2 * axis + 1));
        let pairs: Vec<_> = order.iter().map(|&axis| [x.shape()[axis].clone(), times[axis].clone()]).collect();
        let spread = self.expand(&spread, pairs.as_flattened())?;
        Ok(self.reshape(&spread, &pairs.iter().map(Dim::product).collect::<Vec<_>>())?.unpermute(&order))
    }
}
