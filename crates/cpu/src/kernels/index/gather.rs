//! Table look-ups.

use tenstow_core::{Launch, Result};

use super::lookups::Lookups;
use crate::context::{Context, CpuKernel};

pub struct Gather {
    lookups: Lookups,
    size: usize,
}

impl Gather {
    pub fn new(batch_axes: usize, launch: Launch<'_>) -> Self {
        Self { lookups: Lookups::of_gather(batch_axes, launch), size: launch.output().dtype.size() }
    }
}

// SAFETY: a task writes the values of its own lines, which are in the output.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Gather {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        self.lookups
            .share_out(context, |context, line| line.copy::<true>(self.size, context.output(), context.inputs[0]))
    }
}
