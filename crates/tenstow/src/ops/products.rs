//! Products of vectors and matrices.

use tenstow_core::ensure;
use tenstow_core::primitive::Binary;

use super::define::operations;
use super::view::View;

operations! {
    /// NumPy's `matmul`: a vector counts as one row on the left and as one column on the right, and the axes before the
    /// last two are a batch, which broadcasts.
    #[errors = "the types differ, an operand has rank 0, `a` has not as many columns as `b` has rows, or the batches \
                do not broadcast"]
    #[example(a = [1.0f32, 2.0, 3.0, 4.0] as [2, 2], b = [10.0f32, 1.0] as [2]; (&a, &b) -> f32 [12.0, 34.0] as [2])]
    fn matmul, matmul_into(call, a: impl Into<View<'a>>, b: impl Into<View<'a>>) {
        call.on([&a.into(), &b.into()], |graph, [a, b]| graph.matmul(&a, &b))
    }

    /// The matrix of every product of an element of the vector `a` with one of the vector `b`.
    #[errors = "the operands are not vectors of one type of number"]
    #[example(a = [1, 2] as [2], b = [10, 100] as [2]; (&a, &b) -> i32 [10, 100, 20, 200] as [2, 2])]
    fn outer, outer_into(call, a: impl Into<View<'a>>, b: impl Into<View<'a>>) {
        call.on([&a.into(), &b.into()], |graph, [a, b]| {
            let (left, right) = (a.rank(), b.rank());
            ensure!((left, right) == (1, 1), InvalidInput, "expected vectors, but got ranks {left} and {right}");
            graph.binary(Binary::Mul, &a.insert_axis(1), &b)
        })
    }
}
