//! Small constants are computed and read while the graph is built, since shapes may depend on them. Large ones are
//! [derived](super::derived) instead: folding them would hold memory that no budget counts.

#![allow(unsafe_code)]

use tenstow_core::memory::MemoryRange;
use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Launch, Layout, Memory, Operand, Result, Scalar, Source};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Graph, Node, Tensor};

const MAX_ELEMENTS: usize = 1 << 14;

/// Bytes that are aligned for any element.
pub(super) struct Bytes(Vec<u64>, usize);

impl Bytes {
    pub fn zeroed(len: usize) -> Self {
        Self(vec![0; len.div_ceil(8)], len)
    }

    fn as_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[..self.1]
    }

    fn range(&mut self) -> MemoryRange {
        MemoryRange::of_host(std::ptr::from_mut(self.as_mut()))
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[..self.1]
    }
}

/// The layout of `tensor`, if it is a small constant.
fn small_constant(graph: &Graph, tensor: &Tensor) -> Option<Layout> {
    graph.source(tensor)?;
    let (layout, len) = (tensor.view.fixed()?, Dim::product(&graph.buffers[tensor.buffer].shape).fixed()?);
    let span = layout.span()?;
    (span.len() <= MAX_ELEMENTS && layout.len() <= MAX_ELEMENTS && span.end <= len as usize).then_some(layout)
}

/// Reads the stretch of `source` that `layout` spans, and returns it with the view of that.
pub(super) fn read(source: &dyn Source, dtype: DType, mut layout: Layout) -> Result<(Bytes, Operand)> {
    let (span, size) = (layout.span().unwrap_or_default(), dtype.size());
    let mut bytes = Bytes::zeroed(span.len() * size);
    source.read(span.start * size, bytes.as_mut())?;
    layout.offset -= span.start;
    Ok((bytes, Operand::strided(dtype, layout)))
}

fn read_constant(graph: &Graph, tensor: &Tensor, layout: Layout) -> Result<(Bytes, Operand)> {
    read(&**graph.source(tensor).expect("the tensor is a constant"), tensor.dtype, layout)
}

/// Runs a primitive on a host's back end. `output` is a view of `result`.
pub(super) fn launch(
    backend: &dyn Backend,
    primitive: &Primitive,
    inputs: Vec<(Bytes, Operand)>,
    dims: &[i64],
    output: &Operand,
    result: &mut Bytes,
) -> Result<()> {
    let (mut contents, inputs): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
    let kernel = backend.prepare(Launch { primitive, inputs: &inputs, outputs: std::slice::from_ref(output), dims })?;
    let mut scratch = Bytes::zeroed(kernel.scratch_bytes());
    let ranges: Vec<_> = contents.iter_mut().chain([result]).map(Bytes::range).collect();
    // SAFETY: the back end runs on host memory, and each region is a separate, initialised, aligned buffer.
    unsafe { kernel.launch(Memory { operands: &ranges, scratch: scratch.range(), ..Memory::default() }) }
}

/// The contents of the buffer that `nodes` write between them, if it is small and depends only on small constants.
pub(super) fn evaluate(graph: &Graph, backend: &dyn Backend, nodes: &[Node]) -> Result<Option<Bytes>> {
    let buffer = &graph.buffers[nodes[0].output.buffer];
    let fixed = |node: &Node| {
        let inputs = node.inputs.iter().map(|input| small_constant(graph, input)).collect::<Option<Vec<_>>>()?;
        let dims = node.dims.iter().map(Dim::fixed).collect::<Option<Vec<_>>>()?;
        // Convolution weights are arranged only when they are loaded.
        let arranged = !matches!(node.primitive, Primitive::Conv(..) | Primitive::DepthwiseConv(..));
        arranged.then_some((inputs, node.output.view.fixed()?, dims))
    };
    let len = Dim::product(&buffer.shape).fixed().map(|len| len as usize).filter(|&len| len <= MAX_ELEMENTS);
    let Some((len, launches)) = len.and_then(|len| Some((len, nodes.iter().map(fixed).collect::<Option<Vec<_>>>()?)))
    else {
        return Ok(None);
    };

    let mut result = Bytes::zeroed(len * buffer.dtype.size());
    for (node, (layouts, output, dims)) in nodes.iter().zip(launches).filter(|(_, launch)| !launch.1.is_empty()) {
        let inputs = node.inputs.iter().zip(layouts).map(|(input, layout)| read_constant(graph, input, layout));
        let output = &Operand::strided(buffer.dtype, output);
        launch(backend, &node.primitive, inputs.collect::<Result<_>>()?, &dims, output, &mut result)?;
    }
    Ok(Some(result))
}

impl Builder<'_> {
    /// The elements of `tensor` in row-major order, if it is a small constant.
    pub fn values(&self, tensor: &Tensor) -> Result<Option<Vec<Scalar>>> {
        let Some(layout) = small_constant(&self.graph, tensor) else { return Ok(None) };
        let ((bytes, Operand { layout, .. }), size) =
            (read_constant(&self.graph, tensor, layout)?, tensor.dtype.size());
        let element = |index| Scalar::read(tensor.dtype, &bytes.as_ref()[layout.position(index) * size..][..size]);
        Ok(Some((0..layout.len()).map(element).collect()))
    }
}
