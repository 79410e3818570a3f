//! Table look-ups.

use tenstow_core::primitive::GatherViews;
use tenstow_core::{BadIndex, DType, Launch, Layout, Result};

use crate::context::{Context, CpuKernel};
use crate::view::Tiles;

/// A gather, taken apart as [`GatherViews`] describes.
pub struct Gather {
    /// For each look-up, where its slice of the output starts.
    output_starts: Layout,
    /// For each look-up, where its row of indices starts.
    index_starts: Layout,
    /// For each look-up, where its batch of the table starts.
    table_starts: Layout,
    indexed: Layout,
    index_stride: usize,
    index_dtype: DType,
    /// The panel width, the row length and the distance between a panel's rows, if the table is the transpose of a
    /// packed matmul weight.
    panels: Option<(usize, usize, usize)>,
    slice: Tiles,
    size: usize,
}

impl Gather {
    pub fn new(batch_axes: usize, launch: Launch<'_>) -> Self {
        let GatherViews {
            starts: [output_starts, index_starts, table_starts],
            indexed,
            index_stride,
            panel_width,
            slice: [to, from],
        } = GatherViews::new(batch_axes, launch);
        let (table, index_dtype) = (&launch.inputs[0], launch.inputs[1].dtype);
        let panels = panel_width.map(|width| (width, from.len(), table.packing.adjacent_rows(table.dtype)));
        Self {
            output_starts,
            index_starts,
            table_starts,
            indexed,
            index_stride,
            index_dtype,
            panels,
            slice: Tiles::for_copy(to, from),
            size: launch.output().dtype.size(),
        }
    }

    /// Where the slice of one look-up starts in the table.
    #[inline(always)]
    fn locate(&self, context: &Context<'_>, lookup: usize) -> Result<usize> {
        let (row, mut position) = (self.index_starts.position(lookup), self.table_starts.position(lookup));
        for (axis, (&size, &stride)) in self.indexed.shape.iter().zip(&self.indexed.strides).enumerate() {
            let given = match self.index_dtype {
                DType::I32 => context.inputs[1].of::<i32>()[row + axis * self.index_stride].get().into(),
                _ => context.inputs[1].of::<i64>()[row + axis * self.index_stride].get(),
            };
            let index = BadIndex::resolve(given, size)?;
            position += match self.panels {
                Some((width, length, step)) => index / width * width * length + index % width * step,
                None => index * stride as usize,
            };
        }
        Ok(position)
    }
}

// SAFETY: a task writes its own tiles of its own look-ups' slices of the output.
#[allow(unsafe_code)]
unsafe impl CpuKernel for Gather {
    fn run(&self, context: &Context<'_>) -> Result<()> {
        let (lookups, tiles) = (self.output_starts.len(), self.slice.count());
        // Checking first makes the error the same on every run: that of the first bad index.
        (0..lookups).try_for_each(|lookup| self.locate(context, lookup).map(drop))?;
        context.parallel_for(lookups * tiles, self.slice.elements() + 50, |context, items, _| {
            for (lookup, tile) in items.map(|item| (item / tiles, item % tiles)) {
                let Ok(from) = self.locate(context, lookup) else { return };
                let to = (context.output(), self.output_starts.position(lookup));
                self.slice.copy(context.isa, tile, self.size, to, (context.inputs[0], from));
            }
        });
        Ok(())
    }
}
