//! ONNX Runtime's own `RotaryEmbedding`.

use tenstow_compiler::Tensor;
use tenstow_core::{Result, bail};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};
use crate::ops::attention::heads::{join_heads, split_heads};
use crate::ops::rotary::{rotate, rotated_pairs};

pub(crate) const OPERATORS: &[Operator] =
    &[one("RotaryEmbedding", rotary_embedding).microsoft().limits("No packed batches")];

/// Gathers the rows at `positions` from the tables of cosines and sines, which are inputs `first` and `first + 1`. ONNX
/// Runtime reads a table as rows of just the pairs that it rotates, however wide the table is.
pub(super) fn packed_angles_at(node: &mut Node<'_, '_>, first: usize, positions: &Tensor) -> Result<[Tensor; 2]> {
    let [cosines, sines] = [first, first + 1].map(|input| {
        let table = node.input(input)?;
        let [rows, width] = table.shape() else {
            bail!(InvalidModel, "a cache of angles must have rank 2, not {}", table.rank());
        };
        let pairs = rotated_pairs(node, width)?;
        let used = node.graph.flatten_from(&table, 0)?.narrow(0, &Dim::ZERO, &(rows * &pairs));
        node.graph.gather(&used.split_axis(0, rows, &pairs), positions, 0)
    });
    Ok([cosines?, sines?])
}

fn rotary_embedding(node: &mut Node<'_, '_>) -> Result<Tensor> {
    node.refuse(&["is_packed_batching"], 4..)?;
    let [x, mut positions, cosines] = node.first()?;
    let heads = match (x.shape(), node.int("num_heads", 0), cosines.shape()) {
        ([batch, length, width], 0, [_, pairs]) => {
            let shape = [batch.clone(), length.clone(), width.floor_div(&(pairs * 2)), pairs * 2];
            node.graph.reshape(&x, &shape)?.move_axis(2, 1)
        }
        (_, count, _) => split_heads(node, &x, count)?,
    };
    // A single position is that of the first token.
    if positions.rank() < 2 {
        let (first, tokens) = (node.scalar(1)?, node.graph.iota(&heads.shape()[2])?);
        positions = node.graph.eval(tokens.insert_axis(0) + first)?;
    }
    let angles = packed_angles_at(node, 2, &positions)?;
    rotate(node, &heads, &angles, node.flag("interleaved")).and_then(|rotated| join_heads(node, &rotated, &x))
}
