//! Destination passing: has a node write straight to where its result would be copied, which is a slice of a
//! concatenation or another layout.

use tenstow_core::primitive::Primitive;

use super::patterns::Matcher;
use crate::Graph;
use crate::analysis::uses::Uses;

pub(super) fn run(graph: &mut Graph) {
    let uses = Uses::of(graph);
    let mut removed = vec![false; graph.nodes.len()];
    // Backwards, so that a chain of copies collapses onto its last target.
    for index in (0..graph.nodes.len()).rev() {
        let redirection = || {
            let copy = Some(&graph.nodes[index]).filter(|node| node.primitive == Primitive::Copy)?;
            let source = Some(&copy.inputs[0])
                .filter(|source| uses.is_only_read(source) && source.shape() == copy.output.shape())?;
            let writer = uses.writer(source)?;
            let producer = &graph.nodes[writer];
            let target = Matcher { graph, uses: &uses }.carry(&copy.output, source, &producer.output)?;
            let rule = producer.primitive.output_rule();
            // Only a copy transposes at full speed.
            let keeps_rows = producer.primitive == Primitive::Copy
                || target.view.order().last() == producer.output.view.order().last();
            (keeps_rows && target.view.obeys(rule) && !source.view.runs_backwards()).then_some((writer, target))
        };
        if let Some((writer, target)) = redirection() {
            graph.nodes[writer].output = target;
            removed[index] = true;
        }
    }
    let mut removed = removed.into_iter();
    graph.nodes.retain(|_| removed.next() == Some(false));
}
