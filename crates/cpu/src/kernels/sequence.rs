//! Tensors that are made from shapes alone.

use std::ops::Range;

use tenstow_core::primitive::{Primitive, RandomStream};
use tenstow_core::{Launch, Result};

use super::{Context, CpuKernel};

pub struct Sequence {
    /// The values to write; without them, each element's index.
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

impl CpuKernel for Sequence {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        for (index, cell) in context.output.of()[self.output.clone()].iter().enumerate() {
            cell.set(self.values.as_ref().map_or(index as i64, |values| values[index]));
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

impl CpuKernel for Random {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (key, cells) = (self.stream.draw(), &context.output.of()[self.output.clone()]);
        context.threads.split(cells.len(), 4, |indices, _| {
            indices.for_each(|index| cells[index].set(RandomStream::uniform(key, index)));
        });
        Ok(())
    }
}
