//! Tensors that come from attributes and shapes.

use tenstow_compiler::{Arithmetic, Tensor};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Result, Scalar, bail, ensure};
use tenstow_ir::dim::{Dim, Real};

use super::{Lowering, Operator, one};
use crate::call::Call;
use crate::sizes::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("Constant", constant),
    one("ConstantOfShape", constant_of_shape).since(9),
    one("EyeLike", eye_like).since(9),
    one("OneHot", one_hot).since(9),
    one("Range", range).since(11),
    one("Range", range).microsoft(),
    Operator::new("Shape", Lowering::Sizes(shape)),
    Operator::new("Size", Lowering::Sizes(size)),
];

const ZERO_STEP: &str = "its step is zero";

fn constant(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let Some(value) = call.node.attribute.first() else { bail!(InvalidModel, "it has no value") };
    match (&value.name[..], &value.t) {
        ("value", Some(tensor)) => call.origin.constant(call.graph, tensor),
        ("sparse_value", _) => {
            call.origin.sparse_constant(call.graph, &value.sparse_tensor.clone().unwrap_or_default())
        }
        ("value_float", _) => call.graph.scalar(DType::F32, f64::from(value.f)),
        ("value_int", _) => call.graph.scalar(DType::I64, value.i),
        ("value_floats", _) => {
            call.graph.literal(DType::F32, &[value.floats.len()], value.floats.iter().map(|&x| Scalar::Float(x.into())))
        }
        ("value_ints", _) => call.graph.literal(DType::I64, &[value.ints.len()], value.ints.iter().map(|&x| x.into())),
        (name, _) => bail!(Unsupported, "the attribute '{name}' is not supported"),
    }
}

fn constant_of_shape(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let value = match call.attribute("value").and_then(|value| value.t.as_deref()) {
        Some(tensor) => call.origin.constant(call.graph, tensor)?,
        None => call.graph.scalar(DType::F32, 0.0)?,
    };
    let (value, shape) = (call.graph.reshape(&value, &[])?, call.dims(0)?);
    call.graph.expand(&value, &shape)
}

fn eye_like(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let like = call.value(0)?;
    let [rows, columns] = like.shape() else {
        bail!(InvalidModel, "its input must have rank 2, not {}", like.shape().len())
    };
    let diagonals = call.graph.iota(columns)? - call.graph.iota(rows)?.insert_axis(1);
    call.graph.eval(diagonals.equals(call.int("k", 0)).to(call.dtype("dtype", like.dtype())?))
}

fn one_hot(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let [indices, depth, values] = call.first()?;
    let depth = if depth.dtype().is_float() {
        call.graph.cast(&depth, DType::I64).and_then(|depth| call.graph.read_size(&depth))?
    } else {
        call.dim(1)?
    };
    call.graph.require_at_least(&depth, &Dim::ZERO, "its depth is {}, which is less than {}")?;
    let (values, rank) = (call.graph.reshape(&values, &[Dim::of(2)])?, indices.rank() + 1);
    let axis = call.axis(-1, rank)?;
    let mut wanted = indices.insert_axis(axis).to(DType::I64);
    if call.opset >= 11 {
        wanted = wanted.below(0).choose(&wanted + &depth, &wanted);
    }
    let classes = call.graph.iota(&depth)?.along(axis, rank);
    call.graph.eval(classes.equals(wanted).choose(values.at(0, 1), values.at(0, 0)))
}

fn range(call: &mut Call<'_, '_>) -> Result<Tensor> {
    let (start, step) = (call.scalar(0)?, call.scalar(2)?);
    let dtype = start.dtype();
    ensure!([call.value(1)?.dtype(), step.dtype()] == [dtype; 2], InvalidModel, "it needs inputs of one type");
    let ([first], [end], [pace]) = (&call.sizes_of(0)?[..], &call.sizes_of(1)?[..], &call.sizes_of(2)?[..]) else {
        bail!(InvalidModel, "its bounds must be scalars")
    };
    let count =
        if dtype.is_float() { float_count(call, [first, end, pace])? } else { count(call, [first, end, pace])? };
    let (indices, start) = (call.graph.iota(&count.saturated().at_least(&Dim::ZERO))?, call.graph.widen_half(&start)?);
    call.graph.eval((indices.to(start.dtype()) * step.to(start.dtype()) + start).to(dtype))
}

/// How many steps lead from the first integer to the last, rounded up. It is negative if they lead away.
fn count(call: &mut Call<'_, '_>, [first, end, step]: [&Dim; 3]) -> Result<Dim> {
    let exactly = |a: &Dim, op, b: &Dim| a.binary(op, b, DType::I64).expect("expressions have this function");
    let span = end - first;
    let overflows = exactly(end, Binary::Less, first) - exactly(&span, Binary::Less, &Dim::ZERO);
    let is_inexact = exactly(&span, Binary::Mod, step).cast(DType::I64, DType::Bool);
    let floor = span.wrapped(DType::I64).floor_div(&step.wrapped(DType::I64));
    let moves = step.cast(DType::I64, DType::Bool);
    let sizes = call.graph.as_sizes(&[moves, overflows, floor + is_inexact], DType::I64)?;
    call.graph.require_zero(&(&sizes[0] - 1), ZERO_STEP, &[])?;
    call.graph.require_zero(&sizes[1], "its bounds {} and {} are too far apart", &[first.clone(), end.clone()])?;
    Ok(sizes[2].clone())
}

/// The same for real sizes.
fn float_count(call: &mut Call<'_, '_>, [first, end, step]: [&Dim; 3]) -> Result<Dim> {
    // Doubling the bits drops the sign.
    call.graph.require_zero(&((step * 2).cast(DType::I64, DType::Bool) - 1), ZERO_STEP, &[])?;
    let steps = Real::Div.of(&Real::Sub.of(end, first), step);
    Ok(Real::ToInteger.of_one(&Real::Ceil.of_one(&steps)))
}

fn shape(call: &mut Call<'_, '_>) -> Result<Value> {
    let input = call.value(0)?;
    let rank = input.shape().len() as i64;
    let bound = |name, default| match call.int(name, default) {
        index if index < 0 => (index + rank).max(0) as usize,
        index => index.min(rank) as usize,
    };
    let dims = input.shape().get(bound("start", 0)..bound("end", rank)).unwrap_or_default();
    call.sizes.value(call.graph, dims.to_vec(), &[dims.len()], DType::I64)
}

fn size(call: &mut Call<'_, '_>) -> Result<Value> {
    let count = Dim::product(call.value(0)?.shape());
    call.sizes.value(call.graph, vec![count], &[], DType::I64)
}
