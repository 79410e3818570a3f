//! Large constants that are copies, elementwise functions or products of others, such as a weight that an exporter has
//! left in pieces. They are computed as they are loaded, a little at a time, so they cost a run nothing and can be
//! streamed.

mod product;

use std::ops::Range;
use std::sync::Arc;

use tenstow_core::primitive::Primitive;
use tenstow_core::{Backend, DType, Identity, Layout, Operand, Result, Source};
use tenstow_ir::dim::Dim;

use super::Builder;
use super::host::{Bytes, launch, read};
use crate::graph::{Contents, Node, Tensor};

/// The most elements of an input that are read at once.
const PIECE: usize = 1 << 16;
/// The most derivations that a read may compute. One that it reaches in two ways counts twice.
const MOST_WORK: usize = 12;

/// A copy or an elementwise program that writes part of a derived constant.
struct Writer {
    primitive: Primitive,
    sources: Vec<(Arc<dyn Source>, DType)>,
    /// The output and then the inputs, all of one shape, in the output's memory order.
    views: Vec<Layout>,
}

struct Derived {
    backend: Arc<dyn Backend>,
    dtype: DType,
    writers: Vec<Writer>,
}

fn span(view: &Layout) -> Range<usize> {
    view.span().unwrap_or_default()
}

impl Builder<'_> {
    /// A source for the buffer that `nodes` write between them, unless holding it would take much more memory than
    /// holding what it is made from.
    pub(super) fn derive(&mut self, nodes: &[Node]) -> Option<Arc<dyn Source>> {
        if let [node @ Node { primitive: Primitive::MatMul(..), .. }] = nodes {
            return self.derive_product(node);
        }
        self.derive_elementwise(nodes, false)
    }

    /// Has the tensor that was just made computed as the model loads, if it comes from constants, however much larger than
    /// those it is.
    pub fn compute_on_load(&mut self, tensor: &Tensor) {
        let Some(node) = self.graph.nodes.last().filter(|node| node.output.buffer == tensor.buffer).cloned() else {
            return;
        };
        if let Some(source) = self.derive_elementwise(&[node], true) {
            self.graph.buffers[tensor.buffer].contents = Contents::Constant(source);
            self.graph.nodes.pop();
        }
    }

    fn derive_elementwise(&mut self, nodes: &[Node], may_grow: bool) -> Option<Arc<dyn Source>> {
        let writers = nodes.iter().map(|node| self.writer(node)).collect::<Option<Vec<_>>>()?;
        let buffer = nodes[0].output.buffer;
        let (dtype, len) = (nodes[0].output.dtype, Dim::product(&self.graph.buffers[buffer].shape).fixed()? as usize);
        let stored = writers.iter().flat_map(|writer| writer.views[1..].iter().zip(&writer.sources));
        let stored = stored.filter(|(_, (_, stored))| stored.size() >= dtype.size());
        let stored: usize = stored.map(|(view, _)| view.len().min(span(view).len())).sum();
        let work = 1 + nodes.iter().map(|node| self.work_of_inputs(node)).max().unwrap_or(0);
        if len / 2 >= stored && !may_grow || work > MOST_WORK {
            return None;
        }
        self.derivations.insert(buffer, work);
        Some(Arc::new(Derived { backend: self.evaluator?.loader()?.backend(), dtype, writers }))
    }

    fn work_of_inputs(&self, node: &Node) -> usize {
        node.inputs.iter().filter_map(|input| self.derivations.get(&input.buffer)).sum()
    }

    fn writer(&self, node: &Node) -> Option<Writer> {
        let source = |input| Some((Arc::clone(self.graph.source(input)?), input.dtype));
        let sources = node.inputs.iter().map(source).collect::<Option<Vec<_>>>()?;
        let mut views = vec![node.output.view.fixed().filter(|view| view.strides.iter().all(|&stride| stride >= 0))?];
        for input in node.inputs.iter().filter(|_| matches!(node.primitive, Primitive::Copy | Primitive::Map(_))) {
            let len = Dim::product(&self.graph.buffers[input.buffer].shape).fixed()? as usize;
            let view = input.view.fixed().filter(|view| view.span().is_some_and(|span| span.end <= len))?;
            views.push(view.broadcast_to(&views[0].shape).ok()?);
        }
        Layout::sort_axes(&mut views);
        Layout::merge_axes(&mut views, 1);
        // Each piece of a transpose would read all of its input.
        let is_local = |view: &Layout| {
            let piece = (PIECE * view.shape[0] / view.len().max(1)).clamp(1, view.shape[0].max(1));
            view.is_empty() || span(&view.narrow(0, 0..piece)).len() <= 8 * PIECE.max(view.len() / view.shape[0])
        };
        let is_derivable = views.len() > 1 && views[1..].iter().all(is_local);
        is_derivable.then(|| Writer { primitive: node.primitive.clone(), sources, views })
    }
}

impl Source for Derived {
    /// Reads are of whole elements.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let size = self.dtype.size();
        for (index, bytes) in bytes.chunks_mut(PIECE * size).enumerate() {
            let (start, mut result) = (offset / size + index * PIECE, Bytes::zeroed(bytes.len()));
            let wanted = start..start + bytes.len() / size;
            self.writers
                .iter()
                .try_for_each(|writer| self.write(writer, writer.views.clone(), &wanted, &mut result))?;
            bytes.copy_from_slice(result.as_ref());
        }
        Ok(())
    }

    fn identify(&self, identity: &mut Identity) {
        identity.add(("derived", self.dtype, self.writers.len()));
        for Writer { primitive, sources, views } in &self.writers {
            identity.add((format!("{primitive:?}"), views));
            sources.iter().for_each(|(source, dtype)| identity.add_source(dtype, source));
        }
    }
}

impl Derived {
    /// Computes the `wanted` elements among `views`, which it halves until they are all wanted and little has to be read.
    fn write(&self, writer: &Writer, mut views: Vec<Layout>, wanted: &Range<usize>, result: &mut Bytes) -> Result<()> {
        let (written, long_axes) = (span(&views[0]), (0..views[0].rank()).filter(|&axis| views[0].shape[axis] > 1));
        let axis = match views.iter().find(|view| span(view).len() > PIECE) {
            _ if written.is_empty() || written.end <= wanted.start || wanted.end <= written.start => return Ok(()),
            _ if written.start < wanted.start || wanted.end < written.end => long_axes.min(),
            Some(large) => long_axes.max_by_key(|&axis| large.strides[axis].unsigned_abs()),
            None => None,
        };
        if let Some(axis) = axis {
            let size = views[0].shape[axis];
            let half = |range: Range<usize>| views.iter().map(|view| view.narrow(axis, range.clone())).collect();
            return [0..size / 2, size / 2..size]
                .into_iter()
                .try_for_each(|range| self.write(writer, half(range), wanted, result));
        }
        let mut output = views.remove(0);
        output.offset -= wanted.start;
        let inputs =
            views.into_iter().zip(&writer.sources).map(|(view, (source, dtype))| read(&**source, *dtype, view));
        let inputs = inputs.collect::<Result<_>>()?;
        launch(
            &*self.backend,
            &writer.primitive,
            inputs,
            &[],
            &[Operand::strided(self.dtype, output)],
            std::slice::from_mut(result),
        )
    }
}
