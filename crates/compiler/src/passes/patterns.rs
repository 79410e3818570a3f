//! Pattern matching: what passes use to look around a node.

use tenstow_core::primitive::{Binary, Op, Primitive, Unary};

use crate::analysis::uses::Uses;
use crate::graph::{Graph, Node, Tensor};

/// A graph with its uses.
#[derive(Clone, Copy)]
pub(super) struct Matcher<'a> {
    pub graph: &'a Graph,
    pub uses: &'a Uses,
}

/// An argument of an elementwise node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Argument<'a> {
    Tensor(&'a Tensor),
    Number(f64),
}

/// An elementwise node of one operation.
#[derive(Clone, Copy)]
pub(super) enum Simple<'a> {
    Unary(Unary, Argument<'a>),
    Binary(Binary, Argument<'a>, Argument<'a>),
    Select(Argument<'a>, Argument<'a>, Argument<'a>),
}

impl<'a> Simple<'a> {
    pub fn of(node: &'a Node) -> Option<Self> {
        let Primitive::Map(program) = &node.primitive else { return None };
        let argument = |step: usize| match program.steps[step].op {
            Op::Input(input) => Some(Argument::Tensor(&node.inputs[input])),
            Op::Constant(value) => Some(Argument::Number(value.as_f64())),
            _ => None,
        };
        match program.steps.last()?.op {
            Op::Unary(op, a) => Some(Self::Unary(op, argument(a)?)),
            Op::Binary(op, a, b) => Some(Self::Binary(op, argument(a)?, argument(b)?)),
            Op::Select(condition, a, b) => Some(Self::Select(argument(condition)?, argument(a)?, argument(b)?)),
            _ => None,
        }
    }

    /// The tensor and the number of a commutative `op` that has one of each.
    pub fn with_number(self, wanted: Binary) -> Option<(&'a Tensor, f64)> {
        match self {
            Self::Binary(op, Argument::Tensor(tensor), Argument::Number(number))
            | Self::Binary(op, Argument::Number(number), Argument::Tensor(tensor))
                if op == wanted =>
            {
                Some((tensor, number))
            }
            _ => None,
        }
    }

    /// The tensor that is multiplied or divided by a number, and its factor.
    pub fn scaled(self) -> Option<(&'a Tensor, f64)> {
        match self {
            Self::Binary(Binary::Div, Argument::Tensor(tensor), Argument::Number(divisor)) => {
                Some((tensor, 1.0 / divisor))
            }
            _ => self.with_number(Binary::Mul),
        }
    }

    /// The two tensors of `op`.
    pub fn with_tensors(self, wanted: Binary) -> Option<[&'a Tensor; 2]> {
        match self {
            Self::Binary(op, Argument::Tensor(a), Argument::Tensor(b)) if op == wanted => Some([a, b]),
            _ => None,
        }
    }
}

impl<'a> Matcher<'a> {
    /// The one node that writes the buffer of `tensor`, through any view.
    pub fn writer(self, tensor: &Tensor) -> Option<&'a Node> {
        self.uses.writer(tensor).map(|index| &self.graph.nodes[index])
    }

    /// The node whose output is exactly `tensor`.
    pub fn producer(self, tensor: &Tensor) -> Option<&'a Node> {
        self.writer(tensor).filter(|node| node.output == *tensor)
    }

    /// The single operation whose output is exactly `tensor`.
    pub fn simple(self, tensor: &Tensor) -> Option<Simple<'a>> {
        Simple::of(self.producer(tensor)?)
    }

    /// `other` broadcasts to `from`, and `from` and `to` are views of one buffer. This is `other` as it lines up with
    /// `to`, if both views are of the whole buffer and strides can express it.
    pub fn carry(self, other: &Tensor, from: &Tensor, to: &Tensor) -> Option<Tensor> {
        let whole = from == to || self.graph.is_whole(from) && self.graph.is_whole(to);
        let view = whole.then(|| from.view.carry(&other.view.expand(from.shape()), &to.view))??;
        Some(other.viewed(view))
    }

    /// As [`Matcher::carry`], where `to` may also be a slice of `from` and repeat its elements.
    pub fn follow(self, other: &Tensor, from: &Tensor, to: &Tensor) -> Option<Tensor> {
        (!other.view.runs_backwards()).then_some(())?;
        self.carry(other, from, to).or_else(|| {
            let view = self.graph.is_whole(from).then(|| from.view.follow(&other.view.expand(from.shape()), &to.view));
            Some(other.viewed(view??))
        })
    }
}

/// The input of a node that only changes its type.
pub(super) fn cast_of(node: &Node) -> Option<&Tensor> {
    let Primitive::Map(program) = &node.primitive else { return None };
    program.steps.iter().map(|step| step.op).eq([Op::Input(0), Op::Cast(0)]).then(|| &node.inputs[0])
}

/// How many of the first axes of its table a look-up addresses, batch axes included.
pub(super) fn indexed_axes(node: &Node) -> Option<usize> {
    let Primitive::Gather { batch_axes } = node.primitive else { return None };
    Some(batch_axes + node.inputs[1].shape().last()?.fixed()? as usize)
}

/// Replaces each node for which `rewrite` has a replacement, which sees the replacements before it. A replacement
/// writes the same buffer. The counts of readers go stale, so it may newly read only what a node that it absorbs read.
/// Nodes with several outputs stay as they are.
pub(super) fn rewrite_nodes(graph: &mut Graph, rewrite: impl Fn(Matcher<'_>, &Node) -> Option<Node>) {
    let uses = Uses::of(graph);
    for index in 0..graph.nodes.len() {
        if graph.nodes[index].more_outputs.is_empty()
            && let Some(node) = rewrite(Matcher { graph, uses: &uses }, &graph.nodes[index])
        {
            graph.nodes[index] = node;
        }
    }
}
