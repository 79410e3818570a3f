//! Activation functions.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result, bail};

use super::{Operator, one};
use crate::call::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("BiasGelu", |call| biased(call, Unary::Gelu)).microsoft(),
    one("Celu", by_name).since(12),
    one("Clip", clip),
    one("Elu", by_name),
    one("FastGelu", |call| biased(call, Unary::GeluTanh)).microsoft(),
    one("GeGLU", |call| gated(call, gelu)).since(29),
    one("Gelu", |call| of_input(call, gelu)).since(20),
    one("Gelu", |call| of_input(call, gelu)).microsoft(),
    one("HardSigmoid", by_name),
    one("HardSwish", by_name).since(14),
    one("Hardmax", |call| along_rows(call, hardmax)),
    one("LeakyRelu", by_name),
    one("LogSoftmax", |call| along_rows(call, |call, x, axis| call.graph.softmax(x, axis, true))),
    one("Mish", by_name).since(18),
    one("PRelu", |call| call.first().and_then(|[x, slope]| call.graph.eval(below_zero(&x, &x * slope)))),
    one("QuickGelu", |call| of_input(call, |call, x| Ok(swish(x, call.float("alpha", 1.702))))).microsoft(),
    one("Relu", by_name),
    one("Selu", by_name),
    one("Shrink", |call| of_input(call, shrink)).since(9),
    one("Sigmoid", by_name),
    one("Softmax", |call| along_rows(call, |call, x, axis| call.graph.softmax(x, axis, false))),
    one("Softplus", by_name),
    one("Softsign", by_name),
    one("SwiGLU", |call| gated(call, |call, x| Ok(swish(x, call.float("alpha", 1.0))))).since(28),
    one("Swish", |call| of_input(call, |call, x| Ok(swish(x, call.float("alpha", 1.0))))).since(24),
    one("Tanh", by_name),
    one("ThresholdedRelu", by_name).since(10),
];

/// The function that ONNX calls `name`. `given` has those of its parameters alpha, beta and gamma that were given.
pub(super) fn activation(name: &str, x: &Tensor, given: [Option<f64>; 3]) -> Result<Formula> {
    let [alpha, beta, gamma] = given.map(|given| move |default: f32| given.unwrap_or(default.into()));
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

/// The parameters of an activation, from the attributes whose names start with `prefix`.
fn parameters(call: &Call<'_, '_>, prefix: &str) -> [Option<f64>; 3] {
    ["alpha", "beta", "gamma"].map(|name| call.attribute(&format!("{prefix}{name}")).map(|given| given.f.into()))
}

/// `x` after the activation that ONNX Runtime's optimiser has moved into the node's attributes.
pub(super) fn fused_activation(call: &mut Call<'_, '_>, x: Tensor) -> Result<Tensor> {
    let given = match call.attribute("activation_params") {
        Some(listed) => [0, 1, 2].map(|index| listed.floats.get(index).map(|&value| value.into())),
        None => parameters(call, "activation_"),
    };
    match call.string("activation", "") {
        "" => Ok(x),
        name => call.graph.eval(activation(name, &x, given)?),
    }
}

type Function = fn(&Call<'_, '_>, &Tensor) -> Result<Formula>;

fn of_input(call: &mut Call<'_, '_>, function: Function) -> Result<Tensor> {
    let x = call.input(0)?;
    call.graph.eval(function(call, &x)?)
}

fn by_name(call: &mut Call<'_, '_>) -> Result<Tensor> {
    of_input(call, |call, x| activation(&call.node.op_type, x, parameters(call, "")))
}

/// `negative` where `x` is below zero, and `x` elsewhere.
fn below_zero(x: &Tensor, negative: Formula) -> Formula {
    x.below(0).choose(negative, x)
}

fn gelu(call: &Call<'_, '_>, x: &Tensor) -> Result<Formula> {
    match call.string("approximate", "none") {
        "none" => Ok(x.apply(Unary::Gelu)),
        "tanh" => Ok(x.apply(Unary::GeluTanh)),
        other => bail!(InvalidModel, "its approximation is '{other}'"),
    }
}

fn swish(x: &Tensor, alpha: f64) -> Formula {
    if alpha == 1.0 { x.apply(Unary::Silu) } else { x * (x * alpha).apply(Unary::Sigmoid) }
}

fn shrink(call: &Call<'_, '_>, x: &Tensor) -> Result<Formula> {
    let (bound, bias) = (call.float("lambd", 0.5), call.float("bias", 0.0));
    let real = if x.dtype().is_float() { x.formula() } else { x.to(DType::F64) };
    // No float holds every `int64`, so a whole bias is added as an integer.
    let value = if bias.fract() == 0.0 { x.formula() } else { real.clone() };
    Ok(real.below(-bound).choose(&value + bias, real.above(bound).choose(&value - bias, 0)).to(x.dtype()))
}

/// A function of the first input, times the second.
fn gated(call: &mut Call<'_, '_>, function: Function) -> Result<Tensor> {
    let [gate, value] = call.first()?;
    call.graph.require_shape("the second input", &value, gate.shape())?;
    let wide = call.graph.widen_half(&gate)?;
    call.graph.eval((function(call, &wide)? * value.to(wide.dtype())).to(gate.dtype()))
}

fn biased(call: &mut Call<'_, '_>, op: Unary) -> Result<Tensor> {
    let (x, bias) = (call.input(0)?, call.optional(1)?);
    call.graph.eval(bias.map_or(x.formula(), |bias| &x + bias).apply(op))
}

fn clip(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let mut x = call.input(0)?.formula();
    for (op, name, index) in [(Binary::Max, "min", 1), (Binary::Min, "max", 2)] {
        if let Some(bound) = call.attribute(name) {
            x = x.combine(op, f64::from(bound.f));
        } else if let Some(bound) = call.optional_scalar(index)? {
            x = x.combine(op, bound);
        }
    }
    call.graph.eval(x)
}

/// Applies `function` along the attribute `axis`. Before opset 13, all the axes from that one on count as one.
fn along_rows(
    call: &mut Call<'_, '_>,
    function: fn(&mut Call<'_, '_>, &Tensor, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let x = call.input(0)?;
    if call.opset >= 13 {
        return function(call, &x, call.axis(-1, x.rank())?);
    }
    let axis = call.axis(1, x.rank())?;
    let rows = call.graph.flatten_from(&x, axis)?;
    function(call, &rows, axis).and_then(|result| call.graph.reshape(&result, x.shape()))
}

fn hardmax(call: &mut Call<'_, '_>, x: &Tensor, axis: usize) -> Result<Tensor> {
    call.graph.is_first_largest(x, axis).and_then(|is_best| call.graph.cast(&is_best, x.dtype()))
}
