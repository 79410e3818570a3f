//! The `Concat` operator, which skips an operand that is empty along its axis, whatever its other sizes are.
//!
//! Requiring two sizes to be equal teaches the compiler that they are, and KV caches and attention rest on that for
//! their batch and their heads. So inputs that need an operand skipped get a variant, and a program chooses as it
//! runs only where sizes depend on data.

use tenstow_compiler::Tensor;
use tenstow_core::Result;
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;

/// The most operands among which a size is chosen at run time. Each makes the size's expression deeper.
const MOST_CHOICES: usize = 16;

pub(super) fn concat(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.all().and_then(|parts| Ok(vec![join(node, parts)?]))
}

/// `parts`, of which there is at least one, joined along the node's axis.
pub(super) fn join(node: &mut Node<'_, '_>, mut parts: Vec<Tensor>) -> Result<Tensor> {
    let (rank, axis) = (parts[0].rank(), node.axis(0, parts[0].rank())?);
    if parts.iter().all(|part| part.rank() == rank) {
        let may_skip = !drop_misfits(node, &mut parts, axis)? && (axis == 0 || rank == 2);
        for other in (0..rank).filter(|&other| other != axis) {
            resize_empty_parts(node, &mut parts, [axis, other], may_skip)?;
        }
    }
    node.graph.concat(&parts, axis)
}

/// Leaves out the empty `parts`, in a variant for inputs at which the parts disagree about an axis other than `axis`.
/// Returns false if the inputs' shapes do not settle that.
fn drop_misfits(node: &mut Node<'_, '_>, parts: &mut Vec<Tensor>, axis: usize) -> Result<bool> {
    let others = |part: &Tensor| [&part.shape()[..axis], &part.shape()[axis + 1..]].concat();
    if parts.len() > MOST_CHOICES {
        return Ok(true);
    }
    let pairs = parts[1..].iter().flat_map(|part| others(part).into_iter().zip(others(&parts[0])));
    let agree = pairs.fold(Dim::ONE, |all, (a, b)| all.at_most(&a.equals(&b)));
    if agree.is(1) {
        return Ok(true);
    }
    let (mut kept, mut is_settled) = (Vec::new(), true);
    for part in &*parts {
        let is_kept = part.shape()[axis].at_most(&Dim::ONE).at_least(&agree);
        match node.graph.specialize(&(Dim::ONE - &is_kept)) {
            Some(true) => {
                let message =
                    "no variant of the model was compiled for these operands, but one that skips an empty one";
                node.graph.require_zero(&is_kept, message, &[])?;
            }
            decided => {
                is_settled &= decided.is_some();
                kept.push(part.clone());
            }
        }
    }
    parts.truncate(1);
    if !kept.is_empty() {
        *parts = kept;
    }
    Ok(is_settled)
}

/// Gives the `parts` that may be empty along `axis` the result's size along `other`, which they must have if they are not.
/// Unless it `may_skip` them as it runs, that is only those which always are.
fn resize_empty_parts(
    node: &mut Node<'_, '_>,
    parts: &mut [Tensor],
    [axis, other]: [usize; 2],
    may_skip: bool,
) -> Result<()> {
    // Each part's size, and a flag that is 1 where that counts.
    let claim = |part: &Tensor| match &part.shape()[axis] {
        length if may_skip || length.is(0) => (part.shape()[other].clone(), length.at_most(&Dim::ONE)),
        _ => (part.shape()[other].clone(), Dim::ONE),
    };
    let claims: Vec<_> = parts.iter().map(claim).collect();
    let Some(size) = common_size(&claims) else { return Ok(()) };
    for (part, (own, counts)) in parts.iter_mut().zip(claims).filter(|(_, (own, counts))| *own != size && !counts.is(1))
    {
        let message = format!("cannot join tensors whose axis {other} has sizes {{}} and {{}}");
        node.graph.require_zero(&((&own - &size) * counts), &message, &[size.clone(), own])?;
        *part = part.narrow(other, &Dim::ZERO, &size);
    }
    Ok(())
}

/// The size that the `claims` which count agree on, or the first if none counts. `None` if there are too many to choose from.
fn common_size(claims: &[(Dim, Dim)]) -> Option<Dim> {
    let possible: Vec<_> = claims.iter().filter(|(_, counts)| !counts.is(0)).collect();
    let (first, _) = possible.first().copied().unwrap_or(&claims[0]);
    // A fixed size wins over one that might not count, since later nodes may need it to be fixed.
    let sure = possible.iter().find(|(_, counts)| counts.is(1));
    match sure.or_else(|| possible.iter().find(|(size, _)| size.fixed().is_some())) {
        Some((size, _)) => Some(size.clone()),
        None if possible.iter().all(|(size, _)| size == first) => Some(first.clone()),
        None => (possible.len() <= MOST_CHOICES).then(|| {
            let any = possible.iter().fold(Dim::ZERO, |any, (_, counts)| any.at_least(counts));
            let unclaimed = ((Dim::ONE - any) * &claims[0].0).at_least(&Dim::ZERO);
            possible.iter().fold(unclaimed, |most, (size, counts)| most.at_least(&(size * counts)))
        }),
    }
}
