//! Slices of a weight that can be loaded by themselves.

use std::ops::Range;
use std::sync::Arc;

use tenstow_core::{Layout, Packing, Result, Source, Weight};

/// Parts of a row that are shorter than this are cheaper to read with the rest of the row than each by itself.
const MIN_READ_BYTES: usize = 256;

/// The same range of columns from each row of a source, without the gaps between them.
struct Columns {
    source: Arc<dyn Source>,
    /// Where the columns start in the first row, in bytes.
    start: usize,
    /// The bytes that are taken from each row.
    length: usize,
    /// The distance between rows in the source, in bytes.
    pitch: usize,
}

impl Source for Columns {
    fn read(&self, mut offset: usize, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (row, column) = (offset / self.length, offset % self.length);
            let (part, rest) = bytes.split_at_mut(bytes.len().min(self.length - column));
            self.source.read(self.start + row * self.pitch + column, part)?;
            (offset, bytes) = (offset + part.len(), rest);
        }
        Ok(())
    }
}

/// `weight` with only `range` of `axis`.
pub(crate) fn narrowed(weight: &Weight, axis: usize, range: Range<usize>) -> Weight {
    let (layout, size) = (weight.layout.narrow(axis, range.clone()), weight.dtype.size());
    let mut others = (0..layout.rank()).filter(|&other| other != axis && layout.shape[other] > 1);
    let pitch = others.clone().map(|other| layout.strides[other]).min().unwrap_or(0);
    let has_gaps = layout.strides[axis] == 1 && pitch > range.len() as isize && range.len() * size >= MIN_READ_BYTES;
    if !(has_gaps && others.all(|other| layout.strides[other] % pitch == 0)) {
        return Weight { layout, ..weight.clone() };
    }
    let compact = |(other, &stride)| if other == axis { 1 } else { stride / pitch * range.len() as isize };
    let [start, length, pitch] = [layout.offset, range.len(), pitch as usize].map(|count| count * size);
    Weight {
        source: Arc::new(Columns { source: Arc::clone(&weight.source), start, length, pitch }),
        layout: Layout { strides: layout.strides.iter().enumerate().map(compact).collect(), offset: 0, ..layout },
        ..weight.clone()
    }
}

/// The axis along which slices of `weight` lie one after another on its device, and the least step along it.
pub(crate) fn outer_axis(weight: &Weight) -> (usize, usize) {
    let shape = &weight.layout.shape;
    match weight.packing {
        Packing::Panels { width, batch_axes, .. } if shape[..batch_axes].iter().all(|&size| size == 1) => {
            (shape.len() - 1, width)
        }
        _ => (shape.iter().position(|&size| size > 1).unwrap_or(0), 1),
    }
}

/// Ranges of the [outer axis](outer_axis) that take about `most` bytes or less, the largest first.
/// The whole weight must take more than `most`.
pub(crate) fn slice_ranges(weight: &Weight, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let (axis, unit) = outer_axis(weight);
    let (size, bytes) = (weight.layout.shape[axis], weight.bytes().unwrap_or(0));
    let units = size.div_ceil(unit);
    let step = units.div_ceil(units.div_ceil((most / (bytes / units)).max(1))) * unit;
    (0..size).step_by(step).map(move |start| start..size.min(start + step))
}

/// Slices of `weight` of about `most` bytes or less that lie one after another on its device, the largest first.
pub(crate) fn slices(weight: &Weight, most: usize) -> Vec<Weight> {
    match weight.bytes().unwrap_or(0) {
        0 => Vec::new(),
        bytes if bytes <= most => vec![weight.clone()],
        _ => slice_ranges(weight, most).map(|range| narrowed(weight, outer_axis(weight).0, range)).collect(),
    }
}
