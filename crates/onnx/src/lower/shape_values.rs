//! Shape values: small tensors computed from shapes, which fold into size expressions and launch nothing.
//!
//! A shape value is a constant tensor of positions in a table of expressions. So an operator that only moves elements
//! needs no second lowering for them: constant folding moves the positions.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, Scalar, bail};
use tenstow_ir::dim::Dim;

use super::lengths::SlicedAxis;
use super::node::Node;
use super::operator::{Lowering, Operator};
use super::shape_ops;
use crate::file::limits;

/// The most elements that a shape value may have. Longer tensors are treated as data.
const MAX_SIZES: i64 = 64;

/// An ONNX tensor: either a tensor of the graph or a shape value.
#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Tensor),
    /// A shape value, whose elements have the type `dtype` and are the expressions at `positions` in the [`SizeTable`].
    Sizes {
        positions: Tensor,
        dtype: DType,
    },
}

impl Value {
    pub fn shape(&self) -> &[Dim] {
        let (Self::Tensor(tensor) | Self::Sizes { positions: tensor, .. }) = self;
        tensor.shape()
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Sizes { dtype, .. } => *dtype,
        }
    }
}

/// The size expressions that shape values point to.
#[derive(Default)]
pub(crate) struct SizeTable {
    dims: Vec<Dim>,
    /// The slices so far whose sizes are not fixed, from which an argument's length may follow.
    pub slices: Vec<SlicedAxis>,
}

/// The sizes of `shape`, all of which must be constants.
pub(crate) fn fixed_shape(shape: &[Dim]) -> Vec<usize> {
    shape.iter().map(|size| size.fixed().expect("sizes have a fixed shape") as usize).collect()
}

/// Whether `shape` is fixed and small enough for a shape value.
pub(crate) fn is_short(shape: &[Dim]) -> bool {
    shape.iter().all(|size| size.fixed().is_some_and(|size| size <= MAX_SIZES))
        && Dim::product(shape).typical() <= MAX_SIZES
}

impl SizeTable {
    /// The elements of `value`, if they don't depend on data. Floats come as [real](tenstow_ir::dim::Real) sizes, and
    /// integers may still have to [wrap](Dim::wrapped).
    pub fn dims(&self, graph: &mut Builder<'_>, value: &Value) -> Result<Option<Vec<Dim>>> {
        let (Value::Tensor(tensor) | Value::Sizes { positions: tensor, .. }) = value;
        let Some(values) = graph.values(tensor)? else { return Ok(None) };
        let dim = |number: Scalar| match value {
            Value::Tensor(_) => number.into(),
            Value::Sizes { .. } => graph.simplify(&self.dims[number.as_i128() as usize]),
        };
        Ok(Some(values.into_iter().map(dim).collect()))
    }

    /// The elements of `value` as sizes, if its shape is short and fixed. Elements that depend on data are read when
    /// the model runs.
    pub fn read(&self, graph: &mut Builder<'_>, value: &Value) -> Result<Option<Vec<Dim>>> {
        match value {
            Value::Tensor(tensor) => graph.elements(tensor),
            Value::Sizes { dtype, .. } => {
                self.dims(graph, value)?.map(|dims| graph.as_sizes(&dims, *dtype)).transpose()
            }
        }
    }

    /// Converts `value` to a tensor of the graph. A shape value is then written out when the model runs.
    pub fn tensor(&self, graph: &mut Builder<'_>, value: &Value) -> Result<Tensor> {
        match value {
            Value::Tensor(tensor) => Ok(tensor.clone()),
            Value::Sizes { positions, dtype } => {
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

    /// Makes a value whose elements are `dims`: a constant if they are all fixed, and otherwise a shape value.
    pub fn value(&mut self, graph: &mut Builder<'_>, dims: Vec<Dim>, shape: &[usize], dtype: DType) -> Result<Value> {
        limits::require_sizes(&dims)?;
        let number =
            |value: i64| if dtype.is_float() { f64::from_bits(value as u64).into() } else { Scalar::from(value) };
        match dims.iter().map(|dim| dim.fixed().map(number)).collect::<Option<Vec<_>>>() {
            Some(numbers) => graph.literal(dtype, shape, numbers).map(Value::Tensor),
            None => Ok(Value::Sizes { positions: self.positions(graph, dims, shape)?, dtype }),
        }
    }

    /// Appends `dims` to the table, and returns their positions as a constant of `shape`.
    fn positions(&mut self, graph: &mut Builder<'_>, dims: Vec<Dim>, shape: &[usize]) -> Result<Tensor> {
        let start = self.dims.len();
        self.dims.extend(dims);
        graph.literal(DType::I64, shape, (start..self.dims.len()).map(|position| Scalar::Int(position as i128)))
    }
}

/// Lowers a node whose inputs are tensors, and folds it to shape values where its inputs allow.
pub(crate) fn lower(node: &mut Node<'_, '_>, operator: &Operator) -> Result<Vec<Value>> {
    let has_sizes = node.inputs.iter().flatten().any(|input| matches!(input, Value::Sizes { .. }));
    let folded = match operator.lowering {
        _ if !has_sizes => None,
        Lowering::Moves { data_inputs, lower } => move_sizes(node, data_inputs, lower)?,
        _ => shape_ops::compute(node)?.map(|value| vec![value]),
    };
    match (folded, operator.lowering) {
        (Some(values), _) => Ok(values),
        (None, Lowering::One(lower)) => Ok(vec![Value::Tensor(lower(node)?)]),
        (None, Lowering::Many(lower) | Lowering::Moves { lower, .. }) => {
            Ok(lower(node)?.into_iter().map(Value::Tensor).collect())
        }
        (None, Lowering::Sizes(lower)) => Ok(vec![lower(node)?]),
        (None, Lowering::Items(_) | Lowering::Subgraphs(_)) => bail!(InvalidModel, "it is not an operator on tensors"),
    }
}

/// Runs a lowering that only moves elements on the table positions of its first `data_inputs` inputs. Returns `None` if
/// the inputs or the results depend on data.
fn move_sizes(
    node: &mut Node<'_, '_>,
    data_inputs: usize,
    lower: fn(&mut Node<'_, '_>) -> Result<Vec<Tensor>>,
) -> Result<Option<Vec<Value>>> {
    let dtype = node.value(0)?.dtype();
    let mut inputs = node.inputs.clone();
    for input in inputs.iter_mut().take(data_inputs).flatten() {
        if input.dtype() != dtype || !is_short(input.shape()) {
            return Ok(None);
        }
        let Some(dims) = node.sizes.dims(node.graph, input)? else { return Ok(None) };
        *input = Value::Tensor(node.sizes.positions(node.graph, dims, &fixed_shape(input.shape()))?);
    }
    let original = std::mem::replace(&mut node.inputs, inputs);
    let moved = lower(node);
    node.inputs = original;

    let mut values = Vec::new();
    for positions in moved? {
        let sizes = Value::Sizes { positions, dtype };
        let Some(dims) = node.sizes.dims(node.graph, &sizes)? else { return Ok(None) };
        values.push(node.sizes.value(node.graph, dims, &fixed_shape(sizes.shape()), dtype)?);
    }
    Ok(Some(values))
}
