//! Products, reductions and rearrangements.

use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{Result, WithContext, byte_size, ensure};
use tenstow_ir::dim::Dim;

use super::View;
use super::call::Call;
use super::view::expect_axes;
use crate::{Device, SharedTensor};

/// NumPy's `matmul`: a vector counts as one row on the left and as one column on the right, and the axes before the
/// last two are a batch, which broadcasts.
pub fn matmul<'a>(device: &Device, a: impl Into<View<'a>>, b: impl Into<View<'a>>) -> Result<SharedTensor> {
    Call::new("matmul", [a.into(), b.into()]).run(device, |graph, [a, b]| graph.matmul(&a, &b))
}

/// The matrix of every product of an element of the vector `a` with one of the vector `b`.
pub fn outer<'a>(device: &Device, a: impl Into<View<'a>>, b: impl Into<View<'a>>) -> Result<SharedTensor> {
    Call::new("outer", [a.into(), b.into()]).run(device, |graph, [a, b]| {
        ensure!(
            (a.rank(), b.rank()) == (1, 1),
            InvalidInput,
            "expected vectors, but got ranks {} and {}",
            a.rank(),
            b.rank()
        );
        graph.binary(Binary::Mul, &a.insert_axis(1), &b)
    })
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name<'a>(device: &Device, x: impl Into<View<'a>>, axes: &[usize]) -> Result<SharedTensor> {
            Call::new(stringify!($name), [x.into()]).with(axes).run(device, |graph, [x]| {
                expect_axes(axes, x.rank())?;
                Ok(graph.reduce(Reduction::$op, &x, axes)?.permute((0..x.rank()).filter(|axis| !axes.contains(axis))))
            })
        }
    )*};
}

reductions! {
    /// The sum over `axes`, which the result does not have.
    sum => Sum,
    /// The mean over `axes`, which the result does not have.
    mean => Mean,
    /// The largest element over `axes`, which the result does not have.
    max => Max,
    /// The smallest element over `axes`, which the result does not have.
    min => Min,
}

/// A copy of the elements in another shape. [`SharedTensor::reshape`] needs no copy.
pub fn reshape<'a>(device: &Device, x: impl Into<View<'a>>, shape: &[usize]) -> Result<SharedTensor> {
    Call::new("reshape", [x.into()]).with(shape).run(device, |graph, [x]| {
        byte_size(x.dtype(), shape)?;
        graph.reshape(&x, &shape.iter().map(|&size| Dim::from(size)).collect::<Vec<_>>())
    })
}

/// A copy with the axes in `order`. [`View::transpose`] needs no copy.
pub fn transpose<'a>(device: &Device, x: impl Into<View<'a>>, order: &[usize]) -> Result<SharedTensor> {
    Call::new("transpose", [x.into().transpose(order).context(|| "transpose")?]).run(device, |_, [x]| Ok(x))
}
