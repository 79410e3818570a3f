//! Finds launches that would write what they read, which is a race between a kernel's threads.

use smallvec::SmallVec;

use super::{Launch, Primitive};
use crate::{Layout, Result, ensure};

/// The search for a common element gives up, and assumes that there is one, after this many guesses.
const MAX_GUESSES: usize = 1 << 20;

impl Launch<'_> {
    /// Refuses a launch if an output overlaps another output, or an input that the primitive may not overwrite.
    ///
    /// `share_storage` says whether two operands are views of the same memory. It is given their positions, with the
    /// outputs after the inputs. Each view lies inside its storage.
    pub fn check_overlap(&self, share_storage: impl Fn(usize, usize) -> bool) -> Result<()> {
        let operands = || self.inputs.iter().chain(self.outputs).enumerate();
        for (written, output) in operands().skip(self.inputs.len()) {
            for (position, other) in operands().take(written).filter(|&(position, _)| share_storage(position, written))
            {
                let is_input = position < self.inputs.len();
                let is_in_place = is_input
                    && written == self.inputs.len()
                    && self.primitive.may_overwrite(position)
                    && other.layout.same_elements(&self.overwritten());
                ensure!(
                    other.dtype == output.dtype && (is_in_place || !overlap(&other.layout, &output.layout)),
                    InvalidModel,
                    "an output of {} overlaps {}",
                    self.primitive.name(),
                    if is_input {
                        format!("its input {position}, which it may not overwrite")
                    } else {
                        "another".into()
                    }
                );
            }
        }
        Ok(())
    }

    /// The part of the first output that an input may be.
    fn overwritten(&self) -> Layout {
        let output = &self.output().layout;
        match (self.primitive, &self.inputs[0].layout.shape[..]) {
            (Primitive::KvAppend, &[.., past, _]) => output.narrow(output.rank() - 2, 0..past),
            _ => output.clone(),
        }
    }
}

/// `stride` times any whole number from 0 to `most`.
#[derive(Clone, Copy)]
struct Term {
    stride: usize,
    most: usize,
}

/// Whether two views of one storage have an element in common.
///
/// Comparing their spans is not enough: the parts of a concatenation along an inner axis interleave. Counting up from
/// the lowest element of one view and down from the highest of the other, they meet if a sum of their strides is the
/// distance between those two. That is a bounded linear Diophantine equation.
fn overlap(a: &Layout, b: &Layout) -> bool {
    let (Some(first), Some(second)) = (a.span(), b.span()) else { return true };
    if first.end <= second.start || second.end <= first.start {
        return false;
    }
    let axes = [a, b].into_iter().flat_map(|view| view.shape.iter().zip(&view.strides));
    let mut axes: SmallVec<[Term; 12]> =
        axes.map(|(size, stride)| Term { stride: stride.unsigned_abs(), most: size - 1 }).collect();
    axes.retain(|term| term.stride > 0 && term.most > 0);
    axes.sort_unstable_by_key(|term| term.stride);
    // A term absorbs a longer stride whose gaps it fills, which leaves one term for each level of a nested layout.
    let mut terms = SmallVec::<[Term; 12]>::new();
    for Term { stride, most } in axes {
        let fills_gaps = |term: &&mut Term| stride.is_multiple_of(term.stride) && term.most + 1 >= stride / term.stride;
        match terms.iter_mut().find(fills_gaps) {
            Some(term) => term.most += most * (stride / term.stride),
            None => terms.push(Term { stride, most }),
        }
    }
    has_sum(&terms, second.end - 1 - first.start, &mut { MAX_GUESSES })
}

/// Whether the terms, whose strides ascend, can add up to `target`. It guesses the multiple of the longest stride first.
fn has_sum(terms: &[Term], target: usize, guesses: &mut usize) -> bool {
    let Some((last, rest)) = terms.split_last() else { return target == 0 };
    let reach = |terms: &[Term]| terms.iter().map(|term| term.stride * term.most).sum::<usize>();
    // The longer strides add only multiples of their common divisor, so the shorter ones must cover the remainder.
    let mut divisor = 0;
    for (position, term) in terms.iter().enumerate().rev() {
        divisor = gcd(divisor, term.stride);
        if target % divisor > reach(&terms[..position]) {
            return false;
        }
    }
    let fewest = target.saturating_sub(reach(rest)).div_ceil(last.stride);
    (fewest..=last.most.min(target / last.stride)).any(|count| {
        *guesses = guesses.saturating_sub(1);
        *guesses == 0 || has_sum(rest, target - count * last.stride, guesses)
    })
}

fn gcd(a: usize, b: usize) -> usize {
    if a == 0 { b } else { gcd(b % a, a) }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn view() -> impl Strategy<Value = Layout> {
        (prop::collection::vec((0..5usize, -13..14isize), 0..4), 160..190usize).prop_map(|(axes, offset)| {
            let (shape, strides) = axes.into_iter().unzip();
            Layout { shape, strides, offset }
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn views_overlap_exactly_if_they_share_an_element(a in view(), b in view()) {
            let elements = |view: &Layout| (0..view.len()).map(|index| view.position(index)).collect::<HashSet<_>>();
            prop_assert_eq!(overlap(&a, &b), !elements(&a).is_disjoint(&elements(&b)));
        }
    }

    #[test]
    fn the_parts_of_a_huge_concatenation_are_told_apart_however_they_are_sliced() {
        let whole = Layout::dense(&[64, 40_000, 40_000, 96]);
        let (mut first, second) = (whole.narrow(3, 0..64), whole.narrow(3, 64..96));
        for (axis, step) in [(1, 7), (2, 5)] {
            (first.shape[axis], first.strides[axis]) = (40_000 / step, first.strides[axis] * step as isize);
        }
        assert!(!overlap(&first, &second) && !overlap(&second, &first));
        assert!(overlap(&first, &whole.narrow(3, 63..96)));
    }
}
