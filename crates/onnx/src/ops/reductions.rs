//! Operators that combine elements along axes.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use super::axes::{Axes, along_axis, either};
use super::{Operator, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("ArgMax", |call| arg(call, Reduction::ArgMax)),
    one("ArgMin", |call| arg(call, Reduction::ArgMin)),
    one("CumProd", |call| cumulative(call, Reduction::Product)).since(26),
    one("CumSum", |call| cumulative(call, Reduction::Sum)).since(11),
    one("LogCumSumExp", |call| cumulative(call, Reduction::LogSumExp)).since(29),
    one("ReduceL1", |call| {
        reduce(call, |call, x, axes| call.graph.unary(Unary::Abs, x).and_then(|x| sum(call, &x, axes)))
    }),
    one("ReduceL2", |call| reduce(call, euclidean_norm)),
    one("ReduceLogSum", |call| reduce(call, log_sum)),
    one("ReduceLogSumExp", |call| reduce(call, log_sum_exp)),
    one("ReduceMax", |call| reduce(call, |call, x, axes| call.graph.reduce(Reduction::Max, x, axes))),
    one("ReduceMean", |call| reduce(call, mean)),
    one("ReduceMin", |call| reduce(call, |call, x, axes| call.graph.reduce(Reduction::Min, x, axes))),
    one("ReduceProd", |call| reduce(call, product)),
    one("ReduceSum", |call| reduce(call, sum)),
    one("ReduceSumSquare", |call| reduce(call, sum_of_squares)),
];

/// Handles the axes and `keepdims` around `combine`, which keeps the axes that it reduces.
fn reduce(
    call: &mut Call<'_, '_>,
    combine: fn(&mut Call<'_, '_>, &Tensor, &[usize]) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = call.input(0)?;
    let given = Axes::listed(call, 1, x.rank())?.filter(|axes| axes.len() > 0);
    let axes = given.unwrap_or_else(|| Axes::first(if call.flag("noop_with_empty_axes") { 0 } else { x.rank() }));
    let wide = call.graph.widen_half(&x)?;
    let result = match axes.fixed() {
        Some(axes) => combine(call, &wide, &axes)?,
        // Each axis becomes one that stays and one that goes, either of which has size 1.
        None => {
            let split = x.shape().iter().enumerate().rev().fold(wide, |split, (axis, size)| {
                let [stays, goes] =
                    [(&Dim::ONE, size), (size, &Dim::ONE)].map(|(yes, no)| either(&axes.has(axis), yes, no));
                split.split_axis(axis, &stays.at_least(&Dim::ZERO), &goes.at_least(&Dim::ZERO))
            });
            let odd: Vec<_> = (1..2 * x.rank()).step_by(2).collect();
            combine(call, &split, &odd)?.permute((0..2 * x.rank()).step_by(2))
        }
    };
    let result = call.graph.cast(&result, x.dtype())?;
    if call.int("keepdims", 1) == 0 { axes.remove_from(call, &result) } else { Ok(result) }
}

/// `x` as floats.
fn real(call: &mut Call<'_, '_>, x: &Tensor) -> Result<Tensor> {
    call.graph.cast(x, if x.dtype().is_float() { x.dtype() } else { DType::F64 })
}

fn sum(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    call.graph.reduce(Reduction::Sum, x, axes)
}

fn sum_of_squares(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let squares = call.graph.binary(Binary::Mul, x, x)?;
    sum(call, &squares, axes)
}

fn product(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    // In `float32`, one part of a long product can overflow while another vanishes.
    let wide = call.graph.cast(x, if x.dtype().is_float() { DType::F64 } else { x.dtype() })?;
    call.graph.reduce(Reduction::Product, &wide, axes)
}

fn mean(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    if !matches!(x.dtype(), DType::I64 | DType::U64) {
        return call.graph.reduce(Reduction::Mean, x, axes);
    }
    // No wider type can hold the sum. The high halves give a close guess, and the wrapped sum then corrects it.
    let count = Dim::product(axes.iter().map(|&axis| &x.shape()[axis])).at_least(&Dim::ONE);
    let highs = call.graph.eval(x.combine(Binary::ShiftRight, 32)).and_then(|highs| sum(call, &highs, axes))?;
    let guess = (highs / &count).combine(Binary::ShiftLeft, 32);
    let excess = (sum(call, x, axes)? - &guess * &count).to(DType::I64);
    let rest = excess.combine(Binary::Mod, &count);
    let floor = guess + ((excess - &rest) / &count).to(x.dtype());
    call.graph.eval(&floor + (floor.below(0) & rest.above(0)).to(x.dtype()))
}

fn euclidean_norm(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let x = real(call, x)?;
    let [least, most] = [Reduction::Min, Reduction::Max].map(|op| call.graph.reduce(op, &x, axes));
    // A power of two keeps the squares of extreme elements in range, and changes no other result.
    let (largest, edge) = (most?.at_least(-least?), 2f64.powi(if x.dtype() == DType::F64 { 300 } else { 40 }));
    let factor = largest.above(edge).choose(edge.powi(-2), largest.below(1.0 / edge).choose(edge.powi(2), 1));
    let factor = call.graph.eval(factor.to(x.dtype()))?;
    let total = call.graph.eval(x * &factor).and_then(|scaled| sum_of_squares(call, &scaled, axes))?;
    call.graph.eval(total.apply(Unary::Sqrt) / factor)
}

fn log_sum(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let total = real(call, x).and_then(|x| sum(call, &x, axes))?;
    call.graph.unary(Unary::Log, &total)
}

fn log_sum_exp(call: &mut Call<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let x = &real(call, x)?;
    let most = call.graph.reduce(Reduction::Max, x, axes)?;
    // An infinite shift would turn the answer into NaN.
    let (size, zero) = (call.graph.unary(Unary::Abs, &most)?, call.graph.scalar(x.dtype(), 0.0)?);
    let is_finite = call.graph.binary_with(Binary::Less, &size, f64::INFINITY)?;
    let shift = call.graph.select(&is_finite, &most, &zero)?;
    let shifted = call.graph.binary(Binary::Sub, x, &shift)?;
    let weights = call.graph.unary(Unary::Exp, &shifted)?;
    let total = sum(call, &weights, axes)?;
    let log_total = call.graph.unary(Unary::Log, &total)?;
    call.graph.binary(Binary::Add, &log_total, &shift)
}

fn arg(call: &mut Call<'_, '_>, op: Reduction) -> Result<Tensor> {
    let x = call.input(0)?;
    let axis = call.axis(0, x.rank())?;
    let index = if call.flag("select_last_index") {
        let (size, last) = (&x.shape()[axis], &x.shape()[axis] - 1);
        let reversed = call.graph.slice(&x, axis, &last, size, -1)?;
        let (from_end, last) =
            (call.graph.reduce(op, &reversed, &[axis])?, call.graph.tensor_of_dims(&[last], &[], DType::I64)?);
        call.graph.binary(Binary::Sub, &last, &from_end)?
    } else {
        call.graph.reduce(op, &x, &[axis])?
    };
    Ok(if call.int("keepdims", 1) == 0 { index.remove_axis(axis) } else { index })
}

fn cumulative(call: &mut Call<'_, '_>, op: Reduction) -> Result<Tensor> {
    let x = call.input(0)?;
    let axis = if op == Reduction::LogSumExp { Dim::of(call.int("axis", 0)) } else { call.dim(1)? };
    along_axis(call, (&x, x.rank()), vec![axis], |call, x, axis| {
        call.graph.cumulative(op, x, axis, call.flag("exclusive"), call.flag("reverse"))
    })
}
