//! The `Reshape` operator. In its shape, 0 copies the input's size and -1 takes what is left, even where the shape is
//! computed.
//!
//! Allowing for 0 and -1 in a dynamic size makes it opaque to later proofs. So a shape that only regroups the input's
//! axes, as exporters write it, is taken at face value, and a run in which that would be wrong is refused.

use tenstow_compiler::Tensor;
use tenstow_core::{Result, error};
use tenstow_ir::dim::{Dim, Symbol};

use crate::lower::dynamic_axes::{either, is};
use crate::lower::node::Node;

pub(super) fn reshape(node: &mut Node<'_, '_>) -> Result<Vec<Tensor>> {
    node.fix_len_by_rank(1, Some)?;
    let (x, mut shape) = (node.input(0)?, node.dims(1)?);
    // `copied` holds the size that a 0 stands for on each axis.
    let mut copied = if node.flag("allowzero") { Vec::new() } else { x.shape().to_vec() };
    for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| size.is(0) && !node.flag("allowzero")) {
        *size =
            copied.get(axis).cloned().ok_or_else(|| error!(InvalidModel, "its input has no axis {axis} to copy"))?;
    }
    copied.resize(shape.len(), Dim::ZERO);
    let is_plain = |axis: usize| shape[axis].fixed().is_some() || x.shape().get(axis) == Some(&shape[axis]);
    let computed: Vec<usize> = (0..shape.len()).filter(|&axis| !is_plain(axis)).collect();
    let inferred = shape.iter().position(|size| size.is(-1));

    if computed.is_empty() || only_regroups(&x, &shape) {
        refuse_computed_zeros(node, &shape, &copied, &computed)?;
    } else {
        require_valid_sizes(node, &shape, &computed)?;
        shape = resolve_computed(node, &x, &shape, &copied, &computed);
    }
    if let Some(axis) = inferred {
        shape.remove(axis);
        shape.insert(axis, node.graph.remaining_size(&x, &shape));
    }
    Ok(vec![node.graph.reshape(&x, &shape)?])
}

/// Guesses whether `shape` only splits and merges the axes of `x`, by comparing their element counts for large, round
/// values of the symbols. This is a heuristic, not a proof.
fn only_regroups(x: &Tensor, shape: &[Dim]) -> bool {
    let given: Vec<Dim> = shape.iter().filter(|size| !size.is(-1)).cloned().collect();
    let has_inferred = given.len() < shape.len();
    let quotient = Dim::product(x.shape()).divide_exactly(&Dim::product(&given));
    if quotient.is_some_and(|quotient| has_inferred || quotient.is(1)) && given.iter().all(Dim::is_nonnegative) {
        return true;
    }
    // Each symbol gets its own prime, times a number that has many small divisors.
    let value_of = |symbol: Symbol| {
        let mut primes = (11..).filter(|number: &i64| (2..*number).all(|divisor| number % divisor != 0));
        6720 * primes.nth(symbol.index.index() % 32).expect("there is no last prime")
    };
    let samples = Dim::sample(x.shape().iter().chain(&given), value_of);
    let [have, want] = <[_; 2]>::from(samples.split_at(x.rank())).map(|sizes| {
        sizes.iter().try_fold(1i128, |product, &size| product.checked_mul(Some(size).filter(|&size| size > 0)?.into()))
    });
    let fits = have.zip(want).is_some_and(|(have, want)| if has_inferred { have % want == 0 } else { have == want });
    fits && !given.iter().any(|size| size.has_condition() && !x.shape().contains(size))
}

/// Refuses a run in which a `computed` size is 0 and copying the input's size would give another valid shape. Without a
/// -1, only an empty input can cause that, since otherwise the number of elements is wrong.
fn refuse_computed_zeros(node: &mut Node<'_, '_>, shape: &[Dim], copied: &[Dim], computed: &[usize]) -> Result<()> {
    let copies = computed.iter().map(|&axis| (Dim::ONE - &shape[axis]).at_most(&copied[axis]));
    let copies = copies.fold(Dim::ZERO, |any, flag| any.at_least(&flag));
    let is_still_empty = match shape.iter().any(|size| size.is(-1)) {
        true => Dim::ONE,
        false => {
            let sizes = shape.iter().zip(copied).map(|(size, copied)| size.at_least(copied));
            Dim::ONE - sizes.fold(Dim::ONE, |least, size| least.at_most(&size))
        }
    };
    let message = "its shape has a computed 0 that would copy the input's size; set allowzero, or use a constant 0";
    node.graph.require_zero(&copies.at_most(&is_still_empty), message, &[])
}

/// Refuses a run in which a `computed` size is below -1, or in which more than one size of `shape` is -1.
fn require_valid_sizes(node: &mut Node<'_, '_>, shape: &[Dim], computed: &[usize]) -> Result<()> {
    let mut unknowns = Dim::from(shape.iter().filter(|size| size.is(-1)).count());
    for size in computed.iter().map(|&axis| &shape[axis]) {
        node.graph.require_at_least(size, &Dim::of(-1), "it asks for size {}, which is less than {}")?;
        unknowns = unknowns + size.less_than(&Dim::ZERO);
    }
    node.graph.require_zero(&Dim::ONE.less_than(&unknowns), "its shape has -1 more than once", &[])
}

/// Rewrites each `computed` size of `shape` as an expression that gives 0 and -1 their meanings. A constant -1 stays.
fn resolve_computed(node: &Node<'_, '_>, x: &Tensor, shape: &[Dim], copied: &[Dim], computed: &[usize]) -> Vec<Dim> {
    // Beside a constant -1, no computed size can be the inferred one.
    let may_infer = !shape.iter().any(|size| size.is(-1));
    let (mut sizes, mut is_inferred) = (shape.to_vec(), vec![Dim::ZERO; shape.len()]);
    for &axis in computed {
        is_inferred[axis] = shape[axis].less_than(&Dim::ZERO) * i64::from(may_infer);
        sizes[axis] = shape[axis].at_least(&(is(&shape[axis], 0) * &copied[axis]));
    }
    // The inferred size counts as 1 in the product of the others.
    let others: Vec<_> = sizes.iter().zip(&is_inferred).map(|(size, flag)| size.at_least(flag)).collect();
    let rest = node.graph.remaining_size(x, &others);
    let resolve =
        |(size, flag): (Dim, &Dim)| if flag.is(0) { size } else { either(flag, &rest, &size).at_least(&Dim::ZERO) };
    sizes.into_iter().zip(&is_inferred).map(resolve).collect()
}
