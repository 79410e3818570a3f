//! `Reshape`, in whose shape 0 copies the input's size and -1 takes what is left, even where they are computed.
//!
//! Allowing for that in a dynamic size makes it opaque to later proofs. So a shape that only regroups the input's axes,
//! as exporters write it, is taken at face value, and a run in which that would be wrong is refused.

use tenstow_compiler::Tensor;
use tenstow_core::{Result, error};
use tenstow_ir::dim::{Dim, Symbol};

use super::axes::{either, is};
use crate::call::Call;

pub(super) fn reshape(call: &mut Call<'_, '_>) -> Result<Vec<Tensor>> {
    let (x, mut shape) = (call.input(0)?, call.dims(1)?);
    // What a 0 stands for on each axis.
    let mut copied = if call.flag("allowzero") { Vec::new() } else { x.shape().to_vec() };
    for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| size.is(0) && !call.flag("allowzero")) {
        *size =
            copied.get(axis).cloned().ok_or_else(|| error!(InvalidModel, "its input has no axis {axis} to copy"))?;
    }
    copied.resize(shape.len(), Dim::ZERO);
    let is_plain = |axis: usize| shape[axis].fixed().is_some() || x.shape().get(axis) == Some(&shape[axis]);
    let computed: Vec<usize> = (0..shape.len()).filter(|&axis| !is_plain(axis)).collect();
    let inferred = shape.iter().position(|size| size.is(-1));

    if computed.is_empty() || only_regroups(&x, &shape) {
        refuse_computed_zeros(call, &shape, &copied, &computed)?;
    } else {
        resolve(call, &x, &mut shape, &copied, &computed)?;
    }
    if let Some(axis) = inferred {
        shape.remove(axis);
        shape.insert(axis, call.graph.remaining_size(&x, &shape));
    }
    Ok(vec![call.graph.reshape(&x, &shape)?])
}

/// Whether `shape` accounts for the elements of `x` when its sizes are large and round. It proves nothing.
fn only_regroups(x: &Tensor, shape: &[Dim]) -> bool {
    let given: Vec<Dim> = shape.iter().filter(|size| !size.is(-1)).cloned().collect();
    let has_inferred = given.len() < shape.len();
    let quotient = Dim::product(x.shape()).divide_exactly(&Dim::product(&given));
    if quotient.is_some_and(|quotient| has_inferred || quotient.is(1)) && given.iter().all(Dim::is_nonnegative) {
        return true;
    }
    // Different symbols have nothing in common but that they are round.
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

/// Refuses a run in which a `computed` size is 0 and copying would give another valid shape. Without a -1 that takes
/// an empty input, since otherwise the count of the elements is wrong.
fn refuse_computed_zeros(call: &mut Call<'_, '_>, shape: &[Dim], copied: &[Dim], computed: &[usize]) -> Result<()> {
    let copies = computed.iter().map(|&axis| (Dim::ONE - &shape[axis]).at_most(&copied[axis]));
    let copies = copies.fold(Dim::ZERO, |any, own| any.at_least(&own));
    let is_still_empty = match shape.iter().any(|size| size.is(-1)) {
        true => Dim::ONE,
        false => {
            let sizes = shape.iter().zip(copied).map(|(size, copied)| size.at_least(copied));
            Dim::ONE - sizes.fold(Dim::ONE, |least, size| least.at_most(&size))
        }
    };
    let message = "its shape has a computed 0 that would copy the input's size; set allowzero, or use a constant 0";
    call.graph.require_zero(&copies.at_most(&is_still_empty), message, &[])
}

/// Gives 0 and -1 their meanings in the `computed` sizes.
fn resolve(call: &mut Call<'_, '_>, x: &Tensor, shape: &mut [Dim], copied: &[Dim], computed: &[usize]) -> Result<()> {
    let mut unknowns = Dim::from(shape.iter().filter(|size| size.is(-1)).count());
    let mut inferred = vec![Dim::ZERO; shape.len()];
    let may_infer = unknowns.is(0);
    for &axis in computed {
        let size = &shape[axis];
        call.graph.require_at_least(size, &Dim::of(-1), "it asks for size {}, which is less than {}")?;
        unknowns = unknowns + size.less_than(&Dim::ZERO);
        inferred[axis] = size.less_than(&Dim::ZERO) * i64::from(may_infer);
        shape[axis] = size.at_least(&(is(size, 0) * &copied[axis]));
    }
    call.graph.require_zero(&Dim::ONE.less_than(&unknowns), "its shape has -1 more than once", &[])?;
    let others: Vec<_> = shape.iter().zip(&inferred).map(|(size, flag)| size.at_least(flag)).collect();
    let rest = call.graph.remaining_size(x, &others);
    for (size, flag) in shape.iter_mut().zip(&inferred).filter(|(_, flag)| !flag.is(0)) {
        *size = either(flag, &rest, size).at_least(&Dim::ZERO);
    }
    Ok(())
}
