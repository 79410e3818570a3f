//! Operations that only move elements.

use smallvec::SmallVec;
use tenstow_core::{byte_size, ensure};
use tenstow_ir::dim::Dim;

use super::call::Argument;
use super::define::operations;
use super::view::{View, expect_axes};

operations! {
    /// A copy of the elements in another shape. [`View::reshape`] and
    /// [`SharedTensor::reshape`](crate::SharedTensor::reshape) need no copy.
    #[errors = "`shape` does not hold as many elements as `x`"]
    #[example(x = [1, 2, 3, 4] as [4]; (&x, &[2, 2]) -> i32 [1, 2, 3, 4] as [2, 2])]
    fn reshape, reshape_into(call, x: impl Into<View<'a>>, shape: &[usize]) {
        call.with(shape).on([&x.into()], |graph, [x]| {
            byte_size(x.dtype(), shape)?;
            graph.reshape(&x, &shape.iter().map(|&size| Dim::from(size)).collect::<Vec<_>>())
        })
    }

    /// A copy with the axes in `order`. [`View::transpose`] needs no copy.
    #[errors = "`order` does not name each axis once"]
    #[example(x = [1, 2, 3, 4, 5, 6] as [2, 3]; (&x, &[1, 0]) -> i32 [1, 4, 2, 5, 3, 6] as [3, 2])]
    fn transpose, transpose_into(call, x: impl Into<View<'a>>, order: &[usize]) {
        call.on([&x.into().transpose(order)?], |_, [x]| Ok(x))
    }

    /// The `parts` one after another along `axis`. To stack them along a new axis, [unsqueeze](View::unsqueeze) each.
    #[errors = "there are no parts, the axis does not exist, or the parts differ in type, in rank or along another \
                axis"]
    #[example(a = [1, 2] as [2, 1], b = [3, 4, 5, 6] as [2, 2]; ([&a, &b], 1) -> i32 [1, 3, 4, 2, 5, 6] as [2, 3])]
    fn concat, concat_into(call, parts: impl IntoIterator<Item = impl Into<View<'a>>>, axis: usize) {
        let views: SmallVec<[View<'_>; 4]> = parts.into_iter().map(Into::into).collect();
        ensure!(!views.is_empty(), InvalidInput, "expected at least one tensor");
        let arguments: SmallVec<[_; 4]> = views.iter().map(Argument::View).collect();
        call.with(&[axis]).run_any(&arguments, &|graph, parts| {
            expect_axes(&[axis], parts[0].rank())?;
            let mut sizes = views.iter().filter_map(|view| view.shape().get(axis).copied());
            let length = sizes.try_fold(0usize, usize::checked_add).filter(|&length| isize::try_from(length).is_ok());
            ensure!(length.is_some(), TooLarge, "the size of axis {axis} overflows");
            Ok(vec![graph.concat(&parts, axis)?])
        })
    }

    /// The slices of `table` at `indices` along `axis`, which the axes of `indices` replace. That is NumPy's `take` and
    /// ONNX's `Gather`. A negative index counts from the end.
    #[errors = "the axis does not exist, the indices are not `int64` or `int32`, or one is out of range (which a GPU \
                reports later)"]
    #[example(
        table = [1, 2, 3, 4, 5, 6] as [3, 2], indices = [-1i64, 0] as [2];
        (&table, &indices, 0) -> i32 [5, 6, 1, 2] as [2, 2]
    )]
    fn gather, gather_into(call, table: impl Into<View<'a>>, indices: impl Into<View<'a>>, axis: usize) {
        call.with(&[axis]).on([&table.into(), &indices.into()], |graph, [table, indices]| {
            expect_axes(&[axis], table.rank())?;
            graph.gather(&table, &indices, axis)
        })
    }
}
