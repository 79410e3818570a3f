//! Sparse tensors, which stay in the file and become dense only as they are read.

use std::ops::Range;
use std::sync::Arc;

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::{DType, Identity, Result, Source, WithContext, byte_size, ensure, error, text};

use super::proto;
use super::tensors::{Origin, dtype_of, shape_of};

/// The number of stored values that are read together.
const GROUP: usize = 4096;

/// A source that produces any range of a sparse tensor's dense form.
struct Sparse {
    values: Arc<dyn Source>,
    indices: Arc<dyn Source>,
    /// The number of stored values.
    count: usize,
    element_size: usize,
    shape: Vec<usize>,
    /// The size of the axis that each index of a value addresses. There may be just one, for the whole tensor.
    extents: Vec<usize>,
    /// For each group, the dense positions among which its values lie. ONNX wants the indices in order, and then a read
    /// meets few groups that it does not need.
    reaches: Vec<Range<usize>>,
}

/// Adds `sparse` to the graph as a constant. Its indices are checked now.
pub(crate) fn constant(origin: &mut Origin, graph: &mut Builder<'_>, sparse: &proto::SparseTensor) -> Result<Tensor> {
    let mut part = |tensor: &Option<proto::Stored>, what: &str| match tensor {
        Some(tensor) => {
            dtype_of(tensor.data_type.into()).and_then(|_| origin.locate(tensor)).context(|| format!("its {what}"))
        }
        None => Err(error!(InvalidModel, "it is sparse, but has no {what}")),
    };
    let (values, indices) = (part(&sparse.values, "values")?, part(&sparse.indices, "indices")?);
    let (shape, element_size) = (shape_of(&sparse.dims)?, values.dtype.size());
    let (len, count) = (byte_size(values.dtype, &shape)? / element_size, values.shape.iter().product::<usize>());
    let extents = if indices.shape.len() == 1 { vec![len] } else { shape.clone() };
    ensure!(
        indices.dtype == DType::I64 && Some(indices.shape.iter().product()) == count.checked_mul(extents.len()),
        InvalidModel,
        "its {count} values do not go with {} indices of shape {}",
        indices.dtype,
        text::shape(&indices.shape)
    );
    let (dtype, values, indices) = (values.dtype, values.source, indices.source);
    let mut source =
        Sparse { values, indices, count, element_size, shape: shape.clone(), extents, reaches: Vec::new() };
    for group in 0..count.div_ceil(GROUP) {
        let positions = source.positions(group)?.into_iter();
        let reach = positions.fold((usize::MAX, 0), |(start, end), at| (start.min(at), end.max(at + 1)));
        source.reaches.push(reach.0..reach.1);
    }
    graph.constant(dtype, &shape, Arc::new(source))
}

impl Sparse {
    /// The dense position of each value of a group.
    fn positions(&self, group: usize) -> Result<Vec<usize>> {
        let (count, rank) = (GROUP.min(self.count - group * GROUP), self.extents.len());
        let mut indices = vec![0i64; count * rank];
        self.indices.read(group * GROUP * rank * size_of::<i64>(), bytemuck::cast_slice_mut(&mut indices))?;
        let mut positions = vec![0; count];
        for (value, position) in positions.iter_mut().enumerate() {
            for (&extent, &index) in self.extents.iter().zip(&indices[value * rank..]) {
                let inside = usize::try_from(index).is_ok_and(|index| index < extent);
                ensure!(inside, InvalidModel, "its index {index} lies outside its shape {}", text::shape(&self.shape));
                *position = *position * extent + index as usize;
            }
        }
        Ok(positions)
    }
}

impl Source for Sparse {
    /// Fills `bytes` from the dense tensor at `offset`. The range must cover whole elements.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        let size = self.element_size;
        let wanted = offset / size..(offset + bytes.len()) / size;
        let overlaps = |(_, reach): &(usize, &Range<usize>)| reach.start < wanted.end && wanted.start < reach.end;
        for (group, _) in self.reaches.iter().enumerate().filter(overlaps) {
            let positions = self.positions(group)?;
            let mut values = vec![0; positions.len() * size];
            self.values.read(group * GROUP * size, &mut values)?;
            for (position, value) in positions.iter().zip(values.chunks_exact(size)) {
                if wanted.contains(position) {
                    bytes[(position - wanted.start) * size..][..size].copy_from_slice(value);
                }
            }
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add_source(("sparse", self.count, self.element_size, &self.shape), &self.values);
        identity.add_source(&self.extents, &self.indices);
    }
}
