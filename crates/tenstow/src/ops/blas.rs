//! BLAS's routines, on floats. All but `gemm` take tensors of any shape as vectors.
//!
//! A result that is one number is a tensor of rank 0, so that it stays on its device. A tensor that is both read
//! and written is updated where it lies, in pinned memory too; one that is only written is written in the device's own memory.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result, ensure, text};

use super::View;
use super::call::{Argument, Call};
use crate::{Device, SharedTensor};

fn over_all(graph: &mut Builder<'_>, op: Reduction, x: &Tensor) -> Result<Tensor> {
    Ok(graph.reduce(op, x, &(0..x.rank()).collect::<Vec<_>>())?.permute([]))
}

/// Casts `x`, which must hold floats, to the type that sums and products are computed in.
fn to_compute_type(graph: &mut Builder<'_>, x: &Tensor) -> Result<Tensor> {
    ensure!(x.dtype().is_float(), InvalidInput, "expected floats, but got {}", x.dtype());
    graph.widen_half(x)
}

fn expect_alike(name: &str, x: &View<'_>, y: &View<'_>) -> Result<()> {
    let describe = |view: &View<'_>| format!("{} {}", view.tensor.dtype(), text::shape(view.shape()));
    let alike = x.shape() == y.shape() && x.tensor.dtype() == y.tensor.dtype();
    ensure!(
        alike,
        InvalidInput,
        "{name}: expected two tensors of one type and shape, but got {} and {}",
        describe(x),
        describe(y)
    );
    Ok(())
}

/// The sum of the absolute values of `x`.
pub fn asum<'a>(device: &Device, x: impl Into<View<'a>>) -> Result<SharedTensor> {
    Call::new("asum", [x.into()]).run(device, |graph, [x]| {
        let sizes = to_compute_type(graph, &x).and_then(|x| graph.unary(Unary::Abs, &x))?;
        over_all(graph, Reduction::Sum, &sizes).and_then(|sum| graph.cast(&sum, x.dtype()))
    })
}

/// The sum of the products of the elements of `x` and `y`.
pub fn dot<'a>(device: &Device, x: impl Into<View<'a>>, y: impl Into<View<'a>>) -> Result<SharedTensor> {
    let (x, y) = (x.into(), y.into());
    expect_alike("dot", &x, &y)?;
    Call::new("dot", [x, y]).run(device, |graph, [x, y]| {
        let (a, b) = (to_compute_type(graph, &x)?, to_compute_type(graph, &y)?);
        let products = graph.binary(Binary::Mul, &a, &b)?;
        over_all(graph, Reduction::Sum, &products).and_then(|sum| graph.cast(&sum, x.dtype()))
    })
}

/// The Euclidean norm of `x`. It neither overflows nor underflows unless the result does.
pub fn nrm2<'a>(device: &Device, x: impl Into<View<'a>>) -> Result<SharedTensor> {
    Call::new("nrm2", [x.into()]).run(device, |graph, [x]| {
        let sizes = to_compute_type(graph, &x).and_then(|x| graph.unary(Unary::Abs, &x))?;
        // Dividing by the largest element keeps the squares in range. The bounds keep that divisor finite and above 0.
        let range = if x.dtype() == DType::F64 {
            [f64::MIN_POSITIVE, f64::MAX]
        } else {
            [f32::MIN_POSITIVE, f32::MAX].map(f64::from)
        };
        let largest = over_all(graph, Reduction::Max, &sizes)?;
        let scale = graph
            .binary_with(Binary::Max, &largest, range[0])
            .and_then(|scale| graph.binary_with(Binary::Min, &scale, range[1]))?;
        let squares =
            graph.binary(Binary::Div, &sizes, &scale).and_then(|scaled| graph.binary(Binary::Mul, &scaled, &scaled))?;
        let root = over_all(graph, Reduction::Sum, &squares).and_then(|sum| graph.unary(Unary::Sqrt, &sum))?;
        graph.binary(Binary::Mul, &root, &scale).and_then(|norm| graph.cast(&norm, x.dtype()))
    })
}

/// `y = alpha * x + y`.
pub fn axpy<'a>(device: &Device, alpha: f64, x: impl Into<View<'a>>, y: &mut SharedTensor) -> Result<()> {
    let x = x.into();
    expect_alike("axpy", &x, &y.view())?;
    Call::of("axpy", [Argument::View(x), Argument::Result, Argument::factor(y.dtype(), alpha)]).run_into(
        device,
        y,
        |graph, [x, y, alpha]| {
            let (scaled, before) = (
                to_compute_type(graph, &x).and_then(|x| graph.binary(Binary::Mul, &x, &alpha))?,
                to_compute_type(graph, &y)?,
            );
            graph.binary(Binary::Add, &scaled, &before).and_then(|sum| graph.cast(&sum, y.dtype()))
        },
    )
}

/// `x = alpha * x`.
pub fn scal(device: &Device, alpha: f64, x: &mut SharedTensor) -> Result<()> {
    Call::of("scal", [Argument::Result, Argument::factor(x.dtype(), alpha)]).run_into(device, x, |graph, [x, alpha]| {
        let scaled = to_compute_type(graph, &x).and_then(|x| graph.binary(Binary::Mul, &x, &alpha))?;
        graph.cast(&scaled, x.dtype())
    })
}

/// `y = x`, for any type. `y` needs no data beforehand.
pub fn copy<'a>(device: &Device, x: impl Into<View<'a>>, y: &mut SharedTensor) -> Result<()> {
    let x = x.into();
    expect_alike("copy", &x, &y.view())?;
    Call::new("copy", [x]).run_into(device, y, |_, [x]| Ok(x))
}

/// Exchanges the contents of `x` and `y`, of any type. They exchange their copies, so no element moves.
pub fn swap(x: &mut SharedTensor, y: &mut SharedTensor) -> Result<()> {
    expect_alike("swap", &x.view(), &y.view()).map(|()| std::mem::swap(x, y))
}

/// `c = alpha * a * b + beta * c`, for matrices; transpose `a` or `b` with a [`View`]. If `beta` is zero, `c` is not
/// read and needs no data.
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
    let (a, b, alpha) = (Argument::View(a), Argument::View(b), Argument::factor(dtype, alpha));
    if beta == 0.0 {
        let body = |graph: &mut Builder<'_>, inputs| {
            scaled_product(graph, inputs).and_then(|product| graph.cast(&product, dtype))
        };
        return Call::of("gemm", [a, b, alpha]).run_into(device, c, body);
    }
    Call::of("gemm", [a, b, alpha, Argument::factor(dtype, beta), Argument::Result]).run_into(
        device,
        c,
        |graph, [a, b, alpha, beta, c]| {
            let product = scaled_product(graph, [a, b, alpha])?;
            let before = to_compute_type(graph, &c).and_then(|c| graph.binary(Binary::Mul, &c, &beta))?;
            graph.binary(Binary::Add, &product, &before).and_then(|sum| graph.cast(&sum, dtype))
        },
    )
}
