//! BLAS's routines, on floats. All but `gemm` take tensors of any shape as vectors.
//!
//! A result that is one number is a tensor of rank 0, so that it stays on its device. A tensor that is both read
//! and written is updated where it lies, in pinned memory too; one that is only written is written in the device's own memory.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result, WithContext, ensure, text};

use super::call::{Argument, Call};
use super::define::operations;
use super::number::Number;
use super::view::{View, expect_floats};
use crate::{Device, SharedTensor};

fn over_all(graph: &mut Builder<'_>, op: Reduction, x: &Tensor) -> Result<Tensor> {
    Ok(graph.reduce(op, x, &(0..x.rank()).collect::<Vec<_>>())?.permute([]))
}

/// Casts `x`, which must hold floats, to the type that sums and products are computed in.
fn to_compute_type(graph: &mut Builder<'_>, x: &Tensor) -> Result<Tensor> {
    expect_floats(x.dtype())?;
    graph.widen_half(x)
}

fn expect_alike(x: &View<'_>, y: &View<'_>) -> Result<()> {
    let describe = |view: &View<'_>| format!("{} {}", view.tensor.dtype(), text::shape(view.shape()));
    let alike = x.shape() == y.shape() && x.tensor.dtype() == y.tensor.dtype();
    ensure!(
        alike,
        InvalidInput,
        "expected two tensors of one type and shape, but got {} and {}",
        describe(x),
        describe(y)
    );
    Ok(())
}

fn factor(dtype: DType, value: f64) -> Argument<'static> {
    Argument::Number(Number::factor(dtype, value))
}

operations! {
    in "blas::";

    /// The sum of the absolute values of `x`.
    #[errors = "`x` does not hold floats"]
    #[example(x = [3.0f32, -4.0] as [2]; (&x) -> f32 [7.0] as [])]
    fn asum, asum_into(call, x: impl Into<View<'a>>) {
        call.on([&x.into()], |graph, [x]| {
            let sizes = to_compute_type(graph, &x).and_then(|x| graph.unary(Unary::Abs, &x))?;
            over_all(graph, Reduction::Sum, &sizes).and_then(|sum| graph.cast(&sum, x.dtype()))
        })
    }

    /// The sum of the products of the elements of `x` and `y`.
    #[errors = "the operands are not floats of one type and shape"]
    #[example(x = [3.0f32, -4.0] as [2], y = [10.0f32, 1.0] as [2]; (&x, &y) -> f32 [26.0] as [])]
    fn dot, dot_into(call, x: impl Into<View<'a>>, y: impl Into<View<'a>>) {
        let (x, y) = (x.into(), y.into());
        expect_alike(&x, &y)?;
        call.on([&x, &y], |graph, [x, y]| {
            let (a, b) = (to_compute_type(graph, &x)?, to_compute_type(graph, &y)?);
            let products = graph.binary(Binary::Mul, &a, &b)?;
            over_all(graph, Reduction::Sum, &products).and_then(|sum| graph.cast(&sum, x.dtype()))
        })
    }

    /// The Euclidean norm of `x`. It neither overflows nor underflows unless the result does.
    #[errors = "`x` does not hold floats"]
    #[example(x = [3.0f32, -4.0] as [2]; (&x) -> f32 [5.0] as [])]
    fn nrm2, nrm2_into(call, x: impl Into<View<'a>>) {
        call.on([&x.into()], |graph, [x]| {
            let sizes = to_compute_type(graph, &x).and_then(|x| graph.unary(Unary::Abs, &x))?;
            // Dividing by the largest element keeps the squares in range.
            // The bounds keep that divisor finite and above 0.
            let range = if x.dtype() == DType::F64 {
                [f64::MIN_POSITIVE, f64::MAX]
            } else {
                [f32::MIN_POSITIVE, f32::MAX].map(f64::from)
            };
            let largest = over_all(graph, Reduction::Max, &sizes)?;
            let scale = graph
                .binary_with(Binary::Max, &largest, range[0])
                .and_then(|scale| graph.binary_with(Binary::Min, &scale, range[1]))?;
            let scaled = graph.binary(Binary::Div, &sizes, &scale)?;
            let squares = graph.binary(Binary::Mul, &scaled, &scaled)?;
            let root = over_all(graph, Reduction::Sum, &squares).and_then(|sum| graph.unary(Unary::Sqrt, &sum))?;
            graph.binary(Binary::Mul, &root, &scale).and_then(|norm| graph.cast(&norm, x.dtype()))
        })
    }
}

/// `y = alpha * x + y`.
///
/// # Errors
///
/// It fails if the operands are not floats of one type and shape, and [as any operation may](crate::ops#errors).
///
/// # Examples
///
/// ```
/// use tenstow::{Device, SharedTensor, ops::blas};
///
/// let cpu = Device::cpu();
/// let x = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0], &[2])?;
/// let mut y = SharedTensor::from_slice(&cpu, &[10.0f32, 20.0], &[2])?;
/// blas::axpy(&cpu, 2.0, &x, &mut y)?;
/// assert_eq!(y.read(&cpu)?.as_slice::<f32>()?, [12.0, 24.0]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn axpy<'a>(device: &Device, alpha: f64, x: impl Into<View<'a>>, y: &mut SharedTensor) -> Result<()> {
    let (x, alpha) = (x.into(), factor(y.dtype(), alpha));
    expect_alike(&x, &y.view()).context(|| "axpy")?;
    Call::make("axpy", device, [y.into()], |call| {
        call.run([Argument::View(&x), Argument::Result, alpha], |graph, [x, y, alpha]| {
            let scaled = to_compute_type(graph, &x).and_then(|x| graph.binary(Binary::Mul, &x, &alpha))?;
            let before = to_compute_type(graph, &y)?;
            graph.binary(Binary::Add, &scaled, &before).and_then(|sum| graph.cast(&sum, y.dtype()))
        })
    })
}

/// `x = alpha * x`.
///
/// # Errors
///
/// It fails if `x` does not hold floats, and [as any operation may](crate::ops#errors).
///
/// # Examples
///
/// ```
/// use tenstow::{Device, SharedTensor, ops::blas};
///
/// let cpu = Device::cpu();
/// let mut x = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0], &[2])?;
/// blas::scal(&cpu, 3.0, &mut x)?;
/// assert_eq!(x.read(&cpu)?.as_slice::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn scal(device: &Device, alpha: f64, x: &mut SharedTensor) -> Result<()> {
    let alpha = factor(x.dtype(), alpha);
    Call::make("scal", device, [x.into()], |call| {
        call.run([Argument::Result, alpha], |graph, [x, alpha]| {
            let scaled = to_compute_type(graph, &x).and_then(|x| graph.binary(Binary::Mul, &x, &alpha))?;
            graph.cast(&scaled, x.dtype())
        })
    })
}

/// `y = x`, for any type. `y` needs no data beforehand.
///
/// # Errors
///
/// It fails if the operands differ in type or shape, and [as any operation may](crate::ops#errors).
///
/// # Examples
///
/// ```
/// use tenstow::{Device, SharedTensor, ops::blas};
///
/// let cpu = Device::cpu();
/// let x = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0], &[2])?;
/// let mut y = SharedTensor::new(x.dtype(), x.shape());
/// blas::copy(&cpu, x.view().slice(0, .., -1)?, &mut y)?;
/// assert_eq!(y.read(&cpu)?.as_slice::<f32>()?, [2.0, 1.0]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn copy<'a>(device: &Device, x: impl Into<View<'a>>, y: &mut SharedTensor) -> Result<()> {
    let x = x.into();
    expect_alike(&x, &y.view()).context(|| "copy")?;
    Call::make("copy", device, [y.into()], |call| call.on([&x], |_, [x]| Ok(x)))
}

/// Exchanges the contents of `x` and `y`, of any type. They exchange their copies, so no element moves.
///
/// # Errors
///
/// It fails if the operands differ in type or shape.
///
/// # Examples
///
/// ```
/// use tenstow::{Device, SharedTensor, ops::blas};
///
/// let cpu = Device::cpu();
/// let mut x = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0], &[2])?;
/// let mut y = SharedTensor::from_slice(&cpu, &[10.0f32, 20.0], &[2])?;
/// blas::swap(&mut x, &mut y)?;
/// assert_eq!(x.read(&cpu)?.as_slice::<f32>()?, [10.0, 20.0]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn swap(x: &mut SharedTensor, y: &mut SharedTensor) -> Result<()> {
    expect_alike(&x.view(), &y.view()).context(|| "swap").map(|()| std::mem::swap(x, y))
}

/// `c = alpha * a * b + beta * c`, for matrices; transpose `a` or `b` with a [`View`]. If `beta` is zero, `c` is not
/// read and needs no data.
///
/// # Errors
///
/// It fails if the operands are not floats of one type with shapes `[m, k]`, `[k, n]` and `[m, n]`, and
/// [as any operation may](crate::ops#errors).
///
/// # Examples
///
/// ```
/// use tenstow::{Device, SharedTensor, ops::blas};
///
/// let cpu = Device::cpu();
/// let a = SharedTensor::from_slice(&cpu, &[1.0f32, 2.0], &[1, 2])?;
/// let mut c = SharedTensor::from_slice(&cpu, &[100.0f32], &[1, 1])?;
/// blas::gemm(&cpu, 2.0, &a, a.view().transpose(&[1, 0])?, 1.0, &mut c)?;
/// assert_eq!(c.read(&cpu)?.as_slice::<f32>()?, [110.0]);
/// # Ok::<(), tenstow::Error>(())
/// ```
pub fn gemm<'a>(
    device: &Device,
    alpha: f64,
    a: impl Into<View<'a>>,
    b: impl Into<View<'a>>,
    beta: f64,
    c: &mut SharedTensor,
) -> Result<()> {
    let (a, b, dtype) = (a.into(), b.into(), c.dtype());
    let shapes = [a.shape(), b.shape(), c.shape()];
    let fits = matches!(shapes, [[m, k], [depth, n], [rows, columns]] if (m, k, n) == (rows, depth, columns));
    ensure!(
        fits,
        InvalidInput,
        "gemm: expected shapes [m, k], [k, n] and [m, n], but got {}",
        text::list(shapes.map(text::shape))
    );
    let dtypes = [a.tensor.dtype(), b.tensor.dtype(), dtype];
    ensure!(dtypes == [dtype; 3], InvalidInput, "gemm: expected one type, but got {}", text::list(dtypes));

    let scaled_product = |graph: &mut Builder<'_>, [a, b, alpha]: [Tensor; 3]| {
        let (a, b) = (to_compute_type(graph, &a)?, to_compute_type(graph, &b)?);
        graph.matmul(&a, &b).and_then(|product| graph.binary(Binary::Mul, &product, &alpha))
    };
    let (a, b, alpha) = (Argument::View(&a), Argument::View(&b), factor(dtype, alpha));
    Call::make("gemm", device, [c.into()], |call| {
        if beta == 0.0 {
            return call.run([a, b, alpha], |graph, inputs| {
                scaled_product(graph, inputs).and_then(|product| graph.cast(&product, dtype))
            });
        }
        call.run([a, b, alpha, factor(dtype, beta), Argument::Result], |graph, [a, b, alpha, beta, c]| {
            let product = scaled_product(graph, [a, b, alpha])?;
            let before = to_compute_type(graph, &c).and_then(|c| graph.binary(Binary::Mul, &c, &beta))?;
            graph.binary(Binary::Add, &product, &before).and_then(|sum| graph.cast(&sum, dtype))
        })
    })
}
