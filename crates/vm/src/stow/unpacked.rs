//! Reads weights out of their panels, for a device that wants them packed in another way.

use std::sync::Arc;

use tenstow_core::{Identity, Layout, Packing, Result, Source, Weight};

use super::schema::StoredWeight;
use crate::weights::{CHECKSUM_BYTES, Section};

/// A source that gives `[B.., panels, K.., width]` as `[B.., N, K..]`, so that a range of it comes from few panels.
struct Unpacked {
    section: Arc<Section>,
    columns: usize,
    depth: usize,
    width: usize,
    /// How many neighbouring rows of a column lie side by side. It is a power of two.
    group: usize,
    /// The bytes of an element.
    size: usize,
}

/// The weight as a strided view of a source.
pub(super) fn unpacked(stored: &StoredWeight, section: &Arc<Section>) -> Weight {
    let (shape, section) = (&stored.shape, Arc::clone(section));
    let (source, layout): (Arc<dyn Source>, _) = match stored.packing {
        Packing::Strided => (section, Layout::dense(shape)),
        Packing::Panels { width, batch_axes, .. } => {
            let (last, size) = (shape.len() - 1, stored.dtype.size());
            let by_columns = Layout::dense(&[&shape[..batch_axes], &shape[last..], &shape[batch_axes..last]].concat());
            let layout = by_columns.select_axes((0..batch_axes).chain(batch_axes + 1..=last).chain([batch_axes]));
            let (columns, depth) = (shape[last], shape[batch_axes..last].iter().product());
            let group = stored.packing.adjacent_rows(stored.dtype);
            (Arc::new(Unpacked { section, columns, depth, width, group, size }), layout)
        }
    };
    Weight { packing: Packing::Strided, ..stored.with_source(source, layout) }
}

impl Source for Unpacked {
    /// Every read must be of whole elements.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let Self { columns, depth, width, group, size, .. } = *self;
        let (start, end) = (offset / size, (offset + bytes.len()) / size);
        let slab_rows = (CHECKSUM_BYTES / (width * size)).max(1).next_multiple_of(group);
        let (mut slab, mut next) = (Vec::new(), start);
        while next < end {
            // The columns of all the batches, counted through, that this panel holds.
            let (batch, panel) = (next / depth / columns, next / depth % columns / width);
            let held = batch * columns + panel * width..batch * columns + columns.min((panel + 1) * width);
            let panel_start = (batch * columns.div_ceil(width) + panel) * depth.next_multiple_of(group) * width;
            for first_row in (0..depth).step_by(slab_rows) {
                let rows = slab_rows.min(depth - first_row);
                slab.resize(rows.next_multiple_of(group) * width * size, 0);
                self.section.read((panel_start + first_row * width) * size, &mut slab)?;
                for column in next / depth..held.end.min(end.div_ceil(depth)) {
                    let first = column * depth + first_row;
                    let (mut element, last) = (first.max(start), end.min(first + rows));
                    while element < last {
                        let (row, within) = (element - first, (element - first) & (group - 1));
                        let from = ((row - within) * width + (column - held.start) * group + within) * size;
                        let whole_groups = if within == 0 { (last - element) / group * group } else { 0 };
                        let count = whole_groups.max((group - within).min(last - element));
                        let target = &mut bytes[(element - start) * size..][..count * size];
                        collect(target, &slab[from..], count.min(group) * size, group * width * size);
                        element += count;
                    }
                }
            }
            next = held.end * depth;
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add(("out of panels", Arc::as_ptr(&self.section)));
    }
}

/// Fills `target` with runs of `run` bytes that start `pitch` apart in `source`.
fn collect(target: &mut [u8], source: &[u8], run: usize, pitch: usize) {
    #[inline(always)]
    fn copy(target: &mut [u8], source: &[u8], run: usize, pitch: usize) {
        target.chunks_exact_mut(run).zip(source.chunks(pitch)).for_each(|(to, from)| to.copy_from_slice(&from[..run]));
    }
    // A run of a known length is one move instead of a call.
    match run {
        1 => copy(target, source, 1, pitch),
        2 => copy(target, source, 2, pitch),
        4 => copy(target, source, 4, pitch),
        _ => copy(target, source, run, pitch),
    }
}
