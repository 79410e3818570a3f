//! Convolution and pooling through views of their windows, for what their primitives do not take: `float64`, kernels
//! of dynamic size, and more than three spatial axes.

use tenstow_core::Result;
use tenstow_core::primitive::{Pooling, Reduction};
use tenstow_ir::dim::Dim;

use super::windows::{Geometry, WindowParams};
use super::{Arithmetic, Builder};
use crate::graph::Tensor;

impl Builder<'_> {
    /// [Convolves](Builder::conv) by a product for each row of the kernel, whose taps and channels lie side by side in
    /// the input. So it holds the result once for each row, and not the input once for each tap.
    pub(super) fn conv_by_views(
        &mut self,
        [x, weights]: [&Tensor; 2],
        groups: usize,
        sliding: &WindowParams,
        geometry: &Geometry,
    ) -> Result<Tensor> {
        let (count, groups, kernel) = (x.rank() - 2, Dim::from(groups), &weights.shape()[2..]);
        let (rows, batch) = (count - 1, x.shape()[0].clone());
        let grouped = x.split_axis(1, &groups, &weights.shape()[1]).move_axis(2, count + 2);
        let grouped = self.widen_half(&grouped).and_then(|wide| self.copy(&wide))?;
        // `[N, G, (O, K).., C]` becomes `[N, G, O.., K.., last O, last K * C]`.
        let taps = self.taps(&grouped, kernel, sliding, geometry, 0.0)?;
        let [outputs, kernel_rows] = [2, 3].map(|first| (first..).step_by(2).take(rows));
        let taps = taps.permute((0..2).chain(outputs).chain(kernel_rows).chain(2 * count..2 * count + 3));
        let taps = self.flatten_from(&taps, 2 * count + 1)?;

        // `[G, M, C, K..]` becomes `[G, 1.., K.., last K * C, M]`.
        let filters = self.widen_half(&weights.split_axis(0, &groups, &weights.shape()[0].floor_div(&groups)))?;
        let filters = self.flatten_from(&filters.move_axis(2, count + 2), rows + 2)?.move_axis(1, rows + 2);
        let filters = (0..rows).fold(filters, |filters, _| filters.insert_axis(1));

        let (mut sums, row_axes) = (self.matmul(&taps, &filters)?, 2 + rows..2 + 2 * rows);
        if rows > 0 {
            sums = self.reduce(Reduction::Sum, &sums, &row_axes.clone().collect::<Vec<_>>())?;
        }
        let sums = row_axes.rev().fold(sums, |sums, axis| sums.remove_axis(axis)).move_axis(1, count + 1);
        let image = self.reshape(&sums, &[&[batch], &geometry.outputs[..], &weights.shape()[..1]].concat())?;
        self.cast(&image.move_axis(count + 1, 1), x.dtype)
    }

    /// [Pools](Builder::pool) by reducing each window.
    pub(super) fn pool_by_views(
        &mut self,
        x: &Tensor,
        pooling: Pooling,
        kernel: &[Dim],
        sliding: &WindowParams,
        geometry: &Geometry,
    ) -> Result<Tensor> {
        let (count, wide) = (kernel.len(), self.widen_half(x)?);
        let reduce = |graph: &mut Self, x: &Tensor, op: Reduction, geometry: &Geometry| -> Result<Tensor> {
            let taps = graph.taps(x, kernel, sliding, geometry, op.combiner(x.dtype).1.as_f64())?;
            let axes: Vec<_> = (3..).step_by(2).take(count).collect();
            Ok(axes.iter().rev().fold(graph.reduce(op, &taps, &axes)?, |result, &axis| result.remove_axis(axis)))
        };
        if pooling == Pooling::Max {
            return reduce(self, &wide, Reduction::Max, geometry).and_then(|most| self.cast(&most, x.dtype));
        }
        // The divisors are the sums of the same windows over ones, which lie wherever a tap counts.
        let (mut counted, mut shape) = (geometry.clone(), [&[Dim::ONE; 2], &x.shape()[2..]].concat());
        if pooling == Pooling::MeanWithPadding {
            for (index, padding) in counted.padding.iter_mut().enumerate() {
                shape[2 + index % count] = &shape[2 + index % count] + std::mem::take(padding);
            }
        }
        let ones = self.full(wide.dtype, 1, &shape)?;
        let sums = reduce(self, &wide, Reduction::Sum, geometry)?;
        let divisors = reduce(self, &ones, Reduction::Sum, &counted)?;
        self.eval((sums / divisors.at_least(1)).to(x.dtype))
    }

    /// `x` with each spatial axis, from axis 2 on, as two: its windows and their taps. Taps outside it read `fill`.
    fn taps(
        &mut self,
        x: &Tensor,
        kernel: &[Dim],
        sliding: &WindowParams,
        geometry: &Geometry,
        fill: f64,
    ) -> Result<Tensor> {
        let mut margins = vec![[Dim::ZERO; 2]; x.rank()];
        for (index, taps) in kernel.iter().enumerate() {
            let (before, stride) = (&geometry.padding[index], sliding.strides[index] as i64);
            let end = (&geometry.outputs[index] - 1) * stride + (taps - 1) * sliding.dilations[index] as i64 + 1;
            margins[2 + index] = [before.clone(), (end - before - &x.shape()[2 + index]).at_least(&Dim::ZERO)];
        }
        let padded = self.scalar(x.dtype, fill).and_then(|fill| self.pad(x, &margins, &fill))?;
        Ok(kernel.iter().enumerate().rev().fold(padded, |x, (index, taps)| {
            let [stride, dilation] = [&sliding.strides, &sliding.dilations].map(|steps| Dim::from(steps[index]));
            x.windows(2 + index, &geometry.outputs[index], &stride, taps, &dilation)
        }))
    }
}
