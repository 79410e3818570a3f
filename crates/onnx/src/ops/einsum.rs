//! Einstein summation, as matrix products of views, two operands at a time.

use std::collections::{HashMap, HashSet};

use tenstow_compiler::{Builder, Tensor};
use tenstow_core::primitive::{Binary, Reduction};
use tenstow_core::{Result, bail, ensure};
use tenstow_ir::dim::Dim;

use crate::lower::node::Node;
use crate::lower::operator::{Operator, one};

pub(super) const OPERATORS: &[Operator] = &[one("Einsum", einsum).since(12)];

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

    /// Drops the axes of size 1 whose label is one of `others`, along which the term only repeats itself.
    fn without_broadcast_axes(mut self, others: &HashSet<Label>) -> Self {
        for axis in (0..self.labels.len()).rev() {
            if self.tensor.shape()[axis].is(1) && others.contains(&self.labels[axis]) {
                self.tensor = self.tensor.remove_axis(axis);
                self.labels.remove(axis);
            }
        }
        self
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

/// Every pair among this many terms is weighed for each product. The later terms of a longer equation wait their turn.
const MOST_WEIGHED: usize = 8;

/// The two terms to multiply next: those whose product is smallest beside them, and the leftmost unless others halve that.
fn cheapest_pair(terms: &[Term], uses: &HashMap<Label, usize>) -> (usize, usize) {
    let size =
        |term: &Term, label: Label| term.position(label).map_or(1.0, |axis| term.tensor.shape()[axis].typical() as f64);
    let product_len = |(a, b): (usize, usize)| -> f64 {
        let (a, b) = (&terms[a], &terms[b]);
        let labels = a.labels.iter().chain(b.labels.iter().filter(|&&label| a.position(label).is_none()));
        let is_kept = |label: &&Label| uses[label] > a.position(**label).iter().chain(&b.position(**label)).count();
        labels.filter(is_kept).map(|&label| size(a, label).max(size(b, label))).product()
    };
    let pairs = (1..terms.len().min(MOST_WEIGHED)).flat_map(|b| (0..b).map(move |a| (a, b)));
    pairs.fold((0, 1), |best, pair| if 2.0 * product_len(pair) <= product_len(best) { pair } else { best })
}

/// Multiplies all the terms, and sums over the labels that are not `wanted`.
fn contract(graph: &mut Builder<'_>, terms: Vec<Term>, wanted: &[Label]) -> Result<Term> {
    let long_labels = |term: &Term| {
        let axes = term.labels.iter().zip(term.tensor.shape());
        axes.filter(|(_, size)| !size.is(1)).map(|(&label, _)| label).collect::<Vec<_>>()
    };
    let long: HashSet<_> = terms.iter().flat_map(long_labels).filter(|label| !wanted.contains(label)).collect();
    let mut terms: Vec<_> = terms.into_iter().map(|term| term.without_broadcast_axes(&long)).collect();
    // How many terms have each label, counting the result as one.
    let mut uses = HashMap::new();
    terms.iter().flat_map(|term| &term.labels).chain(wanted).for_each(|&label| *uses.entry(label).or_default() += 1);
    while terms.len() > 1 {
        let (first, second) = cheapest_pair(&terms, &uses);
        let (right, left) = (terms.remove(second), terms.remove(first));
        left.labels.iter().chain(&right.labels).for_each(|&label| *uses.entry(label).or_default() -= 1);
        let needed = |label| uses[&label] > 0;
        let left = left.keeping(graph, |label| needed(label) || right.position(label).is_some())?;
        let right = right.keeping(graph, |label| needed(label) || left.position(label).is_some())?;
        let product = left.times(graph, right, needed)?;
        product.labels.iter().for_each(|&label| *uses.entry(label).or_default() += 1);
        terms.insert(first, product);
    }
    terms.pop().expect("there is an input").keeping(graph, |label| wanted.contains(&label))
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

    let result = contract(node.graph, terms, &wanted)?;
    node.graph.cast(&result.arranged(&wanted), inputs[0].dtype())
}
