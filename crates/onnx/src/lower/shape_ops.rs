//! Arithmetic on shape values: the elementwise operators and reductions that fold into size expressions.

use tenstow_core::primitive::{Binary, Unary};
use tenstow_core::{DType, Result};
use tenstow_ir::dim::{Dim, Real};

use super::node::Node;
use super::shape_values::{Value, fixed_shape, is_short};
use crate::file::tensors::dtype_of;

/// A function from one element of each input to one element of the result, or to `None` if no size expression can hold
/// it.
type Function = Box<dyn Fn(&[Dim]) -> Option<Dim>>;

fn is_size_type(dtype: DType) -> bool {
    matches!(dtype, DType::I64 | DType::I32 | DType::Bool | DType::F32 | DType::F64)
}

/// Folds the node into size expressions. Returns `None` if its operator or its inputs do not allow that.
pub(super) fn compute(node: &mut Node<'_, '_>) -> Result<Option<Value>> {
    let inputs: Vec<Value> = node.inputs.iter().flatten().cloned().collect();
    if !inputs.iter().all(|input| is_short(input.shape()) && is_size_type(input.dtype())) {
        return Ok(None);
    }
    if node.proto.op_type.starts_with("Reduce") {
        return reduce(node, &inputs[0]);
    }
    let operand_type = inputs[inputs.len() - 1].dtype();
    let found = match &node.proto.op_type[..] {
        "Cast" if inputs.len() == 1 && node.small.output.is_none() => {
            conversion(operand_type, dtype_of(node.int("to", 0))?)
        }
        "Where" if inputs.len() == 3 => Some((operand_type, Box::new(select) as Function)),
        _ if inputs.iter().any(|input| input.dtype() != operand_type) => None,
        "Clip" if node.proto.attribute.is_empty() => {
            Some((operand_type, clip(operand_type, [1, 2].map(|index| node.has_input(index)))))
        }
        name if operand_type.is_float() => on_reals(name, inputs.len()).map(|function| (operand_type, function)),
        name => on_integers(name, inputs.len(), operand_type, node.flag("fmod")),
    };
    let Some((dtype, function)) = found else { return Ok(None) };

    let shape = node.graph.broadcast_shapes(inputs.iter().map(Value::shape))?;
    let mut columns = Vec::new();
    for mut input in inputs {
        let (Value::Tensor(tensor) | Value::Sizes { positions: tensor, .. }) = &mut input;
        *tensor = node.graph.expand(tensor, &shape)?;
        let Some(dims) = node.sizes.dims(node.graph, &input)? else { return Ok(None) };
        columns.push(dims);
    }
    let element = |index: usize| {
        let result = function(&columns.iter().map(|column| column[index].clone()).collect::<Vec<_>>())?;
        Some(if dtype == DType::F32 { Real::Single.of_one(&result) } else { result })
    };
    let elements = (0..columns[0].len()).map(element).collect::<Option<_>>();
    elements.map(|elements| node.sizes.value(node.graph, elements, &fixed_shape(&shape), dtype)).transpose()
}

/// `Where` on one element, from a condition of 0 or 1 and the two choices.
fn select(x: &[Dim]) -> Option<Dim> {
    Some(&x[0] * (&x[1] - &x[2]) + &x[2])
}

/// Folds `elements` with `op`, from left to right.
fn combine(op: Binary, elements: &[Dim], dtype: DType) -> Option<Dim> {
    let (first, rest) = elements.split_first()?;
    rest.iter().try_fold(first.clone(), |total, next| total.binary(op, next, dtype))
}

/// The result type and the function of the operator `name` on `count` integers or booleans.
fn on_integers(name: &str, count: usize, operand_type: DType, fmod: bool) -> Option<(DType, Function)> {
    let unary = |op| Some((operand_type, Box::new(move |x: &[Dim]| x[0].unary(op, operand_type)) as Function));
    let swapped = |op| Some((DType::Bool, Box::new(move |x: &[Dim]| x[1].binary(op, &x[0], operand_type)) as Function));
    let op = match (name, count) {
        ("Neg", 1) => return unary(Unary::Neg),
        ("Abs", 1) => return unary(Unary::Abs),
        ("Not", 1) => return unary(Unary::Not),
        ("Greater", 2) => return swapped(Binary::Less),
        ("GreaterOrEqual", 2) => return swapped(Binary::LessOrEqual),
        ("Add", 2) => Binary::Add,
        ("Sub", 2) => Binary::Sub,
        ("Mul", 2) => Binary::Mul,
        ("Div", 2) => Binary::Div,
        ("Mod", 2) if fmod => Binary::Rem,
        ("Mod", 2) => Binary::Mod,
        ("Pow", 2) => Binary::Pow,
        ("Min", _) => Binary::Min,
        ("Max", _) => Binary::Max,
        ("And", 2) => Binary::And,
        ("Or", 2) => Binary::Or,
        ("Equal", 2) => Binary::Equal,
        ("Less", 2) => Binary::Less,
        ("LessOrEqual", 2) => Binary::LessOrEqual,
        _ => return None,
    };
    let dtype = if op.is_comparison() { DType::Bool } else { operand_type };
    op.accepts(operand_type).then(|| (dtype, Box::new(move |x: &[Dim]| combine(op, x, operand_type)) as Function))
}

/// The function of the operator `name` on `count` floats.
fn on_reals(name: &str, count: usize) -> Option<Function> {
    let function = match (name, count) {
        ("Floor", 1) => Real::Floor,
        ("Ceil", 1) => Real::Ceil,
        ("Sqrt", 1) => Real::Sqrt,
        ("Add", 2) => Real::Add,
        ("Sub", 2) => Real::Sub,
        ("Mul", 2) => Real::Mul,
        ("Div", 2) => Real::Div,
        ("Pow", 2) => Real::Pow,
        ("Min", 2) => Real::Min,
        ("Max", 2) => Real::Max,
        _ => return None,
    };
    Some(Box::new(move |x| Some(function.of(&x[0], x.get(1).unwrap_or(&Dim::ZERO)))))
}

fn conversion(from: DType, to: DType) -> Option<(DType, Function)> {
    let function = move |x: &[Dim]| match (from.is_float(), to.is_float()) {
        (false, false) => Some(x[0].cast(from, to)),
        (false, true) => Some(Real::FromInteger.of_one(&x[0].wrapped(from))),
        (true, false) => (to != DType::Bool).then(|| Real::ToInteger.of_one(&x[0])),
        (true, true) => Some(x[0].clone()),
    };
    is_size_type(to).then(|| (to, Box::new(function) as Function))
}

fn clip(dtype: DType, [has_low, has_high]: [bool; 2]) -> Function {
    let steps = [(has_low, Binary::Max, Real::Max), (has_high, Binary::Min, Real::Min)];
    Box::new(move |x| {
        let mut bounds = steps.iter().filter(|(is_given, ..)| *is_given).zip(&x[1..]);
        bounds.try_fold(x[0].clone(), |value, (&(_, op, real), bound)| match dtype.is_float() {
            true => Some(real.of(&value, bound)),
            false => value.binary(op, bound, dtype),
        })
    })
}

/// Folds a reduction of a vector of integers. Returns `None` for any other reduction.
fn reduce(node: &mut Node<'_, '_>, input: &Value) -> Result<Option<Value>> {
    let op = match &node.proto.op_type[..] {
        _ if input.shape().len() != 1 || !input.dtype().is_integer() || node.flag("noop_with_empty_axes") => {
            return Ok(None);
        }
        "ReduceProd" => Binary::Mul,
        "ReduceSum" => Binary::Add,
        "ReduceMax" => Binary::Max,
        "ReduceMin" => Binary::Min,
        _ => return Ok(None),
    };
    let total = node.sizes.dims(node.graph, input)?.and_then(|dims| combine(op, &dims, input.dtype()));
    let shape: &[usize] = if node.int("keepdims", 1) == 0 { &[] } else { &[1] };
    total.map(|total| node.sizes.value(node.graph, vec![total], shape, input.dtype())).transpose()
}
