//! Sparse tensors, which become dense only as they are read.

use std::sync::Arc;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Result, Source, WithContext, byte_size, ensure, error, text};

use super::proto;
use super::tensors::{Origin, shape_of};

/// A source that produces any range of a sparse tensor's dense form.
struct Sparse {
    /// One entry for each stored value, in the order of the dense tensor.
    entries: Vec<Entry>,
    values: Vec<u8>,
    element_size: usize,
}

/// The byte offsets of one stored value, in the dense tensor and in [`Sparse::values`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    dense: usize,
    stored: usize,
}

/// Adds `sparse` to the graph as a constant. Its values and indices are read now.
pub(crate) fn constant(origin: &mut Origin, graph: &mut Builder<'_>, sparse: &proto::SparseTensor) -> Result<Tensor> {
    let mut part = |tensor: &Option<proto::Stored>, what: &str| match tensor {
        Some(tensor) => origin.read(tensor).context(|| format!("its {what}")),
        None => Err(error!(InvalidModel, "it is sparse, but has no {what}")),
    };
    let (values, indices) = (part(&sparse.values, "values")?, part(&sparse.indices, "indices")?);
    let (shape, size) = (shape_of(&sparse.dims)?, values.dtype.size());
    let (len, count) = (byte_size(values.dtype, &shape)? / size, values.bytes.len() / size);
    let extents = if indices.shape.len() == 1 { vec![len] } else { shape.clone() };
    ensure!(
        indices.dtype == DType::I64 && indices.bytes.len() == 8 * count * extents.len(),
        InvalidModel,
        "its {count} values do not go with {} indices of shape {}",
        indices.dtype,
        text::shape(&indices.shape)
    );
    let mut coordinates = indices.bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
    let mut entries = Vec::with_capacity(count);
    for value in 0..count {
        let mut position = 0;
        for (&extent, index) in extents.iter().zip(&mut coordinates) {
            let inside = usize::try_from(index).is_ok_and(|index| index < extent);
            ensure!(inside, InvalidModel, "its index {index} lies outside its shape {}", text::shape(&shape));
            position = position * extent + index as usize;
        }
        entries.push(Entry { dense: position * size, stored: value * size });
    }
    entries.sort_unstable();
    graph.constant(values.dtype, &shape, Arc::new(Sparse { entries, values: values.bytes, element_size: size }))
}

impl Source for Sparse {
    /// Fills `bytes` from the dense tensor at `offset`. The range must cover whole elements.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        let [first, end] =
            [offset, offset + bytes.len()].map(|at| self.entries.partition_point(|entry| entry.dense < at));
        for &Entry { dense, stored } in &self.entries[first..end] {
            bytes[dense - offset..][..self.element_size].copy_from_slice(&self.values[stored..][..self.element_size]);
        }
        Ok(())
    }
}
