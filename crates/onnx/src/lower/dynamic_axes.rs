//! Axes that may be known only at run time. Ranks are fixed, so such an axis acts through the sizes of a view. Where
//! the axes are constants, the expressions fold to the plain sizes.

use std::collections::HashSet;

use tenstow_compiler::Tensor;
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::Dim;

use super::node::{Node, distinct_axes, resolve_axis};

/// The highest rank that allows run-time axes. Their size expressions grow with a high power of the rank.
const MAX_RANK_WITH_UNKNOWN_AXES: usize = 10;

/// A size that is 1 if `a` equals `b` and otherwise 0, in a form that is known not to be negative.
pub(crate) fn is(a: &Dim, b: impl Into<Dim>) -> Dim {
    a.equals(&b.into()).at_least(&Dim::ZERO)
}

/// Selects the size `yes` if `flag` is 1, and `no` if it is 0.
pub(crate) fn either(flag: &Dim, yes: &Dim, no: &Dim) -> Dim {
    flag * yes + (Dim::ONE - flag) * no
}

/// Distinct axes of a tensor, in the order in which they were given.
pub(crate) struct Axes(Vec<Dim>);

impl Axes {
    /// The first `count` axes.
    pub fn first(count: usize) -> Self {
        Self((0..count).map(Dim::from).collect())
    }

    /// The axes that older opsets give as the attribute `axes` and newer ones as input `index`, if there are any.
    pub fn listed(node: &mut Node<'_, '_>, index: usize, rank: usize) -> Result<Option<Self>> {
        node.listed_dims("axes", index)?.map(|axes| Self::new(node, axes, rank)).transpose()
    }

    /// The axes in input `index`, whose length is known only at run time. Only [`Axes::has`] can be asked of them.
    pub fn of_any_number(node: &mut Node<'_, '_>, index: usize, rank: usize, none_is_all: bool) -> Result<Self> {
        let axes = node.input(index)?;
        let is_all = is(&Dim::product(axes.shape()), 0) * i64::from(none_is_all);
        let flags = node.graph.full(DType::Bool, 1, axes.shape())?;
        let flags = node.by_axis(&flags, &axes, rank, 0)?;
        let Some(flags) = node.graph.elements(&flags)? else { bail!(Unsupported, "its input has too many axes") };
        let axis_or_none = |(axis, flag): (usize, &Dim)| flag.at_least(&is_all) * (axis as i64 + 1) - 1;
        Ok(Self(flags.iter().enumerate().map(axis_or_none).collect()))
    }

    /// The [listed](Axes::listed) axes, of which constant ones may be given twice, as ONNX Runtime allows where their
    /// order means nothing. An empty list counts as none.
    pub fn listed_as_set(node: &mut Node<'_, '_>, index: usize, rank: usize) -> Result<Option<Self>> {
        let (mut axes, mut seen) = (node.listed_dims("axes", index)?.unwrap_or_default(), HashSet::new());
        let constant = |axis: &Dim| resolve_axis(axis.fixed()?, rank).ok();
        axes.retain(|axis| constant(axis).is_none_or(|axis| seen.insert(axis)));
        (!axes.is_empty()).then(|| Self::new(node, axes, rank)).transpose()
    }

    /// Checks `axes`, which count from the end if they are negative.
    pub fn new(node: &mut Node<'_, '_>, axes: Vec<Dim>, rank: usize) -> Result<Self> {
        if let Some(fixed) = axes.iter().map(Dim::fixed).collect::<Option<Vec<_>>>() {
            return Ok(Self(distinct_axes(&fixed, rank)?.into_iter().map(Dim::from).collect()));
        }
        ensure!(axes.len() <= rank, InvalidModel, "a tensor of rank {rank} does not have {} axes", axes.len());
        ensure!(
            rank <= MAX_RANK_WITH_UNKNOWN_AXES,
            Unsupported,
            "its axes are known only at run time, which allows a rank of {MAX_RANK_WITH_UNKNOWN_AXES}, not {rank}"
        );
        let (mut resolved, last) = (Vec::new(), Dim::from(rank - 1));
        for given in axes {
            let from_start = &given + given.less_than(&Dim::ZERO) * rank as i64;
            let axis = from_start.at_least(&Dim::ZERO).at_most(&last);
            node.graph.require_zero(
                &(from_start - &axis),
                "a tensor of rank {} has no axis {}",
                &[rank.into(), given],
            )?;
            let repeats = resolved.iter().fold(Dim::ZERO, |count, other| count + is(other, axis.clone()));
            node.graph.require_zero(&repeats, "axis {} is given twice", std::slice::from_ref(&axis))?;
            resolved.push(axis);
        }
        Ok(Self(resolved))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The axes as indices, if all are constants.
    pub fn fixed(&self) -> Option<Vec<usize>> {
        self.0.iter().map(|axis| Some(axis.fixed()? as usize)).collect()
    }

    /// A size that is 1 if `axis` is one of these axes, and otherwise 0.
    pub fn has(&self, axis: usize) -> Dim {
        self.0.iter().fold(Dim::ZERO, |count, given| count + is(given, axis)).at_most(&Dim::ONE)
    }

    /// The element of `values` that goes with `axis`, or `default` if `axis` is not listed. `values` has one element
    /// for each listed axis.
    pub fn pick(&self, axis: usize, values: &[Dim], default: &Dim) -> Dim {
        let terms = self.0.iter().zip(values).map(|(given, value)| is(given, axis) * value);
        terms.fold((Dim::ONE - self.has(axis)) * default, |sum, term| sum + term)
    }

    /// A size that is 1 if `axis` is not listed and has the index `position` among the unlisted axes, and otherwise 0.
    fn is_other(&self, axis: usize, position: usize) -> Dim {
        let before = (0..axis).fold(Dim::ZERO, |count, earlier| count + self.has(earlier));
        is(&(before + self.has(axis) * -(1 << 10)), Dim::of(axis as i64 - position as i64))
    }

    /// Removes these axes, which must have size 1, from `x`.
    pub fn remove_from(&self, node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
        if let Some(axes) = self.fixed() {
            return Ok(x.permute((0..x.rank()).filter(|axis| !axes.contains(axis))));
        }
        let size = |position: usize| {
            let candidates = position..=position + self.len();
            candidates.fold(Dim::ZERO, |sum, axis| sum + self.is_other(axis, position) * &x.shape()[axis])
        };
        node.graph.reshape(x, &(0..x.rank() - self.len()).map(size).collect::<Vec<_>>())
    }

    /// Inserts axes of size 1 into `x`, so that they are these axes of the result.
    pub fn insert_into(&self, node: &mut Node<'_, '_>, x: &Tensor) -> Result<Tensor> {
        if let Some(mut axes) = self.fixed() {
            axes.sort_unstable();
            return Ok(axes.into_iter().fold(x.clone(), |x, axis| x.insert_axis(axis)));
        }
        let size = |axis: usize| {
            let old = x.shape().iter().enumerate().take(axis + 1);
            old.fold(self.has(axis), |sum, (position, size)| sum + self.is_other(axis, position) * size)
        };
        node.graph.reshape(x, &(0..x.rank() + self.len()).map(size).collect::<Vec<_>>())
    }
}

/// Applies `function` along `axis`, which is one of the first `rank` axes of `x` and may be known only at run time.
/// `function` may resize the axis that it is given and the axes from `rank` on, but no others.
pub(crate) fn along_axis(
    node: &mut Node<'_, '_>,
    x: &Tensor,
    rank: usize,
    axis: Vec<Dim>,
    function: impl FnOnce(&mut Node<'_, '_>, &Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let axes = Axes::new(node, axis, rank)?;
    let [axis] = &axes.0[..] else { bail!(InvalidModel, "it needs one axis, not {}", axes.len()) };
    if let Some(axis) = axis.fixed() {
        return function(node, x, axis as usize);
    }
    let (sizes, rest) = x.shape().split_at(rank);
    let product = |takes: &dyn Fn(Dim) -> Dim| {
        sizes.iter().enumerate().fold(Dim::ONE, |product, (index, size)| {
            product * either(&takes(index.into()), size, &Dim::ONE).at_least(&Dim::ZERO)
        })
    };
    let groups = [
        product(&|index| index.less_than(axis)),
        product(&|index| is(axis, index)),
        product(&|index| axis.less_than(&index)),
    ];
    let grouped = node.graph.reshape(x, &[&groups, rest].concat())?;
    let result = function(node, &grouped, 1)?;
    let restored = sizes.iter().enumerate().map(|(index, size)| match result.shape()[1] == grouped.shape()[1] {
        true => size.clone(),
        false => either(&is(axis, index), &result.shape()[1], size),
    });
    node.graph.reshape(&result, &restored.chain(result.shape()[3..].iter().cloned()).collect::<Vec<_>>())
}
