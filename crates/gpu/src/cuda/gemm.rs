//! A matmul's views as the arguments of BLAS's GEMM.
//!
//! BLAS stores matrices by columns, so to it a row-major matrix is its own transpose. `out = lhs * rhs` therefore
//! becomes `D = A * B`, with `A` the transpose of `rhs`, `B` that of `lhs`, and `D` that of `out`.

use tenstow_core::Layout;

/// The largest batch. cuBLAS puts the batch on an axis of the grid that is no longer than this.
const MAX_MATRICES: usize = 65_535;

/// A batch of matrices as they are stored, by columns. Distances count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// The leading dimension: the distance between columns, which is at least `rows`.
    pub leading: usize,
    /// Whether the GEMM takes the transpose of the stored matrix.
    pub transposed: bool,
    pub batch_stride: usize,
    pub offset: usize,
}

/// One axis of a strided view.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: isize,
}

impl Matrix {
    /// The matrix with these two axes, or `None` unless one of them is contiguous and no element repeats.
    fn new(rows: Axis, columns: Axis, batch_stride: isize, offset: usize) -> Option<Self> {
        let stored = |transposed, rows: Axis, columns: Axis| {
            let leading = if columns.size == 1 { rows.size } else { usize::try_from(columns.stride).ok()? };
            let batch_stride = usize::try_from(batch_stride).ok()?;
            let matrix = Self { rows: rows.size, columns: columns.size, leading, transposed, batch_stride, offset };
            ((rows.size == 1 || rows.stride == 1) && leading >= rows.size).then_some(matrix)
        };
        stored(false, rows, columns).or_else(|| stored(true, columns, rows))
    }
}

/// A strided batched GEMM: `D = A * B`, to which `C` may be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gemm {
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub d: Matrix,
    pub batch_count: usize,
}

impl Gemm {
    /// The GEMM for the result of [`matmul_views`](tenstow_core::primitive::matmul_views), or `None` if one call of BLAS
    /// cannot compute it.
    pub fn new(views: &[Layout; 4]) -> Option<Self> {
        let [lhs, rhs, out, residual] = views;
        let row_axis = out.rank() - 2;
        let (k_size, columns) = (rhs.shape[row_axis], rhs.shape[row_axis + 1]);

        // The rows are one more axis of the batch, along which the RHS repeats. So a batch that shares a weight merges
        // with them into one tall matrix.
        let mut outer = views.each_ref().map(|view| view.select_axes(0..=row_axis));
        let [_, rhs_outer, ..] = &mut outer;
        (rhs_outer.shape[row_axis], rhs_outer.strides[row_axis]) = (lhs.shape[row_axis], 0);
        Layout::merge_axes(&mut outer, 1);
        let [lhs_outer, rhs_outer, out_outer, residual_outer] = &outer;
        let shares_rhs = rhs_outer.strides.last() == Some(&0);
        let (rows, batch) = match (lhs_outer.rank(), shares_rhs) {
            (1, true) => (Some(0), None),
            (1, false) => (None, Some(0)),
            (2, true) => (Some(1), Some(0)),
            _ => return None,
        };
        let along = |outer: &Layout, axis: Option<usize>| {
            axis.map_or(Axis { size: 1, stride: 0 }, |axis| Axis {
                size: outer.shape[axis],
                stride: outer.strides[axis],
            })
        };
        let matrix = |view: &Layout, outer: &Layout, row_length: usize, across_rows: Axis| {
            let along_row = Axis { size: row_length, stride: view.strides[row_axis + 1] };
            Matrix::new(along_row, across_rows, along(outer, batch).stride, view.offset)
        };
        let a = matrix(rhs, rhs_outer, columns, Axis { size: k_size, stride: rhs.strides[row_axis] })?;
        let b = matrix(lhs, lhs_outer, k_size, along(lhs_outer, rows))?;
        let c = matrix(residual, residual_outer, columns, along(residual_outer, rows))?;
        let d = matrix(out, out_outer, columns, along(out_outer, rows))?;
        let batch_count = along(lhs_outer, batch).size;
        (k_size > 0 && batch_count <= MAX_MATRICES && !c.transposed && !d.transposed).then_some(Self {
            a,
            b,
            c,
            d,
            batch_count,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gemm(lhs: Layout, rhs: Layout) -> Option<Gemm> {
        let (rank, mut shape) = (lhs.rank(), lhs.shape.clone());
        shape[rank - 1] = rhs.shape[rhs.rank() - 1];
        let rhs = rhs.broadcast_to(&[&shape[..rank - 2], &rhs.shape[rhs.rank() - 2..]].concat()).unwrap();
        Gemm::new(&[lhs, rhs, Layout::dense(&shape), Layout::dense(&shape)])
    }

    fn stored(matrix: Matrix) -> (usize, usize, usize, bool) {
        (matrix.rows, matrix.columns, matrix.leading, matrix.transposed)
    }

    #[test]
    fn a_batch_that_shares_a_weight_is_one_tall_gemm() {
        let Gemm { a, b, d, batch_count, .. } = gemm(Layout::dense(&[2, 3, 7, 5]), Layout::dense(&[5, 4])).unwrap();
        assert_eq!(([a, b, d].map(stored), batch_count), ([(4, 5, 4, false), (5, 42, 5, false), (4, 42, 4, false)], 1));
        let by_rows = gemm(Layout::dense(&[7, 5]), Layout::dense(&[4, 5]).select_axes([1, 0])).unwrap();
        assert_eq!(stored(by_rows.a), (5, 4, 5, true));
    }

    #[test]
    fn what_one_call_cannot_express_is_declined() {
        let heads = Layout::dense(&[2, 7, 3, 5]).select_axes([0, 2, 1, 3]);
        assert_eq!(gemm(heads, Layout::dense(&[2, 3, 5, 4])), None);
        assert_eq!(gemm(Layout::dense(&[5]).broadcast_to(&[7, 5]).unwrap(), Layout::dense(&[5, 4])), None);
        assert_eq!(gemm(Layout::dense(&[7, 0]), Layout::dense(&[0, 4])), None);
        assert_eq!(gemm(Layout::dense(&[65_536, 2, 2]), Layout::dense(&[65_536, 2, 2])), None);
        assert_eq!(gemm(Layout::dense(&[65_535, 1, 2]), Layout::dense(&[65_535, 2, 2])).unwrap().batch_count, 65_535);
    }
}
