//! Has attention read its queries, keys and values from before they were scaled, widened or repeated for each head of a
//! group. So no launch passes over a KV cache just to prepare it.

use tenstow_core::DType;
use tenstow_core::primitive::Primitive;
use tenstow_ir::dim::Dim;

use crate::graph::{Node, Tensor};
use crate::passes::patterns::{Matcher, Simple, cast_of};

/// The position of the values among the inputs. The queries and the keys come before them.
const VALUES: usize = 2;

pub(super) fn read_in_place(matcher: Matcher<'_>, node: &Node) -> Option<Node> {
    let mut node = matches!(node.primitive, Primitive::Attention { .. }).then(|| node.clone())?;
    for input in 0..=VALUES {
        while let Some(earlier) = skip_writer(matcher, &node, input) {
            node = earlier;
        }
    }
    Some(node)
}

/// `node` as it reads what the writer of one of its inputs reads.
fn skip_writer(matcher: Matcher<'_>, node: &Node, input: usize) -> Option<Node> {
    let tensor = &node.inputs[input];
    let writer = matcher.writer(tensor)?;
    let (source, factor) = if writer.primitive == Primitive::Copy {
        let source = &writer.inputs[0];
        let repeats = source.without_repeats().shape() != writer.output.shape();
        (Some(source).filter(|_| repeats || matcher.uses.is_only_read(tensor))?, 1.0)
    } else if let Some(half) = cast_of(writer) {
        (Some(half).filter(|half| half.dtype == DType::F16 && input > 0)?, 1.0)
    } else {
        Simple::of(writer)?.scaled().filter(|_| input < VALUES && tensor.dtype == DType::F32)?
    };
    // Heads that a copy has repeated lie along one axis of the copy's reader, but along two of the copy.
    let groups = (0..tensor.rank() - 2).flat_map(|axis| {
        let copied = writer.output.shape().iter().zip(&writer.output.view.strides);
        let sizes = copied.filter(move |(_, stride)| !stride.is(0) && **stride == tensor.view.strides[axis]);
        sizes.filter_map(move |(size, _)| in_groups(node, tensor.rank() - axis, size))
    });
    std::iter::once(node.clone()).chain(groups).find_map(|mut node| {
        node.inputs[input] = matcher.follow(source, &writer.output, &node.inputs[input])?;
        if let Primitive::Attention { scale, .. } = &mut node.primitive {
            *scale = (f64::from(*scale) * factor) as f32;
        }
        Some(node)
    })
}

/// `node` with the axis of its batch that is `from_end` from the end split into groups of `size`.
fn in_groups(node: &Node, from_end: usize, size: &Dim) -> Option<Node> {
    let whole = &node.output.shape()[node.output.rank() - from_end];
    let count = whole.divide_exactly(size).filter(|count| !count.is(1))?;
    let split = |tensor: &Tensor| match tensor.rank().checked_sub(from_end) {
        None => tensor.clone(),
        Some(axis) if tensor.shape()[axis].is(1) => tensor.insert_axis(axis),
        Some(axis) => {
            let mut shape = tensor.shape().to_vec();
            shape[axis] = whole.clone();
            tensor.viewed(tensor.view.expand(&shape)).split_axis(axis, &count, size)
        }
    };
    let fits = node.output.rank() < tenstow_ir::bytecode::MAX_RANK;
    fits.then(|| Node { inputs: node.inputs.iter().map(split).collect(), output: split(&node.output), ..node.clone() })
}
