//! Shape arithmetic, which folds into size expressions and launches nothing.
//!
//! A tensor of sizes is a constant tensor of positions in a table of expressions. So every operator that only moves
//! elements handles sizes as it is, by constant folding.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, Scalar, bail};
use tenstow_ir::dim::Dim;

use crate::call::Call;
use crate::ops::{Lowering, Operator};
use crate::{limits, size_arithmetic};

/// Longer tensors are data, not shapes.
const MAX_SIZES: i64 = 64;

#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Tensor),
    /// Numbers of the given type, as positions in the [`SizeTable`].
    Sizes(Tensor, DType),
}

impl Value {
    pub fn shape(&self) -> &[Dim] {
        let (Self::Tensor(tensor) | Self::Sizes(tensor, _)) = self;
        tensor.shape()
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Sizes(_, dtype) => *dtype,
        }
    }
}

#[derive(Default)]
pub(crate) struct SizeTable(Vec<Dim>);

pub(crate) fn fixed_shape(shape: &[Dim]) -> Vec<usize> {
    shape.iter().map(|size| size.fixed().expect("sizes have a fixed shape") as usize).collect()
}

pub(crate) fn is_short(shape: &[Dim]) -> bool {
    shape.iter().all(|size| size.fixed().is_some_and(|size| size <= MAX_SIZES))
        && Dim::product(shape).typical() <= MAX_SIZES
}

impl SizeTable {
    /// The elements of `value`, if they don't depend on data. Floats come as [real](tenstow_ir::dim::Real) sizes, and
    /// integers may still have to [wrap](Dim::wrapped).
    pub fn dims(&self, graph: &mut Builder<'_>, value: &Value) -> Result<Option<Vec<Dim>>> {
        let (Value::Tensor(tensor) | Value::Sizes(tensor, _)) = value;
        let Some(values) = graph.values(tensor)? else { return Ok(None) };
        let dim = |number: Scalar| match value {
            Value::Tensor(_) => number.into(),
            Value::Sizes(..) => graph.simplify(&self.0[number.as_i128() as usize]),
        };
        Ok(Some(values.into_iter().map(dim).collect()))
    }

    /// The elements of any value of a short and fixed shape, for use as sizes. What depends on data is read when the model runs.
    pub fn read(&self, graph: &mut Builder<'_>, value: &Value) -> Result<Option<Vec<Dim>>> {
        match value {
            Value::Tensor(tensor) => graph.elements(tensor),
            Value::Sizes(_, dtype) => self.dims(graph, value)?.map(|dims| graph.as_sizes(&dims, *dtype)).transpose(),
        }
    }

    /// `value` as an ordinary tensor.
    pub fn tensor(&self, graph: &mut Builder<'_>, value: &Value) -> Result<Tensor> {
        match value {
            Value::Tensor(tensor) => Ok(tensor.clone()),
            Value::Sizes(positions, dtype) => {
                let dims = self.dims(graph, value)?.expect("positions are small constants");
                let tensor = graph.tensor_of_dims(
                    &dims,
                    &fixed_shape(positions.shape()),
                    if dtype.is_float() { DType::F64 } else { DType::I64 },
                )?;
                graph.cast(&tensor, *dtype)
            }
        }
    }

    /// A value that holds `dims`: a plain constant, unless some depend on the inputs.
    pub fn value(&mut self, graph: &mut Builder<'_>, dims: Vec<Dim>, shape: &[usize], dtype: DType) -> Result<Value> {
        limits::require_sizes(&dims)?;
        let number =
            |value: i64| if dtype.is_float() { f64::from_bits(value as u64).into() } else { Scalar::from(value) };
        match dims.iter().map(|dim| dim.fixed().map(number)).collect::<Option<Vec<_>>>() {
            Some(numbers) => graph.literal(dtype, shape, numbers).map(Value::Tensor),
            None => Ok(Value::Sizes(self.positions(graph, dims, shape)?, dtype)),
        }
    }

    fn positions(&mut self, graph: &mut Builder<'_>, dims: Vec<Dim>, shape: &[usize]) -> Result<Tensor> {
        let start = self.0.len();
        self.0.extend(dims);
        graph.literal(DType::I64, shape, (start..self.0.len()).map(|position| Scalar::Int(position as i128)))
    }
}

/// Lowers a node, to size expressions where its inputs allow.
pub(crate) fn lower(call: &mut Call<'_, '_>, operator: &Operator) -> Result<Vec<Value>> {
    let has_sizes = call.inputs.iter().flatten().any(|input| matches!(input, Value::Sizes(..)));
    let folded = match operator.lowering {
        _ if !has_sizes => None,
        Lowering::Moves(data_inputs, lower) => move_sizes(call, data_inputs, lower)?,
        _ => size_arithmetic::compute(call)?.map(|value| vec![value]),
    };
    match (folded, operator.lowering) {
        (Some(values), _) => Ok(values),
        (None, Lowering::One(lower)) => Ok(vec![Value::Tensor(lower(call)?)]),
        (None, Lowering::Many(lower) | Lowering::Moves(_, lower)) => {
            Ok(lower(call)?.into_iter().map(Value::Tensor).collect())
        }
        (None, Lowering::Sizes(lower)) => Ok(vec![lower(call)?]),
        (None, Lowering::Items(_) | Lowering::Subgraphs(_)) => bail!(InvalidModel, "it is not an operator on tensors"),
    }
}

/// Runs a lowering that only moves elements on the positions of its first `data_inputs` inputs.
fn move_sizes(
    call: &mut Call<'_, '_>,
    data_inputs: usize,
    lower: fn(&mut Call<'_, '_>) -> Result<Vec<Tensor>>,
) -> Result<Option<Vec<Value>>> {
    let dtype = call.value(0)?.dtype();
    let mut inputs = call.inputs.clone();
    for input in inputs.iter_mut().take(data_inputs).flatten() {
        if input.dtype() != dtype || !is_short(input.shape()) {
            return Ok(None);
        }
        let Some(dims) = call.sizes.dims(call.graph, input)? else { return Ok(None) };
        *input = Value::Tensor(call.sizes.positions(call.graph, dims, &fixed_shape(input.shape()))?);
    }
    let original = std::mem::replace(&mut call.inputs, inputs);
    let moved = lower(call);
    call.inputs = original;

    let mut values = Vec::new();
    for positions in moved? {
        let sizes = Value::Sizes(positions, dtype);
        let Some(dims) = call.sizes.dims(call.graph, &sizes)? else { return Ok(None) };
        values.push(call.sizes.value(call.graph, dims, &fixed_shape(sizes.shape()), dtype)?);
    }
    Ok(Some(values))
}
