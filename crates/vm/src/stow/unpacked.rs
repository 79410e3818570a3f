//! Reads weights out of their panels, for a device that wants them packed in another way.

use std::sync::Arc;

use tenstow_core::{Layout, Packing, Result, Source, Weight};

use super::schema::StoredWeight;
use crate::weights::{CHECKSUM_BYTES, Section};

/// A source that gives `[B.., panels, K.., width]` as `[B.., N, K..]`, so that a range of it comes from few panels.
struct Unpacked {
    section: Arc<Section>,
    columns: usize,
    depth: usize,
    width: usize,
    /// The bytes of an element.
    size: usize,
}

/// The weight as a strided view of a source.
pub(super) fn unpacked(stored: &StoredWeight, section: &Arc<Section>) -> Weight {
    let (shape, section) = (&stored.shape, Arc::clone(section));
    let (source, layout): (Arc<dyn Source>, _) = match stored.packing {
        Packing::Strided => (section, Layout::dense(shape)),
        Packing::Panels { width, batch_axes } => {
            let (last, size) = (shape.len() - 1, stored.dtype.size());
            let by_columns = Layout::dense(&[&shape[..batch_axes], &shape[last..], &shape[batch_axes..last]].concat());
            let layout = by_columns.select_axes((0..batch_axes).chain(batch_axes + 1..=last).chain([batch_axes]));
            let (columns, depth) = (shape[last], shape[batch_axes..last].iter().product());
            (Arc::new(Unpacked { section, columns, depth, width, size }), layout)
        }
    };
    Weight { packing: Packing::Strided, ..stored.with_source(source, layout) }
}

impl Source for Unpacked {
    /// Every read must be of whole elements.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let Self { columns, depth, width, size, .. } = *self;
        let (start, end) = (offset / size, (offset + bytes.len()) / size);
        let (slab_rows, mut slab, mut next) = ((CHECKSUM_BYTES / (width * size)).max(1), Vec::new(), start);
        while next < end {
            // The columns of all the batches, counted through, that this panel holds.
            let (batch, panel) = (next / depth / columns, next / depth % columns / width);
            let held = batch * columns + panel * width..batch * columns + columns.min((panel + 1) * width);
            let panel_start = (batch * columns.div_ceil(width) + panel) * depth * width;
            for first_row in (0..depth).step_by(slab_rows) {
                let rows = slab_rows.min(depth - first_row);
                slab.resize(rows * width * size, 0);
                self.section.read((panel_start + first_row * width) * size, &mut slab)?;
                for column in next / depth..held.end.min(end.div_ceil(depth)) {
                    let first = column * depth + first_row;
                    for element in first.max(start)..end.min(first + rows) {
                        let from = ((element - first) * width + column - held.start) * size;
                        bytes[(element - start) * size..][..size].copy_from_slice(&slab[from..][..size]);
                    }
                }
            }
            next = held.end * depth;
        }
        Ok(())
    }
}
