//! Bands: the part of a storage that one tile needs.
//!
//! A storage is seen as `[outer, period]`, and a band is the same range of every period. Bands count in elements, not in
//! any view's rows, so they pass through reshapes, upsampling and padding, whose views disagree on what a row is.

use std::ops::Range;

use tenstow_core::Layout;

/// The smallest range that holds both. An empty range is nowhere.
pub(super) fn hull(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}

/// The shortest period of a storage of `len` elements that holds `reach` elements, among those that `views` suggest.
pub(super) fn period<'a>(len: usize, reach: usize, views: impl Iterator<Item = &'a Layout>) -> usize {
    let strides = views.flat_map(|view| long_axes(view).map(|axis| view.strides[axis].unsigned_abs()));
    strides.filter(|&stride| stride >= reach.max(1) && len.is_multiple_of(stride)).min().unwrap_or(len)
}

/// The outermost axis of `view` that moves within a period.
pub(super) fn outermost_within(view: &Layout, period: usize) -> Option<usize> {
    long_axes(view).filter(|&axis| !is_outer(view.strides[axis], period)).max_by_key(|&axis| view.strides[axis].abs())
}

/// The band that `view` reaches, unless it runs from one period into the next.
pub(super) fn band_of(view: &Layout, period: usize) -> Option<Range<usize>> {
    let mut within = Layout { offset: view.offset % period, ..view.clone() };
    within.strides.iter_mut().filter(|stride| is_outer(**stride, period)).for_each(|stride| *stride = 0);
    within.span().filter(|band| band.end <= period)
}

/// `view`, which lies inside `band`, as a view of a storage that holds only that band of each period.
pub(super) fn in_band(view: &Layout, period: usize, band: &Range<usize>) -> Layout {
    let stride = |&stride: &isize| match is_outer(stride, period) {
        true => stride / period as isize * band.len() as isize,
        false => stride,
    };
    let offset = view.offset / period * band.len() + view.offset % period - band.start;
    Layout { shape: view.shape.clone(), strides: view.strides.iter().map(stride).collect(), offset }
}

fn is_outer(stride: isize, period: usize) -> bool {
    stride.unsigned_abs().is_multiple_of(period)
}

fn long_axes(view: &Layout) -> impl Iterator<Item = usize> {
    (0..view.rank()).filter(|&axis| view.shape[axis] > 1)
}

/// Where the rows of a view lie in their periods.
#[derive(Clone)]
pub(super) struct RowBands {
    /// The band of the first row.
    first: Range<usize>,
    /// How far each row's band is from the one before. It is zero if they are all the same.
    stride: isize,
}

impl RowBands {
    /// The bands of the rows of `view` along `axis`, or of the whole view without one.
    pub fn of(view: &Layout, axis: Option<usize>, period: usize) -> Option<Self> {
        let whole = band_of(view, period).filter(|_| !view.is_empty())?;
        Some(match axis.filter(|&axis| view.shape[axis] > 1 && !is_outer(view.strides[axis], period)) {
            Some(axis) => Self { first: band_of(&view.narrow(axis, 0..1), period)?, stride: view.strides[axis] },
            None => Self { first: whole, stride: 0 },
        })
    }

    /// The length of the band that every row needs, unless each has its own.
    pub fn shared_len(&self) -> Option<usize> {
        (self.stride == 0).then(|| self.first.len())
    }

    /// The band of some rows, of which there is at least one.
    pub fn of_rows(&self, rows: &Range<usize>) -> Range<usize> {
        let [a, b] = [rows.start, rows.end - 1].map(|row| row as isize * self.stride);
        self.first.start.wrapping_add_signed(a.min(b))..self.first.end.wrapping_add_signed(a.max(b))
    }

    /// Which of `count` rows, that run forwards, have an element in `band`.
    pub fn rows_in(&self, band: &Range<usize>, count: usize) -> Range<usize> {
        let stride = self.stride.max(1) as usize;
        let start = (band.start + 1).saturating_sub(self.first.end).div_ceil(stride);
        let end = band.end.saturating_sub(self.first.start).div_ceil(stride).min(count);
        if band.is_empty() || start >= end { 0..0 } else { start..end }
    }
}
