//! Strided copies.

use tenstow_core::{Launch, Result};

use crate::context::{Context, CpuKernel};
use crate::view::Tiles;

pub struct Copy {
    tiles: Tiles,
    size: usize,
}

impl Copy {
    pub fn new(launch: Launch<'_>) -> Result<Self> {
        let to = launch.output().layout.clone();
        let from = launch.inputs[0].layout.broadcast_to(&to.shape)?;
        let size = launch.output().dtype.size();
        Ok(Self { tiles: Tiles::for_copy(to, from, size), size })
    }
}

// SAFETY: a task writes its own tiles of the output.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Copy {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        context.parallel_for(self.tiles.count(), self.tiles.elements() * self.size / 8 + 30, |context, tiles, _| {
            self.tiles.copy(context.isa, tiles, self.size, context.output(), context.inputs[0])
        });
        Ok(())
    }
}
