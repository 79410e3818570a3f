//! What classifiers and regressors make of their scores: transforms, labels and maps.

use std::f64::consts::{PI, SQRT_2};

use tenstow_compiler::{Arithmetic, Builder, Formula, Tensor};
use tenstow_core::primitive::{Reduction, Unary};
use tenstow_core::{DType, Encoding, Result, Scalar, bail, ensure};

use super::attributes::List;
use crate::lower::item::Item;
use crate::lower::node::Node;

/// A score that `SOFTMAX_ZERO` takes for zero is no larger than this.
const NEARLY_ZERO: f64 = 1e-7;

/// The `post_transform` of a node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// Takes the attribute by name, or by number as `TreeEnsemble` has it.
    pub fn of(node: &Node<'_, '_>) -> Result<Self> {
        Ok(match (node.string("post_transform", ""), node.int("post_transform", 0)) {
            ("NONE", _) | ("", 0) => Self::None,
            ("SOFTMAX", _) | ("", 1) => Self::Softmax,
            ("LOGISTIC", _) | ("", 2) => Self::Logistic,
            ("SOFTMAX_ZERO", _) | ("", 3) => Self::SoftmaxZero,
            ("PROBIT", _) | ("", 4) => Self::Probit,
            ("", other) => bail!(InvalidModel, "its post_transform is {other}"),
            (other, _) => bail!(InvalidModel, "its post_transform is '{other}'"),
        })
    }

    /// Transforms the rows of a matrix. A single column is changed only by `Probit`.
    pub fn apply(self, graph: &mut Builder<'_>, scores: &Tensor) -> Result<Tensor> {
        match self {
            Self::Probit => graph.eval(probit(scores)),
            _ if scores.shape()[1].is(1) => Ok(scores.clone()),
            Self::None => Ok(scores.clone()),
            Self::Logistic => graph.unary(Unary::Sigmoid, scores),
            Self::Softmax => graph.softmax(scores, 1, false),
            Self::SoftmaxZero => {
                let largest = graph.reduce(Reduction::Max, scores, &[1])?;
                let counts = scores.apply(Unary::Abs).above(NEARLY_ZERO);
                let powers = graph.eval(counts.choose((scores - largest).apply(Unary::Exp), 0.0))?;
                let total = graph.reduce(Reduction::Sum, &powers, &[1])?;
                graph.eval(powers / total)
            }
        }
    }

    /// The scores `[N, 2]` of two classes, from the column of the second. The first has `sum` less that, unless the transform
    /// says what it must have. No softmax is applied.
    pub fn apply_to_second(self, graph: &mut Builder<'_>, second: &Tensor, sum: f64) -> Result<Tensor> {
        let (transform, sum) = match self {
            Self::Logistic => (self, 0.0),
            Self::Probit => (self, 1.0),
            _ => (Self::None, sum),
        };
        let signs = graph.literal(second.dtype(), &[2], [-1.0, 1.0].map(Scalar::Float))?;
        let offsets = graph.literal(second.dtype(), &[2], [sum, 0.0].map(Scalar::Float))?;
        graph.eval((second * signs + offsets).to(DType::F32)).and_then(|both| transform.apply(graph, &both))
    }
}

/// The quantile of the normal distribution, by Winitzki's approximation of the inverse error function. That is good to
/// three digits, and is what ONNX Runtime and ONNX's reference give.
fn probit(p: &Tensor) -> Formula {
    const A: f64 = 0.147;
    let x = p * 2.0 - 1.0;
    let log = ((1.0 - &x) * (1.0 + &x)).apply(Unary::Log);
    let middle = &log * 0.5 + 2.0 / (PI * A);
    let size = ((&middle * &middle - log / A).apply(Unary::Sqrt) - middle).apply(Unary::Sqrt);
    size * x.apply(Unary::Sign) * SQRT_2
}

/// The column of the first largest score of each row.
pub(super) fn best(graph: &mut Builder<'_>, scores: &Tensor) -> Result<Tensor> {
    Ok(graph.reduce(Reduction::ArgMax, scores, &[1])?.remove_axis(1))
}

/// The labels of a classifier's classes.
pub(super) struct Labels(List);

impl Labels {
    pub fn of(node: &mut Node<'_, '_>) -> Result<Self> {
        List::required(node, &["classlabels_strings", "classlabels_ints", "classlabels_int64s"]).map(Self)
    }

    pub fn len(&self) -> usize {
        self.0.values.len()
    }

    pub fn are_strings(&self) -> bool {
        self.0.are_strings
    }

    /// The labels of `classes`, which are positions in the list, or flags for the second.
    pub fn pick(&self, node: &mut Node<'_, '_>, classes: impl Into<Formula>) -> Result<Tensor> {
        let classes = node.graph.eval(classes.into().to(DType::I64))?;
        if self.0.values.iter().zip(0..).all(|(label, position)| label.as_i128() == position) {
            return Ok(classes);
        }
        let labels = self.0.tensor(node)?;
        node.graph.gather(&labels, &classes, 0)
    }
}

pub(super) fn zip_map(node: &mut Node<'_, '_>, _: &[Item]) -> Result<Item> {
    let values = super::attributes::samples(node)?;
    ensure!(values.dtype() == DType::F32, InvalidModel, "its input must be float32, not {}", values.dtype());
    let strings = node.attribute("classlabels_strings").map_or(&[][..], |labels| &labels.strings);
    let (count, keys) = match node.ints("classlabels_int64s").unwrap_or_default() {
        [] => {
            let keys = strings.iter().map(|key| String::from_utf8_lossy(key).into_owned());
            (strings.len(), Encoding::StringMaps(keys.collect()))
        }
        keys => (keys.len(), Encoding::IntegerMaps(keys.to_vec())),
    };
    node.graph.require_equal(&values.shape()[1], &count.into(), "its input has {} columns, but it has {} labels")?;
    Ok(Item::Maps(values, keys))
}
