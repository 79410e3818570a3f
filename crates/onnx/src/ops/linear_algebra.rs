//! Determinants, inverses and distances.

use tenstow_compiler::{Arithmetic, Builder, Formula, Iteration, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("CDist", distances).microsoft(),
    one("Det", |node| node.input(0).and_then(|x| node.graph.determinant(&x))).since(11).on_host(),
    one("Inverse", inverse).microsoft(),
];

/// The Euclidean distance, or its square, from each row of one matrix to each row of another. It comes from their
/// product, so that no difference of two rows is held.
fn distances(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [a, b] = node.first()?;
    ensure!((a.rank(), b.rank()) == (2, 2), InvalidModel, "it needs matrices, not ranks {} and {}", a.rank(), b.rank());
    let squares = squared_distances(node.graph, &a, &b)?;
    node.graph.eval(match node.string("metric", "sqeuclidean") {
        "sqeuclidean" => squares,
        "euclidean" => squares.apply(Unary::Sqrt),
        other => bail!(Unsupported, "the metric '{other}' is not supported"),
    })
}

/// The squared distance from each row of the matrix `a` to each row of `b`.
pub(super) fn squared_distances(graph: &mut Builder<'_>, a: &Tensor, b: &Tensor) -> Result<Formula> {
    let products = graph.matmul(a, &b.permute([1, 0]))?;
    let [rows, columns] = [a, b].map(|x| graph.eval(x * x).and_then(|all| graph.reduce(Reduction::Sum, &all, &[1])));
    Ok((products * -2.0 + rows? + columns?.permute([1, 0])).at_least(0))
}

/// Inverts each matrix by Gauss-Jordan elimination, in a loop over its columns.
fn inverse(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    let Some((batch, [rows, columns])) = x.shape().split_last_chunk() else {
        bail!(InvalidModel, "its input must have rank 2 or more, not {}", x.rank());
    };
    ensure!(x.dtype().is_float(), InvalidModel, "it needs floats, not {}", x.dtype());
    let graph = &mut *node.graph;
    let side = graph.require_equal(rows, columns, "a matrix of {} rows and {} columns is not square")?;
    let shape = [Dim::product(batch), side.clone(), side.clone()];
    let matrices = graph.widen_half(&x).and_then(|wide| graph.reshape(&wide, &shape))?;
    let identity =
        graph.iota(&side).and_then(|all| graph.eval(all.insert_axis(1).equals(&all).to(matrices.dtype())))?;
    let both = graph.broadcast_to(&identity, &shape).and_then(|identity| graph.concat(&[matrices, identity], 2))?;
    let (reduced, _) = graph.repeat(&[both], &side, &Dim::ONE, |graph, column, state| {
        Ok(Iteration { state: vec![eliminate(graph, &state[0], column)?], rows: Vec::new(), proceeds: Dim::ONE })
    })?;
    graph.reshape(&reduced[0].narrow(2, &side, &side), x.shape()).and_then(|inverses| graph.cast(&inverses, x.dtype()))
}

/// Makes the scalar `column` of each of `matrices` that of the identity. The pivot is its largest element from the
/// diagonal down.
fn eliminate(graph: &mut Builder<'_>, matrices: &Tensor, column: &Tensor) -> Result<Tensor> {
    let (rows, at) = (graph.iota(&matrices.shape()[1])?.along(1, 3), column.insert_axis(0));
    let elements = graph.gather(matrices, &at, 2)?;
    let sizes = graph.eval(rows.below(column).choose(-1, elements.apply(Unary::Abs)))?;
    let best = graph.reduce(Reduction::ArgMax, &sizes, &[1])?;
    let (pivot_row, old_row) = (graph.gather_tuples(matrices, &best, 1)?, graph.gather(matrices, &at, 1)?);
    let unit_row = graph.gather(&pivot_row, &at, 2).and_then(|pivot| graph.eval(pivot_row / pivot))?;
    let swapped = graph.eval(rows.equals(best).choose(old_row, matrices))?;
    let factors = graph.gather(&swapped, &at, 2)?;
    graph.eval(rows.equals(column).choose(&unit_row, swapped - factors * &unit_row))
}
