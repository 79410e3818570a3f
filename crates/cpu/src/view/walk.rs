//! The positions of several views' elements, in row-major order and almost without divisions.

use std::ops::Range;

use tenstow_core::Layout;

/// The position in each of `N` views, which have one shape, of each element in a range.
pub struct Walk<'a, const N: usize> {
    views: [&'a Layout; N],
    elements: Range<usize>,
    /// The sizes of the last two axes, and how much of each is left.
    sizes: [usize; 2],
    left: [usize; 2],
    steps: [[usize; N]; 2],
    line: [usize; N],
    at: [usize; N],
}

impl<'a, const N: usize> Walk<'a, N> {
    pub fn new(views: [&'a Layout; N], elements: Range<usize>) -> Self {
        let axes = [2, 1].map(|from_end| views[0].rank().checked_sub(from_end));
        let sizes = axes.map(|axis| axis.map_or(1, |axis| views[0].shape[axis]));
        let steps = axes.map(|axis| views.map(|view| axis.map_or(0, |axis| view.strides[axis] as usize)));
        Self { views, elements, sizes, left: [0; 2], steps, line: [0; N], at: [0; N] }
    }

    fn seek(&mut self, index: usize) {
        let (line, along) = (index / self.sizes[1], index % self.sizes[1]);
        self.left = [self.sizes[0] - 1 - line % self.sizes[0], self.sizes[1] - 1 - along];
        self.line = self.views.map(|view| view.position(index - along));
        self.at = std::array::from_fn(|view| self.line[view].wrapping_add(along.wrapping_mul(self.steps[1][view])));
    }
}

impl<const N: usize> Iterator for Walk<'_, N> {
    type Item = [usize; N];

    #[inline(always)]
    fn next(&mut self) -> Option<[usize; N]> {
        let index = self.elements.next()?;
        let advance = |at: &mut [usize; N], steps: &[usize; N]| {
            at.iter_mut().zip(steps).for_each(|(at, &step)| *at = at.wrapping_add(step))
        };
        match self.left {
            [0, 0] => self.seek(index),
            [lines, 0] => {
                advance(&mut self.line, &self.steps[0]);
                (self.left, self.at) = ([lines - 1, self.sizes[1] - 1], self.line);
            }
            _ => {
                advance(&mut self.at, &self.steps[1]);
                self.left[1] -= 1;
            }
        }
        Some(self.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_from_any_element_reaches_the_positions_of_the_views() {
        let backwards = Layout { shape: [2, 3, 4][..].into(), strides: [1, -2, 6][..].into(), offset: 4 };
        for rank in 0..=3 {
            let views = [&Layout::dense(&[2, 3, 4]), &backwards].map(|view| view.select_axes(0..rank));
            for range in (0..=views[0].len()).map(|start| start..views[0].len()) {
                let expected = range.clone().map(|index| views.each_ref().map(|view| view.position(index)));
                assert!(Walk::new(views.each_ref(), range).eq(expected));
            }
        }
    }
}
