//! Pools a tensor whose channels come first where it lies, with each channel as an image of its own.
//!
//! That saves transposing it, which takes the CPU longer than pooling does. A GPU's kernels want their channels last.

use tenstow_core::primitive::Primitive;
use tenstow_core::{DType, Devices};
use tenstow_ir::dim::Dim;

use super::patterns::Matcher;
use crate::analysis::uses::Uses;
use crate::graph::{Graph, Node, Tensor};

/// The fewest elements on a line of a plane that fill the vectors.
const MIN_WIDTH: i64 = 16;

pub(super) fn run(graph: &mut Graph, devices: &Devices) {
    if devices.all().len() > 1 {
        return;
    }
    let uses = Uses::of(graph);
    let planes: Vec<_> = graph.nodes.iter().map(|node| planes_of(Matcher { graph, uses: &uses }, node)).collect();
    if planes.iter().all(Option::is_none) {
        return;
    }
    for (node, planes) in std::mem::take(&mut graph.nodes).into_iter().zip(planes) {
        let Some(planes) = planes else {
            graph.nodes.push(node);
            continue;
        };
        let last = node.output.rank() - 1;
        let channels_first = node.output.move_axis(last, 1);
        let pooled = graph.add_buffer(None, DType::F32, channels_first.shape());
        let output = as_images(&pooled).expect("a dense tensor can take any shape");
        graph.nodes.push(Node { inputs: vec![planes], output, ..node.clone() });
        let (inputs, dims) = (vec![pooled.move_axis(1, last)], Vec::new());
        graph.nodes.push(Node { primitive: Primitive::Copy, inputs, dims, ..node });
    }
    super::dead_code::run(graph);
    super::copy_propagation::run(graph);
    super::dead_code::run(graph);
}

/// If `node` pools a copy of planes, those planes as images.
fn planes_of(matcher: Matcher<'_>, node: &Node) -> Option<Tensor> {
    let is_pool = matches!(node.primitive, Primitive::Pool(..)) && node.output.dtype == DType::F32;
    let input =
        node.inputs.first().filter(|input| is_pool && input.dtype == DType::F32 && matcher.uses.is_only_read(input))?;
    let copy = matcher.producer(input).filter(|copy| copy.primitive == Primitive::Copy)?;
    let (source, last) = (&copy.inputs[0], input.rank() - 1);
    let is_planar =
        source.shape() == input.shape() && source.view.strides[last - 1].is(1) && !source.view.runs_backwards();
    let is_wide = input.shape()[last - 1].fixed().is_none_or(|width| width >= MIN_WIDTH);
    (is_planar && is_wide).then(|| as_images(&source.move_axis(last, 1)))?
}

/// `[N, C, S..]` as `[N * C, S.., 1]`, if strides can express that.
fn as_images(x: &Tensor) -> Option<Tensor> {
    let outer = x.view.select(0..2).reshape(&[Dim::product(&x.shape()[..2])])?;
    let mut view = x.view.select(1..x.rank());
    (view.shape[0], view.strides[0]) = (outer.shape[0].clone(), outer.strides[0].clone());
    Some(x.viewed(view).insert_axis(x.rank() - 1))
}
