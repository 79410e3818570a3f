//! A matrix product in BLAS's terms.
//!
//! BLAS stores matrices by columns, so to it a row-major matrix is its own transpose. `out = left * right` therefore
//! becomes `D = A * B`, with `A` the transpose of `right`, `B` that of `left`, and `D` that of `out`.

use tenstow_core::Layout;

/// cuBLAS puts the batch on an axis of the grid that ends here.
const MAX_MATRICES: usize = 65_535;

/// A batch of matrices as they are stored, by columns. Distances count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// The distance between columns, which is at least `rows`.
    pub leading: usize,
    /// Whether the product takes its transpose.
    pub transposed: bool,
    pub batch_stride: usize,
    pub offset: usize,
}

impl Matrix {
    /// For a matrix whose two axes have these sizes and strides, if one of them is adjacent and nothing repeats.
    fn new(axes: [(usize, isize); 2], batch_stride: isize, offset: usize) -> Option<Self> {
        let stored = |transposed, (rows, step): (usize, isize), (columns, stride): (usize, isize)| {
            let leading = if columns == 1 { rows } else { usize::try_from(stride).ok()? };
            let batch_stride = usize::try_from(batch_stride).ok()?;
            ((rows == 1 || step == 1) && leading >= rows).then_some(Self {
                rows,
                columns,
                leading,
                transposed,
                batch_stride,
                offset,
            })
        };
        stored(false, axes[0], axes[1]).or_else(|| stored(true, axes[1], axes[0]))
    }
}

/// `D = A * B`, and `C` is what may be added to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemm {
    /// `A`, `B`, `C` and `D`.
    pub matrices: [Matrix; 4],
    pub count: usize,
}

impl Gemm {
    /// From [`matmul_views`](tenstow_core::primitive::matmul_views), if one call of BLAS can compute them.
    pub fn new(views: &[Layout; 4]) -> Option<Self> {
        let [left, right, out, _] = views;
        let row_axis = out.rank() - 2;
        let (depth, columns) = (right.shape[row_axis], right.shape[row_axis + 1]);

        // The rows are one more axis of the batch, along which `right` repeats. So a batch that shares a weight merges
        // with them into one tall matrix.
        let mut outer = views.each_ref().map(|view| view.select_axes(0..=row_axis));
        (outer[1].shape[row_axis], outer[1].strides[row_axis]) = (left.shape[row_axis], 0);
        Layout::merge_axes(&mut outer, 1);
        let shares_right = outer[1].strides.last() == Some(&0);
        let [rows, batch] = match (&outer[0].shape[..], shares_right) {
            ([_], true) => [Some(0), None],
            ([_], false) => [None, Some(0)],
            ([_, _], true) => [Some(1), Some(0)],
            _ => return None,
        };
        let along = |view: usize, axis: Option<usize>| {
            axis.map_or((1, 0), |axis| (outer[view].shape[axis], outer[view].strides[axis]))
        };
        let matrix = |view: usize, size, other| {
            let last = (size, views[view].strides[row_axis + 1]);
            Matrix::new([last, other], along(view, batch).1, views[view].offset)
        };
        let [a, b] = [matrix(1, columns, (depth, right.strides[row_axis]))?, matrix(0, depth, along(0, rows))?];
        let [c, d] = [matrix(3, columns, along(3, rows))?, matrix(2, columns, along(2, rows))?];
        let count = along(0, batch).0;
        (depth > 0 && count <= MAX_MATRICES && !c.transposed && !d.transposed)
            .then_some(Self { matrices: [a, b, c, d], count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gemm(left: Layout, right: Layout) -> Option<Gemm> {
        let (rank, mut shape) = (left.rank(), left.shape.clone());
        shape[rank - 1] = right.shape[right.rank() - 1];
        let right = right.broadcast_to(&[&shape[..rank - 2], &right.shape[right.rank() - 2..]].concat()).unwrap();
        Gemm::new(&[left, right, Layout::dense(&shape), Layout::dense(&shape)])
    }

    fn stored(matrix: Matrix) -> (usize, usize, usize, bool) {
        (matrix.rows, matrix.columns, matrix.leading, matrix.transposed)
    }

    #[test]
    fn a_batch_that_shares_a_weight_is_one_tall_product() {
        let Gemm { matrices: [a, b, _, d], count } =
            gemm(Layout::dense(&[2, 3, 7, 5]), Layout::dense(&[5, 4])).unwrap();
        assert_eq!(([a, b, d].map(stored), count), ([(4, 5, 4, false), (5, 42, 5, false), (4, 42, 4, false)], 1));
        let by_rows = gemm(Layout::dense(&[7, 5]), Layout::dense(&[4, 5]).select_axes([1, 0])).unwrap();
        assert_eq!(stored(by_rows.matrices[0]), (5, 4, 5, true));
    }

    #[test]
    fn what_one_call_cannot_express_is_declined() {
        let heads = Layout::dense(&[2, 7, 3, 5]).select_axes([0, 2, 1, 3]);
        assert_eq!(gemm(heads, Layout::dense(&[2, 3, 5, 4])), None);
        assert_eq!(gemm(Layout::dense(&[5]).broadcast_to(&[7, 5]).unwrap(), Layout::dense(&[5, 4])), None);
        assert_eq!(gemm(Layout::dense(&[7, 0]), Layout::dense(&[0, 4])), None);
        assert_eq!(gemm(Layout::dense(&[65_536, 2, 2]), Layout::dense(&[65_536, 2, 2])), None);
        assert_eq!(gemm(Layout::dense(&[65_535, 1, 2]), Layout::dense(&[65_535, 2, 2])).unwrap().count, 65_535);
    }
}
