//! Operators that combine elements along axes.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::{Binary, Reduction, Unary};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use crate::lower::dynamic_axes::{Axes, along_axis, either};
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("ArgMax", |node| arg(node, Reduction::ArgMax)),
    one("ArgMin", |node| arg(node, Reduction::ArgMin)),
    one("CumProd", |node| cumulative(node, Reduction::Product)).since(26),
    one("CumSum", |node| cumulative(node, Reduction::Sum)).since(11),
    one("LogCumSumExp", |node| cumulative(node, Reduction::LogSumExp)).since(29),
    one("ReduceL1", |node| reduce(node, sum_of_sizes)),
    one("ReduceL2", |node| reduce(node, euclidean_norm)),
    one("ReduceLogSum", |node| reduce(node, log_sum)),
    one("ReduceLogSumExp", |node| reduce(node, log_sum_exp)),
    one("ReduceMax", |node| reduce(node, |node, x, axes| node.graph.reduce(Reduction::Max, x, axes))),
    one("ReduceMean", |node| reduce(node, mean)),
    one("ReduceMin", |node| reduce(node, |node, x, axes| node.graph.reduce(Reduction::Min, x, axes))),
    one("ReduceProd", |node| reduce(node, product)),
    one("ReduceSum", |node| reduce(node, sum)),
    one("ReduceSumSquare", |node| reduce(node, sum_of_squares)),
];

/// Lowers a `Reduce` operator: handles its axes and `keepdims` around `combine`, which leaves each reduced axis with
/// size 1.
fn reduce(
    node: &mut Node<'_, '_>,
    combine: fn(&mut Node<'_, '_>, &Tensor, &[usize]) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = node.input(0)?;
    let keeps_axes = node.int("keepdims", 1) != 0;
    node.fix_len_by_rank(1, |rank| x.rank().checked_sub(rank).filter(|_| !keeps_axes))?;
    node.fix_len_by_slices(1)?;
    let given = match keeps_axes && node.has_open_len(1) {
        true => Some(Axes::of_any_number(node, 1, x.rank(), !node.flag("noop_with_empty_axes"))?),
        false => Axes::listed_as_set(node, 1, x.rank())?,
    };
    let axes = given.unwrap_or_else(|| Axes::first(if node.flag("noop_with_empty_axes") { 0 } else { x.rank() }));
    let wide = node.graph.widen_half(&x)?;
    let result = match axes.fixed() {
        Some(axes) => combine(node, &wide, &axes)?,
        // With run-time axes, each axis is split into a kept axis and a reduced axis, one of which has size 1.
        None => {
            let split = x.shape().iter().enumerate().rev().fold(wide, |split, (axis, size)| {
                let [stays, goes] =
                    [(&Dim::ONE, size), (size, &Dim::ONE)].map(|(yes, no)| either(&axes.has(axis), yes, no));
                split.split_axis(axis, &stays.at_least(&Dim::ZERO), &goes.at_least(&Dim::ZERO))
            });
            let odd: Vec<_> = (1..2 * x.rank()).step_by(2).collect();
            combine(node, &split, &odd)?.permute((0..2 * x.rank()).step_by(2))
        }
    };
    let result = node.graph.cast(&result, x.dtype())?;
    if keeps_axes { Ok(result) } else { axes.remove_from(node, &result) }
}

/// Casts integers to `float64`, and leaves floats as they are.
fn real(node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
    node.graph.cast(x, if x.dtype().is_float() { x.dtype() } else { DType::F64 })
}

fn sum(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    node.graph.reduce(Reduction::Sum, x, axes)
}

fn sum_of_sizes(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    if x.dtype() == DType::F32 {
        return node.graph.reduce(Reduction::L1Norm, x, axes);
    }
    node.graph.unary(Unary::Abs, x).and_then(|sizes| sum(node, &sizes, axes))
}

fn sum_of_squares(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    if x.dtype() == DType::F32 {
        return node.graph.reduce(Reduction::SumOfSquares, x, axes);
    }
    let squares = node.graph.binary(Binary::Mul, x, x)?;
    sum(node, &squares, axes)
}

fn product(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    // In `float32`, one part of a long product can overflow while another vanishes.
    let wide = node.graph.cast(x, if x.dtype().is_float() { DType::F64 } else { x.dtype() })?;
    node.graph.reduce(Reduction::Product, &wide, axes)
}

fn mean(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    if !matches!(x.dtype(), DType::I64 | DType::U64) {
        return node.graph.reduce(Reduction::Mean, x, axes);
    }
    // No wider type can hold the sum. The high halves give a close guess, and the wrapped sum then corrects it.
    let count = Dim::product(axes.iter().map(|&axis| &x.shape()[axis])).at_least(&Dim::ONE);
    let highs = node.graph.eval(x.combine(Binary::ShiftRight, 32)).and_then(|highs| sum(node, &highs, axes))?;
    let guess = (highs / &count).combine(Binary::ShiftLeft, 32);
    let excess = (sum(node, x, axes)? - &guess * &count).to(DType::I64);
    let rest = excess.combine(Binary::Mod, &count);
    let floor = guess + ((excess - &rest) / &count).to(x.dtype());
    node.graph.eval(&floor + (floor.below(0) & rest.above(0)).to(x.dtype()))
}

fn euclidean_norm(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    if x.dtype() == DType::F32 {
        return node.graph.reduce(Reduction::L2Norm, x, axes);
    }
    let x = real(node, x)?;
    let [least, most] = [Reduction::Min, Reduction::Max].map(|op| node.graph.reduce(op, &x, axes));
    // A power of two keeps the squares of extreme elements in range, and changes no other result.
    let (largest, edge) = (most?.at_least(-least?), 2f64.powi(300));
    let factor = largest.above(edge).choose(edge.powi(-2), largest.below(1.0 / edge).choose(edge.powi(2), 1));
    let factor = node.graph.eval(factor.to(x.dtype()))?;
    let total = node.graph.eval(x * &factor).and_then(|scaled| sum_of_squares(node, &scaled, axes))?;
    node.graph.eval(total.apply(Unary::Sqrt) / factor)
}

fn log_sum(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let total = real(node, x).and_then(|x| sum(node, &x, axes))?;
    node.graph.unary(Unary::Log, &total)
}

fn log_sum_exp(node: &mut Node<'_, '_>, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let x = &real(node, x)?;
    let most = node.graph.reduce(Reduction::Max, x, axes)?;
    // An infinite shift would turn the answer into NaN.
    let (size, zero) = (node.graph.unary(Unary::Abs, &most)?, node.graph.scalar(x.dtype(), 0.0)?);
    let is_finite = node.graph.binary_with(Binary::Less, &size, f64::INFINITY)?;
    let shift = node.graph.select(&is_finite, &most, &zero)?;
    let shifted = node.graph.binary(Binary::Sub, x, &shift)?;
    let weights = node.graph.unary(Unary::Exp, &shifted)?;
    let total = sum(node, &weights, axes)?;
    let log_total = node.graph.unary(Unary::Log, &total)?;
    node.graph.binary(Binary::Add, &log_total, &shift)
}

fn arg(node: &mut Node<'_, '_>, op: Reduction) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = node.axis(0, x.rank())?;
    let index = if node.flag("select_last_index") {
        let (size, last) = (&x.shape()[axis], &x.shape()[axis] - 1);
        let reversed = node.graph.slice(&x, axis, &last, size, -1)?;
        let (from_end, last) =
            (node.graph.reduce(op, &reversed, &[axis])?, node.graph.tensor_of_dims(&[last], &[], DType::I64)?);
        node.graph.binary(Binary::Sub, &last, &from_end)?
    } else {
        node.graph.reduce(op, &x, &[axis])?
    };
    Ok(if node.int("keepdims", 1) == 0 { index.remove_axis(axis) } else { index })
}

fn cumulative(node: &mut Node<'_, '_>, op: Reduction) -> Result<Tensor> {
    let x = node.input(0)?;
    let axis = if op == Reduction::LogSumExp { Dim::of(node.int("axis", 0)) } else { node.dim(1)? };
    along_axis(node, &x, x.rank(), vec![axis], |node, x, axis| {
        node.graph.cumulative(op, x, axis, node.flag("exclusive"), node.flag("reverse"))
    })
}
