//! What interpolation is made of. Results are laid out as their input is, so channels stay last.

use tenstow_core::primitive::{Primitive, Reduction};
use tenstow_core::{DType, Result, ensure};
use tenstow_ir::dim::Dim;

use super::{Arithmetic, Builder, Formula};
use crate::graph::{Tensor, View};

/// The indices and the weights along one axis of a blend.
type Taps<'a> = [&'a Tensor; 2];

impl Builder<'_> {
    /// `[.., J, I]`, each row of which is a weighted sum of rows of the floats `[.., K, I]`. `indices` and `weights`
    /// broadcast to `[.., J, T]`, and an index outside the table adds nothing.
    pub fn blend(&mut self, table: &Tensor, indices: &Tensor, weights: &Tensor) -> Result<Tensor> {
        ensure!(table.dtype.is_float(), InvalidModel, "it needs floats, not {}", table.dtype);
        self.blend_axes(table, &[[indices, weights]], false)
    }

    /// [`Primitive::Blend`] along one axis or two, of a table of any floats or of `uint8`, which gives `float32`. The
    /// batch axes of the table and the taps broadcast.
    pub fn blend_axes(&mut self, table: &Tensor, axes: &[Taps<'_>], largest: bool) -> Result<Tensor> {
        let (batch, sizes) = table.shape().split_at(table.rank() - axes.len() - 1);
        let (width, mut batch) = (&sizes[axes.len()], batch.to_vec());
        let mut shapes = Vec::new();
        for [indices, weights] in axes {
            let shape = self.broadcast_shapes([&[Dim::ONE, Dim::ONE], indices.shape(), weights.shape()])?;
            let (outer, taps) = shape.split_at(shape.len() - 2);
            batch = self.broadcast_shapes([&batch, outer])?;
            shapes.push(taps.to_vec());
        }
        // Bytes are widened as they are read, if that is by whole vectors.
        let keeps_bytes = table.dtype == DType::U8 && !largest && (axes.len() > 1 || width.typical() >= 16);
        let dtype = if table.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let mut wide = if keeps_bytes { table.clone() } else { self.cast(table, dtype)? };
        // Rows are read many times, and whole vectors of them only if they are adjacent.
        if width.typical() >= 16 {
            wide = self.with_adjacent_rows(&wide)?;
        }
        let mut inputs = vec![self.broadcast_to(&wide, &[&batch, sizes].concat())?];
        for ([indices, weights], taps) in axes.iter().zip(&shapes) {
            for tensor in [self.cast(indices, DType::I32)?, self.cast(weights, dtype)?] {
                inputs.push(self.broadcast_to(&tensor, &[&batch[..], taps].concat())?);
            }
        }
        if dtype == DType::F64 {
            return self.blend_by_gathering(&inputs, largest);
        }
        let shape: Vec<_> =
            batch.into_iter().chain(shapes.iter().map(|taps| taps[0].clone())).chain([width.clone()]).collect();
        let result = self.compute(Primitive::Blend { largest }, inputs, dtype, View::dense(&shape))?;
        if table.dtype.is_float() { self.cast(&result, table.dtype) } else { Ok(result) }
    }

    /// What [`Primitive::Blend`] would give for these inputs, if it took `float64`.
    fn blend_by_gathering(&mut self, inputs: &[Tensor], largest: bool) -> Result<Tensor> {
        let (table, count) = (&inputs[0], inputs.len() / 2);
        let (batch, mut safe, mut terms) = (table.rank() - count - 1, Vec::new(), Formula::from(1));
        let mut inside = Formula::from(1).to(DType::Bool);
        for (axis, taps) in inputs[1..].chunks(2).enumerate() {
            // The axes become `[.., J1, T1, J2, T2, 1]`.
            let others = (0..=2 * count).filter(|other| other / 2 != axis);
            let [indices, weights] =
                [0, 1].map(|at| others.clone().fold(taps[at].clone(), |taps, other| taps.insert_axis(batch + other)));
            let is_inside = indices.within(0, &table.shape()[batch + axis] - 1);
            safe.push(self.eval(is_inside.choose(&indices, 0))?);
            (inside, terms) = (inside & is_inside, terms * weights);
        }
        let shape = self.broadcast_shapes(safe.iter().map(Tensor::shape))?;
        let safe = safe.iter().map(|indices| self.broadcast_to(indices, &shape)).collect::<Result<Vec<_>>>()?;
        let tuples = self.concat(&safe, shape.len() - 1)?;
        let picked = self.gather_tuples(table, &tuples, batch)?;
        let (op, nothing) = if largest { (Reduction::Max, f64::NEG_INFINITY) } else { (Reduction::Sum, 0.0) };
        let (terms, taps) = (self.eval(inside.choose(terms * picked, nothing))?, [batch + 1, batch + 3]);
        let result = self.reduce(op, &terms, &taps[..count])?;
        Ok(taps[..count].iter().rev().fold(result, |result, &axis| result.remove_axis(axis)))
    }

    /// [Blends](Builder::blend_axes) the slices of `x` along each of `axes`, whose taps are `[J, T]`. Two axes go
    /// together if they are neighbours in memory.
    pub fn resample(&mut self, x: &Tensor, axes: &[(usize, Taps<'_>)]) -> Result<Tensor> {
        let order = x.view.order();
        let position = |axis: usize| order.iter().position(|&other| other == axis).expect("the axis exists");
        let (first, taps) = match *axes {
            [(axis, taps)] => (position(axis), vec![taps]),
            [(a, outer), (b, inner)] if position(a) + 1 == position(b) => (position(a), vec![outer, inner]),
            _ => return axes.iter().try_fold(x.clone(), |x, &axis| self.resample(&x, &[axis])),
        };
        let (stored, blended) = (x.permute(order.iter().copied()), first..first + taps.len());
        let table = self.flatten_from(&stored, blended.end)?;
        let (result, mut shape) = (self.blend_axes(&table, &taps, false)?, stored.shape().to_vec());
        shape[blended.clone()].clone_from_slice(&result.shape()[blended]);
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
