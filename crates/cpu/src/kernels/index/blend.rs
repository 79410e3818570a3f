//! Weighted sums of a table's rows.

use fearless_simd::prelude::*;
use tenstow_core::primitive::BlendViews;
use tenstow_core::{Launch, Result};

use crate::cells::{load, store};
use crate::context::{Context, CpuKernel};
use crate::simd::lanes::splat;
use crate::simd::vectorized;

pub struct Blend(BlendViews);

impl Blend {
    pub fn new(launch: Launch<'_>) -> Self {
        Self(BlendViews::new(launch))
    }

    /// Makes one row of the output. The array says where the row's part of each operand starts.
    #[inline(always)]
    fn blend_row<S: Simd>(&self, simd: S, context: &Context<'_>, [batch, first_index, first_weight, to]: [usize; 4]) {
        let BlendViews {
            rows, taps, width, row_stride, steps: [table_step, index_step, weight_step, out_step], ..
        } = self.0;
        let (table, indices, weights) = (context.floats(0), context.inputs[1].of::<i32>(), context.floats(2));
        let (out, lanes) = (context.output().of::<f32>(), S::f32s::LEN);
        let picks = (0..taps).filter_map(|tap| {
            let row = indices[first_index + tap * index_step].get() as usize;
            (row < rows).then(|| (batch + row * row_stride, weights[first_weight + tap * weight_step].get()))
        });
        if (table_step, out_step) != (1, 1) || width < lanes {
            for column in 0..width {
                let terms = picks.clone().map(|(from, weight)| weight * table[from + column * table_step].get());
                out[to + column * out_step].set(terms.fold(0.0, |sum, term| sum + term));
            }
            return;
        }
        // The last vector overlaps the one before it.
        for column in (0..width).step_by(lanes).map(|column| column.min(width - lanes)) {
            let mut sum = splat(simd, 0.0);
            for (from, weight) in picks.clone() {
                sum = load(simd, &table[from + column..]).mul_add(weight, sum);
            }
            store::<S>(sum, &out[to + column..]);
        }
    }
}

// SAFETY: a task writes its own rows of the output.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Blend {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let BlendViews { starts, taps, width, .. } = &self.0;
        let last = starts[0].rank() - 1;
        let (length, steps) = (starts[0].shape[last], starts.each_ref().map(|view| view.strides[last] as usize));
        context.parallel_for(starts[0].len(), (taps + 1) * (width / 4 + 4), |context, rows, _| {
            vectorized!(context.isa, |simd| {
                let mut at = [0; 4];
                for row in rows.clone() {
                    at = match row == rows.start || row % length == 0 {
                        true => starts.each_ref().map(|view| view.position(row)),
                        false => [0, 1, 2, 3].map(|view| at[view] + steps[view]),
                    };
                    self.blend_row(simd, context, at);
                }
            })
        });
        Ok(())
    }
}
