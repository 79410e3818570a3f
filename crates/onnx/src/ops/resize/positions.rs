//! Where the elements of a resized axis lie in its input.
//!
//! A position is a ratio of integers wherever the scale is one, so ties fall as the standard says at any length.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;

/// How close to the middle between two elements a position must be for ONNX Runtime to treat it as a tie.
const TIE: f64 = 1e-6;

/// The scale of an axis: how many elements the result has for each element of the input.
#[derive(Clone)]
pub(super) enum Scale {
    /// The exact scale `over / under`. Both sizes are at least 1.
    Ratio { over: Dim, under: Dim },
    /// A `float32` scalar that is data, or has itself been rounded, as 0.3 has. Positions are then computed in
    /// `float32`, as ONNX Runtime does, which mostly undoes that rounding.
    Rounded(Tensor),
}

impl Scale {
    pub fn as_float(&self) -> Formula {
        match self {
            Self::Ratio { over, under } => Formula::from(over).to(DType::F32) / under,
            Self::Rounded(scale) => scale.formula(),
        }
    }

    fn shrinks(&self) -> Formula {
        match self {
            Self::Ratio { over, under } => Formula::from(over).below(under),
            Self::Rounded(scale) => scale.below(1),
        }
    }
}

/// How one axis is resized.
pub(super) struct Scaling {
    pub axis: usize,
    /// The axis's size in the input.
    pub from: Dim,
    /// The axis's size in the result.
    pub to: Dim,
    /// The scale that maps coordinates, which can differ from `to / from`.
    pub scale: Scale,
    /// The scale as an integer, if it is a whole number that is known at compile time.
    pub whole: Option<i64>,
    /// The start and the end of the region of interest, as fractions of the axis.
    pub roi: Option<[Tensor; 2]>,
}

impl Scaling {
    /// Whether the axis is known to grow, or at least not to shrink, before the model runs.
    pub fn grows(&self) -> bool {
        let is_above_one = matches!(&self.scale, Scale::Ratio { over, under } if under.less_than(over).is(1));
        is_above_one || (&self.to - &self.from).is_nonnegative()
    }
}

/// The position in the input of each element of a resized axis, as a column.
pub(super) enum Positions {
    /// Exact positions `index + rest / denominator`, all in `int64`. The fraction is at least 0 and below 1.
    Exact { index: Tensor, rest: Tensor, denominator: Tensor },
    /// Positions that were computed in floating point.
    Rounded(Tensor),
}

impl Positions {
    /// Computes the positions for the `coordinate_transformation_mode` `mode`. Positions that cannot be exact have the
    /// type `dtype`.
    pub fn of(node: &mut Node<'_, '_>, scaling: &Scaling, mode: &str, dtype: DType) -> Result<Self> {
        let Scaling { from, to, scale, roi, .. } = scaling;
        node.graph.require_at_least(from, &to.at_most(&Dim::ONE), "an axis of size {} is too short: it needs {}")?;
        let (index, steps) = (node.graph.iota(to)?.insert_axis(1), (to - 1).at_least(&Dim::ONE));
        let is_single = Formula::from(to).equals(1);
        // Most modes give the position `(index + shift / 2) / scale - back / 2`.
        let (shift, back) = match (mode, roi) {
            ("asymmetric", _) => (Dim::ZERO, Dim::ZERO),
            ("half_pixel", _) => (Dim::ONE, Dim::ONE),
            ("pytorch_half_pixel", _) => [(); 2].map(|()| Dim::ONE.less_than(to)).into(),
            ("half_pixel_symmetric", _) => (Dim::ONE - to, Dim::ONE - from),
            ("tf_half_pixel_for_nn", _) => (Dim::ONE, Dim::ZERO),
            ("align_corners", _) | ("tf_crop_and_resize", None) => {
                return Self::exact(node, index * (from - 1), steps);
            }
            ("tf_crop_and_resize", Some([start, end])) => {
                let along = is_single.choose(0.5, index.to(dtype)) * (end - start).to(dtype) * (from - 1) / steps;
                return node.graph.eval(start.to(dtype) * (from - 1) + along).map(Self::Rounded);
            }
            (other, _) => bail!(InvalidModel, "its coordinate_transformation_mode is '{other}'"),
        };
        let twice = index * 2 + shift;
        match scale {
            Scale::Ratio { over, under } => Self::exact(node, twice * under - back * over, over * 2),
            Scale::Rounded(scale) => {
                node.graph.eval((twice.to(dtype) / scale.to(dtype) - back) * 0.5).map(Self::Rounded)
            }
        }
    }

    fn exact(node: &mut Node<'_, '_>, numerators: Formula, denominator: Dim) -> Result<Self> {
        let (numerators, denominator) = (node.graph.eval(numerators)?, node.graph.eval(denominator)?);
        let rest = node.graph.eval(numerators.combine(Binary::Mod, &denominator))?;
        Ok(Self::Exact { index: node.graph.eval((numerators - &rest) / &denominator)?, rest, denominator })
    }

    /// Splits each position into the `int64` index at or before it, and the remaining fraction as `dtype`.
    pub fn split(&self, dtype: DType) -> (Formula, Formula) {
        match self {
            Self::Exact { index, rest, denominator } => (index.formula(), rest.to(dtype) / denominator.to(dtype)),
            Self::Rounded(at) => (at.apply(Unary::Floor).to(DType::I64), (at - at.apply(Unary::Floor)).to(dtype)),
        }
    }

    /// Rounds each position to an `int64` index, by the `nearest_mode` `mode`.
    pub fn nearest(&self, mode: &str, scale: &Scale) -> Result<Formula> {
        let (index, fraction) = self.split(DType::F32);
        let [is_past_start, reaches_middle, is_past_middle] = match self {
            Self::Exact { rest, denominator, .. } => {
                let twice = rest * 2;
                [twice.above(0), !twice.below(denominator), twice.above(denominator)]
            }
            Self::Rounded(_) => [0.0, 0.5 - TIE, 0.5 + TIE].map(|bound| fraction.above(bound)),
        };
        let rounds_up = match mode {
            "floor" => return Ok(index),
            "ceil" => is_past_start,
            "round_prefer_floor" => is_past_middle,
            "round_prefer_ceil" => reaches_middle,
            "outwards" => is_past_start & scale.shrinks(),
            other => bail!(InvalidModel, "its nearest_mode is '{other}'"),
        };
        Ok(index + rounds_up.to(DType::I64))
    }
}
