//! A sequence that is the parts of one tensor, as `SplitToSequence` makes it.

use tenstow_compiler::{Arithmetic, Builder, Tensor};
use tenstow_core::primitive::Reduction;
use tenstow_core::{DType, Result};
use tenstow_ir::dim::Dim;

use super::packed::{Packed, Pieces, runs_at};

/// A tensor seen as consecutive parts along one axis.
#[derive(Clone)]
pub(crate) struct Cut {
    whole: Tensor,
    axis: usize,
    parts: Parts,
}

#[derive(Clone)]
enum Parts {
    /// Single slices, which lose the axis.
    Slices,
    Even {
        count: Dim,
        size: Dim,
    },
    /// Parts of this size, and then one for whatever is left.
    UpTo(Dim),
    /// Parts whose sizes and starts are in vectors of `int64`.
    Given {
        sizes: Tensor,
        starts: Tensor,
    },
}

const MISFIT: &str = "its parts add up to {}, but the axis has size {}";

impl Cut {
    pub fn slices(whole: Tensor, axis: usize) -> Self {
        Self { whole, axis, parts: Parts::Slices }
    }

    /// Parts of `size`, which is positive. The last may be smaller.
    pub fn of_size(whole: Tensor, axis: usize, size: Dim) -> Self {
        let count = whole.shape()[axis].divide_exactly(&size);
        Self { whole, axis, parts: count.map_or(Parts::UpTo(size.clone()), |count| Parts::Even { count, size }) }
    }

    /// Parts of the sizes in a vector of integers, which may have any length.
    pub fn of_sizes(builder: &mut Builder<'_>, whole: Tensor, axis: usize, sizes: &Tensor) -> Result<Self> {
        let (len, count) = (whole.shape()[axis].clone(), sizes.shape()[0].clone());
        if let Some(size) = builder.repeated_value(sizes)?.map(Dim::from).filter(|size| size.is_nonnegative()) {
            builder.require_equal(&(&count * size.saturated()), &len, MISFIT)?;
            return Ok(Self { whole, axis, parts: Parts::Even { count, size } });
        }
        let sizes = builder.cast(sizes, DType::I64)?;
        // Any size that is out of range makes the total negative, so that one number says all.
        let outside = builder.eval(sizes.within(0, &len).choose(0, 1).to(DType::I64))?;
        let [outside, total] = [&outside, &sizes].map(|terms| builder.reduce(Reduction::Sum, terms, &[0]));
        let total = builder.eval(outside?.equals(0).choose(total?, -1))?;
        let total = builder.read_bounded(&total, &len)?;
        let message = "the size of a part is negative, or more than the axis's {}";
        builder.require_zero(&total.less_than(&Dim::ZERO), message, std::slice::from_ref(&len))?;
        builder.require_zero(&(&total - &len), MISFIT, &[total, len])?;
        let starts = builder.cumulative(Reduction::Sum, &sizes, 0, true, false)?;
        Ok(Self { whole, axis, parts: Parts::Given { sizes, starts } })
    }

    pub fn whole(&self) -> &Tensor {
        &self.whole
    }

    /// Whether joining the parts along `axis` gives the whole.
    pub fn is_whole_along(&self, axis: usize) -> bool {
        axis == self.axis && !matches!(self.parts, Parts::Slices)
    }

    /// Whether the parts are known to have one shape.
    pub fn is_even(&self) -> bool {
        matches!(self.parts, Parts::Slices | Parts::Even { .. })
    }

    pub fn len(&self) -> Dim {
        let len = &self.whole.shape()[self.axis];
        match &self.parts {
            Parts::Slices => len.clone(),
            Parts::Even { count, .. } => count.clone(),
            Parts::UpTo(size) => (len + size - 1).floor_div(size),
            Parts::Given { sizes, .. } => sizes.shape()[0].clone(),
        }
    }

    pub fn pieces(&self) -> Pieces {
        let mut sizes: Vec<_> = self.whole.shape().iter().cloned().map(Some).collect();
        match &self.parts {
            Parts::Slices => drop(sizes.remove(self.axis)),
            Parts::Even { size, .. } => sizes[self.axis] = Some(size.clone()),
            _ => sizes[self.axis] = None,
        }
        let is_measured = !matches!(self.parts, Parts::Given { .. });
        Pieces { dtype: self.whole.dtype(), sizes, is_in_order: true, is_measured }
    }

    /// The part at `index` as a view, unless its place depends on data.
    pub fn view(&self, index: &Dim) -> Option<Tensor> {
        let Self { whole, axis, parts } = self;
        Some(match parts {
            Parts::Slices => whole.narrow(*axis, index, &Dim::ONE).remove_axis(*axis),
            Parts::Even { size, .. } => whole.narrow(*axis, &(index * size), size),
            Parts::UpTo(size) => {
                let start = index * size;
                whole.narrow(*axis, &start, &(&whole.shape()[*axis] - &start).at_most(size))
            }
            Parts::Given { .. } => return None,
        })
    }

    pub fn part(&self, builder: &mut Builder<'_>, index: &Dim) -> Result<Tensor> {
        let Parts::Given { sizes, starts } = &self.parts else {
            return Ok(self.view(index).expect("other parts are views"));
        };
        let [size, start] = [sizes, starts].map(|all| all.narrow(0, index, &Dim::ONE).remove_axis(0));
        let size = builder.read_bounded(&size, &self.whole.shape()[self.axis])?.at_least(&Dim::ZERO);
        runs_at(builder, &self.whole, self.axis, &start, &size)
    }

    /// The parts, which must be [even](Cut::is_even), along a new first axis.
    pub fn stacked(&self) -> Tensor {
        match &self.parts {
            Parts::Even { count, size } => self.whole.split_axis(self.axis, count, size).move_axis(self.axis, 0),
            _ => self.whole.move_axis(self.axis, 0),
        }
    }

    pub fn pack(&self, builder: &mut Builder<'_>) -> Result<Packed> {
        let len = &self.whole.shape()[self.axis];
        let (sizes, most) = match &self.parts {
            Parts::Slices | Parts::Even { .. } => return Packed::of_stack(builder, &self.stacked()),
            Parts::UpTo(size) => {
                let starts = builder.iota(&self.len())? * size;
                (builder.eval((-starts + len).at_most(size))?, size.at_most(len))
            }
            Parts::Given { sizes, .. } => (sizes.clone(), len.clone()),
        };
        Packed::of_parts(builder, &self.whole, self.axis, &sizes, most, &self.pieces())
    }
}
