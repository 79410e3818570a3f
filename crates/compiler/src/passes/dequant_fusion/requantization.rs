//! Keeps quantised tensors in 8 bits from layer to layer, so that the floats between a dequantisation and the next
//! quantisation never reach memory.

use std::collections::HashMap;

use tenstow_core::primitive::{
    Activation, Binary, IntegerGemm, Op, OutputRule, Pooling, Primitive, Quantization, Reduction, Requantization,
    Window, WindowAxis,
};
use tenstow_core::{DType, Scalar};
use tenstow_ir::dim::Dim;

use super::stored::{Stored, only_along};
use crate::analysis::uses::Uses;
use crate::builder::{dequantization, quantization};
use crate::graph::{BufferId, Graph, Node, Tensor};
use crate::passes::patterns::{Argument, Matcher, Simple, rewrite_nodes};

/// Has a copy of dequantised activations move their bytes, and dequantises the result instead.
pub(super) fn copy_bytes(graph: &mut Graph) {
    let uses = Uses::of(graph);
    let matcher = Matcher { graph, uses: &uses };
    let sources = graph.nodes.iter().map(|node| {
        let is_whole_copy = node.primitive == Primitive::Copy
            && matcher.producer(&node.output).is_some()
            && graph.is_whole(&node.output)
            && !node.inputs[0].view.runs_backwards();
        is_whole_copy.then(|| Dequantized::of(matcher, &node.inputs[0]))?
    });
    let sources: Vec<_> = sources.collect();
    for (node, source) in std::mem::take(&mut graph.nodes).into_iter().zip(sources) {
        let Some(Dequantized { values, parameters: [zero, scale], .. }) = source else {
            graph.nodes.push(node);
            continue;
        };
        let bytes = graph.add_buffer(None, values.dtype, node.output.shape()).viewed(node.output.view.clone());
        let primitive = Primitive::Map(dequantization([values.dtype, zero.dtype, scale.dtype]));
        graph.nodes.push(Node { inputs: vec![values], output: bytes.clone(), ..node.clone() });
        graph.nodes.push(Node { primitive, inputs: vec![bytes, zero, scale], ..node });
    }
}

pub(in crate::passes) fn run(graph: &mut Graph) {
    quantize_parts(graph);
    rewrite_nodes(graph, |matcher, node| {
        let Quantizer { floats, to, is_last_reader } = Quantizer::of(matcher, node)?;
        if let Some(from) = Dequantized::of(matcher, floats) {
            let is_same = (from.values.dtype, from.quantization) == (node.output.dtype, to);
            return is_same.then(|| Node { primitive: Primitive::Copy, inputs: vec![from.values], ..node.clone() });
        }
        let producer = matcher.writer(floats).filter(|_| is_last_reader)?;
        let output = matcher.carry(&node.output, floats, &producer.output)?;
        let fused = requantized(matcher, as_pool(Node { output, ..producer.clone() })?, to)?;
        fused.output.view.obeys(fused.primitive.output_rule()).then_some(fused)
    });
}

/// `node` with its results quantised, if it can read all its activations as bytes.
fn requantized(matcher: Matcher<'_>, mut node: Node, to: Quantization) -> Option<Node> {
    let epilogue = node.primitive.epilogue().unwrap_or_default();
    let mut as_bytes = |position: usize, rule: OutputRule| {
        let from = Dequantized::of(matcher, &node.inputs[position]).filter(|from| from.values.view.obeys(rule))?;
        node.inputs[position] = from.values;
        Some(from.quantization)
    };
    let rule = node.primitive.output_rule();
    match &mut node.primitive {
        _ if matches!(epilogue.activation, Some(Activation::Unary(_))) => return None,
        Primitive::IntegerGemm(IntegerGemm { output, residual, .. }) => {
            *output = Some(to);
            if let Some(position) = epilogue.residual_input() {
                *residual = Some(as_bytes(position, rule)?);
            }
        }
        Primitive::DepthwiseConv(.., bytes) | Primitive::Pool(.., bytes) if !epilogue.residual => {
            *bytes = Some(Requantization { input: as_bytes(0, OutputRule::AdjacentRows)?, output: to });
        }
        _ => return None,
    }
    Some(node)
}

/// The mean of whole images of a fixed size as a pooling, which can work on bytes. Other nodes stay as they are.
fn as_pool(node: Node) -> Option<Node> {
    let Primitive::Reduce { op: Reduction::Mean, axes } = node.primitive else { return Some(node) };
    let (image, output) = (&node.inputs[0], &node.output);
    (output.rank() == 2 && (1..=3).contains(&axes)).then_some(())?;
    let axis = |size: &Dim| {
        let size = size.fixed().filter(|size| (1..1 << 20).contains(size))? as usize;
        Some(WindowAxis { size, stride: 1, dilation: 1 })
    };
    let window = Window { axes: image.shape()[2..].iter().map(axis).collect::<Option<_>>()? };
    let (mut image, mut output) = (image.move_axis(1, axes + 1), output.clone());
    if !image.view.has_adjacent_rows() {
        // Each plane is an image of one channel.
        let planes = [Dim::product(output.shape()), Dim::ONE];
        let shape = [&planes[..1], &image.shape()[1..=axes], &planes[1..]].concat();
        (image.view, output.view) = (node.inputs[0].view.reshape(&shape)?, output.view.reshape(&planes)?);
    }
    Some(Node {
        primitive: Primitive::Pool(window, Pooling::Mean, None),
        inputs: vec![image],
        output: (0..axes).fold(output, |output, _| output.insert_axis(1)),
        dims: vec![Dim::ZERO; 2 * axes],
        ..node
    })
}

/// Quantises each part of a concatenation or a padding as it is written, instead of the whole afterwards.
fn quantize_parts(graph: &mut Graph) {
    let (uses, mut writers) = (Uses::of(graph), HashMap::<BufferId, Vec<usize>>::new());
    for (index, node) in graph.nodes.iter().enumerate() {
        node.outputs().for_each(|output| writers.entry(output.buffer).or_default().push(index));
    }
    let mut is_removed = vec![false; graph.nodes.len()];
    for (index, is_removed) in is_removed.iter_mut().enumerate() {
        let node = &graph.nodes[index];
        let Some(Quantizer { floats, to, is_last_reader: true }) = Quantizer::of(Matcher { graph, uses: &uses }, node)
        else {
            continue;
        };
        let is_part = |&part: &usize| {
            let Node { primitive, inputs, basic_block, .. } = &graph.nodes[part];
            *primitive == Primitive::Copy && *basic_block == node.basic_block && !inputs[0].view.runs_backwards()
        };
        let parts = writers.get(&floats.buffer).filter(|parts| parts.len() > 1 && parts.iter().all(is_part));
        let Some(parts) = parts.filter(|_| graph.are_alike(floats, &node.output)) else { continue };
        let (bytes, zero) = (node.output.clone(), Op::Constant(f64::from(to.zero).into()));
        for &part in parts {
            let part = &mut graph.nodes[part];
            part.primitive = Primitive::Map(quantization(Some(to.scale), (zero, DType::F32), bytes.dtype, 8));
            part.output = bytes.viewed(part.output.view.clone());
        }
        *is_removed = true;
    }
    let mut is_removed = is_removed.into_iter();
    graph.nodes.retain(|_| is_removed.next() == Some(false));
    crate::passes::dead_code::run(graph);
}

/// A node that quantises to bytes by a constant scale and zero point.
struct Quantizer<'a> {
    /// What it quantises, in the shape of its output.
    floats: &'a Tensor,
    to: Quantization,
    /// Whether nothing else needs the floats.
    is_last_reader: bool,
}

impl<'a> Quantizer<'a> {
    fn of(matcher: Matcher<'a>, node: &'a Node) -> Option<Self> {
        let (Primitive::Map(program), [input]) = (&node.primitive, &node.inputs[..]) else { return None };
        let constant =
            |step: usize| if let Op::Constant(value) = program.steps[step].op { Some(value.as_f64()) } else { None };
        let [steps, zero] = program.quantization_at(program.steps.len() - 1)?;
        let (floats, scale) = match (program.steps[steps].op, matcher.simple(input)) {
            (Op::Binary(Binary::Div, x, scale), _) if program.steps[x].op == Op::Input(0) => (input, constant(scale)?),
            (Op::Input(0), Some(Simple::Binary(Binary::Div, Argument::Tensor(x), Argument::Number(scale)))) => {
                (x, scale)
            }
            (Op::Input(0), _) => (input, 1.0),
            _ => return None,
        };
        let to = Quantization { scale: scale as f32, zero: constant(zero)? as i32 };
        let is_last_reader = [input, floats].iter().all(|tensor| matcher.uses.is_only_read(tensor));
        (to.suits(node.output.dtype) && floats.shape() == node.output.shape()).then_some(Self {
            floats,
            to,
            is_last_reader,
        })
    }
}

/// Activations that are dequantised from bytes by a constant scale and zero point.
struct Dequantized {
    /// The bytes, in the shape of the activations.
    values: Tensor,
    /// The zero point and the scale, of rank 0.
    parameters: [Tensor; 2],
    quantization: Quantization,
}

impl Dequantized {
    fn of(matcher: Matcher<'_>, tensor: &Tensor) -> Option<Self> {
        let of_slice = || {
            let whole = &matcher.writer(tensor)?.output;
            let stored = Stored::of(matcher, whole).filter(|stored| matcher.graph.are_alike(&stored.values, whole))?;
            Some(Stored { values: stored.values.viewed(tensor.view.clone()), ..stored })
        };
        let Stored { values, parameters: Some([zero, scale]), blocks: None, rounding: None } =
            Stored::of(matcher, tensor).or_else(of_slice)?
        else {
            return None;
        };
        let parameters = [only_along(&zero, &[])?, only_along(&scale, &[])?];
        let [zero, scale] = parameters.each_ref().map(|parameter| number(matcher.graph, parameter));
        let quantization = Quantization { scale: scale? as f32, zero: zero? as i32 };
        let is_activation = matcher.graph.source(&values).is_none() && tensor.dtype == DType::F32;
        let is_plain = parameters[0].dtype == values.dtype && quantization.suits(values.dtype);
        (is_activation && is_plain).then_some(Self { values, parameters, quantization })
    }
}

/// The value of a constant of rank 0.
fn number(graph: &Graph, tensor: &Tensor) -> Option<f64> {
    let (bytes, size) = (&mut [0; size_of::<u64>()], tensor.dtype.size());
    graph.source(tensor)?.read(tensor.view.fixed()?.offset * size, &mut bytes[..size]).ok()?;
    Some(Scalar::read(tensor.dtype, &bytes[..size]).as_f64())
}
