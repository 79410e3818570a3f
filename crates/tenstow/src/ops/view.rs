//! Strided operands.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};

use tenstow_core::{DType, Layout, Result, byte_size, ensure, text};

use crate::SharedTensor;

/// Some of a tensor's elements, in any order, as an operand. Making one copies nothing.
#[derive(Clone)]
pub struct View<'a> {
    pub(super) tensor: &'a SharedTensor,
    /// Where the elements lie, unless the view is simply the tensor.
    pub(super) layout: Option<Layout>,
}

impl SharedTensor {
    /// The whole tensor as a view, to transpose, slice, reshape or broadcast.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View { tensor: self, layout: None }
    }
}

impl<'a> From<&'a SharedTensor> for View<'a> {
    #[inline]
    fn from(tensor: &'a SharedTensor) -> Self {
        tensor.view()
    }
}

impl View<'_> {
    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.as_ref().map_or(self.tensor.shape(), |layout| &layout.shape)
    }

    /// The view with its axes in `order`.
    ///
    /// # Errors
    ///
    /// It fails if `order` does not name each axis once.
    ///
    /// # Examples
    ///
    /// ```
    /// let x = tenstow::SharedTensor::new(tenstow::DType::F32, &[4, 6]);
    /// assert_eq!(x.view().transpose(&[1, 0])?.shape(), [6, 4]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn transpose(mut self, order: &[usize]) -> Result<Self> {
        let layout = self.layout_mut();
        let rank = layout.rank();
        let is_permutation = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        ensure!(is_permutation, InvalidInput, "{} is not an order of {rank} axes", text::shape(order));
        *layout = layout.select_axes(order.iter().copied());
        Ok(self)
    }

    /// Every `step`-th element of `range` along `axis`. A negative step starts at the end of the range.
    ///
    /// # Errors
    ///
    /// It fails if the axis does not exist, the range does not lie within it, or the step is zero.
    ///
    /// # Examples
    ///
    /// ```
    /// let x = tenstow::SharedTensor::new(tenstow::DType::F32, &[4, 6]);
    /// assert_eq!(x.view().slice(1, 1.., 2)?.shape(), [4, 3]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    #[inline]
    pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        expect_axes(&[axis], self.shape().len())?;
        let size = self.shape()[axis];
        let bound = |bound: Bound<&usize>, included: usize, default: usize| match bound {
            Bound::Included(&index) => index.saturating_add(included),
            Bound::Excluded(&index) => index.saturating_add(1 - included),
            Bound::Unbounded => default,
        };
        let (start, end) = (bound(range.start_bound(), 0, 0), bound(range.end_bound(), 1, size));
        ensure!(start <= end && end <= size, InvalidInput, "{start}..{end} does not lie within an axis of size {size}");
        ensure!(step != 0, InvalidInput, "the step of a slice cannot be zero");
        let (count, first) =
            ((end - start).div_ceil(step.unsigned_abs()), if step < 0 { end.max(1) - 1 } else { start });
        let Layout { shape, strides, offset } = self.layout_mut();
        *offset = offset.wrapping_add_signed((first as isize).wrapping_mul(strides[axis]));
        (shape[axis], strides[axis]) = (count, if count > 1 { strides[axis] * step } else { 0 });
        Ok(self)
    }

    /// The view repeated up to `shape`, by NumPy's rule.
    ///
    /// # Errors
    ///
    /// It fails if the rule does not allow that, or the size overflows.
    ///
    /// # Examples
    ///
    /// ```
    /// let x = tenstow::SharedTensor::new(tenstow::DType::F32, &[4, 6]);
    /// assert_eq!(x.view().broadcast(&[2, 4, 6])?.shape(), [2, 4, 6]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn broadcast(mut self, shape: &[usize]) -> Result<Self> {
        byte_size(self.tensor.dtype(), shape)?;
        Ok(Self { layout: Some(self.layout_mut().broadcast_to(shape)?), ..self })
    }

    /// The same elements, in row-major order, in another shape.
    ///
    /// # Errors
    ///
    /// It fails if `shape` does not hold as many elements, or if it merges axes whose elements are not evenly spaced,
    /// as after a transposition. [`ops::reshape`](super::reshape) makes a copy, which can have any shape.
    ///
    /// # Examples
    ///
    /// ```
    /// let x = tenstow::SharedTensor::new(tenstow::DType::F32, &[4, 6]);
    /// assert_eq!(x.view().slice(0, 1..3, 1)?.reshape(&[3, 4])?.shape(), [3, 4]);
    /// assert!(x.view().transpose(&[1, 0])?.reshape(&[24]).is_err());
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn reshape(mut self, shape: &[usize]) -> Result<Self> {
        let (dtype, old) = (self.tensor.dtype(), &*self.layout_mut());
        let refusal = || format!("cannot reshape {} to {}", text::shape(&old.shape), text::shape(shape));
        ensure!(byte_size(dtype, shape)? == byte_size(dtype, &old.shape)?, InvalidInput, "{}", refusal());
        let mut layout = Layout { offset: old.offset, ..Layout::dense(shape) };
        let mut old_axes = old.shape.iter().zip(&old.strides).rev().filter(|(size, _)| **size != 1);
        // Each new axis, from the innermost on, is cut from a run of `left` elements that lie `step` apart.
        let (mut left, mut step) = (1, 1isize);
        for (&size, stride) in shape.iter().zip(&mut layout.strides).rev().filter(|_| !old.is_empty()) {
            while left % size != 0 {
                let (&old_size, &old_stride) = old_axes.next().expect("both shapes hold as many elements");
                step = if left == 1 { old_stride } else { step };
                let continues = step.checked_mul(left as isize) == Some(old_stride);
                ensure!(continues, InvalidInput, "{} without a copy, which ops::reshape makes", refusal());
                left *= old_size;
            }
            (*stride, left, step) = (step, left / size, step.wrapping_mul(size as isize));
        }
        Ok(Self { layout: Some(layout), ..self })
    }

    /// The view with a new axis of size 1 at position `axis`.
    ///
    /// # Errors
    ///
    /// It fails if `axis` is greater than the rank.
    ///
    /// # Examples
    ///
    /// ```
    /// let x = tenstow::SharedTensor::new(tenstow::DType::F32, &[4, 6]);
    /// assert_eq!(x.view().unsqueeze(1)?.shape(), [4, 1, 6]);
    /// # Ok::<(), tenstow::Error>(())
    /// ```
    pub fn unsqueeze(mut self, axis: usize) -> Result<Self> {
        let Layout { shape, strides, .. } = self.layout_mut();
        let rank = shape.len();
        ensure!(axis <= rank, InvalidInput, "a tensor of rank {rank} cannot have a new axis at position {axis}");
        shape.insert(axis, 1);
        strides.insert(axis, 0);
        Ok(self)
    }

    /// The tensor's elements from the lowest to the highest that the view reaches, unless that is all of them.
    #[inline]
    pub(super) fn part(&self) -> Option<Range<usize>> {
        let span = self.layout.as_ref()?.span().expect("a view lies within its tensor");
        let len = self.tensor.shape().iter().try_fold(1usize, |len, &size| len.checked_mul(size));
        len.is_some_and(|len| span.len() < len).then_some(span)
    }

    #[inline]
    fn layout_mut(&mut self) -> &mut Layout {
        let shape = self.tensor.shape();
        self.layout.get_or_insert_with(|| match byte_size(self.tensor.dtype(), shape) {
            Ok(_) => Layout::dense(shape),
            // A tensor whose size overflows has no data, so any use of the view is refused before its strides matter.
            Err(_) => Layout { shape: shape.into(), strides: shape.iter().map(|_| 0).collect(), offset: 0 },
        })
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({:?} of {:?})", self.shape(), self.tensor)
    }
}

#[inline]
pub(super) fn expect_axes(axes: &[usize], rank: usize) -> Result<()> {
    for (position, axis) in axes.iter().enumerate() {
        ensure!(*axis < rank, InvalidInput, "a tensor of rank {rank} has no axis {axis}");
        ensure!(!axes[..position].contains(axis), InvalidInput, "axis {axis} is given twice");
    }
    Ok(())
}

/// Refuses an operand that does not hold floats.
pub(super) fn expect_floats(dtype: DType) -> Result<()> {
    ensure!(dtype.is_float(), InvalidInput, "expected floats, but got {dtype}");
    Ok(())
}
