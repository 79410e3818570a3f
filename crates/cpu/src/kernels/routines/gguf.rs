//! Decodes the quantisation blocks of GGUF files.

use tenstow_core::primitive::{GgufBlock, GgufFormat};
use tenstow_core::{Launch, Result};

use super::Batch;
use crate::context::{Context, CpuKernel};

/// More than the bytes of any format's block.
const MAX_BYTES: usize = 2 * GgufBlock::MAX_VALUES;

pub struct Dequantize {
    format: GgufFormat,
    blocks: Batch<1>,
    results: Batch<1>,
}

impl Dequantize {
    pub fn new(format: GgufFormat, launch: Launch<'_>) -> Self {
        Self { format, blocks: Batch::new(&launch.inputs[0].layout), results: Batch::new(&launch.output().layout) }
    }
}

// SAFETY: a task writes the values of its own blocks.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Dequantize {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let GgufBlock { bytes, values, group, zero, .. } = self.format.block();
        context.parallel_for(self.blocks.starts.len(), 4 * values, |context, items, _| {
            let (input, output) = (context.inputs[0].of::<u8>(), context.output().of::<f32>());
            let (block, codes) = (&mut [0; MAX_BYTES][..bytes], &mut [0; GgufBlock::MAX_VALUES][..values]);
            let groups = &mut [[0.0; 2]; GgufBlock::MAX_GROUPS][..values / group];
            for item in items {
                let (from, to) = (self.blocks.item(item), self.results.item(item));
                block.iter_mut().enumerate().for_each(|(index, byte)| *byte = input[from([index])].get());
                self.format.codes(block, codes);
                self.format.scales(block, groups);
                for (index, &code) in codes.iter().enumerate() {
                    let [scale, offset] = groups[index / group];
                    output[to([index])].set((f32::from(code) - f32::from(zero)) * scale + offset);
                }
            }
        });
        Ok(())
    }
}
