//! The lists that the operators of `ai.onnx.ml` have as attributes, and the matrix that they take as input.

use std::borrow::Cow;

use tenstow_compiler::Tensor;
use tenstow_core::{DType, Result, Scalar, WithContext, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::file::strings::{STRING, data_of};
use crate::lower::node::Node;

/// The elements of an attribute. Strings are their positions in the model's table.
pub(super) struct List {
    pub dtype: DType,
    pub values: Vec<Scalar>,
    pub are_strings: bool,
}

impl List {
    pub fn numbers(dtype: DType, values: impl IntoIterator<Item = Scalar>) -> Self {
        Self { dtype, values: values.into_iter().collect(), are_strings: false }
    }

    /// The first of the attributes `names` that has any elements.
    pub fn first_of(node: &mut Node<'_, '_>, names: &[&str]) -> Result<Option<Self>> {
        for &name in names {
            let list = Self::of(node, name).context(|| format!("the attribute {name}"))?;
            if !list.values.is_empty() {
                return Ok(Some(list));
            }
        }
        Ok(None)
    }

    /// As [`List::first_of`], for a list that must be given.
    pub fn required(node: &mut Node<'_, '_>, names: &[&str]) -> Result<Self> {
        let Some(list) = Self::first_of(node, names)? else { bail!(InvalidModel, "it has no {}", names.join(" or ")) };
        Ok(list)
    }

    fn of(node: &mut Node<'_, '_>, name: &str) -> Result<Self> {
        let Some(attribute) = node.attribute(name) else { return Ok(Self::numbers(DType::I64, [])) };
        if let Some(stored) = attribute.t.as_deref().filter(|stored| stored.data_type != STRING) {
            let tensor = node.origin.read(stored)?;
            let elements = tensor.bytes.chunks_exact(tensor.dtype.size());
            return Ok(Self::numbers(tensor.dtype, elements.map(|bytes| Scalar::read(tensor.dtype, bytes))));
        }
        Ok(match data_of(attribute) {
            [] if attribute.all_floats().next().is_some() => {
                Self::numbers(DType::F32, attribute.all_floats().map(|float| Scalar::Float(float.into())))
            }
            [] => Self::numbers(DType::I64, attribute.all_ints().map(Scalar::from)),
            strings => {
                let positions = strings.iter().map(|string| node.origin.strings.position(string).map(Scalar::from));
                Self { dtype: DType::I64, values: positions.collect::<Result<_>>()?, are_strings: true }
            }
        })
    }

    pub fn tensor(&self, node: &mut Node<'_, '_>) -> Result<Tensor> {
        node.graph.literal(self.dtype, &[self.values.len()], self.values.iter().copied())
    }
}

/// The integers of the attribute or, if it is a tensor, its elements. An attribute that is left out has none.
pub(super) fn integers<'a>(node: &mut Node<'a, '_>, name: &str) -> Result<Cow<'a, [i64]>> {
    Ok(match node.attribute(name) {
        Some(attribute) if attribute.t.is_none() => Cow::Borrowed(&attribute.ints),
        _ => List::of(node, name)?.values.iter().map(|value| value.as_i128() as i64).collect(),
    })
}

/// The floats of the attribute `name`, or of the one that has `_as_tensor` after that name. Either may be left out.
pub(super) fn floats(node: &mut Node<'_, '_>, name: &str) -> Result<Vec<f64>> {
    if let Some(attribute) = node.attribute(name).filter(|attribute| !attribute.floats.is_empty()) {
        return Ok(attribute.floats.iter().map(|&float| float.into()).collect());
    }
    let list = List::first_of(node, &[name, &format!("{name}_as_tensor")])?;
    Ok(list.iter().flat_map(|list| &list.values).map(|value| value.as_f64()).collect())
}

/// The floats of the attribute `name` as a constant vector, and their number.
pub(super) fn vector(node: &mut Node<'_, '_>, name: &str) -> Result<(Tensor, usize)> {
    let vector = match node.attribute(name) {
        Some(attribute) => node.origin.vector(node.graph, attribute, DType::F32)?,
        None => node.graph.literal(DType::F32, &[0], [])?,
    };
    let len = vector.shape()[0].fixed().expect("it is a constant");
    Ok((vector, len as usize))
}

/// The floats of the attribute `name` as a constant matrix of `rows` rows.
pub(super) fn matrix(node: &mut Node<'_, '_>, name: &str, rows: usize) -> Result<Tensor> {
    let (vector, len) = vector(node, name)?;
    ensure!(len > 0 && len.is_multiple_of(rows), InvalidModel, "its {len} {name} do not make {rows} equal rows");
    Ok(vector.split_axis(0, &rows.into(), &Dim::from(len / rows)))
}

/// The node's first input as a matrix, with a row of features for each sample. A vector is one sample.
pub(super) fn samples(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let x = node.input(0)?;
    ensure!(matches!(x.rank(), 1 | 2), InvalidModel, "its input must have rank 1 or 2, not {}", x.rank());
    Ok(if x.rank() == 1 { x.insert_axis(0) } else { x })
}
