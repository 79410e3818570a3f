//! One node's inputs and attributes, as its lowering sees them.

use std::ops::RangeBounds;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, bail, ensure, error};
use tenstow_ir::dim::Dim;

use super::shape_values::{SizeTable, Value};
use super::small_types::SmallTypes;
use crate::file::proto;
use crate::file::tensors::{Origin, dtype_of};

/// An ONNX node that is being lowered: its inputs, its attributes, and the builder that takes its primitives.
pub(crate) struct Node<'a, 'b> {
    /// The builder of the graph of primitives.
    pub graph: &'a mut Builder<'b>,
    pub sizes: &'a mut SizeTable,
    pub origin: &'a mut Origin,
    pub proto: &'a proto::Node,
    /// The model's version of `ai.onnx`.
    pub opset: i64,
    /// The node's inputs, with `None` for each that is left out or is not a tensor.
    pub inputs: Vec<Option<Value>>,
    pub small: SmallTypes,
    /// The declarations of the outputs of the graph that the node is in.
    pub graph_outputs: &'a [proto::ValueInfo],
}

impl<'a> Node<'a, '_> {
    pub fn has_input(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(Option::is_some)
    }

    pub fn has_output(&self, index: usize) -> bool {
        self.proto.output.get(index).is_some_and(|name| !name.is_empty())
    }

    /// Refuses the node if it sets any attribute in `flags`, or has any input in the range `inputs`.
    pub fn refuse(&self, flags: &[&str], inputs: impl RangeBounds<usize>) -> Result<()> {
        if let Some(flag) = flags.iter().find(|flag| self.flag(flag)) {
            bail!(Unsupported, "the attribute {flag} is not supported");
        }
        match self.proto.input.iter().enumerate().find(|(index, name)| inputs.contains(index) && !name.is_empty()) {
            Some((_, name)) => bail!(Unsupported, "its input '{name}' is not supported"),
            None => Ok(()),
        }
    }

    /// Input `index`, which stays a shape value if it is one.
    pub fn value(&self, index: usize) -> Result<Value> {
        self.inputs.get(index).cloned().flatten().ok_or_else(|| error!(InvalidModel, "its input {index} is missing"))
    }

    /// Input `index` as a tensor.
    pub fn input(&mut self, index: usize) -> Result<Tensor> {
        let value = self.value(index)?;
        self.sizes.tensor(self.graph, &value)
    }

    /// Input `index` as a tensor, unless it is left out.
    pub fn optional(&mut self, index: usize) -> Result<Option<Tensor>> {
        self.has_input(index).then(|| self.input(index)).transpose()
    }

    /// Whether input `index` is given and not known to be empty. Some operators take an empty tensor for an absent one.
    pub fn has_elements(&self, index: usize) -> bool {
        self.value(index).is_ok_and(|value| !value.shape().iter().any(|size| size.is(0)))
    }

    /// Input `index`, which must have one element, as a tensor of rank 0.
    pub fn scalar(&mut self, index: usize) -> Result<Tensor> {
        self.input(index).and_then(|input| self.graph.reshape(&input, &[]))
    }

    /// Input `index` as a tensor of rank 0, unless it is left out or empty.
    pub fn optional_scalar(&mut self, index: usize) -> Result<Option<Tensor>> {
        self.has_elements(index).then(|| self.scalar(index)).transpose()
    }

    /// The first `N` inputs as tensors.
    pub fn first<const N: usize>(&mut self) -> Result<[Tensor; N]> {
        let inputs = (0..N).map(|index| self.input(index)).collect::<Result<Vec<_>>>()?;
        Ok(inputs.try_into().expect("there are N"))
    }

    /// All the inputs as tensors. The node must have at least one.
    pub fn all(&mut self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// The integers in input `index` as sizes, none of which may pass 2^61. Elements that depend on data are read when
    /// the model runs.
    pub fn dims(&mut self, index: usize) -> Result<Vec<Dim>> {
        let mut dims = Vec::new();
        for exact in self.integers(index)? {
            let size = exact.saturated();
            self.graph.require_zero(&(&size - &exact), "it is given {}, but no size may pass 2^61", &[exact])?;
            dims.push(size);
        }
        Ok(dims)
    }

    /// The integers in input `index` as [saturated](Dim::saturated) sizes. This suits bounds, for which all values
    /// beyond 2^61 mean the same.
    pub fn bounds(&mut self, index: usize) -> Result<Vec<Dim>> {
        Ok(self.integers(index)?.iter().map(Dim::saturated).collect())
    }

    fn integers(&mut self, index: usize) -> Result<Vec<Dim>> {
        let dtype = self.value(index)?.dtype();
        ensure!(!dtype.is_float(), InvalidModel, "its input {index} must hold integers, not {dtype}");
        self.sizes_of(index)
    }

    /// The single integer in input `index`, as a size.
    pub fn dim(&mut self, index: usize) -> Result<Dim> {
        self.fix_len(index, 1)?;
        match &self.dims(index)?[..] {
            [size] => Ok(size.clone()),
            sizes => bail!(InvalidModel, "its input {index} must have one element, not {}", sizes.len()),
        }
    }

    /// The exact elements of input `index`, of any type. Floats come as [real](tenstow_ir::dim::Real) sizes.
    pub fn sizes_of(&mut self, index: usize) -> Result<Vec<Dim>> {
        self.find_len(index)?;
        let value = self.value(index)?;
        self.sizes.read(self.graph, &value)?.ok_or_else(|| self.unreadable(index))
    }

    /// The floats in input `index`, as [real](tenstow_ir::dim::Real) sizes.
    pub fn reals(&mut self, index: usize) -> Result<Vec<Dim>> {
        let dtype = self.value(index)?.dtype();
        ensure!(dtype.is_float(), InvalidModel, "its input {index} must hold floats, not {dtype}");
        self.sizes_of(index)
    }

    /// The sizes that older opsets give as the attribute `name` and newer ones as input `index`.
    pub fn listed_dims(&mut self, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
        match self.ints(name) {
            Some(values) => Ok(Some(values.iter().copied().map(Dim::of).collect())),
            None => self.has_input(index).then(|| self.dims(index)).transpose(),
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Listed<proto::Attribute>> {
        self.proto.find(name)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i)
    }

    /// Whether the integer attribute `name` is given and not 0.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f64 {
        self.attribute(name).map_or(default, |attribute| attribute.f).into()
    }

    pub fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| &attribute.ints[..])
    }

    pub fn string(&self, name: &str, default: &'a str) -> &'a str {
        self.attribute(name).map_or(default, |attribute| str::from_utf8(&attribute.s).unwrap_or("\u{fffd}"))
    }

    /// The element type that the attribute `name` gives, or else `default`.
    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        self.attribute(name).map_or(Ok(default), |attribute| dtype_of(attribute.i))
    }

    /// The attribute `axis`, or else `default`, as an index among `rank` axes.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.int("axis", default), rank)
    }

    fn unreadable(&mut self, index: usize) -> tenstow_core::Error {
        let name = &self.proto.input[index];
        match self.fixed_len(index) {
            Some(len) => error!(Unsupported, "its input '{name}' has {len} elements, too many to be read as sizes"),
            None => error!(Unsupported, "the length of its input '{name}' must not depend on data"),
        }
    }
}

/// Converts `axis`, which counts from the end if it is negative, to an index among `rank` axes.
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let signed_rank = rank as i64;
    ensure!((-signed_rank..signed_rank).contains(&axis), InvalidModel, "a tensor of rank {rank} has no axis {axis}");
    Ok(axis.rem_euclid(signed_rank) as usize)
}

/// Converts `axes` with [`resolve_axis`], and refuses an axis that is given twice.
pub(crate) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), InvalidModel, "axis {axis} is given twice");
        resolved.push(axis);
    }
    Ok(resolved)
}
