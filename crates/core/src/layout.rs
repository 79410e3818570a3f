//! Where the elements of a tensor lie in its storage.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{DType, Error, Result, error, text};

/// The size of each axis.
pub type Shape = SmallVec<[usize; 6]>;
/// The distance between neighbours along each axis, in elements. Zero repeats an element; negative runs backwards.
pub type Strides = SmallVec<[isize; 6]>;

/// The bytes that a dense tensor takes, or an error if they cannot be counted.
#[inline]
pub fn byte_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    // Empty axes count as 1 in the test, so that every partial product of an accepted shape fits too.
    let bound = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bound.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(_) if shape.contains(&0) => Ok(0),
        Some(bytes) => Ok(bytes),
        None => Err(overflow(dtype, shape)),
    }
}

#[cold]
fn overflow(dtype: DType, shape: &[usize]) -> Error {
    error!(TooLarge, "the size of a {dtype} tensor of shape {} overflows", text::shape(shape))
}

/// A strided view of a storage.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The size of each axis.
    pub shape: Shape,
    /// The distance between neighbours along each axis, in elements.
    pub strides: Strides,
    /// The position of the first element, in elements.
    pub offset: usize,
}

impl Layout {
    /// The layout of `shape` in row-major order, with no gaps, from the start of the storage.
    #[inline]
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = Strides::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self { shape: Shape::from_slice(shape), strides, offset: 0 }
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The positions from the lowest element to just past the highest, or `None` if some lie outside `usize`.
    #[inline]
    pub fn span(&self) -> Option<Range<usize>> {
        if self.is_empty() {
            return Some(0..0);
        }
        let (mut low, mut high) = (self.offset, self.offset);
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = (size - 1).checked_mul(stride.unsigned_abs())?;
            if stride < 0 {
                low = low.checked_sub(reach)?;
            } else {
                high = high.checked_add(reach)?;
            }
        }
        Some(low..high.checked_add(1)?)
    }

    /// Whether the two views have the same shape, and the same element at each index.
    pub fn same_elements(&self, other: &Self) -> bool {
        let mut strides = self.shape.iter().zip(self.strides.iter().zip(&other.strides));
        (&self.shape, self.offset) == (&other.shape, other.offset) && strides.all(|(&size, (a, b))| size == 1 || a == b)
    }

    /// The view repeated up to `shape` by NumPy's rule, or an error if the rule doesn't allow it.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let refuse = || error!(InvalidInput, "cannot broadcast {} to {}", text::shape(&self.shape), text::shape(shape));
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refuse)?;
        let mut strides = Strides::from_elem(0, shape.len());
        for (axis, &size) in self.shape.iter().enumerate().filter(|&(_, &size)| size != 1) {
            if size != shape[added + axis] {
                return Err(refuse());
            }
            strides[added + axis] = self.strides[axis];
        }
        Ok(Self { shape: shape.into(), strides, offset: self.offset })
    }

    /// The view with only the given axes, in that order, at index 0 of the others.
    pub fn select_axes(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        let (shape, strides) = axes.into_iter().map(|axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, offset: self.offset }
    }

    /// The view with `axis` cut down to `range`.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Self {
        let mut narrowed = self.clone();
        narrowed.shape[axis] = range.len();
        narrowed.offset = self.offset.wrapping_add_signed(range.start as isize * self.strides[axis]);
        narrowed
    }

    /// The position of the element that comes `index`-th in row-major order.
    #[inline]
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            let (rest, along) = if index < size { (0, index) } else { (index / size, index % size) };
            position = position.wrapping_add_signed(along as isize * stride);
            index = rest;
        }
        position
    }

    /// Rewrites views of one shape with as few axes as keep their row-major order, and at least `min_rank`.
    pub fn merge_axes(layouts: &mut [Self], min_rank: usize) {
        let mut kept = 0;
        for axis in 0..layouts[0].rank() {
            let size = layouts[0].shape[axis];
            if size == 1 {
                continue;
            }
            let merges = kept > 0 && layouts.iter().all(|l| l.strides[kept - 1] == l.strides[axis] * size as isize);
            kept += usize::from(!merges);
            for layout in layouts.iter_mut() {
                layout.shape[kept - 1] = if merges { layout.shape[kept - 1] * size } else { size };
                layout.strides[kept - 1] = layout.strides[axis];
            }
        }
        for layout in layouts {
            layout.shape.truncate(kept);
            layout.strides.truncate(kept);
            for _ in kept..min_rank {
                layout.shape.insert(0, 1);
                layout.strides.insert(0, 0);
            }
        }
    }

    /// Reorders the axes of views of one shape so that the first view is walked in memory order.
    pub fn sort_axes(layouts: &mut [Self]) {
        let mut order: Shape = (0..layouts[0].rank()).collect();
        order.sort_by_key(|&axis| std::cmp::Reverse(layouts[0].strides[axis].unsigned_abs()));
        for layout in layouts {
            *layout = layout.select_axes(order.iter().copied());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_axes_keeps_every_position() {
        let dense = Layout::dense(&[2, 1, 3, 4]);
        let before = [dense.clone(), Layout::dense(&[4]).broadcast_to(&dense.shape).unwrap()];
        let mut after = before.clone();
        Layout::merge_axes(&mut after, 0);
        assert_eq!(after[0].shape[..], [6, 4]);
        for (old, new) in before.iter().zip(&after) {
            assert!((0..24).all(|index| old.position(index) == new.position(index)));
        }
    }

    #[test]
    fn the_span_of_a_reversed_view_starts_at_its_last_element() {
        let reversed =
            |offset| Layout { shape: [4].into_iter().collect(), strides: [-2].into_iter().collect(), offset };
        assert_eq!(reversed(7).span(), Some(1..8));
        assert_eq!(reversed(5).span(), None);
    }

    #[test]
    fn sizes_that_overflow_are_errors_even_when_empty() {
        assert_eq!(byte_size(DType::F32, &[3, 0]).unwrap(), 0);
        assert!(byte_size(DType::F32, &[usize::MAX / 2]).is_err());
        assert!(byte_size(DType::U8, &[usize::MAX, 2, 0]).is_err());
    }
}
