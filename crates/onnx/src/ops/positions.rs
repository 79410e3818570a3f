//! Where the elements of a resized axis lie in its input.
//!
//! A position is a ratio of integers wherever the scale is one, so ties fall as the standard says at any length.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail};
use tenstow_ir::dim::Dim;

use crate::call::Call;

/// ONNX Runtime takes a position that is this close to the middle between two elements to lie on it.
const TIE: f64 = 1e-6;

/// How many elements of the result there are for each of the input.
#[derive(Clone)]
pub(super) enum Scale {
    /// The first size over the second. Both are at least 1.
    Ratio(Dim, Dim),
    /// A `float32` scalar that is data, or has itself been rounded, as 0.3 has. Positions are then computed in
    /// `float32`, as ONNX Runtime does, which mostly undoes that rounding.
    Rounded(Tensor),
}

impl Scale {
    pub fn as_float(&self) -> Formula {
        match self {
            Self::Ratio(over, under) => Formula::from(over).to(DType::F32) / under,
            Self::Rounded(scale) => scale.formula(),
        }
    }

    fn shrinks(&self) -> Formula {
        match self {
            Self::Ratio(over, under) => Formula::from(over).below(under),
            Self::Rounded(scale) => scale.below(1),
        }
    }
}

/// What happens to one axis.
pub(super) struct Scaling {
    pub axis: usize,
    pub from: Dim,
    pub to: Dim,
    /// It can differ from the ratio of the sizes.
    pub scale: Scale,
    /// The scale, if it is a whole number that is known now.
    pub whole: Option<i64>,
    /// The start and the end of the region to take, as fractions of the axis.
    pub region: Option<[Tensor; 2]>,
}

/// A column with a position for each element of the result.
pub(super) enum Positions {
    /// `index + rest / denominator`, all in `int64`, where the fraction is from 0 up to 1.
    Exact {
        index: Tensor,
        rest: Tensor,
        denominator: Tensor,
    },
    Rounded(Tensor),
}

impl Positions {
    /// `mode` is the `coordinate_transformation_mode`. Positions that cannot be exact have the type `dtype`.
    pub fn of(call: &mut Call<'_, '_>, scaling: &Scaling, mode: &str, dtype: DType) -> Result<Self> {
        let Scaling { from, to, scale, region, .. } = scaling;
        call.graph.require_at_least(from, &to.at_most(&Dim::ONE), "an axis of size {} is too short: it needs {}")?;
        let (index, steps) = (call.graph.iota(to)?.insert_axis(1), (to - 1).at_least(&Dim::ONE));
        let is_single = Formula::from(to).equals(1);
        // In elements of the result, `index + shift / 2` is divided by the scale. In those of the input, `back / 2` is
        // then taken off.
        let (shift, back) = match (mode, region) {
            ("asymmetric", _) => (Dim::ZERO, Dim::ZERO),
            ("half_pixel", _) => (Dim::ONE, Dim::ONE),
            ("pytorch_half_pixel", _) => [(); 2].map(|()| Dim::ONE.less_than(to)).into(),
            ("half_pixel_symmetric", _) => (Dim::ONE - to, Dim::ONE - from),
            ("tf_half_pixel_for_nn", _) => (Dim::ONE, Dim::ZERO),
            ("align_corners", _) | ("tf_crop_and_resize", None) => {
                return Self::exact(call, index * (from - 1), steps);
            }
            ("tf_crop_and_resize", Some([start, end])) => {
                let along = is_single.choose(0.5, index.to(dtype)) * (end - start).to(dtype) * (from - 1) / steps;
                return call.graph.eval(start.to(dtype) * (from - 1) + along).map(Self::Rounded);
            }
            (other, _) => bail!(InvalidModel, "its coordinate_transformation_mode is '{other}'"),
        };
        let twice = index * 2 + shift;
        match scale {
            Scale::Ratio(over, under) => Self::exact(call, twice * under - back * over, over * 2),
            Scale::Rounded(scale) => {
                call.graph.eval((twice.to(dtype) / scale.to(dtype) - back) * 0.5).map(Self::Rounded)
            }
        }
    }

    fn exact(call: &mut Call<'_, '_>, numerators: Formula, denominator: Dim) -> Result<Self> {
        let (numerators, denominator) = (call.graph.eval(numerators)?, call.graph.eval(denominator)?);
        let rest = call.graph.eval(numerators.combine(Binary::Mod, &denominator))?;
        Ok(Self::Exact { index: call.graph.eval((numerators - &rest) / &denominator)?, rest, denominator })
    }

    /// The `int64` index at or before each position, and how far after that the position lies, as `dtype`.
    pub fn split(&self, dtype: DType) -> (Formula, Formula) {
        match self {
            Self::Exact { index, rest, denominator } => (index.formula(), rest.to(dtype) / denominator.to(dtype)),
            Self::Rounded(at) => (at.apply(Unary::Floor).to(DType::I64), (at - at.apply(Unary::Floor)).to(dtype)),
        }
    }

    /// The `int64` index that each position rounds to. `mode` is the `nearest_mode`.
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
