//! Einstein summation, as matrix products of views, two operands at a time.

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("Einsum", einsum).since(12).limits("Multiplies from left to right")];

/// The label of an axis in an equation: a letter's ASCII code, or a negative number for an axis of an ellipsis. Those
/// count back from -1, so they sort first and line up as in broadcasting.
type Label = isize;

/// An operand or an intermediate result, with a label for each axis.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// Parses one term of an equation. `ellipsis` is given the number of letters, and says how many axes `...` stands for.
fn parse(text: &str, ellipsis: impl Fn(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
    let letters = [before, after.unwrap_or("")];
    let is_valid = letters.iter().all(|part| part.bytes().all(|letter| letter.is_ascii_alphabetic()));
    ensure!(is_valid, InvalidModel, "'{text}' is not a term of an equation");
    let hidden = after.map_or(0, |after| ellipsis(before.len() + after.len())) as Label;
    let [before, after] = letters.map(|part| part.bytes().map(Label::from));
    Ok(before.chain(-hidden..0).chain(after).collect())
}

impl Term {
    fn position(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&other| other == label)
    }

    /// Makes a term in which each label occurs once, by taking the diagonal of axes that share one.
    fn new(graph: &mut Builder<'_>, tensor: Tensor, labels: Vec<Label>) -> Result<Self> {
        let mut term = Self { tensor, labels };
        for later in (0..term.labels.len()).rev() {
            if let Some(first) = term.position(term.labels[later]).filter(|&first| first < later) {
                term.tensor = graph.diagonal(&term.tensor, first, later)?;
                term.labels.remove(later);
            }
        }
        Ok(term)
    }

    /// Sums over the labels that are not `needed`.
    fn keeping(self, graph: &mut Builder<'_>, needed: impl Fn(Label) -> bool) -> Result<Self> {
        let (kept, summed): (Vec<_>, Vec<_>) = (0..self.labels.len()).partition(|&axis| needed(self.labels[axis]));
        if summed.is_empty() {
            return Ok(self);
        }
        let tensor = graph.reduce(Reduction::Sum, &self.tensor, &summed)?.permute(kept.iter().copied());
        Ok(Self { tensor, labels: kept.into_iter().map(|axis| self.labels[axis]).collect() })
    }

    /// Views the tensor with its axes in the order of `labels`, and an axis of size 1 for each label that the term
    /// lacks. `labels` must include all of the term's.
    fn arranged(&self, labels: &[Label]) -> Tensor {
        let permuted = self.tensor.permute(labels.iter().filter_map(|&label| self.position(label)));
        let missing = labels.iter().enumerate().filter(|&(_, &label)| self.position(label).is_none());
        missing.fold(permuted, |tensor, (axis, _)| tensor.insert_axis(axis))
    }

    fn sizes(&self, labels: &[Label]) -> Vec<Dim> {
        labels.iter().filter_map(|&label| self.position(label)).map(|axis| self.tensor.shape()[axis].clone()).collect()
    }

    /// Contracts two terms: multiplies them, and sums over the labels that they share and that are not `needed`.
    fn times(self, graph: &mut Builder<'_>, other: Self, needed: impl Fn(Label) -> bool) -> Result<Self> {
        let (shared, rows): (Vec<_>, Vec<_>) = self.labels.iter().partition(|&&label| other.position(label).is_some());
        let (batch, summed): (Vec<_>, Vec<_>) = shared.into_iter().partition(|&label| needed(label));
        let columns: Vec<_> = other.labels.iter().copied().filter(|&label| self.position(label).is_none()).collect();
        let labels = [&batch[..], &rows, &columns].concat();
        if summed.is_empty() {
            return Ok(Self {
                tensor: graph.binary(Binary::Mul, &self.arranged(&labels), &other.arranged(&labels))?,
                labels,
            });
        }
        let k_sizes = graph.broadcast_shapes([&self.sizes(&summed)[..], &other.sizes(&summed)])?;
        let mut matrices = |term: &Self, free: &[Label]| {
            let (outer, sizes) = (term.sizes(&batch), term.sizes(free));
            let whole = graph.expand(&term.arranged(&[&batch[..], free, &summed].concat()), &k_sizes)?;
            graph.reshape(&whole, &[outer, vec![Dim::product(&sizes), Dim::product(&k_sizes)]].concat())
        };
        let (lhs, rhs) = (matrices(&self, &rows)?, matrices(&other, &columns)?);
        let product = graph.matmul(&lhs, &rhs.move_axis(batch.len() + 1, batch.len()))?;
        let shape = [&product.shape()[..batch.len()], &self.sizes(&rows), &other.sizes(&columns)].concat();
        Ok(Self { tensor: graph.reshape(&product, &shape)?, labels })
    }
}

fn einsum(node: &mut Node<'_, '_>) -> Result<Tensor> {
    let (inputs, equation) = (node.all()?, node.string("equation", "").replace(' ', ""));
    let (left, right) = equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    ensure!(left.split(',').count() == inputs.len(), InvalidModel, "'{equation}' is not for {} inputs", inputs.len());
    let (mut terms, mut all) = (Vec::new(), Vec::new());
    for (text, input) in left.split(',').zip(&inputs) {
        let labels = parse(text, |letters| input.rank().saturating_sub(letters))?;
        ensure!(labels.len() == input.rank(), InvalidModel, "'{text}' is not for an input of rank {}", input.rank());
        all.extend(&labels);
        terms.push(node.graph.widen_half(input).and_then(|input| Term::new(node.graph, input, labels))?);
    }
    let hidden = all.iter().min().map_or(0, |&least: &Label| (-least).max(0));
    let count = |labels: &[Label], label: Label| labels.iter().filter(|&&other| other == label).count();
    let wanted = match right {
        Some(text) => parse(text, |_| hidden as usize)?,
        None => (-hidden..128).filter(|&label| label < 0 || count(&all, label) == 1).collect(),
    };
    if wanted.iter().any(|&label| count(&wanted, label) > 1 || count(&all, label) == 0) {
        bail!(InvalidModel, "the result of '{equation}' repeats a label, or has one that no input has");
    }

    terms.reverse();
    let mut result = terms.pop().expect("there is an input");
    while let Some(next) = terms.pop() {
        let needed = |label| wanted.contains(&label) || terms.iter().any(|later| later.position(label).is_some());
        result = result.keeping(node.graph, |label| needed(label) || next.position(label).is_some())?;
        let next = next.keeping(node.graph, |label| needed(label) || result.position(label).is_some())?;
        result = result.times(node.graph, next, needed)?;
    }
    let result = result.keeping(node.graph, |label| wanted.contains(&label))?;
    node.graph.cast(&result.arranged(&wanted), inputs[0].dtype())
}
