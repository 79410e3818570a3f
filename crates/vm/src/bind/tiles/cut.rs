//! The axes along which a launch can be made a range at a time, and what such a range reads.

use std::ops::Range;

use smallvec::SmallVec;
use tenstow_core::primitive::{IntegerGemm, OutputRule, Primitive, Reduction, Routine, Window};
use tenstow_core::{DType, Packing};

use crate::bind::launch::SizedLaunch;

/// A launch whose output must have no gaps is made once for each index before its cut, if there are at most this many.
const MAX_PIECES: usize = 64;

/// An axis along which a launch splits. Its indices are called rows.
#[derive(Clone)]
pub(super) struct Cut {
    pub rows: usize,
    /// For each operand, its axis that runs along the cut. An operand without one is needed whole by every row.
    pub axes: SmallVec<[Option<usize>; 6]>,
    /// How the rows of the first input are read, if through a window.
    slide: Option<Slide>,
}

/// A window along the axis of a cut.
#[derive(Clone, Copy)]
struct Slide {
    stride: usize,
    /// The rows from the window's first tap to its last.
    reach: usize,
    input_rows: usize,
    /// The padding before and after the input.
    padding: [usize; 2],
    /// Where those two are among the launch's dimension values.
    dims: [usize; 2],
}

impl Cut {
    /// Every cut of `launch` that has several rows, the outermost in memory first.
    pub fn all(launch: &SizedLaunch<'_>) -> Vec<Self> {
        let output = &launch.operands[launch.input_count].layout;
        let mut cuts: Vec<_> = (0..output.rank()).filter_map(|axis| Self::along(launch, axis)).collect();
        if let Primitive::Reduce { op, .. } = *launch.primitive
            && let input = &launch.operands[0]
            && has_partial_results(op, input.dtype)
            && !input.layout.is_empty()
        {
            let across =
                |axis| Self { rows: input.layout.shape[axis], axes: [Some(axis), None][..].into(), slide: None };
            cuts.extend((output.rank()..input.layout.rank()).map(across));
        }
        cuts.retain(|cut| cut.rows > 1);
        cuts.sort_by_key(|cut| -cut.stride(launch, if cut.is_reduced() { 0 } else { launch.input_count }));
        cuts
    }

    /// The cut of `launch` along an axis of its output, if it has one there.
    pub fn along(launch: &SizedLaunch<'_>, axis: usize) -> Option<Self> {
        let (inputs, [output]) = launch.operands.split_at(launch.input_count) else { return None };
        let (primitive, rank, rows) = (&*launch.primitive, output.layout.rank(), output.layout.shape[axis]);
        let residual = primitive.epilogue().and_then(|epilogue| epilogue.residual_input());
        // Broadcasting lines the operands up by their last axes.
        let aligned = |input: usize| {
            let layout = &inputs[input].layout;
            (layout.rank() + axis).checked_sub(rank).filter(|&own| layout.shape[own] == rows)
        };
        let each =
            |axis_of: &dyn Fn(usize) -> Option<usize>| (0..inputs.len()).map(axis_of).collect::<SmallVec<[_; 6]>>();
        let same_where = |is_cut: &dyn Fn(usize) -> bool| each(&|input| is_cut(input).then_some(axis));
        let mut slide = None;
        let mut axes = match (primitive, window(primitive)) {
            (_, Some(window)) if axis + 1 < rank => {
                slide = if axis > 0 { Some(Slide::of(launch, window, axis)?) } else { None };
                same_where(&|input| input == 0 || Some(input) == residual)
            }
            (Primitive::Map(_) | Primitive::Copy, _) => each(&aligned),
            (Primitive::Reduce { .. }, _) => same_where(&|_| true),
            (Primitive::Cumulative { .. } | Primitive::Sort { .. }, _)
            | (Primitive::Softmax { .. } | Primitive::Normalize(_), _)
                if axis + 1 < rank =>
            {
                same_where(&|input| input == 0)
            }
            (Primitive::Host(Routine::Trees(_) | Routine::CouplePairs), _) if axis == 0 => {
                same_where(&|input| input < 2)
            }
            (Primitive::Host(Routine::Fourier), _) if axis + 2 < rank => same_where(&|_| true),
            (Primitive::MatMul(..) | Primitive::BlockQuantMatMul(..) | Primitive::IntegerGemm(_), None)
                if axis + 1 < rank =>
            {
                let has_rows = |input| input == 0 || Some(input) == residual || input == 1 && axis + 2 < rank;
                each(&|input| aligned(input).filter(|_| has_rows(input)))
            }
            (Primitive::MatMul(..), _) => each(&|input| aligned(input).filter(|_| input > 0)),
            (Primitive::Attention { .. }, _) if axis + 2 < rank => each(&aligned),
            // A band would give each range of queries another offset, and so a kernel of its own.
            (Primitive::Attention { masking, .. }, _)
                if axis + 2 == rank && masking.before.or(masking.after).is_none() =>
            {
                each(&|input| aligned(input).filter(|_| !matches!(input, 1 | 2)))
            }
            (&Primitive::Gather { batch_axes }, _) if axis + 1 < inputs[1].layout.rank() => {
                same_where(&|input| input == 1 || axis < batch_axes)
            }
            (Primitive::Blend { .. }, _) if axis + 1 < rank => match axis.checked_sub(rank - 1 - inputs.len() / 2) {
                None => same_where(&|_| true),
                Some(pair) => each(&|input| (input.div_ceil(2) == pair + 1).then_some(axis - pair)),
            },
            _ => return None,
        };
        axes.push(Some(axis));

        let before = &output.layout.shape[..axis];
        let has_few_pieces = before.iter().product::<usize>() <= MAX_PIECES
            && (slide.is_none() || before[1..].iter().all(|&size| size == 1));
        let allows_gaps = matches!(primitive.output_rule(), OutputRule::Any | OutputRule::AdjacentRows);
        let are_plain = launch.operands.iter().zip(&axes).all(|(operand, axis)| {
            axis.is_none()
                || operand.packing == Packing::Strided && operand.texture.is_none() && !operand.layout.is_empty()
        });
        (are_plain && (allows_gaps || has_few_pieces)).then_some(Self { rows, axes, slide })
    }

    /// Whether the rows are combined into one output, so that each range gives a partial result.
    pub fn is_reduced(&self) -> bool {
        self.axes[self.axes.len() - 1].is_none()
    }

    /// The distance between the rows of an operand, in elements. It is zero if the operand has no rows, or only one.
    pub fn stride(&self, launch: &SizedLaunch<'_>, operand: usize) -> isize {
        let layout = &launch.operands[operand].layout;
        self.axes[operand].filter(|&axis| layout.shape[axis] > 1).map_or(0, |axis| layout.strides[axis])
    }

    /// How many rows of an operand go by for each row of the cut.
    pub fn step(&self, operand: usize) -> usize {
        self.slide.filter(|_| operand == 0).map_or(1, |slide| slide.stride)
    }

    /// The rows of an operand that `rows` of the cut reach, of which there is at least one.
    pub fn reached(&self, operand: usize, rows: &Range<usize>) -> Range<usize> {
        self.slide.filter(|_| operand == 0).map_or(rows.clone(), |slide| slide.over(rows).0)
    }

    /// The padding that is left before and after the input of these rows.
    pub fn padding(&self, rows: &Range<usize>) -> [usize; 2] {
        self.slide.map_or([0; 2], |slide| slide.over(rows).1)
    }

    /// The launch that makes only these rows.
    pub fn narrow<'a>(&self, launch: &SizedLaunch<'a>, rows: &Range<usize>) -> SizedLaunch<'a> {
        let mut narrowed = launch.clone();
        for (position, (operand, axis)) in narrowed.operands.iter_mut().zip(&self.axes).enumerate() {
            if let &Some(axis) = axis {
                operand.layout = operand.layout.narrow(axis, self.reached(position, rows));
            }
        }
        for (dim, padding) in self.slide.into_iter().flat_map(|slide| slide.dims).zip(self.padding(rows)) {
            narrowed.dims[dim] = padding as i64;
        }
        narrowed
    }
}

impl Slide {
    /// The window along an axis of the operands, unless it can lie wholly in the padding.
    fn of(launch: &SizedLaunch<'_>, window: &Window, axis: usize) -> Option<Self> {
        let (along, dims) = (window.axes[axis - 1], [axis - 1, window.axes.len() + axis - 1]);
        let [input_rows, rows] = [0, launch.input_count].map(|operand| launch.operands[operand].layout.shape[axis]);
        let (reach, padding) = ((along.size - 1) * along.dilation + 1, dims.map(|dim| launch.dims[dim] as usize));
        let touches_input = padding[0] < reach && (rows - 1) * along.stride < padding[0] + input_rows;
        touches_input.then_some(Self { stride: along.stride, reach, input_rows, padding, dims })
    }

    /// The input rows under the windows of these rows, and the padding around them.
    fn over(self, rows: &Range<usize>) -> (Range<usize>, [usize; 2]) {
        let Self { stride, reach, input_rows, padding: [before, after], .. } = self;
        let (start, end) = (rows.start * stride, (rows.end - 1) * stride + reach);
        // What a last window overhangs beyond the padding stays an overhang, which a mean does not count.
        let padding = [before.saturating_sub(start), end.saturating_sub(before + input_rows).min(after)];
        (start.saturating_sub(before)..input_rows.min(end - before), padding)
    }
}

/// Whether the results for parts of the elements combine into that for all, with no more rounding than a sum has anyway.
fn has_partial_results(op: Reduction, dtype: DType) -> bool {
    match op {
        Reduction::Sum | Reduction::Max | Reduction::Min => {
            matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I64)
        }
        Reduction::Mean | Reduction::SumOfSquares | Reduction::L1Norm => dtype == DType::F32,
        _ => false,
    }
}

fn window(primitive: &Primitive) -> Option<&Window> {
    match primitive {
        Primitive::Conv(window, ..) | Primitive::DepthwiseConv(window, ..) | Primitive::Pool(window, ..) => {
            Some(window)
        }
        Primitive::IntegerGemm(IntegerGemm { window, .. }) => window.as_ref(),
        _ => None,
    }
}
