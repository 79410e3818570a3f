//! One node's inputs and attributes, as its lowering sees them.

use std::ops::RangeFrom;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, bail, ensure, error};
use tenstow_ir::dim::Dim;

use crate::proto;
use crate::sizes::{SizeTable, Value};
use crate::tensors::{Origin, dtype_of};

pub(crate) struct Call<'a, 'b> {
    pub graph: &'a mut Builder<'b>,
    pub sizes: &'a mut SizeTable,
    pub origin: &'a mut Origin,
    pub node: &'a proto::Node,
    pub opset: i64,
    pub inputs: Vec<Option<Value>>,
}

impl<'a> Call<'a, '_> {
    pub fn has_input(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(Option::is_some)
    }

    pub fn has_output(&self, index: usize) -> bool {
        self.node.output.get(index).is_some_and(|name| !name.is_empty())
    }

    /// Refuses a node that sets any of these flags, or has any of these inputs.
    pub fn refuse(&self, flags: &[&str], inputs: RangeFrom<usize>) -> Result<()> {
        if let Some(flag) = flags.iter().find(|flag| self.flag(flag)) {
            bail!(Unsupported, "the attribute {flag} is not supported");
        }
        match self.node.input.iter().skip(inputs.start).find(|name| !name.is_empty()) {
            Some(name) => bail!(Unsupported, "its input '{name}' is not supported"),
            None => Ok(()),
        }
    }

    pub fn value(&self, index: usize) -> Result<Value> {
        self.inputs.get(index).cloned().flatten().ok_or_else(|| error!(InvalidModel, "its input {index} is missing"))
    }

    pub fn input(&mut self, index: usize) -> Result<Tensor> {
        let value = self.value(index)?;
        self.sizes.tensor(self.graph, &value)
    }

    pub fn optional(&mut self, index: usize) -> Result<Option<Tensor>> {
        self.has_input(index).then(|| self.input(index)).transpose()
    }

    /// Whether the input is there and not empty. Some operators take an empty tensor for an absent one.
    pub fn has_elements(&self, index: usize) -> bool {
        self.value(index).is_ok_and(|value| !value.shape().iter().any(|size| size.is(0)))
    }

    /// An input of one element, as a tensor of rank 0.
    pub fn scalar(&mut self, index: usize) -> Result<Tensor> {
        self.input(index).and_then(|input| self.graph.reshape(&input, &[]))
    }

    pub fn optional_scalar(&mut self, index: usize) -> Result<Option<Tensor>> {
        self.has_elements(index).then(|| self.scalar(index)).transpose()
    }

    /// The first `N` inputs.
    pub fn first<const N: usize>(&mut self) -> Result<[Tensor; N]> {
        let inputs = (0..N).map(|index| self.input(index)).collect::<Result<Vec<_>>>()?;
        Ok(inputs.try_into().expect("there are N"))
    }

    /// Every input, of which there is at least one.
    pub fn all(&mut self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// An input of integers as sizes. Those that depend on data are read when the model runs.
    pub fn dims(&mut self, index: usize) -> Result<Vec<Dim>> {
        let mut dims = Vec::new();
        for exact in self.integers(index)? {
            let size = exact.saturated();
            self.graph.require_zero(&(&size - &exact), "it is given {}, but no size may pass 2^61", &[exact])?;
            dims.push(size);
        }
        Ok(dims)
    }

    /// The same for bounds, any of which beyond 2^61 means the same, and so is [saturated](Dim::saturated).
    pub fn bounds(&mut self, index: usize) -> Result<Vec<Dim>> {
        Ok(self.integers(index)?.iter().map(Dim::saturated).collect())
    }

    fn integers(&mut self, index: usize) -> Result<Vec<Dim>> {
        let dtype = self.value(index)?.dtype();
        ensure!(!dtype.is_float(), InvalidModel, "its input {index} must hold integers, not {dtype}");
        self.sizes_of(index)
    }

    /// An input of one integer, as a size.
    pub fn dim(&mut self, index: usize) -> Result<Dim> {
        if self.value(index)?.shape().iter().any(|size| size.fixed().is_none()) {
            self.inputs[index] = Some(Value::Tensor(self.scalar(index)?));
        }
        match &self.dims(index)?[..] {
            [size] => Ok(size.clone()),
            sizes => bail!(InvalidModel, "its input {index} must have one element, not {}", sizes.len()),
        }
    }

    /// The exact elements of an input of any type; floats come as real sizes.
    pub fn sizes_of(&mut self, index: usize) -> Result<Vec<Dim>> {
        let value = self.value(index)?;
        self.sizes.read(self.graph, &value)?.ok_or_else(|| self.not_known(index, "have a short and fixed shape"))
    }

    /// An input of floats, as real sizes.
    pub fn reals(&mut self, index: usize) -> Result<Vec<Dim>> {
        let dtype = self.value(index)?.dtype();
        ensure!(dtype.is_float(), InvalidModel, "its input {index} must hold floats, not {dtype}");
        self.sizes_of(index)
    }

    /// Sizes that older opsets give as the attribute `name` and newer ones as input `index`.
    pub fn listed_dims(&mut self, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
        match self.ints(name) {
            Some(values) => Ok(Some(values.iter().copied().map(Dim::of).collect())),
            None => self.has_input(index).then(|| self.dims(index)).transpose(),
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        self.node.find(name)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i)
    }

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

    /// An attribute that names an element type.
    pub fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        self.attribute(name).map_or(Ok(default), |attribute| dtype_of(attribute.i))
    }

    /// The attribute `axis`, for a tensor of rank `rank`.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.int("axis", default), rank)
    }

    fn not_known(&self, index: usize, requirement: &str) -> tenstow_core::Error {
        error!(Unsupported, "its input '{}' is known only at run time, but must {requirement}", self.node.input[index])
    }
}

/// An axis, which counts from the end if it is negative.
pub(crate) fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let signed_rank = rank as i64;
    ensure!((-signed_rank..signed_rank).contains(&axis), InvalidModel, "a tensor of rank {rank} has no axis {axis}");
    Ok(axis.rem_euclid(signed_rank) as usize)
}

pub(crate) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), InvalidModel, "axis {axis} is given twice");
        resolved.push(axis);
    }
    Ok(resolved)
}
