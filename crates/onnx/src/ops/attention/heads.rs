//! Splitting features into heads, and appending heads to a KV cache.

use tenstow_compiler::Tensor;
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;

/// Views `[B, L, H * D]` as `[B, H, L, D]`. A tensor of rank 4 is already split, and is returned as it is.
pub(crate) fn split_heads(node: &mut Node<'_, '_>, x: &Tensor, heads: i64) -> Result<Tensor> {
    let [batch, length, width] = x.shape() else {
        ensure!(x.rank() == 4, InvalidModel, "expected heads in a tensor of rank 3 or 4, not {}", x.rank());
        return Ok(x.clone());
    };
    ensure!((1..1 << 20).contains(&heads), InvalidModel, "it has {heads} heads");
    let shape = [batch.clone(), length.clone(), Dim::of(heads), width.floor_div(&Dim::of(heads))];
    Ok(node.graph.reshape(x, &shape)?.move_axis(2, 1))
}

/// Reverses [`split_heads`]: `[B, H, L, D]` becomes `[B, L, H * D]`, unless `like` has rank 4. The result has the type
/// of `like`.
pub(crate) fn join_heads(node: &mut Node<'_, '_>, heads: &Tensor, like: &Tensor) -> Result<Tensor> {
    let joined = if like.rank() == 4 { heads.clone() } else { node.graph.flatten_from(&heads.move_axis(1, 2), 2)? };
    node.graph.cast(&joined, like.dtype())
}

/// Appends `new` to the KV cache in input `index`, or returns `new` alone if that input is left out.
pub(crate) fn append_to_past(node: &mut Node<'_, '_>, index: usize, new: Tensor) -> Result<Tensor> {
    match node.optional(index)? {
        Some(past) => {
            ensure!(past.rank() == 4, InvalidModel, "a cache must have rank 4, not {}", past.rank());
            node.graph.concat(&[past, new], 2)
        }
        None => Ok(new),
    }
}

/// Splits the last axis of `x` into queries, keys and values of the given `sizes`.
pub(crate) fn split_qkv(node: &mut Node<'_, '_>, x: &Tensor, sizes: [Dim; 3]) -> Result<[Tensor; 3]> {
    let Some(whole) = x.shape().last() else { bail!(InvalidModel, "a scalar holds no queries, keys and values") };
    let (starts, least) =
        ([Dim::ZERO, sizes[0].clone(), &sizes[0] + &sizes[1]], sizes[0].at_most(&sizes[1]).at_most(&sizes[2]));
    node.graph.require_at_least(&least, &Dim::ZERO, "a part would have size {}, which is less than {}")?;
    node.graph.require_equal(
        whole,
        &(&starts[2] + &sizes[2]),
        "it has {} features, but queries, keys and values need {}",
    )?;
    Ok([0, 1, 2].map(|part| x.narrow(x.rank() - 1, &starts[part], &sizes[part])))
}
