//! Constant folding. Small constants are computed and read while the graph is built, since shapes may depend on them.
//! Large ones are [derived](super::derived) instead: folding them would hold memory that no budget counts.

#![allow(unsafe_code)]

use tenstow_core::memory::MemoryRange;
use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Launch, Layout, Memory, Operand, Result, Scalar, Source};
use tenstow_ir::dim::Dim;

use super::Builder;
use crate::graph::{Graph, Node, Tensor};

pub(super) const MAX_ELEMENTS: usize = 1 << 14;

/// Bytes that are aligned for any element.
pub(super) struct Bytes {
    words: Vec<u64>,
    len: usize,
}

impl Bytes {
    pub fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(8)], len }
    }

    fn as_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len]
    }

    fn range(&mut self) -> MemoryRange {
        MemoryRange::of_host(std::ptr::from_mut(self.as_mut()))
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

/// The layout of `tensor`, if it is a small constant.
fn small_constant(graph: &Graph, tensor: &Tensor) -> Option<Layout> {
    graph.source(tensor)?;
    let (layout, len) = (tensor.view.fixed()?, Dim::product(&graph.buffers[tensor.buffer].shape).fixed()?);
    let span = layout.span()?;
    (span.len() <= MAX_ELEMENTS && layout.len() <= MAX_ELEMENTS && span.end <= len as usize).then_some(layout)
}

/// Reads the part of `source` that `layout` spans, and returns it with the view of that.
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

/// Runs a primitive on a host's back end. Each of `outputs` is a view of one of `results`.
pub(super) fn launch(
    backend: &dyn Backend,
    primitive: &Primitive,
    inputs: Vec<(Bytes, Operand)>,
    dims: &[i64],
    outputs: &[Operand],
    results: &mut [Bytes],
) -> Result<()> {
    let (mut contents, inputs): (Vec<_>, Vec<_>) = inputs.into_iter().unzip();
    let kernel = backend.prepare(Launch { primitive, inputs: &inputs, outputs, dims })?;
    let mut scratch = Bytes::zeroed(kernel.scratch_bytes());
    let ranges: Vec<_> = contents.iter_mut().chain(results).map(Bytes::range).collect();
    // SAFETY: the back end runs on host memory, and each range is a separate, initialised, aligned buffer.
    unsafe { kernel.launch(Memory { operands: &ranges, scratch: scratch.range(), ..Memory::default() }) }
}

/// The operands of a node that can be folded.
struct Foldable {
    inputs: Vec<Layout>,
    outputs: Vec<Operand>,
    dims: Vec<i64>,
}

impl Foldable {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        // Convolution weights are arranged only when they are loaded.
        if matches!(node.primitive, Primitive::Conv(..) | Primitive::DepthwiseConv(..)) {
            return None;
        }
        let operand = |output: &Tensor| Some(Operand::strided(output.dtype, output.view.fixed()?));
        Some(Self {
            inputs: node.inputs.iter().map(|input| small_constant(graph, input)).collect::<Option<_>>()?,
            outputs: node.outputs().map(operand).collect::<Option<_>>()?,
            dims: node.dims.iter().map(Dim::fixed).collect::<Option<_>>()?,
        })
    }
}

/// The contents of the buffers that `nodes` write between them, if those are small and depend only on small constants.
/// Every node has the same buffers as its outputs.
pub(super) fn evaluate(graph: &Graph, backend: &dyn Backend, nodes: &[Node]) -> Result<Option<Vec<Bytes>>> {
    let small_size = |output: &Tensor| {
        let len = Dim::product(&graph.buffers[output.buffer].shape).fixed()? as usize;
        (len <= MAX_ELEMENTS).then(|| len * output.dtype.size())
    };
    let Some(sizes) = nodes[0].outputs().map(small_size).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let Some(launches) = nodes.iter().map(|node| Foldable::of(graph, node)).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };

    let mut results: Vec<_> = sizes.into_iter().map(Bytes::zeroed).collect();
    for (node, Foldable { inputs, outputs, dims }) in nodes.iter().zip(launches) {
        if outputs.iter().any(|output| !output.layout.is_empty()) {
            let inputs = node.inputs.iter().zip(inputs).map(|(input, layout)| read_constant(graph, input, layout));
            launch(backend, &node.primitive, inputs.collect::<Result<_>>()?, &dims, &outputs, &mut results)?;
        }
    }
    Ok(Some(results))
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
