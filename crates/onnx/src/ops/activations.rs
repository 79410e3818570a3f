//! Activation functions.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail};

use super::normalization::per_channel;
use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("Affine", by_name),
    one("BiasGelu", |node| node.input(0).and_then(|x| biased(node, x, 1, Unary::Gelu))).microsoft(),
    one("Celu", by_name).since(12),
    one("Clip", clip),
    one("Elu", by_name),
    one("FastGelu", |node| node.input(0).and_then(|x| biased(node, x, 1, Unary::GeluTanh))).microsoft(),
    one("GeGLU", |node| gated(node, gelu)).since(29),
    one("Gelu", |node| of_input(node, gelu)).since(20),
    one("Gelu", |node| of_input(node, gelu)).microsoft(),
    one("HardSigmoid", by_name),
    one("HardSwish", by_name).since(14),
    one("Hardmax", |node| along_rows(node, hardmax)),
    one("LeakyRelu", by_name),
    one("LogSoftmax", |node| along_rows(node, |node, x, axis| node.graph.softmax(x, axis, true))),
    one("Mish", by_name).since(18),
    one("ParametricSoftplus", by_name),
    one("PRelu", parametric_relu),
    one("QuickGelu", |node| of_input(node, |node, x| Ok(swish(x, node.float("alpha", 1.702))))).microsoft(),
    one("Relu", by_name),
    one("ScaledTanh", by_name),
    one("Selu", by_name),
    one("Shrink", |node| of_input(node, shrink)).since(9),
    one("Sigmoid", by_name),
    one("Softmax", |node| along_rows(node, |node, x, axis| node.graph.softmax(x, axis, false))),
    one("Softplus", by_name),
    one("Softsign", by_name),
    one("SwiGLU", |node| gated(node, |node, x| Ok(swish(x, node.float("alpha", 1.0))))).since(28),
    one("Swish", |node| of_input(node, |node, x| Ok(swish(x, node.float("alpha", 1.0))))).since(24),
    one("Tanh", by_name),
    one("ThresholdedRelu", by_name),
];

/// The parameters that a node gives for an activation. Each that is `None` has the activation's default.
#[derive(Clone, Copy)]
pub(super) struct Parameters {
    pub alpha: Option<f64>,
    pub beta: Option<f64>,
    pub gamma: Option<f64>,
}

impl Parameters {
    /// Takes alpha, beta and gamma from `values`, in that order, as far as it has any.
    pub fn from_list(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = values.into_iter().fuse();
        Self { alpha: values.next(), beta: values.next(), gamma: values.next() }
    }

    /// Reads the attributes `alpha`, `beta` and `gamma`, each with `prefix` before its name.
    fn from_attributes(node: &Node<'_, '_>, prefix: &str) -> Self {
        let get = |name: &str| node.attribute(&format!("{prefix}{name}")).map(|given| given.f.into());
        Self { alpha: get("alpha"), beta: get("beta"), gamma: get("gamma") }
    }
}

/// The formula for the activation of `x` that has the ONNX name `name`.
pub(super) fn activation(name: &str, x: &Tensor, given: Parameters) -> Result<Formula> {
    let [alpha, beta, gamma] =
        [given.alpha, given.beta, given.gamma].map(|given| move |default: f32| given.unwrap_or(default.into()));
    let exponential = |alpha: f64, exponent: Formula| below_zero(x, (exponent.apply(Unary::Exp) - 1) * alpha);
    Ok(match name {
        "Affine" => x * alpha(1.0) + beta(0.0),
        "Celu" => exponential(alpha(1.0), x / alpha(1.0)),
        "Clip" => x.at_least(alpha(f32::NEG_INFINITY)).at_most(beta(f32::INFINITY)),
        "Elu" => exponential(alpha(1.0), x.formula()),
        "HardSigmoid" => (x * alpha(0.2) + beta(0.5)).at_least(0).at_most(1),
        "HardSwish" => x.apply(Unary::HardSwish),
        "LeakyRelu" => below_zero(x, x * alpha(0.01)),
        "Mish" => x * x.apply(Unary::Softplus).apply(Unary::Tanh),
        "ParametricSoftplus" => (x * beta(1.0)).apply(Unary::Softplus) * alpha(1.0),
        "Relu" => x.at_least(0),
        "ScaledTanh" => (x * beta(1.0)).apply(Unary::Tanh) * alpha(1.0),
        "Selu" => exponential(alpha(1.673_263_2), x.formula()) * gamma(1.050_701),
        "Sigmoid" => x.apply(Unary::Sigmoid),
        "Softplus" => x.apply(Unary::Softplus),
        "Softsign" => x / (x.apply(Unary::Abs) + 1),
        "Tanh" => x.apply(Unary::Tanh),
        "ThresholdedRelu" => x.above(alpha(1.0)).choose(x, 0),
        _ => bail!(Unsupported, "the activation '{name}' is not supported"),
    })
}

/// Applies to `x` the activation that ONNX Runtime's optimiser has fused into the node's attributes, if there is one.
pub(super) fn fused_activation(node: &mut Node<'_, '_>, x: Tensor) -> Result<Tensor> {
    let given = match node.attribute("activation_params") {
        Some(listed) => Parameters::from_list(listed.floats.iter().map(|&value| value.into())),
        None => Parameters::from_attributes(node, "activation_"),
    };
    match node.string("activation", "") {
        "" => Ok(x),
        name => node.graph.eval(activation(name, &x, given)?),
    }
}

type Function = fn(&Node<'_, '_>, &Tensor) -> Result<Formula>;

fn of_input(node: &mut Node<'_, '_>, function: Function) -> Result<Tensor> {
    let x = node.input(0)?;
    node.graph.eval(function(node, &x)?)
}

/// Applies the [`activation`] that has the name of the node's operator.
fn by_name(node: &mut Node<'_, '_>) -> Result<Tensor> {
    of_input(node, |node, x| activation(&node.proto.op_type, x, Parameters::from_attributes(node, "")))
}

/// Selects `negative` where `x` is below zero, and `x` elsewhere.
fn below_zero(x: &Tensor, negative: Formula) -> Formula {
    x.below(0).choose(negative, x)
}

fn parametric_relu(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [x, slope] = node.first()?;
    // Before opset 7, a vector has a slope for each channel.
    let slope = if node.opset < 7 && slope.rank() == 1 { per_channel(slope, &x)? } else { slope };
    node.graph.eval(below_zero(&x, &x * slope))
}

fn gelu(node: &Node<'_, '_>, x: &Tensor) -> Result<Formula> {
    match node.string("approximate", "none") {
        "none" => Ok(x.apply(Unary::Gelu)),
        "tanh" => Ok(x.apply(Unary::GeluTanh)),
        other => bail!(InvalidModel, "its approximation is '{other}'"),
    }
}

fn swish(x: &Tensor, alpha: f64) -> Formula {
    if alpha == 1.0 { x.apply(Unary::Silu) } else { x * (x * alpha).apply(Unary::Sigmoid) }
}

fn shrink(node: &Node<'_, '_>, x: &Tensor) -> Result<Formula> {
    let (bound, bias) = (node.float("lambd", 0.5), node.float("bias", 0.0));
    let real = if x.dtype().is_float() { x.formula() } else { x.to(DType::F64) };
    // No float holds every `int64`, so a whole bias is added as an integer.
    let value = if bias.fract() == 0.0 { x.formula() } else { real.clone() };
    Ok(real.below(-bound).choose(&value + bias, real.above(bound).choose(&value - bias, 0)).to(x.dtype()))
}

/// Lowers a gated linear unit: `function` of the first input, times the second input.
fn gated(node: &mut Node<'_, '_>, function: Function) -> Result<Tensor> {
    let [gate, value] = node.first()?;
    node.graph.require_shape("the second input", &value, gate.shape())?;
    let wide = node.graph.widen_half(&gate)?;
    node.graph.eval((function(node, &wide)? * value.to(wide.dtype())).to(gate.dtype()))
}

/// Applies `op` to the sum of `x` and the optional input `bias`.
pub(super) fn biased(node: &mut Node<'_, '_>, x: Tensor, bias: usize, op: Unary) -> Result<Tensor> {
    let bias = node.optional(bias)?;
    node.graph.eval(bias.map_or(x.formula(), |bias| &x + bias).apply(op))
}

fn clip(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let mut x = node.input(0)?.formula();
    for (op, name, index) in [(Binary::Max, "min", 1), (Binary::Min, "max", 2)] {
        if let Some(bound) = node.attribute(name) {
            x = x.combine(op, f64::from(bound.f));
        } else if let Some(bound) = node.optional_scalar(index)? {
            x = x.combine(op, bound);
        }
    }
    node.graph.eval(x)
}

/// Applies `function` along the attribute `axis`. Before opset 13, that axis and all later ones are flattened into one.
fn along_rows(
    node: &mut Node<'_, '_>,
    function: fn(&mut Node<'_, '_>, &Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = node.input(0)?;
    if node.opset >= 13 {
        return function(node, &x, node.axis(-1, x.rank())?);
    }
    let axis = node.axis(1, x.rank())?;
    let rows = node.graph.flatten_from(&x, axis)?;
    function(node, &rows, axis).and_then(|result| node.graph.reshape(&result, x.shape()))
}

fn hardmax(node: &mut Node<'_, '_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    node.graph.is_first_largest(x, axis).and_then(|is_best| node.graph.cast(&is_best, x.dtype()))
}
