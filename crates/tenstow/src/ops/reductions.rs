//! Operations that combine or rank the elements along some axes.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result, ensure};

use super::call::{Argument, Call};
use super::define::operations;
use super::view::{View, expect_axes};
use crate::{Device, Output, SharedTensor};

/// Reduces `axes`, each of which stays with size 1.
fn reduce(graph: &mut Builder<'_>, op: Reduction, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    expect_axes(axes, x.rank())?;
    let lacks_answer = op == Reduction::ArgMax && x.shape()[axes[0]].is(0);
    ensure!(!lacks_answer, InvalidInput, "axis {} is empty, so it has no largest element", axes[0]);
    graph.reduce(op, x, axes)
}

fn without(axes: &[usize], x: &Tensor) -> Tensor {
    x.permute((0..x.rank()).filter(|axis| !axes.contains(axis)))
}

macro_rules! reductions {
    ($(
        #[doc = $doc:literal] #[errors = $errors:literal]
        $name:ident, $into:ident, $keeping:ident, $keeping_into:ident => $op:ident, $gives:tt;
    )*) => {operations! {$(
        #[doc = $doc]
        /// The result does not have those axes.
        #[errors = $errors]
        #[example(x = [1.0f32, 2.0, 3.0, 4.0] as [2, 2]; (&x, &[1]) -> f32 $gives as [2])]
        fn $name, $into(call, x: impl Into<View<'a>>, axes: &[usize]) {
            call.with(axes).on([&x.into()], |graph, [x]| Ok(without(axes, &reduce(graph, Reduction::$op, &x, axes)?)))
        }

        #[doc = $doc]
        /// The result keeps those axes with size 1, so it broadcasts against `x`.
        #[errors = $errors]
        #[example(x = [1.0f32, 2.0, 3.0, 4.0] as [2, 2]; (&x, &[1]) -> f32 $gives as [2, 1])]
        fn $keeping, $keeping_into(call, x: impl Into<View<'a>>, axes: &[usize]) {
            call.with(axes).on([&x.into()], |graph, [x]| reduce(graph, Reduction::$op, &x, axes))
        }
    )*}};
}

reductions! {
    /// The sum over `axes`.
    #[errors = "`x` holds booleans, or an axis does not exist or is given twice"]
    sum, sum_into, sum_keepdim, sum_keepdim_into => Sum, [3.0, 7.0];
    /// The mean over `axes`. That of integers comes from a sum that wraps, and that of no elements is 0.
    #[errors = "`x` holds booleans, or an axis does not exist or is given twice"]
    mean, mean_into, mean_keepdim, mean_keepdim_into => Mean, [1.5, 3.5];
    /// The largest element over `axes`. That of no elements is the type's lowest value, such as `-inf`.
    #[errors = "an axis does not exist or is given twice"]
    max, max_into, max_keepdim, max_keepdim_into => Max, [2.0, 4.0];
    /// The smallest element over `axes`. That of no elements is the type's highest value, such as `inf`.
    #[errors = "an axis does not exist or is given twice"]
    min, min_into, min_keepdim, min_keepdim_into => Min, [1.0, 3.0];
}

operations! {
    /// The `int64` position of the first largest element along `axis`, which the result does not have. NaN is the
    /// largest.
    #[errors = "the axis does not exist or is empty"]
    #[example(x = [1.0f32, 5.0, 5.0, 9.0, 2.0, 3.0] as [2, 3]; (&x, 1) -> i64 [1, 0] as [2])]
    fn argmax, argmax_into(call, x: impl Into<View<'a>>, axis: usize) {
        let axes = &[axis];
        call.with(axes).on([&x.into()], |graph, [x]| Ok(without(axes, &reduce(graph, Reduction::ArgMax, &x, axes)?)))
    }

    /// [`argmax()`], with `axis` kept at size 1.
    #[errors = "the axis does not exist or is empty"]
    #[example(x = [1.0f32, 5.0, 5.0, 9.0, 2.0, 3.0] as [2, 3]; (&x, 1) -> i64 [1, 0] as [2, 1])]
    fn argmax_keepdim, argmax_keepdim_into(call, x: impl Into<View<'a>>, axis: usize) {
        call.with(&[axis]).on([&x.into()], |graph, [x]| reduce(graph, Reduction::ArgMax, &x, &[axis]))
    }
}

/// The `k` largest elements along `axis`, largest first, and their `int64` positions. Equal elements keep their order,
/// and NaN is the largest.
///
/// # Errors
///
/// It fails if the axis does not exist or has fewer than `k` elements, and [as any operation may](crate::ops#errors).
///
/// # Examples
///
/// ```
/// use tenstow::{Device, SharedTensor, ops};
///
/// let cpu = Device::cpu();
/// let x = SharedTensor::from_slice(&cpu, &[1.0f32, 9.0, 3.0, 7.0], &[4])?;
/// let (values, indices) = ops::top_k(&cpu, &x, 2, 0)?;
/// assert_eq!(values.read(&cpu)?.as_slice::<f32>()?, [9.0, 7.0]);
/// assert_eq!(indices.read(&cpu)?.as_slice::<i64>()?, [1, 3]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn top_k<'a>(
    device: &Device,
    x: impl Into<View<'a>>,
    k: usize,
    axis: usize,
) -> Result<(SharedTensor, SharedTensor)> {
    let (mut values, mut indices) = (SharedTensor::new(DType::F32, &[]), SharedTensor::new(DType::I64, &[]));
    top_k_into(device, x, k, axis, &mut values, &mut indices)?;
    Ok((values, indices))
}

/// [`top_k()`], written [into](crate::ops#results) `values` and `indices`.
///
/// # Errors
///
/// It fails if the axis does not exist or has fewer than `k` elements, and [as any operation may](crate::ops#errors).
///
/// # Examples
///
/// ```
/// use tenstow::{DType, Device, SharedTensor, ops};
///
/// let cpu = Device::cpu();
/// let x = SharedTensor::from_slice(&cpu, &[1.0f32, 9.0, 3.0, 7.0], &[4])?;
/// let (mut values, mut indices) = (SharedTensor::new(DType::F32, &[2]), SharedTensor::new(DType::I64, &[2]));
/// ops::top_k_into(&cpu, &x, 2, 0, &mut values, &mut indices)?;
/// assert_eq!(indices.read(&cpu)?.as_slice::<i64>()?, [1, 3]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn top_k_into<'a, 'r>(
    device: &Device,
    x: impl Into<View<'a>>,
    k: usize,
    axis: usize,
    values: impl Into<Output<'r>>,
    indices: impl Into<Output<'r>>,
) -> Result<()> {
    Call::make("top_k", device, [values.into(), indices.into()], |call| {
        let x = x.into();
        expect_axes(&[axis], x.shape().len())?;
        let size = x.shape()[axis];
        ensure!(k <= size, InvalidInput, "an axis of size {size} does not have {k} elements");
        call.with(&[k, axis]).run_any(&[Argument::View(&x)], &|graph, inputs| {
            let indices = graph.sort(&inputs[0], axis, &k.into(), true)?;
            Ok(vec![graph.gather_elements(&inputs[0], &indices, axis)?, indices])
        })
    })
}
