//! Operators that make tensors from attributes and shapes.

use tenstow_compiler::{Arithmetic, Formula, Tensor};
use tenstow_core::primitive::Binary;
use tenstow_core::{DType, Result, bail, ensure};
use tenstow_ir::dim::{Dim, Real};

use crate::file::sparse;
use crate::lower::node::Node;
use crate::lower::operator::{Lowering, Operator, one};
use crate::lower::shape_values::Value;

pub(super) const OPERATORS: &[Operator] = &[
    one("Constant", constant),
    one("ConstantOfShape", constant_of_shape).since(9),
    one("EyeLike", eye_like).since(9),
    one("OneHot", one_hot).since(9),
    one("Range", range).since(11),
    one("Range", range_with_default_step).microsoft(),
    Operator::new("Shape", Lowering::Sizes(shape)),
    Operator::new("Size", Lowering::Sizes(size)),
];

const ZERO_STEP: &str = "its step is zero";

fn constant(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let Some(value) = node.proto.attribute.first() else { bail!(InvalidModel, "it has no value") };
    match (&value.name[..], &value.t) {
        ("value", Some(tensor)) => node.origin.constant(node.graph, tensor),
        ("sparse_value", _) => {
            sparse::constant(node.origin, node.graph, &value.sparse_tensor.clone().unwrap_or_default())
        }
        ("value_float", _) => node.graph.scalar(DType::F32, f64::from(value.f)),
        ("value_int", _) => node.graph.scalar(DType::I64, value.i),
        ("value_floats", _) => node.origin.vector(node.graph, value, DType::F32),
        ("value_ints", _) => node.origin.vector(node.graph, value, DType::I64),
        ("value_string", _) => node.origin.strings.constant(node.graph, &[], std::slice::from_ref(&value.s)),
        ("value_strings", _) => node.origin.strings.constant(node.graph, &[value.strings.len()], &value.strings),
        (name, _) => bail!(Unsupported, "the attribute '{name}' is not supported"),
    }
}

fn constant_of_shape(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let value = match node.attribute("value").and_then(|value| value.t.as_deref()) {
        Some(tensor) => node.origin.constant(node.graph, tensor)?,
        None => node.graph.scalar(DType::F32, 0.0)?,
    };
    node.fix_len_by_rank(0, Some)?;
    let (value, shape) = (node.graph.reshape(&value, &[])?, node.dims(0)?);
    node.graph.expand(&value, &shape)
}

fn eye_like(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let like = node.value(0)?;
    let [rows, columns] = like.shape() else {
        bail!(InvalidModel, "its input must have rank 2, not {}", like.shape().len())
    };
    let (k, dtype) = (node.int("k", 0), node.dtype("dtype", like.dtype())?);
    by_diagonals(node, [rows, columns], |diagonal| diagonal.equals(k).to(dtype))
}

/// The matrix whose elements are a function of their column less their row. Only one vector is computed, and each row
/// is a copy of a window on it.
pub(super) fn by_diagonals(
    node: &mut Node<'_, '_>,
    [rows, columns]: [&Dim; 2],
    function: impl FnOnce(Formula) -> Formula,
) -> Result<Tensor> {
    let diagonals = node.graph.iota(&(rows + columns))? - (rows - 1);
    let windows = node.graph.eval(function(diagonals))?.windows(0, rows, &Dim::ONE, columns, &Dim::ONE);
    node.graph.slice(&windows, 0, &(rows - 1).at_least(&Dim::ZERO), rows, -1)
}

fn one_hot(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let [indices, depth, values] = node.first()?;
    let depth = if depth.dtype().is_float() {
        node.graph.cast(&depth, DType::I64).and_then(|depth| node.graph.read_size(&depth))?
    } else {
        node.dim(1)?
    };
    node.graph.require_at_least(&depth, &Dim::ZERO, "its depth is {}, which is less than {}")?;
    let (values, rank) = (node.graph.reshape(&values, &[Dim::of(2)])?, indices.rank() + 1);
    let axis = node.axis(-1, rank)?;
    let mut wanted = indices.insert_axis(axis).to(DType::I64);
    if node.opset >= 11 {
        wanted = wanted.below(0).choose(&wanted + &depth, &wanted);
    }
    let classes = node.graph.iota(&depth)?.along(axis, rank);
    node.graph.eval(classes.equals(wanted).choose(values.at(0, 1), values.at(0, 0)))
}

fn range_with_default_step(node: &mut Node<'_, '_>) -> Result<Tensor> {
    if !node.has_input(2) {
        let one = node.graph.scalar(node.value(0)?.dtype(), 1)?;
        node.inputs.resize(3, None);
        node.inputs[2] = Some(Value::Tensor(one));
    }
    range(node)
}

fn range(node: &mut Node<'_, '_>) -> Result<Tensor> {
    (0..3).try_for_each(|index| node.fix_len(index, 1))?;
    let (start, step) = (node.scalar(0)?, node.scalar(2)?);
    let dtype = start.dtype();
    ensure!([node.value(1)?.dtype(), step.dtype()] == [dtype; 2], InvalidModel, "it needs inputs of one type");
    let ([first], [end], [pace]) = (&node.sizes_of(0)?[..], &node.sizes_of(1)?[..], &node.sizes_of(2)?[..]) else {
        bail!(InvalidModel, "its bounds must be scalars")
    };
    let count =
        if dtype.is_float() { float_count(node, [first, end, pace])? } else { count(node, [first, end, pace])? };
    let (indices, start) = (node.graph.iota(&count.saturated().at_least(&Dim::ZERO))?, node.graph.widen_half(&start)?);
    let (indices, is_unit) = (indices.to(start.dtype()), !dtype.is_float() && pace.is(1));
    let steps = if is_unit { indices } else { indices * step.to(start.dtype()) };
    node.graph.eval(if is_unit && first.is(0) { steps } else { steps + start }.to(dtype))
}

/// The length of a `Range` of integers: the number of steps from `first` to `end`, rounded up. It is negative if the
/// steps lead away from `end`.
fn count(node: &mut Node<'_, '_>, [first, end, step]: [&Dim; 3]) -> Result<Dim> {
    let exactly = |a: &Dim, op, b: &Dim| a.binary(op, b, DType::I64).expect("expressions have this function");
    let span = end - first;
    let overflows = exactly(end, Binary::Less, first) - exactly(&span, Binary::Less, &Dim::ZERO);
    let is_inexact = exactly(&span, Binary::Mod, step).cast(DType::I64, DType::Bool);
    let floor = span.wrapped(DType::I64).floor_div(&step.wrapped(DType::I64));
    let moves = step.cast(DType::I64, DType::Bool);
    let sizes = node.graph.as_sizes(&[moves, overflows, floor + is_inexact], DType::I64)?;
    node.graph.require_zero(&(&sizes[0] - 1), ZERO_STEP, &[])?;
    node.graph.require_zero(&sizes[1], "its bounds {} and {} are too far apart", &[first.clone(), end.clone()])?;
    Ok(sizes[2].clone())
}

/// The length of a `Range` of floats, whose bounds and step are [real](Real) sizes. It is negative if the steps lead
/// away from `end`.
fn float_count(node: &mut Node<'_, '_>, [first, end, step]: [&Dim; 3]) -> Result<Dim> {
    // Doubling a float's bits drops its sign, so -0.0 counts as a zero step too.
    node.graph.require_zero(&((step * 2).cast(DType::I64, DType::Bool) - 1), ZERO_STEP, &[])?;
    let steps = Real::Div.of(&Real::Sub.of(end, first), step);
    Ok(Real::ToInteger.of_one(&Real::Ceil.of_one(&steps)))
}

fn shape(node: &mut Node<'_, '_>) -> Result<Value> {
    let input = node.value(0)?;
    let rank = input.shape().len() as i64;
    let bound = |name, default| match node.int(name, default) {
        index if index < 0 => (index + rank).max(0) as usize,
        index => index.min(rank) as usize,
    };
    let dims = input.shape().get(bound("start", 0)..bound("end", rank)).unwrap_or_default();
    node.sizes.value(node.graph, dims.to_vec(), &[dims.len()], DType::I64)
}

fn size(node: &mut Node<'_, '_>) -> Result<Value> {
    let count = Dim::product(node.value(0)?.shape());
    node.sizes.value(node.graph, vec![count], &[], DType::I64)
}
