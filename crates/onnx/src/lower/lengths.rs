//! The lengths of arguments, such as a shape or a slice's bounds, where their tensors' sizes are known only at run time.
//!
//! Ranks are fixed, so most operators need a fixed number of values. That number comes from the operator's other
//! operands, from a declared rank, or from the slices that made the tensor. Each run checks it.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{Result, Scalar};
use tenstow_ir::bytecode::MAX_READ;
use tenstow_ir::dim::{Dim, Equalities, Symbol};

use super::node::Node;
use super::shape_values::Value;

/// One axis of a `Slice`, whose `count` of elements depends on the inputs.
pub(crate) struct SlicedAxis {
    pub size: Dim,
    pub start: Dim,
    pub end: Dim,
    pub step: i64,
    pub count: Dim,
}

impl SlicedAxis {
    /// The count if neither bound is clamped, provided that it is then the same whatever the symbols are. Sampling
    /// decides that, since bounds that may have wrapped do not cancel.
    fn full_count(&self) -> Option<i64> {
        let samplers: [fn(Symbol) -> i64; 2] =
            [|symbol| 100 + symbol.index.index() as i64, |symbol| 1000 + 7 * symbol.index.index() as i64];
        let [first, second] = samplers.map(|value_of| {
            let bounds = Dim::sample([&self.start, &self.end], value_of);
            // A start that counts from the end has a known distance from an open end.
            let end = if bounds[0] < 0 && self.step > 0 && bounds[1] >= i32::MAX.into() { 0 } else { bounds[1] };
            let is_one_sided = (bounds[0] < 0) == (bounds[1] < 0) || end != bounds[1];
            let distance = end.checked_sub(bounds[0])?.checked_mul(self.step.signum()).filter(|_| is_one_sided)?;
            Some(u64::try_from(distance).ok()?.div_ceil(self.step.unsigned_abs()))
        });
        let most = self.size.fixed().unwrap_or(i64::MAX).min(MAX_READ as i64);
        i64::try_from(first.filter(|_| first == second)?).ok().filter(|&count| count <= most)
    }
}

/// What `size` is if each of `slices` lies within its axis.
pub(crate) fn with_full_slices(builder: &mut Builder<'_>, slices: &[SlicedAxis], size: &Dim) -> Option<usize> {
    let (mut equalities, size) = (Equalities::default(), builder.simplify(size));
    for slice in slices {
        if let Some(count) = slice.full_count() {
            equalities.learn_zero(&(builder.simplify(&slice.count) - count));
        }
    }
    equalities.simplify(&size).fixed()?.try_into().ok()
}

impl Node<'_, '_> {
    /// The number of elements of input `index`, if it is given and that number is fixed.
    pub fn fixed_len(&mut self, index: usize) -> Option<usize> {
        let len = Dim::product(self.value(index).ok()?.shape());
        self.graph.simplify(&len).fixed()?.try_into().ok()
    }

    /// Whether input `index` is given, with a number of elements that is known only at run time.
    pub fn has_open_len(&mut self, index: usize) -> bool {
        self.has_input(index) && self.fixed_len(index).is_none()
    }

    /// Requires input `index` to have `len` elements, if its length is [open](Node::has_open_len).
    pub fn fix_len(&mut self, index: usize, len: usize) -> Result<()> {
        if self.has_open_len(index) {
            let values = self.input(index)?;
            let message = format!("its input '{}' has {{}} elements, but must have {{}}", self.proto.input[index]);
            self.graph.require_equal(&Dim::product(values.shape()), &len.into(), &message)?;
            self.inputs[index] = Some(Value::Tensor(self.graph.reshape(&values, &[len.into()])?));
        }
        Ok(())
    }

    /// [Fixes](Node::fix_len) the length of input `index` by the slices that made it, if they tell.
    pub fn fix_len_by_slices(&mut self, index: usize) -> Result<()> {
        if !self.has_open_len(index) {
            return Ok(());
        }
        let len = Dim::product(self.value(index)?.shape());
        with_full_slices(self.graph, &self.sizes.slices, &len).map_or(Ok(()), |len| self.fix_len(index, len))
    }

    /// [Fixes](Node::fix_len) the length of input `index` by its slices. Failing that, if the length follows from the
    /// shapes of the model's inputs, each value of it gets a variant.
    pub fn find_len(&mut self, index: usize) -> Result<()> {
        self.fix_len_by_slices(index)?;
        if self.has_open_len(index)
            && let Some(len) = self.graph.fixed_size(&Dim::product(self.value(index)?.shape()))?
        {
            self.fix_len(index, len as usize)?;
        }
        Ok(())
    }

    /// [Fixes](Node::fix_len) the length of input `index` at what `len` makes of the rank that the graph declares for
    /// the node's result, if it declares one.
    pub fn fix_len_by_rank(&mut self, index: usize, len: impl FnOnce(usize) -> Option<usize>) -> Result<()> {
        if !self.has_open_len(index) {
            return Ok(());
        }
        let declared = self.graph_outputs.iter().find(|info| self.proto.output.first() == Some(&info.name));
        // Files that know nothing of a result often give it a shape of no axes.
        let rank = declared.and_then(|info| info.rank()).filter(|&rank| rank > 0);
        rank.and_then(len).map_or(Ok(()), |len| self.fix_len(index, len))
    }

    /// One element for each of `rank` axes: that of `values` where `axes` lists the axis, and otherwise `default`. This
    /// serves where nothing tells how many axes are listed.
    pub fn by_axis(
        &mut self,
        values: &Tensor,
        axes: &Tensor,
        rank: usize,
        default: impl Into<Scalar>,
    ) -> Result<Tensor> {
        let defaults = self.graph.full(values.dtype(), default, &[rank.into()])?;
        self.graph.require_at_least(
            &rank.into(),
            &Dim::product(axes.shape()),
            "a tensor of rank {} does not have {} axes",
        )?;
        self.graph.scatter_elements([&defaults, axes, values], 0, None)
    }
}
