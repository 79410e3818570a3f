//! Tensors that are made from shapes alone: sizes, indices and random numbers.

use std::ops::Range;

use tenstow_core::primitive::{Primitive, RandomStream};
use tenstow_core::{Launch, Result};

use crate::context::{Context, CpuKernel};
use crate::simd::vectorized;

pub struct Sequence {
    /// The values to write, or `None` for each element's index.
    values: Option<Vec<i64>>,
    output: Range<usize>,
}

impl Sequence {
    pub fn new(launch: Launch<'_>) -> Self {
        let layout = &launch.output().layout;
        let values = (*launch.primitive == Primitive::Dims).then(|| launch.dims.to_vec());
        Self { values, output: layout.offset..layout.offset + layout.len() }
    }
}

// SAFETY: it writes only the output, and starts no tasks.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Sequence {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let cells = &context.output().of::<i64>()[self.output.clone()];
        match &self.values {
            Some(values) => cells.iter().zip(values).for_each(|(cell, &value)| cell.set(value)),
            None => vectorized!(context.isa, |_simd| for (index, cell) in cells.iter().enumerate() {
                cell.set(index as i64);
            }),
        }
        Ok(())
    }
}

pub struct Random {
    stream: RandomStream,
    output: Range<usize>,
}

impl Random {
    pub fn new(stream: &RandomStream, launch: Launch<'_>) -> Self {
        let layout = &launch.output().layout;
        Self { stream: stream.clone(), output: layout.offset..layout.offset + layout.len() }
    }
}

// SAFETY: a task writes its own range of the output.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Random {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let key = self.stream.draw();
        context.parallel_for(self.output.len(), 4, |context, indices, _| {
            let cells = &context.output().of()[self.output.clone()][indices.clone()];
            vectorized!(context.isa, |_simd| for (index, cell) in cells.iter().enumerate() {
                cell.set(RandomStream::uniform(key, indices.start + index));
            })
        });
        Ok(())
    }
}
